"""Generating a reply, on a session that keeps what it has read."""

import codecs
import importlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from pathlib import Path

from converters.errors import InputError
from converters.session import Placement, Session
from pipelines.artifacts import find_artifact
from pipelines.child import summary
from pipelines.progress import say
from pipelines.talk.sampling import Sampling, sampler

SESSIONS = {
    "gguf": "LlamaCppSession",
    "onnx": "OnnxSession",
    "openvino": "OpenVinoSession",
    "powerinfer": "PowerInferSession",
}
# A prompt is read in pieces, which bounds the logits' memory and the wait for a cancellation.
PIECE_TOKENS = 256


@dataclass
class Speaker:
    session: Session
    known: list[int] = field(default_factory=list)  # the ids in the session's cache


@dataclass(frozen=True)
class Ask:
    prompt: Sequence[int]  # shorter than the context
    sampling: Sampling = field(default_factory=Sampling)
    most_tokens: int | None = None
    stop_words: Sequence[str] = ()
    trim: bool = True  # drop the whitespace that opens the reply
    reuse: bool = True


@dataclass
class Reply:
    text: str = ""
    finish: str = "cancelled"  # or stop, or length
    tokens: int = 0
    reused_tokens: int = 0
    first_token_seconds: float = 0
    decode_seconds: float = 0


def load_speaker(path: str, wanted: Placement, timing: bool = False) -> Speaker:
    started = time.perf_counter()
    artifact = find_artifact(Path(os.path.expanduser(path)))
    if wanted.gpu_layers is not None and artifact.format != "gguf":
        raise InputError("--gpu-layers is for GGUF files. Use --device to move the whole model.")
    module = importlib.import_module(f"converters.{artifact.format}.session")
    try:
        session: Session = getattr(module, SESSIONS[artifact.format])(artifact.path, wanted)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each engine has its own types
        raise InputError(
            f"{artifact.path} does not load ({summary(error)}). Build or download it again."
        ) from None
    if timing:
        seconds = time.perf_counter() - started
        say(f"[load {seconds:.2f} s; on {session.device}; context {session.context} tokens]")
    return Speaker(session)


def generate(
    speaker: Speaker, ask: Ask, show: Callable[[str], object], cancelled: Callable[[], bool]
) -> Reply:
    """`show` gets the text as it becomes certain: whole characters, and no start of a stop word."""
    session, lexicon, reply = speaker.session, speaker.session.lexicon, Reply()
    started, unread = time.perf_counter(), list(ask.prompt)
    short = session.short_context
    if ask.reuse and session.continues and not len(unread) <= short < len(speaker.known):
        # The last id is read again, for its logits.
        reply.reused_tokens = sum(takewhile(bool, map(eq, speaker.known, unread[:-1])))
    # Until this reply ends well, the cache counts as lost.
    known, unread, speaker.known = unread[: reply.reused_tokens], unread[reply.reused_tokens :], []
    session.rewind(len(known))
    most = min(ask.most_tokens or session.context, session.context - len(ask.prompt))
    choose, held = sampler(ask.sampling), ""
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    while reply.finish == "cancelled" and not cancelled():
        piece = PIECE_TOKENS if session.continues else session.context
        if len(known) <= short < len(known) + len(unread):
            session.rewind(0)
            known, unread, piece = [], known + unread, max(piece, short + 1)
        logits = session.read(unread[:piece])
        known, unread = known + unread[:piece], unread[piece:]
        if unread:
            continue
        # Rows beyond the vocabulary are padding.
        unread = [token := choose(logits[: len(lexicon.pieces)])]
        reply.tokens += 1
        seconds = time.perf_counter() - started
        reply.first_token_seconds = reply.first_token_seconds or seconds
        reply.decode_seconds = seconds - reply.first_token_seconds

        held += "" if token in lexicon.stops else decode(lexicon.pieces[token])
        held = held.lstrip() if ask.trim and not reply.text else held
        if stops := [at for word in ask.stop_words if (at := held.find(word)) >= 0]:
            held, reply.finish = held[: min(stops)], "stop"
        elif token in lexicon.stops:
            reply.finish = "stop"
        elif reply.tokens == most:
            reply.finish = "length"
        certain = _certain(held, ask.stop_words if reply.finish == "cancelled" else ())
        if certain:
            show(held[:certain])
            reply.text, held = reply.text + held[:certain], held[certain:]
    speaker.known = known
    return reply


def _certain(text: str, stop_words: Sequence[str]) -> int:
    """How much of it cannot be the start of a stop word."""
    starts = (i for i in range(len(text)) if any(w.startswith(text[i:]) for w in stop_words))
    return next(starts, len(text))
