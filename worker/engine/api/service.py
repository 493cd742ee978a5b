"""From a request's prompt to pieces of its answer."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from worker.engine.api.replies import Piece
from worker.engine.api.schema import GenerationBody
from worker.engine.api.text import Detokenizer, StopStrings, Tokenizer
from worker.engine.pipeline import Pipeline
from worker.engine.scheduler.request import Request
from worker.errors import InputError, SparkError

MAX_WAITING_REQUESTS = 4096


@dataclass(frozen=True)
class Service:
    name: str
    root: str
    context: int
    vocab_size: int
    tokenizer: Tokenizer
    pipeline: Pipeline

    def answer(self, prompt: list[int], body: GenerationBody) -> AsyncGenerator[Piece]:
        """Refuses at once what cannot be answered, so that the refusal is not buried in a stream."""
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) >= self.context:
            raise InputError(
                f"the prompt has {len(prompt)} tokens, but the context holds {self.context} "
                "including the answer; shorten the prompt or raise context"
            )
        if min(prompt) < 0 or max(prompt) >= self.vocab_size:
            raise InputError(f"the prompt's token ids must be from 0 to {self.vocab_size - 1}")
        if len(self.pipeline.scheduler.waiting) >= MAX_WAITING_REQUESTS:
            raise SparkError(f"{MAX_WAITING_REQUESTS} requests are already waiting; try again later")
        room = self.context - len(prompt)
        end_tokens = frozenset() if body.ignore_eos else self.tokenizer.end_tokens
        request = Request(prompt, min(body.token_limit or room, room), body.sampling(), end_tokens)
        return self._pieces(request, StopStrings(body.stop))

    async def _pieces(self, request: Request, stops: StopStrings) -> AsyncGenerator[Piece]:
        detokenizer = Detokenizer(self.tokenizer, request.prompt)
        count, unsent = 0, list[int]()
        async with aclosing(self.pipeline.generate(request)) as stream:
            async for tokens in stream:
                count, unsent = count + len(tokens), unsent + tokens
                reason = request.finish_reason if count == request.num_generated else None
                spoken = [token for token in tokens if token not in request.end_tokens]
                text = stops.add(detokenizer.add(spoken, bool(reason)), bool(reason))
                if stops.found:
                    yield Piece(text, unsent, count, "stop")
                    return
                if text or reason:
                    yield Piece(text, unsent, count, reason)
                    unsent = []
