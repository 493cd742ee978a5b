"""Runs a model job in its own process, so that the hub's client and a hung mount stay out of the agent."""

import sys
from asyncio.subprocess import PIPE
from collections.abc import Callable

from worker.agent.log import agent_log
from worker.agent.supervisor import supervised
from worker.drivers.base import Command
from worker.errors import InputError, SparkError
from worker.processes import describe_exit
from worker.protocol import ModelOutcome, Progress
from worker.store.job import Assignment, Event


async def run_job(assignment: Assignment, on_event: Callable[[Progress | ModelOutcome], None]) -> None:
    """A job that listens runs until it is cancelled."""
    errors: list[SparkError] = []

    def on_line(line: str) -> None:
        if not (event := Event.parse(line)):
            agent_log.info(line)
        elif news := event.progress or event.outcome:
            on_event(news)
        else:
            errors.append((InputError if event.is_input else SparkError)(event.error))

    launch = assignment.launch
    env = {**launch.hub_variables, **launch.layout.runtime.env}
    command = Command([sys.executable, "-m", "worker.store"], env)
    async with supervised(command, on_line, launch.timing.grace_s, stdin=PIPE) as group:
        await group.main.communicate(assignment.model_dump_json().encode())
    if errors:
        raise errors[0]
    if status := await group.main.wait():
        raise SparkError(f"fetching {assignment.job.model} {describe_exit(status)}; see `sparkconsole logs`")
