"""`quantkiln serve`: HTTP in front of one engine, which answers requests in turn."""

import asyncio
import hashlib
import hmac
import socket
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any

import fastapi
import uvicorn
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from converters.child import ChildError
from converters.errors import InputError
from pipelines.progress import say
from pipelines.serving import responses
from pipelines.serving.callers import Callers, refusal
from pipelines.serving.requests import ApiError, ApiRequest, ChatRequest, TextRequest, parsed
from pipelines.serving.worker import ACCEPTED, EngineLine, relay

LARGEST_BODY = 2 << 20
CLIENT_GONE = 499
ENGINE_LOST = "The engine's process died, and could not be started again."


@dataclass
class Service:
    engine: EngineLine
    name: str
    api_key: str | None
    most_waiting: int
    callers: Callers = field(default_factory=Callers)
    engine_died: threading.Event = field(default_factory=threading.Event)
    turns: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    admitted: set[asyncio.Task[None]] = field(default_factory=set)


def reserve(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port is refused at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port} ({error}). Choose another --host or --port."
        ) from None


def run_server(service: Service, listener: socket.socket) -> None:
    host, port, *_ = listener.getsockname()
    # Connections inherit it. Without it, a small write can wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not service.api_key and not ip_address(host).is_loopback:
        say("Warning: anyone who can reach this address can use the model. Set --api-key.")
    say(f"Serving {service.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
    config = uvicorn.Config(application(service), log_level="critical", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)

    def end_with_the_engine() -> None:
        """So that whatever watches the server can start it again."""
        server.should_exit = service.engine_died.wait()

    threading.Thread(target=end_with_the_engine, daemon=True).start()
    server.run([listener])
    if service.engine_died.is_set():
        raise RuntimeError(ENGINE_LOST)


def application(service: Service) -> fastapi.FastAPI:
    async def check_key(http: fastapi.Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if service.api_key and not (scheme.lower() == "bearer" and _same(key, service.api_key)):
            message = "Send the server's key as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    app = fastapi.FastAPI(openapi_url=None)
    api = fastapi.APIRouter(prefix="/v1", dependencies=[fastapi.Depends(check_key)])
    model = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "local",
    }

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @api.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @api.get("/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        if name != service.name:
            raise ApiError(404, f"The only model is {service.name}.", "model", "model_not_found")
        return model

    @api.post("/chat/completions")
    async def chat(http: fastapi.Request) -> Response:
        return await _answer(service, http, parsed(ChatRequest, await _body(http)))

    @api.post("/completions")
    async def complete(http: fastapi.Request) -> Response:
        return await _answer(service, http, parsed(TextRequest, await _body(http)))

    app.include_router(api)
    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=list(service.callers.origins),
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    app.add_middleware(_only_for, service.callers)  # the last one added sees a request first
    return app


def _only_for(app: ASGIApp, callers: Callers) -> ASGIApp:
    """CORS alone only hides the answer from a foreign page, after the work is done."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            # No browser leaves Host out, but some health checks do.
            if error := refusal(callers, headers.get("host", "localhost"), headers.get("origin")):
                answer = JSONResponse(error.body, error.status)
        await answer(scope, receive, send)

    return guarded


def _same(given: str, key: str) -> bool:
    """Hashed first, so that not even the length shows in the time."""
    spellings = (given.strip().encode("latin-1"), key.encode())
    return hmac.compare_digest(*(hashlib.sha256(each).digest() for each in spellings))


async def _refusal(http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
    if not isinstance(error, ApiError):
        return Response(status_code=CLIENT_GONE)
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)


async def _body(http: fastapi.Request) -> bytes:
    body, promised = bytearray(), int(http.headers.get("content-length", 0))
    if promised <= LARGEST_BODY:
        async for piece in http.stream():
            body += piece
            if len(body) > LARGEST_BODY:
                break
    if max(promised, len(body)) > LARGEST_BODY:
        message = f"The body is over the limit of {LARGEST_BODY >> 20} MiB."
        raise ApiError(413, message, code="request_too_large")
    return bytes(body)


async def _answer(service: Service, http: fastapi.Request, request: ApiRequest) -> Response:
    if len(service.admitted) > service.most_waiting:
        raise ApiError(429, "The queue is full. Try again soon.", code="queue_full")
    reports: asyncio.Queue[Any] = asyncio.Queue()
    task = asyncio.create_task(_attend(service, http, request, reports))
    service.admitted.add(task)
    task.add_done_callback(service.admitted.discard)

    async def events() -> AsyncIterator[Any]:
        while (report := await reports.get()) is not None:
            yield report

    # The status line waits until the engine has accepted the prompt.
    first = await anext(rest := events(), None)
    if first == ACCEPTED and request.stream:
        chunks = responses.chunks(request, service.name, rest)
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(chunks, headers=headers, media_type="text/event-stream")
    *deltas, last = [report async for report in rest] or [first]
    if isinstance(last, responses.Usage):
        return JSONResponse(responses.whole(request, service.name, deltas, last))
    raise last if isinstance(last, ApiError) else ClientDisconnect()


async def _attend(
    service: Service, http: fastapi.Request, request: ApiRequest, reports: asyncio.Queue[Any]
) -> None:
    """Hold a place in the queue until the work ends or the client leaves. None ends `reports`."""
    loop, over = asyncio.get_running_loop(), threading.Event()

    def report(value: object) -> None:
        if not over.is_set():
            loop.call_soon_threadsafe(reports.put_nowait, value)

    def work() -> None:
        try:
            relay(service.engine, request, report, over.is_set)
        except (ChildError, ValueError):  # the latter from a pipe that is closed
            report(ApiError(500, ENGINE_LOST))
            service.engine_died.set()

    # With the body read, the only message left to receive is that of a disconnection.
    ends: list[asyncio.Future[Any]] = [asyncio.ensure_future(http.receive())]
    ends.append(loop.run_in_executor(service.turns, work))
    try:
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        over.set()
        for end in ends:
            end.cancel()
        reports.put_nowait(None)
