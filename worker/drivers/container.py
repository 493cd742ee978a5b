"""A command, as the `docker run` that runs it in a container."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from worker.bootstrap.mods import archive_path
from worker.docker import LABEL, OWNER_LABEL
from worker.drivers.base import Command, Placement
from worker.drivers.lines import cause
from worker.errors import InputError
from worker.folders import cache_folder, machine_id
from worker.processes import FIRST_TO_BE_KILLED
from worker.spec.checkpoint import Gguf
from worker.store.cache import checkpoint_at

RDMA_DEVICES = Path("/dev/infiniband")
MODS = "/run/sparkconsole-mods"
CACHES = {
    "XDG_CACHE_HOME": "/cache",
    "FLASHINFER_WORKSPACE_BASE": "/cache",
    "TRITON_CACHE_DIR": "/cache/triton",
    "TORCHINDUCTOR_CACHE_DIR": "/cache/inductor",
    "TILELANG_CACHE_DIR": "/cache/tilelang",
    "CUDA_CACHE_PATH": "/cache/cuda",
}
# The container's input is a pipe from the agent. However the agent dies, the pipe closes and the engine ends.
KEEPER = "exec 3<&0 </dev/null; { read -r _ <&3; kill -KILL $$; } &"
# Other variables reach the container through the client's environment, which keeps secrets out of `ps`.
_STEERS_THE_CLIENT = re.compile("PATH$|HOME$|LD_|DOCKER_|XDG_")

RULES = (
    cause(
        "could not select device driver|unresolvable CDI|failed to discover GPU",
        "install the NVIDIA Container Toolkit",
    ),
    cause(
        r"(?<!\S)\S+(: (command )?not found$| executable file not found)",
        "check runtime.image and runtime.executable",
    ),
    cause("docker: Error response from daemon: "),
)


def compile_cache(placement: Placement) -> Path:
    return cache_folder() / "compiled" / f"{placement.layout.engine}-{machine_id()}"


def docker_run(placement: Placement, name: str, command: Command) -> Command:
    """The command's program replaces the image's entry point."""
    hardware, argv, env = placement.hardware, command.argv, CACHES | command.env
    options = ["--rm", "--interactive", "--init", "--name", name, "--label", f"{LABEL}={placement.launch.id}"]
    options += ["--label", OWNER_LABEL]
    # An IPC namespace of its own, since logind empties the host's when the user's last session ends.
    options += ["--network", "host", "--ipc", "shareable", "--shm-size", "32g"]
    options += ["--ulimit", "memlock=-1:-1", "--ulimit", "stack=67108864", "--cap-add", "IPC_LOCK"]
    options += ["--oom-score-adj", str(FIRST_TO_BE_KILLED)]
    if placement.layout.runtime.device != "cpu" and (not hardware or hardware.gpus):
        options += ["--gpus", "all"]
    if placement.node_count > 1 and (placement.is_dry_run or RDMA_DEVICES.exists()):
        options += ["--device", str(RDMA_DEVICES)]
    for mount in _mounts(placement, command.files):
        options += ["--volume", mount]
    inline = {name: value for name, value in env.items() if _STEERS_THE_CLIENT.match(name)}
    for variable in env:
        options += ["--env", f"{variable}={inline[variable]}" if variable in inline else variable]
    argv = ["docker", "run", *options, "--entrypoint", argv[0], placement.paths["image"], *argv[1:]]
    return replace(command, argv=argv, env={name: value for name, value in env.items() if name not in inline})


def _mounts(placement: Placement, files: Iterable[Path]) -> list[str]:
    models = [path for role, path in placement.paths.items() if role != "image"]
    if placement.is_dry_run:
        readable, cache = [f"<files of {model.partition(':')[0]}>" for model in models], "<compile cache>"
    else:
        readable, cache = list(map(str, _with_link_targets(models))), str(compile_cache(placement))
    readable += map(str, files)
    if awkward := next((path for path in readable if ":" in path), None):
        raise InputError(f"Docker cannot mount {awkward}, because of the colon in its name; rename it")
    mounts = [*(f"{path}:{path}:ro" for path in readable), f"{cache}:/cache"]
    for checksum in placement.launch.mods.values():
        archive = f"<mod {checksum}>" if placement.is_dry_run else archive_path(checksum)
        mounts.append(f"{archive}:{MODS}/{checksum}.tar:ro")
    for mount in placement.layout.runtime.mounts:
        source, _, rest = mount.partition(":")
        source = source if placement.is_dry_run else os.path.expanduser(source)  # noqa: PTH111
        mounts.append(f"{source}:{rest or source}")
    return list({mount.split(":")[1]: mount for mount in mounts}.values())  # Docker refuses a target twice.


def _with_link_targets(models: Iterable[str]) -> list[Path]:
    """Every folder on the way from a model's files to their bytes, under the name that the link uses."""
    paths: set[Path] = set()
    for checkpoint in map(checkpoint_at, models):
        if isinstance(
            checkpoint, Gguf
        ):  # Its folder may be a whole home. Docker follows a file's link itself.
            paths.update(checkpoint.folder / name for name in checkpoint.files())
            continue
        paths.add(checkpoint.folder)
        for path in checkpoint.folder.rglob("*"):
            while path.is_symlink() and path.exists():
                seen_inside = Path(os.path.normpath(path.parent / path.readlink()))
                # `..` out of a linked folder leads elsewhere on the host than it does under a bind mount.
                path = seen_inside if seen_inside.exists() else path.resolve()
                paths.add(path if path.is_dir() else path.parent)
    return sorted(path for path in paths if paths.isdisjoint(path.parents))
