"""Linear layers split over a stage's ranks: first by output, then by input, with one sum per pair."""

from typing import NamedTuple

import torch
from torch import Tensor

from worker.engine.layers.context import LayerContext
from worker.engine.layers.norm import RmsNorm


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

    def after_norm(self, norm: RmsNorm, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to `residual` in place, and projects the norm of the sum."""
        out = self._kernels.norm_linear(x, residual, norm.weight, norm.eps, self._weight)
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
        return self._summed(self._kernels.linear(x, self._weight))

    def after_swiglu(self, gate_and_up: Tensor) -> Tensor:
        return self._summed(self._kernels.swiglu_linear(gate_and_up, self._weight))

    def _summed(self, part: Tensor) -> Tensor:
        out = self._group.all_reduce(part)
        return out if self._bias is None else out.add_(self._bias)
