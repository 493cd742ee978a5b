"""Trust on first use, kept in the user's own known_hosts. asyncssh alone refuses every unknown host."""

import shlex
from contextlib import suppress

import asyncssh
from asyncssh import SSHKey

from sparkconsole.cluster.prompter import Prompter
from sparkconsole.cluster.ssh.config import Settings
from worker.errors import SparkError

KEY_ALGORITHMS = (
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "rsa-sha2-512",
    "rsa-sha2-256",
)

KnownKeys = tuple[list[SSHKey], list[SSHKey], list[SSHKey]]  # trusted, authorities, revoked


class HostKeys:
    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        # Also held here, since the file may be /dev/null.
        self._accepted: dict[str, SSHKey] = {}

    def known(self, settings: Settings) -> KnownKeys:
        hosts = asyncssh.SSHKnownHosts()
        for path in (*settings.user_known_hosts, *settings.global_known_hosts):
            with suppress(OSError):
                for line in path.read_text(errors="replace").splitlines():
                    with suppress(ValueError):  # OpenSSH also skips a line that it cannot read.
                        hosts.load(line)
        trusted, authorities, revoked, *_ = hosts.match(settings.known_hosts_name, "", None)
        accepted = self._accepted.get(settings.known_hosts_name)
        return [*trusted, *([accepted] if accepted else [])], list(authorities), list(revoked)

    def algorithms(self, settings: Settings) -> list[str]:
        """Those of the known keys first. With only those, a new kind of key looks like a dropped line."""
        trusted, authorities, _ = self.known(settings)
        certified = [f"{name}-cert-v01@openssh.com" for name in KEY_ALGORITHMS] if authorities else []
        known = [name.decode() for key in trusted for name in key.sig_algorithms]
        return certified + sorted(KEY_ALGORITHMS, key=lambda name: name not in known)

    async def accept(self, settings: Settings, key: SSHKey | None) -> None:
        """Returns only if `key`, which the host offered and was refused for, may now be trusted."""
        name, trusted = settings.known_hosts_name, self.known(settings)[0]
        if key in trusted:
            return
        if key is None:
            raise SparkError("its host key or certificate is revoked, or is not signed by a known authority")
        fingerprint = f"{key.get_algorithm()} {key.get_fingerprint()}"
        if trusted:
            raise SparkError(
                f"its host key has changed, to {fingerprint}. If the node was reinstalled, "
                f"run `ssh-keygen -R {shlex.quote(name)}`; if not, someone may be intercepting the connection"
            )
        if settings.strict_host_keys not in ("accept-new", "false"):
            question = f"{name} is not a known host. Its key is {fingerprint}. Trust it?"
            may_ask = settings.strict_host_keys == "ask" and settings.may_prompt
            if not (may_ask and await self._prompter.trust(question)):
                raise SparkError(
                    f"its host key ({fingerprint}) is not trusted; check it by connecting once with ssh"
                )
        self._accepted[name] = key
        for path in settings.user_known_hosts[:1]:
            with suppress(OSError):
                path.parent.mkdir(mode=0o700, exist_ok=True)
                with path.open("a+b") as file:
                    file.seek(0)
                    separator = b"" if file.read()[-1:] in (b"", b"\n") else b"\n"
                    file.write(separator + name.encode() + b" " + key.export_public_key())
