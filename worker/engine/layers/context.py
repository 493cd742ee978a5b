"""What a layer needs in order to load and run its own slice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from worker.engine.kernels import Kernels
from worker.engine.parallel.group import TensorGroup
from worker.engine.weights.safetensors import Checkpoint
from worker.spec.model import ModelShape
from worker.spec.sharding import Shard


@dataclass
class LayerContext:
    shape: ModelShape
    shard: Shard
    checkpoint: Checkpoint
    kernels: Kernels
    group: TensorGroup
    device: torch.device
    dtype: torch.dtype
    has_fp8_cache: bool = False
    on_progress: Callable[[float], None] = lambda fraction: None
    weight_bytes: int = 0

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.has_fp8_cache else self.dtype

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        """May be a view that keeps the checkpoint's file mapped: pack or copy it."""
        part = self.checkpoint.read(name, shape, *ranges)
        self.weight_bytes += part.numel() * self.dtype.itemsize
        return part.to(self.device, self.dtype)

    def own_layers(self) -> Iterator[int]:
        """The numbers of this stage's layers, with progress reported as each is loaded."""
        for done, index in enumerate(self.shard.layers, start=1):
            yield index
            self.on_progress(done / len(self.shard.layers))
