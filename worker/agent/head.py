"""The first node of a launch, which leads the others and speaks for all."""

import asyncio
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass

import zmq
import zmq.asyncio

from worker import stored
from worker.agent.probes.engine import EngineMeter
from worker.agent.probes.machine import Machine
from worker.agent.run import FailedError, Run, first_cause
from worker.drivers.launching import endpoint_host
from worker.errors import SparkError
from worker.folders import AgentFiles
from worker.ports import free_port, listen
from worker.protocol import ENDED, Beat, Endpoint, EngineSample, Failure, Launch, LaunchStatus, Stop
from worker.rpc import Link, NoAnswerError
from worker.sockets import tcp


@dataclass
class Peer:
    name: str
    link: Link
    status: LaunchStatus | None = None
    is_lost: bool = False


class Head(Run):
    def __init__(self, launch: Launch, files: AgentFiles, machine: Machine) -> None:
        self._endpoint = Endpoint(
            host=endpoint_host(launch), port=launch.layout.serve.port, api_key=_key(launch, files)
        )
        listen(self._endpoint.host, self._endpoint.port).close()
        super().__init__(launch, 0, files, machine)
        self.update(endpoint=self._endpoint)
        self._meter = EngineMeter(self.driver, self._endpoint)
        self._orders = Beat(launch_id=launch.id)
        self._peers: list[Peer] = []
        self._committed = asyncio.Event()
        self._sampled = asyncio.Event()

    def commit(self, peer_ports: list[int | None]) -> None:
        if self._committed.is_set() or self.status.state != "starting":
            raise SparkError("the launch is no longer waiting to be committed")
        for node, port in zip(self.launch.nodes, peer_ports, strict=True):
            if port is not None:
                link = Link(self.sockets.client(zmq.asyncio.Socket, zmq.DEALER), tcp(node.address, port))
                self._peers.append(Peer(node.name, link))
                self.spawn(self._lead(self._peers[-1]))
        self._committed.set()

    async def start(self) -> None:
        try:
            await asyncio.wait_for(self._committed.wait(), self.timing.commit_s)
        except TimeoutError:
            raise SparkError("the console that began this launch never committed it") from None
        fetched = await self.fetch(self.launch.layout.model)
        self._order(model=fetched.pinned)
        await self.until(lambda: all(peer.status and peer.status.has_model for peer in self._peers))

        head_port = free_port(self.launch.nodes[0].address)
        self._order(head_port=head_port)
        self.spawn(self.run_engine(fetched.folder, head_port, self._endpoint))
        while not await asyncio.to_thread(self._meter.is_healthy):
            await asyncio.sleep(0.1)

        await asyncio.to_thread(self._meter.read, time.monotonic())
        self._order(serving_since=time.time())
        await self.until(lambda: all(peer.status and peer.status.state == "serving" for peer in self._peers))
        await self._sampled.wait()  # So that a reading right after `up` has rates.
        self.mark_serving(self._orders.serving_since)

    async def sample_engine(self) -> EngineSample:
        if not self._orders.serving_since:
            return EngineSample()
        sample = await asyncio.to_thread(self._meter.read, time.monotonic())
        self._sampled.set()
        return sample

    async def wind_up(self, failure: Failure | None) -> Failure | None:
        stop = Stop(launch_id=self.launch.id, failure=failure)
        await asyncio.gather(*(self._dismiss(peer, stop) for peer in self._peers))
        others = [peer.status.failure for peer in self._peers if peer.status and peer.status.failure]
        return failure and first_cause([failure, *others])

    def _order(self, **orders: object) -> None:
        self._orders = self._orders.model_copy(update=orders)
        for peer in self._peers:
            self.spawn(self._beat(peer))

    async def _lead(self, peer: Peer) -> None:
        while True:
            await self._beat(peer)

    async def _beat(self, peer: Peer) -> None:
        try:
            peer.status = await peer.link.ask(self._orders, LaunchStatus, self.timing.silence_s)
        except NoAnswerError as error:
            peer.is_lost = True
            cause = str(error) if peer.status else f"{self.name} cannot reach it over the fabric"
            raise FailedError(Failure(node=peer.name, message=cause)) from error
        if peer.status.state in ENDED:
            raise FailedError(peer.status.failure or Failure(node=peer.name, message="it alone was stopped"))
        self.notify()

    async def _dismiss(self, peer: Peer, stop: Stop) -> None:
        """A peer that does not hear this ends by itself, having lost its head."""
        if not peer.is_lost:
            with suppress(SparkError):
                peer.status = await peer.link.ask(stop, LaunchStatus, self.timing.grace_s + 2)
        peer.link.close()


def _key(launch: Launch, files: AgentFiles) -> str | None:
    """An endpoint that others can reach has a key, and keeps it from launch to launch."""
    if launch.layout.serve.api_key:
        return launch.layout.serve.api_key
    if not launch.head_is_remote and endpoint_host(launch) in ("127.0.0.1", "localhost", "::1"):
        return None
    if not (saved := stored.load(files.api_key)):
        stored.store(files.api_key, saved := {"key": f"sk-{secrets.token_urlsafe(24)}"})
    return str(saved["key"])
