"""One node's part in a launch: what the head and its followers do alike."""

import asyncio
import sys
import time
from abc import ABC, abstractmethod
from asyncio.subprocess import PIPE
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from worker import stored
from worker.agent.log import agent_log, engine_log
from worker.agent.probes.machine import Machine
from worker.agent.supervisor import ProcessGroup, supervised
from worker.drivers import driver_for
from worker.drivers.base import Cause, Command, Notice, Placement
from worker.drivers.launching import engine_command, fabric_interfaces
from worker.errors import InputError, SparkError
from worker.folders import AgentFiles
from worker.processes import describe_exit
from worker.protocol import Endpoint, EngineSample, Failure, Launch, LaunchStatus, Progress
from worker.sockets import LaunchSockets
from worker.store.job import Event, Fetched, Job

T = TypeVar("T")

MOST_REMARKS = 8
WAITING = "waiting for the other nodes"


class FailedError(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def first_cause(failures: list[Failure]) -> Failure:
    return min(failures, key=lambda failure: failure.is_symptom)


class Run(ABC):
    def __init__(self, launch: Launch, index: int, files: AgentFiles, machine: Machine) -> None:
        layout = launch.layout
        self.launch = launch
        self.index = index
        self.name = launch.nodes[index].name
        self.timing = launch.timing
        self.driver = driver_for(layout)
        self.status = LaunchStatus(
            id=launch.id,
            name=launch.name,
            digest=layout.digest,
            model=layout.served_name,
            summary=layout.summary,
            node=self.name,
        )
        self._files = files
        self._interfaces = fabric_interfaces(launch, index, machine.describe().interfaces)
        self._engine: ProcessGroup | None = None
        self._changed = asyncio.Event()
        self._causes: list[Failure] = []
        self._last_line = "it printed nothing"
        self._progress_at = time.monotonic()
        self._outcome: asyncio.Future[Failure | None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []
        stored.store(files.launch, {"index": index, "launch": launch.model_dump()})
        self.sockets = LaunchSockets(launch.secret)
        machine.meter_link(self._interfaces)
        self.update(state="starting", progress=Progress(phase=WAITING))
        self._lifetime = asyncio.create_task(self._live())

    @abstractmethod
    async def start(self) -> None:
        """Takes the node as far as serving."""

    async def wind_up(self, failure: Failure | None) -> Failure | None:
        """Runs once the node's own processes are gone, and has the last word on the cause."""
        return failure

    async def sample_engine(self) -> EngineSample:
        return EngineSample()

    async def close(self) -> None:
        await self.stop()
        self.sockets.close()

    @property
    def has_ended(self) -> bool:
        return self._lifetime.done()

    async def stop(self, failure: Failure | None = None) -> LaunchStatus:
        self._end_with(failure)
        await asyncio.shield(self._lifetime)
        return self.status

    def spawn(self, work: Awaitable[None]) -> None:
        """Runs `work` until the launch ends. If it fails, so does the launch."""
        task = asyncio.ensure_future(work)
        task.add_done_callback(self._on_task_done)
        self._tasks.append(task)

    def update(self, **changes: Any) -> None:
        before, self.status = self.status, self.status.model_copy(update=changes)
        self.notify()
        if "progress" in changes:
            self._progress_at = time.monotonic()
            if (progress := changes["progress"]) and (
                not before.progress or before.progress.phase != progress.phase
            ):
                agent_log.info(progress.phase)
        if "state" in changes:
            failure = self.status.failure
            agent_log.info(self.status.state + (f": {failure.node}: {failure.message}" if failure else ""))
            with suppress(SparkError):  # A full disk must not keep a launch from stopping.
                stored.store(self._files.last_status, self.status.model_dump())

    def refresh_pids(self) -> None:
        self.update(engine_pids=self._engine.pids() if self._engine else [])

    def mark_serving(self, since: float | None) -> None:
        self.refresh_pids()
        self.update(state="serving", progress=None, serving_since=since)

    async def until(self, look: Callable[[], T | None]) -> T:
        while not (found := look()):
            await self._changed.wait()
        return found

    def notify(self) -> None:
        """Has every `until` look again."""
        self._changed.set()
        self._changed.clear()

    async def fetch(self, model: str) -> Fetched:
        """In a process of its own, so that the hub's client and a hung mount both stay out of the agent."""
        self.update(progress=Progress(phase="looking for the model"))
        events: list[Event] = []

        def on_line(line: str) -> None:
            if not (event := Event.parse(line)):
                agent_log.info(line)
            elif event.progress:
                self.update(progress=event.progress)
            else:
                events.append(event)

        command = Command([sys.executable, "-m", "worker.store"], dict(self.launch.layout.runtime.env))
        async with supervised(command, on_line, self.timing.grace_s, stdin=PIPE) as group:
            await group.main.communicate(
                Job(model=model, layout=self.launch.layout).model_dump_json().encode()
            )
        if not events:
            raise SparkError(
                f"fetching {model} {describe_exit(await group.main.wait())}; see `sparkconsole logs`"
            )
        if not (fetched := events[0].fetched):
            raise (InputError if events[0].is_input else SparkError)(events[0].error)
        self.update(has_model=True, progress=Progress(phase=WAITING))
        return fetched

    async def run_engine(self, folder: str, head_port: int, endpoint: Endpoint) -> None:
        """Only ever ends by failing or being cancelled."""
        placement = Placement(self.launch, self.index, Path(folder), head_port, endpoint)
        shard = await asyncio.to_thread(self.driver.describe_shard, placement)
        self.update(shard=shard, progress=Progress(phase="starting the engine"))
        command = engine_command(placement, self._interfaces)
        async with supervised(command, self._on_engine_line, self.timing.grace_s) as self._engine:
            status = await self._engine.main.wait()
        detail = f": {self._last_line}" if status > 0 else ""
        exited = Failure(
            node=self.name, message=f"the engine {describe_exit(status)}{detail}", is_symptom=status > 0
        )
        raise FailedError(first_cause([*self._causes, exited]))

    def _on_engine_line(self, line: str) -> None:
        self._last_line = line
        meaning = self.driver.read_line(line)
        if isinstance(meaning, Progress):
            if self.status.state == "starting":
                self.update(progress=meaning)
            return
        engine_log.info(line)
        if isinstance(meaning, Notice) and meaning.text not in self.status.notices:
            self.update(notices=[*self.status.notices, meaning.text][-MOST_REMARKS:])
        elif isinstance(meaning, Cause) and len(self._causes) < MOST_REMARKS:
            self._causes.append(Failure(node=self.name, **asdict(meaning)))

    async def _watch_progress(self) -> None:
        while self.status.state == "starting":
            progress = self.status.progress
            quiet_s = time.monotonic() - self._progress_at
            if progress and progress.phase != WAITING and quiet_s > self.timing.progress_s:
                raise SparkError(f"no progress for {self.timing.progress_s:g} s while {progress.phase}")
            await asyncio.sleep(self.timing.beat_s)

    async def _live(self) -> None:
        self.spawn(self.start())
        self.spawn(self._watch_progress())
        failure = await self._outcome
        self.update(state="stopping", progress=None)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._engine = None
        failure = await self.wind_up(failure and first_cause([failure, *self._causes]))
        self._files.launch.unlink(missing_ok=True)
        self.update(state="failed" if failure else "stopped", failure=failure, progress=None, engine_pids=[])

    def _end_with(self, failure: Failure | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(failure)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() or not (error := task.exception()):
            return
        if isinstance(error, FailedError):
            self._end_with(error.failure)
        elif isinstance(error, SparkError):
            self._end_with(
                Failure(node=self.name, message=str(error), is_input=isinstance(error, InputError))
            )
        else:
            agent_log.error("a task failed", exc_info=error)
            self._end_with(Failure(node=self.name, message=f"its agent failed with {error!r}"))
