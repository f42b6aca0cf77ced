"""A SentencePiece tokenizer.model, as a `tokenizers.Tokenizer` that gives the same ids."""

from pathlib import Path

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from converters.errors import InputError
from converters.files import check_size, refuse_pointer
from converters.tokenizer.merges import merges_of

SPACE = "▁"
_SAMPLE = "Check  that 12 pieces, 你好 and\ttabs\ncome out alike."


def space_like_sentencepiece(codec: Tokenizer, leading: bool) -> None:
    """The engines put a space before every stretch of text between added tokens, or before none."""
    codec.pre_tokenizer = None
    marking = [normalizers.Prepend(SPACE)] * leading + [normalizers.Replace(" ", SPACE)]
    codec.normalizer = normalizers.Sequence(marking)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    codec.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * leading)


def own_roles(path: Path) -> dict[str, int]:
    model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    ids = {"bos": model.bos_id(), "eos": model.eos_id(), "unk": model.unk_id()}
    return {role: index for role, index in ids.items() if index >= 0}


def from_sentencepiece(path: Path) -> Tokenizer:
    check_size(path, path.stat().st_size)
    refuse_pointer(path)
    content = path.read_bytes()
    model = sentencepiece.SentencePieceProcessor(model_proto=content)
    proto, kinds = ModelProto.FromString(content), ModelProto.SentencePiece
    # A piece that the model's maker defined is found whole, before any merge, as an added token is.
    whole = {p.piece for p in proto.pieces if p.type == kinds.USER_DEFINED and len(p.piece) > 1}
    spellings = [p.piece.replace(SPACE, " ") if p.piece in whole else p.piece for p in proto.pieces]
    ids = {spelling: index for index, spelling in enumerate(spellings)}

    normal = sorted((p for p in proto.pieces if p.type == kinds.NORMAL), key=lambda p: -p.score)
    merges = merges_of([p.piece for p in normal])
    unknown = spellings[model.unk_id()]
    codec = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    space_like_sentencepiece(codec, proto.normalizer_spec.add_dummy_prefix)
    codec.add_tokens([AddedToken(p.replace(SPACE, " "), normalized=False) for p in sorted(whole)])
    if codec.encode(_SAMPLE).ids != model.encode(_SAMPLE):
        raise InputError(
            f"{path} is not a BPE model with byte fallback that leaves text as it is. Put the "
            "model's tokenizer.json beside it."
        )
    control = [p.piece for p in proto.pieces if p.type in (kinds.CONTROL, kinds.UNKNOWN)]
    codec.add_special_tokens([AddedToken(piece, normalized=False) for piece in control])
    return codec
