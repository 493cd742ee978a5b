"""The console as a model's source, for a cluster in which no node reaches the hub."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sparkconsole.cluster.node import Node
from worker.agent.jobs import run_job
from worker.errors import SparkError
from worker.protocol import Address, Launch, ModelJob, ModelOutcome, Progress, Relay
from worker.store.job import Assignment


@asynccontextmanager
async def relaying(launch: Launch, head: Node) -> AsyncIterator[Relay]:
    """Brings the model into the console's own cache, and serves it to the head through its transport."""
    # The layout's variables, such as a cache folder, are meant for the nodes.
    layout = launch.layout.model_copy(
        update={"runtime": launch.layout.runtime.model_copy(update={"env": {}})}
    )
    launch = launch.model_copy(update={"layout": layout})
    tasks = []

    async def do(job: ModelJob) -> ModelOutcome:
        outcome: asyncio.Future[ModelOutcome] = asyncio.get_running_loop().create_future()

        def on_event(event: Progress | ModelOutcome) -> None:
            if isinstance(event, Progress):
                head.activity = event.model_copy(update={"phase": f"{event.phase} through the console"})
            else:
                outcome.set_result(event)

        tasks.append(task := asyncio.create_task(run_job(Assignment(launch=launch, job=job), on_event)))
        either: list[asyncio.Future[ModelOutcome] | asyncio.Task[None]] = [outcome, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not outcome.done():
            task.result()
        return outcome.result()

    try:
        with head.doing("fetching the model through the console"):
            found = await do(ModelJob(kind="survey", model=layout.model))
            if not found.pinned and not found.reaches_hub:
                raise SparkError(f"neither a node nor this machine has {layout.model} or reaches the hub")
            if not found.pinned:
                found = await do(ModelJob(kind="download", model=layout.model))
            pinned, port = str(found.pinned), found.free_port
            await do(ModelJob(kind="share", model=pinned, listen=Address(host="127.0.0.1", port=port)))
            relay = Relay(port=await head.transport.offer_port(port), pinned=pinned)
        yield relay
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
