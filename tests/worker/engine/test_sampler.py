from collections import Counter

import pytest
import torch

from worker.engine.messages import Chunk, Sampling
from worker.engine.sampler import sample

PROBABILITIES = torch.tensor([0.1, 0.4, 0.0, 0.3, 0.2])


def draws(logits, count, **settings):
    chunk = Chunk(tokens=[0] * count, start=0, pages=[], num_logits=count, sampling=Sampling(**settings))
    return sample(logits.expand(count, -1), [chunk])[0]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0}, {1: 1}),
        ({"temperature": 1}, {0: 1, 1: 4, 3: 3, 4: 2}),
        ({"temperature": 0.5}, {0: 1, 1: 16, 3: 9, 4: 4}),
        ({"temperature": 1, "top_k": 2}, {1: 4, 3: 3}),
        ({"temperature": 1, "top_p": 0.75}, {1: 4, 3: 3, 4: 2}),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, {1: 4, 3: 3}),
        ({"temperature": 1, "top_p": 0}, {1: 1}),
    ],
)
def test_tokens_come_with_the_right_frequency(settings, weights):
    counts = Counter(draws(PROBABILITIES.log(), 2000, **settings))
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert {token: count / 2000 for token, count in counts.items()} == pytest.approx(expected, abs=0.035)


def test_top_p_reaches_deep_into_a_flat_distribution():
    drawn = draws(torch.linspace(0, -0.01, 1000), 500, temperature=1, top_p=0.9)
    assert 850 < max(drawn) < 901


def test_the_seed_alone_decides():
    first, again, other = (draws(torch.zeros(100), 20, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
