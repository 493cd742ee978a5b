"""DeepSeek V4: several residual streams, compressed attention, and first layers routed by token id."""

from worker.engine.batch import Batch, NamedTensors
from worker.engine.kernels.operands import Activation
from worker.engine.layers.compressed_attention import CompressedAttention
from worker.engine.layers.context import LayerContext
from worker.engine.layers.expert_storage import one_by_one
from worker.engine.layers.mixture import Mixture, Router
from worker.engine.layers.mlp import SHORT_NAMES, GatedMlp
from worker.engine.layers.norm import RmsNorm, Sublayer
from worker.engine.layers.residuals import HyperConnection, StreamGate
from worker.engine.layers.rotary import Rotary
from worker.engine.layers.vocabulary import Ends
from worker.spec.shapes import (
    CompressedShape,
    Rope,
)


class DeepseekV4:
    def __init__(self, context: LayerContext[CompressedShape]) -> None:
        shape = context.shape
        stretched = shape.rope.model_copy(
            update={"rope_theta": shape.compress_rope_theta, "attention_factor": 1.0}
        )
        near, far = (
            Rotary(context, rope, shape.qk_rope_head_dim)
            for rope in (Rope(rope_theta=shape.rope.rope_theta), stretched)
        )
        self._ends = Ends(context, "embed", "norm", "head")
        self._last_gate = StreamGate(context, "hc_head") if self._ends.is_last else None
        self._streams = shape.hc_mult
        self._blocks: list[HyperConnection] = []
        for index in context.own_layers():
            name, ratio = f"layers.{index}", shape.compress_ratios[index]
            halves: dict[str, Sublayer] = {
                "attn": CompressedAttention(context, f"{name}.attn", ratio, far if ratio else near),
                "ffn": _mixture(context, f"{name}.ffn", is_hashed=index < shape.num_hash_layers),
            }
            self._blocks += [
                HyperConnection(context, f"{name}.hc_{half}", RmsNorm(context, f"{name}.{half}_norm"), inner)
                for half, inner in halves.items()
            ]

    def forward(self, batch: Batch, inputs: NamedTensors) -> NamedTensors:
        if self._ends.is_first:
            streams = self._ends.embed(batch.token_ids)[:, None].expand(-1, self._streams, -1)
        else:
            streams = inputs["streams"]
        for block in self._blocks:
            streams = block(streams, batch)
        if self._last_gate:
            return {"logits": self._ends.logits(*self._last_gate(streams[batch.logit_rows]))}
        return {"streams": streams}


def _mixture(context: LayerContext[CompressedShape], name: str, is_hashed: bool) -> Mixture:
    inner, limit = context.shape.shared_inner, context.shape.swiglu_limit
    activation = Activation("swiglu", limit, limit)
    gate = f"{name}.gate"
    return Mixture(
        context,
        Router(context, gate, table="tid2eid") if is_hashed else Router(context, gate, preference="bias"),
        one_by_one(context, f"{name}.experts", SHORT_NAMES, activation),
        GatedMlp(context, f"{name}.shared_experts", inner, activation, SHORT_NAMES) if inner else None,
    )
