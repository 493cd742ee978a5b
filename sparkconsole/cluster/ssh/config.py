"""A host's settings, as OpenSSH itself resolves them."""

import asyncio
import getpass
import os
import re
import shutil
from asyncio.subprocess import DEVNULL, PIPE
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from sparkconsole.layout.hosts import Host
from worker.errors import InputError, SparkError

CONNECT_TIMEOUT_S = 15


@dataclass(frozen=True)
class Settings:
    hostname: str
    port: int
    user: str
    jumps: tuple[Host, ...]
    proxy_command: str | None
    identity_files: tuple[Path, ...]
    identities_only: bool
    agent_socket: str | None
    known_hosts_name: str
    user_known_hosts: tuple[Path, ...]
    global_known_hosts: tuple[Path, ...]
    strict_host_keys: str  # ask, accept-new, true or false
    may_prompt: bool
    connect_timeout_s: float


async def resolve(host: Host, config: str | None) -> Settings:
    lines = await _ask_openssh(host, config)

    def one(name: str) -> str | None:
        return next((value for value in lines[name] if value != "none"), None)

    hostname, port, user = lines["hostname"][0], int(lines["port"][0]), lines["user"][0]
    tokens = {"h": hostname, "n": host.name, "p": str(port), "r": user, "d": str(Path.home()), "%": "%"}
    tokens["u"] = getpass.getuser()

    def expand(text: str) -> str:
        return re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), text)

    def files(name: str) -> tuple[Path, ...]:
        # The paths are printed unquoted, so a space separates two only before what starts a path.
        return tuple(Path(path).expanduser() for path in re.split(r" (?=[/~])", one(name) or "") if path)

    agent = expand(next(iter(lines["identityagent"]), "SSH_AUTH_SOCK"))
    if agent == "SSH_AUTH_SOCK" or agent.startswith("$"):
        agent = os.environ.get(agent.strip("${}"), "none")
    return Settings(
        hostname=hostname,
        port=port,
        user=user,
        jumps=tuple(
            Host.parse(hop.removeprefix("ssh://")) for hop in (one("proxyjump") or "").split(",") if hop
        ),
        proxy_command=expand(command) if (command := one("proxycommand")) else None,
        identity_files=tuple(Path(expand(path)).expanduser() for path in lines["identityfile"]),
        identities_only=one("identitiesonly") == "yes",
        agent_socket=None if agent == "none" else str(Path(agent).expanduser()),
        known_hosts_name=one("hostkeyalias") or (hostname if port == 22 else f"[{hostname}]:{port}"),
        user_known_hosts=files("userknownhostsfile"),
        global_known_hosts=files("globalknownhostsfile"),
        strict_host_keys=one("stricthostkeychecking") or "ask",
        may_prompt=one("batchmode") != "yes",
        connect_timeout_s=float(one("connecttimeout") or 0) or CONNECT_TIMEOUT_S,
    )


async def _ask_openssh(host: Host, config: str | None) -> defaultdict[str, list[str]]:
    """`ssh -G` connects to nothing; it prints what Include, Match and the rest come to."""
    if not shutil.which("ssh"):
        raise SparkError("there is no `ssh` command to read the SSH config with; install the OpenSSH client")
    options = {"-F": config and Path(config).expanduser(), "-l": host.user, "-p": host.port}
    flags = [part for flag, value in options.items() if value for part in (flag, str(value))]
    ssh = await asyncio.create_subprocess_exec(
        "ssh", "-GT", *flags, "--", host.name, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
    )
    stdout, stderr = await ssh.communicate()
    if ssh.returncode:
        raise InputError(f"ssh cannot read its config: {' '.join(stderr.decode(errors='replace').split())}")
    lines = defaultdict(list)
    for line in os.fsdecode(stdout).splitlines():
        name, _, value = line.partition(" ")
        lines[name].append(value)
    return lines
