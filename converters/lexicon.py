"""Lexicons: reading one from Hugging Face's tokenizer files, and encoding text with any."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from converters.checkpoint.settings import read_settings, spelled
from converters.checkpoint.vocabulary import SPACE, read_vocabulary, vocabulary_path
from converters.session import Lexicon, Special

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = dict(enumerate((byte for byte in range(256) if byte not in _VISIBLE), start=0x100))


def folder_lexicon(folder: Path, configured_stops: int | list[int] | None = None) -> Lexicon:
    codec, settings = read_vocabulary(vocabulary_path([folder])), read_settings(folder)
    codec.encode_special_tokens = True
    added = codec.get_added_tokens_decoder()
    byte_level = "ByteLevel" in str(codec.decoder)

    def piece(index: int) -> bytes:
        if index in added:
            return b"" if added[index].special else added[index].content.encode()
        spelling = codec.id_to_token(index) or ""
        if byte_level:
            return spelling.translate(_BYTES).encode("latin-1")
        byte = re.fullmatch("<0x([0-9A-F]{2})>", spelling)
        return bytes.fromhex(byte[1]) if byte else spelling.replace(SPACE, " ").encode()

    bos, eos = (spelled(settings.get(f"{role}_token")) or "" for role in ("bos", "eos"))
    stops = configured_stops or settings.get("eos_token_id") or []
    stops = [*(stops if isinstance(stops, list) else [stops]), codec.token_to_id(eos)]
    return Lexicon(
        encode_plain=lambda text: codec.encode(text, add_special_tokens=False).ids,
        pieces=[piece(index) for index in range(codec.get_vocab_size())],
        specials={t.content: Special(i, t.lstrip, t.rstrip) for i, t in added.items() if t.special},
        prefix=codec.encode("").ids,
        stops={stop for stop in stops if stop is not None},
        template=settings.get("chat_template"),
        bos=bos,
        eos=eos,
    )


def spelled_ids(lexicon: Lexicon, text: str, unmasked: Callable[[str], str] = str) -> list[int]:
    """Special tokens are recognised by their spellings, and no prefix is added."""
    parts = any_of(lexicon.specials).split(text)
    specials = [None, *(lexicon.specials[spelling] for spelling in parts[1::2]), None]
    ids: list[int] = []
    for before, stretch, after in zip(specials, parts[::2], specials[1:], strict=False):
        stretch = stretch.lstrip() if before and before.rstrip else stretch
        stretch = stretch.rstrip() if after and after.lstrip else stretch
        ids += lexicon.encode_plain(unmasked(stretch)) if stretch else []
        ids += [after.id] if after else []
    return ids


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
