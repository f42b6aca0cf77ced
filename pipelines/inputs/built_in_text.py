"""The calibration text for recipes that name none.

A narrow text overfits: the file does well on that kind of text and badly on others. So this one
has prose, code, other languages, and chats through the model's own template.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, cycle, islice
from pathlib import Path

from converters.files import read_text
from converters.tokenizer.template import MessagesRefusedError
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.sampling import Opener

FOLDER = Path(__file__).parent / "calibration_texts"
# Each kind's share of the pieces, while they last, and the temperature at which a model goes on
# from them. Heat varies the words of prose, but makes code and answers fall apart.
KINDS = {"prose": (0.5, 1.05), "chats": (0.2, 0.9), "code": (0.17, 0.9), "languages": (0.13, 1.05)}
PIECE_BREAK, TURN_BREAK = "\n=====\n", "\n-----\n"
# So that a language which a vocabulary spells in bytes does not crowd out the others.
LONGEST_PIECE = 400
OPENER_TOKENS = 4


@cache
def pieces() -> list[tuple[str, str]]:
    """Each with its kind. They take turns, so that any first part is mixed."""
    places = [
        (index / share, kind, text)
        for kind, (share, _) in KINDS.items()
        for index, text in enumerate(read_text(FOLDER / f"{kind}.txt").strip().split(PIECE_BREAK))
    ]
    return [(kind, text) for _, kind, text in sorted(places)]


def built_in_ids(tokenizer: Tokenizer, count: int) -> list[int]:
    """`count` of them, or as many as there are."""
    each = (_ids(tokenizer, kind, text.split(TURN_BREAK)) for kind, text in pieces())
    return list(islice(chain.from_iterable(each), count))


def openers(tokenizer: Tokenizer, count: int) -> list[Opener]:
    """From which a model can write more: a piece's first tokens, or a chat's first question."""

    def each() -> Iterator[Opener]:
        for kind, text in pieces():
            ids = _ids(tokenizer, kind, text.split(TURN_BREAK)[:1])
            start = ids if kind == "chats" else ids[: len(tokenizer.prefix) + OPENER_TOKENS]
            yield start, KINDS[kind][1]

    return list(islice(cycle(each()), count))


def _ids(tokenizer: Tokenizer, kind: str, turns: list[str]) -> list[int]:
    if kind == "chats" and tokenizer.chats:
        roles = cycle(("user", "assistant"))
        messages = [{"role": role, "content": t} for role, t in zip(roles, turns, strict=False)]
        with suppress(MessagesRefusedError):
            return tokenizer.encode(tokenizer.chat(messages, prompt=len(turns) == 1))
    return [*tokenizer.prefix, *tokenizer.encode("\n\n".join(turns))[:LONGEST_PIECE]]
