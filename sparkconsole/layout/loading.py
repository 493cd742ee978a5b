"""From a file and its overrides to a layout whose hosts are spelled out."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparkconsole.layout.hosts import LOCAL, expand_hosts
from sparkconsole.layout.toml import Table, normalise_key, normalise_keys, read_toml, validate
from worker.errors import InputError
from worker.spec.layout import Layout


def load_layout(path: Path, overrides: Sequence[str] = ()) -> Layout:
    """Each override is `dotted.key=value`."""
    table = read_toml(path)
    overridden = [_apply(override, table) for override in overrides]

    def source_of(key: str) -> str:
        is_overridden = any(
            f"{other}.".startswith(f"{key}.") or key.startswith(f"{other}.") for other in overridden
        )
        return "command line" if is_overridden else str(path)

    layout = validate(Layout, table, source_of)
    try:
        hosts = _hosts_in_use(layout)
    except InputError as error:
        raise InputError(f"{source_of('cluster.hosts')}: cluster.hosts: {error}") from error
    cluster = layout.cluster.model_copy(update={"hosts": hosts, "nodes": None})
    model = _anchored(layout.model, Path.cwd() if "model" in overridden else path.parent)
    return layout.model_copy(update={"cluster": cluster, "model": model})


def _apply(override: str, table: Table) -> str:
    written, equals, text = override.partition("=")
    if not equals or not written.strip():
        raise InputError(f"--set {override}: write it as key=value, as in parallel.tp=2")
    *sections, last = written.split(".")
    sections = [normalise_key(section) for section in sections]
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise InputError(f"--set {override}: {section} has no keys under it")
    setting = {last.strip(): _value(text.strip())}
    if sections[-1:] != ["env"]:
        setting = normalise_keys(setting, "--set")
    table.update(setting)
    return ".".join([*sections, *setting])


def _value(text: str) -> Any:
    """Plain words stay text, which the schema converts: `007` is a number to `port` but not to `api_key`."""
    if text.startswith(("[", "{", '"', "'")):
        try:
            return tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            pass
    return text


def _hosts_in_use(layout: Layout) -> list[str]:
    hosts = expand_hosts(layout.cluster.hosts) or [LOCAL]
    wanted = layout.cluster.nodes or len(hosts)
    if wanted > len(hosts):
        raise InputError(f"cluster.nodes is {wanted}, but there are only {len(hosts)}: {', '.join(hosts)}")
    return hosts[: min(wanted, layout.parallel.ranks)]


def _anchored(model: str, base: Path) -> str:
    """A relative folder is made absolute here, since a node knows nothing of this directory."""
    if model.startswith(("/", "~")):
        return model
    try:
        is_folder = model.startswith(".") or (base / model / "config.json").is_file()
    except OSError:
        return model
    return str((base / model).resolve()) if is_folder else model
