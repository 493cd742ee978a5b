"""Copies of the `worker` package on a node, each named by its content's hash."""

import shutil
import tempfile
from pathlib import Path

from worker.folders import cache_folder


def find(digest: str) -> str | None:
    folder = cache_folder() / "code" / digest
    return str(folder) if folder.is_dir() else None


def install(digest: str, files: dict[str, str]) -> str:
    """Appears whole or not at all, also when several nodes share the folder."""
    folder = cache_folder() / "code" / digest
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".draft-"))
    try:
        for name, text in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(text, encoding="utf-8")
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not folder.is_dir():
            raise
    return str(folder)
