"""Listing and removing the models on a cluster's nodes. Neither needs an agent."""

import asyncio

from sparkconsole.cluster.cluster import Cluster
from sparkconsole.cluster.node import Node
from sparkconsole.cluster.nodes import on_each
from sparkconsole.cluster.prompter import Prompter
from sparkconsole.units import scaled
from worker.bootstrap import models
from worker.bootstrap.models import CachedModel
from worker.errors import InputError, SparkError

LISTING_TIMEOUT_S = 120


async def list_models(cluster: Cluster) -> dict[str, list[CachedModel]]:
    """By node. A machine that is named twice has one cache, and is listed once."""

    async def read(node: Node) -> list[CachedModel]:
        try:
            async with asyncio.timeout(LISTING_TIMEOUT_S):
                return await node.remote.call(models.list_models, cluster.choice.layout.runtime.env)
        except TimeoutError:
            raise SparkError(
                f"no answer in {LISTING_TIMEOUT_S} s; the cache may be on a mount that hangs"
            ) from None

    await cluster.nodes.refresh()
    cluster.nodes.require_readable()
    nodes = [node for node in cluster.nodes if node.slot == 0]
    return dict(
        zip((node.name for node in nodes), await on_each(nodes, "listing its models", read), strict=True)
    )


async def remove_model(cluster: Cluster, repo: str, prompter: Prompter) -> list[str]:
    """Returns the nodes that had it. If any of them uses it, none loses it."""
    held = {
        host: model
        for host, cached in (await list_models(cluster)).items()
        for model in cached
        if model["model"] == repo
    }
    if not held:
        raise InputError(f"no node has {repo}; `sparkconsole models` lists what they have")
    users = [f"{model['used_by']} on {host}" for host, model in held.items() if model["used_by"]]
    users += [
        f"a pull to {node.name}"
        for node in cluster.nodes
        if (pull := node.live_pull) and pull.model.partition("@")[0] == repo
    ]
    if users:
        raise SparkError(f"{repo} is in use by {', '.join(users)}; stop that first")
    size = scaled(max(model["size_bytes"] for model in held.values()), "B")
    if not await prompter.confirm(f"Remove {repo} ({size}) from {', '.join(held)}?"):
        raise SparkError("nothing was removed; --yes removes without asking")
    for node in cluster.nodes:  # In turn, since nodes may share a cache.
        if node.name in held:
            with node.doing("removing the model"):
                await node.remote.call(models.remove_model, cluster.choice.layout.runtime.env, repo)
    return list(held)
