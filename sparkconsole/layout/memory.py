"""Which layout a command means, given what `up` was told before."""

import fcntl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from sparkconsole.folders import state_folder
from sparkconsole.layout import catalogue
from sparkconsole.layout.loading import load_layout
from worker import stored
from worker.errors import SparkError
from worker.spec.layout import Layout

DEFAULT_LAYOUT = "local"
MOST_REMEMBERED = 100


@dataclass(frozen=True)
class Choice:
    name: str
    path: Path
    overrides: tuple[str, ...]
    layout: Layout


class Remembered(BaseModel):
    path: str
    layout: Layout  # as last launched: these are the hosts to stop, whatever the file says now
    overrides: list[str] = []  # of the last launch that served
    is_running: bool = False


class Memory(BaseModel):
    layouts: dict[str, Remembered] = {}  # the most recently used comes last


def choose_to_start(layout: str | None, overrides: Sequence[str] | None) -> Choice:
    """Reads the file afresh. Overrides that are left out are those of the last launch that served."""
    name, path, before = _identify(layout)
    if overrides is None:
        overrides = before.overrides if before else ()
    return Choice(name, path, tuple(overrides), load_layout(path, overrides))


def choose_to_observe(layout: str | None, overrides: Sequence[str] | None) -> Choice:
    """The layout as it was last launched, even if its file has since been edited or removed."""
    name, path, before = _identify(layout)
    if before and overrides is None:
        return Choice(name, path, tuple(before.overrides), before.layout)
    return choose_to_start(layout, overrides)


def choose_for_console(layout: str | None, overrides: Sequence[str] | None) -> Choice:
    before = _identify(layout)[2]
    return (choose_to_observe if before and before.is_running else choose_to_start)(layout, overrides)


def remember_launch(choice: Choice, has_served: bool) -> None:
    with _editing() as memory:
        before = memory.layouts.pop(choice.name, None)
        kept = before.overrides if before and before.path == str(choice.path) else []
        overrides = list(choice.overrides) if has_served else kept
        memory.layouts[choice.name] = Remembered(
            path=str(choice.path), layout=choice.layout, overrides=overrides, is_running=True
        )
        for name in [name for name, entry in memory.layouts.items() if not entry.is_running][
            :-MOST_REMEMBERED
        ]:
            del memory.layouts[name]


def remember_stop(name: str) -> None:
    with _editing() as memory:
        if name in memory.layouts:
            memory.layouts[name].is_running = False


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
