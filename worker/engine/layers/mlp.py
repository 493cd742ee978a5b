"""The gated feed-forward block."""

from torch import Tensor

from worker.engine.layers.context import LayerContext
from worker.engine.layers.linear import Projection, SplitByInput, split_by_output
from worker.engine.layers.norm import RmsNorm


class GatedMlp:
    def __init__(self, context: LayerContext, name: str, norm: RmsNorm) -> None:
        shape, own = context.shape, context.shard.intermediate
        parts = [
            Projection(f"{name}.{part}", shape.intermediate_size, own) for part in ("gate_proj", "up_proj")
        ]
        self._kernels = context.kernels
        self._gate_and_up = split_by_output(context, norm, parts, shape.mlp_bias)
        self._down = SplitByInput(context, f"{name}.down_proj", shape.intermediate_size, own, shape.mlp_bias)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._down.complete(self._kernels.mlp_block(x, residual, self._gate_and_up, self._down.packed))
