"""RMS normalisation, fused with the residual addition before it."""

from torch import Tensor

from worker.engine.layers.context import LayerContext


class AddNorm:
    def __init__(self, context: LayerContext, name: str) -> None:
        self._kernels = context.kernels
        self._weight = context.read(f"{name}.weight", (context.shape.hidden_size,)).clone()
        self._eps = context.shape.rms_norm_eps

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to `residual` in place, and returns the norm of the sum."""
        return self._kernels.add_norm(x, residual, self._weight, self._eps)
