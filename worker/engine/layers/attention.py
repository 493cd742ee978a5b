"""Grouped-query attention over the paged cache, split by head."""

import torch
from torch import Tensor

from worker.engine.batch import Batch
from worker.engine.layers.context import LayerContext
from worker.engine.layers.context_split import SplitContext
from worker.engine.layers.linear import SplitByInput, SplitByOutput, per_head
from worker.engine.layers.norm import RmsNorm
from worker.engine.layers.rotary import Rotary
from worker.spec.shapes import ModelShape


class GroupedQueryAttention:
    def __init__(
        self,
        context: LayerContext[ModelShape],
        layer: int,
        rotary: Rotary,
        *,
        always_biases_inputs: bool = False,
        norms_heads: bool = False,
        has_sinks: bool = False,
    ) -> None:
        shape, shard, width = context.shape, context.shard, context.shape.head_dim
        name, kv_heads = f"model.layers.{layer}.self_attn", len(shard.head_groups)
        query = per_head(f"{name}.q_proj", shape.num_attention_heads, shard.heads, width)
        key, value = (
            per_head(f"{name}.{part}_proj", shape.num_key_value_heads, shard.head_groups, width)
            for part in "kv"
        )
        qkv = SplitByOutput(
            context, shape.hidden_size, query, key, value, bias=shape.attention_bias or always_biases_inputs
        )
        self._qkv = RmsNorm(context, f"model.layers.{layer}.input_layernorm").before(qkv.packed, qkv.bias)
        self._output = SplitByInput(
            context, f"{name}.o_proj", query.num_outputs, query.rows, shape.attention_bias
        )
        self._head_norms = [RmsNorm(context, f"{name}.{part}_norm", width) for part in "qk" if norms_heads]
        self._sinks = None
        if has_sinks:
            self._sinks = context.tensor(
                f"{name}.sinks", (shape.num_attention_heads,), shard.heads, dtype=torch.float32
            )
        self._window = shape.window_of(layer)
        if self._window:
            self._cache = context.caches.of_window(2, kv_heads, width, context.cache_dtype, self._window)
        else:
            self._context = SplitContext(context, 2, kv_heads, width)
            self._cache = self._context.cache
        self._is_plain = not (has_sinks or self._window or shard.parallel.dcp > 1)
        self._kernels, self._rotary = context.kernels, rotary
        self._width, self._head_counts = width, [len(shard.heads), kv_heads, kv_heads]

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        kernels, pages = self._kernels, self._cache.pages
        rotation, paging = self._rotary(batch.positions), batch.paging(self._cache.spacing)
        if self._is_plain and not self._head_norms:
            own = kernels.attention_block(
                x, residual, self._qkv, self._output.packed, rotation, pages, paging
            )
            return self._output.complete(own)

        qkv = self._with_normed_heads(kernels.project(x, residual, self._qkv))
        queries, scale = kernels.rotate_and_cache(qkv, rotation, pages, paging), self._width**-0.5
        if self._is_plain:
            return self._output(kernels.attend(queries, pages, paging))
        if self._window:
            attended = kernels.attend_partly(queries, pages, paging, scale, self._window)
        else:
            attended = self._context.attend(queries, batch, scale)
        values = attended.values if self._sinks is None else attended.beside(self._sinks)
        return self._output(values.flatten(1).to(x.dtype))

    def _with_normed_heads(self, qkv: Tensor) -> Tensor:
        if not self._head_norms:
            return qkv
        *normed, values = qkv.unflatten(1, (-1, self._width)).split(self._head_counts, dim=1)
        normed = [norm(heads) for norm, heads in zip(self._head_norms, normed, strict=True)]
        return torch.cat([*normed, values], dim=1).flatten(1)
