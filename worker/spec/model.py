"""A model's shape, read from its `config.json`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from worker.errors import InputError
from worker.spec.checkpoint import read_json


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


class ModelShape(BaseModel):
    """Fields keep the names that they have in `config.json`."""

    model_config = ConfigDict(frozen=True)

    model_type: Literal["llama"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope: Rope = Rope()
    dtype: str = "bfloat16"

    def context(self, wanted: int | None) -> int:
        if wanted is not None and wanted > self.max_position_embeddings:
            raise InputError(
                f"context is {wanted}, but the model takes at most {self.max_position_embeddings} tokens"
            )
        return wanted or self.max_position_embeddings


def read_shape(folder: Path) -> ModelShape:
    path = folder / "config.json"
    config = {key: value for key, value in read_json(path).items() if value is not None}
    if (family := config.get("model_type")) != "llama":
        raise InputError(f"the built-in engine runs Llama models, and this one's model_type is {family!r}")
    if "quantization_config" in config:
        raise InputError("the built-in engine cannot load quantised checkpoints; use the model's 16-bit one")
    try:
        return ModelShape.model_validate(_with_implied_fields(config))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from error
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"{path} lacks a valid hidden_size, num_attention_heads or rope setting") from error


def _with_implied_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Fills in what is left out, and reads the spellings of transformers 4 as those of 5."""
    rope = {"rope_theta": config.get("rope_theta", 10_000.0)}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "dtype": config.get("torch_dtype", "bfloat16"),
        **config,
        "rope": {"rope_type": rope.get("type", "default"), **rope},
    }


def read_generation_config(folder: Path) -> dict[str, Any]:
    return read_json(path) if (path := folder / "generation_config.json").exists() else {}


def read_end_tokens(folder: Path) -> frozenset[int]:
    tokens: set[int] = set()
    for config in (read_json(folder / "config.json"), read_generation_config(folder)):
        if (ids := config.get("eos_token_id")) is not None:
            tokens.update(ids if isinstance(ids, list) else [ids])
    return frozenset(tokens)
