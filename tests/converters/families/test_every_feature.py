"""Compare each family with transformers in each format, with all of its features turned on."""

from dataclasses import MISSING, fields, replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import linear

from converters.checkpoint.source import describe
from converters.config import read_config
from converters.errors import InputError
from fixtures.faults import FOUR_BIT_TYPES
from fixtures.sources import open_source
from quantizers.model.decoder import map_layers, with_layers
from quantizers.model.forward import final_states, logits
from quantizers.model.layers import Attention, MoE
from quantizers.model.names import role_of, unsliced
from quantizers.model.sampling import sample
from tests.support.engines import (
    FLOAT_TARGETS,
    build,
    engine_for,
    failed_checks,
    kld,
    oracle_logits,
    random_ids,
)
from tests.support.families import CONFIGS, make_family

pytestmark = pytest.mark.usefixtures("no_children")
MAX_KLD = 1e-4
IDS = random_ids(100)
GGUF_ONLY = ("gemma4-e2b", "gemma4-moe", "gpt-oss", "lfm2")
PAIRS = [
    (f, kind) for f in CONFIGS for kind in FLOAT_TARGETS if kind == "gguf" or f not in GGUF_ONLY
]


def our_logits(decoder, weights):
    return logits(decoder, weights, final_states(decoder, weights, IDS[None], lambda: None))[0]


@pytest.mark.parametrize("family", CONFIGS)
def test_our_forward_pass_and_sampler_match_transformers(tmp_path, family):
    oracle, source = make_family(tmp_path, family), open_source(tmp_path, "tiny")
    assert source.family.name == family.removesuffix("-e2b")
    assert kld(oracle_logits(oracle, IDS), our_logits(source.decoder, source.weight)) < 1e-9
    greedy, random = [([5], 1e-6)], torch.Generator()
    (ids,) = sample(source.decoder, source.weight, greedy, 80, 520, random, torch.float32, int)
    assert torch.equal(oracle_logits(oracle, ids)[:-1].argmax(-1), ids[1:])


# A model without one of these would have other tensors.
RESHAPING = ("shared_expert", "output_gate", "k_eq_v", "reuses_kv", "shares_kv")
# These tensors have no effect at these values.
PLAIN_WEIGHTS = {"router_scale": 1, "expert_scale": 1, "sum_norm": 1, "per_layer_norm_weight": 1}
PLAIN_WEIGHTS |= {"per_layer_embedding": 0, "per_layer_in": 0}
PLAIN_WEIGHTS |= {"router_bias": 0, "gate_bias": 0, "up_bias": 0, "down_bias": 0}


def with_constant(weights, role, name):
    tensor = weights(name)
    chosen = role_of(unsliced(name)) == role
    return torch.full_like(tensor, PLAIN_WEIGHTS[role]) if chosen else tensor


def ablations(source):
    """Yield the name of each feature of the model, with a decoder and weights that lack it."""
    decoder, weights = source.decoder, source.weight
    for key in ("embedding_scale", "logit_divisor", "logit_cap"):
        if getattr(decoder, key) != (default := getattr(type(decoder), key)):
            yield key, replace(decoder, **{key: default}), weights
    for layer in set(decoder.all_layers):
        for key in fields(layer):
            value = getattr(layer, key.name)
            reshapes = key.name in RESHAPING
            default_scale = key.name == "attention_scale" and value == layer.head_size**-0.5
            needed = key.name == "post_norm" and not layer.pre_norm
            if key.default not in (MISSING, value) and not (reshapes or default_scale or needed):
                changed = with_layers(decoder, type(layer), **{key.name: key.default})
                yield key.name, changed, weights

    def with_rope(**changes):
        return map_layers(decoder, Attention, lambda a: replace(a, rope=replace(a.rope, **changes)))

    plain = {"divisors": None, "amplitude": 1.0, "interleaved": False}
    for key, default in (plain | {"size": decoder.global_attention.head_size}).items():
        if getattr(decoder.global_rope, key) != default:
            yield key, with_rope(**{key: default}), weights
    if len({each.rope for each in decoder.layers(Attention)}) > 1:
        alike = len({each.head_size for each in decoder.layers(Attention)}) == 1
        shared = with_layers(decoder, Attention, rope=decoder.global_rope)
        yield (
            "rope by block",
            shared if alike else with_rope(base=decoder.global_rope.base),
            weights,
        )
    for role in {role_of(name) for name in decoder.shapes()} & {*PLAIN_WEIGHTS}:
        yield role, decoder, partial(with_constant, weights, role)
    for layer in set(decoder.layers(MoE)):
        yield "top_k", with_layers(decoder, MoE, top_k=1), weights
        if not layer.post_norm:  # which would undo any common factor
            yield "routing", with_layers(decoder, MoE, raw_routing_weights=True), weights
    for role in source.family.rewrites:
        if any(name.endswith(role) for name in decoder.shapes()):
            others = {
                key: rewrite for key, rewrite in source.family.rewrites.items() if key != role
            }
            family = replace(source.family, rewrites=others)
            yield role, decoder, replace(source, family=family).weight


@pytest.mark.parametrize("family", CONFIGS)
def test_leaving_out_any_feature_changes_the_logits(tmp_path, family):
    expected = oracle_logits(make_family(tmp_path, family), IDS)
    ablated = list(ablations(open_source(tmp_path, "tiny")))
    assert ablated
    assert [what for what, *model in ablated if kld(expected, our_logits(*model)) < 1e-3] == []


def clearly_routed_ids(oracle):
    """Return ids with no near tie in a router, where float16 may choose the other expert."""
    keys = ("num_experts_per_tok", "top_k_experts")
    if not (top_k := max(getattr(oracle.config, key, None) or 0 for key in keys)):
        return IDS
    ids, logits = IDS, []
    for name, router in oracle.named_modules():  # GraniteMoE does not return its router's logits.
        if name.endswith((".gate", ".router", ".router.proj")) and not hasattr(router, "proj"):
            router.register_forward_pre_hook(
                lambda module, x: logits.append(linear(x[0].flatten(0, -2), *module.parameters()))
            )
    for seed in range(2, 1000):
        logits.clear()
        with torch.no_grad():
            oracle(ids[None])
        scores = torch.stack(logits).topk(top_k + 1).values
        if not (tied := (scores[..., -2] - scores[..., -1] < 0.005).any(0)).any():
            return ids
        ids = torch.where(tied, random_ids(len(ids), seed=seed), ids)
    pytest.fail("every text has a tie")


@pytest.mark.parametrize(("family", "kind"), PAIRS)
def test_a_float_file_matches_transformers_and_a_quantized_one_passes(tmp_path, family, kind):
    oracle = make_family(tmp_path / "source", family)
    quantized = {
        m: {"format": kind, "type": FOUR_BIT_TYPES[kind], "method": m} for m in ("gptq", "rtn")
    }
    sections = {"calibration": {"samples": 16, "context": 64}}
    sections["validation"] = {"samples": 4, "context": 64, "engine_precision": "f32"}
    targets = {"float": FLOAT_TARGETS[kind], **quantized}
    records = build(tmp_path / "source", tmp_path, targets, validate=True, **sections)["targets"]
    assert [failed_checks(record) for record in records.values()] == [{}] * 3
    assert records["gptq"]["kld"] < records["rtn"]["kld"]

    # llama.cpp has no window for Mistral, so that file's context is no longer than it.
    ids = IDS[:72] if (family, kind) == ("mistral", "gguf") else clearly_routed_ids(oracle)
    expected, engine = oracle_logits(oracle, ids), engine_for(tmp_path / "float")
    assert kld(expected, engine.score(ids.tolist())) < MAX_KLD
    engine.score(ids[:1].tolist())
    assert kld(expected[1:], np.stack([engine.step(token) for token in ids[1:].tolist()])) < MAX_KLD

    if kind != "gguf":
        source = open_source(tmp_path / "source", "tiny")
        assert describe(read_config(tmp_path / "float"))[1] == source.decoder
        config = transformers.AutoConfig.from_pretrained(tmp_path / "float")
        rebuilt = getattr(transformers, config.architectures[0])._from_config(
            config, attn_implementation="eager"
        )
        state = oracle.state_dict().items()
        rebuilt.load_state_dict(
            {n.replace("language_model.", ""): t for n, t in state if ".visual." not in n}
        )
        assert kld(expected, oracle_logits(rebuilt.eval(), ids)) < 1e-9


SIZED = ("gemma3", "qwen3-moe", "qwen3.5-moe", "gemma4-e2b", "gemma4-moe", "gpt-oss")


@pytest.mark.parametrize(("family", "kind"), [p for p in PAIRS if p[0] in SIZED])
@pytest.mark.slow
def test_a_size_is_met_and_awq_passes(tmp_path, family, kind):
    widths = ("moe_intermediate_size", "shared_expert_intermediate_size")
    make_family(tmp_path / "source", family, intermediate_size=512, **dict.fromkeys(widths, 256))
    size = {"gguf": "6bpw", "onnx": "7bpw", "openvino": "12.5bpw"}[kind]
    awq = {"format": kind, "type": FOUR_BIT_TYPES[kind], "method": "awq"}
    targets = {"awq": awq, "size": {"format": kind, "size": size}}
    records = build(tmp_path / "source", tmp_path, targets, validate=True)["targets"]
    assert [failed_checks(record) for record in records.values()] == [{}] * 2
    assert len(set(records["size"]["tensors"].values())) > 1


@pytest.mark.parametrize("kind", ["onnx", "openvino"])
def test_a_refusal_names_the_formats_that_hold_the_family(tmp_path, kind):
    make_family(tmp_path / "source", "lfm2")
    with pytest.raises(InputError, match=rf"{kind} cannot hold .*ShortConv.*\. Choose gguf\.$"):
        build(tmp_path / "source", tmp_path / "out", {"t": FLOAT_TARGETS[kind]})
