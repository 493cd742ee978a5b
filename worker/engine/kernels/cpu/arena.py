"""Memory for weights. Decoding streams all of them, and on small pages would miss the TLB every 4 KB."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

REGION_BYTES = 2**30
CACHE_LINE_BYTES = 64


class HugePageArena:
    """Packs tensors into large regions, which cost memory only as they fill."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        if size > len(self._free):
            region = mmap.mmap(-1, max(REGION_BYTES, size), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(AttributeError, OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        taken = self._free[:size]
        self._free = self._free[size + -size % CACHE_LINE_BYTES :]
        return taken.view(dtype).view(rows, columns)
