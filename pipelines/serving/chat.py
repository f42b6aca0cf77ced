"""`quantkiln chat`. Replies go to standard output, all else to standard error."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TextIO

from converters.errors import InputError
from converters.running.codec import text_ids
from converters.tokenizer.template import Messages
from pipelines.progress import say
from pipelines.serving.prompts import chat_ids, chat_stop_words
from pipelines.serving.replies import (
    REPLY_SHARE,
    Ask,
    Reply,
    Speaker,
    generate,
    make_room,
    no_memory_for,
)

EXIT, CLEAR = "/exit", "/clear"
# A terminal would obey these.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def run_chat(
    speaker: Speaker, options: Ask, system: str | None, prompt: str | None, timing: bool
) -> None:
    """`options` holds all but the prompt."""
    context, typed = speaker.engine.context, prompt is None and sys.stdin.isatty()
    if prompt is not None and not system and not speaker.codec.template:
        return _continue_text(speaker, options, prompt, timing)
    opening = [{"role": "system", "content": _text(system)}] if system else []
    # A missing template, or a system message that leaves no room, is refused before any typing.
    _fitted(speaker, opening, [{"role": "user", "content": "?"}], 0)
    options = replace(options, stop_words=[*options.stop_words, *chat_stop_words(speaker.codec)])
    room = min(options.most_tokens or context, int(REPLY_SHARE * context))
    turns: Messages = []
    for question in _typed_lines() if typed else _given(prompt):
        if prompt is None and question.lower() == EXIT:
            return
        if prompt is None and question.lower() == CLEAR:
            turns = []
            say("[The conversation is forgotten.]")
            continue
        try:
            asked = [*turns, {"role": "user", "content": _text(question)}]
            turns, ids = _fitted(speaker, opening, asked, room)
        except InputError as error:
            if not typed:
                raise
            say(str(error))
            continue
        if dropped := (len(asked) - len(turns)) // 2:
            which = "turn is" if dropped == 1 else f"{dropped} turns are"
            context = speaker.engine.context
            say(f"[The context of {context} tokens is full: the oldest {which} dropped.]")
        reply = _answer(speaker, replace(options, prompt=ids), typed, timing)
        turns.append({"role": "assistant", "content": reply.text})


def _continue_text(speaker: Speaker, options: Ask, prompt: str, timing: bool) -> None:
    (text,) = _given(prompt)
    ids = text_ids(speaker.codec, _text(text))
    make_room(speaker, len(ids))
    _check_room(speaker, ids)
    say("[The model has no chat template, so it continues the text.]")
    _answer(speaker, replace(options, prompt=ids, trim=False), typed=False, timing=timing)


def _answer(speaker: Speaker, ask: Ask, typed: bool, timing: bool) -> Reply:
    with _noting_ctrl_c() as pressed:
        reply = generate(speaker, ask, _show, pressed)
    print(flush=True)
    if reply.finish == "cancelled" and not typed:
        raise KeyboardInterrupt
    if reply.finish == "length":
        limit = "--max-tokens" if reply.tokens == ask.most_tokens else "--max-length"
        say(f"[The reply was cut at {limit}.]")
    if timing and reply.tokens:
        say(_timing(reply, len(ask.prompt)))
    return reply


def _fitted(
    speaker: Speaker, opening: Messages, turns: Messages, room: int
) -> tuple[Messages, list[int]]:
    """The latest turns that leave `room`, or else the last question alone, and their ids."""
    while True:
        ids = chat_ids(speaker.codec, opening + turns)
        make_room(speaker, len(ids))
        if len(turns) == 1 or len(ids) + max(room, 1) <= speaker.engine.context:
            break
        turns = turns[2:]
    _check_room(speaker, ids)
    return turns, ids


def _check_room(speaker: Speaker, ids: list[int]) -> None:
    if len(ids) >= (longest := speaker.context_sizes[-1]):
        raise InputError(
            f"The prompt has {len(ids)} tokens, and the context room for {longest}. "
            "Shorten it, or raise --max-length."
        )
    if len(ids) >= speaker.engine.context:
        raise InputError(no_memory_for(len(ids)))


def _given(prompt: str | None) -> Iterator[str]:
    if prompt is None:
        yield from filter(None, map(str.strip, _piped()))
    elif (whole := _piped().read().strip() if prompt == "-" else prompt).strip():
        yield whole
    else:
        raise InputError("--prompt is empty. Give it a question.")


def _piped() -> TextIO:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    return sys.stdin


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and a history)
    say(f"Ctrl-C stops a reply, {CLEAR} starts afresh, and {EXIT} ends the chat.")
    while True:
        try:
            if line := input("> ").strip():
                yield line
        except KeyboardInterrupt:
            say(f"\n{EXIT} ends the chat.")
        except EOFError:
            say("")
            return


def _text(given: str) -> str:
    if "\0" in given or given != given.encode(errors="replace").decode():
        raise InputError("The input is not UTF-8 text. Save or send it as UTF-8.")
    return given


@contextmanager
def _noting_ctrl_c() -> Iterator[Callable[[], bool]]:
    """An exception in the middle of an engine's step would leave its cache unknown."""
    pressed = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed.is_set
    finally:
        signal.signal(signal.SIGINT, before)


def _show(text: str) -> None:
    print(text.translate(_CONTROLS) if sys.stdout.isatty() else text, end="", flush=True)


def _timing(reply: Reply, prompt_tokens: int) -> str:
    read, decoded = prompt_tokens - reply.reused_tokens, reply.tokens - 1
    speed = f" at {decoded / reply.decode_seconds:.1f} tokens/s" if decoded else ""
    return (
        f"[first token {reply.first_token_seconds:.2f} s; prompt {read} tokens at "
        f"{read / reply.first_token_seconds:.1f} tokens/s, {reply.reused_tokens} reused; "
        f"decode {decoded} tokens{speed}]"
    )
