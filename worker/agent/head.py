"""The first node of a launch, which leads the others and speaks for all."""

import asyncio
import itertools
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass

import zmq
import zmq.asyncio

from worker import stored
from worker.agent.distribution import distribute
from worker.agent.failures import FailedError, first_cause
from worker.agent.probes.engine import EngineMeter
from worker.agent.probes.machine import Machine
from worker.agent.run import Run
from worker.drivers.launching import endpoint_host
from worker.errors import SparkError
from worker.folders import AgentFiles
from worker.ports import free_port, listen
from worker.protocol import (
    ENDED,
    Beat,
    Endpoint,
    EngineSample,
    Failure,
    Launch,
    LaunchStatus,
    ModelJob,
    ModelOutcome,
    Sample,
    Stop,
)
from worker.rpc import Link, NoAnswerError
from worker.sockets import tcp


@dataclass
class Peer:
    name: str
    link: Link
    status: LaunchStatus | None = None
    job: ModelJob | None = None
    is_lost: bool = False


class Head(Run):
    def __init__(self, launch: Launch, files: AgentFiles, machine: Machine) -> None:
        self._endpoint = Endpoint(
            host=endpoint_host(launch), port=launch.layout.serve.port, api_key=_key(launch, files)
        )
        if launch.purpose == "serve":
            listen(self._endpoint.host, self._endpoint.port).close()
        super().__init__(launch, 0, files, machine)
        self.update(endpoint=self._endpoint)
        self._meter: EngineMeter | None = None
        self._orders = Beat(launch_id=launch.id)
        self._job_ids = itertools.count(1)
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
        await distribute(self.launch, self._assign)
        await self._assign({})
        if not self.will_serve:
            self.update(is_complete=True)
            self.end_with(None)
            return

        head_port = free_port(self.launch.nodes[0].address)
        self._order(head_port=head_port)
        self.spawn(self.run_engine(head_port, self._endpoint))
        await self.engine_listens.wait()
        meter = EngineMeter(self.driver, self._endpoint)
        while not await asyncio.to_thread(meter.is_healthy):
            await asyncio.sleep(0.1)

        await asyncio.to_thread(meter.read, time.monotonic())
        self._meter = meter
        self._order(serving_since=time.time())
        await self.until(lambda: all(peer.status and peer.status.state == "serving" for peer in self._peers))
        with suppress(TimeoutError):  # So that a reading right after `up` has rates.
            await asyncio.wait_for(self._sampled.wait(), 3 * self.timing.sample_s)
        self.mark_serving(self._orders.serving_since)

    def sample_engine(self) -> EngineSample:
        return self._meter.read(time.monotonic()) if self._meter else EngineSample()

    def on_sampled(self, sample: Sample) -> None:
        super().on_sampled(sample)
        if sample.engine != EngineSample():
            self._sampled.set()

    async def wind_up(self, failure: Failure | None) -> Failure | None:
        if self._meter:
            self._meter.close()
        stop = Stop(launch_id=self.launch.id, failure=failure)
        await asyncio.gather(*(self._dismiss(peer, stop) for peer in self._peers))
        others = [peer.status.failure for peer in self._peers if peer.status and peer.status.failure]
        return failure and first_cause([failure, *others])

    async def _assign(self, jobs: dict[int, ModelJob]) -> dict[int, ModelOutcome]:
        job_id = next(self._job_ids)
        jobs = {index: job.model_copy(update={"id": job_id}) for index, job in jobs.items()}
        self.take_job(jobs.get(0))
        for index, peer in enumerate(self._peers, start=1):
            peer.job = jobs.get(index)
        self._order()

        def outcomes() -> dict[int, ModelOutcome]:
            statuses = enumerate([self.status, *(peer.status for peer in self._peers)])
            latest = {index: status.model_outcome for index, status in statuses if status}
            return {
                index: outcome for index, outcome in latest.items() if outcome and outcome.job_id == job_id
            }

        await self.until(lambda: len(outcomes()) == len(jobs))
        return outcomes()

    def _order(self, **orders: object) -> None:
        self._orders = self._orders.model_copy(update=orders)
        for peer in self._peers:
            self.spawn(self._beat(peer))

    async def _lead(self, peer: Peer) -> None:
        while True:
            await self._beat(peer)

    async def _beat(self, peer: Peer) -> None:
        try:
            peer.status = await peer.link.ask(
                self._orders.model_copy(update={"model_job": peer.job}), LaunchStatus, self.timing.silence_s
            )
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
