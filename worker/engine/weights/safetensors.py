"""Reads slices of a safetensors checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from worker.errors import InputError
from worker.spec.checkpoint import weight_files


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, Path] = {}
        for name in weight_files(folder):
            with _opened(folder / name) as file:
                self._paths |= dict.fromkeys(file.keys(), folder / name)

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        """The part of a tensor that `ranges` select, one for each leading dimension."""
        if name not in self._paths:
            raise InputError(f"the checkpoint in {self._folder} has no tensor {name}")
        # Opened for each tensor, so that the pages that were mapped do not pile up in this process.
        with _opened(self._paths[name]) as file:
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != shape:
                raise InputError(
                    f"{name} in {self._paths[name]} has shape {stored.get_shape()}, "
                    f"but config.json implies {list(shape)}"
                )
            part: Tensor = stored[tuple(slice(own.start, own.stop) for own in ranges or [range(shape[0])])]
        return part


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is damaged or incomplete ({error}); delete it and fetch it again"
        ) from error
