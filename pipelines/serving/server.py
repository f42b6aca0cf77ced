"""This is the HTTP side of `quantkiln serve`. Requests wait in a queue for the one engine."""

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
from pipelines.serving.access import AccessPolicy, access_error
from pipelines.serving.requests import ApiError, ApiRequest, ChatRequest, TextRequest, parse_request
from pipelines.serving.responses import Usage, full_response, stream_response
from pipelines.serving.worker import ACCEPTED, EngineChannel, run_request

MAX_BODY_BYTES = 2 << 20
CLIENT_CLOSED_REQUEST = 499  # nginx's status code
ENGINE_LOST = "The engine's process died, and could not be started again."


@dataclass
class Service:
    send_to_engine: EngineChannel
    name: str  # the model's id
    api_key: str | None
    max_queued: int
    access: AccessPolicy
    engine_died: threading.Event = field(default_factory=threading.Event)
    executor: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    in_flight: set[asyncio.Task[None]] = field(default_factory=set)  # running or queued


def bind_socket(host: str, port: int) -> socket.socket:
    """Open the listening socket. Call this before loading the model, so a taken port fails fast."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port} ({error}). Choose another --host or --port."
        ) from None


def run_server(service: Service, listener: socket.socket) -> None:
    host, port, *_ = listener.getsockname()
    # Connections inherit this option. Without it, a small write can wait 40 ms for the last one.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not service.api_key and not ip_address(host).is_loopback:
        say("Warning: anyone who can reach this address can use the model. Set --api-key.")
    say(f"Serving {service.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
    config = uvicorn.Config(create_app(service), log_level="critical", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)

    def exit_when_engine_dies() -> None:
        """Stop the server once the engine is lost, so that a supervisor can restart it."""
        server.should_exit = service.engine_died.wait()

    threading.Thread(target=exit_when_engine_dies, daemon=True).start()
    server.run([listener])
    if service.engine_died.is_set():
        raise RuntimeError(ENGINE_LOST)


def create_app(service: Service) -> fastapi.FastAPI:
    async def check_key(http: fastapi.Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if service.api_key and not (scheme.lower() == "bearer" and _is_key(key, service.api_key)):
            message = "Send the server's key as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    app = fastapi.FastAPI(openapi_url=None)
    api = fastapi.APIRouter(prefix="/v1", dependencies=[fastapi.Depends(check_key)])
    created = int(time.time())
    model = {"id": service.name, "object": "model", "created": created, "owned_by": "local"}

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @api.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @api.get("/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        if name != service.name:
            raise ApiError(404, f"The only model is {service.name}.", "model", "model_not_found")
        return model

    @api.post("/chat/completions")
    async def chat(http: fastapi.Request) -> Response:
        return await _respond(service, http, ChatRequest)

    @api.post("/completions")
    async def complete(http: fastapi.Request) -> Response:
        return await _respond(service, http, TextRequest)

    app.include_router(api)
    for error_class in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error_class, _error_response)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=list(service.access.origins),
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    app.add_middleware(_access_middleware, service.access)  # the last one added runs first
    return app


def _access_middleware(app: ASGIApp, policy: AccessPolicy) -> ASGIApp:
    """Refuse foreign hosts and origins. With CORS alone, the request would still be run."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        handler = app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            # No browser leaves Host out, but some health checks do.
            host = headers.get("host", "localhost")
            if error := access_error(policy, host, headers.get("origin")):
                handler = JSONResponse(error.body, error.status)
        await handler(scope, receive, send)

    return guarded


def _is_key(token: str, key: str) -> bool:
    """Compare in constant time. Hashing both first also hides the key's length."""
    digest = hashlib.sha256(token.strip().encode("latin-1")).digest()
    return hmac.compare_digest(digest, hashlib.sha256(key.encode()).digest())


async def _error_response(http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
    if not isinstance(error, ApiError):
        return Response(status_code=CLIENT_CLOSED_REQUEST)
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)


async def _read_body(http: fastapi.Request) -> bytes:
    message = f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
    too_large = ApiError(413, message, code="request_too_large")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _respond(service: Service, http: fastapi.Request, schema: type[ApiRequest]) -> Response:
    request = parse_request(schema, await _read_body(http))
    if len(service.in_flight) > service.max_queued:
        raise ApiError(429, "The queue is full. Try again soon.", code="queue_full")
    outputs: asyncio.Queue[Any] = asyncio.Queue()
    task = asyncio.create_task(_run_queued(service, http, request, outputs))
    service.in_flight.add(task)
    task.add_done_callback(service.in_flight.discard)

    async def events() -> AsyncIterator[Any]:
        while (output := await outputs.get()) is not None:
            yield output

    # The status line waits until the engine has accepted the prompt.
    rest = events()
    first = await anext(rest, None)
    if first == ACCEPTED and request.stream:
        chunks = stream_response(request, service.name, rest)
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(chunks, headers=headers, media_type="text/event-stream")
    *deltas, last = [output async for output in rest] or [first]
    if isinstance(last, Usage):
        return JSONResponse(full_response(request, service.name, deltas, last))
    raise last if isinstance(last, ApiError) else ClientDisconnect()


async def _run_queued(
    service: Service, http: fastapi.Request, request: ApiRequest, outputs: asyncio.Queue[Any]
) -> None:
    """Queue the request, and wait until it is finished or its client disconnects.

    The engine's outputs are put into `outputs`, followed by None.
    """
    loop = asyncio.get_running_loop()
    done = threading.Event()

    def emit(value: object) -> None:
        if not done.is_set():
            loop.call_soon_threadsafe(outputs.put_nowait, value)

    def work() -> None:
        try:
            run_request(service.send_to_engine, request, emit, done.is_set)
        except (ChildError, ValueError):  # a closed pipe raises ValueError
            emit(ApiError(500, ENGINE_LOST))
            service.engine_died.set()

    # The body has been read, so `receive` returns only when the client disconnects.
    futures: list[asyncio.Future[Any]] = [asyncio.ensure_future(http.receive())]
    futures.append(loop.run_in_executor(service.executor, work))
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    finally:
        done.set()
        for future in futures:
            future.cancel()
        outputs.put_nowait(None)
