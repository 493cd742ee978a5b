"""The Docker client, with a store of images for each node. A container is a process group on the host.

As under the real daemon, it outlives a killed client, sees the end of its input then, and removes itself.
"""

import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import threading
from pathlib import Path

from stand_in_common import ARGV, FAULT, FOLDER, NODE, fail, option

STORE = FOLDER / f"images-{NODE}.json"
IMAGES = json.loads(STORE.read_text()) if STORE.exists() else {}
LAYER = bytes(range(256)) * 20_000
SWITCHES = ("--rm", "--interactive", "--init")


def find(name):
    found = [image for key, image in IMAGES.items() if name in (key, image["id"], *image["digests"])]
    return found[0] if found else fail(f"Error response from daemon: No such image: {name}")


def keep(name, image):
    STORE.write_text(json.dumps(IMAGES | {name: image}))


def run():
    words, options = ARGV[2:], []
    while words[0].startswith("--"):
        options.append((flag := words.pop(0), None if flag in SWITCHES else words.pop(0)))
    find(words[0])
    env = {
        name: os.environ[name] for name in os.environ if name.startswith(("STAND_INS", "SPARKCONSOLE_TEST"))
    }
    for name, has_value, value in (value.partition("=") for flag, value in options if flag == "--env"):
        env[name] = value if has_value else os.environ[name]
    mounts = {
        target: source
        for flag, value in options
        if flag == "--volume"
        for source, target, *_ in [value.split(":")]
    }
    env |= {"PATH": f"{FOLDER}/in-images:{os.defpath}", "STAND_IN_MOUNTS": json.dumps(mounts)}
    argv = [option("--entrypoint"), *words[1:]]
    for target, source in mounts.items():
        argv = [word.replace(target, source) if target.endswith(".tar") else word for word in argv]
    (workspace := FOLDER / f"workspace-{NODE}").mkdir(exist_ok=True)
    record = FOLDER / f"container-{option('--name')}"
    daemon = 'echo $$ >"$0"; exec 3<&0; "$@" <&3 & trap "kill $!" TERM; wait $! 2>&-; '
    daemon += 'echo $? >"$0.status"; rm "$0"; kill -KILL 0'
    container = subprocess.Popen(
        ["sh", "-c", daemon, record, *argv], env=env, cwd=workspace, stdin=subprocess.PIPE, process_group=0
    )
    signal.signal(signal.SIGTERM, lambda *_: container.terminate())
    threading.Thread(target=lambda: (os.read(0, 1), container.stdin.close()), daemon=True).start()
    container.wait()
    status = Path(f"{record}.status")
    os._exit(int(status.read_text()) if status.exists() else 137)


if FAULT == "no permission":
    fail(
        "permission denied while trying to connect to the Docker daemon socket at unix:///var/run/docker.sock"
    )
match ARGV[1:]:
    case ["image", "inspect", name]:
        image = find(name)
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        facts = {
            "Id": image["id"],
            "RepoDigests": image["digests"],
            "RootFS": {"Layers": [image["id"][::-1]]},
        }
        print(json.dumps([facts | {"Architecture": architecture, "Size": len(LAYER)}]))
    case ["image", "rm", name]:
        STORE.write_text(json.dumps({key: image for key, image in IMAGES.items() if image["id"] != name}))
    case ["pull", name]:
        registry = json.loads(path.read_text()) if (path := FOLDER / "registry.json").exists() else {}
        if name not in registry:
            fail(f"Error response from daemon: pull access denied for {name}, repository does not exist")
        for step in ("Pulling fs layer", "Download complete", "Pull complete"):
            print(f"0123456789ab: {step}")
        keep(name, registry[name] | {"digests": [f"{name.partition(':')[0]}@{registry[name]['id']}"]})
    case ["save", name]:
        sys.stdout.buffer.write(find(name)["id"].encode() + b"\n" + LAYER)
    case ["load", "--quiet"]:
        image_id, _, layer = sys.stdin.buffer.read().partition(b"\n")
        if layer != LAYER:
            fail("unexpected EOF")
        keep(image_id.decode(), {"id": image_id.decode(), "digests": []})
        print(f"Loaded image ID: {image_id.decode()}")
    case ["tag", name, tag]:
        keep(tag, find(name))
    case ["rm", "--force", name]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            os.killpg(int((FOLDER / f"container-{name}").read_text()), signal.SIGKILL)
        (FOLDER / f"container-{name}").unlink(missing_ok=True)
    case ["container", "inspect", "--format", "{{.State.Pid}}", name]:
        print((FOLDER / f"container-{name}").read_text())
    case ["ps", "--filter", _, "--format", "{{.Names}}"]:
        print(
            *(path.name.removeprefix("container-") for path in FOLDER.glob("container-*[0-9a-f]")), sep="\n"
        )
    case ["exec", name, *command]:
        os.chdir(FOLDER / f"workspace-{NODE}")
        os.execvp(command[0], command)
    case ["run", *_]:
        run()
    case _:
        fail(f"docker: unknown command: {ARGV[1:]}")
