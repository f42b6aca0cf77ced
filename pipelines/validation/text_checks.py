"""Judging an engine's tokenizer, chat template and stop ids against the source's."""

import itertools
import re
from collections.abc import Sequence
from math import ceil
from os.path import commonprefix

from converters.converter import TextLimits
from converters.tokenizer.tokenizer import Tokenizer
from pipelines.store.manifest import Check
from pipelines.validation.chat_checks import (
    chat_check,
    chat_notes,
    difference,
    plain_chats,
    refusal_of,
    tool_chats,
)
from pipelines.validation.checks import check
from pipelines.validation.text_probe import Failure, Plain, TextAnswers, TextQuestions

TEXTS = (
    "Hello, world! It's a test.",
    "two  spaces,   three,\ta tab\nand\n\nnew lines",
    "Pi is 3.14159; 1234567890 is more than 42.",
    "你好，世界。今日は晴れです。",
    "Emoji: 🙂 🚀 ✅ and naïve café",
    "I'M sure they'll say 'The end' , won't they ? WE'VE don't . O'Reilly",
    "def parseHTTPReply(self):\r\n    return {'a_b': x[0]+=1}  # $5.00 (approx.)\n\n\t\tpass;\n",
    "XMLHttpRequest iPhone in 2024, 1000000 km, v2.10 at https://example.org/a?b=c",
    "Привет, Мир! Größe für München. 안녕하세요 مرحبا नमस्ते ภาษาไทย",
    " leading, and trailing  ",
)
RUN = 1024
MOST_ADDED = 8192  # Gemma 3 has 6,415
MOST_STRIPPING_TOKENS = 256


def text_questions(tokenizer: Tokenizer, limits: TextLimits) -> TextQuestions:
    return TextQuestions(
        texts=[*TEXTS, *_added_texts(tokenizer, limits)],
        runs=[*map(tokenizer.encode, TEXTS), *_vocabulary_runs(tokenizer, limits.hidden)],
        spaced=_spaced_texts(tokenizer),
        chats=plain_chats(tokenizer),
        tool_chats=tool_chats(tokenizer),
        refusal=refusal_of(tokenizer),
        stops=tokenizer.stops[: limits.most_stops],
        most_prefix=limits.most_prefix,
        hidden=limits.hidden,
    )


def text_checks(tokenizer: Tokenizer, asked: TextQuestions, seen: TextAnswers) -> list[Check]:
    return [
        *tokenizer_checks(tokenizer, asked, seen),
        stops_check(tokenizer, asked.stops, seen["stops"]),
    ]


def tokenizer_checks(tokenizer: Tokenizer, asked: TextQuestions, seen: TextAnswers) -> list[Check]:
    return [
        tokenizer_check(tokenizer, asked, seen["tokenizer"]),
        *([chat_check(tokenizer, asked, seen)] if tokenizer.template else []),
    ]


def text_notes(tokenizer: Tokenizer, asked: TextQuestions, seen: TextAnswers) -> list[str]:
    """Return what the engine gets wrong that no file can correct."""
    pairs = zip(asked.spaced.items(), seen["spaced"], strict=False)
    kept = [token for (token, text), ids in pairs if ids not in tokenizer.readings(text)]
    notes = chat_notes(tokenizer, asked, seen)
    if kept:
        tokens = f"{kept[0]} and {len(kept) - 1} more" if kept[1:] else kept[0]
        notes.append(
            f"The engine keeps whitespace beside {tokens}, which the source's tokenizer removes. "
            "Leave it out of prompts that do not go through the chat template."
        )
    return notes


def _spaced_texts(tokenizer: Tokenizer) -> dict[str, str]:
    """Put whitespace on both sides of each token that has `lstrip` or `rstrip`."""
    tokens = [*tokenizer.markers, *tokenizer.codec.get_added_tokens_decoder().values()]
    stripping = [token.content for token in tokens if token.lstrip or token.rstrip]
    return {token: f"one \n{token}\n two" for token in stripping[:MOST_STRIPPING_TOKENS]}


def _added_texts(tokenizer: Tokenizer, limits: TextLimits) -> list[str]:
    """Every added token, and whitespace on each side of a marker. Where the engine has no way to
    swallow it the template leaves it out, which the chat check sees."""
    added = [token for _, token in sorted(tokenizer.codec.get_added_tokens_decoder().items())]
    # Engines search each text for every added token, so trying them all takes quadratic time.
    added = added[:: ceil(len(added) / MOST_ADDED) or 1]
    texts = [
        "one" + "two".join(token.content for token in added[start : start + 32]) + "three"
        for start in range(0, len(added), 32)
    ]
    before, after = limits.swallows_before, limits.swallows_after
    for marker in tokenizer.markers:
        texts += [f"one \n{marker.content}two {marker.content}"] * (before or not marker.lstrip)
        texts += [f"{marker.content} one{marker.content}\n two"] * (after or not marker.rstrip)
    return texts


def _vocabulary_runs(tokenizer: Tokenizer, hidden: re.Pattern[str] | None) -> list[list[int]]:
    """Every id, in runs that are whole UTF-8 text. Each starts with a letter, since engines drop
    a space at the start, and some after a special token."""
    pieces, letter = tokenizer.pieces, tokenizer.encode("a")
    by_byte = {piece[0]: index for index, piece in enumerate(pieces) if len(piece) == 1}
    runs, silent, doubtful = [[*letter]], [*letter], []
    for index, piece in enumerate(pieces):
        if len(runs[-1]) > RUN:
            runs.append([*letter])
        if index == tokenizer.unknown or 0 in piece:  # engines hand over C strings
            continue
        if not piece:
            silent.append(index)
        elif hidden and piece[-1] in b">]" and hidden.fullmatch(tokenizer.spelling(index)):
            doubtful.append([*letter, index])
        elif piece.isascii() or _is_text(piece):
            runs[-1].append(index)
        elif (ends := _completion(piece)) and all(byte in by_byte for byte in b"".join(ends)):
            head, tail = ([by_byte[byte] for byte in end] for end in ends)
            runs[-1] += [*head, index, *tail]
    return [*runs, silent, *doubtful]


def _is_text(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _completion(piece: bytes) -> tuple[bytes, bytes] | None:
    """The bytes before and after a piece that make whole characters of it."""
    tails = (b"", b"\x80", b"\x80\x80", b"\xa0\x80", b"\x80\x80\x80", b"\x90\x80\x80")
    ends = itertools.product((b"", b"\xc3", b"\xe4", b"\xf1"), tails)
    return next(((head, tail) for head, tail in ends if _is_text(head + piece + tail)), None)


def tokenizer_check(tokenizer: Tokenizer, asked: TextQuestions, found: Plain | Failure) -> Check:
    if isinstance(found, Failure):
        return check("tokenizer", False, found.reason)
    encoded, decoded, prefix = found
    for text, ids in zip(asked.texts, encoded, strict=True):
        if ids not in (expected := tokenizer.readings(text)):
            return check("tokenizer", False, f"{text!r:.80}: {difference(ids, expected[0])}")
    for run, text in zip(asked.runs, decoded, strict=True):
        if fault := _misprint(tokenizer, run, text, asked.hidden):
            return check("tokenizer", False, fault)
    detail = f"the source's ids for {len(asked.texts)} texts, and its text for every id"
    spelled = "".join(map(tokenizer.spelling, tokenizer.prefix))
    if len(tokenizer.prefix) > asked.most_prefix and not prefix:
        fault = f"the engine cannot put {spelled} before a plain prompt"
        if not asked.chats:
            cure = "no chat template writes it (source.chat_template can name one)"
            return check("tokenizer", False, f"{fault}, and {cure}")
        return check("tokenizer", True, f"{detail}; for chat, since {fault}")
    if prefix != list(tokenizer.prefix):
        fault = f"the engine starts a plain prompt with {prefix}, the source with"
        return check("tokenizer", False, f"{fault} {list(tokenizer.prefix)}")
    return check("tokenizer", True, detail)


def _misprint(
    tokenizer: Tokenizer, run: list[int], found: str, hidden: re.Pattern[str] | None
) -> str | None:
    pieces = [*map(tokenizer.pieces.__getitem__, run)]
    if hidden and hidden.fullmatch(tokenizer.spelling(run[-1])) and found.strip() == "a":
        return None
    expected, printed = b"".join(pieces), found.encode()
    spaces = [len(text) - len(text.lstrip(b" ")) for text in (expected, printed)]
    if spaces[0] > spaces[1] and (tokenizer.as_saved or tokenizer.adds_space):
        printed = b" " + printed  # the one that encoding adds
    if printed == expected or (tokenizer.tidies and _tidied(printed) == _tidied(expected)):
        return None
    at = len(commonprefix([printed, expected]))  # noqa: RUF071  (these are no paths)
    ends = itertools.accumulate(map(len, pieces))
    index = next((i for i, end in zip(run, ends, strict=True) if end > at), run[-1])
    ours, theirs = (text[at : at + 24].decode(errors="replace") for text in (expected, printed))
    return f"near id {index} the engine prints {theirs!r}, the source {ours!r}"


def _tidied(text: bytes) -> bytes:
    """Without the spaces that engines move for `clean_up_tokenization_spaces`."""
    return re.sub(rb" +(?=[.?!,']|n't|\Z)|(?<=') +", b"", text)


def stops_check(
    tokenizer: Tokenizer, stops: Sequence[int], found: Sequence[tuple[bool, str]] | Failure
) -> Check:
    if isinstance(found, Failure):
        return check("stops", False, found.reason)
    spellings = [tokenizer.spelling(stop) for stop in stops]
    for spelling, (stopped, printed) in zip(spellings, found, strict=True):
        if not stopped or printed:
            fault = f"prints {printed!r} for" if stopped else "does not stop on"
            return check("stops", False, f"the engine {fault} {spelling}")
    return check("stops", True, f"stops silently on {', '.join(spellings)}")
