"""Run QK norms, soft caps, experts and blocks that differ on the plugin and openvino-genai."""

from collections import Counter
from dataclasses import replace

import openvino as ov
import openvino_genai
import pytest
import torch

from converters.errors import InputError
from converters.openvino import MODEL_FILE, OpenVinoTarget
from converters.openvino.choices import choices
from converters.openvino.contents import read_contents
from converters.openvino.engine import model_inputs
from converters.openvino.plan import matmul_names
from converters.openvino.writer import write_configs, write_model
from fixtures.sources import open_source
from quantizers.model.decoder import map_layers
from quantizers.model.layers import GatedDeltaNet, Layer
from quantizers.model.rope import Rope
from tests.converters.openvino.test_openvino import runtime_nodes
from tests.support.engines import build, failed_checks, kld, oracle_logits, random_ids
from tests.support.families import make_family

pytestmark = pytest.mark.usefixtures("no_children")
IDS = random_ids(100)
MIX = OpenVinoTarget(format="openvino", size="9bpw")


def write_floats(folder, source, decoder):
    """Write a float model without its tokenizer, which would take longer than the rest."""

    def tensors(name):
        return torch.cat([source.weight(each) for each in source.decoder.slices_of(name)])

    folder.mkdir()
    write_model(folder / MODEL_FILE, decoder, tensors, matmul_names(source, MIX), compressed=True)
    write_configs(folder, source)


def wrong_header_fields(folder, source):
    return [field.name for field in read_contents(folder, source).header_fields if not field.holds]


@pytest.mark.parametrize(
    ("family", "changes", "fused"),
    [
        ("gemma2", {}, (0, 4, 9, 0)),
        ("gemma3", {}, (2, 4, 13, 0)),
        ("granite", {}, (2, 4, 5, 0)),
        ("granite-moe", {}, (2, 4, 5, 6)),
        ("smollm3", {}, (4, 6, 9, 0)),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, (2, 4, 5, 0)),
        ("qwen3-moe", {"norm_topk_prob": False}, (2, 4, 9, 6)),
        ("qwen3.5-moe", {"num_experts_per_tok": 4}, (1, 2, 11, 9)),
        ("gemma4", {}, (2, 4, 15, 0)),
        ("ministral3", {}, (2, 4, 5, 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layers_are_fused_and_the_pipeline_matches_transformers(tmp_path, family, changes, fused):
    oracle, folder = make_family(tmp_path / "source", family, **changes), tmp_path / "t"
    source = open_source(tmp_path / "source", "tiny")
    write_floats(folder, source, source.decoder)
    assert wrong_header_fields(folder, source) == []
    kinds = Counter(kind for kind, _ in runtime_nodes(folder))
    fused_ops = ("ScaledDotProductAttention", "RoPE", "RMS", "GatherMatmul")
    assert tuple(kinds[op] for op in fused_ops) == fused
    assert kinds["GatedDeltaNet"] == len(source.decoder.layers(GatedDeltaNet))

    hints = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    # If paged attention is requested, the pipeline cannot silently fall back. It has no soft cap.
    hints |= {} if family == "gemma2" else {"ATTENTION_BACKEND": "PA"}
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", **hints)
    result = pipeline.generate(ov.Tensor(IDS[None].numpy()), max_new_tokens=24, ignore_eos=True)
    (reply,) = result.tokens
    expected = oracle_logits(oracle, torch.tensor([*IDS, *reply]))
    assert expected[len(IDS) - 1 : -1].argmax(-1).tolist() == reply

    by_default = ov.Core().compile_model(folder / MODEL_FILE, "CPU")
    assert kld(expected[: len(IDS)], by_default(model_inputs(IDS.tolist(), 0))[0][0]) < 0.005


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma2",
        "gemma3",
        "gemma4",
        "granite",
        "smollm3",
        "qwen3-moe",
        "qwen3.5-moe",
        "phi3",
        "glm4",
    ],
)
def test_planned_bytes_are_a_close_bound(tmp_path, family):
    make_family(tmp_path / "source", family, num_hidden_layers=12, layer_types=None)
    source = open_source(tmp_path / "source", "tiny")
    write_floats(tmp_path / "t", source, source.decoder)
    size = sum(path.stat().st_size for path in (tmp_path / "t").glob("openvino_model.*"))
    planned = choices(source.decoder, MIX, matmul_names(source, MIX)).max_bytes
    assert size <= planned < 1.06 * size


@pytest.mark.parametrize(
    ("options", "stacks"),
    [
        ({"type": "int8"}, {"i8"}),
        ({"type": "int4", "symmetric": False, "ratio": 0.5}, {"u4", "u8"}),
        ({"type": "int4", "method": "nncf", "awq": True}, {"i4"}),
    ],
)
def test_only_the_chosen_experts_are_computed_from_their_codes(tmp_path, options, stacks):
    make_family(tmp_path / "source", "mixtral")
    target = {"format": "openvino", "method": "rtn", **options}
    record = build(tmp_path / "source", tmp_path, {"t": target}, validate=True)["targets"]["t"]
    assert failed_checks(record) == {}
    gathered = [node for kind, node in runtime_nodes(tmp_path / "t") if kind == "GatherMatmul"]
    assert len(gathered) == 6
    assert {node.get_input_element_type(1).get_type_name() for node in gathered} == stacks
    source = open_source(tmp_path / "source", "tiny")
    router = read_contents(tmp_path / "t", source).tensors["1.router"]
    assert torch.equal(router.values(), source.weight("1.router"))


def test_experts_that_the_plugin_does_not_recognise_are_refused(tmp_path):
    make_family(tmp_path / "source", "mixtral", hidden_act="relu")
    with pytest.raises(InputError, match=r"openvino cannot hold .*experts with relu"):
        build(tmp_path / "source", tmp_path, {"t": {"format": "openvino", "type": "int8"}})


@pytest.mark.parametrize(
    ("family", "block", "fault", "field"),
    [
        ("gemma3", 0, {"window": None}, "block 0: paged attention"),
        ("gemma3", 1, {"window": 24}, "block 1: paged attention"),
        ("gemma3", 1, {"rope": Rope(100.0, 32)}, "block 1: RoPE's frequencies"),
        ("gemma3", 1, {"activation": "silu"}, "the activation"),
        ("gemma3", None, {"embedding_scale": 1.0}, "the embedding's scale"),
        ("gemma2", 0, {"window": 25}, "block 0: the mask"),
        ("gemma2", 1, {"score_cap": 4.0}, "block 1: attention's softcap"),
        ("gemma2", 1, {"attention_scale": 0.5}, "block 1: attention's scale"),
        ("gemma2", None, {"logit_cap": None}, "the logits' softcap"),
        ("granite", 1, {"attention_scale": None}, "block 1: attention's scale"),
        ("granite", 1, {"residual_scale": 1.0}, "block 1: the residual scale"),
        ("granite", None, {"logit_divisor": 1.0}, "the logits' scale"),
        ("smollm3", 3, {"rope": Rope(5e6, 16)}, "uses RoPE"),
        ("mixtral", 1, {"top_k": 1}, "the experts per token"),
        ("mixtral", 1, {"raw_routing_weights": True}, "routing weights are unnormalized"),
    ],
)
def test_a_fault_in_one_block_is_named(tmp_path, family, block, fault, field):
    make_family(tmp_path / "source", family)
    source = open_source(tmp_path / "source", "tiny")
    if block is None:
        wrong = replace(source.decoder, **fault)
    else:

        def with_fault(layer):
            return replace(layer, **{key: v for key, v in fault.items() if hasattr(layer, key)})

        wrong = map_layers(
            source.decoder, Layer, with_fault, (index == block for index in range(4))
        )
    write_floats(tmp_path / "t", source, wrong)
    failed = wrong_header_fields(tmp_path / "t", source)
    assert failed and all(field in name for name in failed)
