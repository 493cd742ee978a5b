"""Compiles the kernel library for this CPU, once."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from worker.folders import cache_folder

SOURCE = Path(__file__).with_name("kernels.c")
FLAGS = ["-O2", "-std=gnu11", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
THIS_CPU = (
    ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else ["-mcpu=native"]
)


class BuildError(Exception):
    pass


def build_library(target: list[str] = THIS_CPU) -> Path:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    library = cache_folder() / "kernels" / f"{_fingerprint([*compiler, *target])}.so"
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(compiler, target, library)
    except OSError as error:
        raise BuildError(f"cannot build the CPU kernels: {error}") from error
    return library


def _compile(compiler: list[str], target: list[str], library: Path) -> None:
    if not shutil.which(compiler[0]):
        raise BuildError(f"there is no C compiler ({compiler[0]}); install gcc or clang")
    draft = library.with_suffix(f".{os.getpid()}")
    for threading in ("-fopenmp", "-fopenmp-simd"):
        command = [*compiler, *FLAGS, *target, threading, "-shared", str(SOURCE), "-o", str(draft), "-lm"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode == 0:
            draft.replace(library)
            return
    first_error = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr)
    raise BuildError(f"{compiler[0]} could not build the CPU kernels: {first_error}")


def _fingerprint(command: list[str]) -> str:
    """Includes the CPU's features, since unlike nodes may share one cache folder."""
    digest = hashlib.sha256(repr([*command, *FLAGS, platform.machine(), platform.libc_ver()]).encode())
    for source in sorted(SOURCE.parent.glob("*.[ch]")):
        digest.update(source.read_bytes())
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_bytes().splitlines()
        digest.update(next((line for line in lines if line.startswith((b"flags", b"Features"))), b""))
    return digest.hexdigest()[:16]
