"""Grouped-query attention over the paged cache, split by head."""

from torch import Tensor

from worker.engine.batch import Batch
from worker.engine.layers.cache import PagedKeysAndValues
from worker.engine.layers.context import LayerContext
from worker.engine.layers.linear import InputSplitLinear, OutputSplitLinear, Projection
from worker.engine.layers.norm import RmsNorm


class GroupedQueryAttention:
    def __init__(self, context: LayerContext, name: str, norm: RmsNorm) -> None:
        shape, shard = context.shape, context.shard

        def projection(part: str, num_heads: int, own: range) -> Projection:
            dim = shape.head_dim
            return Projection(f"{name}.{part}", num_heads * dim, range(own.start * dim, own.stop * dim))

        query = projection("q_proj", shape.num_attention_heads, shard.heads)
        key = projection("k_proj", shape.num_key_value_heads, shard.kv_heads)
        value = projection("v_proj", shape.num_key_value_heads, shard.kv_heads)
        hidden, bias = shape.hidden_size, shape.attention_bias
        self.cache_kind = PagedKeysAndValues(len(shard.kv_heads), shape.head_dim, context.dtype)
        self._kernels = context.kernels
        self._norm = norm
        self._qkv = OutputSplitLinear(context, hidden, [query, key, value], bias)
        self._output = InputSplitLinear(
            context, f"{name}.o_proj", (hidden, query.num_outputs), query.own, bias
        )

    def __call__(self, x: Tensor, residual: Tensor, rotation: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        qkv = self._qkv.after_norm(self._norm, x, residual)
        return self._output(self._kernels.rotary_attention(qkv, rotation, cache, batch))
