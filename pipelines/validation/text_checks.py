"""This module checks an engine's tokenizer, chat template and stop ids against the source's."""

import itertools
import re
from collections.abc import Sequence
from math import ceil
from os.path import commonprefix

from converters.converter import TextLimits
from converters.tokenizer.tokenizer import Tokenizer
from pipelines.store.manifest import Check
from pipelines.validation import chat_checks
from pipelines.validation.chat_checks import describe_mismatch
from pipelines.validation.checks import check
from pipelines.validation.text_probe import Failure, TextInputs, TextResults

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
IDS_PER_DECODE = 1024
MAX_ADDED_TOKENS = 8192  # Gemma 3 has 6,415
MAX_STRIPPING_TOKENS = 256


def text_inputs(tokenizer: Tokenizer, limits: TextLimits) -> TextInputs:
    """Return the inputs on which to test an engine that has these limits."""
    return TextInputs(
        texts=[*TEXTS, *_added_token_texts(tokenizer, limits)],
        id_sequences=[*map(tokenizer.encode, TEXTS), *_vocabulary_ids(tokenizer, limits)],
        whitespace_texts=_whitespace_texts(tokenizer),
        chats=chat_checks.plain_chats(tokenizer),
        tool_chats=chat_checks.tool_chats(tokenizer),
        template_error=chat_checks.template_error(tokenizer),
        stops=tokenizer.stops[: limits.max_stops],
        max_prefix=limits.max_prefix,
        special_pattern=limits.hidden,
    )


def text_checks(tokenizer: Tokenizer, inputs: TextInputs, results: TextResults) -> list[Check]:
    return [*tokenizer_checks(tokenizer, inputs, results), _stops_check(tokenizer, results)]


def tokenizer_checks(tokenizer: Tokenizer, inputs: TextInputs, results: TextResults) -> list[Check]:
    """Return the checks that need no weights: `tokenizer`, and `chat` if there is a template."""
    chat = [chat_checks.chat_check(tokenizer, inputs, results)] if tokenizer.template else []
    return [_tokenizer_check(tokenizer, inputs, results), *chat]


def text_notes(tokenizer: Tokenizer, inputs: TextInputs, results: TextResults) -> list[str]:
    """Return a note on each error of the engine that no file can correct."""
    texts, encoded = inputs.whitespace_texts, results.whitespace_ids
    kept = [t for t, ids in encoded.items() if ids not in tokenizer.valid_encodings(texts[t])]
    notes = chat_checks.chat_notes(tokenizer, inputs, results)
    if kept:
        tokens = f"{kept[0]} and {len(kept) - 1} more" if len(kept) > 1 else kept[0]
        notes.append(
            f"The engine keeps whitespace beside {tokens}, which the source's tokenizer removes. "
            "Leave it out of prompts that do not go through the chat template."
        )
    return notes


def _whitespace_texts(tokenizer: Tokenizer) -> dict[str, str]:
    """Put whitespace on both sides of each token that has `lstrip` or `rstrip`."""
    added = tokenizer.backend.get_added_tokens_decoder().values()
    tokens = [*tokenizer.chat_special_tokens, *added]
    stripping = [token.content for token in tokens if token.lstrip or token.rstrip]
    return {token: f"one \n{token}\n two" for token in stripping[:MAX_STRIPPING_TOKENS]}


def _added_token_texts(tokenizer: Tokenizer, limits: TextLimits) -> list[str]:
    """Return texts with every added token, and with whitespace beside the chat's special tokens.

    Whitespace that the engine cannot strip is not tested here. Our chat template leaves it out,
    which the `chat` check verifies.
    """
    added = [token for _, token in sorted(tokenizer.backend.get_added_tokens_decoder().items())]
    # Engines search each text for every added token, so trying them all takes quadratic time.
    added = added[:: ceil(len(added) / MAX_ADDED_TOKENS) or 1]
    texts = [
        "one" + "two".join(token.content for token in added[start : start + 32]) + "three"
        for start in range(0, len(added), 32)
    ]
    for token in tokenizer.chat_special_tokens:
        if limits.supports_lstrip or not token.lstrip:
            texts.append(f"one \n{token.content}two {token.content}")
        if limits.supports_rstrip or not token.rstrip:
            texts.append(f"{token.content} one{token.content}\n two")
    return texts


def _vocabulary_ids(tokenizer: Tokenizer, limits: TextLimits) -> list[list[int]]:
    """Return every id of the vocabulary, in sequences that decode to valid UTF-8.

    Each sequence starts with a letter, since engines drop a space at the start, and some also after
    a special token. A token that the engine may treat as special gets a sequence of its own.
    """
    vocab, letter, special = tokenizer.token_bytes, tokenizer.encode("a"), limits.hidden
    printed = set(map(tokenizer.backend.token_to_id, limits.printed))
    byte_ids = {data[0]: index for index, data in enumerate(vocab) if len(data) == 1}
    sequences, silent, maybe_special = [[*letter]], [*letter], []
    for index, data in enumerate(vocab):
        if len(sequences[-1]) > IDS_PER_DECODE:
            sequences.append([*letter])
        if index == tokenizer.unk or index in printed or 0 in data:  # engines return C strings
            continue
        if not data:
            silent.append(index)
        elif special and data[-1] in b">]" and special.fullmatch(tokenizer.token_string(index)):
            maybe_special.append([*letter, index])
        elif data.isascii() or _is_utf8(data):
            sequences[-1].append(index)
        elif (ends := _utf8_padding(data)) and all(byte in byte_ids for byte in b"".join(ends)):
            before, after = ([byte_ids[byte] for byte in end] for end in ends)
            sequences[-1] += [*before, index, *after]
    return [*sequences, silent, *maybe_special]


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _utf8_padding(data: bytes) -> tuple[bytes, bytes] | None:
    """Return the bytes to put before and after a token so that all its characters are whole."""
    tails = (b"", b"\x80", b"\x80\x80", b"\xa0\x80", b"\x80\x80\x80", b"\x90\x80\x80")
    ends = itertools.product((b"", b"\xc3", b"\xe4", b"\xf1"), tails)
    return next(((head, tail) for head, tail in ends if _is_utf8(head + data + tail)), None)


def _tokenizer_check(tokenizer: Tokenizer, inputs: TextInputs, results: TextResults) -> Check:
    if isinstance(result := results.tokenizer, Failure):
        return check("tokenizer", False, result.reason)
    for text, ids in result.encoded.items():
        if ids not in (expected := tokenizer.valid_encodings(text)):
            return check("tokenizer", False, f"{text!r:.80}: {describe_mismatch(ids, expected[0])}")
    for sequence, text in result.decoded.items():
        if error := _decoding_error(tokenizer, sequence, text, inputs.special_pattern):
            return check("tokenizer", False, error)
    detail = f"it encodes {len(inputs.texts)} texts and decodes every id as the source does"
    prefix = "".join(map(tokenizer.token_string, tokenizer.prefix))
    if len(tokenizer.prefix) > inputs.max_prefix and not result.prefix:
        error = f"the engine cannot put {prefix} before a plain prompt"
        if not inputs.chats:
            hint = "no chat template writes it (source.chat_template can name one)"
            return check("tokenizer", False, f"{error}, and {hint}")
        return check("tokenizer", True, f"{detail}; use it for chat only, since {error}")
    if result.prefix != list(tokenizer.prefix):
        error = f"the engine starts a plain prompt with {result.prefix}, the source with"
        return check("tokenizer", False, f"{error} {list(tokenizer.prefix)}")
    return check("tokenizer", True, detail)


def _decoding_error(
    tokenizer: Tokenizer, ids: Sequence[int], text: str, special: re.Pattern[str] | None
) -> str | None:
    """Say where the `text` that the engine made of `ids` differs from the source's, if it does."""
    if special and special.fullmatch(tokenizer.token_string(ids[-1])) and text.strip() == "a":
        return None
    tokens = [tokenizer.token_bytes[index] for index in ids]
    expected, printed = b"".join(tokens), text.encode()
    spaces = [len(each) - len(each.lstrip(b" ")) for each in (expected, printed)]
    if spaces[0] > spaces[1] and (tokenizer.original_backend or tokenizer.adds_prefix_space):
        printed = b" " + printed  # decoding drops the space that encoding adds
    same_when_cleaned = tokenizer.cleans_up_spaces and _clean_up(printed) == _clean_up(expected)
    if printed == expected or same_when_cleaned:
        return None
    at = len(commonprefix([printed, expected]))  # noqa: RUF071  (these are not paths)
    ends = itertools.accumulate(map(len, tokens))
    index = next((i for i, end in zip(ids, ends, strict=True) if end > at), ids[-1])
    right, wrong = (each[at : at + 24].decode(errors="replace") for each in (expected, printed))
    return f"near id {index} the engine prints {wrong!r}, the source {right!r}"


def _clean_up(text: bytes) -> bytes:
    """Remove the spaces that engines move for `clean_up_tokenization_spaces`."""
    return re.sub(rb" +(?=[.?!,']|n't|\Z)|(?<=') +", b"", text)


def _stops_check(tokenizer: Tokenizer, results: TextResults) -> Check:
    if isinstance(results.stops, Failure):
        return check("stops", False, results.stops.reason)
    for stop in results.stops:
        if not stop.stopped or stop.printed:
            error = f"prints {stop.printed!r} for" if stop.stopped else "does not stop on"
            return check("stops", False, f"the engine {error} {tokenizer.token_string(stop.token)}")
    tokens = ", ".join(tokenizer.token_string(stop.token) for stop in results.stops)
    return check("stops", True, f"the engine stops silently on {tokens}")
