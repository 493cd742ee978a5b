"""A matrix with a row per token, split by token: the embedding, the output head, or both when tied."""

from torch import Tensor

from worker.engine.layers.context import LayerContext
from worker.engine.layers.norm import RmsNorm


class Vocabulary:
    def __init__(self, context: LayerContext, name: str) -> None:
        self._kernels = context.kernels
        self._group = context.group
        self._own = context.shard.vocab
        self._size = context.shape.vocab_size
        shape = (self._size, context.shape.hidden_size)
        self._weight = context.kernels.pack([context.read(f"{name}.weight", shape, self._own)])

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = token_ids - self._own.start
        nearest = rows.clamp(0, len(self._own) - 1)
        return self._group.all_reduce(self._kernels.embed(nearest, self._weight) * (rows == nearest)[:, None])

    def logits(self, norm: RmsNorm, x: Tensor, residual: Tensor) -> Tensor:
        """Whole on the stage's first rank, which is the one that samples."""
        own = self._kernels.project(x, residual, norm.before(self._weight))
        return self._group.gather_columns(own, self._size)
