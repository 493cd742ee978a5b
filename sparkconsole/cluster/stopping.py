"""Ending a launch, and confirming it node by node."""

import asyncio
from contextlib import suppress

from sparkconsole.cluster.node import Node
from sparkconsole.cluster.nodes import Nodes, on_each
from worker.errors import SparkError
from worker.protocol import LaunchStatus, Stop

STOP_TIMEOUT_S = 60.0


async def stop_launch(nodes: Nodes, launch_id: str) -> None:
    """The head goes first, or it would take a follower's stop for a failure."""

    async def stop(node: Node) -> None:
        if not node.error:
            with suppress(SparkError):  # It may never have had this launch; the caller checks what is left.
                await node.ask(Stop(launch_id=launch_id), LaunchStatus, STOP_TIMEOUT_S)
            await node.refresh()

    def is_head(node: Node) -> bool:
        return any(view and view.id == launch_id and view.endpoint for view in (node.launch, *node.pulls))

    head = next(filter(is_head, nodes), nodes.head)
    await stop(head)
    await asyncio.gather(*(stop(node) for node in nodes if node is not head))


async def retire_idle_agents(nodes: Nodes, forget: bool) -> None:
    await nodes.refresh()
    idle = [node for node in nodes if not (node.live_launch or node.live_pull or node.error)]
    await on_each(idle, "stopping its agent", lambda node: node.retire_agent(forget))


async def stop_layout(name: str, nodes: Nodes) -> bool:
    """Returns whether it was running. Nodes that run another layout are left alone."""
    was_running = await _stop_once(name, nodes)
    if any(node.live_launch and node.live_launch.name == name for node in nodes):
        await _stop_once(name, nodes)  # An agent that had died came back just then, to restart it.
    return was_running


async def _stop_once(name: str, nodes: Nodes) -> bool:
    await nodes.refresh()
    ours = [node for node in nodes if not node.live_launch or node.live_launch.name == name]
    running = {node.live_launch.id for node in ours if node.live_launch}
    for launch_id in running:
        await stop_launch(nodes, launch_id)

    async def confirm(node: Node) -> None:
        if node.error and not node.greeting and not (node.location and node.location["pid"]):
            raise node.error
        if node.live_pull and not node.live_launch:
            return  # Its agent is bringing a model, and exits by itself after that.
        if node.error or node.greeting or node.launch:
            await node.retire_agent(forget=not node.launch or node.launch.name == name)
            node.error = None

    await on_each(ours, "stopping", confirm)
    return bool(running)
