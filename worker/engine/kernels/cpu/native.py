"""The kernel interface over the compiled library. Tensors are contiguous and bfloat16; a cache may be FP8."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from worker.engine.batch import Batch
from worker.engine.kernels.cpu.arena import HugePageArena
from worker.engine.kernels.reference import Inlet, Kernels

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

    def pack(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(
            parts, out=self._arena.matrix(sum(map(len, parts)), parts[0].shape[1], torch.bfloat16)
        )

    def linear(self, x: Tensor, packed: Tensor) -> Tensor:
        rows, width = x.shape
        if rows > self._few_rows and self._torch_is_fast:
            return F.linear(x, packed)
        outputs = packed.shape[0]
        out = x.new_empty(rows, outputs)
        if not self._library.linear(*_pointers(out, x, packed), rows, outputs, width):
            raise MemoryError
        return out

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        rows, both = gate_and_up.shape
        out = gate_and_up.new_empty(rows, both // 2)
        self._library.swiglu(*_pointers(out, gate_and_up), rows, both // 2)
        return out

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        self._library.add_norm(*_pointers(out, x, residual, weight), *x.shape, eps)
        return out

    def rotate_and_cache(self, qkv: Tensor, rotation: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        rows, width = qkv.shape
        _, _, num_kv_heads, _, head_dim = cache.shape
        num_heads = width // head_dim - 2 * num_kv_heads
        queries = qkv.new_empty(rows, num_heads, head_dim)
        pointers = (*_pointers(queries, qkv, rotation), *_cache_arguments(cache))
        self._library.rotate_and_cache(
            *pointers, batch.slots.data_ptr(), rows, num_heads, num_kv_heads, head_dim
        )
        return queries

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        if _has_few_rows_each(batch):
            return self._attend_paged(queries, cache, batch.page_table, batch.owners, batch.positions)
        for_torch = queries if self._torch_is_fast else queries.float()
        parts = []
        for index, span in enumerate(batch.spans):
            if span.count > FEW_ROWS:
                parts.append(self.attend_one(for_torch, cache, batch, index).to(queries.dtype))
            else:
                owners, positions = batch.owners[span.rows], batch.positions[span.rows]
                parts.append(
                    self._attend_paged(queries[span.rows], cache, batch.page_table, owners, positions)
                )
        return torch.cat(parts)

    def mlp_block(self, x: Tensor, residual: Tensor, gate_and_up: Inlet, down: Tensor) -> Tensor:
        if not self._fits_one_call(x, gate_and_up):
            return super().mlp_block(x, residual, gate_and_up, down)
        out = torch.empty_like(x)
        tensors = _pointers(out, x, residual, gate_and_up.norm_weight, gate_and_up.packed, down)
        if not self._library.mlp_block(*tensors, *x.shape, down.shape[1], gate_and_up.eps):
            raise MemoryError
        return out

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
        if not (self._fits_one_call(x, qkv) and _has_few_rows_each(batch)):
            return super().attention_block(x, residual, qkv, output, rotation, cache, batch)
        _, _, num_kv_heads, _, head_dim = cache.shape
        out = torch.empty_like(x)
        tensors = _pointers(out, x, residual, qkv.norm_weight, qkv.packed, output, rotation)
        indices = _pointers(batch.slots, batch.page_table, batch.owners, batch.positions)
        sizes = (batch.page_table.shape[1], *x.shape, output.shape[1] // head_dim, num_kv_heads, head_dim)
        if not self._library.attention_block(*tensors, *_cache_arguments(cache), *indices, *sizes, qkv.eps):
            raise MemoryError
        return out

    def _fits_one_call(self, x: Tensor, inlet: Inlet) -> bool:
        rows, outputs = x.shape[0], inlet.packed.shape[0]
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


def _has_few_rows_each(batch: Batch) -> bool:
    return all(span.count <= FEW_ROWS for span in batch.spans)


def _pointers(*tensors: Tensor) -> Iterator[int]:
    return map(Tensor.data_ptr, tensors)


def _cache_arguments(cache: Tensor) -> tuple[int, int, int]:
    keys = cache.data_ptr()
    return keys, keys + cache.nbytes // 2, cache.itemsize
