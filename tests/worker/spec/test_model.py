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
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"quantization_config": {}}, "quantised"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope.rope_type"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"vocab_size": None}, "vocab_size"),
    ],
)
def test_what_would_compute_wrongly_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, **changes)
