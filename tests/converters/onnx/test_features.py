"""Test ONNX's experts, GPU graphs and read-back on the families other than Llama."""

import shutil

import onnx
import pytest
import torch

from converters.errors import InputError
from converters.onnx import OnnxTarget, weights
from converters.onnx.constants import attributes
from converters.onnx.converter import OnnxConverter
from fixtures.sources import open_source
from pipelines.planning.jobs import plan_job
from pipelines.validation.fidelity.inspection import Replay, inspect, shape_errors
from tests.converters.onnx.test_gpu_graphs import operators, run_builder
from tests.support.checkpoints import read, write
from tests.support.engines import build, engine_for, kld, oracle_logits, random_ids
from tests.support.families import make_family

pytestmark = pytest.mark.usefixtures("no_children")
INT4 = {"format": "onnx", "type": "int4", "method": "rtn"}
IDS = random_ids(48)


def plan_file(folder, **keys):
    target = OnnxTarget(format="onnx", **keys)
    return plan_job(open_source(folder, "tiny"), "t", target, text_given=False).file


def find_faults(folder, source):
    """Name the header fields and the tensors that differ from the source's."""
    source = open_source(source, "tiny")
    contents = OnnxConverter().contents(folder, source)
    assert not list(shape_errors(source.decoder, contents))
    found = [claim.name for claim in contents.header_fields if not claim.holds]
    for _, comparison in inspect(source, contents, [], int).comparisons:
        found += [
            name for name, error in (comparison.errors | comparison.drifts).items() if error > 0.2
        ]
    return found


@pytest.mark.parametrize(
    ("keys", "width", "stored"),
    [
        ({"group_size": 128}, 96, "int4_sym_g32"),
        ({"symmetric": False}, 96, "int4_asym_g32"),
        ({"type": "int8", "symmetric": False}, 96, "int8_asym_g32"),
        ({}, 72, "fp16"),
        ({"provider": "cuda", "group_size": 16}, 128, "int4_sym_g32"),
        ({"provider": "cuda", "symmetric": False}, 128, "int4_asym_g64"),
        ({"provider": "cuda"}, 96, "fp16"),
    ],
)
def test_experts_take_a_type_that_the_engine_has(tmp_path, monkeypatch, keys, width, stored):
    source, target = tmp_path / "source", INT4 | keys
    make_family(source, "qwen3-moe", hidden_size=128, moe_intermediate_size=width)
    monkeypatch.setattr(weights, "INT8_ACTIVATIONS", 0)
    record = build(source, tmp_path, {"t": target})["targets"]["t"]
    assert {record["tensors"][f"1.{part}"] for part in ("gate", "up", "down")} == {stored}
    warned = any(f"they take {stored} instead" in text for text in record["warnings"])
    assert warned == (stored != record["tensors"]["1.q"])
    assert find_faults(tmp_path / "t", source) == []
    found = torch.from_numpy(engine_for(tmp_path / "t").score(IDS.tolist()))
    opened = open_source(source, "tiny")
    contents = OnnxConverter().contents(tmp_path / "t", opened)
    (expected,) = inspect(opened, contents, [Replay(IDS, found)], int).logits
    # Float16 graphs round their activations, and so does the CPU's 8-bit QMoE.
    assert kld(expected, found) < (0.005 if keys.keys() & {"provider", "type"} else 1e-8)
    for node in onnx.load(tmp_path / "t" / "model.onnx").graph.node:
        if node.op_type == "QMoE" and "provider" in keys:
            assert attributes(node)["weights_prepacked"] == 0


@pytest.mark.parametrize(("kind", "max_kld"), [("fp32", 1e-8), ("int8", 0.01)])
def test_unnormalized_routing_weights(tmp_path, kind, max_kld):
    oracle = make_family(tmp_path / "source", "qwen3-moe", norm_topk_prob=False, num_experts=12)
    build(tmp_path / "source", tmp_path, {"t": INT4 | {"type": kind}})
    assert kld(oracle_logits(oracle, IDS), engine_for(tmp_path / "t").score(IDS.tolist())) < max_kld
    assert find_faults(tmp_path / "t", tmp_path / "source") == []


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_a_mix_gives_a_blocks_experts_one_type(tmp_path, provider):
    make_family(tmp_path, "qwen3-moe", hidden_size=256)
    options = plan_file(tmp_path, size="8bpw", provider=provider).choices.options
    offered = options["1.gate", "1.up", "1.down"]
    assert {qtype.group for qtype in offered if qtype} == {32, 64}
    assert None in offered
    assert {qtype.group for qtype in options["1.o",] if qtype} > {32, 64}


@pytest.mark.parametrize(
    ("family", "provider"),
    [("llama", "cpu"), ("gemma3", "cuda"), ("glm4-0414", "dml"), ("qwen3-moe", "cpu")],
)
def test_the_planned_bytes_are_a_close_upper_bound(tmp_path, family, provider):
    make_family(tmp_path / "source", family, num_hidden_layers=6)
    build(tmp_path / "source", tmp_path, {"t": INT4 | {"provider": provider}})
    size = sum(path.stat().st_size for path in (tmp_path / "t").glob("model.onnx*"))
    spare = plan_file(tmp_path / "source", type="int4", provider=provider).size_range[1] - size
    assert 0 <= spare < 6 * 6000


@pytest.mark.parametrize(
    ("family", "changes", "provider", "message"),
    [
        ("mixtral", {}, "dml", "DirectML has no operator for .*experts. Choose provider: cpu"),
        ("gemma2", {}, "dml", "DirectML's attention ignores .*cap.* Choose provider: cpu"),
        ("mixtral", {"hidden_act": "relu"}, "cpu", "onnx cannot hold .*experts with relu"),
    ],
)
def test_what_a_provider_lacks_is_refused(tmp_path, family, changes, provider, message):
    make_family(tmp_path, family, **changes)
    with pytest.raises(InputError, match=message):
        plan_file(tmp_path, type="int4", provider=provider)


@pytest.mark.parametrize("provider", ["cuda", "dml"])
def test_a_residual_stream_past_float16s_range_is_computed_correctly(tmp_path, provider):
    oracle = make_family(tmp_path / "source", "gemma3")
    config = read(tmp_path / "source" / "config.json")
    with torch.no_grad():
        oracle.model.layers[0].post_feedforward_layernorm.weight.fill_(50_000)
    oracle.save_pretrained(tmp_path / "source")
    write(tmp_path / "source" / "config.json", config)
    build(tmp_path / "source", tmp_path, {"t": INT4 | {"type": "fp16", "provider": provider}})
    ids = IDS[:20]  # within the window, which DirectML lacks
    found = engine_for(tmp_path / "t", context=24).score(ids.tolist())
    assert kld(oracle_logits(oracle, ids), found) < 1e-3
    # The CPU may silently compute in float32, so the graph's types are checked too.
    norms = [
        parts
        for role, parts in operators(onnx.load(tmp_path / "t" / "model.onnx"))
        if "Skip" in role
    ]
    assert {str(parts["input 2"][0]) for parts in norms} == {"float32"}


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "granite"])
def test_the_builders_cuda_files_are_read_back_and_are_like_ours(tmp_path, family):
    source = tmp_path / "source"
    named = {"architectures": [f"{family.title()}ForCausalLM"], "pad_token_id": 2}
    make_family(source, family, **named)
    run_builder(source, tmp_path / "theirs", "cuda")
    assert find_faults(tmp_path / "theirs", source) == []
    if family == "qwen3":
        return  # the builder has the head norms inside attention
    build(source, tmp_path, {"ours": INT4 | {"provider": "cuda"}})
    same = {"Gelu": "FastGelu", "Div": "Mul"}
    ours, theirs = (
        [same.get(role, role) for role, _ in operators(onnx.load(tmp_path / name / "model.onnx"))]
        for name in ("ours", "theirs")
    )
    # Ours widens the embedding before it is scaled, and theirs after.
    start = ours.index("SimplifiedLayerNormalization")
    for gelu in [index for index, role in enumerate(ours) if role == "FastGelu"][::-1]:
        # Only ours scales the MLP down and up again.
        assert (ours.pop(gelu + 5), ours.pop(gelu + 1)) == ("Mul", "Mul")
    assert (sorted(ours[:start]), ours[start:]) == (sorted(theirs[:start]), theirs[start:])


def set_attribute(kind, index, key, value):
    """Return a function that sets a node's attribute, or removes it if `value` is None."""

    def inject(nodes):
        node = nodes[kind][index]
        node.attribute.remove(next(each for each in node.attribute if each.name == key))
        node.attribute.extend([] if value is None else [onnx.helper.make_attribute(key, value)])

    return inject


def copy_rope_tables(nodes):
    nodes[GQA][1].input[7:9] = nodes[GQA][0].input[7:9]


def rotate_last_block(nodes):
    set_attribute(GQA, 3, "do_rotary", 1)(nodes)
    nodes[GQA][3].input.extend(nodes[GQA][0].input[7:9])


def swap_head_norms(nodes):
    _, q, k, *_ = nodes["SimplifiedLayerNormalization"]
    q.input[1], k.input[1] = k.input[1], q.input[1]


GQA = "GroupQueryAttention"
FAULTS = {
    "gemma2": [
        (set_attribute(GQA, 0, "local_window_size", -1), "the attention span"),
        (set_attribute(GQA, 1, "local_window_size", 24), "the attention span"),
        (set_attribute(GQA, 1, "softcap", None), "softcap"),
    ],
    "gemma3": [(copy_rope_tables, "block 1: RoPE's frequencies"), (swap_head_norms, "q_norm")],
    "granite": [(set_attribute(GQA, 1, "scale", None), "scale")],
    "smollm3": [
        (set_attribute(GQA, 1, "do_rotary", 0), "block 1: uses RoPE"),
        (rotate_last_block, "block 3: uses RoPE"),
    ],
    "mixtral": [
        (set_attribute("QMoE", 1, "k", 1), ": k"),
        (set_attribute("QMoE", 0, "swiglu_fusion", 2), "swiglu_fusion"),
    ],
}


@pytest.mark.parametrize("family", FAULTS)
def test_a_fault_in_one_block_is_found(tmp_path, family):
    source, intact, faulty = (tmp_path / name for name in ("source", "intact", "faulty"))
    make_family(source, family)
    build(source, tmp_path, {"intact": INT4})
    assert find_faults(intact, source) == []
    shutil.copytree(intact, faulty)
    for inject, expected in FAULTS[family]:
        model, nodes = onnx.load(intact / "model.onnx", load_external_data=False), {}
        for node in model.graph.node:
            nodes.setdefault(node.op_type, []).append(node)
        inject(nodes)
        (faulty / "model.onnx").write_bytes(model.SerializeToString())
        assert expected in str(find_faults(faulty, source))
