"""Grouped-query attention over the paged cache, split by head."""

from torch import Tensor

from worker.engine.batch import Batch
from worker.engine.layers.cache import PagedKeysAndValues
from worker.engine.layers.context import LayerContext
from worker.engine.layers.linear import Projection, SplitByInput, split_by_output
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
        bias = shape.attention_bias
        self.cache_kind = PagedKeysAndValues(len(shard.kv_heads), shape.head_dim, context.cache_dtype)
        self._kernels = context.kernels
        self._qkv = split_by_output(context, norm, [query, key, value], bias)
        self._output = SplitByInput(context, f"{name}.o_proj", query.num_outputs, query.own, bias)

    def __call__(self, x: Tensor, residual: Tensor, rotation: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        own = self._kernels.attention_block(
            x, residual, self._qkv, self._output.packed, rotation, cache, batch
        )
        return self._output.complete(own)
