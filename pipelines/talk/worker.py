"""One request's way through the engine's thread, and its reports to the event loop."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, wait
from typing import Any

from pipelines.child import summary
from pipelines.progress import say
from pipelines.talk.replies import Speaker, generate
from pipelines.talk.requests import ApiError, Request, to_ask

# Each write wakes the client, which takes a core from the engine if they share a machine.
SECONDS_BETWEEN_WRITES = 0.05


async def attend(
    engine: Executor,
    speaker: Speaker,
    request: Request,
    reports: asyncio.Queue[Any],
    client_leaves: Callable[[], Awaitable[object]],
) -> None:
    """Until the work ends or the client leaves.

    `reports` gets the Ask, the text and the Reply, or at any point an ApiError; and last None.
    """
    loop, over = asyncio.get_running_loop(), threading.Event()

    async def put(value: object) -> None:
        if value:
            reports.put_nowait(value)
        await asyncio.sleep(0)

    def report(value: object) -> None:
        """It waits for the loop, which cannot run while onnxruntime-genai does."""
        if not over.is_set():
            wait([asyncio.run_coroutine_threadsafe(put(value), loop)], timeout=1)

    work = loop.run_in_executor(engine, _work, speaker, request, report, over.is_set)
    ends: list[asyncio.Future[Any]] = [work, asyncio.ensure_future(client_leaves())]
    try:
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        over.set()
        for end in ends:
            end.cancel()
        reports.put_nowait(None)


def _work(
    speaker: Speaker,
    request: Request,
    report: Callable[[object], None],
    cancelled: Callable[[], bool],
) -> None:
    pieces: list[str] = []
    due = 0.0

    def between_steps() -> bool:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + SECONDS_BETWEEN_WRITES * bool(pieces)
            report("".join(pieces))
            pieces.clear()
        return cancelled()

    try:
        report(ask := to_ask(request, speaker.session))
        reply = generate(speaker, ask, pieces.append, between_steps)
        report("".join(pieces))
        report(reply)
    except ApiError as error:
        report(error)
    except Exception as error:  # each engine has its own types
        say(f"Error: {summary(error)}")
        report(ApiError(500, "The engine failed. The server's log has the cause."))
