"""Reading a checkpoint's tokenizer: its added tokens, special ids, prefix and chat template."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, processors

from converters.config import Config
from converters.errors import InputError
from converters.families.family import Family
from converters.tokenizer.errata import mend_splitting, without_rowless
from converters.tokenizer.fitting import fitted, has_saved_ids
from converters.tokenizer.sentencepiece_model import own_roles
from converters.tokenizer.settings import listed_tokens, special_spellings, spelled
from converters.tokenizer.splitting import split_alike
from converters.tokenizer.template import without_training_marks
from converters.tokenizer.tokenizer import Tokenizer
from converters.tokenizer.turns import layout_of
from converters.tokenizer.vocabulary import (
    is_byte_level,
    match_engines_spacing,
    read_vocabulary,
    spellings_of,
    vocabulary_path,
    with_plain_indents,
)


def read_tokenizer(
    folders: list[Path],
    settings: dict[str, Any],
    config: Config,
    family: Family,
    rows: int,
    chat_template: str | None,
) -> tuple[Tokenizer, list[str]]:
    """The tokenizer, and warnings. An adapter's folder comes last, and overrides the base's."""
    path = vocabulary_path(folders)
    folder, codec = path.parent, read_vocabulary(path, family.splitting)
    if path.name == "vocab.json" and str(settings.get("tokenizer_class")).startswith("Qwen2"):
        raise InputError(
            f"{path} does not hold the rule by which Qwen2's tokenizer splits text. Put the "
            "model's tokenizer.json beside it."
        )
    # Only tokenizer.json can list the family's own tokens; the other forms leave rows for them.
    room = codec.get_vocab_size() + len(family.extra_tokens) <= rows
    unlisted = room and path.name != "tokenizer.json"
    _mark_special(codec, [t for t in family.extra_tokens if unlisted or codec.token_to_id(t)])
    _add_listed_tokens(codec, folder, settings)
    codec = without_rowless(with_plain_indents(codec), family.rowless_tokens, rows)
    warnings = mend_splitting(codec)
    if folder != folders[0]:
        warnings += _unlike_base(codec, path, folders[0], family)

    roles = _roles(codec, path, settings, family)
    _mark_special(codec, spellings_of(codec, (i for i in roles.values() if i is not None)))
    added = codec.get_added_tokens_decoder()
    plain = {token.content for token in added.values() if not token.special}
    _mark_special(codec, sorted(plain & special_spellings(settings)))
    configured = _ids(settings.get("eos_token_id")) + _ids(config.values.get("eos_token_id"))
    starts = _ids(config.values.get("bos_token_id"))
    if starts == [roles["unk"]] != [roles["bos"]] and roles["bos"] is not None:
        # Early exports of LLaMA count both ids one too low.
        configured = [index for index in configured if index != roles["bos"]]
    by_family = [i for i in map(codec.token_to_id, family.stop_tokens) if i in added]
    stops = tuple(
        dict.fromkeys(_ids(roles["eos"]) + [i for i in configured if i in added] + by_family)
    )
    if not stops:
        raise InputError(
            f"{folder} names no end-of-sequence token. Set eos_token in tokenizer_config.json."
        )
    _mark_special(codec, spellings_of(codec, stops))
    warnings += [
        f"The configs give {ordinary} as a stop id, but it is not a special token; it is not used."
        for ordinary in sorted(set(configured) - set(added))
    ]

    probe = codec.encode("a")
    starts += probe.ids[: sum(probe.special_tokens_mask[:1])]
    starts += _ids(codec.token_to_id("<s>")) * (family.prefix is None)
    bos = next((i for i in (roles["bos"], *starts) if i in added), None)
    prefix = _prefix(codec, path, settings, family, bos)
    template = _template(settings, family, chat_template, warnings)
    as_saved = match_engines_spacing(codec, settings.get("add_prefix_space") is not False)
    tidies = settings.get("clean_up_tokenization_spaces") is True
    tokenizer = Tokenizer(
        codec, prefix, stops, bos, roles["unk"], roles["pad"], template, as_saved, template, tidies
    )
    # The recipe's template replaces all of the checkpoint's, which are in another prompt format.
    named = {} if chat_template else settings.get("named_templates", {})
    tokenizer = replace(
        tokenizer,
        named_templates={n: without_training_marks(family.respelled(t)) for n, t in named.items()},
        padding_side=side if (side := settings.get("padding_side")) in ("left", "right") else None,
    )
    tokenizer = fitted(_with_turn_markers(tokenizer))
    return tokenizer, warnings + _doubts(tokenizer)


def _unlike_base(codec: tokenizers.Tokenizer, path: Path, base: Path, family: Family) -> list[str]:
    """Warn if the adapter's tokenizer splits text otherwise. The base need not have a sound one."""
    with suppress(InputError):
        original = read_vocabulary(vocabulary_path([base]), family.splitting)
        mend_splitting(original)
        if not split_alike(codec, original):
            return [
                f"The adapter's {path.name} splits text differently from its base's, as when "
                "transformers 5 drops a rule, such as SmolLM2's for digits, on saving. The files "
                "get the adapter's. For the base's, copy its pre_tokenizer and normalizer into "
                f"that file, or delete {path.name} if the adapter adds no tokens."
            ]
    return []


def _roles(
    codec: tokenizers.Tokenizer, path: Path, settings: dict[str, Any], family: Family
) -> dict[str, int | None]:
    """As the settings name them, or else as a SentencePiece or Tekken vocabulary does itself."""
    own: dict[str, int | None] = {}
    if path.name == "tokenizer.model" and not is_byte_level(codec):
        own |= own_roles(path)
    elif getattr(codec.model, "byte_fallback", False) or path.name == "tekken.json":
        usual = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
        usual |= {"pad": "<pad>"} if path.name == "tekken.json" else {}
        own |= {role: codec.token_to_id(spelling) for role, spelling in usual.items()}
    if family.prefix is not None:
        own.pop("bos", None)

    def named(role: str) -> int | None:
        spelling = spelled(settings.get(f"{role}_token"))
        if not spelling:
            return own.get(role)
        # Some trainers pad with an ordinary word, which replies must still print.
        ordinary = role in ("unk", "pad") and not re.fullmatch(r"[<\[].+[>\]]", spelling)
        return None if ordinary else codec.token_to_id(spelling)

    return {role: named(role) for role in ("bos", "eos", "unk", "pad")}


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


def _doubts(tokenizer: Tokenizer) -> list[str]:
    if tokenizer.template and not tokenizer.sample_chats:
        return [
            "The chat template refuses every plain conversation, so chat is not checked beyond "
            "whether each engine can parse it."
        ]
    if not has_saved_ids(tokenizer):
        return [
            "tokenizer.json puts a space after some of the template's markers only, which no "
            "engine can. The artifacts put one after each, as SentencePiece does."
        ]
    return []


def _ids(value: object) -> list[int]:
    return [i for i in (value if isinstance(value, list) else [value]) if type(i) is int and i >= 0]


def _add_listed_tokens(codec: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    """Tokens beyond the base vocabulary, which tokenizer.json has and the other forms lack."""
    known = codec.get_added_tokens_decoder()
    new = {i: t for i, t in sorted(listed_tokens(settings, folder).items()) if i not in known}
    codec.add_tokens(list(new.values()))  # in one call, since each rebuilds the matcher
    for index, token in new.items():
        if codec.token_to_id(token.content) != index:
            raise InputError(
                f"{folder}: the added token {token.content!r} should have id {index}, which does "
                "not follow from the vocabulary. Copy all tokenizer files from one model."
            )


def _mark_special(codec: tokenizers.Tokenizer, spellings: list[str]) -> None:
    """Engines print any token that is not special. A new spelling takes the next id."""
    known = {token.content: token for token in codec.get_added_tokens_decoder().values()}
    olds = (known.get(spelling, AddedToken(spelling)) for spelling in spellings)
    codec.add_special_tokens(
        [
            AddedToken(old.content, lstrip=old.lstrip, rstrip=old.rstrip, special=True)
            for old in olds
        ]
    )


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
    tokens = list(zip(spellings_of(codec, prefix), prefix, strict=True))
    single = [*(spelling for spelling, _ in tokens), "$A"]
    codec.post_processor = processors.TemplateProcessing(single=single, special_tokens=tokens)
    return tuple(prefix)


def _template(
    settings: dict[str, Any], family: Family, chosen: str | None, warnings: list[str]
) -> str | None:
    """The recipe's or the checkpoint's. Models of one family were trained on different ones."""
    template = chosen or settings.get("chat_template")
    if isinstance(template, str):
        return without_training_marks(family.respelled(template))
    known = f", such as {' or '.join(family.templates)}" * bool(family.templates)
    warnings.append(f"The model has no chat template; source.chat_template can give it one{known}.")
    return None
