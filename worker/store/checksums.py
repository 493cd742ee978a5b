"""The hub's checksums, which name its cache's blobs: SHA-256 for a large file, Git's id for a small one."""

import hashlib
import re
from pathlib import Path

GIT_ID_LENGTH = 40
CHECKSUM = r"[0-9a-f]{40}|[0-9a-f]{64}"


def recorded_checksum(file: Path) -> str | None:
    """Only a link into its own model's blobs is sure to be named so."""
    if not file.is_symlink():
        return None
    target = file.readlink()
    return target.name if target.parent.name == "blobs" and re.fullmatch(CHECKSUM, target.name) else None


def new_hash(like: str, size: int) -> "hashlib._Hash":
    if len(like) == GIT_ID_LENGTH:
        return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    return hashlib.sha256()


def checksum_of(file: Path, like: str = "") -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: new_hash(like, file.stat().st_size)).hexdigest()
