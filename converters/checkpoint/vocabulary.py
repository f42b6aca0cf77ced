"""A checkpoint's vocabulary, whichever files hold it, as one `tokenizers.Tokenizer`."""

from collections.abc import Collection
from pathlib import Path

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from converters.checkpoint.files import check_size, read_json, read_small, refuse_pointer
from converters.errors import InputError

SPACE = "▁"
FORMS = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
LARGEST_VOCABULARY = 64 << 20


def vocabulary_files(files: Collection[str]) -> tuple[str, ...]:
    return next((names for names in FORMS if set(names) <= set(files)), ())


def vocabulary_path(folders: list[Path]) -> Path:
    """In the last of the folders that has one."""
    for folder in reversed(folders):
        if names := vocabulary_files([path.name for path in folder.iterdir()]):
            return folder / names[0]
    raise InputError(
        f"{folders[0]} has no tokenizer. Copy tokenizer.json, tokenizer.model, or vocab.json and "
        "merges.txt, from the original model."
    )


def read_vocabulary(path: Path) -> Tokenizer:
    try:
        if path.name == "tokenizer.json":
            codec = Tokenizer.from_str(read_small(path, LARGEST_VOCABULARY))
        elif path.name == "tokenizer.model":
            codec = _from_sentencepiece(path)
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
    return codec


def match_engines_spacing(codec: Tokenizer) -> Tokenizer | None:
    """Make a SentencePiece vocabulary treat spaces as the engines do. Returns it as it was, if
    that changed anything: transformers saves one in a form that drops some leading spaces."""
    if not getattr(codec.model, "byte_fallback", False):
        return None
    before, splitter = Tokenizer.from_str(codec.to_str()), codec.pre_tokenizer
    adds_space = (
        isinstance(splitter, pre_tokenizers.Metaspace) and splitter.prepend_scheme != "never"
    )
    changed = adds_space and not codec.normalizer
    if changed:
        _space_like_sentencepiece(codec)
    # A normalized token would be looked for with a space before it.
    for token in codec.get_added_tokens_decoder().values():
        if token.normalized:
            changed, kept = (
                True,
                {key: getattr(token, key) for key in ("lstrip", "rstrip", "special")},
            )
            codec.add_tokens([AddedToken(token.content, normalized=False, **kept)])
    return before if changed else None


def _space_like_sentencepiece(codec: Tokenizer) -> None:
    """A leading space for every stretch of text between special tokens, as the engines add."""
    codec.pre_tokenizer = None
    codec.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    codec.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])


def _from_sentencepiece(path: Path) -> Tokenizer:
    check_size(path, path.stat().st_size)
    refuse_pointer(path)
    model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    pieces = [model.id_to_piece(index) for index in range(model.vocab_size())]
    ids = {piece: index for index, piece in enumerate(pieces)}
    control = [i for i in ids.values() if model.is_control(i) or model.is_unknown(i)]

    # SentencePiece joins the neighbours that make the best-scoring piece, so each way of cutting
    # a piece in two is a merge of that piece's rank.
    mergeable = [i for i in ids.values() if i not in control and not model.is_byte(i)]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in (pieces[i] for i in sorted(mergeable, key=lambda i: -model.get_score(i)))
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    unknown = pieces[model.unk_id()]
    codec = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    _space_like_sentencepiece(codec)
    sample = "Check  that 12 pieces, 你好 and\ttabs\ncome out alike."
    if codec.encode(sample).ids != model.encode(sample):
        raise InputError(
            f"{path} is not a BPE model with byte fallback and a leading space. Put the model's "
            "tokenizer.json beside it."
        )
    codec.add_special_tokens([AddedToken(pieces[i], normalized=False) for i in control])
    return codec
