"""Rotary position embeddings."""

import math

import torch
from torch import Tensor

from worker.engine.layers.context import LayerContext
from worker.spec.model import Rope


class Rotary:
    def __init__(self, context: LayerContext) -> None:
        self._frequencies = _frequencies(context.shape.rope, context.shape.head_dim).to(context.device)

    def __call__(self, positions: Tensor) -> Tensor:
        """The float32 cosines, then sines, of each position: [tokens, head_dim]."""
        angles = positions[:, None] * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _frequencies(rope: Rope, head_dim: int) -> Tensor:
    plain: Tensor = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope.rope_type == "linear":
        return plain / rope.factor
    if rope.rope_type == "llama3":
        # Slow waves are stretched, fast ones are kept, and those between are blended.
        turns = plain * rope.original_max_position_embeddings / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        return torch.lerp(plain / rope.factor, plain, kept)
    return plain
