"""Real rank processes and real weights, against transformers, token for token."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from transformers import AutoTokenizer

from tests.support.engine import running_engine
from tests.support.models import oracle_tokens

NEW_TOKENS = 24
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):",
    # Longer than a step, and large enough that its first sums go through Gloo.
    " ".join(f"Box {number} holds {number * 7 % 11} pears." for number in range(22)) + " So",
]


@pytest.fixture(scope="module")
def expected(smollm):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    return oracle_tokens(smollm, [tokenizer.encode(text) for text in TEXTS], NEW_TOKENS)


@pytest.mark.parametrize(
    ("tp", "pp"),
    [
        (2, 2),
        *(pytest.param(*split, marks=pytest.mark.full) for split in [(1, 1), (1, 2), (2, 1), (3, 1), (4, 4)]),
    ],
)
def test_greedy_tokens_equal_those_of_transformers(smollm, expected, tp, pp):
    def complete(text):
        body = {
            "prompt": text,
            "max_tokens": NEW_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        return httpx.post(f"{url}/v1/completions", json=body, timeout=300).json()["choices"][0]["token_ids"]

    with (
        running_engine(smollm, tp=tp, pp=pp, dtype="float32", context=512, step_tokens=160) as url,
        ThreadPoolExecutor() as clients,
    ):
        assert list(clients.map(complete, TEXTS)) == expected
