"""Which files make up a model, and whether they are whole. Standard library only."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.errors import InputError
from worker.spec.gguf import read_header

INDEX = "model.safetensors.index.json"
SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken")
WEIGHT_FILES = (".safetensors", ".gguf")
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model", "tekken.json")
LARGEST_HEADER_BYTES = 100_000_000
ANY_QUANT = "GGUF"

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class Safetensors:
    folder: Path
    needs_tokenizer: bool = True

    @property
    def entry(self) -> Path:
        """What an engine is pointed at."""
        return self.folder

    def weights(self) -> list[str]:
        return weight_files(self.folder)

    def files(self) -> list[str]:
        return [*(name for name in listing(self.folder) if name.endswith(SMALL_FILES)), *self.weights()]

    def missing(self) -> list[str]:
        """A link whose target is gone counts as missing, and so does a shard of the wrong size."""
        missing = [] if (self.folder / "config.json").is_file() else ["config.json"]
        if self.needs_tokenizer and not any((self.folder / name).is_file() for name in TOKENIZERS):
            missing.append(TOKENIZERS[0])
        return missing + [name for name in self.weights() if not is_whole(self.folder / name)]


@dataclass(frozen=True)
class Gguf:
    folder: Path
    first: str

    @property
    def entry(self) -> Path:
        return self.folder / self.first

    def weights(self) -> list[str]:
        if not (part := _PART.search(self.first)):
            return [self.first]
        stem, count = self.first[: part.start()], part[1]
        return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]

    files = weights

    def missing(self) -> list[str]:
        return [name for name in self.weights() if not is_whole(self.folder / name)]


Checkpoint = Safetensors | Gguf


def gguf_models(names: Iterable[str]) -> list[str]:
    """Each model's first file. Vision projectors and importance matrices are no models."""
    firsts = {
        _PART.sub(r"-00001-of-\1.gguf", name)
        for name in names
        if name.lower().endswith(".gguf") and not re.search("mmproj|imatrix", name, re.IGNORECASE)
    }
    return sorted(firsts)


def with_quant(names: Iterable[str], quant: str) -> list[str]:
    """`Q4_K_M` means Unsloth's `UD-Q4_K_M` only where there is no other."""
    tag = rf"(^|[-./_]){re.escape(quant)}([-./]|$)"
    found = [name for name in gguf_models(names) if re.search(tag, name, re.IGNORECASE)]
    return [name for name in found if f"UD-{quant.upper()}" not in name.upper()] or found


def listing(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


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
        places = read_json(folder / INDEX).get("weight_map", {})
        if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
            raise InputError(f"{folder / INDEX} is damaged: its weight_map should give each tensor's file")
        return sorted(set(places.values()))
    return ["model.safetensors"]


def read_safetensors_header(shard: Path) -> tuple[dict[str, Any], int]:
    """Its entries, and where their data starts. Raises ValueError unless the file is as long as they say."""
    with shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, LARGEST_HEADER_BYTES)))
    try:
        entries = {name: entry for name, entry in header.items() if name != "__metadata__"}
        expected = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("its header is not that of safetensors") from error
    if (size := shard.stat().st_size) != expected:
        raise ValueError(f"it has {size} bytes, and its header says {expected}")
    return entries, 8 + length


def is_whole(shard: Path) -> bool:
    """A header of either format says how long its file is, so this needs neither the hub nor the weights."""
    try:
        with shard.open("rb") as file:
            if file.read(4) == b"GGUF":
                return shard.stat().st_size >= read_header(shard).least_file_bytes
        read_safetensors_header(shard)
    except (FileNotFoundError, InputError, ValueError):
        return False
    return True
