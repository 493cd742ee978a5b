"""RMS normalisation. Kernels fuse it with the residual addition before it and the projection after it."""

from worker.engine.layers.context import LayerContext


class RmsNorm:
    def __init__(self, context: LayerContext, name: str) -> None:
        self.weight = context.read(f"{name}.weight", (context.shape.hidden_size,)).clone()
        self.eps = context.shape.rms_norm_eps
