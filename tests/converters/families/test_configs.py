"""Test published configs, the variants of them that users make, and what is refused."""

import re

import pytest
import torch
from click.testing import CliRunner

from converters.checkpoint.source import describe
from converters.config import Config
from converters.errors import InputError
from converters.families import FAMILIES, multimodal
from converters.runtime.engine import EngineOptions
from fixtures.layouts import write_hollow_weights
from fixtures.sources import open_source
from pipelines import cli
from pipelines.planning.jobs import plan_job
from pipelines.recipe.reading import load_recipe
from pipelines.serving.replies import GenerationRequest, generate, load_generator
from pipelines.serving.sampling import SamplerOptions
from pipelines.store.fingerprint import network_text
from quantizers.model.layers import Attention
from tests.support.checkpoints import SHARED, edit, need_shared, read, write
from tests.support.engines import (
    FLOAT_TARGETS,
    build,
    engine_for,
    failed_checks,
    kld,
    oracle_logits,
    random_ids,
)
from tests.support.families import YARN, make_family

pytestmark = pytest.mark.usefixtures("no_children")

# This gives each config's family, and the number of parameters that transformers counts for it.
PUBLISHED = {
    "qwen2.5": ("qwen2", 7_615_616_512),
    "qwen3": ("qwen3", 4_022_468_096),
    "qwen3-moe": ("qwen3-moe", 30_532_122_624),
    "qwen3.5": ("qwen3.5", 752_393_024),
    "next/qwen3-vl": ("qwen3-vl", 4_022_468_096),
    "mistral": ("mistral", 7_241_732_096),
    "mistral-small": ("mistral", 23_572_403_200),
    "mixtral": ("mixtral", 46_702_792_704),
    "gemma2": ("gemma2", 2_614_341_888),
    "gemma3": ("gemma3", 3_880_263_168),
    "gemma4": ("gemma4", 4_628_569_379 + 34 * 256),  # we count one shared norm in every block
    "next/gemma4-26b-a4b": ("gemma4-moe", 25_233_141_790),
    "next/gemma4-31b-nvfp4": ("gemma4", 30_697_345_340),
    "next/qwen3.8-27b": ("qwen3.5", 26_895_998_464),
    "next/qwen3.5-35b-a3b": ("qwen3.5-moe", 34_660_610_688),
    "gpt-oss": ("gpt-oss", 20_914_757_184),
    "phi4": ("phi3", 14_659_507_200),
    "phi4-mini": ("phi3", 3_836_021_760),
    "granite": ("granite", 8_170_864_640),
    "variants/qwen2.5-0.5b": ("qwen2", 494_032_768),
    "variants/qwen3-0.6b": ("qwen3", 596_049_920),
    "variants/qwen3-32b-fp8": ("qwen3", 32_762_123_264),
    "variants/qwen3-30b-a3b-fp8": ("qwen3-moe", 30_532_122_624),
    "variants/mistral-7b-v0.1": ("mistral", 7_241_732_096),
    "variants/mistral-nemo": ("mistral", 12_247_782_400),
    "variants/gemma-3-1b-it": ("gemma3", 999_885_952),
    "variants/gemma-3-27b-it": ("gemma3", 27_009_346_304),
    "variants/granite-3.3-8b-fp8": ("granite", 8_170_864_640),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_plan(tmp_path, name):
    """A small tokenizer replaces the published one, which some of these folders lack."""
    need_shared()
    make_family(tmp_path, "gemma4" if "gemma4" in name else "glm4")
    config = read(SHARED / name / "config.json")
    write(
        tmp_path / "config.json",
        config | ({"quantization_config": None} if "nvfp4" in name else {}),
    )
    write_hollow_weights(tmp_path)
    source = open_source(tmp_path, "published")
    assert (source.family.name, source.decoder.parameters) == PUBLISHED[name]
    kinds = ["gguf"] if name in ("gemma4", "next/gemma4-26b-a4b", "gpt-oss") else FLOAT_TARGETS
    targets = {kind: {"format": kind, "size": "5bpw"} for kind in kinds}
    _, recipe = load_recipe({"source": str(tmp_path), "targets": targets}, None, {})
    for kind, target in recipe.targets.items():
        least = plan_job(source, kind, target, text_given=False).file.choices.min_bytes
        assert {"gguf": 1.5, "onnx": 2}.get(kind, 2.5) < 8 * least / source.decoder.parameters < 4.8


def test_gemma3_takes_the_defaults_of_transformers():
    need_shared()
    _, decoder = describe(Config("4B", read(SHARED / "gemma3" / "config.json")))
    layers = decoder.layers(Attention)
    local, full = layers[0], layers[5]
    assert [i for i, layer in enumerate(layers) if not layer.window] == [5, 11, 17, 23, 29]
    assert (local.window, local.rope.base, local.rope.divisors) == (1024, 1e4, None)
    assert (full.rope.base, full.rope.linear_factor, full.scale) == (1e6, 8, 1 / 16)
    assert (decoder.context, decoder.tied, decoder.logit_cap) == (131072, True, None)


RAMP = YARN | {"beta_fast": 4.0, "beta_slow": 2.0, "truncate": False}
SLIDING = {"use_sliding_window": True, "max_window_layers": 1, "rope_scaling": None}
BY_LAYER_TYPE = {
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
LAST_SLIDES = ["full_attention", "sliding_attention"]
AS_27B = {"query_pre_attn_scalar": 16, "intermediate_size": 32}
# This gives each variant's family, its config keys, and the feature that GGUF refuses, if any.
VARIANTS = {
    "yarn-ramp": ("llama", {"rope_scaling": RAMP}, None),
    "yarn-ramp-with-no-table": ("qwen3", {"rope_scaling": RAMP}, "per-frequency RoPE scaling"),
    "yarn-amplitude": ("qwen3", {"rope_scaling": YARN | {"attention_factor": 0.7}}, None),
    "yarn-mscale": ("llama", {"rope_scaling": YARN | {"mscale": 4.0, "mscale_all_dim": 1.0}}, None),
    "qwen-window": ("qwen2", SLIDING, None),
    "qwen3-biases": ("qwen3", {"attention_bias": True}, "o_bias"),
    "gemma-pattern": ("gemma2", {"layer_types": LAST_SLIDES}, None),
    "gemma-scale": ("gemma2", {"query_pre_attn_scalar": 16}, "query_pre_attn_scalar"),
    "gemma-untied": ("gemma2", {"tie_word_embeddings": False}, "untied head"),
    "gemma-saved-again": ("gemma3", {"rope_parameters": BY_LAYER_TYPE, "rope_scaling": None}, None),
    "smollm3-pattern": ("smollm3", {"no_rope_layers": [1, 0, 1, 1]}, "no_rope_layers"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_matches_transformers_or_is_refused(tmp_path, variant):
    family, changes, unsupported = VARIANTS[variant]
    oracle, ids = make_family(tmp_path / "source", family, **changes), random_ids(100)
    targets = dict(FLOAT_TARGETS)
    if unsupported:
        with pytest.raises(InputError, match=f"model's {unsupported}. Choose onnx or openvino.$"):
            build(tmp_path / "source", tmp_path, {"gguf": targets.pop("gguf")})
    validation = {"samples": 1, "context": 24, "engine_precision": "f32"}
    records = build(tmp_path / "source", tmp_path, targets, validate=True, validation=validation)
    for kind, record in records["targets"].items():
        prompt = (
            ids[:24] if (variant, kind) == ("qwen-window", "gguf") else ids
        )  # the declared context
        found = engine_for(tmp_path / kind).score(prompt.tolist())
        assert failed_checks(record) == {}
        assert kld(oracle_logits(oracle, prompt), found) < 1e-4


@pytest.mark.parametrize(("family", "blocks"), [("gemma2", 46), ("gemma3", 62)])
def test_llama_cpp_scales_the_scores_of_a_27b_by_its_width(tmp_path, family, blocks):
    oracle = make_family(tmp_path / "source", family, num_hidden_layers=blocks, **AS_27B)
    build(tmp_path / "source", tmp_path, {"gguf": {"format": "gguf", "type": "f32"}})
    ids = random_ids(40)
    assert kld(oracle_logits(oracle, ids), engine_for(tmp_path / "gguf").score(ids.tolist())) < 1e-3


def test_yarn_added_by_hand_lengthens_the_context(tmp_path):
    make_family(tmp_path, "qwen2", max_position_embeddings=64)
    assert open_source(tmp_path, "tiny").decoder.context == 256


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3-moe", {"num_experts_per_tok": 7}, "num_experts_per_tok must be .* up to 6"),
        ("qwen3-moe", {"num_experts": 5000}, "up to 1,024"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types must be a list of 2"),
        ("gemma3", {"rope_parameters": {"full_attention": 3}}, "must be an object"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("smollm3", {"no_rope_layers": [0] * 4}, "0 channels"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "do not divide"),
        ("granite", {"logits_scaling": "16"}, "logits_scaling must be a positive number"),
    ],
)
def test_an_unsupported_config_is_refused(tmp_path, family, changes, message):
    make_family(tmp_path, family)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path, "tiny")


NEAR = {"Qwen3-MoE": "qwen3_moe", "qwen3.5": "qwen3_5", "gemma_4": "gemma4"}
NEAR |= dict.fromkeys(("qwen2_moe", "lfm3", "lfm2_moe", "gemma5", "falcon", "granitemoehybrid"))


@pytest.mark.parametrize("model_type", NEAR)
def test_an_unknown_type_gets_all_the_known_ones_and_a_near_one_if_any(model_type):
    with pytest.raises(InputError) as error:
        describe(Config("config.json", {"model_type": model_type}))
    before, _, listed = str(error.value).partition("one of: ")
    assert re.findall(r"near (\w+)", before) == list(filter(None, [NEAR[model_type]]))
    expected = {*(family.model_type for family in FAMILIES.values()), *multimodal.WRAPPERS}
    assert set(listed.removesuffix(".").split(", ")) == expected


def test_init_names_the_formats_that_hold_a_family(tmp_path):
    make_family(tmp_path / "source", "lfm2")
    arguments = ["init", str(tmp_path / "source"), "--output", str(tmp_path / "recipe.yaml")]
    assert "# No onnx:" in CliRunner().invoke(cli.commands, arguments).output
    assert list(load_recipe(tmp_path / "recipe.yaml", None, {})[1].targets) == ["gguf"]


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_a_second_turn_of_chat_does_not_reuse_a_cache_that_is_gone(tmp_path, family):
    """Neither a recurrent state nor keys that have left the sliding window can be rewound."""
    oracle = make_family(tmp_path / "source", family, max_position_embeddings=2048)
    build(tmp_path / "source", tmp_path, {"gguf": {"format": "gguf", "type": "f32"}})
    generator = load_generator(tmp_path / "gguf", EngineOptions(max_length=2048, threads=1))
    first = random_ids(1200).tolist()
    for prompt in (first, first[:40] + first[-5:]):
        generate(
            generator,
            GenerationRequest(prompt, SamplerOptions(temperature=0), max_tokens=1),
            len,
            bool,
        )
    expected = oracle_logits(oracle, torch.tensor([*prompt, 7]))[-1]
    assert kld(expected, generator.engine.step(7)) < 1e-4


def test_the_text_behind_a_fingerprint_is_fixed(tmp_path):
    make_family(tmp_path, "qwen3-moe", num_hidden_layers=1)
    assert network_text(open_source(tmp_path, "tiny").decoder).endswith(
        "window=None)(vocab=520, context=256, blocks=((hidden=64, epsilon=1e-05, heads=4, "
        "kv_heads=2, head_size=32, rope=(base=10000.0, size=32), ffn=64, qk_norm=True, "
        "experts=(count=6, used=3))))"
    )
