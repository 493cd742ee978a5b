"""The kinds of cache that a layer may declare."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from worker.engine.messages import PAGE_TOKENS


@dataclass(frozen=True)
class PagedKeysAndValues:
    num_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def bytes_per_page(self) -> int:
        return math.prod(self._shape(1)) * self.dtype.itemsize

    def allocate(self, num_pages: int, device: torch.device) -> Tensor:
        """Left uninitialised, so that a CPU commits a page's memory only once it is used."""
        return torch.empty(self._shape(num_pages), dtype=self.dtype, device=device)

    def _shape(self, num_pages: int) -> tuple[int, ...]:
        return (2, num_pages, self.num_heads, PAGE_TOKENS, self.head_dim)
