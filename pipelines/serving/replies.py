"""Generating a reply, on an engine that keeps what it has read."""

import codecs
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Protocol

import numpy as np
import psutil
from numpy.typing import NDArray

from converters.child import summary
from converters.errors import InputError
from converters.registry import find_artifact
from converters.running.codec import TextCodec
from converters.running.engine import Engine, EngineOptions, Logits
from pipelines.progress import say
from pipelines.serving.parts import before_any
from pipelines.serving.sampling import SamplerOptions, sampler

# A prompt is read in pieces, which bounds the logits' memory and the wait for a cancellation.
PIECE_TOKENS = 256
REPLY_SHARE = 0.25  # of the context, left for a reply where that can be done
LEAST_LOGPROB = -9999  # JSON has no infinity


@dataclass
class Speaker:
    engine: Engine
    codec: TextCodec
    known: list[int] = field(default_factory=list)  # the ids in the engine's cache

    def __post_init__(self) -> None:
        self.context_sizes = sizes = [self.engine.context]
        while sizes[-1] < self.engine.longest:
            sizes.append(min(2 * sizes[-1], self.engine.longest))


class EngineLostError(RuntimeError):
    """The engine cannot be used again."""


class Guiding(Protocol):
    def allowed(self) -> NDArray[np.bool_] | None: ...

    def accept(self, token: int) -> bool:
        """Returns whether the reply is complete."""


@dataclass(frozen=True)
class Ask:
    prompt: Sequence[int]  # shorter than the context
    sampling: SamplerOptions = field(default_factory=SamplerOptions)
    most_tokens: int | None = None
    stop_words: Sequence[str] = ()
    trim: bool = True  # drop the whitespace that opens the reply
    reuse: bool = True
    guide: Callable[[], Guiding] | None = None
    pieces: Sequence[bytes] = ()  # what each id prints, in place of the codec's
    likeliest: int | None = None  # note each token's chance, and those of so many others


@dataclass(frozen=True)
class Chance:
    piece: bytes
    logprob: float


@dataclass(frozen=True)
class Chosen:
    taken: Chance
    likeliest: list[Chance]


@dataclass
class Reply:
    text: str = ""
    finish: str = "cancelled"  # or stop, or length
    tokens: int = 0
    reused_tokens: int = 0
    first_token_seconds: float = 0
    decode_seconds: float = 0
    chosen: list[Chosen] = field(default_factory=list)


def load_speaker(path: str, wanted: EngineOptions, timing: bool = False) -> Speaker:
    started = time.perf_counter()
    artifact = find_artifact(Path(os.path.expanduser(path)))
    kind = artifact.format.engine
    if wanted.gpu_layers is not None and not kind.takes_gpu_layers:
        raise InputError("--gpu-layers is for GGUF files. Use --device to move the whole model.")
    try:
        engine = kind(artifact.path, wanted)
        speaker = Speaker(engine, engine.codec())
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each engine has its own types
        raise InputError(
            f"{artifact.path} does not load ({summary(error)}). Build or download it again."
        ) from None
    if timing:
        seconds = time.perf_counter() - started
        say(f"[load {seconds:.2f} s; on {engine.device}; context {engine.context} tokens]")
    return speaker


def make_room(speaker: Speaker, tokens: int) -> bool:
    """Grow the context until so many tokens leave room for a reply, as far as memory allows.

    Few conversations are long, so the KV cache starts small. Returns whether it was emptied.
    """
    engine, before, emptied = speaker.engine, speaker.engine.context, False
    outgrown = [size for size in speaker.context_sizes if tokens > (1 - REPLY_SHARE) * size]
    helpful = [s for s in speaker.context_sizes[: len(outgrown) + 1] if s > max(before, tokens)]
    for size in reversed(helpful):
        # The system may grant more memory than it has, and then kill the process that uses it.
        if (size - before) * engine.cache_bytes_per_token <= psutil.virtual_memory().available:
            speaker.known, emptied = [], True
            if _reserved(engine, size):
                say(f"[The context is now {size} tokens.]")
                return True
        say(f"[There is no memory for a context of {size} tokens.]")
    if emptied and not _reserved(engine, before):
        raise EngineLostError("The engine ran out of memory. Try a lower --max-length.")
    return emptied


def no_memory_for(tokens: int) -> str:
    return f"There is no memory for a prompt of {tokens} tokens. Shorten it, or free some memory."


def _reserved(engine: Engine, context: int) -> bool:
    try:
        engine.reserve(context)
    except Exception as error:  # each engine has its own types
        say(f"[{summary(error)}]")
        return False
    return True


def generate(
    speaker: Speaker, ask: Ask, show: Callable[[str], object], cancelled: Callable[[], bool]
) -> Reply:
    reply = Reply()
    for text in reply_steps(speaker, ask, reply):
        if text:
            show(text)
        if cancelled():
            break
    return reply


def reply_steps(speaker: Speaker, ask: Ask, reply: Reply) -> Iterator[str]:
    """Fills in `reply`, and may be left between any two steps. Each gives the text that has become
    certain: whole characters, and no start of a stop word."""
    engine, codec = speaker.engine, speaker.codec
    started, unread = time.perf_counter(), list(ask.prompt)
    short = engine.short_context
    if ask.reuse and engine.continues and not len(unread) <= short < len(speaker.known):
        # The last id is read again, for its logits.
        reply.reused_tokens = sum(takewhile(bool, map(eq, speaker.known, unread[:-1])))
    # Until a step ends well, the cache counts as lost.
    known, unread, speaker.known = unread[: reply.reused_tokens], unread[reply.reused_tokens :], []
    engine.rewind(len(known))
    choose, held = sampler(ask.sampling, ask.prompt), ""
    guide, pieces = ask.guide() if ask.guide else None, ask.pieces or codec.pieces
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    certain = ""
    while True:
        speaker.known = known
        yield certain
        if reply.finish != "cancelled":
            return
        speaker.known, certain = [], ""
        piece, short = PIECE_TOKENS if engine.continues else engine.context, engine.short_context
        if len(known) <= short < len(known) + len(unread):
            engine.rewind(0)
            known, unread, piece = [], known + unread, max(piece, short + 1)
        logits = engine.read(unread[:piece])
        known, unread = known + unread[:piece], unread[piece:]
        if unread:
            continue
        logits = logits[: len(pieces)]  # further rows are padding
        if not np.isfinite(logits.max()):
            raise RuntimeError("The model's logits are not finite, as when float16 overflows.")
        allowed = guide.allowed() if guide else None
        token = choose(logits if allowed is None else np.where(allowed, logits, -np.inf))
        unread, ends = [token], token in codec.stops
        if ask.likeliest is not None and not ends:
            reply.chosen.append(_chosen(logits, token, ask.likeliest, pieces))
        reply.tokens += 1
        seconds = time.perf_counter() - started
        reply.first_token_seconds = reply.first_token_seconds or seconds
        reply.decode_seconds = seconds - reply.first_token_seconds

        held += "" if ends else decode(pieces[token])
        held = held.lstrip() if ask.trim and not reply.text else held
        if stops := [at for word in ask.stop_words if (at := held.find(word)) >= 0]:
            held, reply.finish = held[: min(stops)], "stop"
        elif ends or (guide and guide.accept(token)):
            reply.finish = "stop"
        elif reply.tokens == ask.most_tokens:
            reply.finish = "length"
        elif (length := len(known) + 1) in speaker.context_sizes:
            emptied = length == engine.context and make_room(speaker, length)
            if length == engine.context:
                reply.finish = "length"
            # Reading again changes the rounding, so a seeded reply does it where the context could
            # have grown, even if an earlier request has grown it.
            if emptied or (ask.sampling.seed is not None and length < engine.context):
                engine.rewind(0)
                known, unread = [], known + unread
        certain = before_any(held, ask.stop_words if reply.finish == "cancelled" else ())
        reply.text, held = reply.text + certain, held[len(certain) :]


def _chosen(logits: Logits, token: int, count: int, pieces: Sequence[bytes]) -> Chosen:
    """The model's own chances, before any penalty, temperature or grammar."""
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), LEAST_LOGPROB)
    best = np.argpartition(-logprobs, count)[:count]
    ids = [token, *best[np.argsort(-logprobs[best])]]
    taken, *likeliest = (Chance(pieces[index], float(logprobs[index])) for index in ids)
    return Chosen(taken, likeliest)
