"""The server's engine, in a process of its own: onnxruntime-genai never lets another thread run.

Over the pipe goes a Request, and perhaps None to cancel it. Back come the Ask, the text and the
Reply, or at any point an ApiError; and last None.
"""

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

from converters.errors import InputError
from converters.session import Placement
from pipelines.child import summary
from pipelines.progress import say
from pipelines.talk.replies import Speaker, generate, load_speaker
from pipelines.talk.requests import ApiError, Request, to_ask

# Each write wakes the client, which takes a core from the engine if they share a machine.
SECONDS_BETWEEN_WRITES = 0.1
ENGINE_DIED = "The engine's process died, as when memory runs out. Try a lower --max-length."


@contextmanager
def engine_process(artifact: str, wanted: Placement) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_load_and_answer, args=(artifact, wanted, theirs))
    process.start()
    theirs.close()
    try:
        if refusal := ours.recv():
            raise refusal
        yield ours
    except EOFError:
        raise RuntimeError(ENGINE_DIED) from None
    finally:
        process.kill()
        process.join()


def relay(
    engine: Connection,
    request: Request,
    report: Callable[[object], None],
    cancelled: Callable[[], bool],
) -> None:
    """The server's side of one request."""
    engine.send(request)
    told = False
    while True:
        if cancelled() and not told:
            engine.send(None)
            told = True
        if engine.poll(2 * SECONDS_BETWEEN_WRITES):
            if (value := engine.recv()) is None:
                return
            report(value)


def answer_requests(speaker: Speaker, server: Connection) -> None:
    """The engine's side, until the server is gone."""
    with suppress(EOFError, OSError):
        while True:
            if request := server.recv():
                server.send(_answer(speaker, request, server))
                server.send(None)


def _load_and_answer(artifact: str, wanted: Placement, server: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server ends us
    try:
        speaker = load_speaker(artifact, wanted, timing=True)
    except (InputError, OSError, MemoryError) as error:
        server.send(error)
    else:
        server.send(None)
        answer_requests(speaker, server)


def _answer(speaker: Speaker, request: Request, server: Connection) -> object:
    pieces: list[str] = []
    due = 0.0

    def write() -> None:
        nonlocal due
        if pieces:
            server.send("".join(pieces))
            pieces.clear()
            due = time.monotonic() + SECONDS_BETWEEN_WRITES

    def between_steps() -> bool:
        if time.monotonic() >= due:
            write()
        return server.poll()

    try:
        server.send(ask := to_ask(request, speaker.session))
        reply = generate(speaker, ask, pieces.append, between_steps)
        write()
        return reply
    except ApiError as error:
        return error
    except Exception as error:  # each engine has its own types
        say(f"Error: {summary(error)}")
        return ApiError(500, "The engine failed. The server's log has the cause.")
