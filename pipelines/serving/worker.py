"""The server's engine, in a child process: onnxruntime-genai never lets another thread run.

It is sent a request. Back come ACCEPTED, the Deltas and the Usage, or at any point an ApiError;
and last None. Each is answered with whether the request is cancelled. Between requests, None asks
whether the process still lives.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from converters import child
from converters.child import logged, summary
from converters.errors import InputError
from converters.running.engine import EngineOptions
from pipelines.progress import say
from pipelines.serving.dialects import read_calls
from pipelines.serving.orders import Host, ReplyOrder, blamed_on, order_of
from pipelines.serving.parts import ReplyParts, parts_of
from pipelines.serving.replies import EngineLostError, Reply, Speaker, load_speaker, reply_steps
from pipelines.serving.requests import ApiError, ApiRequest
from pipelines.serving.responses import Delta, Usage

# Each write wakes the client, which takes a core from the engine if they share a machine.
SECONDS_BETWEEN_WRITES = 0.1
ACCEPTED = "accepted"
ENGINE_DIED = "The engine's process died, as when memory runs out. Try a lower --max-length."
RESTARTED = "The engine died on this request, and was restarted. The server's log has the cause."

EngineLine = Callable[[Any], Any]
Answers = Generator[object, Any, None]


class RestartedError(Exception):
    """The engine's process died, and a new one waits for a request."""


class EngineProcess:
    """The child process, which is started again whenever it dies."""

    def __init__(self, artifact: str, wanted: EngineOptions) -> None:
        self.artifact, self.wanted = artifact, wanted
        self.running, self.lock, self.closed = ExitStack(), threading.Lock(), False

    def start(self) -> None:
        """On Linux the child ends with the thread that calls this, so that thread must live on."""
        with self.lock:
            self.running.close()
            if self.closed:
                raise RuntimeError("The server is shutting down.")
            function = f"{__name__}:load_and_answer"
            started = child.started(function, self.artifact, self.wanted, quiet=False)
            self.line = self.running.enter_context(started)
        try:
            refusal = self.line(None)
        except child.KilledError:
            raise RuntimeError(ENGINE_DIED) from None
        except child.ChildError as error:
            raise RuntimeError(f"{self.artifact} does not load: {error}") from None
        if refusal:
            raise refusal

    def send(self, value: Any) -> Any:
        """Raises a ChildError only if the engine cannot be started again."""
        try:
            return self.line(value)
        except child.ChildError as error:
            if self.closed:
                raise
            say(f"Restarting the engine: {error}")
        try:
            self.start()
        except (InputError, OSError, MemoryError, RuntimeError) as error:
            say(f"Error: {summary(error)}")
            raise child.ChildError(summary(error)) from None
        raise RestartedError

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.running.close()


@contextmanager
def engine_process(artifact: str, wanted: EngineOptions) -> Iterator[EngineLine]:
    with closing(EngineProcess(artifact, wanted)) as process:
        process.start()
        yield process.send


def relay(
    send: EngineLine,
    request: ApiRequest,
    report: Callable[[object], None],
    cancelled: Callable[[], bool],
) -> None:
    """The server's side of one request."""
    with suppress(RestartedError):  # an engine that died while idle costs no request
        send(None)
    try:
        value = send(request)
        while value is not None:
            if value != "":
                report(value)
            value = send(cancelled())
    except RestartedError:
        report(ApiError(500, RESTARTED, code="engine_restarted"))


def load_and_answer(artifact: str, wanted: EngineOptions) -> Answers:
    try:
        speaker = load_speaker(artifact, wanted, timing=True)
    except (InputError, OSError, MemoryError) as error:
        yield error
    else:
        yield from answer_requests(speaker)


def answer_requests(speaker: Speaker) -> Answers:
    host = Host(speaker)
    while True:
        if (request := (yield None)) is None:
            continue
        try:
            with blamed_on("response_format"):  # a grammar may grow past its limits on the way
                yield from _answer(host, request)
        except ApiError as error:
            yield error
        except EngineLostError:
            raise
        except Exception as error:  # each engine has its own types
            say(f"Error: {logged(error)}")
            yield ApiError(500, "The engine failed. The server's log has the cause.")


def _answer(host: Host, request: ApiRequest) -> Answers:
    order, replies = order_of(request, host), [Reply() for _ in range(request.n)]
    if (yield ACCEPTED):
        return
    ask = order.ask
    for index, reply in enumerate(replies):
        for delta in _deltas(host.speaker, replace(order, ask=ask), index, reply):
            if (yield delta):
                return
        seed = None if ask.sampling.seed is None else ask.sampling.seed + 1
        ask = replace(ask, sampling=replace(ask.sampling, seed=seed), reuse=True)
    yield Usage(len(ask.prompt), sum(reply.tokens for reply in replies), replies[0].reused_tokens)


def _deltas(speaker: Speaker, order: ReplyOrder, index: int, reply: Reply) -> Iterator[Delta | str]:
    """An empty string, where nothing is new, only asks whether to go on."""
    sent, counted, due = ReplyParts(), 0, 0.0

    def gained(ended: bool) -> Delta:
        nonlocal sent, counted
        now = (
            parts_of(order.form, reply.text, ended)
            if order.form
            else ReplyParts(content=reply.text)
        )
        chosen = None if order.ask.likeliest is None else reply.chosen[counted:]
        content, reasoning = now.content[len(sent.content) :], now.reasoning[len(sent.reasoning) :]
        sent, counted = now, len(reply.chosen)
        return Delta(index, content, reasoning, chosen=chosen)

    for _ in reply_steps(speaker, order.ask, reply):
        if time.monotonic() >= due:
            delta = gained(ended=False)
            yield delta if delta.content or delta.reasoning or delta.chosen else ""
            due = time.monotonic() + SECONDS_BETWEEN_WRITES * bool(reply.text)
    last = replace(gained(ended=True), finish=reply.finish)
    if sent.calls and order.form and order.form.dialect:
        dialect, names = order.form.dialect, order.form.tools
        last.calls = list(read_calls(dialect, names, order.read_arguments, sent.calls))
        last.content += "" if last.calls else sent.calls
        last.finish = "tool_calls" if last.calls and reply.finish == "stop" else reply.finish
    yield last
