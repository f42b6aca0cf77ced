"""Read a checkpoint's tokenizer: its added tokens, special ids, prefix and chat template."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, processors
from tokenizers import Tokenizer as Backend

from converters.config import Config
from converters.errors import InputError
from converters.families.family import Family
from converters.tokenizer.compatibility import adjust_for_engines, has_original_ids
from converters.tokenizer.errata import drop_unembedded, fix_tekken_pre_tokenizer
from converters.tokenizer.pre_tokenizer import split_alike
from converters.tokenizer.sentencepiece_model import match_engines_spacing, read_special_ids
from converters.tokenizer.settings import declared_specials, extra_added_tokens, token_content
from converters.tokenizer.template import strip_generation_tags
from converters.tokenizer.tokenizer import Tokenizer
from converters.tokenizer.turns import ends_with_stop, infer_turn_layout
from converters.tokenizer.vocabulary import (
    demote_indent_tokens,
    is_byte_level,
    read_vocabulary,
    token_strings,
    vocabulary_path,
)

Settings = dict[str, Any]  # as `read_settings` returns them


def read_tokenizer(
    folders: list[Path],
    settings: Settings,
    config: Config,
    family: Family,
    rows: int,
    chat_template: str | None,
) -> tuple[Tokenizer, list[str]]:
    """Return the tokenizer and warnings. An adapter's folder comes last, and overrides the base's.

    `rows` is the number of embedding rows, and `chat_template` is the recipe's, if it has one.
    """
    path = vocabulary_path(folders)
    backend = _read_with_added_tokens(path, settings, family, rows)
    warnings = fix_tekken_pre_tokenizer(backend)
    if path.parent != folders[0]:
        warnings += _compare_with_base(backend, path, folders[0], family)

    ids = _special_ids(backend, path, settings, family)
    _mark_special(backend, token_strings(backend, (i for i in ids.values() if i is not None)))
    added = backend.get_added_tokens_decoder()
    plain = {token.content for token in added.values() if not token.special}
    _mark_special(backend, sorted(plain & declared_specials(settings)))

    eos_ids = _as_ids(settings.get("eos_token_id")) + _as_ids(config.values.get("eos_token_id"))
    bos_ids = _as_ids(config.values.get("bos_token_id"))
    if bos_ids == [ids["unk"]] and ids["bos"] not in (None, ids["unk"]):
        # Early exports of LLaMA have both ids one too low, so their eos_token_id is really BOS.
        eos_ids = [index for index in eos_ids if index != ids["bos"]]
    candidates = [*eos_ids, *map(backend.token_to_id, family.stop_tokens)]
    stops = tuple(dict.fromkeys(_as_ids(ids["eos"]) + [i for i in candidates if i in added]))
    if not stops:
        raise InputError(
            f"{path.parent} names no end-of-sequence token. Set eos_token in tokenizer_config.json."
        )
    _mark_special(backend, token_strings(backend, stops))
    warnings += [
        f"The configs give {ordinary} as a stop id, but it is not a special token; it is not used."
        for ordinary in sorted(set(eos_ids) - set(added))
    ]

    # If the settings name no BOS, try config.json's, one that encoding adds, and then <s>.
    probe = backend.encode("a")
    bos_ids += probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []
    bos_ids += _as_ids(backend.token_to_id("<s>")) if family.prefix is None else []
    bos = next((i for i in (ids["bos"], *bos_ids) if i in added), None)
    prefix = _set_prefix(backend, path, settings, family, bos)
    templates = _chat_templates(settings, family, chat_template)
    template = templates.pop("default", None)
    prefix_space = settings.get("add_prefix_space") is not False
    tokenizer = replace(
        Tokenizer(backend, prefix, stops, bos, ids["unk"], ids["pad"], template),
        original_backend=match_engines_spacing(backend, prefix_space),
        original_template=template,
        cleans_up_spaces=settings.get("clean_up_tokenization_spaces") is True,
        named_templates=templates,
        chat_only=family.chat_only,
        padding_side=side if (side := settings.get("padding_side")) in ("left", "right") else None,
    )
    tokenizer = adjust_for_engines(_mark_turn_tokens(tokenizer))
    return tokenizer, warnings + _chat_warnings(tokenizer, family)


def _read_with_added_tokens(path: Path, settings: Settings, family: Family, rows: int) -> Backend:
    """Read the vocabulary, and add the tokens that the family or the settings define beyond it."""
    backend = read_vocabulary(path, family.splitting)
    if path.name == "vocab.json" and str(settings.get("tokenizer_class")).startswith("Qwen2"):
        raise InputError(
            f"{path} does not hold Qwen2's pre-tokenizer. Put the model's tokenizer.json beside it."
        )
    # Only tokenizer.json can list the family's extra tokens. The other formats leave rows for them.
    has_spare_rows = backend.get_vocab_size() + len(family.extra_tokens) <= rows
    unlisted = has_spare_rows and path.name != "tokenizer.json"
    _mark_special(backend, [t for t in family.extra_tokens if unlisted or backend.token_to_id(t)])

    known, extra = backend.get_added_tokens_decoder(), extra_added_tokens(settings, path.parent)
    new = {index: token for index, token in sorted(extra.items()) if index not in known}
    backend.add_tokens(list(new.values()))  # in one call, since each call rebuilds the matcher
    for index, token in new.items():
        if backend.token_to_id(token.content) != index:
            raise InputError(
                f"{path.parent}: the added token {token.content!r} should have id {index}, which "
                "does not follow from the vocabulary. Copy all tokenizer files from one model."
            )
    return drop_unembedded(demote_indent_tokens(backend), family.rowless_tokens, rows)


def _compare_with_base(backend: Backend, path: Path, base: Path, family: Family) -> list[str]:
    """Warn if the adapter's tokenizer splits text differently from its base's.

    A base without a readable tokenizer is not an error.
    """
    with suppress(InputError):
        original = read_vocabulary(vocabulary_path([base]), family.splitting)
        fix_tekken_pre_tokenizer(original)
        if not split_alike(backend, original):
            return [
                f"The adapter's {path.name} splits text differently from its base's, as when "
                "transformers 5 drops a step, such as SmolLM2's for digits, on saving. The files "
                "get the adapter's. For the base's, copy its pre_tokenizer and normalizer into "
                f"that file, or delete {path.name} if the adapter adds no tokens."
            ]
    return []


def _special_ids(
    backend: Backend, path: Path, settings: Settings, family: Family
) -> dict[str, int | None]:
    """Return the bos, eos, unk and pad ids from the settings, or else from the vocabulary."""
    built_in: dict[str, int | None] = {}
    if path.name == "tokenizer.model" and not is_byte_level(backend):
        built_in |= read_special_ids(path)
    elif getattr(backend.model, "byte_fallback", False) or path.name == "tekken.json":
        defaults = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
        defaults |= {"pad": "<pad>"} if path.name == "tekken.json" else {}
        built_in |= {name: backend.token_to_id(text) for name, text in defaults.items()}
    if family.prefix is not None:
        built_in.pop("bos", None)

    def find(name: str) -> int | None:
        text = token_content(settings.get(f"{name}_token"))
        if not text:
            return built_in.get(name)
        # Some trainers pad with an ordinary word, which replies must still print.
        ordinary = name in ("unk", "pad") and not re.fullmatch(r"[<\[].+[>\]]", text)
        return None if ordinary else backend.token_to_id(text)

    return {name: find(name) for name in ("bos", "eos", "unk", "pad")}


def _mark_turn_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Mark the added tokens that delimit turns as special, and stop on the end-of-turn token.

    Fine-tunes often add their template's tokens as non-special ones, and keep the old stop id.
    """
    if not (layout := infer_turn_layout(tokenizer.render_chat)):
        return tokenizer
    added = {t.content: i for i, t in tokenizer.backend.get_added_tokens_decoder().items()}
    between = layout.before_system + layout.after_user + layout.after_assistant
    # Skip ordinary words, and the <think> tags that a reply itself may contain.
    specials = [t for t in added if t in between and re.fullmatch(r"[<\[](?!/?think).+[>\]]", t)]
    _mark_special(tokenizer.backend, specials)
    if ends_with_stop(layout, list(map(tokenizer.token_string, tokenizer.stops))):
        return tokenizer
    eot_ids = [added[t] for t in specials if layout.after_assistant.lstrip().startswith(t)]
    return replace(tokenizer, stops=(*tokenizer.stops, *eot_ids))


def _chat_warnings(tokenizer: Tokenizer, family: Family) -> list[str]:
    if tokenizer.template is None:
        known = f", such as {' or '.join(family.templates)}" if family.templates else ""
        return [f"The model has no chat template; source.chat_template can give it one{known}."]
    if tokenizer.template and not tokenizer.sample_chats:
        return [
            "The chat template refuses every plain conversation, so chat is not checked beyond "
            "whether each engine can parse it."
        ]
    if not has_original_ids(tokenizer):
        return [
            "tokenizer.json puts a space after some of the template's special tokens only, "
            "which no engine can. The artifacts put one after each, as SentencePiece does."
        ]
    return []


def _as_ids(value: object) -> list[int]:
    """Return the valid ids in a config value, which may be an id, a list of them, or null."""
    return [i for i in (value if isinstance(value, list) else [value]) if type(i) is int and i >= 0]


def _mark_special(backend: Backend, contents: list[str]) -> None:
    """Mark tokens as special, so that engines do not print them. A new one takes the next id."""
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    tokens = (known.get(text, AddedToken(text)) for text in contents)
    marked = [AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, special=True) for t in tokens]
    backend.add_special_tokens(marked)


def _set_prefix(
    backend: Backend, path: Path, settings: Settings, family: Family, bos: int | None
) -> tuple[int, ...]:
    """Find the ids that start every input, and make the post-processor add exactly those."""
    if family.prefix is not None:
        prefix = [backend.token_to_id(text) for text in family.prefix]
        if None in prefix:
            raise InputError(
                f"{path} lacks {' or '.join(family.prefix)}, which start every "
                "input. Use the original tokenizer.model, with no tokenizer.json beside it."
            )
    else:
        adds_bos = bos in backend.encode("").ids or path.name == "tokenizer.model"
        prefix = _as_ids(bos) if settings.get("add_bos_token", adds_bos) else []
    tokens = list(zip(token_strings(backend, prefix), prefix, strict=True))
    single = [*(text for text, _ in tokens), "$A"]
    backend.post_processor = processors.TemplateProcessing(single=single, special_tokens=tokens)
    return tuple(prefix)


def _chat_templates(settings: Settings, family: Family, override: str | None) -> dict[str, str]:
    """Return the recipe's chat template, or else the checkpoint's templates, by name.

    The recipe's replaces all of the checkpoint's, which are in another prompt format. The family
    supplies no default, because its models were trained on different templates.
    """
    saved = {"default": settings.get("chat_template"), **settings.get("named_templates", {})}
    return {
        name: strip_generation_tags(family.renamed_tokens(template))
        for name, template in ({"default": override} if override else saved).items()
        if template is not None
    }
