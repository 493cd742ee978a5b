"""One node's part in a launch: what the head and its followers do alike."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from worker import stored
from worker.agent.failures import FailedError, first_cause
from worker.agent.jobs import run_jobs
from worker.agent.log import agent_log, engine_log
from worker.agent.probes.machine import Machine
from worker.agent.supervisor import ProcessGroup, supervised
from worker.bootstrap import versions
from worker.drivers import driver_for
from worker.drivers.base import Cause, Driver, Listening, Notice, Placement
from worker.drivers.fabric import resolve_fabric
from worker.drivers.launching import engine_command
from worker.errors import InputError, SparkError
from worker.folders import AgentFiles
from worker.processes import describe_exit
from worker.protocol import (
    Endpoint,
    EngineSample,
    Failure,
    Launch,
    LaunchStatus,
    ModelJob,
    ModelOutcome,
    Progress,
    Sample,
)
from worker.sockets import LaunchSockets
from worker.spec.hazards import launch_hazards

T = TypeVar("T")

MOST_REMARKS = 8
WAITING = "waiting for the other nodes"


class Run(ABC):
    def __init__(self, launch: Launch, index: int, files: AgentFiles, machine: Machine) -> None:
        layout = launch.layout
        self.launch = launch
        self.index = index
        self.name = launch.nodes[index].name
        self.timing = launch.timing
        self.status = LaunchStatus(
            id=launch.id,
            name=launch.name,
            digest=layout.digest,
            model=layout.served_name if self.will_serve else layout.model,
            summary=layout.summary,
            node=self.name,
            hosts=layout.cluster.hosts,
        )
        self.engine_listens = asyncio.Event()
        self._files = files
        info = machine.describe()
        self._fabric = resolve_fabric(launch, index, info.interfaces)
        self._job: ModelJob | None = None
        self._jobs: asyncio.Queue[ModelJob | None] = asyncio.Queue()
        self._job_task: asyncio.Task[None] | None = None
        self._engine: ProcessGroup | None = None
        self._changed = asyncio.Event()
        self._causes: list[Failure] = []
        self._pids_at = 0.0
        self._last_line = "it printed nothing"
        self._progress_at = time.monotonic()
        self._outcome: asyncio.Future[Failure | None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []
        if self.will_serve:
            stored.store(files.launch, {"index": index, "launch": launch.model_dump()})
            machine.meter_link(self._fabric.interfaces)
            hazards = [*self._fabric.warnings, *launch_hazards(launch, info)]
            self.update(notices=[f"{self.name}: {hazard}" for hazard in hazards])
        self.sockets = LaunchSockets(launch.secret)
        self.update(state="starting", progress=Progress(phase=WAITING))
        self._lifetime = asyncio.create_task(self._live())

    @abstractmethod
    async def start(self) -> None:
        """Takes the node as far as serving."""

    async def wind_up(self, failure: Failure | None) -> Failure | None:
        """Runs once the node's own processes are gone, and has the last word on the cause."""
        return failure

    def sample_engine(self) -> EngineSample:
        return EngineSample()

    def on_sampled(self, sample: Sample) -> None:
        """Listing the group means looking at every process of the node, so once it serves that is rare."""
        if self.status.state != "serving" or sample.at - self._pids_at > self.timing.beat_s:
            self._pids_at = sample.at
            self.refresh_pids()

    async def close(self) -> None:
        await self.stop()
        self.sockets.close()

    @property
    def driver(self) -> Driver:
        return driver_for(self.launch.layout)

    @property
    def will_serve(self) -> bool:
        return self.launch.purpose == "serve"

    @property
    def has_ended(self) -> bool:
        return self._lifetime.done()

    async def stop(self, failure: Failure | None = None) -> LaunchStatus:
        self.end_with(failure)
        await asyncio.shield(self._lifetime)
        return self.status

    def spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        """Runs `work` until the launch ends. If it fails, so does the launch."""
        task = asyncio.ensure_future(work)
        task.add_done_callback(self._on_task_done)
        self._tasks.append(task)
        if self._outcome.done():
            task.cancel()
        return task

    def update(self, **changes: Any) -> None:
        before, self.status = self.status, self.status.model_copy(update=changes)
        self.notify()
        if "progress" in changes:
            self._progress_at = time.monotonic()
            if (progress := changes["progress"]) and (
                not before.progress or before.progress.phase != progress.phase
            ):
                agent_log.info(progress.phase)
        if "state" in changes and self.will_serve:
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

    def take_job(self, job: ModelJob | None) -> None:
        """None ends the process that does the jobs, and with it any sharing."""
        if job == self._job:
            return
        if self._job_task and not job:
            self._job_task.cancel()
        if job and not self._job:
            self._jobs = asyncio.Queue()
            self._job_task = self.spawn(run_jobs(self.launch, self._jobs, self._on_job_event))
        if job:
            self.update(progress=Progress(phase="looking for the model"))
            self._jobs.put_nowait(job)
        self._job = job

    def _on_job_event(self, event: Progress | ModelOutcome) -> None:
        if isinstance(event, Progress):
            self.update(progress=event)
        else:
            self.update(model_outcome=event, progress=Progress(phase=WAITING))

    async def run_engine(self, head_port: int, endpoint: Endpoint) -> None:
        """Only ever ends by failing or being cancelled."""
        assert self.status.model_outcome and self.status.model_outcome.folder
        placement = Placement(
            self.launch, self.index, Path(self.status.model_outcome.folder), head_port, endpoint
        )
        versions.hold(Path(self.launch.nodes[self.index].python).parent.parent)
        shard = await asyncio.to_thread(self.driver.describe_shard, placement)
        self.update(shard=shard, progress=Progress(phase="starting the engine"))
        command = engine_command(placement, self._fabric)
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
        elif isinstance(meaning, Listening):
            self.engine_listens.set()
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
        if self.will_serve:
            self._files.launch.unlink(missing_ok=True)
        self.update(state="failed" if failure else "stopped", failure=failure, progress=None, engine_pids=[])

    def end_with(self, failure: Failure | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(failure)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() or not (error := task.exception()):
            return
        if isinstance(error, FailedError):
            self.end_with(error.failure)
        elif isinstance(error, SparkError):
            self.end_with(Failure(node=self.name, message=str(error), is_input=isinstance(error, InputError)))
        else:
            agent_log.error("a task failed", exc_info=error)
            self.end_with(Failure(node=self.name, message=f"its agent failed with {error!r}"))
