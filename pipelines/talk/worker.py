"""The server's engine, in a child process: onnxruntime-genai never lets another thread run.

It is sent a request. Back come the Ask, the text and the Reply, or at any point an ApiError; and
last None. Each is answered with whether the request is cancelled.
"""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from converters import child
from converters.child import summary
from converters.errors import InputError
from converters.running.engine import EngineOptions
from pipelines.progress import say
from pipelines.talk.replies import Reply, Speaker, load_speaker, reply_steps
from pipelines.talk.requests import ApiError, ApiRequest, to_ask

# Each write wakes the client, which takes a core from the engine if they share a machine.
SECONDS_BETWEEN_WRITES = 0.1
ENGINE_DIED = "The engine's process died, as when memory runs out. Try a lower --max-length."

EngineLine = Callable[[Any], Any]
Answers = Generator[object, Any, None]


@contextmanager
def engine_process(artifact: str, wanted: EngineOptions) -> Iterator[EngineLine]:
    with child.started(f"{__name__}:load_and_answer", artifact, wanted, quiet=False) as send:
        try:
            refusal = send(None)
        except child.KilledError:
            raise RuntimeError(ENGINE_DIED) from None
        except child.ChildError as error:
            raise RuntimeError(f"{artifact} does not load: {error}") from None
        if refusal:
            raise refusal
        yield send


def relay(
    send: EngineLine,
    request: ApiRequest,
    report: Callable[[object], None],
    cancelled: Callable[[], bool],
) -> None:
    """The server's side of one request."""
    value = send(request)
    while value is not None:
        if value != "":
            report(value)
        value = send(cancelled())


def load_and_answer(artifact: str, wanted: EngineOptions) -> Answers:
    try:
        speaker = load_speaker(artifact, wanted, timing=True)
    except (InputError, OSError, MemoryError) as error:
        yield error
    else:
        yield from answer_requests(speaker)


def answer_requests(speaker: Speaker) -> Answers:
    while True:
        request = yield None
        try:
            yield from _answer(speaker, request)
        except ApiError as error:
            yield error
        except Exception as error:  # each engine has its own types
            say(f"Error: {summary(error)}")
            yield ApiError(500, "The engine failed. The server's log has the cause.")


def _answer(speaker: Speaker, request: ApiRequest) -> Answers:
    ask, reply, unsent, due = to_ask(request, speaker), Reply(), "", 0.0
    if (yield ask):
        return
    for text in reply_steps(speaker, ask, reply):
        unsent += text
        if time.monotonic() >= due:
            if (yield unsent):
                return
            due = time.monotonic() + SECONDS_BETWEEN_WRITES * bool(reply.text)
            unsent = ""
    yield unsent
    yield reply
