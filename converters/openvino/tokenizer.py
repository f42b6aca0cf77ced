"""The tokenizer and detokenizer models, made by openvino-tokenizers. Runs in a child process."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset15 as ops
import tokenizers
from openvino_tokenizers import _get_factory, convert_tokenizer
from openvino_tokenizers.utils import create_unpacked_string
from transformers import PreTrainedTokenizerFast

from converters.tokenizer.splitting import rule_of, splitter_for
from converters.tokenizer.vocabulary import is_byte_level, slices_of, unmerged_ids


@contextmanager
def _without_collection() -> Iterator[None]:
    """The converter parses the merges over and over, and the collector would walk every list."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_without_collection()
def write_tokenizer_models(folder: Path) -> None:
    """From the folder's tokenizer.json, which a family's own class would rebuild differently."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    if isinstance(tokenizer.chat_template, dict):  # the model's rt_info has room for one
        tokenizer.chat_template = tokenizer.chat_template.get("default")
    codec = tokenizer.backend_tokenizer
    if rule := rule_of(codec):
        # The converter joins like steps into one pattern, which cuts elsewhere.
        codec.pre_tokenizer = splitter_for(rule, alternating=True)
    models = convert_tokenizer(tokenizer, with_detokenizer=True, clean_up_tokenization_spaces=False)
    if isinstance(codec.model, tokenizers.models.BPE):
        _mend(codec, *models)
    for name, model in zip(("tokenizer", "detokenizer"), models, strict=True):
        ov.save_model(model, folder / f"openvino_{name}.xml")


def _mend(codec: tokenizers.Tokenizer, encoder: ov.Model, decoder: ov.Model) -> None:
    """The converter has no `ignore_merges`, and takes tokens such as `ü` and `<img/>` for bytes."""
    pieces, added = slices_of(codec), codec.get_added_tokens_decoder()
    for index, token in added.items():
        pieces[index] = token.content.encode()
    if is_byte_level(codec):
        whole = [*sorted(added), *(unmerged_ids(codec) if codec.model.ignore_merges else [])]
        _look_up_first(_node(encoder, "BPETokenizer"), {pieces[index]: index for index in whole})
    elif not codec.model.byte_fallback:
        return
    spelling = _node(decoder, "VocabDecoder")
    _connect(spelling.inputs()[1:4], create_unpacked_string(pieces))
    for node in decoder.get_ordered_ops():
        if node.get_type_name() == "ByteFallback":
            for old, new in zip(node.outputs(), spelling.outputs()[2:], strict=True):
                _connect(old.get_target_inputs(), [new] * len(old.get_target_inputs()))


def _look_up_first(merging: ov.Node, words: Mapping[bytes, int]) -> None:
    """Each of these words is swapped for a code that no text holds, and that is an added token."""
    begins, ends, text = merging.input_values()[2:5]
    codes = [b"\xff%07d" % index for index in words.values()]
    code_strings, width = create_unpacked_string(codes), np.int32(len(codes[0]))
    nowhere = ops.constant(np.int32(-1)).output(0)
    table = [*create_unpacked_string(words), code_strings[0], nowhere]
    offsets = _get_factory().create("VocabEncoder", [begins, ends, text, *table])
    found = ops.not_equal(offsets, nowhere)
    starts = ops.add(offsets, ops.shape_of(text, "i32"))
    swapped = (
        ops.select(found, starts, begins),
        ops.select(found, ops.add(starts, width), ends),
        ops.concat([text, code_strings[2]], 0),
    )
    _connect(merging.inputs()[2:5], [node.output(0) for node in swapped])
    ids = ops.constant(np.array(list(words.values()), np.int32))
    _connect(merging.inputs()[-4:], [*code_strings, ids.output(0)])


def _node(model: ov.Model, kind: str) -> ov.Node:
    return next(node for node in model.get_ordered_ops() if node.get_type_name() == kind)


def _connect(inputs: Iterable[ov.Input], outputs: Iterable[ov.Output]) -> None:
    for into, output in zip(inputs, outputs, strict=True):
        into.replace_source_output(output)
