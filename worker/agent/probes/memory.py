"""Host memory, which on a GB10 is the GPU's too."""

import re
from pathlib import Path

import psutil

from worker.agent.probes.files import read_text

_FIELD = re.compile(r"^(Mem\w+|Cma\w+|HugePages_Free|Hugepagesize): +(\d+)( kB)?", re.MULTILINE)


def read_meminfo(root: Path) -> dict[str, int]:
    """In bytes, apart from the count of huge pages."""
    fields = _FIELD.findall(read_text(root / "proc/meminfo") or "")
    return {name: int(value) * (1024 if unit else 1) for name, value, unit in fields}


def used_and_total(root: Path) -> tuple[int, int]:
    """The page cache counts as free, as do huge pages that are reserved but unused."""
    info = read_meminfo(root)
    if "MemAvailable" not in info:
        memory = psutil.virtual_memory()
        return memory.total - memory.available, memory.total
    available = info["MemAvailable"] + info.get("HugePages_Free", 0) * info.get("Hugepagesize", 0)
    return info["MemTotal"] - available, info["MemTotal"]


def available_bytes(root: Path = Path("/")) -> int:
    used, total = used_and_total(root)
    return total - used
