"""RMS normalisation. Kernels fuse it with the residual addition before it and the projection after it."""

from collections.abc import Callable

from torch import Tensor

from worker.engine.batch import Batch
from worker.engine.kernels.operands import Inlet, Packed
from worker.engine.layers.context import LayerContext
from worker.spec.shapes import ModelShape

# Adds its input to the residual stream, and returns its output for the next block to add.
Block = Callable[[Tensor, Tensor, Batch], Tensor]
# Takes what has been normed.
Sublayer = Callable[[Tensor, Batch], Tensor]


class RmsNorm:
    def __init__(
        self, context: LayerContext[ModelShape], name: str, width: int | None = None, eps: float | None = None
    ) -> None:
        self._weight = context.tensor(f"{name}.weight", (width or context.shape.hidden_size,))
        self._eps = eps or context.shape.rms_norm_eps
        self._kernels = context.kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.norm(x, self._weight, self._eps)

    def before(self, packed: Packed, bias: Tensor | None = None) -> Inlet:
        return Inlet(self._weight, self._eps, packed, bias)

    def then(self, sublayer: Sublayer) -> Block:
        def block(x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
            return sublayer(self._kernels.add_norm(x, residual, self._weight, self._eps), batch)

        return block
