"""Read a vocabulary in any of its file formats as a `tokenizers.Tokenizer`, and inspect it."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from converters.errors import InputError
from converters.files import read_bounded, read_json
from converters.tokenizer.components import COMPONENTS, check_components
from converters.tokenizer.pre_tokenizer import CHAR_TO_BYTE
from converters.tokenizer.sentencepiece_model import SPACE, from_sentencepiece
from converters.tokenizer.tekken import from_tekken
from converters.tokenizer.tiktoken_list import from_tiktoken, is_tiktoken_list

# A vocabulary is in one of these sets of files. They are in order of preference.
FILES = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"), ("tekken.json",))
MAX_VOCABULARY_BYTES = 64 << 20


def vocabulary_files(files: Collection[str]) -> tuple[str, ...]:
    """Return the most preferred set of vocabulary files that is complete among `files`."""
    return next((names for names in FILES if set(names) <= set(files)), ())


def vocabulary_path(folders: list[Path]) -> Path:
    """Return the vocabulary file in the last of the folders that has one."""
    for folder in reversed(folders):
        if names := vocabulary_files([path.name for path in folder.iterdir()]):
            return folder / names[0]
    raise InputError(
        f"{folders[0]} has no tokenizer. Copy tokenizer.json, tokenizer.model, tekken.json, or "
        "vocab.json and merges.txt, from the original model."
    )


def read_vocabulary(path: Path, pre_tokenizer_name: str | None = None) -> Tokenizer:
    """Read a vocabulary. `pre_tokenizer_name` is for a tiktoken file, which defines none."""
    try:
        if path.name == "tokenizer.json":
            text = read_bounded(path, MAX_VOCABULARY_BYTES)
            check_components(json.loads(text), path)  # loading already normalizes the added tokens
            backend = Tokenizer.from_str(text)
        elif path.name == "tekken.json":
            backend = from_tekken(json.loads(read_bounded(path, MAX_VOCABULARY_BYTES)))
            pre_tokenizer = json.loads(backend.pre_tokenizer.__getstate__())
            check_components({"pre_tokenizer": pre_tokenizer}, path)
        elif path.name == "tokenizer.model" and is_tiktoken_list(path):
            backend = from_tiktoken(path, pre_tokenizer_name)
        elif path.name == "tokenizer.model":
            backend = from_sentencepiece(path)
        else:
            lines = read_bounded(path.with_name("merges.txt")).split("\n")
            merges = [tuple(line.split()) for line in lines if line and line[:8] != "#version"]
            backend = Tokenizer(models.BPE(read_json(path), merges))
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
    except InputError:
        raise
    except Exception as error:  # tokenizers raises no narrower type
        raise InputError(f"{path} cannot be read ({error}). Download it again.") from None
    # Trainers leave truncation, padding and dropout switched on.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
    if isinstance(backend.normalizer, normalizers.Sequence) and not len(backend.normalizer):
        backend.normalizer = None
    if "one two" not in backend.decode(backend.encode("one two").ids):
        raise InputError(
            f"{path} loses the spaces between words, as when transformers 5 saves a byte-level "
            "vocabulary, such as DeepSeek-Coder's, as a LlamaTokenizer. Replace it with the "
            "tokenizer.json of the model that this one was made from."
        )
    return backend


def added_token_strings(backend: Tokenizer) -> dict[int, str]:
    """Return the added tokens' strings. From tokenizers 0.23, `id_to_token` normalizes some."""
    return {index: token.content for index, token in backend.get_added_tokens_decoder().items()}


def token_strings(backend: Tokenizer, ids: Iterable[int]) -> list[str]:
    """Return each id's token string, which is empty for an unused id."""
    added = added_token_strings(backend)
    return [added.get(i) or backend.id_to_token(i) or "" for i in ids]


def without_added(backend: Tokenizer, tokens: Collection[str]) -> Tokenizer:
    """Remove added tokens. One that is also in the base vocabulary remains an ordinary token."""
    if not tokens:
        return backend
    result = Tokenizer(backend.model)
    for component in COMPONENTS:
        setattr(result, component, getattr(backend, component))
    added = sorted(backend.get_added_tokens_decoder().items())
    result.add_tokens([token for _, token in added if token.content not in tokens])
    return result


def demote_indent_tokens(backend: Tokenizer) -> Tokenizer:
    """Turn Gemma's runs of ▁ from added tokens into ordinary ones.

    Engines would print an added token literally, as ▁ and not as spaces. The merges still produce
    these tokens from spaces.
    """
    plain = [t.content for t in backend.get_added_tokens_decoder().values() if not t.special]
    runs = [t for t in plain if not t.strip(SPACE) and backend.model.token_to_id(t) is not None]
    return without_added(backend, runs)


def is_byte_level(backend: Tokenizer) -> bool:
    return "ByteLevel" in str(backend.decoder)


def decode_tokens(backend: Tokenizer) -> list[bytes]:
    """Return the bytes that each id decodes to. Special tokens decode to nothing."""
    added, byte_level = backend.get_added_tokens_decoder(), is_byte_level(backend)

    def decode(index: int) -> bytes:
        if index in added:
            return b"" if added[index].special else added[index].content.encode()
        token = backend.id_to_token(index) or ""
        if byte_level:
            return token.translate(CHAR_TO_BYTE).encode("latin-1", errors="replace")
        byte = re.fullmatch("<0x([0-9A-F]{2})>", token)
        return bytes.fromhex(byte[1]) if byte else token.replace(SPACE, " ").encode()

    return [decode(index) for index in range(backend.get_vocab_size())]


def unmerged_ids(backend: Tokenizer) -> list[int]:
    """Return the ids of the BPE tokens that the merges cannot produce.

    `ignore_merges`, which first looks a word up whole, makes a difference only for these.
    """
    model, added = backend.model, backend.get_added_tokens_decoder()
    words = backend.get_vocab(with_added_tokens=False).items()
    # The flag is changed and restored, since copying a large model takes seconds.
    ignore_merges, model.ignore_merges = model.ignore_merges, False
    try:
        return sorted(i for word, i in words if i not in added and len(model.tokenize(word)) > 1)
    finally:
        model.ignore_merges = ignore_merges
