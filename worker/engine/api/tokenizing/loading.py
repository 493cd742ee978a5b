"""Finds out how a model stores its tokenizer. A model is a folder or a GGUF file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from worker.engine.api.errors import Json
from worker.engine.api.tokenizing.gguf import load_gguf, sampling_of
from worker.engine.api.tokenizing.kimi import RANKS_FILE, load_kimi
from worker.errors import InputError
from worker.spec.checkpoint import read_json
from worker.spec.gguf import read_header


@dataclass(frozen=True)
class Loaded:
    tokenizer: Any  # as transformers has them
    end_tokens: frozenset[int]
    sampling: Json  # as `generation_config.json` has it
    is_own_code: bool = False


def load(model: Path, trust_remote_code: bool = False) -> Loaded:
    try:
        return _from_folder(model, trust_remote_code) if model.is_dir() else _from_gguf(model)
    except InputError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"cannot load the tokenizer in {model}: {error}") from error


def _from_gguf(path: Path) -> Loaded:
    metadata = read_header(path, whole_arrays=True).metadata
    tokenizer, end_tokens = load_gguf(metadata)
    return Loaded(tokenizer, frozenset(end_tokens), sampling_of(metadata))


def _from_folder(folder: Path, trust_remote_code: bool) -> Loaded:
    config, generation, settings = (
        read_json(path) if (path := folder / f"{kind}config.json").exists() else {}
        for kind in ("", "generation_", "tokenizer_")
    )
    is_kimi = config.get("model_type") == "kimi_k3" and (folder / RANKS_FILE).exists()
    is_own_code = not is_kimi and _needs_own_code(settings)
    if is_own_code and not trust_remote_code:
        raise InputError(
            f"the tokenizer in {folder} is the checkpoint's own Python; "
            "if you trust that code, set trust_remote_code = true in the layout"
        )
    tokenizer = (
        load_kimi(folder, settings)
        if is_kimi
        else transformers.AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=is_own_code
        )
    )
    ends = [each.get("eos_token_id") for each in (config, config.get("text_config") or {}, generation)]
    lists = (ids if isinstance(ids, list) else [ids] for ids in (*ends, tokenizer.eos_token_id))
    end_tokens = frozenset(token for ids in lists for token in ids if token is not None)
    return Loaded(tokenizer, end_tokens, generation, is_own_code)


def _needs_own_code(settings: Json) -> bool:
    """Asked here, since transformers would quietly put a tokenizer of its own in that one's place."""
    classes = settings.get("auto_map") or {}
    has_own = isinstance(classes, list) or "AutoTokenizer" in classes
    return has_own and not hasattr(transformers, settings.get("tokenizer_class") or "")
