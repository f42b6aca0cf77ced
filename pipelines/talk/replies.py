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
from numpy.typing import NDArray

from converters.child import summary
from converters.errors import InputError
from converters.registry import find_artifact
from converters.running.codec import TextCodec
from converters.running.engine import Engine, EngineOptions, Logits
from pipelines.progress import say
from pipelines.talk.parts import before_any
from pipelines.talk.sampling import SamplerOptions, sampler

# A prompt is read in pieces, which bounds the logits' memory and the wait for a cancellation.
PIECE_TOKENS = 256
REPLY_SHARE = 0.25  # of the context, left for a reply where that can be done
LEAST_LOGPROB = -9999  # JSON has no infinity


@dataclass
class Speaker:
    engine: Engine
    codec: TextCodec
    known: list[int] = field(default_factory=list)  # the ids in the engine's cache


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


def make_room(speaker: Speaker, prompt_tokens: int) -> None:
    """Agents' prompts are long, and few others are: the cache grows only when one comes."""
    engine, context = speaker.engine, speaker.engine.context
    while context < engine.longest and prompt_tokens > (1 - REPLY_SHARE) * context:
        context = min(2 * context, engine.longest)
    if context > engine.context:
        speaker.known = []
        engine.reserve(context)
        say(f"[The context is now {context} tokens.]")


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
    most = min(ask.most_tokens or engine.context, engine.context - len(ask.prompt))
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
        piece = PIECE_TOKENS if engine.continues else engine.context
        if len(known) <= short < len(known) + len(unread):
            engine.rewind(0)
            known, unread, piece = [], known + unread, max(piece, short + 1)
        logits = engine.read(unread[:piece])
        known, unread = known + unread[:piece], unread[piece:]
        if unread:
            continue
        logits = logits[: len(pieces)]  # further rows are padding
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
        elif reply.tokens == most:
            reply.finish = "length"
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
