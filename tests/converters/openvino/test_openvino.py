"""Run OpenVINO models on the CPU plugin and openvino-genai."""

from collections import Counter

import numpy as np
import openvino as ov
import openvino_genai
import pytest

from converters.openvino.engine import model_inputs
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import (
    build,
    engine_for,
    kld,
    oracle_logits,
    quantized_logits,
    random_ids,
)

pytestmark = pytest.mark.usefixtures("no_children")


def runtime_nodes(folder):
    compiled = ov.Core().compile_model(folder / "openvino_model.xml", "CPU")
    nodes = compiled.get_runtime_model().get_ordered_ops()
    return [(node.get_rt_info()["layerType"].astype(str), node) for node in nodes]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"type": "int4"}, {"i4": 14, "u8": 1}),
        (
            {"type": "int4", "symmetric": False, "group_size": 64, "method": "awq"},
            {"u4": 14, "u8": 1},
        ),
        ({"type": "int4", "group_size": -1, "all_layers": True}, {"i4": 15}),
        ({"type": "int8"}, {"i8": 15}),
        ({"type": "int8", "symmetric": False, "method": "rtn"}, {"u8": 15}),
    ],
    ids=str,
)
def test_the_cpu_plugin_keeps_our_codes_compressed(tiny, tmp_path, options, weights):
    target, ids = {"format": "openvino", **options}, random_ids(64)
    build(tiny, tmp_path, {"t": target})
    matmuls = [node for kind, node in runtime_nodes(tmp_path / "t") if kind == "FullyConnected"]
    assert Counter(node.get_input_element_type(1).get_type_name() for node in matmuls) == weights
    assert (
        kld(quantized_logits(tiny, target, ids), engine_for(tmp_path / "t").score(ids.tolist()))
        < 1e-5
    )


@pytest.mark.parametrize("family", ["llama3", "chatglm3"])
def test_the_runtime_recognises_the_graph(tmp_path, family):
    make_checkpoint(tmp_path / "source", family)
    build(tmp_path / "source", tmp_path, {"t": {"format": "openvino", "type": "fp16"}})
    nodes = runtime_nodes(tmp_path / "t")
    kinds = Counter(kind for kind, _ in nodes)
    assert (kinds["ScaledDotProductAttention"], kinds["RoPE"], kinds["RMS"]) == (2, 4, 5)
    assert {n.get_input_element_type(1).bitwidth for k, n in nodes if k == "FullyConnected"} == {16}

    prompt, replies = ov.Tensor(random_ids(12)[None].numpy()), []
    for backend in ("PA", "SDPA"):
        hints = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
        pipeline = openvino_genai.LLMPipeline(
            tmp_path / "t", "CPU", ATTENTION_BACKEND=backend, **hints
        )
        replies.append(pipeline.generate(prompt, max_new_tokens=12, ignore_eos=True).tokens)
    assert replies[0] == replies[1]


def test_a_model_written_twice_has_the_same_bytes(tiny, tmp_path):
    target = {"format": "openvino", "type": "int4", "method": "rtn"}
    a, b = build(tiny, tmp_path, {"a": target, "b": target})["targets"].values()
    for name in ("openvino_model.xml", "openvino_model.bin"):
        assert a["files"][name] == b["files"][name]


def test_padding_is_masked_in_a_batch(tiny, tmp_path):
    build(tiny, tmp_path, {"t": {"format": "openvino", "type": "fp16"}})
    engine, ids = engine_for(tmp_path / "t"), random_ids(12).tolist()
    expected = engine.score(ids[:8])
    batch = {name: np.concatenate([value, value]) for name, value in model_inputs(ids, 0).items()}
    batch["input_ids"][1], batch["attention_mask"][1, :4] = [0] * 4 + ids[:8], 0
    batch["position_ids"][1], batch["beam_idx"][1] = [0] * 4 + list(range(8)), 1
    engine.request.reset_state()
    assert kld(expected, engine.request.infer(batch)["logits"][1, 4:]) < 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {"method": "gptq"},
        {"method": "rtn", "all_layers": True},
        {"method": "nncf"},
        {"method": "nncf", "awq": True, "scale_estimation": True, "symmetric": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama3", "chatglm3"])
def test_ratio_mixes_int4_and_int8(tmp_path, family, options):
    oracle = make_checkpoint(tmp_path / "source", family, blocks=4)
    target = {"format": "openvino", "type": "int4", "ratio": 0.6, **options}
    record = build(tmp_path / "source", tmp_path, {"t": target})["targets"]["t"]
    shares = record["shares"]["ratio_defining"]
    assert 0.5 < shares["int4"] <= 0.6
    assert shares["int4"] + shares["int8"] == pytest.approx(1)
    assert (record["shares"]["all"] == shares) == options.get("all_layers", False)
    matmuls = [node for kind, node in runtime_nodes(tmp_path / "t") if kind == "FullyConnected"]
    assert {node.get_input_element_type(1).bitwidth for node in matmuls} == {4, 8}
    ids = random_ids(64)
    assert kld(oracle_logits(oracle, ids), engine_for(tmp_path / "t").score(ids.tolist())) < 0.4


@pytest.mark.parametrize("method", ["rtn", "nncf"])
def test_a_group_that_does_not_divide_a_row_falls_back_with_a_warning(tiny, tmp_path, method):
    target = {"format": "openvino", "type": "int4", "method": method, "group_size": 128}
    record = build(tiny, tmp_path, {"t": target})["targets"]["t"]
    assert (record["tensors"]["0.q"], record["tensors"]["0.down"]) == (
        "int4_sym_g64",
        "int4_sym_g128",
    )
    assert record["warnings"] == [
        "int4_sym_g128 does not fit rows of 64: 12 matrices take int4_sym_g64 instead."
    ]
