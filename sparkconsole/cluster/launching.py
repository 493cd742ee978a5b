"""Handing a launch to the agents: claim every node, commit on the head, then only watch."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress

from sparkconsole.cluster.fabric import choose_addresses
from sparkconsole.cluster.node import Node
from sparkconsole.cluster.nodes import Nodes, on_each
from sparkconsole.cluster.stopping import stop_launch
from sparkconsole.layout.hosts import LOCAL
from sparkconsole.layout.memory import Choice, remember_launch, remember_stop
from worker.errors import InputError, SparkError
from worker.protocol import Claim, Claimed, Commit, Done, Greeting, Launch, LaunchNode, LaunchStatus, Timing
from worker.sockets import new_secret

WATCH_INTERVAL_S = 0.15


class _ClaimedByAnother(Exception):
    def __init__(self, node: Node, launch: LaunchStatus) -> None:
        self.node, self.launch = node, launch


class Launcher:
    def __init__(self, choice: Choice, nodes: Nodes, timing: Timing) -> None:
        self._choice = choice
        self._nodes = nodes
        self._timing = timing
        self._id = uuid.uuid4().hex
        self.is_let_go = False

    async def run(self) -> bool:
        """Returns once the layout serves: True if that is this call's doing, False if it was under way."""
        await self._nodes.refresh()
        self._nodes.require_readable()
        if busy := next((node for node in self._nodes if node.live_launch), None):
            assert busy.live_launch
            return await self._join(busy, busy.live_launch)
        is_committed = False
        try:
            await self._hand_over()
            is_committed = True
            await self._watch(self._id)
        except _ClaimedByAnother as rival:
            await stop_launch(self._nodes, self._id)
            return await self._join(rival.node, rival.launch)
        except BaseException as error:
            if not (is_committed and self.is_let_go):
                await asyncio.shield(self._roll_back(keep_reason=isinstance(error, SparkError)))
            raise
        remember_launch(self._choice, has_served=True)
        return True

    async def _join(self, node: Node, launch: LaunchStatus) -> bool:
        name = self._choice.name
        if launch.name != name:
            raise SparkError(
                f"{node.name} is running {launch.name}; stop it with `sparkconsole down {launch.name}`"
            )
        if launch.digest != self._choice.layout.digest:
            raise SparkError(
                f"{name} is running with other settings; stop it first with `sparkconsole down {name}`"
            )
        await self._watch(launch.id)
        remember_launch(self._choice, has_served=True)
        return False

    async def _hand_over(self) -> None:
        nodes = self._nodes.all
        greetings = await on_each(nodes, "starting its agent", lambda node: node.start_agent(node.python))
        launch = self._describe(greetings)
        ports: list[int | None] = [None] * len(nodes)
        # Every console claims in this order, so of two that start at once, one gets all the nodes.
        for index, node in sorted(enumerate(nodes), key=lambda item: item[1].identity):
            try:
                claimed = await node.ask(Claim(launch=launch, index=index), Claimed)
            except SparkError as error:
                raise error.within(node.name) from error
            if claimed.busy_with:
                raise _ClaimedByAnother(node, claimed.busy_with)
            ports[index] = claimed.peer_port
        remember_launch(self._choice, has_served=False)
        with self._nodes.head.doing("committing the launch"):
            await self._nodes.head.ask(Commit(launch_id=launch.id, peer_ports=ports), Done)

    def _describe(self, greetings: Sequence[Greeting]) -> Launch:
        layout = self._choice.layout
        addresses = choose_addresses([greeting.info for greeting in greetings])
        return Launch(
            id=self._id,
            name=self._choice.name,
            layout=layout,
            nodes=[
                LaunchNode(name=node.name, address=address, python=node.python)
                for node, address in zip(self._nodes, addresses, strict=True)
            ],
            secret=new_secret(),
            head_is_remote=layout.cluster.hosts[0] != LOCAL,
            timing=self._timing,
        )

    async def _watch(self, launch_id: str) -> None:
        while True:
            await self._nodes.refresh()
            if error := self._nodes.head.error:
                raise error.within(self._nodes.head.name)
            views = [node.launch for node in self._nodes if node.launch and node.launch.id == launch_id]
            if not views or views[0].state == "stopped":
                raise SparkError(f"{self._choice.name} was stopped before it served")
            if failure := views[0].failure:
                raise (InputError if failure.is_input else SparkError)(f"{failure.node}: {failure.message}")
            if views[0].state == "serving" and views[0] is self._nodes.head.launch:
                await self._nodes.refresh()  # The others may have been read a moment before they served.
                return
            await asyncio.sleep(WATCH_INTERVAL_S)

    async def _roll_back(self, keep_reason: bool) -> None:
        """Leaves nothing running. Whatever goes wrong here matters less than what went wrong before."""
        with suppress(SparkError):
            await stop_launch(self._nodes, self._id)
            await self._nodes.refresh()
            idle = [node for node in self._nodes if not node.live_launch]
            await on_each(idle, "stopping", lambda node: node.retire_agent(forget=not keep_reason))
            if len(idle) == len(self._nodes.all):
                remember_stop(self._choice.name)
