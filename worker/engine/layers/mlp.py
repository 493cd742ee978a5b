"""The gated feed-forward block."""

from torch import Tensor

from worker.engine.layers.context import LayerContext
from worker.engine.layers.linear import InputSplitLinear, OutputSplitLinear, Projection


class GatedMlp:
    def __init__(self, context: LayerContext, name: str) -> None:
        shape, own = context.shape, context.shard.intermediate
        hidden, inner = shape.hidden_size, shape.intermediate_size
        parts = [Projection(f"{name}.{part}", inner, own) for part in ("gate_proj", "up_proj")]
        self._kernels = context.kernels
        self._gate_and_up = OutputSplitLinear(context, hidden, parts, shape.mlp_bias)
        self._down = InputSplitLinear(context, f"{name}.down_proj", (hidden, inner), own, shape.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.swiglu(self._gate_and_up(x)))
