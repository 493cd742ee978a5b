"""Which files make up a Hugging Face checkpoint, and whether they are whole. Standard library only."""

import json
from pathlib import Path
from typing import Any

from worker.errors import InputError

INDEX = "model.safetensors.index.json"
SMALL_FILES = (".json", ".txt", ".model", ".jinja")
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")
LARGEST_HEADER_BYTES = 100_000_000


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    if (folder / INDEX).exists():
        return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    return ["model.safetensors"]


def model_files(folder: Path) -> list[str]:
    small = [path.name for path in folder.iterdir() if path.name.endswith(SMALL_FILES) and path.is_file()]
    return [*sorted(small), *weight_files(folder)]


def missing_files(folder: Path) -> list[str]:
    """A link whose target is gone counts as missing, and so does a shard of the wrong size."""
    missing = [] if (folder / "config.json").is_file() else ["config.json"]
    if not any((folder / name).is_file() for name in TOKENIZERS):
        missing.append(TOKENIZERS[0])
    return missing + [name for name in weight_files(folder) if not is_whole(folder / name)]


def is_whole(shard: Path) -> bool:
    """A safetensors header says how long its file is, so this needs neither the hub nor the weights."""
    try:
        with shard.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, LARGEST_HEADER_BYTES)))
        ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        return bool(shard.stat().st_size == 8 + length + max(ends, default=0))
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return False
