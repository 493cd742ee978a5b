"""RMS normalisation. Kernels fuse it with the residual addition before it and the projection after it."""

from torch import Tensor

from worker.engine.kernels import Inlet
from worker.engine.layers.context import LayerContext


class RmsNorm:
    def __init__(self, context: LayerContext, name: str) -> None:
        self._weight = context.read(f"{name}.weight", (context.shape.hidden_size,)).clone()
        self._eps = context.shape.rms_norm_eps

    def before(self, packed: Tensor, bias: Tensor | None = None) -> Inlet:
        return Inlet(self._weight, self._eps, packed, bias)
