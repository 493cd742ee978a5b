"""The kernel interface over the compiled library. Tensors are contiguous and bfloat16; a cache may be FP8."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from worker.engine.batch import Paging
from worker.engine.kernels.cpu.arena import HugePageArena
from worker.engine.kernels.operands import Activation, Inlet, Packed
from worker.engine.kernels.reference import Kernels
from worker.engine.weights.matrix import PLAIN, Matrix

# Past this many tokens, torch's blocked kernels overtake the ones written for decoding.
FEW_ROWS = 16
FEW_ROWS_OF_PAIRS = 96  # for products, where ours have bfloat16 instructions too
MOST_STACK_VALUES = 2**19

_POINTER, _INTEGER = [ctypes.c_void_p], [ctypes.c_int64]
_CACHE = _POINTER * 2 + _INTEGER
_SIGNATURES = {
    "linear": _POINTER * 3 + _INTEGER * 3,
    "swiglu": _POINTER * 2 + _INTEGER * 2,
    "add_norm": _POINTER * 4 + _INTEGER * 2 + [ctypes.c_float],
    "rotate_and_cache": _POINTER * 3 + _CACHE + _POINTER + _INTEGER * 4,
    "attend": _POINTER * 2 + _CACHE + _POINTER * 3 + _INTEGER * 5,
    "mlp_block": _POINTER * 6 + _INTEGER * 3 + [ctypes.c_float],
    "attention_block": _POINTER * 7 + _CACHE + _POINTER * 4 + _INTEGER * 6 + [ctypes.c_float],
}


def _has_bfloat16_products() -> bool:
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


class NativeKernels(Kernels):
    def __init__(self, library: Path, torch_multiplies_bfloat16: bool | None = None) -> None:
        """Torch wins at long prompts only on a CPU with bfloat16 instructions; elsewhere it emulates them."""
        self._arena = HugePageArena()
        self._library = ctypes.CDLL(str(library))
        for function, parameters in _SIGNATURES.items():
            getattr(self._library, function).argtypes = parameters
        self._library.instructions.restype = ctypes.c_char_p
        self.name = f"native {self._library.instructions().decode()}"
        self._few_rows = FEW_ROWS_OF_PAIRS if self.name.endswith("BF16") else FEW_ROWS
        self.is_threaded = bool(self._library.is_threaded())
        self._torch_is_fast = (
            _has_bfloat16_products() if torch_multiplies_bfloat16 is None else torch_multiplies_bfloat16
        )

    def pack(self, parts: Sequence[Matrix]) -> Packed:
        if not _are_plain(parts):
            return super().pack(parts)
        *stack, _, width = parts[0].shape
        rows = sum(part.data.numel() for part in parts) // width
        joined = self._arena.matrix(rows, width, torch.bfloat16).view(*stack, -1, width)
        return Packed((Matrix(torch.cat([part.data for part in parts], dim=-2, out=joined)),))

    def linear(self, x: Tensor, packed: Packed) -> Tensor:
        if not _are_plain(packed.parts):
            return super().linear(x, packed)
        x, weights = x.contiguous(), _weights(packed)
        rows, width = x.shape
        if rows > self._few_rows and self._torch_is_fast:
            return F.linear(x, weights)
        outputs = weights.shape[0]
        out = x.new_empty(rows, outputs)
        if not self._library.linear(*_pointers(out, x, weights), rows, outputs, width):
            raise MemoryError
        return out

    def activate(self, gate_and_up: Tensor, how: Activation) -> Tensor:
        if how != Activation():
            return super().activate(gate_and_up, how)
        rows, both = gate_and_up.shape
        out = gate_and_up.new_empty(rows, both // 2)
        self._library.swiglu(*_pointers(out, gate_and_up), rows, both // 2)
        return out

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        self._library.add_norm(*_pointers(out, x, residual, weight), *x.shape, eps)
        return out

    def rotate_and_cache(self, qkv: Tensor, rotation: Tensor, cache: Tensor, paging: Paging) -> Tensor:
        rows, width = qkv.shape
        if len(paging.writers) < rows:
            return super().rotate_and_cache(qkv, rotation, cache, paging)
        _, _, num_kv_heads, _, head_dim = cache.shape
        num_heads = width // head_dim - 2 * num_kv_heads
        queries = qkv.new_empty(rows, num_heads, head_dim)
        pointers = (*_pointers(queries, qkv, rotation), *_cache_arguments(cache))
        self._library.rotate_and_cache(
            *pointers, paging.slots.data_ptr(), rows, num_heads, num_kv_heads, head_dim
        )
        return queries

    def attend(self, queries: Tensor, cache: Tensor, paging: Paging) -> Tensor:
        if _has_few_rows_each(paging):
            return self._attend_paged(queries, cache, paging.page_table, paging.owners, paging.positions)
        for_torch = queries if self._torch_is_fast else queries.float()
        parts = []
        for index, span in enumerate(paging.spans):
            if span.count > FEW_ROWS:
                parts.append(self.attend_one(for_torch, cache, paging, index).to(queries.dtype))
            else:
                owners, positions = paging.owners[span.rows], paging.positions[span.rows]
                parts.append(
                    self._attend_paged(queries[span.rows], cache, paging.page_table, owners, positions)
                )
        return torch.cat(parts)

    def mlp_block(self, x: Tensor, residual: Tensor, gate_and_up: Inlet, down: Packed) -> Tensor:
        if not self._fits_one_call(x, gate_and_up, down):
            return super().mlp_block(x, residual, gate_and_up, down)
        out = torch.empty_like(x)
        tensors = _pointers(
            out, x, residual, gate_and_up.norm_weight, _weights(gate_and_up.packed), _weights(down)
        )
        if not self._library.mlp_block(*tensors, *x.shape, _weights(down).shape[1], gate_and_up.eps):
            raise MemoryError
        return out

    def attention_block(
        self,
        x: Tensor,
        residual: Tensor,
        qkv: Inlet,
        output: Packed,
        rotation: Tensor,
        cache: Tensor,
        paging: Paging,
    ) -> Tensor:
        if not (self._fits_one_call(x, qkv, output) and _has_few_rows_each(paging)):
            return super().attention_block(x, residual, qkv, output, rotation, cache, paging)
        _, _, num_kv_heads, _, head_dim = cache.shape
        out = torch.empty_like(x)
        tensors = _pointers(
            out, x, residual, qkv.norm_weight, _weights(qkv.packed), _weights(output), rotation
        )
        indices = _pointers(paging.slots, paging.page_table, paging.owners, paging.positions)
        sizes = (
            paging.page_table.shape[1],
            *x.shape,
            _weights(output).shape[1] // head_dim,
            num_kv_heads,
            head_dim,
        )
        if not self._library.attention_block(*tensors, *_cache_arguments(cache), *indices, *sizes, qkv.eps):
            raise MemoryError
        return out

    def _fits_one_call(self, x: Tensor, inlet: Inlet, outlet: Packed) -> bool:
        if not _are_plain([*inlet.packed.parts, *outlet.parts]):
            return False
        rows, outputs = x.shape[0], _weights(inlet.packed).shape[0]
        return inlet.bias is None and rows <= self._few_rows and rows * outputs <= MOST_STACK_VALUES

    def _attend_paged(
        self, queries: Tensor, cache: Tensor, page_table: Tensor, owners: Tensor, positions: Tensor
    ) -> Tensor:
        rows, num_heads, head_dim = queries.shape
        out = queries.new_empty(rows, num_heads * head_dim)
        tensors = (*_pointers(out, queries), *_cache_arguments(cache))
        indices = (*_pointers(page_table, owners, positions), page_table.shape[1])
        self._library.attend(*tensors, *indices, rows, num_heads, cache.shape[2], head_dim)
        return out


def _are_plain(parts: Sequence[Matrix]) -> bool:
    return all(part.format == PLAIN for part in parts)


def _weights(packed: Packed) -> Tensor:
    return packed.parts[0].data


def _has_few_rows_each(paging: Paging) -> bool:
    return all(span.count <= FEW_ROWS for span in paging.spans)


def _pointers(*tensors: Tensor) -> Iterator[int]:
    return map(Tensor.data_ptr, tensors)


def _cache_arguments(cache: Tensor) -> tuple[int, int, int]:
    keys = cache.data_ptr()
    return keys, keys + cache.nbytes // 2, cache.itemsize
