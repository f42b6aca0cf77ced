"""The generator decodes completions on an engine, and reuses its KV cache between requests."""

import codecs
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import psutil

from converters.child import error_summary
from converters.errors import InputError
from converters.registry import find_artifact
from converters.runtime.codec import TextCodec
from converters.runtime.engine import Engine, EngineLostError, EngineOptions, Logits
from pipelines.progress import say
from pipelines.serving.output_parser import strip_partial
from pipelines.serving.sampling import SamplerOptions, make_sampler

if TYPE_CHECKING:  # chat must work without llguidance, which is in the `serve` extra
    from pipelines.serving.constrained_decoding import GrammarConstraint

# Prefilling in chunks bounds the logits' memory, and the wait for a cancellation.
PREFILL_CHUNK = 256
COMPLETION_FRACTION = 0.25  # the part of the context that is kept free for a completion
MIN_LOGPROB = -9999  # JSON has no infinity
OUT_OF_MEMORY = "There is no memory for a prompt of {} tokens. Shorten it, or free some memory."


@dataclass
class TextGenerator:
    engine: Engine
    codec: TextCodec
    cached_ids: list[int] = field(default_factory=list)  # the tokens in the engine's KV cache

    def __post_init__(self) -> None:
        # The context grows by doubling, through these sizes.
        self.context_sizes = sizes = [self.engine.context]
        while sizes[-1] < self.engine.max_context:
            sizes.append(min(2 * sizes[-1], self.engine.max_context))

    def grow_context(self, tokens: int) -> bool:
        """Grow the context to hold that many tokens and a completion, as far as memory allows.

        Return whether the KV cache was cleared. It starts small because few conversations are long.
        """
        sizes, old_size = self.context_sizes, self.engine.context
        too_small = [size for size in sizes if tokens > (1 - COMPLETION_FRACTION) * size]
        candidates = [size for size in sizes[: len(too_small) + 1] if size > max(old_size, tokens)]
        cleared = False
        for size in reversed(candidates):
            # The system may overcommit memory, and then kill the process that uses it.
            extra_bytes = (size - old_size) * self.engine.cache_bytes_per_token
            if extra_bytes <= psutil.virtual_memory().available:
                self.cached_ids = []
                cleared = True
                if _try_reserve(self.engine, size):
                    say(f"[The context is now {size} tokens.]")
                    return True
            say(f"[There is no memory for a context of {size} tokens.]")
        if cleared and not _try_reserve(self.engine, old_size):
            raise EngineLostError("The engine ran out of memory. Try a lower --max-length.")
        return cleared


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Sequence[int]  # must be shorter than the context
    sampling: SamplerOptions = field(default_factory=SamplerOptions)
    max_tokens: int | None = None
    stop_words: Sequence[str] = ()
    lstrip: bool = True  # drop the completion's leading whitespace
    cache_prompt: bool = True  # reuse the KV cache for the prefix shared with the last request
    make_constraint: "Callable[[], GrammarConstraint] | None" = None
    token_bytes: Sequence[bytes] = ()  # overrides the codec's bytes for each token
    top_logprobs: int | None = None  # if set, record logprobs, with this many alternatives


@dataclass(frozen=True)
class Logprob:
    token: bytes
    logprob: float
    top_logprobs: Sequence["Logprob"] = ()  # the most likely tokens at the same position


@dataclass
class Completion:
    text: str = ""
    finish_reason: str | None = None  # "stop" or "length"; None if unfinished or cancelled
    tokens: int = 0
    cached_tokens: int = 0  # the prompt's tokens that were already in the KV cache
    first_token_seconds: float = 0
    decode_seconds: float = 0
    logprobs: list[Logprob] = field(default_factory=list)


def load_generator(path: str, options: EngineOptions, timing: bool = False) -> TextGenerator:
    start_time = time.perf_counter()
    artifact = find_artifact(Path(os.path.expanduser(path)))
    engine_class = artifact.format.engine
    if options.gpu_layers is not None and not engine_class.takes_gpu_layers:
        raise InputError("--gpu-layers is for GGUF files. Use --device to move the whole model.")
    try:
        engine = engine_class(artifact.path, options)
        generator = TextGenerator(engine, engine.codec())
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each engine has its own exception types
        raise InputError(
            f"{artifact.path} does not load ({error_summary(error)}). Build or download it again."
        ) from None
    if timing:
        seconds = time.perf_counter() - start_time
        say(f"[load {seconds:.2f} s; on {engine.device}; context {engine.context} tokens]")
    return generator


def _try_reserve(engine: Engine, context: int) -> bool:
    try:
        engine.reserve(context)
    except Exception as error:  # each engine has its own exception types
        say(f"[{error_summary(error)}]")
        return False
    return True


def generate(
    generator: TextGenerator,
    request: GenerationRequest,
    on_text: Callable[[str], object],
    is_cancelled: Callable[[], bool],
) -> Completion:
    completion = Completion()
    for text in generate_steps(generator, request, completion):
        if text:
            on_text(text)
        if is_cancelled():
            break
    return completion


def generate_steps(
    generator: TextGenerator, request: GenerationRequest, completion: Completion
) -> Iterator[str]:
    """Fill in `completion`, and yield its new text after each call of the engine.

    The caller may stop at any yield. Text is held back while it is part of a character, or could be
    the start of a stop word.
    """
    start_time = time.perf_counter()
    engine = generator.engine
    completion.cached_tokens = reused = _reusable_prefix(generator, request)
    # `cached` is in the engine's KV cache, and `pending` has yet to be evaluated.
    cached, pending = list(request.prompt[:reused]), list(request.prompt[reused:])
    # While the engine works, its cache is recorded as empty, in case the engine raises.
    generator.cached_ids = []
    engine.rewind(reused)
    sample = make_sampler(request.sampling, request.prompt)
    constraint = request.make_constraint() if request.make_constraint else None
    token_bytes = request.token_bytes or generator.codec.pieces
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    new_text = held_back = ""
    while True:
        generator.cached_ids = cached
        yield new_text
        if completion.finish_reason:
            return
        generator.cached_ids, new_text = [], ""

        # Evaluate a chunk of the prompt, or the last sampled token.
        chunk = PREFILL_CHUNK if engine.continues else engine.context
        if len(cached) <= engine.short_context < len(cached) + len(pending):
            # longrope switches to its long factors here, so the cached keys are stale.
            engine.rewind(0)
            cached, pending = [], cached + pending
            chunk = max(chunk, engine.short_context + 1)
        logits = engine.eval(pending[:chunk])
        cached, pending = cached + pending[:chunk], pending[chunk:]
        if pending:
            continue

        # Sample the next token.
        logits = logits[: len(token_bytes)]  # any further rows are padding
        if not np.isfinite(logits.max()):
            raise RuntimeError("The model's logits are not finite, as when float16 overflows.")
        allowed = constraint.allowed_tokens() if constraint else None
        token = sample(logits if allowed is None else np.where(allowed, logits, -np.inf))
        pending = [token]
        is_stop_token = token in generator.codec.stops
        if request.top_logprobs is not None and not is_stop_token:
            completion.logprobs.append(_logprob(logits, token, request.top_logprobs, token_bytes))
        completion.tokens += 1
        seconds = time.perf_counter() - start_time
        completion.first_token_seconds = completion.first_token_seconds or seconds
        completion.decode_seconds = seconds - completion.first_token_seconds

        # Detokenize it, and check whether the completion is finished.
        held_back += "" if is_stop_token else decode(token_bytes[token])
        held_back = held_back.lstrip() if request.lstrip and not completion.text else held_back
        if stops := [held_back.find(word) for word in request.stop_words if word in held_back]:
            held_back = held_back[: min(stops)]
            completion.finish_reason = "stop"
        elif is_stop_token or (constraint and constraint.advance(token)):
            completion.finish_reason = "stop"
        elif completion.tokens == request.max_tokens:
            completion.finish_reason = "length"
        elif (length := len(cached) + 1) in generator.context_sizes:
            cleared = length == engine.context and generator.grow_context(length)
            if length == engine.context:
                completion.finish_reason = "length"
            # A second prefill changes the logits slightly. To stay repeatable, a seeded request
            # makes one wherever the context could have grown, even if it had grown already.
            if cleared or (request.sampling.seed is not None and length < engine.context):
                engine.rewind(0)
                cached, pending = [], cached + pending
        new_text = strip_partial(held_back, () if completion.finish_reason else request.stop_words)
        completion.text += new_text
        held_back = held_back[len(new_text) :]


def _reusable_prefix(generator: TextGenerator, request: GenerationRequest) -> int:
    """Return how many of the prompt's tokens can be taken from the KV cache."""
    # Keys that were cached under longrope's long factors are wrong for a short prompt.
    stale = len(request.prompt) <= generator.engine.short_context < len(generator.cached_ids)
    if stale or not request.cache_prompt or not generator.engine.continues:
        return 0
    # The last token is always evaluated again, to get its logits.
    return sum(takewhile(bool, map(eq, generator.cached_ids, request.prompt[:-1])))


def _logprob(logits: Logits, token: int, top_n: int, token_bytes: Sequence[bytes]) -> Logprob:
    """Return the token's logprob from the raw logits, before any penalty, temperature or mask."""
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), MIN_LOGPROB)
    top_ids = np.argpartition(-logprobs, top_n)[:top_n]
    top_ids = top_ids[np.argsort(-logprobs[top_ids])]
    top = [Logprob(token_bytes[index], float(logprobs[index])) for index in top_ids]
    return Logprob(token_bytes[token], float(logprobs[token]), top)
