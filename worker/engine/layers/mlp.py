"""The gated feed-forward block."""

from torch import Tensor

from worker.engine.layers.context import LayerContext
from worker.engine.layers.linear import InputSplitLinear, OutputSplitLinear, Projection
from worker.engine.layers.norm import RmsNorm


class GatedMlp:
    def __init__(self, context: LayerContext, name: str, norm: RmsNorm) -> None:
        shape, own = context.shape, context.shard.intermediate
        hidden, inner = shape.hidden_size, shape.intermediate_size
        parts = [Projection(f"{name}.{part}", inner, own) for part in ("gate_proj", "up_proj")]
        self._norm = norm
        self._gate_and_up = OutputSplitLinear(context, hidden, parts, shape.mlp_bias)
        self._down = InputSplitLinear(context, f"{name}.down_proj", (hidden, inner), own, shape.mlp_bias)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._down.after_swiglu(self._gate_and_up.after_norm(self._norm, x, residual))
