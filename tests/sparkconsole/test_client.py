import asyncio
import json

import pytest

from sparkconsole.client import Client, Delta, InterruptedAnswerError, Speed
from worker.errors import InputError


def event(delta=None, finish=None, **rest):
    content = {"choices": [] if delta is None else [{"delta": delta, "finish_reason": finish}], **rest}
    return f"data: {json.dumps(content, ensure_ascii=False)}\r\n\r\n"


async def answer(*parts, status=200):
    async def serve(reader, writer):
        await reader.readuntil(b"}}")
        writer.write(b"HTTP/1.0 %d X\r\n\r\n" % status)
        for part in parts:
            writer.write(part.encode())
            await asyncio.sleep(0.02)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        client, speed = Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", "m"), Speed()
        return [delta async for delta in client.chat([], speed)], speed


async def test_reasoning_counts_and_an_empty_delta_does_not(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    deltas, speed = await answer(
        event({"content": ""}),
        ": keep-alive\n\n",
        event({"reasoning": "hm\u2028"}),
        event({"reasoning": "so"}, "length"),
        event(usage={"completion_tokens": 256}),
        "data: [DONE]\n\n",
    )
    assert deltas == [Delta("hm\u2028", is_reasoning=True), Delta("so", is_reasoning=True)]
    assert speed.tokens == 256 and speed.first_token_s >= 0.04 and speed.tokens_per_s > 0


@pytest.mark.parametrize(
    ("last", "message"), [("", "before the answer"), (event(error={"message": "ouch"}), "ouch")]
)
async def test_an_answer_that_breaks_off_is_an_error(last, message):
    with pytest.raises(InterruptedAnswerError, match=message):
        await answer(event({"content": "a"}), last)


async def test_a_refusal_carries_the_servers_words():
    with pytest.raises(InputError, match=r"^too long$"):
        await answer('{"error": {"message": "too long"}}', status=400)
