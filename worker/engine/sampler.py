"""From logits to tokens."""

import hashlib
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from worker.engine.messages import Chunk, Guess, Logprobs, Sampling, Steering, Step, Token

# Dividing by less overflows, and gives the greedy token anyway.
LOWEST_TEMPERATURE = 1e-4
# Most of the probability nearly always lies in this many tokens, which spares sorting the vocabulary.
LIKELY_TOKENS = 256
# A draft draws from so many tokens, so that its distribution can travel with its guess.
DRAFT_CANDIDATES = 32
# JSON has no infinity; OpenAI gives this in its place.
LOWEST_LOGPROB = -9999.0


def sample(logits: Tensor, step: Step) -> list[list[Token]]:
    """`logits` has `num_logits` rows for each chunk, in order. A chunk's tokens end where a guess fails."""
    rows = logits.split([chunk.num_logits for chunk in step.chunks])
    return [list(_tokens(own, chunk, step.id)) for own, chunk in zip(rows, step.chunks, strict=True)]


def guess(logits: Tensor, sampling: Sampling, position: int, step_id: int) -> Guess:
    """A draft's token. Its confidence is that of the likeliest, so it says nothing about which is drawn."""
    logits = _biased(logits.float(), [pair for pair in sampling.logit_bias if pair[0] < len(logits)])
    confidence = float(logits.softmax(0).max().nan_to_num(0))
    if sampling.temperature < LOWEST_TEMPERATURE or sampling.is_repeatable or not confidence:
        return Guess(id=_greediest(logits), confidence=confidence)
    logits, token_ids = logits.topk(min(DRAFT_CANDIDATES, len(logits)))
    odds = _distribution(logits, sampling)
    drawn = _drawn(odds, _uniform(sampling.seed, position, "guess", step_id))
    pairs = list(zip(token_ids.tolist(), odds.tolist(), strict=True))
    return Guess(id=pairs[drawn][0], confidence=confidence, odds=[pair for pair in pairs if pair[1]])


def _tokens(rows: Tensor, chunk: Chunk, step_id: int) -> Iterator[Token]:
    sampling, steering = chunk.sampling, chunk.steering
    first = chunk.start + len(chunk.tokens) - chunk.num_logits
    for position, (row, guessed) in enumerate(zip_longest(rows, chunk.guesses), start=first):
        logits = row.float()
        steered = _biased(logits, sampling.logit_bias)
        if steering:
            steered = _restricted(_penalised(steered, sampling, steering.seen), steering)
        token = _choose(steered, sampling, position, guessed, step_id)
        yield Token(id=token, logprobs=_logprobs(logits, token, sampling.top_logprobs))
        if guessed and guessed.id != token:
            return
        steering = guessed.steering if guessed else None


def _choose(logits: Tensor, sampling: Sampling, position: int, guessed: Guess | None, step_id: int) -> int:
    """Rejection sampling. For a certain guess that is the same as to draw as ever, and to compare."""
    if sampling.temperature < LOWEST_TEMPERATURE:
        return _greediest(logits)
    probabilities = _distribution(logits, sampling)
    if guessed and guessed.odds:
        luck = _uniform(sampling.seed, position, "verdict", step_id)
        if luck * dict(guessed.odds)[guessed.id] <= probabilities[guessed.id]:
            return guessed.id
        probabilities = _unclaimed(probabilities, guessed.odds)
    return _drawn(probabilities, _uniform(sampling.seed, position))


def _unclaimed(probabilities: Tensor, odds: list[tuple[int, float]]) -> Tensor:
    rest = _biased(probabilities, [(token, -share) for token, share in odds]).clamp(min=0)
    return rest if rest.any() else probabilities


def _logprobs(logits: Tensor, token: int, count: int | None) -> Logprobs | None:
    if count is None:
        return None
    logprobs = logits.log_softmax(0).nan_to_num(LOWEST_LOGPROB).clamp(min=LOWEST_LOGPROB)
    best, token_ids = logprobs.topk(min(count, len(logprobs)))
    return Logprobs(
        chosen=float(logprobs[token]), top=list(zip(token_ids.tolist(), best.tolist(), strict=True))
    )


def _biased(logits: Tensor, bias: list[tuple[int, float]]) -> Tensor:
    if not bias:
        return logits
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


def _greediest(logits: Tensor) -> int:
    # On a CPU, torch is far slower at this than NumPy.
    return int(logits.numpy().argmax() if logits.is_cpu else logits.max(0).indices)


def _distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    probabilities = (logits / sampling.temperature).softmax(0)
    if sampling.min_p:
        probabilities = probabilities * (probabilities >= sampling.min_p * probabilities.max())
        probabilities /= probabilities.sum()
    if sampling.top_k is None and sampling.top_p >= 1:
        return probabilities
    best, token_ids = _candidates(probabilities, sampling)
    return torch.zeros_like(probabilities).index_copy_(0, token_ids, best / best.sum())


def _drawn(weights: Tensor, uniform: float) -> int:
    cumulative = weights.cumsum(0)
    index = int(torch.searchsorted(cumulative, cumulative[-1] * uniform))
    return min(index, len(cumulative) - 1)  # A NaN is found past the end.


def _candidates(probabilities: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """What top-k and then top-p leave, with its token ids."""
    best, token_ids = probabilities.topk(min(sampling.top_k or LIKELY_TOKENS, len(probabilities)))
    if sampling.top_k:
        best = best / best.sum()
    elif best.sum() < sampling.top_p:
        best, token_ids = probabilities.sort(descending=True)
    count = int((best.cumsum(0) < sampling.top_p).sum()) + 1
    return best[:count], token_ids[:count]


def _uniform(*key: object) -> float:
    """Depends on nothing else, so a seed gives the same answer in any batch and after preemption."""
    digest = hashlib.blake2b(":".join(map(str, key)).encode(), digest_size=6).digest()
    return (int.from_bytes(digest) + 1) / 2**48
