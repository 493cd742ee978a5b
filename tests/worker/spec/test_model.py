import json

import pytest

from worker.errors import InputError
from worker.spec.model import read_shape

CONFIG = {
    "model_type": "llama",
    "vocab_size": 10,
    "hidden_size": 64,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def read(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return read_shape(folder)


def test_older_spellings_and_omissions_are_understood(tmp_path):
    shape = read(
        tmp_path, rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2}, torch_dtype="float32"
    )
    assert (shape.head_dim, shape.num_key_value_heads, shape.dtype) == (16, 4, "float32")
    assert (shape.rope.rope_type, shape.rope.rope_theta, shape.rope.factor) == ("linear", 5e5, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'.*set engine to vllm"),
        ({"model_type": "kimi_linear"}, "model_type is 'kimi_linear'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq.*set engine to vllm"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised with fp8"),
        ({"hidden_act": "gelu"}, "hidden_act.*set engine to vllm"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"use_sliding_window": True}, "no layer_types"),
        ({"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 3}, "more experts than"),
        ({"text_config": 3}, "lacks a valid"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope.rope_type"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"vocab_size": None}, "vocab_size"),
    ],
)
def test_what_would_compute_wrongly_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, **changes)
