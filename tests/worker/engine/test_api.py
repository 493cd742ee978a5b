import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from tests.support.commands import wait_for
from tests.support.engine import running_engine
from tests.support.models import oracle_tokens
from worker.engine.config import API_KEY_VARIABLE

CONTEXT = 30_000
HELLO = [{"role": "user", "content": "héllo"}]
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT - 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def http(tiny_model):
    settings = {
        "name": "tiny",
        "root": "acme/tiny",
        "dtype": "float32",
        "context": CONTEXT,
        "max_requests": 3,
    }
    with (
        running_engine(tiny_model, env={API_KEY_VARIABLE: "key"}, pp=2, **settings) as url,
        httpx.Client(base_url=url, headers={"Authorization": "Bearer key"}, timeout=60) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="key", max_retries=0)


def chat(client, **settings):
    return client.chat.completions.create(
        **{"model": "tiny", "messages": HELLO, "max_tokens": 20, "temperature": 0} | settings
    )


def metric(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return next(s.value for family in families for s in family.samples if s.name == f"sparkconsole:{name}")


def test_chat_applies_the_template_and_streams_the_same_text(client, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    prompt = tokenizer.encode("user: héllo\nassistant:")
    whole = chat(client)
    assert whole.choices[0].message.content == tokenizer.decode(oracle_tokens(tiny_model, [prompt], 20)[0])
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 20)

    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_stream_holds_only_what_benchmark_tools_can_read(http):
    body = {
        "prompt": [1, 2],
        "stream": True,
        "logprobs": None,
        "best_of": 1,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    response = http.post("/v1/completions", json=body)
    *events, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    assert response.headers["content-type"].startswith("text/event-stream")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert all(choice["text"] for choice in choices[:-1])
    assert sum(len(choice["token_ids"]) for choice in choices) == 16


def test_a_stop_string_ends_the_answer_before_it(client):
    text = chat(client).choices[0].message.content
    choice = chat(client, stop=text[6:9]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(text[6:9])], "stop")


def test_a_seeded_answer_is_the_same_alone_and_among_more_requests_than_can_run(client):
    def answer(seed):
        return chat(client, temperature=1, seed=seed).choices[0].message.content

    alone = [answer(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(answer, range(8))) == alone
    assert len(set(alone)) == 8


def test_models_health_and_metrics(http, client):
    (model,) = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", "acme/tiny", CONTEXT)
    assert httpx.get(f"{http.base_url}/health").status_code == 200
    before = metric(http, "prompt_tokens_total"), metric(http, "generation_tokens_total")
    usage = chat(client).usage
    assert metric(http, "prompt_tokens_total") - before[0] == usage.prompt_tokens
    assert metric(http, "generation_tokens_total") - before[1] == usage.completion_tokens
    assert metric(http, "kv_capacity_tokens") == 3 * CONTEXT


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_pages(http, stream):
    before = metric(http, "generation_tokens_total")
    if stream:
        with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            assert metric(http, "kv_used_tokens") > 0
    else:
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json=ENDLESS, timeout=0.3)
    wait_for(lambda: metric(http, "requests_running") == metric(http, "kv_used_tokens") == 0, timeout_s=10)
    assert metric(http, "generation_tokens_total") - before < ENDLESS["max_tokens"]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (
            {"prompt": "x" * CONTEXT, "stream": True},
            400,
            f"has {CONTEXT} tokens, but the context holds {CONTEXT}",
        ),
        ({"prompt": ["a"]}, 400, "prompt.0: Input should be a valid integer"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [257]}, 400, "from 0 to 256"),
        ({"prompt": [-1]}, 400, "from 0 to 256"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        ({"prompt": "a", "n": 2}, 400, "does not support n"),
        ({"prompt": "\ud800"}, 400, "Invalid JSON"),
        ([], 400, "request"),
        ({"prompt": "a", "model": "other"}, 404, "'other' is not served"),
        ({"prompt": "a" * 2**25}, 413, "32 MiB"),
    ],
)
def test_bad_requests_are_refused_with_their_cause(http, body, status, message):
    response = http.post("/v1/completions", content=json.dumps(body))
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize("header", ["", "Bearer wrong", "Bearer kéy"])
def test_the_key_is_required(http, header):
    assert http.get("/v1/models", headers={"Authorization": header.encode()}).status_code == 401
