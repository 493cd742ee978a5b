"""What a node has of a model, and whether it could get the rest itself."""

import os
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import psutil

from worker.errors import SparkError

T = TypeVar("T")

HUB_TIMEOUT_S = 5


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a thread that does not keep the process alive, as a pool's would."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def unless_hung(folder: Path, timeout_s: float, read: Callable[[], T]) -> T:
    try:
        return in_background(read).result(timeout_s)
    except TimeoutError:
        mounts = [
            mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)
        ]
        mount = max(mounts, key=lambda mount: len(mount.mountpoint))
        raise SparkError(
            f"reading {folder} has hung for {timeout_s:g} s; check the mount {mount.mountpoint} "
            f"({mount.fstype} from {mount.device})"
        ) from None


def reaches_hub() -> bool:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true"):
        return False
    request = urllib.request.Request(os.environ.get("HF_ENDPOINT") or "https://huggingface.co", method="HEAD")
    try:
        # In the background, because the time-out does not cover looking up the name.
        in_background(lambda: urllib.request.urlopen(request, timeout=HUB_TIMEOUT_S).close()).result(
            2 * HUB_TIMEOUT_S
        )
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)
    return True
