"""Linear layers split over a stage's ranks: first by output, then by input, with one sum per pair."""

from typing import NamedTuple

import torch
from torch import Tensor

from worker.engine.layers.context import LayerContext


class Projection(NamedTuple):
    name: str
    num_outputs: int
    own: range


class OutputSplitLinear:
    """This rank's outputs of several projections of one input, joined into one matrix."""

    def __init__(self, context: LayerContext, num_inputs: int, parts: list[Projection], bias: bool) -> None:
        weights = [context.read(f"{name}.weight", (size, num_inputs), own) for name, size, own in parts]
        self._kernels = context.kernels
        self._weight = context.kernels.pack(weights)
        self._bias = None
        if bias:
            self._bias = torch.cat([context.read(f"{name}.bias", (size,), own) for name, size, own in parts])

    def __call__(self, x: Tensor) -> Tensor:
        out = self._kernels.linear(x, self._weight)
        return out if self._bias is None else out.add_(self._bias)


class InputSplitLinear:
    """Takes this rank's inputs, and returns the whole output on every rank."""

    def __init__(
        self, context: LayerContext, name: str, shape: tuple[int, int], own: range, bias: bool
    ) -> None:
        self._kernels = context.kernels
        self._group = context.group
        self._weight = context.kernels.pack([context.read(f"{name}.weight", shape, range(shape[0]), own)])
        self._bias = context.read(f"{name}.bias", shape[:1]).clone() if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        out = self._group.all_reduce(self._kernels.linear(x, self._weight))
        return out if self._bias is None else out.add_(self._bias)
