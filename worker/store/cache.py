"""The node's own Hugging Face cache, read without the hub's client. Standard library only."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from worker.errors import InputError, SparkError
from worker.folders import cache_folder

_HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


def cache_root() -> Path:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(root)).expanduser()


def is_path(model: str) -> bool:
    return model.startswith(("/", "~", "."))


@dataclass(frozen=True)
class HubModel:
    repo: str
    revision: str

    @classmethod
    def parse(cls, model: str) -> "HubModel":
        if not (match := _HUB_ID.fullmatch(model)) or ".." in model:
            raise InputError(f"model: {model!r} is neither a hub id, such as org/name@revision, nor a folder")
        return cls(match["repo"], match["revision"] or "main")

    @property
    def folder(self) -> Path:
        return cache_root() / f"models--{self.repo.replace('/', '--')}"

    @property
    def use_marker(self) -> Path:
        """Touched at each launch. The files' own access times also move when they are merely listed."""
        return cache_folder() / "used" / self.folder.name

    def room_bytes(self) -> int:
        """The free space, plus what the model's own blobs take already."""
        nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        return shutil.disk_usage(nearest).free + sum(
            blob.stat().st_size for blob in self.folder.glob("blobs/*") if blob.exists()
        )

    def point_at(self, commit: str) -> None:
        if self.revision != commit:
            reference = self.folder / "refs" / self.revision
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(commit)

    def snapshot(self) -> Path:
        """Where this revision is, if it is here at all."""
        reference = self.folder / "refs" / self.revision
        return (
            self.folder
            / "snapshots"
            / (reference.read_text().strip() if reference.is_file() else self.revision)
        )


def require_space(needed: int) -> None:
    root = cache_root()
    root.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(root).free):
        raise SparkError(
            f"the model needs {needed / 1e9:.2f} GB more in {root}, and {free / 1e9:.2f} GB is free; "
            "`sparkconsole models` shows what could go"
        )
