"""Read a GGUF file back, interpreting it as llama.cpp does."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from converters.checkpoint.source import Source
from converters.families.multimodal import WRAPPERS
from converters.families.rope import yarn_amplitude, yarn_divisors
from converters.gguf import draft
from converters.gguf.architectures import Architecture, architecture_of
from converters.gguf.network import (
    DEEPSTACK,
    LOG_MULTIPLIER,
    default_pattern,
    gemma4_keys,
    image_keys,
    scalar_keys,
    size_keys,
)
from converters.gguf.plan import file_tensors
from converters.gguf.reader import RawTensor, read_gguf
from converters.gguf.vocabulary import PRE_TOKENIZERS
from converters.gguf.writer import SAMPLING_KEYS
from converters.readback import header
from converters.readback.contents import DEFAULT_TEMPLATE, Contents, FileTensor, plain_tensor
from converters.readback.header import Fields, HeaderField
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention, MoE
from quantizers.model.stacking import stacking_axis

ROPE_TABLES = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# llama.cpp's converter may fuse these.
FUSED_TENSORS = {"attn_qkv_gate.weight": ("qkv", "z"), "ssm_beta_alpha.weight": ("beta", "alpha")}
FUSED_EXPERTS = "ffn_gate_up_exps.weight"
ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
ID_KEYS = {"bos": "bos", "eos": "eos", "eot": "eos", "eom": "eos"}
ID_KEYS |= {"unknown": "unk", "padding": "pad"}

Metadata = Mapping[str, Any]
RopeTables = Mapping[str, np.ndarray]


def read_contents(path: Path, source: Source) -> Contents:
    keys, stored = read_gguf(path)
    decoder, tensors = source.decoder, dict[str, FileTensor]()
    names = {"output.weight": ["head"]} | file_tensors(source)
    for index in range(len(decoder.blocks)):
        for name, roles in FUSED_TENSORS.items():
            names[f"blk.{index}.{name}"] = [f"{index}.{role}" for role in roles]
    # llama.cpp's converter copies these from the checkpoint, though no block reads them.
    reusing = (index for index, layer in enumerate(decoder.layers(Attention)) if layer.reuses_kv)
    unread = {
        f"blk.{index}.attn_{part}.weight" for index in reusing for part in ("k", "v", "k_norm")
    }
    has_draft = keys.get(f"{keys['general.architecture']}.{draft.KEY}")
    last = [name for name in stored if has_draft and name.startswith(f"blk.{len(decoder.blocks)}.")]
    drafted = {name: file_tensor(_reshaped(name, stored.pop(name))) for name in last}
    for name, raw in stored.items():
        if name.endswith(FUSED_EXPERTS):
            tensors |= _split_experts(raw, decoder, name.split(".")[1])
        elif name not in ROPE_TABLES and name not in unread:
            tensors |= _split(_reshaped(name, raw), decoder, names.get(name, [name]))
    tensors.setdefault("head", tensors["embedding"])
    tables = {n: file_tensor(stored[n]).values().numpy() for n in ROPE_TABLES if n in stored}
    contents = contents_from_header(keys, tables, tensors, source)
    if not (has_draft and source.draft and not source.draft.problem):
        return contents
    fields = draft.draft_fields(source, drafted, tensors["final_norm"].values())
    return replace(contents, header_fields=[*contents.header_fields, *fields])


def _reshaped(name: str, raw: RawTensor) -> RawTensor:
    """The one row of a shared expert's router may be stored as a vector.

    The experts' biases have a row for each expert, and become one vector.
    """
    if name.endswith("_exps.bias"):
        return replace(raw, shape=(raw.shape[0] * raw.shape[1],), rows=raw.rows.reshape(1, -1))
    is_router = name.endswith("ffn_gate_inp_shexp.weight")
    return replace(raw, shape=(1, raw.shape[-1])) if is_router else raw


def _split(raw: RawTensor, decoder: Decoder, names: list[str]) -> dict[str, FileTensor]:
    if (axis := stacking_axis(names[0])) is None:
        return dict.fromkeys(names, file_tensor(raw))
    if axis == 0:
        return file_tensor(raw).split_rows(decoder, names)
    shape = (raw.shape[0], raw.shape[1] // len(names))
    parts = zip(names, np.hsplit(raw.rows, len(names)), strict=True)
    return {name: file_tensor(replace(raw, shape=shape, rows=rows)) for name, rows in parts}


def _split_experts(raw: RawTensor, decoder: Decoder, block: str) -> dict[str, FileTensor]:
    """Split a stack in which each expert has its rows of gate, and then those of up."""
    rows = np.arange(raw.shape[0]).reshape(decoder.common(MoE, "num_experts"), 2, -1)
    roles = enumerate(("gate", "up"))
    return {f"{block}.{r}": file_tensor(raw).select_rows(rows[:, i].ravel()) for i, r in roles}


def contents_from_header(
    keys: Metadata, rope_tables: RopeTables, tensors: Mapping[str, FileTensor], source: Source
) -> Contents:
    """Return the contents of a file with these metadata keys and tensors."""
    decoder, architecture = source.decoder, keys["general.architecture"]
    hparams = {key.removeprefix(f"{architecture}."): value for key, value in keys.items()}
    context = hparams["context_length"]
    arch = architecture_of(source)
    text_type = source.family.model_type
    wrappers = tuple(name for name, each in WRAPPERS.items() if each.text_type == text_type)
    deepstack = image_keys(source, arch).get(DEEPSTACK)
    fields = [
        HeaderField("general.architecture", architecture, arch.name, wrappers),
        *([HeaderField(DEEPSTACK, hparams.get(DEEPSTACK), deepstack)] if deepstack else []),
        HeaderField("context_length", context, decoder.context, header.allowed_contexts(source)),
        *_size_fields(hparams, decoder, arch),
        *_window_fields(hparams, decoder, arch),
        *_rope_fields(hparams, rope_tables, decoder, arch),
        *_text_fields(keys, source),
        *_vocabulary_fields(keys, source.tokenizer),
    ]
    templates = {
        match[1] or DEFAULT_TEMPLATE: text
        for key, text in keys.items()
        if (match := re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key))
    }
    return Contents(tensors, fields, context, templates).in_source_order(decoder, arch.interleaved)


def file_tensor(raw: RawTensor) -> FileTensor:
    if len(raw.shape) == 1:
        return plain_tensor(gguf.dequantize(raw.rows, raw.dtype)[0])
    dtype, bits = raw.dtype, int(re.findall(r"\d+", raw.dtype.name)[0])
    size = max(FileTensor.activation_group, gguf.GGML_QUANT_SIZES[dtype][0])
    return FileTensor(raw.shape, bits, lambda rows: gguf.dequantize(raw.rows[rows], dtype), size)


def _size_fields(hparams: Metadata, decoder: Decoder, arch: Architecture) -> Fields:
    heads, blocks = decoder.common(Attention, "heads"), len(decoder.blocks)
    scale = decoder.common(Attention, "scale")
    expected: dict[str, Any] = {"expert_count": 0, "attention.causal": True}
    expected |= {"attention.scale": scale, **size_keys(decoder), **scalar_keys(decoder, arch)}
    expected |= gemma4_keys(decoder, arch)
    has_draft = bool(hparams.get(draft.KEY))
    expected = draft.with_draft_keys(expected) if has_draft else expected
    head_size, period = decoder.hidden // heads, hparams.get("full_attention_interval", 4)
    if "attention_scale" not in arch.built_in:
        scale = decoder.common(Attention, "head_size") ** -0.5
    # These are llama.cpp's values for keys that a file leaves out.
    defaults = {
        **dict.fromkeys(("attention.key_length", "attention.value_length"), head_size),
        **dict.fromkeys(("residual_scale", "embedding_scale"), 1.0),
        "vocab_size": decoder.vocab,
        "expert_count": 0,
        "expert_feed_forward_length": hparams.get("feed_forward_length"),
        "attention.head_count_kv": heads,
        "attention.causal": True,
        "attention.scale": scale,
        "attention.recurrent_layers": default_pattern(arch, blocks, period) + [False] * has_draft,
    }
    skipped = ["context_length", "full_attention_interval"]
    if decoder.layers(MoE):  # other tools state the width that a dense layer would have
        skipped.append("feed_forward_length")
    for key, value in expected.items():
        if key not in skipped:
            yield HeaderField(key, hparams.get(key, defaults.get(key)), value)
    yield HeaderField("what llama.cpp cannot express", arch.mismatch(decoder), None)


def _window_fields(hparams: Metadata, decoder: Decoder, arch: Architecture) -> Fields:
    key, layers = "attention.sliding_window", decoder.layers(Attention)
    window, context = hparams.get(key), hparams["context_length"]
    if not arch.window_period:  # llama.cpp applies no sliding window in this architecture
        windows = {layer.window for layer in layers}
        yield from (header.window_field("llama.cpp", None, context, each) for each in windows)
        if window is not None:
            longest = None if None in windows else decoder.window
            yield header.window_field(key, window, decoder.context, longest)
        return
    pattern = hparams.get("attention.sliding_window_pattern", 0)
    if isinstance(pattern, int):
        pattern = default_pattern(arch, len(decoder.blocks), pattern)
    default = hparams.get("rope.freq_base", 10000.0) if arch.name == "gpt-oss" else 10000.0
    base = hparams.get("rope.freq_base_swa", default)
    for local, layer in dict.fromkeys(zip(pattern, layers, strict=False)):
        yield header.window_field(key, window if local else None, context, layer.window)
        if local:
            yield HeaderField("rope.freq_base_swa", base, layer.rope.base)


def _rope_fields(
    hparams: Metadata, tables: RopeTables, decoder: Decoder, arch: Architecture
) -> Fields:
    rope = arch.rope(decoder)
    ones = np.ones(rope.size // 2)
    size = hparams.get("rope.dimension_count", decoder.global_attention.head_size)
    yield HeaderField("rope.dimension_count", size, rope.size)
    yield HeaderField("rope.freq_base", hparams.get("rope.freq_base", 10000.0), rope.base)
    if rope.long_divisors:
        yield HeaderField(ORIGINAL_CONTEXT, hparams.get(ORIGINAL_CONTEXT), rope.short_context)
    kind = hparams.get("rope.scaling.type", "linear")
    yield HeaderField("rope.scaling.type", kind, "linear", ("none", "longrope", "yarn"))
    factor = hparams.get("rope.scaling.factor", hparams.get("rope.scale_linear")) or 1.0
    amplitude = hparams.get("rope.scaling.attn_factor", 1.0)
    divisor = 1.0 if kind == "none" else factor
    if kind == "yarn":
        original = hparams.get(ORIGINAL_CONTEXT, hparams["context_length"])
        divisor = np.array(yarn_divisors(rope, factor, original))
        amplitude *= yarn_amplitude(factor) / yarn_amplitude(factor, hparams.get(LOG_MULTIPLIER, 0))
    yield HeaderField("rope.scaling.attn_factor", amplitude, rope.amplitude)
    scalings = {"short": rope.divisors, "long": rope.long_divisors or rope.divisors}
    for length, divisors in scalings.items():
        table = tables.get("rope_freqs.weight", tables.get(f"rope_factors_{length}.weight", ones))
        yield HeaderField(f"RoPE's {length} factors", table * divisor, ones * (divisors or 1))


def _text_fields(keys: Metadata, source: Source) -> Fields:
    ids, settings = header.allowed_ids(source), header.allowed_sampling(source)
    allowed = {f"tokenizer.ggml.{key}_token_id": ids[f"{r}_token_id"] for key, r in ID_KEYS.items()}
    allowed |= {key: settings.get(name, ()) for name, key in SAMPLING_KEYS.items()}
    return header.optional_fields("", keys, allowed)


def _vocabulary_fields(keys: Metadata, tokenizer: Tokenizer) -> Fields:
    """Yield the tokenizer settings whose errors a few test texts could miss."""
    vocab = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
    allowed = {"clean_spaces": (False, tokenizer.cleans_up_spaces)}
    yield from header.optional_fields("", vocab, allowed)
    token_types = dict(enumerate(vocab.get("token_type", ())))
    for index, token in tokenizer.backend.get_added_tokens_decoder().items():
        if token.special:
            ordinary = token_types.get(index) == gguf.TokenType.NORMAL
            yield HeaderField(f"whether {token.content} is a normal token", ordinary, False)
    for name, known in PRE_TOKENIZERS.items():
        if vocab.get("pre") in known.values():
            yield HeaderField("the pre-tokenizer", name, tokenizer.pre_tokenizer_name)
    if tokenizer.pre_tokenizer_name:
        merges = map(" ".join, tokenizer.to_dict()["model"]["merges"])
        wrong = sum(a != b for a, b in zip_longest(vocab.get("merges", ()), merges))
        yield HeaderField("the number of merges out of place", wrong, 0)
