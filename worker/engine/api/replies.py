"""OpenAI's shapes for an answer, whole or streamed, and for an error."""

import json
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from worker.errors import SparkError

Json = dict[str, Any]


@dataclass(frozen=True)
class Piece:
    """More of an answer. The last piece has a finish reason."""

    text: str
    token_ids: list[int]
    completion_tokens: int
    finish_reason: str | None


def error_body(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


class CompletionReply:
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(
        self, model: str, prompt_tokens: int, pieces: AsyncGenerator[Piece], with_token_ids: bool
    ) -> None:
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = prompt_tokens
        self._pieces = pieces
        self._with_token_ids = with_token_ids

    async def whole(self) -> Json:
        pieces = [piece async for piece in self._pieces]
        choice = self._choice(self._whole_content("".join(piece.text for piece in pieces)), pieces)
        return {
            **self._header,
            "object": self.whole_kind,
            "choices": [choice],
            "usage": self._usage(pieces[-1]),
        }

    async def events(self, include_usage: bool) -> AsyncGenerator[str]:
        """Sends nothing before the first token, since benchmark tools time the first event."""
        header = {**self._header, "object": self.chunk_kind}
        is_first = True
        try:
            async with aclosing(self._pieces):
                async for piece in self._pieces:
                    yield _event(
                        {**header, "choices": [self._choice(self._delta(piece.text, is_first), [piece])]}
                    )
                    is_first = False
            if include_usage:
                yield _event({**header, "choices": [], "usage": self._usage(piece)})
        except SparkError as error:
            yield _event(error_body(503, str(error)))
        yield "data: [DONE]\n\n"

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    def _delta(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    def _choice(self, content: Json, pieces: list[Piece]) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": pieces[-1].finish_reason}
        if self._with_token_ids:
            choice["token_ids"] = [token for piece in pieces for token in piece.token_ids]
        return choice

    def _usage(self, last: Piece) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": last.completion_tokens,
            "total_tokens": self._prompt_tokens + last.completion_tokens,
        }


class ChatReply(CompletionReply):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def _whole_content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str, is_first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
