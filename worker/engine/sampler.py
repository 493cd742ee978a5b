"""From logits to tokens."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from worker.engine.messages import Chunk, Logprobs, Sampling, Steering, Token

# Dividing by less overflows, and gives the greedy token anyway.
LOWEST_TEMPERATURE = 1e-4
# Most of the probability nearly always lies in this many tokens, which spares sorting the vocabulary.
LIKELY_TOKENS = 256
# JSON has no infinity; OpenAI gives this in its place.
LOWEST_LOGPROB = -9999.0


def sample(logits: Tensor, chunks: Sequence[Chunk]) -> list[list[Token]]:
    """`logits` has `num_logits` rows for each chunk, in order."""
    rows = iter(logits)
    tokens = []
    for chunk in chunks:
        end = chunk.start + len(chunk.tokens)
        tokens.append([_choose(next(rows).float(), chunk, at) for at in range(end - chunk.num_logits, end)])
    return tokens


def _choose(logits: Tensor, chunk: Chunk, position: int) -> Token:
    sampling = chunk.sampling
    steered = _biased(logits, sampling.logit_bias) if sampling.logit_bias else logits
    if chunk.steering:
        steered = _restricted(_penalised(steered, sampling, chunk.steering.seen), chunk.steering)
    token = _draw(steered, sampling, position)
    if sampling.top_logprobs is None:
        return Token(id=token)
    logprobs = logits.log_softmax(0).nan_to_num(LOWEST_LOGPROB).clamp(min=LOWEST_LOGPROB)
    best, token_ids = logprobs.topk(min(sampling.top_logprobs, len(logprobs)))
    top = list(zip(token_ids.tolist(), best.tolist(), strict=True))
    return Token(id=token, logprobs=Logprobs(chosen=float(logprobs[token]), top=top))


def _biased(logits: Tensor, bias: list[tuple[int, float]]) -> Tensor:
    token_ids, amounts = (torch.tensor(column, device=logits.device) for column in zip(*bias, strict=True))
    return logits.index_add(0, token_ids, amounts)


def _penalised(logits: Tensor, sampling: Sampling, seen: bytes) -> Tensor:
    if not seen:
        return logits
    pairs = torch.frombuffer(bytearray(seen), dtype=torch.int32).to(logits.device, torch.int64)
    token_ids, counts = pairs.view(-1, 2).unbind(1)
    own = logits[token_ids]
    own = torch.where(own > 0, own / sampling.repetition_penalty, own * sampling.repetition_penalty)
    own -= counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    return logits.index_copy(0, token_ids, own)


def _restricted(logits: Tensor, steering: Steering) -> Tensor:
    if not (steering.allowed or steering.discouraged):
        return logits
    allowed = np.ones(len(logits), bool)
    if steering.allowed:
        bits = np.frombuffer(steering.allowed, np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
    preferred = allowed.copy()
    preferred[steering.discouraged] = False
    mask = torch.from_numpy(preferred if preferred.any() else allowed)
    return logits.where(mask.to(logits.device), -torch.inf)


def _draw(logits: Tensor, sampling: Sampling, position: int) -> int:
    if sampling.temperature < LOWEST_TEMPERATURE:
        # On a CPU, torch is far slower at this than NumPy.
        return int(logits.numpy().argmax() if logits.is_cpu else logits.max(0).indices)
    probabilities = (logits / sampling.temperature).softmax(0)
    if sampling.min_p:
        probabilities = probabilities * (probabilities >= sampling.min_p * probabilities.max())
        probabilities /= probabilities.sum()
    probabilities, token_ids = _candidates(probabilities, sampling)
    cumulative = probabilities.cumsum(0)
    index = int(torch.searchsorted(cumulative, cumulative[-1] * _uniform(sampling.seed, position)))
    index = min(index, len(cumulative) - 1)  # A NaN is found past the end.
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
