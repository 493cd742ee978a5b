"""The two ends of a model. Their matrices have a row per token, and are split by token."""

import torch
from torch import Tensor

from worker.engine.layers.context import LayerContext
from worker.engine.layers.norm import RmsNorm
from worker.spec.shapes import ModelShape


class Ends:
    """The embedding on the first stage, and the last norm and the output head on the last."""

    def __init__(self, context: LayerContext[ModelShape], embedding: str, norm: str, head: str) -> None:
        shape, shard = context.shape, context.shard
        self.is_first, self.is_last = shard.is_first_stage, shard.is_last_stage
        self._kernels, self._group, self._dtype = context.kernels, context.group, context.dtype
        self._size, self._own = shape.vocab_size, shard.share(shape.vocab_size)
        head = embedding if context.checkpoint.ties(head, shape.tie_word_embeddings) else head
        tables = {
            name: context.pack(context.checkpoint.matrix(name, (self._size, shape.hidden_size), self._own))
            for name in {*[embedding] * self.is_first, *[head] * self.is_last}
        }
        if self.is_first:
            self._embedding = tables[embedding]
        if self.is_last:
            self._head = RmsNorm(context, norm).before(tables[head])

    def embed(self, token_ids: Tensor) -> Tensor:
        if len(self._own) == self._size:
            return self._kernels.embed(token_ids, self._embedding, self._dtype)
        rows = token_ids - self._own.start
        nearest = rows.clamp(0, len(self._own) - 1)
        own = self._kernels.embed(nearest, self._embedding, self._dtype)
        return self._group.all_reduce(own * (rows == nearest)[:, None])

    def logits(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Whole on the stage's first rank, which is the one that samples."""
        own = self._kernels.logits(x, torch.zeros_like(x) if residual is None else residual, self._head)
        return self._group.gather_columns(own, self._size)
