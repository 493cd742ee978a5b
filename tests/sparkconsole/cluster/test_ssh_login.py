"""Logging in to a real sshd in the ways that people's SSH configs ask for."""

import subprocess
import sys

import pytest

from sparkconsole.cluster.prompter import Prompter
from sparkconsole.cluster.remote import Remote
from sparkconsole.cluster.ssh.dialer import Dialer
from sparkconsole.cluster.ssh.transport import SshTransport
from sparkconsole.layout.hosts import Host
from tests.support.commands import wait_for
from tests.support.sshd import make_key, public, running_sshd
from worker.bootstrap import code
from worker.errors import SparkError


class Answers(Prompter):
    def __init__(self, *answers):
        self.answers, self.questions = list(answers), []

    async def trust(self, question):
        self.questions.append(question)
        return self.answers.pop(0)

    secret = trust


@pytest.fixture
def sshd(tmp_path):
    with running_sshd(tmp_path / "sshd", {"XDG_CACHE_HOME": tmp_path / "far $(cache)"}) as server:
        yield server


async def log_in(config, prompter=None):
    dialer = Dialer(str(config), prompter or Answers())
    connection, _ = await dialer.dial(Host("node"))
    async with connection:
        assert (await connection.run("echo in")).stdout.endswith("in\n")
    dialer.close()


async def test_an_unknown_key_is_shown_confirmed_and_then_known_to_ssh_too(sshd):
    sshd.known_hosts.write_text("a line that is no entry")
    config = sshd.write_config()
    with pytest.raises(SparkError, match="is not trusted"):
        await log_in(config, Answers(False))
    await log_in(config, prompter := Answers(True))
    fingerprint = subprocess.check_output(["ssh-keygen", "-lf", sshd.folder / "host_key"], text=True).split()[
        1
    ]
    assert fingerprint in prompter.questions[0]
    await log_in(config)
    subprocess.run(["ssh", "-F", config, "-o", "BatchMode=yes", "node", "true"], check=True)


@pytest.mark.parametrize(
    "first", ["StrictHostKeyChecking accept-new", "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null"]
)
async def test_a_config_may_accept_new_keys(sshd, first):
    sshd.known_hosts.unlink()
    await log_in(sshd.write_config(first))


@pytest.mark.parametrize("first", ["StrictHostKeyChecking yes", "BatchMode yes"])
async def test_a_config_may_forbid_asking(sshd, first):
    sshd.known_hosts.unlink()
    with pytest.raises(SparkError, match="is not trusted"):
        await log_in(sshd.write_config(first))


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
async def test_a_changed_key_is_refused_without_asking(sshd, kind):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", sshd.folder / "old"], check=True)
    sshd.known_hosts.write_text(before := f"[127.0.0.1]:{sshd.port} {public(sshd.folder / 'old')}")
    with pytest.raises(SparkError, match="host key has changed"):
        await log_in(sshd.write_config("StrictHostKeyChecking accept-new"))
    assert sshd.known_hosts.read_text() == before


async def test_a_certificate_counts_only_if_its_authority_is_known(tmp_path):
    authority, stranger, key = (make_key(tmp_path / name) for name in ("authority", "stranger", "certified"))
    subprocess.run(
        ["ssh-keygen", "-q", "-s", authority, "-I", "node", "-h", "-n", "127.0.0.1", key], check=True
    )
    with running_sshd(tmp_path / "sshd", {"A": 1}, f"HostKey {key}\nHostCertificate {key}-cert.pub") as sshd:
        sshd.known_hosts.write_text(f"@cert-authority * {public(authority)}")
        await log_in(sshd.write_config())
        sshd.known_hosts.write_text(f"@cert-authority * {public(stranger)}")
        with pytest.raises(SparkError, match="not signed by a known authority"):
            await log_in(sshd.write_config())


async def test_an_authority_for_all_hosts_does_not_shut_out_one_with_a_plain_key(sshd):
    sshd.known_hosts.write_text(f"@cert-authority * {public(make_key(sshd.folder / 'authority'))}")
    await log_in(sshd.write_config(), Answers(True))


async def test_a_revoked_key_is_refused_though_it_is_known(sshd):
    sshd.known_hosts.write_text(
        f"{sshd.known_hosts.read_text()}@revoked * {public(sshd.folder / 'host_key')}"
    )
    with pytest.raises(SparkError, match="is revoked"):
        await log_in(sshd.write_config())


async def test_a_locked_key_is_asked_for_until_it_opens(sshd):
    (sshd.folder / "authorized_keys").write_text(public(make_key(sshd.folder / "locked", "pass phrase")))
    with pytest.raises(SparkError, match="refused the login"):
        await log_in(sshd.write_config(key="locked"), Prompter())
    await log_in(sshd.write_config(key="locked"), prompter := Answers("wrong", "pass phrase"))
    assert prompter.questions == [f"Passphrase for {sshd.folder}/locked"] * 2


async def test_the_agent_signs(sshd, tmp_path_factory):
    socket = tmp_path_factory.mktemp("a") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for(socket.exists)
            subprocess.run(
                ["ssh-add", "-q", sshd.folder / "key"],
                env={"SSH_AUTH_SOCK": socket, "PATH": "/usr/bin"},
                check=True,
            )
            await log_in(sshd.write_config(f"IdentityAgent {socket}", key="absent"))
            with pytest.raises(SparkError, match="refused the login"):
                await log_in(sshd.write_config(f"IdentityAgent {socket}\nIdentitiesOnly yes", key="absent"))
        finally:
            agent.terminate()


async def test_an_included_file_can_name_jump_hosts(sshd):
    (sshd.folder / "more").write_text("Host node\nProxyJump first,second\n")
    await log_in(sshd.write_config(f"Include {sshd.folder}/more"))
    assert (sshd.folder / "log").read_text().count("Accepted publickey") == 3


async def test_a_proxy_command_is_used(sshd):
    await log_in(sshd.write_config(f"Host node\nProxyCommand ssh -F {sshd.folder}/ssh_config -W %h:%p other"))
    assert (sshd.folder / "log").read_text().count("Accepted publickey") == 2


async def test_paths_and_arguments_stay_text(sshd, tmp_path):
    awkward = 'it\'s "a" $(touch x) `b` \\ é'
    (python := tmp_path / awkward).symlink_to(sys.executable)
    transport = SshTransport(Host("node"), Dialer(str(sshd.write_config()), Prompter()))
    await transport.connect()
    folder = await Remote(transport, str(python)).call(
        code.install, "v1", {awkward: f"{awkward}\nEND\n{{0}}"}
    )
    await transport.upload(sshd.folder / "key.pub", f"{folder}/ {awkward}")
    transport.close()
    installed = tmp_path / "far $(cache)/sparkconsole/code/v1"
    assert (installed / awkward).read_text() == f"{awkward}\nEND\n{{0}}"
    assert (installed / f" {awkward}").read_text() == public(sshd.folder / "key")
