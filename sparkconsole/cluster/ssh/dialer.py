"""Opens SSH connections for a whole cluster: a few at a time, one question at a time, each jump host once."""

import asyncio
import os
from collections import defaultdict
from typing import Any

import asyncssh
from asyncssh import SSHClientConnection

from sparkconsole.cluster.prompter import Prompter
from sparkconsole.cluster.ssh.config import Settings, resolve
from sparkconsole.cluster.ssh.credentials import TRIES, Credentials
from sparkconsole.cluster.ssh.host_keys import HostKeys, KnownKeys
from sparkconsole.layout.hosts import Host
from worker.errors import InputError, SparkError

# sshd starts dropping connections once ten have not logged in, and sixteen nodes may share a jump host.
LOGINS_AT_ONCE = 8
RETRY_DELAYS_S = (0.3, 1.0)
KEEPALIVE_S = 5
MOST_JUMPS = 8


class _Witness(asyncssh.SSHClient):
    """Notes what a refused login would have needed. Questions wait until the connection is closed.

    It also judges the host's key: given the known keys, asyncssh would not let a host offer another kind.
    """

    def __init__(self, known: KnownKeys) -> None:
        self.offered_key: asyncssh.SSHKey | None = None
        self.takes_password = False
        self._trusted, self._authorities, self.revoked = known

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.offered_key = key
        return key in self._trusted

    def validate_host_ca_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        return key in self._authorities

    def password_auth_requested(self) -> None:
        self.takes_password = True

    def kbdint_auth_requested(self) -> Any:
        self.takes_password = True
        return NotImplemented  # Has asyncssh answer a lone password prompt with the password.


class Dialer:
    def __init__(self, config: str | None, prompter: Prompter) -> None:
        self._config = config
        self._host_keys = HostKeys(prompter)
        self._credentials = Credentials(prompter)
        self._logins = asyncio.Semaphore(LOGINS_AT_ONCE)
        self._asking = asyncio.Lock()
        self._jumps: dict[tuple[Host, ...], SSHClientConnection] = {}
        self._jump_locks: defaultdict[tuple[Host, ...], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def dial(self, host: Host) -> tuple[SSHClientConnection, Settings]:
        settings = await resolve(host, self._config)
        return await self._log_in(settings, await self._tunnel(settings.jumps), is_jump=False), settings

    def close(self) -> None:
        for jump in self._jumps.values():
            jump.close()

    async def _tunnel(self, hops: tuple[Host, ...], depth: int = 0) -> SSHClientConnection | None:
        if not hops:
            return None
        if depth > MOST_JUMPS:
            raise InputError(f"the SSH config's ProxyJump through {hops[-1].name} goes round in a circle")
        if hops not in self._jumps or self._jumps[hops].is_closed():
            settings = await resolve(hops[-1], self._config)
            tunnel = await self._tunnel(hops[:-1] or settings.jumps, depth + 1)
            async with self._jump_locks[hops]:
                try:
                    if hops not in self._jumps or self._jumps[hops].is_closed():
                        self._jumps[hops] = await self._log_in(settings, tunnel, is_jump=True)
                except SparkError as error:
                    raise SparkError(f"jump host {hops[-1].name}: {error}") from error
        return self._jumps[hops]

    async def _log_in(
        self, settings: Settings, tunnel: SSHClientConnection | None, is_jump: bool
    ) -> SSHClientConnection:
        delays, questions = list(RETRY_DELAYS_S), 0
        target = f"{settings.user}@{settings.hostname}:{settings.port}"
        while True:
            witness, generation = _Witness(self._host_keys.known(settings)), self._credentials.generation
            try:
                return await self._attempt(settings, tunnel, witness, is_jump)
            except asyncssh.HostKeyNotVerifiable:
                async with self._asking:
                    await self._host_keys.accept(settings, witness.offered_key)
            except asyncssh.PermissionDenied as error:
                async with self._asking:
                    if generation != self._credentials.generation:
                        continue  # Another host's question has been answered meanwhile.
                    questions += 1
                    takes_password = questions <= TRIES and witness.takes_password
                    if not await self._credentials.ask_for_more(settings, is_jump, takes_password):
                        raise SparkError(
                            f"{target} refused the login; `ssh-copy-id` installs your key"
                        ) from error
            except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError) as error:
                if not delays:
                    raise SparkError(f"{target} keeps dropping the connection") from error
                await asyncio.sleep(delays.pop(0))
            except TimeoutError as error:
                raise SparkError(
                    f"no SSH answer from {target} within {settings.connect_timeout_s:g} s"
                ) from error
            except (OSError, asyncssh.Error) as error:
                raise SparkError(f"cannot connect to {target}: {_cause(error)}") from error

    async def _attempt(
        self, settings: Settings, tunnel: SSHClientConnection | None, witness: _Witness, is_jump: bool
    ) -> SSHClientConnection:
        async with self._logins, self._credentials.keys(settings) as keys:
            return await asyncssh.connect(
                settings.hostname,
                settings.port,
                tunnel=tunnel,
                config=None,
                username=settings.user,
                proxy_command=settings.proxy_command and ["sh", "-c", f"exec {settings.proxy_command}"],
                client_factory=lambda: witness,
                known_hosts=([], [], witness.revoked),
                server_host_key_algs=self._host_keys.algorithms(settings),
                client_keys=keys or None,
                agent_path=None,
                password=self._credentials.password(settings, is_jump),
                x509_trusted_certs=None,
                connect_timeout=settings.connect_timeout_s,
                keepalive_interval=KEEPALIVE_S,
            )


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else "the name is not known"
    return str(error)
