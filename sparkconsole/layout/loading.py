"""From a file and its overrides to a layout whose hosts are spelled out."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparkconsole.layout.hosts import LOCAL, expand_hosts
from sparkconsole.layout.saved_cluster import SavedCluster, load_cluster
from sparkconsole.layout.toml import Table, normalise_key, normalise_keys, read_toml, validate
from worker.errors import InputError
from worker.spec.layout import ClusterSection, Layout


def load_layout(path: Path, overrides: Sequence[str] = ()) -> Layout:
    """Each override is `dotted.key=value`."""
    return resolve_layout(read_toml(path), path, overrides)


def resolve_layout(table: Table, path: Path, overrides: Sequence[str]) -> Layout:
    overridden = [_apply(override, table) for override in overrides]

    def is_overridden(key: str) -> bool:
        return any(f"{other}.".startswith(f"{key}.") or key.startswith(f"{other}.") for other in overridden)

    def source_of(key: str) -> str:
        return "command line" if is_overridden(key) else str(path)

    def folder_of(key: str) -> Path:
        return Path.cwd() if is_overridden(key) else path.parent

    fills_the_nodes = _take_automatic_pp(table)
    layout = validate(Layout, table, source_of)
    saved = None if layout.cluster.hosts and set(layout.cluster.hosts) == {LOCAL} else load_cluster()
    try:
        cluster = _spelled_out(layout.cluster, saved, folder_of("cluster.ssh_config"))
    except InputError as error:
        raise error.within(f"{source_of('cluster.hosts')}: cluster.hosts") from error
    parallel = layout.parallel
    if fills_the_nodes:
        parallel = parallel.model_copy(update={"pp": max(1, len(cluster.hosts) // parallel.tp)})
    cluster = cluster.model_copy(update={"hosts": cluster.hosts[: parallel.ranks]})
    model = _anchored(layout.model, folder_of("model"))
    return layout.model_copy(update={"cluster": cluster, "model": model, "parallel": parallel})


def _take_automatic_pp(table: Table) -> bool:
    parallel = table.get("parallel")
    if isinstance(parallel, dict) and str(parallel.get("pp")).strip().lower() == "auto":
        del parallel["pp"]
        return True
    return False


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


def _spelled_out(cluster: ClusterSection, saved: SavedCluster | None, base: Path) -> ClusterSection:
    """Hosts of the saved cluster are reached as `init` reached them, unless the layout says otherwise."""
    hosts = expand_hosts(cluster.hosts) or (saved.hosts if saved else []) or [LOCAL]
    if (cluster.nodes or 0) > len(hosts):
        raise InputError(
            f"cluster.nodes is {cluster.nodes}, but there are only {len(hosts)}: {', '.join(hosts)}"
        )
    ssh_config, python = (
        cluster.ssh_config and str(base / Path(cluster.ssh_config).expanduser()),
        cluster.python,
    )
    if saved and set(hosts) <= set(saved.hosts):
        ssh_config, python = ssh_config or saved.ssh_config, python or saved.python
    return cluster.model_copy(
        update={"hosts": hosts[: cluster.nodes], "nodes": None, "ssh_config": ssh_config, "python": python}
    )


def _anchored(model: str, base: Path) -> str:
    """A relative folder is made absolute here, since a node knows nothing of this directory."""
    if model.startswith(("/", "~")):
        return model
    try:
        is_folder = model.startswith(".") or (base / model / "config.json").is_file()
    except OSError:
        return model
    return str((base / model).resolve()) if is_folder else model
