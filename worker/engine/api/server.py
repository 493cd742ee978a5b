"""Brings up the front: the tokenizer, the ranks, one real token, and only then the port."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from worker.engine import report
from worker.engine.api.routes import create_app
from worker.engine.api.service import Service
from worker.engine.api.text import Tokenizer
from worker.engine.config import API_KEY_VARIABLE, EngineConfig
from worker.engine.pipeline import Pipeline, Ranks
from worker.engine.scheduler.request import Request
from worker.engine.scheduler.scheduler import Scheduler, Totals
from worker.ports import listen
from worker.spec.model import read_shape


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the node's process, which must also end the ranks."""
        yield


async def serve(config: EngineConfig) -> None:
    """Runs until it is cancelled, and then fails the requests that are open."""
    shape = read_shape(config.model)
    context = shape.context(config.context)
    ranks = Ranks(config)
    tokenizer, num_pages = await asyncio.gather(
        asyncio.to_thread(Tokenizer, config.model), ranks.gather(context)
    )
    scheduler = Scheduler(num_pages, config.max_requests, config.step_tokens, max_in_flight=config.pp)
    pipeline = Pipeline(ranks, scheduler)
    running = asyncio.create_task(pipeline.run())
    async for _ in pipeline.generate(Request(prompt=[0], max_tokens=1)):
        scheduler.totals = Totals()

    service = Service(config.name, config.root or config.name, context, shape.vocab_size, tokenizer, pipeline)
    app = create_app(service, os.environ.get(API_KEY_VARIABLE))
    server = _Server(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=1))
    serving = asyncio.create_task(server.serve([listen(config.host, config.port)]))
    report.say(
        report.SERVING,
        f"{config.name} on port {config.port}, with {scheduler.capacity_tokens} tokens of cache",
    )
    try:
        await running
    finally:
        server.should_exit = True
        await serving
