"""The keys and passwords that a login may use. What the user types stays in this process's memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import asyncssh
from asyncssh import SSHKeyPair

from sparkconsole.cluster.prompter import Prompter
from sparkconsole.cluster.ssh.config import Settings

TRIES = 3


class Credentials:
    def __init__(self, prompter: Prompter) -> None:
        self.generation = 0  # rises with each secret that is learnt
        self._prompter = prompter
        self._keys: dict[Path, list[SSHKeyPair]] = {}
        self._locked: set[Path] = set()
        self._passwords: dict[tuple[str, bool], str] = {}

    @asynccontextmanager
    async def keys(self, settings: Settings) -> AsyncIterator[list[SSHKeyPair]]:
        """The agent's first, as in OpenSSH. They can sign only while this is open."""
        own = [key for path in settings.identity_files for key in self._load(path)]
        async with asyncssh.SSHAgentClient(settings.agent_socket or "") as agent:
            held: list[SSHKeyPair] = []
            with suppress(OSError, ValueError):
                held += await agent.get_keys() if settings.agent_socket else []
            if settings.identities_only:
                named = {key.public_data for key in own} | _public_halves(settings)
                held = [key for key in held if key.public_data in named]
            yield held + [key for key in own if all(key.public_data != other.public_data for other in held)]

    def password(self, settings: Settings, is_jump: bool) -> str | None:
        """One password serves all of a user's nodes, but is never shown to a jump host."""
        return self._passwords.get((settings.user, is_jump))

    async def ask_for_more(self, settings: Settings, is_jump: bool, takes_password: bool) -> bool:
        """After a refused login. Returns whether there is now something new to try."""
        if not settings.may_prompt:
            return False
        for path in settings.identity_files:
            if path in self._locked and await self._unlock(path):
                self.generation += 1
                return True
        question = f"Password for {settings.user}@{settings.hostname}"
        if takes_password and (password := await self._prompter.secret(question)):
            self._passwords[settings.user, is_jump] = password
            self.generation += 1
            return True
        return False

    def _load(self, path: Path) -> list[SSHKeyPair]:
        if path not in self._keys:
            self._keys[path] = []
            try:
                self._keys[path] = list(asyncssh.load_keypairs([path]))
            except (OSError, ValueError) as error:
                if "Passphrase" in str(error):
                    self._locked.add(path)
        return self._keys[path]

    async def _unlock(self, path: Path) -> bool:
        self._locked.remove(path)
        for _ in range(TRIES):
            if not (passphrase := await self._prompter.secret(f"Passphrase for {path}")):
                break
            with suppress(ValueError):
                self._keys[path] = list(asyncssh.load_keypairs([path], passphrase))
                return True
        return False


def _public_halves(settings: Settings) -> set[bytes]:
    halves = set()
    for path in settings.identity_files:
        for candidate in (path, path.with_name(f"{path.name}.pub")):
            with suppress(OSError, ValueError):
                halves.add(asyncssh.read_public_key(candidate).public_data)
    return halves
