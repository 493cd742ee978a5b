"""The kernel interface, implemented in plain torch for any device. Faster kernels override and match it.

A layer's cache is one tensor of [key or value, pages, KV heads, PAGE_TOKENS, head_dim], in the
model's type or in FP8: E4M3, unscaled and saturating.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from worker.engine.batch import Batch
from worker.engine.messages import PAGE_TOKENS


@dataclass(frozen=True)
class Inlet:
    """How a block reads the residual stream: an RMS norm, then a projection."""

    norm_weight: Tensor
    eps: float
    packed: Tensor
    bias: Tensor | None = None


class Kernels:
    name = "reference"

    def pack(self, parts: list[Tensor]) -> Tensor:
        """Copies matrices of [outputs, inputs] into one, in the form that `linear` and `embed` take."""
        return torch.cat(parts)

    def embed(self, token_ids: Tensor, packed: Tensor) -> Tensor:
        return F.embedding(token_ids, packed)

    def linear(self, x: Tensor, packed: Tensor) -> Tensor:
        return F.linear(x, packed)

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the RMS norm of the sum."""
        summed = residual.add_(x).float()
        return weight * (summed * torch.rsqrt(summed.square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    def rotate_and_cache(self, qkv: Tensor, rotation: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Caches the keys and values, and returns the queries as [tokens, heads, head_dim].

        `qkv` is [tokens, query, key and value heads x head_dim]. `rotation` is [tokens, cosines and sines].
        """
        num_kv_heads, head_dim = cache.shape[2], cache.shape[4]
        heads = qkv.unflatten(1, (-1, head_dim))
        cos, sin = rotation[:, None].chunk(2, dim=-1)
        low, high = heads[:, :-num_kv_heads].float().chunk(2, dim=-1)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)
        pages, offsets = batch.slots // PAGE_TOKENS, batch.slots % PAGE_TOKENS
        for side, source in zip(_bits(cache), (rotated, heads), strict=True):
            side[pages, :, offsets] = _bits(_narrowed(source[:, -num_kv_heads:], cache.dtype))
        return rotated[:, :-num_kv_heads]

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Causal attention over each request's pages, as [tokens, heads x head_dim]."""
        return torch.cat([self.attend_one(queries, cache, batch, index) for index in range(len(batch.spans))])

    def attend_one(self, queries: Tensor, cache: Tensor, batch: Batch, index: int) -> Tensor:
        """Attention for one request, computed in the type of `queries`."""
        span = batch.spans[index]
        pages = batch.page_table[index, : -(-span.context_len // PAGE_TOKENS)]
        gathered = _bits(cache)[:, pages].transpose(1, 2).flatten(2, 3)[:, None, :, : span.context_len]
        keys, values = gathered.view(cache.dtype).to(queries.dtype)
        visible = None
        if 1 < span.count < span.context_len:
            visible = torch.arange(span.context_len, device=cache.device) <= batch.positions[span.rows, None]
        attended = F.scaled_dot_product_attention(
            queries[None, span.rows].transpose(1, 2),
            keys,
            values,
            attn_mask=visible,
            is_causal=span.count == span.context_len,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1).flatten(1)

    # Whole blocks. A tuned kernel does each in one go, since a call costs as much as a small kernel.

    def project(self, x: Tensor, residual: Tensor, through: Inlet) -> Tensor:
        """Adds `x` to `residual` in place, and projects the norm of the sum."""
        out = self.linear(self.add_norm(x, residual, through.norm_weight, through.eps), through.packed)
        return out if through.bias is None else out.add_(through.bias)

    def mlp_block(self, x: Tensor, residual: Tensor, gate_and_up: Inlet, down: Tensor) -> Tensor:
        return self.linear(self.swiglu(self.project(x, residual, gate_and_up)), down)

    def attention_block(
        self,
        x: Tensor,
        residual: Tensor,
        qkv: Inlet,
        output: Tensor,
        rotation: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        queries = self.rotate_and_cache(self.project(x, residual, qkv), rotation, cache, batch)
        return self.linear(self.attend(queries, cache, batch), output)


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Torch would turn a value past FP8's range into NaN."""
    return x if x.dtype == dtype else x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _bits(x: Tensor) -> Tensor:
    """Not every build of torch can index FP8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x
