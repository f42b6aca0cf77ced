"""The server's engine runs in a child process, because onnxruntime-genai never releases the GIL.

The server and this worker take turns. The server sends a request. The worker answers with ACCEPTED,
then Deltas and HEARTBEATs, then the Usage, and finally None; an ApiError can cut this short at any
point. The server replies to each of these with whether the request has been cancelled. Between
requests, it sends None to check that the worker is alive.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from converters import child
from converters.child import error_summary, log_error
from converters.errors import InputError
from converters.runtime.engine import EngineLostError, EngineOptions
from pipelines.progress import say
from pipelines.serving.output_parser import ParsedOutput, parse_output
from pipelines.serving.prepare import PreparedRequest, ServedModel, as_bad_request, prepare_request
from pipelines.serving.replies import Completion, TextGenerator, generate_steps, load_generator
from pipelines.serving.requests import ApiError, ApiRequest
from pipelines.serving.responses import Delta, Usage
from pipelines.serving.tool_parsers import parse_tool_calls

# Each write wakes the client, which takes a core from the engine if they share a machine.
SECONDS_BETWEEN_WRITES = 0.1
ACCEPTED = "accepted"
HEARTBEAT = "heartbeat"  # carries no output, but lets the server cancel the request
ENGINE_DIED = "The engine's process died, as when memory runs out. Try a lower --max-length."
RESTARTED = "The engine died on this request, and was restarted. The server's log has the cause."

EngineChannel = Callable[[Any], Any]
WorkerLoop = Generator[object, Any, None]


class RestartedError(Exception):
    """The engine's process died, and a new one is ready for a request."""


class EngineProcess:
    """This runs the worker in a child process, and restarts it whenever it dies."""

    def __init__(self, artifact: str, options: EngineOptions) -> None:
        self.artifact, self.options = artifact, options
        self.exit_stack = ExitStack()
        self.lock = threading.Lock()
        self.closed = False

    def start(self) -> None:
        """Start the worker. On Linux it dies with the calling thread, which must live on."""
        with self.lock:
            self.exit_stack.close()
            if self.closed:
                raise RuntimeError("The server is shutting down.")
            function = f"{__name__}:run_worker"
            worker = child.spawn(function, self.artifact, self.options, quiet=False)
            self.channel = self.exit_stack.enter_context(worker)
        try:
            load_error = self.channel(None)
        except child.KilledError:
            raise RuntimeError(ENGINE_DIED) from None
        except child.ChildError as error:
            raise RuntimeError(f"{self.artifact} does not load: {error}") from None
        if load_error:
            raise load_error

    def send(self, value: Any) -> Any:
        """Send a value to the worker, and return its answer.

        If the worker has died, raise `RestartedError`, or `ChildError` if it cannot be restarted.
        """
        try:
            return self.channel(value)
        except child.ChildError as error:
            if self.closed:
                raise
            say(f"Restarting the engine: {error}")
        try:
            self.start()
        except (InputError, OSError, MemoryError, RuntimeError) as error:
            say(f"Error: {error_summary(error)}")
            raise child.ChildError(error_summary(error)) from None
        raise RestartedError

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self.exit_stack.close()


def run_request(
    send: EngineChannel,
    request: ApiRequest,
    emit: Callable[[object], None],
    is_cancelled: Callable[[], bool],
) -> None:
    """Run the server's side of the protocol for one request, and `emit` the worker's outputs."""
    with suppress(RestartedError):  # if the engine died while idle, no request fails
        send(None)
    try:
        value = send(request)
        while value is not None:
            if value != HEARTBEAT:
                emit(value)
            value = send(is_cancelled())
    except RestartedError:
        emit(ApiError(500, RESTARTED, code="engine_restarted"))


def run_worker(artifact: str, options: EngineOptions) -> WorkerLoop:
    """Load the model in the child process, and handle requests. A load error is yielded first."""
    try:
        generator = load_generator(artifact, options, timing=True)
    except (InputError, OSError, MemoryError) as error:
        yield error
    else:
        yield from handle_requests(generator)


def handle_requests(generator: TextGenerator) -> WorkerLoop:
    """Run the worker's side of the protocol for ever."""
    model = ServedModel(generator)
    while True:
        request = yield None
        if request is None:
            continue
        try:
            # A grammar can exceed llguidance's limits in the middle of a completion.
            with as_bad_request("response_format"):
                yield from _handle_request(model, request)
        except ApiError as error:
            yield error
        except EngineLostError:
            raise
        except Exception as error:  # each engine has its own exception types
            say(f"Error: {log_error(error)}")
            yield ApiError(500, "The engine failed. The server's log has the cause.")


def _handle_request(model: ServedModel, request: ApiRequest) -> WorkerLoop:
    prepared = prepare_request(request, model)
    if (yield ACCEPTED):  # a true value means that the request is cancelled
        return
    completions = [Completion() for _ in range(request.n)]
    generation = prepared.generation
    for index, completion in enumerate(completions):
        steps = generate_steps(model.generator, generation, completion)
        for delta in _stream_deltas(prepared, index, completion, steps):
            if (yield delta):
                return
        # Each further choice has its own seed, and shares the prompt's KV cache.
        seed = None if request.seed is None else request.seed + index + 1
        sampling = replace(generation.sampling, seed=seed)
        generation = replace(generation, sampling=sampling, cache_prompt=True)
    tokens = sum(completion.tokens for completion in completions)
    yield Usage(len(generation.prompt), tokens, completions[0].cached_tokens)


def _stream_deltas(
    prepared: PreparedRequest, index: int, completion: Completion, steps: Iterator[str]
) -> Iterator[Delta | str]:
    """Run the `steps` that fill in one choice's completion, and yield its deltas."""
    output = prepared.output_format
    sent, sent_logprobs = ParsedOutput(), 0

    def next_delta(finished: bool) -> Delta:
        nonlocal sent, sent_logprobs
        parsed = parse_output(output, completion.text, finished)
        delta = Delta(index, parsed.content[len(sent.content) :])
        delta.reasoning = parsed.reasoning[len(sent.reasoning) :]
        if prepared.generation.top_logprobs is not None:
            delta.logprobs = completion.logprobs[sent_logprobs:]
        sent, sent_logprobs = parsed, len(completion.logprobs)
        return delta

    next_write = 0.0
    for _ in steps:
        if time.monotonic() >= next_write:
            delta = next_delta(finished=False)
            yield delta if delta.content or delta.reasoning or delta.logprobs else HEARTBEAT
            if completion.text:  # the first text is sent without delay
                next_write = time.monotonic() + SECONDS_BETWEEN_WRITES
    last = replace(next_delta(finished=True), finish_reason=completion.finish_reason)
    if (text := sent.tool_call_text) and output and output.tool_format:
        fmt, names = output.tool_format, output.tool_names
        last.tool_calls = list(parse_tool_calls(fmt, names, prepared.parse_arguments, text))
        if not last.tool_calls:
            last.content += text
        elif last.finish_reason == "stop":
            last.finish_reason = "tool_calls"
    yield last
