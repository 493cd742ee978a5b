"""Which files make up a Hugging Face checkpoint."""

from pathlib import Path

from worker.spec.model import read_json

INDEX = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[str]:
    if (folder / INDEX).exists():
        return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    return ["model.safetensors"]


def missing_files(folder: Path) -> list[str]:
    """A link whose target is gone counts as missing."""
    return [name for name in ("config.json", *weight_files(folder)) if not (folder / name).is_file()]
