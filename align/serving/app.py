"""The HTTP routes."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from align.serving.completion_handler import CompletionHandler
from align.serving.config import ServerConfig
from align.serving.input_processor import FRONT_MODEL, REFERENCE_MODEL, InputProcessor
from align.serving.llm import FrontLLM
from align.serving.metrics import ServerMetrics
from align.serving.middleware import authorize_request, read_body
from align.serving.playground import describe_front, render_playground
from align.serving.protocol import ApiError, BaseRequest, ChatCompletionRequest, CompletionRequest

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(llm: FrontLLM, server_config: ServerConfig, api_key: str | None) -> FastAPI:
    """`llm.engine` must run its busy loop while the app serves."""
    app = FastAPI(openapi_url=None)
    metrics = ServerMetrics(llm.engine)
    playground = render_playground()

    async def check_access(request: Request) -> None:
        authorize_request(request, api_key)

    @app.exception_handler(ApiError)
    async def handle_api_error(_: Request, error: ApiError) -> Response:
        metrics.requests.labels(error.status).inc()
        return JSONResponse(error.body, error.status, ERROR_HEADERS.get(error.status))

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. Use GET /v1/models, or POST /v1/chat/completions."
        return await handle_api_error(request, ApiError(error.status_code, message))

    @app.get("/")
    async def get_playground() -> Response:
        headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY}
        return HTMLResponse(playground, headers=headers)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics", dependencies=[Depends(check_access)])
    async def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    processor = InputProcessor(llm, server_config)
    for router in (_make_models_router(processor), _make_completions_router(processor, metrics)):
        app.include_router(router, prefix="/v1", dependencies=[Depends(check_access)])
    return app


def _make_models_router(processor: InputProcessor) -> APIRouter:
    router = APIRouter()
    front_description = describe_front(processor)
    shared_fields = {"object": "model", "created": int(time.time()), "owned_by": "pareto-align"}

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        preference = processor.format_preference(processor.get_model_preference(name))
        return {"id": name, **shared_fields, "preference": preference}

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        names = [FRONT_MODEL, *processor.slot_names, REFERENCE_MODEL]
        return {"object": "list", "data": [await get_model(name) for name in names]}

    @router.get("/front")
    async def get_front() -> dict[str, Any]:
        return front_description

    return router


def _make_completions_router(processor: InputProcessor, metrics: ServerMetrics) -> APIRouter:
    router = APIRouter()
    scheduler = processor.llm.engine.scheduler
    server_config = processor.server_config

    def require_capacity(request_count: int) -> None:
        unfinished_count = scheduler.get_num_unfinished_requests()
        if unfinished_count + request_count > server_config.max_unfinished_requests:
            raise ApiError(429, "The queue is full. Retry shortly.", code="rate_limit_exceeded")

    async def handle_request(raw_request: Request, request_class: type[BaseRequest]) -> Response:
        require_capacity(1)
        body = await read_body(raw_request, server_config.max_body_bytes)
        processed = await asyncio.to_thread(processor.process_body, request_class, body)
        require_capacity(len(processed.choices))
        handler = CompletionHandler(processed, processor.llm.engine, metrics)
        return await handler.create_response(raw_request)

    @router.post("/chat/completions")
    async def create_chat_completion(raw_request: Request) -> Response:
        return await handle_request(raw_request, ChatCompletionRequest)

    @router.post("/completions")
    async def create_completion(raw_request: Request) -> Response:
        return await handle_request(raw_request, CompletionRequest)

    return router
