import fcntl
import os
import socket
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest

from sparkconsole.cluster.wheels import lacking_requirements
from worker.bootstrap import agents, code, environments, versions
from worker.errors import SparkError
from worker.folders import AgentFiles


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))


def make_wheel(folder, name, *requirements):
    path, info = folder / f"{name}-1-py3-none-any.whl", f"{name}-1.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements)
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def test_old_code_is_removed_but_not_code_in_use_or_just_chosen():
    folders = {name: Path(code.install(name, {"worker/a.py": ""})) for name in ("old", "held", "recent")}
    for name in ("old", "held"):
        os.utime(folders[name] / versions.MARKER, (0, 0))
    holding = "from worker.bootstrap.versions import *; hold(Path(input())); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", holding], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        os.write(holder.stdin.fileno(), bytes(folders["held"]) + b"\n")
        holder.stdout.readline()
        new = Path(code.install("new", {}))
        assert {path.name for path in new.parent.iterdir()} == {"held", "recent", "new"}
        holder.communicate(b"\n")
    code.find("new")
    assert not folders["held"].exists()


@pytest.mark.full
def test_an_environment_takes_the_first_choice_that_installs_and_must_pass_its_proof(tmp_path):
    make_wheel(tmp_path, "tinything")
    choices = [["--no-index", f"--find-links={tmp_path}", name] for name in ("nothing", "tinything")]
    recipe = {
        "name": "test",
        "modules": ["tinything"],
        "choices": choices,
        "proof": "raise SystemExit('sees no GPU')",
    }
    with pytest.raises(SparkError, match="sees no GPU"):
        environments.build(recipe, None)
    assert environments.find(recipe, may_use_own=True) is None

    recipe["proof"] = "import tinything"
    assert environments.build(recipe, None) is None
    subprocess.run([environments.find(recipe, may_use_own=False), "-c", "import tinything"], check=True)
    assert "nothing" in environments.build(recipe | {"choices": choices[:1]}, None)


def test_what_only_the_nodes_platform_needs_is_found_through_extras(tmp_path):
    wheels = [
        make_wheel(
            tmp_path, "torch", "kit[blas]; platform_machine == 'aarch64'", "colours; sys_platform == 'win32'"
        ),
        make_wheel(
            tmp_path,
            "kit",
            "blas==13.*; extra == 'blas' and sys_platform == 'linux'",
            "docs; extra == 'docs'",
        ),
    ]
    spark = {"system": "Linux", "machine": "aarch64", "python": "3.12.3", "glibc": "2.39"}
    assert lacking_requirements(wheels[:1], spark) == {"kit[blas]"}
    assert lacking_requirements(wheels, spark) == {"blas==13.*"}
    assert lacking_requirements(wheels, spark | {"machine": "x86_64"}) == set()


@pytest.mark.parametrize("is_coming", [True, False])
def test_an_agent_on_its_way_up_or_out_is_located_once_it_gets_there(sandbox, is_coming):
    files = AgentFiles(0)
    with files.lock.open("w") as lock, socket.socket(socket.AF_UNIX) as listener:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(os.getpid(), file=lock, flush=True)
        listener.bind(str(files.socket))
        threading.Timer(0.2, listener.listen if is_coming else lock.close).start()
        location = agents.locate(0)
    assert (location["pid"], location["is_listening"]) == (os.getpid() if is_coming else None, is_coming)
