"""Real rank processes and real weights, against transformers, token for token."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from transformers import AutoTokenizer

from tests.support.engine import metric, running_engine
from tests.support.models import oracle_tokens

NEW_TOKENS = 24
TEXTS = [
    "Of all the cities in Europe, the capital of France is",
    "def fibonacci(n: int) -> int:",
    # Longer than a step, and large enough that over TCP its first sums go through Gloo.
    " ".join(f"Box {number} holds {number * 7 % 11} pears." for number in range(22)) + " So",
]
CACHE_TOKENS = 288


@pytest.fixture(scope="module")
def expected(smollm):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    return oracle_tokens(smollm, [tokenizer.encode(text) for text in TEXTS], NEW_TOKENS)


def complete(url, prompt, **settings):
    """Each choice's tokens, and how many of the prompts' came from the cache."""
    body = {
        "prompt": prompt,
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    reply = httpx.post(f"{url}/v1/completions", json=body | settings, timeout=300).json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return [each["token_ids"] for each in reply["choices"]], cached


@pytest.mark.parametrize(
    ("tp", "pp"), [(2, 2), *(pytest.param(tp, 1, marks=pytest.mark.full) for tp in (1, 2))]
)
def test_tokens_are_the_same_alone_batched_chunked_reused_and_preempted(smollm, expected, tp, pp):
    limits = {
        "context": CACHE_TOKENS,
        "cache_tokens": CACHE_TOKENS,
        "step_tokens": 160,
        "steps_in_flight": pp,
        "schedule_ahead": tp == 2,  # With stages it does not apply.
    }
    with running_engine(smollm, tp=tp, pp=pp, dtype="float32", **limits) as url:
        assert complete(url, TEXTS[0]) == (expected[:1], 0)
        assert complete(url, TEXTS) == (expected, 0)
        tokens, cached = complete(url, TEXTS[2])
        assert tokens == expected[2:] and cached > 160
        preemptions = metric(url, "preemptions_total")
        assert complete(url, TEXTS[:2], n=5)[0] == [expected[0]] * 5 + [expected[1]] * 5
        assert metric(url, "preemptions_total") > preemptions


@pytest.mark.full
@pytest.mark.parametrize(
    ("tp", "pp", "shared_memory"), [(1, 2, False), (2, 1, False), (3, 1, True), (4, 4, False)]
)
def test_every_split_gives_the_tokens_of_transformers(smollm, expected, tp, pp, shared_memory):
    with (
        running_engine(
            smollm, tp=tp, pp=pp, dtype="float32", context=512, step_tokens=160, shared_memory=shared_memory
        ) as url,
        ThreadPoolExecutor() as clients,
    ):
        assert list(clients.map(lambda text: complete(url, text)[0][0], TEXTS)) == expected
