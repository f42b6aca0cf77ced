"""A checkpoint's vocabulary, whichever files hold it, as one `tokenizers.Tokenizer`."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from converters.errors import InputError
from converters.files import read_json, read_small
from converters.tokenizer.sentencepiece_model import (
    SPACE,
    from_sentencepiece,
    space_like_sentencepiece,
)
from converters.tokenizer.splitting import HIDDEN_BYTES
from converters.tokenizer.steps import STEPS, try_steps
from converters.tokenizer.tekken import from_tekken
from converters.tokenizer.tiktoken_list import from_tiktoken, is_tiktoken_list

FORMS = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"), ("tekken.json",))
LARGEST_VOCABULARY = 64 << 20


def vocabulary_files(files: Collection[str]) -> tuple[str, ...]:
    return next((names for names in FORMS if set(names) <= set(files)), ())


def vocabulary_path(folders: list[Path]) -> Path:
    """In the last of the folders that has one."""
    for folder in reversed(folders):
        if names := vocabulary_files([path.name for path in folder.iterdir()]):
            return folder / names[0]
    raise InputError(
        f"{folders[0]} has no tokenizer. Copy tokenizer.json, tokenizer.model, tekken.json, or "
        "vocab.json and merges.txt, from the original model."
    )


def read_vocabulary(path: Path, rule: str | None = None) -> Tokenizer:
    """`rule` splits the text of a tiktoken list, which has none of its own."""
    try:
        if path.name == "tokenizer.json":
            text = read_small(path, LARGEST_VOCABULARY)
            try_steps(json.loads(text), path)  # loading already normalizes the added tokens
            codec = Tokenizer.from_str(text)
        elif path.name == "tekken.json":
            codec = from_tekken(json.loads(read_small(path, LARGEST_VOCABULARY)))
            try_steps({"pre_tokenizer": json.loads(codec.pre_tokenizer.__getstate__())}, path)
        elif path.name == "tokenizer.model":
            codec = (
                from_tiktoken(path, rule) if is_tiktoken_list(path) else from_sentencepiece(path)
            )
        else:
            lines = read_small(path.with_name("merges.txt")).split("\n")
            merges = [tuple(line.split()) for line in lines if line and line[:8] != "#version"]
            codec = Tokenizer(models.BPE(read_json(path), merges))
            codec.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            codec.decoder = decoders.ByteLevel()
    except InputError:
        raise
    except Exception as error:  # tokenizers raises no narrower type
        raise InputError(f"{path} cannot be read ({error}). Download it again.") from None
    # Trainers leave these set.
    codec.no_truncation()
    codec.no_padding()
    if isinstance(codec.model, models.BPE):
        codec.model.dropout = None
    if isinstance(codec.normalizer, normalizers.Sequence) and not len(codec.normalizer):
        codec.normalizer = None
    if "one two" not in codec.decode(codec.encode("one two").ids):
        raise InputError(
            f"{path} loses the spaces between words, as when transformers 5 saves a byte-level "
            "vocabulary, such as DeepSeek-Coder's, as a LlamaTokenizer. Replace it with the "
            "tokenizer.json of the model that this one was made from."
        )
    return codec


def added_spellings(codec: Tokenizer) -> dict[int, str]:
    """From tokenizers 0.23, `id_to_token` normalizes some of these."""
    return {index: token.content for index, token in codec.get_added_tokens_decoder().items()}


def spellings_of(codec: Tokenizer, ids: Iterable[int]) -> list[str]:
    """Empty for an unused id."""
    added = added_spellings(codec)
    return [added.get(i) or codec.id_to_token(i) or "" for i in ids]


def without_added(codec: Tokenizer, spellings: Collection[str]) -> Tokenizer:
    """A token that the base vocabulary has too stays there, as an ordinary one."""
    if not spellings:
        return codec
    kept = Tokenizer(codec.model)
    for step in STEPS:
        setattr(kept, step, getattr(codec, step))
    added = sorted(codec.get_added_tokens_decoder().items())
    kept.add_tokens([token for _, token in added if token.content not in spellings])
    return kept


def with_plain_indents(codec: Tokenizer) -> Tokenizer:
    """Gemma lists its runs of ▁ as added tokens, which engines would print as they are spelled.
    It is the merges that make them of spaces."""
    plain = [t.content for t in codec.get_added_tokens_decoder().values() if not t.special]
    runs = [t for t in plain if not t.strip(SPACE) and codec.model.token_to_id(t) is not None]
    return without_added(codec, runs)


def is_byte_level(codec: Tokenizer) -> bool:
    return "ByteLevel" in str(codec.decoder)


def slices_of(codec: Tokenizer) -> list[bytes]:
    """What each id prints."""
    added, byte_level = codec.get_added_tokens_decoder(), is_byte_level(codec)

    def piece(index: int) -> bytes:
        if index in added:
            return b"" if added[index].special else added[index].content.encode()
        spelling = codec.id_to_token(index) or ""
        if byte_level:
            return spelling.translate(HIDDEN_BYTES).encode("latin-1", errors="replace")
        byte = re.fullmatch("<0x([0-9A-F]{2})>", spelling)
        return bytes.fromhex(byte[1]) if byte else spelling.replace(SPACE, " ").encode()

    return [piece(index) for index in range(codec.get_vocab_size())]


def unmerged_ids(codec: Tokenizer) -> list[int]:
    """The words of a BPE vocabulary that its merges do not build. Only for these does it matter
    whether a word is first looked up whole, which is `ignore_merges`."""
    model, added = codec.model, codec.get_added_tokens_decoder()
    words = codec.get_vocab(with_added_tokens=False).items()
    # Set and put back, since a copy of a large model takes seconds.
    looks_up, model.ignore_merges = model.ignore_merges, False
    try:
        return sorted(i for word, i in words if i not in added and len(model.tokenize(word)) > 1)
    finally:
        model.ignore_merges = looks_up


def match_engines_spacing(codec: Tokenizer, leading: bool) -> Tokenizer | None:
    """Make a SentencePiece vocabulary treat spaces in one of the engines' two ways. Returns it as
    its files have it, where that is neither."""
    if not getattr(codec.model, "byte_fallback", False):
        return None
    splitter = codec.pre_tokenizer
    by_splitter = isinstance(splitter, pre_tokenizers.Metaspace) and not codec.normalizer
    if not leading or (by_splitter and splitter.prepend_scheme == "never"):
        space_like_sentencepiece(codec, leading=False)
        by_splitter = False
    # A normalized token would be looked for with a space before it.
    normalized = [token for token in codec.get_added_tokens_decoder().values() if token.normalized]
    before = Tokenizer.from_str(codec.to_str()) if by_splitter or normalized else None
    if by_splitter:
        space_like_sentencepiece(codec, leading=True)
    codec.add_tokens(
        [
            AddedToken(
                t.content, lstrip=t.lstrip, rstrip=t.rstrip, special=t.special, normalized=False
            )
            for t in normalized
        ]
    )
    # Until this is set again, a token that was once normalized is decoded with that space.
    codec.normalizer = codec.normalizer
    return before
