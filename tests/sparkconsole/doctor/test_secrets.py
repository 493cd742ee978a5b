import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkconsole.doctor.secrets import secrets_of, without_secrets
from worker.spec.layout import Layout


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve --api-key hunter2 --port 1",
        "export HF_TOKEN='hunter2'",
        "ServerArgs(admin_api_key='hunter2')",
        json.dumps(json.dumps({"password": "hunter2"})),
        "Authorization: Bearer hunter2",
        "https://me:hunter2@proxy.invalid/",
        "it said hf_hunter2aaaaaaaaaaaaaaaa",
    ],
)
def test_a_secret_is_known_by_its_name_or_shape(text):
    assert "hunter2" not in without_secrets(text, ())


@pytest.mark.parametrize(
    "text", ['{"api_key": null, "tokens": 12345}', "--max-num-batched-tokens 8192", "no token for 40 s"]
)
def test_the_rest_stays(text):
    assert without_secrets(text, ()) == text


@given(st.text('a"\\é $', min_size=3).map(lambda text: f"x{text}z"))
def test_a_layouts_secret_goes_wherever_it_is_printed(secret):
    for runtime in ({"env": {"MY_PASSWORD": secret}}, {"args": ["--hf-token", secret]}):
        secrets = secrets_of(Layout(model="a/b", runtime=runtime), None)
        assert without_secrets(f"{secret} {json.dumps(secret)}", secrets) == '<secret> "<secret>"'
