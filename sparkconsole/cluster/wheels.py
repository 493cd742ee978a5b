"""Wheels for a node that has no internet, fetched by the console for that node's platform."""

import asyncio
import email
import hashlib
import shutil
import sys
import tempfile
import zipfile
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from worker.bootstrap.environments import PIP_FLAGS, Platform, Recipe
from worker.errors import SparkError
from worker.folders import cache_folder


class Wheelhouse:
    """Fetches each set once, however many nodes want it. pip's own cache makes a later fetch quick."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._sets: dict[str, list[Path]] = {}
        self._fetching = asyncio.Lock()

    async def wheels(self, recipe: Recipe, platform: Platform) -> list[Path]:
        key = hashlib.sha256(repr((recipe, platform)).encode()).hexdigest()[:12]
        async with self._fetching:
            if key not in self._sets:
                # Not in /tmp, which may be memory: a CUDA build of torch is several gigabytes.
                cache_folder().mkdir(parents=True, exist_ok=True)
                self._folder = self._folder or Path(tempfile.mkdtemp(prefix="wheels-", dir=cache_folder()))
                self._sets[key] = await _fetch(recipe, platform, self._folder / key)
        return self._sets[key]

    def __enter__(self) -> "Wheelhouse":
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


async def _fetch(recipe: Recipe, platform: Platform, folder: Path) -> list[Path]:
    if platform["system"] != "Linux" or not platform["glibc"]:
        raise SparkError("the console can fetch wheels only for Linux with glibc")
    error = None
    for arguments in recipe["choices"]:
        wanted = ["pip", *arguments]
        while True:
            shutil.rmtree(folder, ignore_errors=True)
            if error := await _pip_download(wanted, platform, folder):
                break
            if not (
                lacking := lacking_requirements(wheels := sorted(folder.glob("*.whl")), platform)
                - set(wanted)
            ):
                return wheels
            wanted += sorted(lacking)
    raise SparkError(f"the console cannot fetch its packages either: {error}")


def lacking_requirements(wheels: list[Path], platform: Platform) -> set[str]:
    """pip reads markers as they apply to the console, so on a Mac it leaves out what only Linux needs."""
    target = {
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": platform["machine"],
        "python_full_version": platform["python"],
        "python_version": platform["python"].rpartition(".")[0],
    }
    needs = {canonicalize_name(wheel.name.partition("-")[0]): _requirements_of(wheel) for wheel in wheels}
    pending, seen, lacking = [(name, "") for name in needs], set(), set()
    while pending:
        name, extra = entry = pending.pop()
        seen.add(entry)
        for need in needs[name]:
            if not need.marker or need.marker.evaluate(target | {"extra": extra}):
                if (needed := canonicalize_name(need.name)) in needs:
                    pending += {(needed, extra) for extra in need.extras} - seen
                else:
                    lacking.add(str(need).partition(";")[0].strip())
    return lacking


def _requirements_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        name = min((name for name in archive.namelist() if name.endswith(".dist-info/METADATA")), key=len)
        return [
            Requirement(line)
            for line in email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
        ]


async def _pip_download(arguments: list[str], platform: Platform, folder: Path) -> str | None:
    machine, glibc_minor = platform["machine"], int(platform["glibc"].split(".")[1])
    tags = [*(f"manylinux_2_{minor}" for minor in range(glibc_minor, 4, -1)), "manylinux2014", "linux"]
    target = [f"--python-version={platform['python']}", *(f"--platform={tag}_{machine}" for tag in tags)]
    command = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--only-binary=:all:",
        f"--dest={folder}",
        *target,
        *PIP_FLAGS,
    ]
    pip = await asyncio.create_subprocess_exec(
        *command, *arguments, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE
    )
    try:
        _, stderr = await pip.communicate()
    finally:
        with suppress(ProcessLookupError):
            pip.kill()
    return (
        stderr.decode(errors="replace").strip().rpartition("\n")[2] or "pip failed"
        if pip.returncode
        else None
    )
