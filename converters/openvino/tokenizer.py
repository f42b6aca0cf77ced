"""Convert the tokenizer to OpenVINO models with openvino-tokenizers, in a child process."""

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

from converters.tokenizer.pre_tokenizer import identify_pre_tokenizer, make_pre_tokenizer
from converters.tokenizer.vocabulary import decode_tokens, is_byte_level, unmerged_ids


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause garbage collection, which would walk every list of merges that the converter parses."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_gc_paused()
def write_tokenizer_models(folder: Path) -> None:
    """Convert the folder's tokenizer.json as it is. A family's own class would rebuild it."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    if isinstance(tokenizer.chat_template, dict):  # the model's rt_info holds only one
        tokenizer.chat_template = tokenizer.chat_template.get("default")
    backend = tokenizer.backend_tokenizer
    if name := identify_pre_tokenizer(backend):
        # The converter joins adjacent steps of one kind into a pattern that splits differently.
        backend.pre_tokenizer = make_pre_tokenizer(name, alternating=True)
    models = convert_tokenizer(tokenizer, with_detokenizer=True, clean_up_tokenization_spaces=False)
    if isinstance(backend.model, tokenizers.models.BPE):
        _patch(backend, *models)
    for role, model in zip(("tokenizer", "detokenizer"), models, strict=True):
        ov.save_model(model, folder / f"openvino_{role}.xml")


def _patch(backend: tokenizers.Tokenizer, encoder: ov.Model, decoder: ov.Model) -> None:
    """Correct two faults of the converter.

    It does not implement `ignore_merges`, and it decodes tokens such as `ü` and `<img/>` as bytes.
    """
    tokens, added = decode_tokens(backend), backend.get_added_tokens_decoder()
    for index, token in added.items():
        tokens[index] = token.content.encode()
    if is_byte_level(backend):
        whole = [*sorted(added), *(unmerged_ids(backend) if backend.model.ignore_merges else [])]
        words = {tokens[index]: index for index in whole}
        _match_whole_words(_find_node(encoder, "BPETokenizer"), words)
    elif not backend.model.byte_fallback:
        return
    vocab_decoder = _find_node(decoder, "VocabDecoder")
    _connect(vocab_decoder.inputs()[1:4], create_unpacked_string(tokens))
    for node in decoder.get_ordered_ops():
        if node.get_type_name() == "ByteFallback":
            for old, new in zip(node.outputs(), vocab_decoder.outputs()[2:], strict=True):
                _connect(old.get_target_inputs(), [new] * len(old.get_target_inputs()))


def _match_whole_words(bpe: ov.Node, words: Mapping[bytes, int]) -> None:
    """Make BPE return these words whole, without merging.

    Each is replaced by a placeholder that no text contains, and that is made an added token.
    """
    begins, ends, text = bpe.input_values()[2:5]
    placeholders = [b"\xff%07d" % index for index in words.values()]
    strings, width = create_unpacked_string(placeholders), np.int32(len(placeholders[0]))
    not_found = ops.constant(np.int32(-1)).output(0)
    table = [*create_unpacked_string(words), strings[0], not_found]
    offsets = _get_factory().create("VocabEncoder", [begins, ends, text, *table])
    found = ops.not_equal(offsets, not_found)
    starts = ops.add(offsets, ops.shape_of(text, "i32"))
    new_begins = ops.select(found, starts, begins)
    new_ends = ops.select(found, ops.add(starts, width), ends)
    new_text = ops.concat([text, strings[2]], 0)
    _connect(bpe.inputs()[2:5], [node.output(0) for node in (new_begins, new_ends, new_text)])
    ids = ops.constant(np.array(list(words.values()), np.int32))
    _connect(bpe.inputs()[-4:], [*strings, ids.output(0)])


def _find_node(model: ov.Model, op_type: str) -> ov.Node:
    return next(node for node in model.get_ordered_ops() if node.get_type_name() == op_type)


def _connect(inputs: Iterable[ov.Input], outputs: Iterable[ov.Output]) -> None:
    for port, output in zip(inputs, outputs, strict=True):
        port.replace_source_output(output)
