"""A layout being edited: some keys over an existing file, checked like any other, and saved as the user's."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkconsole.layout.catalogue import user_folder
from sparkconsole.layout.files import read_text
from sparkconsole.layout.flags import lift_flags
from sparkconsole.layout.loading import apply_override, load_layout, read_table, resolve_layout
from sparkconsole.layout.memory import PATH_KEYS, Choice
from sparkconsole.layout.toml import Table
from sparkconsole.layout.writing import layout_text
from worker.drivers import driver_for
from worker.errors import InputError
from worker.spec.layout import Layout
from worker.store.cache import HubModel, is_path
from worker.stored import write_atomically

COUNT_KEYS = ("context", "cluster.nodes", "parallel.tp", "parallel.pp", "parallel.dcp")
# What one engine understands means nothing to the next.
ENGINES_OWN = (
    "image",
    "executable",
    "args",
    "env",
    "mods",
    "mounts",
    "before",
    "after",
    "ray",
    "expert_weights",
)


@dataclass(frozen=True)
class Edited:
    path: Path
    layout: Layout
    text: str
    dropped: list[str]

    def save(self) -> None:
        try:
            write_atomically(self.path, self.text.encode())
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from error


class Draft:
    def __init__(self, base: Choice) -> None:
        load_layout(base.path, base.overrides)  # The file may have been broken since it was read.
        self._base, self._table = base, read_table(base.path)
        for override in base.overrides:
            apply_override(override, self._table)
        lift_flags(self._table, driver_for(base.layout))
        for key in filter(self.value, COUNT_KEYS):  # An override is text, and a file may quote a number.
            _set(self._table, key, _typed(key, self.value(key)))
        # Relative paths would mean something else in the user's folder.
        for key in (*PATH_KEYS, "runtime.mods"):
            if self.value(key):
                _set(self._table, key, base.layout.value_of(key))

    def value(self, key: str) -> str:
        value: Any = self._table
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return "" if value is None else ", ".join(map(str, value)) if isinstance(value, list) else str(value)

    def with_values(self, name: str, values: dict[str, str]) -> Edited:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name := name.strip().lower().removesuffix(".toml")):
            raise InputError("name: use letters, digits, dots and dashes")
        table, path, dropped = copy.deepcopy(self._table), user_folder() / f"{name}.toml", []
        for key, text in values.items():
            if text.strip() != self.value(key):
                _set(table, key, _typed(key, text.strip()))
        if table.get("model") != self._table.get("model"):
            table.pop("description", None)
        if not table.get("speculation", {}).get("method"):
            table.pop("speculation", None)
        if table.get("engine", "builtin") != self._base.layout.engine:
            dropped = [f"runtime.{key}" for key in ENGINES_OWN if table.get("runtime", {}).pop(key, None)]
        try:
            layout = resolve_layout(copy.deepcopy(table), path, ())
        except InputError as error:
            raise InputError(str(error).removeprefix(f"{path}: ")) from error
        driver = driver_for(layout)
        driver.check_layout(layout)
        for model in driver.models(layout).values():
            if not is_path(model):
                HubModel.parse(model)
        if float(table.get("cluster", {}).get("nodes") or 0) > layout.node_count:
            raise InputError(
                f"cluster.nodes: the split uses only {layout.node_count}; raise parallel.tp or pp"
            )
        return Edited(path, layout, layout_text(table, self._comments(path)), dropped)

    def _comments(self, path: Path) -> list[str]:
        """A file that is replaced keeps its comments, at the top."""
        if path != self._base.path:
            return [f"Based on {self._base.name}."]
        return re.findall(r"""(?m)^(?:[^#"'\n]|"[^"\n]*"|'[^'\n]*')*# ?(.*)""", read_text(path))


def _typed(key: str, text: str) -> Any:
    if key == "cluster.hosts":
        return [text] if text else None
    is_count = key != "model" and re.fullmatch(r"[0-9][0-9_,]{0,14}", text)
    return int(re.sub("[_,]", "", text)) if is_count else text or None


def _set(table: Table, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    section = table.setdefault(sections[0], {}) if sections else table
    if value is None:
        section.pop(name, None)
    else:
        section[name] = value
