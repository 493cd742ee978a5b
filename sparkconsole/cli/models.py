"""`models`, `models pull` and `models rm`."""

import time

from sparkconsole.cli.terminal import Terminal, print_json, print_table, run
from sparkconsole.cluster.cluster import Cluster
from sparkconsole.cluster.model_caches import list_models, remove_model
from sparkconsole.layout.memory import choose_for_models
from sparkconsole.units import duration, scaled
from worker.bootstrap.models import CachedModel
from worker.errors import InputError


def listing(layout: str | None, hosts: str | None, as_json: bool) -> None:
    async def work() -> dict[str, list[CachedModel]]:
        async with Cluster(choose_for_models(layout, hosts), Terminal()) as cluster:
            return await list_models(cluster)

    entries = [(host, model) for host, models in run(work()).items() for model in models]
    if as_json:
        print_json({"models": [{"host": host, **model} for host, model in entries]})
    elif not entries:
        print("No node has a model.")
    else:
        print_table(
            ["model", "node", "size", "last used", "state"],
            (
                [
                    model["model"],
                    host,
                    scaled(model["size_bytes"], "B"),
                    _ago(model["last_used_at"]),
                    _state(model),
                ]
                for host, model in sorted(entries, key=lambda entry: entry[1]["model"])
            ),
        )


def pull(model: str | None, layout: str | None, hosts: str | None) -> None:
    if not model and not layout:
        raise InputError("name a model, or a layout with --layout")
    choice = choose_for_models(layout, hosts, model)

    async def work() -> None:
        async with Cluster(choice, terminal := Terminal()) as cluster:
            await terminal.showing(cluster.progress, cluster.pull())
            print(f"{choice.layout.model} is on {', '.join(node.name for node in cluster.nodes)}")

    run(work())


def remove(model: str, layout: str | None, hosts: str | None, yes: bool) -> None:
    async def work() -> None:
        async with Cluster(choose_for_models(layout, hosts), terminal := Terminal(yes)) as cluster:
            print(f"removed {model} from {', '.join(await remove_model(cluster, model, terminal))}")

    run(work())


def _ago(moment: float | None) -> str:
    if moment is None:
        return "-"
    seconds = time.time() - moment
    return f"{seconds / 86400:.0f} days ago" if seconds > 2 * 86400 else f"{duration(seconds)} ago"


def _state(model: CachedModel) -> str:
    if missing := model["missing_files"]:
        return f"incomplete: lacks {', '.join(missing[:3])}" + (
            f" and {len(missing) - 3} more" if missing[3:] else ""
        )
    return f"in use by {model['used_by']}" if model["used_by"] else "complete"
