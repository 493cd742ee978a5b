"""Linear layers split over a stage's ranks: first by output, then by input, with one sum per pair."""

from typing import NamedTuple

import torch
from torch import Tensor

from worker.engine.kernels import Inlet
from worker.engine.layers.context import LayerContext
from worker.engine.layers.norm import RmsNorm


class Projection(NamedTuple):
    name: str
    num_outputs: int
    own: range


def split_by_output(context: LayerContext, norm: RmsNorm, parts: list[Projection], bias: bool) -> Inlet:
    """This rank's outputs of several projections of the residual stream, joined into one matrix."""
    hidden = context.shape.hidden_size
    packed = context.kernels.pack(
        [context.read(f"{name}.weight", (size, hidden), own) for name, size, own in parts]
    )
    if not bias:
        return norm.before(packed)
    return norm.before(
        packed, torch.cat([context.read(f"{name}.bias", (size,), own) for name, size, own in parts])
    )


class SplitByInput:
    """This rank's inputs of a projection back to the residual stream."""

    def __init__(self, context: LayerContext, name: str, num_inputs: int, own: range, bias: bool) -> None:
        hidden = context.shape.hidden_size
        self.packed = context.kernels.pack(
            [context.read(f"{name}.weight", (hidden, num_inputs), range(hidden), own)]
        )
        self._bias = context.read(f"{name}.bias", (hidden,)).clone() if bias else None
        self._group = context.group

    def complete(self, own_product: Tensor) -> Tensor:
        """The whole output, on every rank."""
        out = self._group.all_reduce(own_product)
        return out if self._bias is None else out.add_(self._bias)
