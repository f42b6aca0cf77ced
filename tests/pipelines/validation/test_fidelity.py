"""Tests that a file passes only if it is the source's model, and its engine runs it correctly."""

import shutil
from functools import partial

import onnx
import pytest
import torch

import pipelines
from converters.gguf import blocks
from converters.gguf.publishing import split
from converters.readback import header
from converters.registry import FORMATS
from fixtures.faults import FOUR_BIT_TYPES, header_faults, tensor_faults
from fixtures.sources import open_source
from pipelines.recipe.sections import Validation
from tests.converters.families.test_families import LLAMA3_SCALING, LONGROPE
from tests.support.checkpoints import edit, make_checkpoint, resave
from tests.support.engines import FLOAT_TARGETS, build, failed_checks
from tests.support.families import make_family

pytestmark = pytest.mark.usefixtures("no_children")

# No score can fail a file here.
SHORT_VALIDATION = Validation(samples=1, context=48, max_kld=1e9, max_perplexity_ratio=1e300)
FOUR_BITS = {k: {"format": k, "type": t, "method": "rtn"} for k, t in FOUR_BIT_TYPES.items()}


@pytest.fixture(scope="module")
def intact(tiny, tmp_path_factory, no_children):
    folder = tmp_path_factory.mktemp("intact")
    build(tiny, folder, FOUR_BITS)
    return folder


def validate(path, source):
    return pipelines.validate(path, source, **dict(SHORT_VALIDATION))["targets"][str(path)]


def failures_by_fault(faults, intact, source, folder):
    failures = {}
    for index, (name, inject) in enumerate(faults.items()):
        inject(copy := shutil.copytree(intact, folder / str(index)))
        failures[name] = failed_checks(validate(copy, source))
    return failures


@pytest.mark.parametrize("format_name", FOUR_BITS)
def test_damaged_tensors_fail_and_are_named(tiny, intact, tmp_path, format_name):
    assert failed_checks(validate(intact / format_name, tiny)) == {}
    faults = tensor_faults(format_name, open_source(tiny, "tiny"), [1])
    for name, failed in failures_by_fault(faults, intact / format_name, tiny, tmp_path).items():
        assert name.split()[1].rstrip(",") in failed.get("tensors", ""), (name, failed)


@pytest.mark.parametrize("format_name", FOUR_BITS)
def test_every_changed_header_value_fails(tiny, intact, tmp_path, format_name):
    faults = header_faults(format_name, intact / format_name)
    # On these llama.cpp ends its process, which is here the test's.
    fatal = ("head_count", "_length", "architecture", "ggml.model", "dimension_count")
    faults = {n: f for n, f in faults.items() if format_name != "gguf" or not n.endswith(fatal)}
    failures = failures_by_fault(faults, intact / format_name, tiny, tmp_path)
    assert len(failures) > 10
    assert [name for name, failed in failures.items() if not failed] == []


def test_a_graph_that_skips_a_step_fails_the_replay(tiny, intact, tmp_path):
    path = shutil.copytree(intact / "onnx", tmp_path / "copy") / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    sigmoid = next(node for node in model.graph.node if node.op_type == "Sigmoid")
    multiply = next(node for node in model.graph.node if sigmoid.output[0] in node.input)
    multiply.op_type = "Add"
    path.write_bytes(model.SerializeToString())
    assert list(failed_checks(validate(path.parent, tiny))) == ["replay"]


def test_a_small_packing_error_fails_the_build(tiny, tmp_path, monkeypatch):
    """One weight in 32 has its last bit wrong, which no score and no tolerance would notice."""
    pack = blocks._legacy_fields

    def pack_wrongly(matrix):
        *floats, codes = pack(matrix)
        codes[:, 5] ^= 1
        return [*floats, codes]

    monkeypatch.setattr(blocks, "_legacy_fields", pack_wrongly)
    record = build(tiny, tmp_path, {"t": FOUR_BITS["gguf"] | {"type": "Q8_0"}})["targets"]["t"]
    assert "does not hold what was quantized" in failed_checks(record)["build"]


def rescale(tensors, compensated):
    """Move scales from each norm to its projections, from k to q, v to o and up to down."""
    random = torch.Generator().manual_seed(0)

    def move(producer, consumers, sharing=1):
        rows = len(tensors[f"model.layers.1.{producer}.weight"])
        scales = torch.rand(rows // 2 if "k_" in producer else rows, generator=random).mul(2).exp()
        scales = scales.repeat(rows // len(scales))  # a rotated pair shares its scale
        weight = tensors[f"model.layers.1.{producer}.weight"]
        weight /= scales if weight.ndim == 1 else scales[:, None]
        for consumer in consumers if compensated else ():
            wide = scales.repeat(sharing)
            tensors[f"model.layers.1.{consumer}.weight"] *= (
                wide[:, None] if "k_" in producer else wide
            )

    move("input_layernorm", [f"self_attn.{part}_proj" for part in "qkv"])
    move("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"])
    move("self_attn.k_proj", ["self_attn.q_proj"], sharing=2)
    move("self_attn.v_proj", ["self_attn.o_proj"], sharing=2)
    move("mlp.up_proj", ["mlp.down_proj"])
    return tensors


@pytest.mark.parametrize("compensated", [True, False])
def test_only_exact_rescaling_is_allowed(tiny, folder, tmp_path, compensated):
    resave(folder, lambda tensors: rescale(tensors, compensated))
    build(folder, tmp_path / "out", {"t": FLOAT_TARGETS["gguf"]})
    record = validate(tmp_path / "out" / "t", tiny)
    assert list(failed_checks(record)) == ([] if compensated else ["tensors"])
    assert (record["kld"] < 1e-4) == compensated


@pytest.mark.parametrize(
    ("family", "config", "wrong"),
    [
        ("llama3", {"rope_scaling": LLAMA3_SCALING}, {"rope_scaling": None}),
        ("llama3", {}, {"rope_scaling": {"type": "linear", "factor": 1.1}}),
        ("phi3", {}, {"sliding_window": 200}),
        ("chatglm3", {}, {"layernorm_epsilon": 1e-6}),
    ],
)
def test_settings_that_short_sequences_hide_fail_the_header(tmp_path, family, config, wrong):
    make_checkpoint(source := tmp_path / "source", family, config=config)
    build(source, tmp_path, FLOAT_TARGETS)
    edit(source / "config.json", **wrong)
    for format_name in FLOAT_TARGETS:
        assert "header" in failed_checks(validate(tmp_path / format_name, source)), format_name


def test_a_file_that_declares_more_than_its_engine_gets_right_fails(tmp_path, monkeypatch):
    make_checkpoint(source := tmp_path / "source", "phi3")
    build(source, tmp_path, {"t": FLOAT_TARGETS["gguf"]})
    edit(source / "config.json", sliding_window=100)
    record = validate(tmp_path / "t", source)
    assert record["kld"] < 1e-4
    assert list(failed_checks(record)) == ["header"]
    # The `long` check catches it even if the header check does not know the engine's limit.
    monkeypatch.setattr(header, "window_field", lambda *_: header.HeaderField("", 0, 0))
    assert list(failed_checks(validate(tmp_path / "t", source))) == ["long"]


@pytest.mark.parametrize(("config", "length"), [({"sliding_window": 140}, 242), (LONGROPE, 288)])
def test_intact_files_pass_beyond_the_sliding_window_and_the_longrope_switch(
    tmp_path, config, length
):
    make_checkpoint(tmp_path / "source", "phi3", config=config)
    targets = {
        format_name: target | {"long_context": True}
        for format_name, target in FLOAT_TARGETS.items()
    }
    records = build(tmp_path / "source", tmp_path, targets, validate=True)["targets"]
    assert [failed_checks(record) for record in records.values()] == [{}] * 3
    details = {check["name"]: check["detail"] for check in records["onnx"]["checks"]}
    assert f"at {length} tokens" in details["long"]


def test_a_split_file_is_read_whole(tiny, intact, tmp_path):
    parts = split(intact / "gguf" / "model-Q4_0.gguf", tmp_path / "m.gguf", 60_000)
    assert len(parts) > 1
    assert failed_checks(validate(parts[0], tiny)) == {}


def test_default_limits_go_by_the_bits_that_are_stored(tiny, tmp_path):
    targets = {t: {"format": "gguf", "type": t, "method": "rtn"} for t in ("f16", "Q8_0", "Q2_K")}
    records = build(tiny, tmp_path, targets, validate=True)["targets"].values()
    limits = [c["detail"].split()[-1] for r in records for c in r["checks"] if c["name"] == "kld"]
    assert limits == ["0.02", "0.05", "0.5"]  # rows this short take Q4_0 for Q2_K


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_an_engine_is_loaded_once_even_for_a_long_sequence(tmp_path, monkeypatch, format_name):
    make_checkpoint(tmp_path / "source", "phi3", config={"sliding_window": 140})
    build(tmp_path / "source", tmp_path, {format_name: FLOAT_TARGETS[format_name]})
    engine, loads = FORMATS[format_name].engine, []
    load = engine.__init__
    monkeypatch.setattr(engine, "__init__", lambda *a: loads.append(1) or load(*a))
    checks = validate(tmp_path / format_name, tmp_path / "source")["checks"]
    assert (len(loads), "long" in [check["name"] for check in checks]) == (1, True)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_file_that_was_cut_short_fails_with_no_crash(tiny, intact, tmp_path, name):
    path = shutil.copytree(intact / "onnx", tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[:999])
    assert list(failed_checks(validate(path.parent, tiny))) == ["engine"]


def test_a_folder_with_no_config_is_still_scored(tiny, intact, tmp_path):
    (shutil.copytree(intact / "openvino", tmp_path / "copy") / "config.json").unlink()
    record = validate(tmp_path / "copy", tiny)
    assert (record["kld"] > 0, list(failed_checks(record))) == (True, ["tensors"])


@pytest.mark.parametrize(
    ("family", "tensor", "named"),
    [
        ("qwen3-moe", "1.mlp.experts.4.down_proj.weight", "1.down#4"),
        ("qwen3-moe", "0.mlp.gate.weight", "0.router"),
        ("qwen3-moe", "1.self_attn.k_norm.weight", "1.k_norm"),
        ("gemma2", "0.post_feedforward_layernorm.weight", "0.ffn_post_norm"),
        ("llama", "1.mlp.up_proj.bias", "1.up_bias"),
        ("qwen3.5", "2.linear_attn.A_log", "2.decay"),
        ("qwen3.5", "0.linear_attn.in_proj_z.weight", "0.z"),
    ],
)
def test_one_wrong_expert_norm_or_bias_fails_and_is_named(tmp_path, family, tensor, named):
    make_family(tmp_path / "source", family)
    build(tmp_path / "source", tmp_path, {"t": FOUR_BITS["gguf"]})
    resave(
        tmp_path / "source",
        lambda saved: {n: t.roll(1, 0) if n.endswith(tensor) else t for n, t in saved.items()},
    )
    assert named in failed_checks(validate(tmp_path / "t", tmp_path / "source"))["tensors"]


def test_only_a_narrow_file_may_rewrite_a_few_rows_of_an_experts_down(tmp_path):
    source, rtn = tmp_path / "source", FOUR_BITS["gguf"]
    make_family(source, "qwen3-moe", hidden_size=256, moe_intermediate_size=256)
    build(source, tmp_path, {"wide": rtn, "narrow": rtn | {"type": "Q2_K"}})

    def negate(rows, saved):
        saved["model.layers.1.mlp.experts.4.down_proj.weight"][rows] *= -1
        return saved

    resave(source, partial(negate, [7]))
    assert "row 7 of 1.down#4" in failed_checks(validate(tmp_path / "wide", source))["tensors"]
    assert "tensors" not in failed_checks(validate(tmp_path / "narrow", source))
    resave(source, partial(negate, slice(8, 14)))
    assert (
        "of 1.down#4 is scaled" in failed_checks(validate(tmp_path / "narrow", source))["tensors"]
    )
