"""The kernel interface over the compiled library. Tensors are contiguous and bfloat16."""

import ctypes
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from worker.engine.batch import Batch
from worker.engine.kernels.cpu.arena import HugePageArena
from worker.engine.kernels.reference import Kernels

# Past this many tokens, torch's blocked kernels overtake the ones written for decoding.
FEW_ROWS = 16

_POINTER, _INTEGER = [ctypes.c_void_p], [ctypes.c_int64]
_SIGNATURES = {
    "linear": _POINTER * 3 + _INTEGER * 3,
    "swiglu": _POINTER * 2 + _INTEGER * 2,
    "add_norm": _POINTER * 4 + _INTEGER * 2 + [ctypes.c_float],
    "rotate_and_cache": _POINTER * 6 + _INTEGER * 4,
    "attend": _POINTER * 7 + _INTEGER * 5,
    "norm_linear": _POINTER * 5 + _INTEGER * 3 + [ctypes.c_float],
    "swiglu_linear": _POINTER * 3 + _INTEGER * 3,
    "rotary_attention": _POINTER * 9 + _INTEGER * 5,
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
        if rows > FEW_ROWS and self._torch_is_fast:
            return F.linear(x, packed)
        outputs = packed.shape[0]
        out = x.new_empty(rows, outputs)
        if not self._library.linear(out.data_ptr(), x.data_ptr(), packed.data_ptr(), rows, outputs, width):
            raise MemoryError
        return out

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        rows, both = gate_and_up.shape
        out = gate_and_up.new_empty(rows, both // 2)
        self._library.swiglu(out.data_ptr(), gate_and_up.data_ptr(), rows, both // 2)
        return out

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        self._library.add_norm(
            out.data_ptr(), x.data_ptr(), residual.data_ptr(), weight.data_ptr(), *x.shape, eps
        )
        return out

    def rotate_and_cache(self, qkv: Tensor, rotation: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        rows, width = qkv.shape
        _, _, num_kv_heads, _, head_dim = cache.shape
        num_heads = width // head_dim - 2 * num_kv_heads
        queries = qkv.new_empty(rows, num_heads, head_dim)
        pointers = (queries.data_ptr(), qkv.data_ptr(), rotation.data_ptr(), *_keys_and_values(cache))
        self._library.rotate_and_cache(
            *pointers, batch.slots.data_ptr(), rows, num_heads, num_kv_heads, head_dim
        )
        return queries

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        if all(span.count <= FEW_ROWS for span in batch.spans):
            return self._attend_paged(queries, cache, batch.page_table, batch.owners, batch.positions)
        for_torch = queries if self._torch_is_fast else queries.float()
        parts = []
        for index, span in enumerate(batch.spans):
            if span.count > FEW_ROWS:
                parts.append(self.attend_one(for_torch, cache, batch, index))
            else:
                owners, positions = batch.owners[span.rows], batch.positions[span.rows]
                parts.append(
                    self._attend_paged(queries[span.rows], cache, batch.page_table, owners, positions)
                )
        return torch.cat(parts)

    def norm_linear(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, packed: Tensor) -> Tensor:
        rows = x.shape[0]
        if not 0 < rows <= FEW_ROWS:
            return super().norm_linear(x, residual, weight, eps, packed)
        outputs, width = packed.shape
        out = x.new_empty(rows, outputs)
        pointers = (out.data_ptr(), x.data_ptr(), residual.data_ptr(), weight.data_ptr(), packed.data_ptr())
        if not self._library.norm_linear(*pointers, rows, outputs, width, eps):
            raise MemoryError
        return out

    def swiglu_linear(self, gate_and_up: Tensor, packed: Tensor) -> Tensor:
        rows = gate_and_up.shape[0]
        if not 0 < rows <= FEW_ROWS:
            return super().swiglu_linear(gate_and_up, packed)
        outputs, width = packed.shape
        out = gate_and_up.new_empty(rows, outputs)
        pointers = (out.data_ptr(), gate_and_up.data_ptr(), packed.data_ptr())
        if not self._library.swiglu_linear(*pointers, rows, outputs, width):
            raise MemoryError
        return out

    def rotary_attention(self, qkv: Tensor, rotation: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        rows, width = qkv.shape
        if rows > FEW_ROWS:
            return super().rotary_attention(qkv, rotation, cache, batch)
        _, _, num_kv_heads, _, head_dim = cache.shape
        num_heads = width // head_dim - 2 * num_kv_heads
        out = qkv.new_empty(rows, num_heads * head_dim)
        tensors = (out.data_ptr(), qkv.data_ptr(), rotation.data_ptr(), *_keys_and_values(cache))
        indices = (
            batch.slots.data_ptr(),
            batch.page_table.data_ptr(),
            batch.owners.data_ptr(),
            batch.positions.data_ptr(),
        )
        sizes = (batch.page_table.shape[1], rows, num_heads, num_kv_heads, head_dim)
        self._library.rotary_attention(*tensors, *indices, *sizes)
        return out

    def _attend_paged(
        self, queries: Tensor, cache: Tensor, page_table: Tensor, owners: Tensor, positions: Tensor
    ) -> Tensor:
        rows, num_heads, head_dim = queries.shape
        out = queries.new_empty(rows, num_heads * head_dim)
        tensors = (out.data_ptr(), queries.data_ptr(), *_keys_and_values(cache))
        indices = (page_table.data_ptr(), owners.data_ptr(), positions.data_ptr(), page_table.shape[1])
        self._library.attend(*tensors, *indices, rows, num_heads, cache.shape[2], head_dim)
        return out


def _keys_and_values(cache: Tensor) -> tuple[int, int]:
    keys = cache.data_ptr()
    return keys, keys + cache.nbytes // 2
