"""The HTTP routes."""

import asyncio
import hmac
import re
import time
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from worker.engine.api.answering import answer
from worker.engine.api.errors import Json, RefusalError, describe, first_fault
from worker.engine.api.metrics import Metrics
from worker.engine.api.replies import Reply
from worker.engine.api.responses import Answer, json_response
from worker.engine.api.schema.chat import ChatBody
from worker.engine.api.schema.completion import CompletionBody, DetokenizeBody
from worker.engine.api.service import Service
from worker.engine.pipeline import Pipeline
from worker.errors import SparkError

MAX_BODY_BYTES = 32 * 2**20
MAX_WAITING_REQUESTS = 4096

# An escaped backslash or a whole pair, which stay; or half of a pair, as JavaScript leaves on cutting a text.
_SURROGATE = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)

B = TypeVar("B", bound=BaseModel)


def create_app(service: Service, pipeline: Pipeline, api_key: str | None) -> FastAPI:
    metrics, started = Metrics(pipeline.scheduler), int(time.time())

    async def require_key(request: Request) -> None:
        offered = request.headers.get("authorization", "").partition(" ")[2].strip()
        if api_key and not hmac.compare_digest(offered.encode(), api_key.encode()):
            message = "the API key is missing or wrong; `sparkconsole status` shows it"
            raise RefusalError(message, code="invalid_api_key", status=401)
        # A browser sends any other type without asking first.
        is_json = request.headers.get("content-type", "").lower().startswith("application/json")
        if not (api_key or is_json) and request.method == "POST" and "origin" in request.headers:
            raise RefusalError(
                "web pages may call this API only if it has a key; set serve.api_key", status=403
            )

    async def refuse(request: Request, error: Exception) -> Response:
        status, body = describe(error)
        metrics.refused.labels(status).inc()
        return json_response(body, status)

    async def generate(request: Request, kind: type[B], prepare: Callable[[B], Reply]) -> Response:
        fields = await _read_json(request)
        arrived_at = time.monotonic()
        reply = await asyncio.to_thread(lambda: prepare(_validated(kind, fields)))
        if len(pipeline.scheduler.waiting) + len(reply.choices) > MAX_WAITING_REQUESTS:
            raise SparkError(f"at most {MAX_WAITING_REQUESTS} requests can wait; try again later")
        return Answer(reply, answer(reply.choices, pipeline, metrics, arrived_at))

    def card() -> Json:
        fields = {"id": service.name, "object": "model", "created": started, "owned_by": "sparkconsole"}
        return fields | {"root": service.root, "max_model_len": service.context}

    app = FastAPI(
        openapi_url=None, exception_handlers=dict.fromkeys([HTTPException, SparkError, Exception], refuse)
    )
    if api_key:  # Without one, any page that the user visits could use the model.
        app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    keyed = APIRouter(dependencies=[Depends(require_key)])

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/metrics")
    async def metrics_page() -> Response:
        return Response(metrics.page(), media_type=CONTENT_TYPE_LATEST)

    @keyed.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card()]}

    @keyed.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        service.check_name(name)
        return card()

    @keyed.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionBody, service.complete)

    @keyed.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, ChatBody, service.chat)

    @keyed.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        fields = await _read_json(request)
        prompts = await asyncio.to_thread(
            lambda: service.tokenize(
                _validated(ChatBody, fields) if "messages" in fields else _validated(CompletionBody, fields)
            )
        )
        tokens = [token for prompt in prompts for token in prompt]
        return json_response({"count": len(tokens), "max_model_len": service.context, "tokens": tokens})

    @keyed.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = _validated(DetokenizeBody, await _read_json(request))
        return json_response({"prompt": await asyncio.to_thread(service.detokenize, body.tokens)})

    app.include_router(keyed)
    return app


async def _read_json(request: Request) -> Json:
    content = bytearray()
    try:
        async for part in request.stream():
            content += part
            if len(content) > MAX_BODY_BYTES:
                raise RefusalError(f"the request is larger than {MAX_BODY_BYTES // 2**20} MiB", status=413)
        fields: Any = _parsed(bytes(content.removeprefix(BOM_UTF8)))
    except ClientDisconnect as error:
        raise RefusalError("the client left before it had sent its request") from error
    except ValueError as error:
        raise RefusalError(f"the request is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise RefusalError("the request should be a JSON object")
    return fields


def _parsed(content: bytes) -> Any:
    try:
        return from_json(content, allow_inf_nan=False)
    except ValueError:
        return from_json(_SURROGATE.sub(lambda match: match[1] or rb"\ufffd", content), allow_inf_nan=False)


def _validated(kind: type[B], fields: Json) -> B:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise first_fault(error) from error
