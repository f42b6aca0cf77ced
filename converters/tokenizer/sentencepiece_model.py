"""Convert a SentencePiece tokenizer.model to a `tokenizers.Tokenizer`, and set its spacing."""

from pathlib import Path

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from converters.errors import InputError
from converters.files import check_not_lfs_pointer, check_size
from converters.tokenizer.merges import derive_merges

SPACE = "▁"
_SAMPLE = "Check  that 12 pieces, 你好 and\ttabs\ncome out alike."


def space_like_sentencepiece(backend: Tokenizer, add_prefix_space: bool) -> None:
    """Make the tokenizer handle spaces as the engines' SentencePiece implementations do.

    They add a space either before every span of text between added tokens, or before none.
    """
    backend.pre_tokenizer = None
    encoding = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_prefix_space:
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)


def match_engines_spacing(backend: Tokenizer, prefix_space: bool) -> Tokenizer | None:
    """Make a SentencePiece vocabulary add leading spaces in one of the engines' two ways.

    The change is made in place. Return a copy of the original if it could encode differently.
    """
    if not getattr(backend.model, "byte_fallback", False):
        return None
    pre_tokenizer = backend.pre_tokenizer
    uses_metaspace = isinstance(pre_tokenizer, pre_tokenizers.Metaspace) and not backend.normalizer
    if not prefix_space or (uses_metaspace and pre_tokenizer.prepend_scheme == "never"):
        space_like_sentencepiece(backend, add_prefix_space=False)
        uses_metaspace = False
    # A normalized added token would match only with a space before it.
    normalized = [t for t in backend.get_added_tokens_decoder().values() if t.normalized]
    original = Tokenizer.from_str(backend.to_str()) if uses_metaspace or normalized else None
    if uses_metaspace:
        space_like_sentencepiece(backend, add_prefix_space=True)
    backend.add_tokens([_unnormalized(t) for t in normalized])
    # Until the normalizer is reassigned, a formerly normalized token decodes with that space.
    backend.normalizer = backend.normalizer
    return original


def _unnormalized(token: AddedToken) -> AddedToken:
    flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "special": token.special}
    return AddedToken(token.content, normalized=False, **flags)


def read_special_ids(path: Path) -> dict[str, int]:
    """Return the BOS, EOS and unknown token ids that the model file defines."""
    model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    ids = {"bos": model.bos_id(), "eos": model.eos_id(), "unk": model.unk_id()}
    return {name: index for name, index in ids.items() if index >= 0}


def from_sentencepiece(path: Path) -> Tokenizer:
    check_size(path, path.stat().st_size)
    check_not_lfs_pointer(path)
    content = path.read_bytes()
    model = sentencepiece.SentencePieceProcessor(model_proto=content)
    proto = ModelProto.FromString(content)
    # A user-defined piece is matched whole, before any merge, as an added token is.
    added = {p.piece for p in proto.pieces if p.type == p.USER_DEFINED and len(p.piece) > 1}
    tokens = [p.piece.replace(SPACE, " ") if p.piece in added else p.piece for p in proto.pieces]
    ids = {token: index for index, token in enumerate(tokens)}

    normal = sorted((p for p in proto.pieces if p.type == p.NORMAL), key=lambda p: -p.score)
    merges = derive_merges([p.piece for p in normal])
    unk = tokens[model.unk_id()]
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unk, fuse_unk=True, byte_fallback=True))
    space_like_sentencepiece(backend, proto.normalizer_spec.add_dummy_prefix)
    backend.add_tokens([AddedToken(p.replace(SPACE, " "), normalized=False) for p in sorted(added)])
    if backend.encode(_SAMPLE).ids != model.encode(_SAMPLE):
        raise InputError(
            f"{path} is not a BPE model with byte fallback and no normalization. Put the model's "
            "tokenizer.json beside it."
        )
    control = [p.piece for p in proto.pieces if p.type in (p.CONTROL, p.UNKNOWN)]
    backend.add_special_tokens([AddedToken(piece, normalized=False) for piece in control])
    return backend
