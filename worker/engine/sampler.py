"""From logits to tokens."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from worker.engine.messages import Chunk, Sampling

# Dividing by less overflows, and gives the greedy token anyway.
LOWEST_TEMPERATURE = 1e-4
# Most of the probability nearly always lies in this many tokens, which spares sorting the vocabulary.
LIKELY_TOKENS = 256


def sample(logits: Tensor, chunks: Sequence[Chunk]) -> list[list[int]]:
    """`logits` has `num_logits` rows for each chunk, in order."""
    rows = iter(logits.float())
    tokens = []
    for chunk in chunks:
        end = chunk.start + len(chunk.tokens)
        tokens.append([_draw(next(rows), chunk.sampling, at) for at in range(end - chunk.num_logits, end)])
    return tokens


def _draw(logits: Tensor, sampling: Sampling, position: int) -> int:
    if sampling.temperature < LOWEST_TEMPERATURE:
        return int(logits.max(0).indices)
    probabilities, token_ids = _candidates((logits / sampling.temperature).softmax(0), sampling)
    cumulative = probabilities.cumsum(0)
    index = int(torch.searchsorted(cumulative, cumulative[-1] * _uniform(sampling.seed, position)))
    return index if token_ids is None else int(token_ids[index])


def _candidates(probabilities: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | None]:
    """What top-k and then top-p leave, with its token ids if that is not the whole vocabulary."""
    if sampling.top_k is None and sampling.top_p >= 1:
        return probabilities, None
    best, token_ids = probabilities.topk(min(sampling.top_k or LIKELY_TOKENS, len(probabilities)))
    if sampling.top_k:
        best = best / best.sum()
    elif best.sum() < sampling.top_p:
        best, token_ids = probabilities.sort(descending=True)
    count = int((best.cumsum(0) < sampling.top_p).sum()) + 1
    return best[:count], token_ids[:count]


def _uniform(seed: int, position: int) -> float:
    """Depends on nothing else, so a seed gives the same answer in any batch and after preemption."""
    digest = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=6).digest()
    return (int.from_bytes(digest) + 1) / 2**48
