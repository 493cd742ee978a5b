"""The HTTP routes."""

import asyncio
import hmac
import time
from collections.abc import Awaitable
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from worker.engine.api.metrics import SchedulerMetrics
from worker.engine.api.replies import ChatReply, CompletionReply, Json, error_body
from worker.engine.api.schema import ChatBody, CompletionBody, GenerationBody
from worker.engine.api.service import Service
from worker.errors import InputError, SparkError

MAX_BODY_BYTES = 32 * 2**20

B = TypeVar("B", bound=GenerationBody)


def create_app(service: Service, api_key: str | None) -> FastAPI:
    async def require_key(request: Request) -> None:
        offered = request.headers.get("authorization", "").partition(" ")[2].strip()
        if api_key and not hmac.compare_digest(offered.encode(), api_key.encode()):
            raise HTTPException(401, "the API key is missing or wrong; `sparkconsole status` shows it")

    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _refuse, SparkError: _refuse})
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(require_key)])
    started = int(time.time())

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(
            generate_latest(SchedulerMetrics(service.pipeline.scheduler)), media_type=CONTENT_TYPE_LATEST
        )

    @v1.get("/models")
    async def models() -> Json:
        card = {"id": service.name, "object": "model", "created": started, "owned_by": "sparkconsole"}
        return {"object": "list", "data": [{**card, "root": service.root, "max_model_len": service.context}]}

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        body = await _read_body(request, CompletionBody, service)
        prompt = body.prompt
        if isinstance(prompt, str):
            prompt = await asyncio.to_thread(service.tokenizer.encode, prompt)
        return await answer(request, body, prompt, CompletionReply)

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await _read_body(request, ChatBody, service)
        messages = [message.for_template() for message in body.messages]
        return await answer(
            request, body, await asyncio.to_thread(service.tokenizer.encode_chat, messages), ChatReply
        )

    async def answer(
        request: Request, body: GenerationBody, prompt: list[int], kind: type[CompletionReply]
    ) -> Response:
        reply = kind(service.name, len(prompt), service.answer(prompt, body), body.return_token_ids)
        if body.stream:
            return StreamingResponse(
                reply.events(body.stream_options.include_usage), media_type="text/event-stream"
            )
        return await _unless_disconnected(request, reply.whole())

    app.include_router(v1)
    return app


async def _read_body(request: Request, kind: type[B], service: Service) -> B:
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the request is larger than {MAX_BODY_BYTES // 2**20} MiB")
    try:
        body = kind.model_validate_json(content)
    except ValidationError as error:
        fault = max(error.errors(), key=lambda fault: len(fault["loc"]))  # Of a union, the nearest miss.
        where = ".".join(str(part) for part in fault["loc"] if "[" not in str(part)) or "request"
        raise InputError(f"{where}: {fault['msg'].removeprefix('Value error, ')}") from error
    if body.model and body.model not in (service.name, service.root):
        raise HTTPException(404, f"the model {body.model!r} is not served here; {service.name!r} is")
    return body


async def _unless_disconnected(request: Request, answer: Awaitable[Json]) -> Response:
    answering = asyncio.ensure_future(answer)
    # The body has been read, so the only message left to receive is the disconnect.
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        return JSONResponse(answering.result()) if answering.done() else Response(status_code=499)
    finally:
        answering.cancel()
        leaving.cancel()


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 400 if isinstance(error, InputError) else 503, str(error)
    return JSONResponse(error_body(status, message), status)
