import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkconsole.doctor.secrets import Redactor
from worker.spec.layout import Layout

PLAIN = Layout(model="a/b")


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve --api-key hunter2 --port 1",
        "export DB_PASSWORD='a b hunter2'",
        "ServerArgs(admin_api_key='hunter2')",
        '{"password": "hunter2"}',
        "Authorization: Bearer hunter2",
        "Authorization=Basic hunter2",
        "curl -H 'X-API-Key: hunter2'",
        "curl -u me:hunter2",
        "https://me:hunter2@proxy.invalid/",
        "it said hf_hunter2aaaaaaaaaaaaaaaa",
    ],
)
def test_a_secret_is_known_by_its_name_or_shape(text):
    assert "hunter2" not in Redactor(PLAIN, None).text(text)


@pytest.mark.parametrize(
    "text",
    [
        '{"api_key": null, "tokens": 12345}',
        "--max-num-batched-tokens 8192",
        "no token for 40 s",
        "--tokenizer-mode slow",
        "HF_HUB_DISABLE_PROGRESS_BARS",
    ],
)
def test_the_rest_stays(text):
    assert Redactor(PLAIN, None).text(text) == text


@given(st.text('a"\\é $', min_size=3).map(lambda text: f"x{text}z"))
def test_a_layouts_secret_goes_wherever_it_is_printed(secret):
    for keys in (
        *({"runtime": {"env": {name: secret}}} for name in ("PGPASSWORD", "WANDB_APIKEY", "HF_TOKEN_2")),
        {"runtime": {"args": ["--api-key", "first", secret, "--port", "1234"]}},
        {"speculation": {"method": "draft", "options": {"hf_token": secret}}},
    ):
        redactor = Redactor(layout := Layout(model="a/b", **keys), None)
        assert redactor.text(f"{secret} {json.dumps(secret)} 1234") == '<secret> "<secret>" 1234'
        assert json.dumps(secret) not in json.dumps(redactor.data(layout.model_dump()))


def test_figures_and_switches_are_never_taken_for_secrets(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "false")
    data = {"at": 1234.5, "simulated": False, "said": "false at 51234"}
    assert Redactor(PLAIN, "1234").data(data | {"api_key": "1234"}) == data | {"api_key": "<secret>"}
