"""How many threads this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """Past a container's quota, a thread is stopped within a step while the others wait for it."""
    return max(1, math.floor(min(_physical_cores(root), *_quotas(root), math.inf)))


def _physical_cores(root: Path) -> int:
    """Of those that it may run on. A second thread on a core adds no memory bandwidth."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    allowed = os.sched_getaffinity(0)
    with suppress(OSError):
        cpus = root / "sys/devices/system/cpu"
        return len({(cpus / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in allowed})
    return len(allowed)


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of this process's control group and those above it, in either version."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, own in memberships:
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (path := Path(own.lstrip("/")), *path.parents):
            with suppress(OSError, ValueError):
                folder = root / "sys/fs/cgroup" / controllers / group
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota / period
