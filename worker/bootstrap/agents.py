"""An agent, seen from outside. It is alive exactly while it holds its lock."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from worker import logfile, stored
from worker.bootstrap import aftermath
from worker.errors import SparkError
from worker.folders import AgentFiles, machine_key

START_TIMEOUT_S = 60
SETTLE_TIMEOUT_S = 5


class Location(TypedDict):
    identity: str  # equal for two hosts that lead to the same agent
    machine: str
    socket: str
    pid: int | None
    is_listening: bool
    last_status: dict[str, Any] | None
    python: str
    ssh_address: str | None


def locate(slot: int) -> Location:
    """Waits for an agent on its way up or out: it cannot be asked, and its stored status may be stale."""
    files = AgentFiles(slot)
    _wait(lambda: not _running_pid(files) or _is_listening(files.socket), SETTLE_TIMEOUT_S)
    pid = _running_pid(files)
    return Location(
        identity=f"{machine_key()} {files.socket}",
        machine=machine_key(),
        socket=str(files.socket),
        pid=pid,
        is_listening=_is_listening(files.socket),
        last_status=stored.load(files.last_status) if pid else aftermath.last_status(files),
        python=sys.executable,
        ssh_address=next(iter(os.environ.get("SSH_CONNECTION", "").split()[2:]), None),
    )


def start(slot: int, python: str, code: str) -> None:
    """Starts an agent that outlives this process and its SSH session, unless one runs already."""
    files = AgentFiles(slot)
    files.state.mkdir(parents=True, exist_ok=True, mode=0o700)
    with files.log.open("ab") as log:
        agent = subprocess.Popen(
            [python, "-m", "worker.agent", str(slot)],
            cwd=code,
            env=os.environ | {"PYTHONPATH": code},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    _wait(lambda: _is_listening(files.socket) or bool(agent.poll()), START_TIMEOUT_S)
    if not _is_listening(files.socket):
        agent.kill()
        last_line = logfile.read_log(files.log, None)[0].strip().rpartition("\n")[2]
        raise SparkError(f"the agent did not start under {python}: {last_line or 'it said nothing'}")


def confirm_exit(slot: int, pid: int | None, patience_s: float, forget: bool) -> None:
    """Waits for agent `pid` to go, and kills it if it does not. Its engine ends with it."""
    files = AgentFiles(slot)

    def is_gone() -> bool:
        return pid is None or _running_pid(files) != pid

    if pid and not _wait(is_gone, patience_s):
        files.withdraw_launch()  # First, or the killing would bring the launch back.
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        if not _wait(is_gone, 10):
            raise SparkError(f"the agent (pid {pid}) does not end, even when killed")
    if _running_pid(files) is None:
        if forget or not files.resume_script.exists():
            files.withdraw_launch()
        if forget:
            files.last_status.unlink(missing_ok=True)


def read_log(slot: int, cursor: str | None) -> tuple[str, str | None]:
    return logfile.read_log(AgentFiles(slot).log, cursor)


def _running_pid(files: AgentFiles) -> int | None:
    with suppress(FileNotFoundError), files.lock.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read() or 0) or None
    return None


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(str(path)) == 0


def _wait(is_met: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not is_met():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
