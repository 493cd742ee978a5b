"""Continuous batching: decides which tokens of which requests make up each step.

Every stage runs steps in order. So a page may be handed on while steps that use it are still in flight,
and the chunks of one prompt may follow each other down the pipeline.
"""

import itertools
from collections import deque
from dataclasses import dataclass

from worker.engine.messages import PAGE_TOKENS, Chunk, Sampled, Step
from worker.engine.scheduler.pages import PagePool, pages_for
from worker.engine.scheduler.request import Request


@dataclass
class Totals:
    prefill_tokens: int = 0
    generated_tokens: int = 0
    sampling_steps: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, num_pages: int, max_requests: int, step_tokens: int, max_in_flight: int) -> None:
        self.pool = PagePool(num_pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.totals = Totals()
        self._max_requests = max_requests
        self._step_tokens = step_tokens
        self._max_in_flight = max_in_flight
        self._in_flight: dict[int, list[tuple[Request, Chunk]]] = {}
        self._step_ids = itertools.count()

    @property
    def capacity_tokens(self) -> int:
        return self.pool.num_pages * PAGE_TOKENS

    @property
    def cached_tokens(self) -> int:
        return sum(request.num_scheduled for request in self.running)

    def add(self, request: Request) -> None:
        assert request.prompt and len(request.prompt) + request.max_tokens <= self.capacity_tokens
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        if not request.finish_reason:
            request.finish_reason = "cancelled"
            self._remove(request)

    def next_step(self) -> Step | None:
        if len(self._in_flight) >= self._max_in_flight:
            return None
        self._grow_running()
        self._admit()
        batch: list[tuple[Request, Chunk]] = []
        budget = self._step_tokens
        # Decoding goes first, so that a long prompt cannot freeze the streams that are under way.
        for request in sorted(self.running, key=lambda request: request.num_unscheduled > 1):
            room = len(request.pages) * PAGE_TOKENS - request.num_scheduled
            if count := min(request.num_unscheduled, room, budget):
                batch.append((request, self._take_chunk(request, count)))
                budget -= count
        if not batch:
            return None
        step = Step(id=next(self._step_ids), chunks=[chunk for _, chunk in batch])
        self._in_flight[step.id] = batch
        return step

    def complete(self, result: Sampled) -> list[tuple[Request, list[int]]]:
        """Returns the requests that gained tokens, with those tokens."""
        progress = []
        for (request, chunk), sampled in zip(self._in_flight.pop(result.step_id), result.tokens, strict=True):
            self.totals.prefill_tokens += max(0, min(len(chunk.tokens), len(request.prompt) - chunk.start))
            if tokens := request.extend(sampled):
                self.totals.generated_tokens += len(tokens)
                self.totals.sampling_steps += 1
                progress.append((request, tokens))
                if request.finish_reason:
                    self._remove(request)
        return progress

    def _grow_running(self) -> None:
        """Finds pages for new tokens, oldest request first, at the cost of the youngest."""
        for request in self.running:
            while self._pages_lacking(request) > self.pool.num_free:
                youngest = self.running[-1]
                if not youngest.num_unscheduled:
                    return  # Its token is in flight; it can be preempted once that has arrived.
                self._preempt(youngest)
                if youngest is request:
                    return
            request.pages += self.pool.take(self._pages_lacking(request))

    def _admit(self) -> None:
        if any(self._pages_lacking(request) for request in self.running):
            return
        while self.waiting and len(self.running) < self._max_requests:
            if self._pages_lacking(self.waiting[0]) > self.pool.num_free:
                return
            request = self.waiting.popleft()
            request.pages = self.pool.take(self._pages_lacking(request))
            self.running.append(request)

    def _preempt(self, request: Request) -> None:
        self._remove(request)
        request.num_scheduled = 0
        self.waiting.appendleft(request)
        self.totals.preemptions += 1

    def _remove(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        self.pool.give_back(request.pages)
        request.pages = []

    @staticmethod
    def _pages_lacking(request: Request) -> int:
        return pages_for(len(request.tokens)) - len(request.pages)

    @staticmethod
    def _take_chunk(request: Request, count: int) -> Chunk:
        start = request.num_scheduled
        request.num_scheduled += count
        return Chunk(
            tokens=request.tokens[start : start + count],
            start=start,
            pages=request.pages[: pages_for(start + count)],
            num_logits=0 if request.num_unscheduled else 1,
            sampling=request.sampling,
        )
