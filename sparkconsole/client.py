"""A streaming client for any OpenAI-compatible endpoint."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sparkconsole.units import number
from worker.errors import InputError, SparkError

CONNECT_TIMEOUT_S = 10
LONGEST_EVENT_BYTES = 16 * 2**20


class InterruptedAnswerError(SparkError):
    """The server went away, or said that it could not go on."""


@dataclass(frozen=True)
class ToolCallPart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class Delta:
    text: str
    is_reasoning: bool = False
    tool_call: ToolCallPart | None = None  # the text is then a piece of its arguments


@dataclass
class Speed:
    """Filled in while an answer streams."""

    sent_at: float = field(default_factory=time.perf_counter)
    first_at: float | None = None
    last_at: float | None = None
    prompt_tokens: int | None = None
    tokens: int = 0
    finish_reason: str | None = None

    @property
    def first_token_s(self) -> float | None:
        return None if self.first_at is None else self.first_at - self.sent_at

    @property
    def tokens_per_s(self) -> float | None:
        if self.first_at is None or self.last_at is None or self.tokens < 2 or self.last_at == self.first_at:
            return None
        return (self.tokens - 1) / (self.last_at - self.first_at)

    def __str__(self) -> str:
        first = number(self.first_token_s, " s")
        cut = " · cut off at the length limit" if self.finish_reason == "length" else ""
        count = "1 token" if self.tokens == 1 else f"{self.tokens} tokens"
        return f"{count} · {number(self.tokens_per_s)} tok/s · first after {first}{cut}"


@dataclass(frozen=True)
class Client:
    base_url: str
    model: str
    api_key: str | None = None

    def chat(self, messages: list[dict[str, Any]], speed: Speed, **settings: Any) -> AsyncGenerator[Delta]:
        return self.stream("/chat/completions", {"messages": messages, **settings}, speed)

    async def stream(self, route: str, body: dict[str, Any], speed: Speed) -> AsyncGenerator[Delta]:
        import httpx  # Slow to import, and the console's first frame does without.

        body = {name: value for name, value in body.items() if value is not None}
        body |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        # A long prompt may take many minutes to its first token. If the engine dies, its connection does too.
        timeout = httpx.Timeout(CONNECT_TIMEOUT_S, read=None)
        # Loading the certificates takes a tenth of a second.
        verify = self.base_url.startswith("https:")
        try:
            # Proxy settings are for the internet, and would swallow a request to loopback or the LAN.
            async with httpx.AsyncClient(timeout=timeout, verify=verify, trust_env=False) as http:
                speed.sent_at = time.perf_counter()
                request = http.stream(
                    "POST", self.base_url + route, content=json.dumps(body), headers=headers
                )
                async with request as response:
                    if response.is_error:
                        raise _refusal(response.status_code, await _start_of(response.aiter_bytes()))
                    async for event in _events(response.aiter_bytes()):
                        for delta in _checked(event, speed):
                            yield delta
        except httpx.HTTPError as error:
            raise InterruptedAnswerError(
                f"lost the connection to the engine ({error or 'closed'})"
            ) from error
        if not speed.finish_reason:
            raise InterruptedAnswerError("the engine closed the stream before the answer was complete")


async def _events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Splits bytes, not text: U+2028 in an answer ends a line for Python but not for an event stream."""
    line = bytearray()
    async for chunk in chunks:
        *ends, start = chunk.split(b"\n")
        for end in ends:
            line += end
            if line.startswith(b"data:") and (data := bytes(line[5:].strip())) not in (b"", b"[DONE]"):
                yield data
            line.clear()
        line += start
        if len(line) > LONGEST_EVENT_BYTES:
            raise SparkError(f"the server sent a line of more than {LONGEST_EVENT_BYTES // 2**20} MiB")


def _checked(data: bytes, speed: Speed) -> list[Delta]:
    event = None
    with suppress(AttributeError, TypeError, ValueError, OverflowError, RecursionError):
        deltas = _read_event(event := json.loads(data), speed)
        if all(isinstance(delta.text, str) for delta in deltas):
            return deltas
    expected = "in the OpenAI format" if isinstance(event, dict) else "a JSON object"
    raise SparkError(f"the server sent an event that is not {expected}: {data[:120]!r}")


def _read_event(event: dict[str, Any], speed: Speed) -> list[Delta]:
    if event.get("error"):
        raise InterruptedAnswerError(_message(event))
    deltas = []
    for choice in event.get("choices") or []:
        delta = choice.get("delta") or {}
        if reasoning := delta.get("reasoning") or delta.get("reasoning_content"):
            deltas.append(Delta(reasoning, is_reasoning=True))
        if text := delta.get("content") or choice.get("text"):
            deltas.append(Delta(text))
        for call in delta.get("tool_calls") or []:
            function = call.get("function") or {}
            part = ToolCallPart(
                _count(call.get("index")), str(call.get("id") or ""), str(function.get("name") or "")
            )
            deltas.append(Delta(function.get("arguments") or "", tool_call=part))
        speed.finish_reason = choice.get("finish_reason") or speed.finish_reason
    if deltas or (event.get("choices") and speed.finish_reason):
        speed.last_at = time.perf_counter()
        speed.first_at = speed.first_at or speed.last_at
        speed.tokens += bool(deltas)
    if usage := event.get("usage"):
        speed.tokens = _count(usage.get("completion_tokens")) or speed.tokens
        speed.prompt_tokens = _count(usage.get("prompt_tokens")) or None
    return deltas


def _count(value: Any) -> int:
    if not 0 <= (count := int(value or 0)) < 2**63:
        raise ValueError(count)
    return count


async def _start_of(chunks: AsyncIterator[bytes]) -> bytes:
    content = bytearray()
    async for chunk in chunks:
        content += chunk
        if len(content) > LONGEST_EVENT_BYTES:
            break
    return bytes(content)


def _refusal(status: int, content: bytes) -> SparkError:
    try:
        message = _message(json.loads(content))
    except (ValueError, AttributeError, RecursionError):
        message = f"the server answered {status}: {content[:200].decode(errors='replace')}"
    return InputError(message) if status in (400, 413, 422) else SparkError(message)


def _message(body: dict[str, Any]) -> str:
    error = body.get("error") or body
    return str(error.get("message") or error) if isinstance(error, dict) else str(error)
