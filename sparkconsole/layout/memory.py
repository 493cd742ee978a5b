"""Which layout a command means, given what `up` was told before."""

import fcntl
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from sparkconsole.folders import state_folder
from sparkconsole.layout import catalogue
from sparkconsole.layout.loading import load_layout, resolve_layout
from sparkconsole.layout.saved_cluster import cluster_file
from sparkconsole.layout.toml import normalise_key
from worker import stored
from worker.errors import InputError, SparkError
from worker.protocol import LaunchStatus
from worker.spec.layout import ClusterSection, Layout

DEFAULT_LAYOUT = "local"
MOST_REMEMBERED = 100
PATH_KEYS = (
    "model",
    "cluster.ssh_config",
    "speculation.draft",
    "runtime.expert_weights",
    "runtime.executable",
)


@dataclass(frozen=True)
class Choice:
    name: str
    path: Path
    overrides: tuple[str, ...]
    layout: Layout
    notes: tuple[str, ...] = ()  # what in its file is not honoured

    @property
    def is_recipe(self) -> bool:
        return catalogue.is_recipe(self.path)


class GoodRun(BaseModel):
    launch_id: str
    at: float
    asked_for: dict[str, str | None]  # by layout key, like `versions`
    versions: dict[str, str]
    node_versions: dict[str, dict[str, str]] = {}  # by node: its kernel, driver and firmware


class Remembered(BaseModel):
    path: str
    layout: Layout  # as last launched: these are the hosts to stop, whatever the file says now
    overrides: list[str] = []
    is_running: bool = False
    abandoned: list[
        ClusterSection
    ] = []  # where earlier launches ran, and were never confirmed to have stopped


class Memory(BaseModel):
    layouts: dict[str, Remembered] = {}  # the most recently used comes last
    good_runs: dict[str, GoodRun] = {}  # each layout's last
    approved: list[str] = []  # checksums of mods and hooks


def is_first_run() -> bool:
    return not (cluster_file().exists() or _file().exists() or any(catalogue.user_folder().glob("*")))


def choose_to_start(layout: str | None, overrides: Sequence[str] | None) -> Choice:
    """Reads the file afresh. Overrides that are left out are the remembered ones."""
    name, path, before = _identify(layout)
    if overrides is None:
        overrides = before.overrides if before else ()
    notes: list[str] = []
    layout_read = load_layout(path, overrides, notes)
    # Paths are kept as they were resolved, so that they mean the same from any folder.
    keys = [normalise_key(override.partition("=")[0]) for override in overrides]
    kept = [
        f"{key}={layout_read.value_of(key) or ''}" if key in PATH_KEYS else text
        for key, text in zip(keys, overrides, strict=True)
    ]
    return Choice(name, path, tuple(kept), layout_read, tuple(notes))


def choose_to_observe(layout: str | None, overrides: Sequence[str] | None) -> Choice:
    """The layout as it was last launched, even if its file has since been edited or removed."""
    name, path, before = _identify(layout)
    if before and overrides is None:
        return Choice(name, path, tuple(before.overrides), before.layout)
    return choose_to_start(layout, overrides)


def choose_for_console(layout: str | None, overrides: Sequence[str] | None) -> Choice:
    before = _identify(layout)[2]
    return (choose_to_observe if before and before.is_running else choose_to_start)(layout, overrides)


def choose_for_models(layout: str | None, hosts: str | None, model: str | None = None) -> Choice:
    """A layout's nodes if one is named, and otherwise every node of the saved cluster."""
    overrides = [f"{key}={value}" for key, value in (("cluster.hosts", hosts), ("model", model)) if value]
    if layout:
        return choose_to_start(layout, overrides or None)
    everywhere = resolve_layout(
        {"model": "none", "parallel": {"pp": "auto"}}, Path("command line"), overrides
    )
    return Choice(f"a pull of {everywhere.model}", Path(), tuple(overrides), everywhere)


def remember_launch(choice: Choice) -> None:
    with _editing() as memory:
        entry = Remembered(
            path=str(choice.path), layout=choice.layout, overrides=list(choice.overrides), is_running=True
        )
        if before := memory.layouts.pop(choice.name, None):
            entry.abandoned = _unconfirmed(before, choice)
        memory.layouts[choice.name] = entry
        settled = [
            name for name, other in memory.layouts.items() if not (other.is_running or other.abandoned)
        ]
        for name in settled[:-MOST_REMEMBERED]:
            del memory.layouts[name]
            memory.good_runs.pop(name, None)


@contextmanager
def overrides_restored_on_failure(choice: Choice) -> Iterator[None]:
    """Or a mistyped `--set` would break every later `up` of the layout."""
    before = _identify(str(choice.path))[2]
    try:
        yield
    except SparkError:
        with _editing() as memory:
            if (entry := memory.layouts.get(choice.name)) and entry.overrides == list(choice.overrides):
                entry.overrides = before.overrides if before else []
        raise


def remember_use(choice: Choice) -> None:
    """Makes it the one that a command means when it names none."""
    with _editing() as memory:
        entry = memory.layouts.pop(choice.name, None)
        if not (entry and (entry.is_running or entry.abandoned)):
            entry = Remembered(path=str(choice.path), layout=choice.layout)
        if entry.path == str(choice.path):
            entry.overrides = list(choice.overrides)
        memory.layouts[choice.name] = entry


def remember_stop(name: str, everywhere: bool = False) -> None:
    with _editing() as memory:
        if entry := memory.layouts.get(name):
            entry.is_running = False
            entry.abandoned = [] if everywhere else entry.abandoned


def forget(name: str) -> None:
    """Unless it may still be running somewhere."""
    with _editing() as memory:
        if (entry := memory.layouts.get(name)) and not (entry.is_running or entry.abandoned):
            del memory.layouts[name]
            memory.good_runs.pop(name, None)


def remember_good_run(choice: Choice, launch: LaunchStatus, node_versions: dict[str, dict[str, str]]) -> None:
    before = last_good_run(choice.name)
    if (
        launch.versions
        and launch.digest == choice.layout.digest
        and not (before and before.launch_id == launch.id)
    ):
        asked_for = {key: choice.layout.value_of(key) for key in launch.versions}
        run = GoodRun(
            launch_id=launch.id,
            at=launch.serving_since or 0,
            asked_for=asked_for,
            versions=launch.versions,
            node_versions=node_versions,
        )
        with _editing() as memory:
            memory.good_runs[choice.name] = run


def last_good_run(name: str) -> GoodRun | None:
    return _read().good_runs.get(name)


def as_last_good(choice: Choice) -> Choice:
    """With the image and the commits that last served, under the name that they served under."""
    if not (run := last_good_run(choice.name)):
        raise InputError(f"--last-good: {choice.name} has not served yet")
    pins = [f"{key}={version}" for key, version in run.versions.items()]
    name = choice.layout.serve.name or run.asked_for["model"]
    return choose_to_start(str(choice.path), [*choice.overrides, *pins, f"serve.name={name}"])


def is_approved(checksum: str) -> bool:
    return checksum in _read().approved


def remember_approval(checksum: str) -> None:
    with _editing() as memory:
        memory.approved = [*memory.approved[-MOST_REMEMBERED:], checksum]


def abandoned_clusters(choice: Choice) -> list[ClusterSection]:
    """Other hosts on which this layout may still be running."""
    before = _read().layouts.get(choice.name)
    return _unconfirmed(before, choice) if before else []


def _unconfirmed(before: Remembered, choice: Choice) -> list[ClusterSection]:
    clusters = [*before.abandoned, *([before.layout.cluster] if before.is_running else [])]
    return [
        cluster for cluster in clusters if not Counter(cluster.hosts) <= Counter(choice.layout.cluster.hosts)
    ]


def _identify(layout: str | None) -> tuple[str, Path, Remembered | None]:
    known = _read().layouts
    if layout is None:
        usable = [name for name, entry in known.items() if entry.is_running or Path(entry.path).exists()]
        layout = max(reversed(usable), key=lambda name: known[name].is_running, default=DEFAULT_LAYOUT)
    before = known.get(layout.lower())
    if before and (before.is_running or layout.lower() not in catalogue.named_layouts()):
        return layout.lower(), Path(before.path), before
    path = catalogue.find_layout(layout)
    before = known.get(name := catalogue.name_of(path))
    return name, path, before if before and before.path == str(path) else None


def _file() -> Path:
    return state_folder() / "layouts.json"


def _read() -> Memory:
    try:
        return Memory.model_validate(stored.load(_file()) or {})
    except ValidationError as error:
        raise SparkError(f"cannot read {_file()} ({error.errors()[0]['msg']}); mend or remove it") from error


@contextmanager
def _editing() -> Iterator[Memory]:
    state_folder().mkdir(parents=True, exist_ok=True)
    with _file().with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield (memory := _read())
        stored.store(_file(), memory.model_dump(exclude_defaults=True))
