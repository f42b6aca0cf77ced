"""This is the loop of `quantkiln chat`. Replies go to stdout, and everything else to stderr."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TextIO

from converters.errors import InputError
from converters.runtime.codec import text_ids
from converters.tokenizer.template import Messages
from pipelines.progress import say
from pipelines.serving.prompts import chat_ids, chat_stop_words
from pipelines.serving.replies import (
    COMPLETION_FRACTION,
    OUT_OF_MEMORY,
    Completion,
    GenerationRequest,
    TextGenerator,
    generate,
)

EXIT, CLEAR = "/exit", "/clear"
# Control characters are removed from a reply, because a terminal would execute them.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def run_chat(
    generator: TextGenerator,
    request: GenerationRequest,
    system: str | None,
    prompt: str | None,
    timing: bool,
) -> None:
    """Answer `prompt`, or else each line of stdin. `request` has the settings for every turn."""
    codec, initial_context = generator.codec, generator.engine.context
    interactive = prompt is None and sys.stdin.isatty()
    if prompt is not None and not system and not codec.template:
        return _complete_text(generator, request, prompt, timing)
    preamble = [{"role": "system", "content": _check_utf8(system)}] if system else []
    # Refuse a missing template, or a system message that is too long, before the user types.
    _fit_to_context(generator, preamble, [{"role": "user", "content": "?"}], 0)
    request = replace(request, stop_words=[*request.stop_words, *chat_stop_words(codec)])
    reserved = int(COMPLETION_FRACTION * initial_context)
    reserved = min(reserved, request.max_tokens or reserved)
    history: Messages = []
    for line in _read_terminal() if interactive else _read_input(prompt):
        if prompt is None and line.lower() == EXIT:
            return
        if prompt is None and line.lower() == CLEAR:
            history = []
            say("[The conversation is cleared.]")
            continue
        try:
            messages = [*history, {"role": "user", "content": _check_utf8(line)}]
            history, ids = _fit_to_context(generator, preamble, messages, reserved)
        except InputError as error:
            if not interactive:
                raise
            say(str(error))
            continue
        if dropped := (len(messages) - len(history)) // 2:
            turns = "turn is" if dropped == 1 else f"{dropped} turns are"
            context = generator.engine.context
            say(f"[The context of {context} tokens is full: the oldest {turns} dropped.]")
        reply = _print_reply(generator, replace(request, prompt=ids), interactive, timing)
        history.append({"role": "assistant", "content": reply})


def _complete_text(
    generator: TextGenerator, request: GenerationRequest, prompt: str, timing: bool
) -> None:
    (text,) = _read_input(prompt)
    ids = text_ids(generator.codec, _check_utf8(text))
    generator.grow_context(len(ids))
    _check_length(generator, ids)
    say("[The model has no chat template, so it continues the text.]")
    request = replace(request, prompt=ids, lstrip=False)
    _print_reply(generator, request, interactive=False, timing=timing)


def _print_reply(
    generator: TextGenerator, request: GenerationRequest, interactive: bool, timing: bool
) -> str:
    """Generate a reply, print it as it comes, and return it."""
    # Ctrl-C only sets a flag. An exception inside an engine's step would leave its cache undefined.
    interrupted = threading.Event()
    previous_handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        completion = generate(generator, request, _print_text, interrupted.is_set)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    print(flush=True)
    if not completion.finish_reason and not interactive:
        raise KeyboardInterrupt
    if completion.finish_reason == "length":
        flag = "--max-tokens" if completion.tokens == request.max_tokens else "--max-length"
        say(f"[The reply was cut at {flag}.]")
    if timing and completion.tokens:
        say(_format_timing(completion, len(request.prompt)))
    return completion.text


def _fit_to_context(
    generator: TextGenerator, preamble: Messages, messages: Messages, reserved: int
) -> tuple[Messages, list[int]]:
    """Drop the oldest turns until `reserved` tokens are free, or only the last message is left.

    Return the remaining messages, and the prompt's ids.
    """
    while True:
        ids = chat_ids(generator.codec, preamble + messages)
        generator.grow_context(len(ids))
        if len(messages) == 1 or len(ids) + max(reserved, 1) <= generator.engine.context:
            break
        messages = messages[2:]
    _check_length(generator, ids)
    return messages, ids


def _check_length(generator: TextGenerator, ids: list[int]) -> None:
    if len(ids) >= (max_context := generator.context_sizes[-1]):
        raise InputError(
            f"The prompt has {len(ids)} tokens, and the context holds {max_context}. "
            "Shorten it, or raise --max-length."
        )
    if len(ids) >= generator.engine.context:
        raise InputError(OUT_OF_MEMORY.format(len(ids)))


def _read_input(prompt: str | None) -> Iterator[str]:
    """Yield the user's messages: `prompt`, all of stdin if that is "-", or else stdin's lines."""
    if prompt is None:
        yield from filter(None, map(str.strip, _utf8_stdin()))
    elif (text := _utf8_stdin().read().strip() if prompt == "-" else prompt).strip():
        yield text
    else:
        raise InputError("--prompt is empty. Give it a question.")


def _utf8_stdin() -> TextIO:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    return sys.stdin


def _read_terminal() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and a history)
    say(f"Ctrl-C stops a reply, {CLEAR} clears the conversation, and {EXIT} ends the chat.")
    while True:
        try:
            if line := input("> ").strip():
                yield line
        except KeyboardInterrupt:
            say(f"\n{EXIT} ends the chat.")
        except EOFError:
            say("")
            return


def _check_utf8(text: str) -> str:
    if "\0" in text or text != text.encode(errors="replace").decode():
        raise InputError("The input is not UTF-8 text. Save or send it as UTF-8.")
    return text


def _print_text(text: str) -> None:
    print(text.translate(_CONTROLS) if sys.stdout.isatty() else text, end="", flush=True)


def _format_timing(completion: Completion, prompt_tokens: int) -> str:
    prefilled = prompt_tokens - completion.cached_tokens
    decoded = completion.tokens - 1
    speed = f" at {decoded / completion.decode_seconds:.1f} tokens/s" if decoded else ""
    return (
        f"[first token {completion.first_token_seconds:.2f} s; prompt {prefilled} tokens at "
        f"{prefilled / completion.first_token_seconds:.1f} tokens/s, "
        f"{completion.cached_tokens} reused; decode {decoded} tokens{speed}]"
    )
