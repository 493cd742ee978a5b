"""Quantised slices, kept on disk for the next start. Whatever is missing or damaged is simply made again."""

import hashlib
import os
import shutil
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from worker.engine import report
from worker.folders import cache_folder

FORMAT = 1  # also of how the values are rounded
UNUSED_S = 30 * 86_400
LEAST_FREE_BYTES = 5 * 2**30


class Shelf:
    def __init__(self, sources: Iterable[Path], variant: str) -> None:
        """A changed source gets a shelf of its own, and shelves that nobody uses go."""
        stamps = sorted(
            (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sources
        )
        self._folder = cache_folder() / "quantised" / _digest(repr((FORMAT, stamps, variant)))
        self._has_room = True
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            os.utime(self._folder)
            for other in self._folder.parent.iterdir():
                if time.time() - other.stat().st_mtime > UNUSED_S:
                    shutil.rmtree(other, ignore_errors=True)

    def take(self, key: str, into: Tensor) -> bool:
        content = into.view(-1).numpy().data
        with suppress(OSError), (self._folder / _digest(key)).open("rb") as file:
            return file.readinto(content) == len(content) and file.read() == _checksum(content)
        return False

    def put(self, key: str, data: Tensor) -> None:
        if not self._has_room:
            return
        content, path = data.view(-1).numpy().data, self._folder / _digest(key)
        draft = path.with_suffix(f".{os.getpid()}")
        try:
            if shutil.disk_usage(self._folder).free < LEAST_FREE_BYTES + len(content):
                raise OSError("the disk is nearly full")
            with draft.open("wb") as file:
                file.writelines([content, _checksum(content)])
            draft.replace(path)
        except OSError as error:
            self._has_room = False
            report.say(report.NOTICE, f"the quantised weights are not kept for the next start: {error}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]


def _checksum(content: memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")
