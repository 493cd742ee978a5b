"""Installed as a user would install it, and run far from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import Sandbox

ROOT = Path(__file__).parents[1]


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_up_and_chat_work_once_installed(tmp_path, source):
    copy = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, copy)
        requirement = f"{next(tmp_path.glob('*.whl'))}[engine]"
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"],
        ):
            run("git", *arguments, cwd=copy)
        requirement = f"sparkconsole[engine] @ git+file://localhost{copy}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "--quiet", requirement)
    shutil.rmtree(copy)

    with Sandbox(tmp_path, [tmp_path / "venv/bin/sparkconsole"]) as sandbox:
        started = sandbox.run("up", "local", "--set", f"serve.port={sandbox.port}")
        assert "plain torch" not in started.stderr
        assert (
            "Paris"
            in sandbox.run("chat", "local", "What is the capital of France?", "--temperature", 0).stdout
        )
        sandbox.run("down")
        sandbox.assert_nothing_left()
    shutil.rmtree(tmp_path / "venv")
