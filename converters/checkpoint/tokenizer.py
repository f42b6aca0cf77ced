"""A checkpoint's tokenizer, with the special ids and the chat template that go with it."""

import json
import re
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, processors

from converters.checkpoint.config import Config
from converters.checkpoint.settings import listed_tokens, read_settings, special_spellings, spelled
from converters.checkpoint.template import MessagesRefusedError, render_chat, without_training_marks
from converters.checkpoint.vocabulary import (
    SPACE,
    match_engines_spacing,
    read_vocabulary,
    vocabulary_path,
)
from converters.engine_text import Messages
from converters.errors import InputError
from converters.families.family import Family
from converters.turns import layout_of

# Some templates print the date. Texts that shape a model must not depend on the day of the build.
FIXED_DAY = date(2025, 1, 1)
GREETING = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Tokenizer:
    codec: tokenizers.Tokenizer
    prefix: tuple[int, ...]  # starts every input
    stops: tuple[int, ...]  # the first is the end-of-sequence id
    bos: int | None
    unknown: int | None
    padding: int | None
    template: str | None
    as_saved: tokenizers.Tokenizer | None = None  # where tokenizer.json puts spaces otherwise

    @cached_property
    def chats(self) -> bool:
        """Whether there is a template, and it takes a user's turn with no system turn."""
        try:
            return bool(self.template and self.chat(GREETING))
        except MessagesRefusedError:
            return False

    @property
    def size(self) -> int:
        return int(self.codec.get_vocab_size())

    @property
    def adds_space(self) -> bool:
        """Before each stretch of text, as SentencePiece does."""
        return bool(self.codec.encode("a").tokens[-1].startswith(SPACE))

    def spec(self) -> dict[str, Any]:
        """The content of a tokenizer.json."""
        return dict(json.loads(self.codec.to_str()))

    def spelling(self, token: int | None) -> str:
        return "" if token is None else str(self.codec.id_to_token(token))

    def encode(self, text: str) -> list[int]:
        """Without the prefix."""
        return list(self.codec.encode(text, add_special_tokens=False).ids)

    def readings(self, text: str) -> list[list[int]]:
        """Every right way to encode a text; ours comes first."""
        codecs = filter(None, (self.codec, self.as_saved))
        return [list(codec.encode(text, add_special_tokens=False).ids) for codec in codecs]

    def chat(self, messages: Messages, prompt: bool = True, today: date = FIXED_DAY) -> str:
        if self.template is None:
            raise InputError("The model has no chat template. Name one in source.chat_template.")
        bos, eos = self.spelling(self.bos), self.spelling(self.stops[0])
        return render_chat(self.template, messages, prompt, bos, eos, today)


def read_tokenizer(
    folders: list[Path], config: Config, family: Family, rows: int, chat_template: str | None
) -> tuple[Tokenizer, list[str]]:
    """The tokenizer, and warnings. An adapter's folder comes last, and overrides the base's."""
    path = vocabulary_path(folders)
    folder, codec = path.parent, read_vocabulary(path)
    settings = {key: value for each in folders for key, value in read_settings(each).items()}
    # Only tokenizer.json can list the family's own tokens; the other forms leave rows for them.
    room = codec.get_vocab_size() + len(family.extra_tokens) <= rows
    unlisted = room and path.name != "tokenizer.json"
    _mark_special(codec, [t for t in family.extra_tokens if unlisted or codec.token_to_id(t)])
    _add_listed_tokens(codec, folder, settings)

    def named(role: str) -> int | None:
        spelling = spelled(settings.get(f"{role}_token"))
        return codec.token_to_id(spelling) if spelling else None

    roles = {role: named(role) for role in ("bos", "eos", "unk", "pad")}
    _mark_special(
        codec, [codec.id_to_token(roles[r]) for r in ("bos", "eos") if roles[r] is not None]
    )
    added = codec.get_added_tokens_decoder()
    plain = {token.content for token in added.values() if not token.special}
    _mark_special(codec, sorted(plain & special_spellings(settings)))
    configured = _ids(settings.get("eos_token_id")) + _ids(config.values.get("eos_token_id"))
    by_family = [i for i in map(codec.token_to_id, family.stop_tokens) if i in added]
    stops = tuple(
        dict.fromkeys(_ids(roles["eos"]) + [i for i in configured if i in added] + by_family)
    )
    if not stops:
        raise InputError(
            f"{folder} names no end-of-sequence token. Set eos_token in tokenizer_config.json."
        )
    _mark_special(codec, [codec.id_to_token(stop) for stop in stops])
    warnings = [
        f"The configs give {ordinary} as a stop id, but it is not a special token; it is not used."
        for ordinary in sorted(set(configured) - set(added))
    ]

    probe = codec.encode("a")
    starts = (
        _ids(config.values.get("bos_token_id")) + probe.ids[: sum(probe.special_tokens_mask[:1])]
    )
    starts += _ids(codec.token_to_id("<s>")) * (family.prefix is None)
    bos = next((i for i in (roles["bos"], *starts) if i in added), None)
    prefix = _prefix(codec, path, settings, family, bos)
    template = _template(settings, family, chat_template, warnings)
    template = template and without_training_marks(template)
    as_saved = match_engines_spacing(codec)
    tokenizer = Tokenizer(codec, prefix, stops, bos, roles["unk"], roles["pad"], template, as_saved)
    tokenizer = _with_turn_markers(tokenizer)
    return tokenizer, warnings + _doubts(tokenizer, settings)


def _with_turn_markers(tokenizer: Tokenizer) -> Tokenizer:
    """Fine-tunes often add their template's tokens as plain ones, and keep the old stop id."""
    if not (layout := layout_of(tokenizer.chat)):
        return tokenizer
    added = {t.content: i for i, t in tokenizer.codec.get_added_tokens_decoder().items()}
    between = layout.before_system + layout.after_user + layout.after_assistant
    # Not words, nor the tags that a reply itself may hold.
    markers = [t for t in added if t in between and re.fullmatch(r"[<\[](?!/?think).+[>\]]", t)]
    _mark_special(tokenizer.codec, markers)
    if any(tokenizer.spelling(stop) in layout.after_assistant for stop in tokenizer.stops):
        return tokenizer
    closing = [added[text] for text in markers if layout.after_assistant.lstrip().startswith(text)]
    return replace(tokenizer, stops=(*tokenizer.stops, *closing))


def _doubts(tokenizer: Tokenizer, settings: dict[str, Any]) -> list[str]:
    doubts = []
    if tokenizer.as_saved or (tokenizer.adds_space and settings.get("add_prefix_space") is False):
        doubts.append(
            "The artifacts put a space before each stretch of text, as SentencePiece does; the "
            "tokenizer's files ask for it less often."
        )
    if tokenizer.template and not tokenizer.chats:
        doubts.append("The chat template refuses a plain user turn, so chat is not checked.")
    prefix = list(tokenizer.prefix)
    if tokenizer.chats and tokenizer.encode(tokenizer.chat(GREETING))[: len(prefix)] != prefix:
        doubts.append(
            f"The chat template does not start with the ids {prefix}, which plain text does. Some "
            "engines add them and some do not; source.chat_template can settle it."
        )
    return doubts


def _ids(value: object) -> list[int]:
    return [i for i in (value if isinstance(value, list) else [value]) if type(i) is int and i >= 0]


def _add_listed_tokens(codec: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    """Tokens beyond the base vocabulary, which tokenizer.json has and the other forms lack."""
    known = codec.get_added_tokens_decoder()
    for index, token in sorted(listed_tokens(settings, folder).items()):
        if index in known:
            continue
        codec.add_tokens([token])
        if codec.token_to_id(token.content) != index:
            raise InputError(
                f"{folder}: the added token {token.content!r} should have id {index}, which does "
                "not follow from the vocabulary. Copy all tokenizer files from one model."
            )


def _mark_special(codec: tokenizers.Tokenizer, spellings: list[str]) -> None:
    """Engines print any token that is not special. A new spelling takes the next id."""
    known = {token.content: token for token in codec.get_added_tokens_decoder().values()}
    for spelling in spellings:
        old = known.get(spelling, AddedToken(spelling))
        new = AddedToken(spelling, lstrip=old.lstrip, rstrip=old.rstrip, special=True)
        codec.add_special_tokens([new])


def _prefix(
    codec: tokenizers.Tokenizer,
    vocabulary: Path,
    settings: dict[str, Any],
    family: Family,
    bos: int | None,
) -> tuple[int, ...]:
    """Find the ids that start every input, and make the codec add exactly those."""
    if family.prefix is not None:
        prefix = [codec.token_to_id(spelling) for spelling in family.prefix]
        if None in prefix:
            raise InputError(
                f"{vocabulary} lacks {' or '.join(family.prefix)}, which start every "
                "input. Use the original tokenizer.model, with no tokenizer.json beside it."
            )
    else:
        adds_bos = bos in codec.encode("").ids or vocabulary.name == "tokenizer.model"
        prefix = _ids(bos) if settings.get("add_bos_token", adds_bos) else []
    tokens = [(codec.id_to_token(index), index) for index in prefix]
    single = [*(spelling for spelling, _ in tokens), "$A"]
    codec.post_processor = processors.TemplateProcessing(single=single, special_tokens=tokens)
    return tuple(prefix)


def _template(
    settings: dict[str, Any], family: Family, chosen: str | None, warnings: list[str]
) -> str | None:
    if chosen:
        return chosen
    own = settings.get("chat_template")
    if isinstance(own, str) and not family.replaces_template:
        return own
    if not family.templates:
        warnings.append("The model has no chat template; source.chat_template can give it one.")
        return None
    first, *others = family.templates
    if others:
        warnings.append(
            f"The model has no chat template, so it gets {first}. "
            f"Set source.chat_template to {first} or one of: {', '.join(others)}."
        )
    return family.templates[first]
