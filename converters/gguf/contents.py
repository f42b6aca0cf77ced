"""Reading back a GGUF file, as llama.cpp understands it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from converters.checkpoint.source import Source
from converters.families.rope import yarn_amplitude, yarn_divisors
from converters.gguf.architectures import Architecture, architecture_of
from converters.gguf.network import scalar_keys, size_keys, usual_pattern
from converters.gguf.plan import file_tensors
from converters.gguf.reader import RawTensor, read_gguf
from converters.gguf.vocabulary import PRE_TOKENIZERS
from converters.gguf.writer import SAMPLING_KEYS
from converters.readback import header
from converters.readback.contents import (
    DEFAULT_TEMPLATE,
    Contents,
    FileTensor,
    in_source_order,
    plain_tensor,
    split_rows,
)
from converters.readback.header import Claim
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder
from quantizers.model.layers.attention import Attention
from quantizers.model.layers.moe import MoE

ROPE_TABLES = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# llama.cpp's converter may join these.
MERGED = {"attn_qkv_gate.weight": ("qkv", "z"), "ssm_beta_alpha.weight": ("beta", "alpha")}
ID_KEYS = {"bos": "bos", "eos": "eos", "eot": "eos", "eom": "eos"}
ID_KEYS |= {"unknown": "unk", "padding": "pad"}


def read_contents(path: Path, source: Source) -> Contents:
    keys, stored = read_gguf(path)
    decoder, tensors = source.decoder, dict[str, FileTensor]()
    names = {"output.weight": ["head"]} | file_tensors(source)
    for index in range(len(decoder.blocks)):
        names |= {
            f"blk.{index}.{n}": [f"{index}.{p}" for p in parts] for n, parts in MERGED.items()
        }
    for name, raw in stored.items():
        if name.endswith("ffn_gate_inp_shexp.weight"):  # its one row may be stored as a vector
            raw = replace(raw, shape=(1, raw.shape[-1]))
        if name not in ROPE_TABLES:
            tensors |= split_rows(decoder, names.get(name, [name]), file_tensor(raw))
    tensors.setdefault("head", tensors["embedding"])
    tables = {
        name: file_tensor(stored[name]).values().numpy() for name in stored.keys() & ROPE_TABLES
    }
    return described(keys, tables, tensors, source)


def described(
    keys: Mapping[str, Any],
    rope_tables: Mapping[str, np.ndarray],
    tensors: Mapping[str, FileTensor],
    source: Source,
) -> Contents:
    decoder, architecture = source.decoder, keys["general.architecture"]
    own = {key.removeprefix(f"{architecture}."): value for key, value in keys.items()}
    context = own["context_length"]
    graph = architecture_of(source)
    claims = [
        Claim("general.architecture", architecture, (graph.name, source.family.wrapper)),
        Claim("context_length", context, header.allowed_contexts(source)),
        *_size_claims(own, decoder, graph),
        *_window_claims(own, decoder, graph),
        *_rope_claims(own, rope_tables, decoder),
        *_text_claims(keys, source),
        *_vocabulary_claims(keys, source.tokenizer),
    ]
    templates = {
        found[1] or DEFAULT_TEMPLATE: text
        for key, text in keys.items()
        if (found := re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key))
    }
    ordered = in_source_order(decoder, tensors, graph.interleaved)
    return Contents(ordered, claims, context, templates)


def file_tensor(raw: RawTensor) -> FileTensor:
    if len(raw.shape) == 1:
        return plain_tensor(gguf.dequantize(raw.rows, raw.kind)[0])
    bits = int(re.findall(r"\d+", raw.kind.name)[0])
    run = max(FileTensor.run, gguf.GGML_QUANT_SIZES[raw.kind][0])
    return FileTensor(raw.shape, bits, lambda rows: gguf.dequantize(raw.rows[rows], raw.kind), run)


def _claims(own: Mapping[str, Any], values: Mapping[str, tuple[Any, Any]]) -> Iterator[Claim]:
    """`values` has llama.cpp's default for each key, and then the source's value."""
    return (Claim(key, own.get(key, usual), (right,)) for key, (usual, right) in values.items())


def _size_claims(own: Mapping[str, Any], decoder: Decoder, graph: Architecture) -> Iterator[Claim]:
    heads, blocks = decoder.common(Attention, "heads"), len(decoder.blocks)
    scale = decoder.common(Attention, "scale")
    right: dict[str, Any] = {"expert_count": 0, "attention.causal": True}
    right |= {"attention.scale": scale, **size_keys(decoder), **scalar_keys(decoder, graph)}
    head_size, period = decoder.hidden // heads, own.get("full_attention_interval", 4)
    if "attention_scale" not in graph.built_in:
        scale = decoder.common(Attention, "head_size") ** -0.5
    usual = {
        **dict.fromkeys(("attention.key_length", "attention.value_length"), head_size),
        **dict.fromkeys(("residual_scale", "embedding_scale"), 1.0),
        "vocab_size": decoder.vocab,
        "expert_count": 0,
        "expert_feed_forward_length": own.get("feed_forward_length"),
        "attention.head_count_kv": heads,
        "attention.causal": True,
        "attention.scale": scale,
        "attention.recurrent_layers": usual_pattern(graph, blocks, period),
    }
    # Beside experts, other tools state the width that a dense layer would have.
    unsaid = ["context_length", "rope.dimension_sections", "full_attention_interval"]
    unsaid += ["feed_forward_length"] * bool(decoder.layers(MoE))
    yield from _claims(own, {k: (usual.get(k), v) for k, v in right.items() if k not in unsaid})
    yield Claim("what llama.cpp cannot express", graph.mismatch(decoder), (None,))


def _window_claims(own: Mapping[str, Any], decoder: Decoder, graph: Architecture) -> list[Claim]:
    window, context = own.get("attention.sliding_window"), own["context_length"]
    layers = decoder.layers(Attention)
    if not graph.window_period:
        windows = {layer.window for layer in layers}
        claims = [header.reach_claim("llama.cpp", None, context, each) for each in windows]
        if window is not None:
            key = "attention.sliding_window"
            longest = None if None in windows else decoder.window
            claims.append(header.reach_claim(key, window, decoder.context, longest))
        return claims
    pattern = own.get("attention.sliding_window_pattern", 0)
    if isinstance(pattern, int):
        pattern = usual_pattern(graph, len(decoder.blocks), pattern)
    base = own.get("rope.freq_base_swa", 10000.0)
    claims = []
    for local, layer in dict.fromkeys(zip(pattern, layers, strict=False)):
        name = "attention.sliding_window"
        claims.append(header.reach_claim(name, window if local else None, context, layer.window))
        claims += [Claim("rope.freq_base_swa", base, (layer.rope.base,))] * bool(local)
    return claims


def _rope_claims(
    own: Mapping[str, Any], tables: Mapping[str, np.ndarray], decoder: Decoder
) -> Iterator[Claim]:
    rope, ones = decoder.global_rope, np.ones(decoder.global_rope.size // 2)
    values: dict[str, tuple[Any, Any]] = {
        "rope.dimension_count": (decoder.common(Attention, "head_size"), rope.size),
        "rope.freq_base": (10000.0, rope.base),
    }
    if rope.long_divisors:
        values["rope.scaling.original_context_length"] = (None, rope.short_context)
    yield from _claims(own, values)
    kind = own.get("rope.scaling.type", "linear")
    yield Claim("rope.scaling.type", kind, ("linear", "none", "longrope", "yarn"))
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1.0
    amplitude, slowing = own.get("rope.scaling.attn_factor", 1.0), 1.0 if kind == "none" else factor
    if kind == "yarn":
        original = own.get("rope.scaling.original_context_length", own["context_length"])
        slowing = np.array(yarn_divisors(rope, factor, original))
        amplitude *= yarn_amplitude(factor)
    yield Claim("rope.scaling.attn_factor", amplitude, (rope.amplitude,))
    scalings = {"short": rope.divisors, "long": rope.long_divisors or rope.divisors}
    for which, divisors in scalings.items():
        table = tables.get("rope_freqs.weight", tables.get(f"rope_factors_{which}.weight", ones))
        yield Claim(f"RoPE's scaling of {which} texts", table * slowing, (ones * (divisors or 1),))


def _text_claims(keys: Mapping[str, Any], source: Source) -> Iterator[Claim]:
    ids, settings = header.allowed_ids(source), header.allowed_sampling(source)
    allowed = {f"tokenizer.ggml.{key}_token_id": ids[f"{r}_token_id"] for key, r in ID_KEYS.items()}
    allowed |= {key: settings.get(name, ()) for name, key in SAMPLING_KEYS.items()}
    return header.stated_claims("", keys, allowed)


def _vocabulary_claims(keys: Mapping[str, Any], tokenizer: Tokenizer) -> Iterator[Claim]:
    """What running the engine's tokenizer on a few texts could miss."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
    yield from header.stated_claims("", own, {"clean_spaces": (False, tokenizer.tidies)})
    kinds = dict(enumerate(own.get("token_type", ())))
    for index, token in tokenizer.codec.get_added_tokens_decoder().items():
        if token.special:
            ordinary = kinds.get(index) == gguf.TokenType.NORMAL
            yield Claim(f"the type of {token.content} is an ordinary token's", ordinary, (False,))
    for rule, names in PRE_TOKENIZERS.items():
        if own.get("pre") in names.values():
            yield Claim("the rule for splitting text", rule, (tokenizer.rule,))
    if tokenizer.rule:
        merges = map(" ".join, tokenizer.spec()["model"]["merges"])
        wrong = sum(a != b for a, b in zip_longest(own.get("merges", ()), merges))
        yield Claim("the number of merges out of place", wrong, (0,))
