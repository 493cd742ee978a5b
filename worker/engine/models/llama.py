"""Llama 2 and 3, SmolLM2, and the other checkpoints whose model_type is `llama`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from worker.engine.batch import Batch, NamedTensors
from worker.engine.layers.attention import GroupedQueryAttention
from worker.engine.layers.context import LayerContext
from worker.engine.layers.mlp import GatedMlp
from worker.engine.layers.norm import RmsNorm
from worker.engine.layers.rotary import Rotary
from worker.engine.layers.vocabulary import Vocabulary

EMBEDDING = "model.embed_tokens"


class LlamaLayer:
    """Each block adds its input to `residual`, and returns its output for the next block to add."""

    def __init__(self, context: LayerContext, name: str) -> None:
        self.attention = GroupedQueryAttention(
            context, f"{name}.self_attn", RmsNorm(context, f"{name}.input_layernorm")
        )
        self.mlp = GatedMlp(context, f"{name}.mlp", RmsNorm(context, f"{name}.post_attention_layernorm"))

    def __call__(self, x: Tensor, residual: Tensor, rotation: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return self.mlp(self.attention(x, residual, rotation, cache, batch), residual)


class LlamaHead:
    def __init__(self, context: LayerContext, embedding: Vocabulary | None) -> None:
        self.norm = RmsNorm(context, "model.norm")
        if context.shape.tie_word_embeddings:
            self.vocabulary = embedding or Vocabulary(context, EMBEDDING)
        else:
            self.vocabulary = Vocabulary(context, "lm_head")

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.vocabulary.logits(self.norm, x, residual)


class Llama:
    def __init__(self, context: LayerContext) -> None:
        self.embedding = Vocabulary(context, EMBEDDING) if context.shard.is_first_stage else None
        self.head = LlamaHead(context, self.embedding) if context.shard.is_last_stage else None
        self.rotary = Rotary(context)
        self.layers = {index: LlamaLayer(context, f"model.layers.{index}") for index in context.own_layers()}
        self.cache_kinds = {index: layer.attention.cache_kind for index, layer in self.layers.items()}

    def forward(self, batch: Batch, caches: Mapping[int, Tensor], inputs: NamedTensors) -> NamedTensors:
        x = self.embedding.embed(batch.token_ids) if self.embedding else inputs["hidden"]
        residual = torch.zeros_like(x)
        rotation = self.rotary(batch.positions)
        for index, layer in self.layers.items():
            x = layer(x, residual, rotation, caches[index], batch)
        if self.head:
            return {"logits": self.head(x[batch.logit_rows], residual[batch.logit_rows])}
        return {"hidden": x + residual}
