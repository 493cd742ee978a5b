"""Private Python environments on a node, each named by what it holds."""

import fcntl
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TypedDict

from worker.bootstrap import versions
from worker.errors import SparkError
from worker.folders import cache_folder, machine_key

PIP_FLAGS = ["--quiet", "--disable-pip-version-check", "--no-input", "--retries=1", "--timeout=15"]


class Recipe(TypedDict):
    name: str
    modules: list[str]  # an interpreter that has these needs no environment
    choices: list[list[str]]  # arguments for pip; the first that works is used
    proof: str  # a program that must succeed in it


class Platform(TypedDict):
    system: str
    machine: str
    python: str
    glibc: str


def describe_platform() -> Platform:
    return Platform(
        system=platform.system(),
        machine=platform.machine(),
        python=platform.python_version(),
        glibc=platform.libc_ver()[1],
    )


def find(recipe: Recipe, may_use_own: bool) -> str | None:
    """The environment's Python if it is built, else this one if it is allowed and will do."""
    folder = _folder(recipe)
    if (folder / versions.MARKER).exists() and (folder / "bin/python").exists():
        versions.mark_used(folder)
        versions.remove_others(folder, f"{folder.name.rpartition('-')[0]}-*")
        return str(folder / "bin/python")
    has_modules = all(importlib.util.find_spec(module) for module in recipe["modules"])
    return sys.executable if may_use_own and has_modules else None


def build(recipe: Recipe, wheels: list[str] | None) -> str | None:
    """From the node's own package index, or only from `wheels`. Returns why nothing could be installed."""
    folder = _folder(recipe)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Nodes may share a home.
        if find(recipe, may_use_own=False):
            return None
        try:
            # Without pip, because Debian and Ubuntu ship ensurepip in a package that takes root to install.
            if error := _fails([sys.executable, "-m", "venv", "--clear", "--without-pip", str(folder)]):
                raise SparkError(f"cannot create {folder}: {error}")
            python = str(folder / "bin/python")
            if (
                error := _install_online(python, recipe)
                if wheels is None
                else _install_wheels(python, wheels)
            ):
                return error
            if error := _fails([python, "-c", recipe["proof"]]):
                raise SparkError(error)
            versions.mark_used(folder)
        finally:
            if not (folder / versions.MARKER).exists():
                shutil.rmtree(folder, ignore_errors=True)
    return None


def prepare_for_wheels(recipe: Recipe, sizes: dict[str, int]) -> tuple[str, list[str]]:
    """A folder of this machine's own for them, and those that are not in it yet."""
    folder = _wheel_folder(recipe)
    folder.mkdir(parents=True, exist_ok=True)
    absent = [
        name
        for name, size in sizes.items()
        if not (folder / name).exists() or (folder / name).stat().st_size != size
    ]
    return str(folder), absent


def remove_wheels(recipe: Recipe) -> None:
    shutil.rmtree(_wheel_folder(recipe), ignore_errors=True)


def _wheel_folder(recipe: Recipe) -> Path:
    return cache_folder() / "incoming" / f"{machine_key()}-{_folder(recipe).name}"


def _folder(recipe: Recipe) -> Path:
    """Unlike nodes may share a home, so the name also tells the platform."""
    digest = hashlib.sha256(repr(recipe["choices"]).encode()).hexdigest()[:12]
    return (
        cache_folder()
        / "environments"
        / f"{recipe['name']}-{platform.machine()}-{sys.implementation.cache_tag}-{digest}"
    )


def _install_online(python: str, recipe: Recipe) -> str | None:
    search_path = os.pathsep.join(
        [os.environ.get("PATH", ""), str(Path.home() / ".local/bin"), str(Path.home() / ".cargo/bin")]
    )
    if uv := shutil.which("uv", path=search_path):
        installer = [uv, "pip", "install", "--quiet", "--no-cache", "--compile-bytecode", "--python", python]
    elif not _fails([python, "-m", "ensurepip"]):
        installer = [python, "-m", "pip", "install", "--no-cache-dir", *PIP_FLAGS]
    else:
        installer = [sys.executable, "-m", "pip", "--python", python, "install", "--no-cache-dir", *PIP_FLAGS]
    error = None
    for arguments in recipe["choices"]:
        if not (error := _fails([*installer, *arguments])):
            break
    return error


def _install_wheels(python: str, wheels: list[str]) -> str | None:
    """pip runs straight from its own wheel, which is among them."""
    pip = next(wheel for wheel in wheels if Path(wheel).name.startswith("pip-"))
    others = [wheel for wheel in wheels if wheel != pip]
    return _fails(
        [
            python,
            f"{pip}/pip",
            "--isolated",
            "install",
            "--no-index",
            "--no-deps",
            "--no-cache-dir",
            *PIP_FLAGS,
            *others,
        ]
    )


def _fails(command: list[str]) -> str | None:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode == 0:
        return None
    return (result.stderr or result.stdout).strip().rpartition("\n")[2] or f"exit status {result.returncode}"
