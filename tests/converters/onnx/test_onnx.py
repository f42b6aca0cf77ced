"""Run ONNX models on onnxruntime-genai."""

import numpy as np
import onnx
import onnxruntime_genai as genai
import pytest

from converters.onnx import weights
from tests.support.checkpoints import make_checkpoint, read
from tests.support.engines import build, engine_for, kld, quantized_logits, random_ids

pytestmark = pytest.mark.usefixtures("no_children")


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Return a tied model with rows of 96 and 160, which the larger groups do not divide."""
    folder = tmp_path_factory.mktemp("odd")
    make_checkpoint(folder, hidden=96, ffn=160, heads=3)
    return folder


def graph_of(folder):
    return onnx.load(folder / "model.onnx", load_external_data=False).graph


@pytest.mark.parametrize("group", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_the_engine_computes_with_our_codes(odd, tmp_path, monkeypatch, kind, symmetric, group):
    target = {"format": "onnx", "type": kind, "symmetric": symmetric, "group_size": group}
    ids = random_ids(64)
    expected = quantized_logits(odd, target, ids)
    build(odd, tmp_path, {"shipped": target})
    engine = engine_for(tmp_path / "shipped")
    assert kld(expected[:-1], engine.score(ids[:-1].tolist())) < 0.005
    assert kld(expected[-1], engine.step(int(ids[-1]))) < 0.01

    # With float activations nothing but the packing could make a difference.
    monkeypatch.setattr(weights, "INT8_ACTIVATIONS", 0)
    build(odd, tmp_path, {"exact": target})
    assert kld(expected, engine_for(tmp_path / "exact").score(ids.tolist())) < 1e-8


@pytest.mark.parametrize("kind", ["fp32", "fp16", "int8", "int4"])
def test_a_tied_head_is_stored_once(odd, tmp_path, kind):
    target = {"format": "onnx", "type": kind, "method": "rtn"}
    build(odd, tmp_path, {"t": target})
    tables = [t.name for t in graph_of(tmp_path / "t").initializer if t.dims[:1] == [520]]
    assert tables == (["embedding.codes", "embedding.scales"] if "int" in kind else ["embedding"])
    ids = random_ids(32)
    assert (
        kld(quantized_logits(odd, target, ids), engine_for(tmp_path / "t").score(ids.tolist()))
        < 0.005
    )


@pytest.mark.parametrize("family", ["llama3", "chatglm3", "phi3"])
@pytest.mark.parametrize("provider", ["cuda", "dml"])
def test_gpu_graphs_are_scored_on_the_cpu_and_say_so(tmp_path, family, provider):
    make_checkpoint(tmp_path / "source", family)
    target = {"format": "onnx", "type": "int4", "method": "awq", "provider": provider}
    record = build(tmp_path / "source", tmp_path, {"t": target}, validate=True)["targets"]["t"]
    assert record["passed"]
    assert record["engine"]["device"] == "cpu"
    assert provider in record["engine"]["note"]
    decoder = read(tmp_path / "t" / "genai_config.json")["model"]["decoder"]
    assert [list(each) for each in decoder["session_options"]["provider_options"]] == [[provider]]
    ids = random_ids(64)
    found = engine_for(tmp_path / "t").score(ids.tolist())
    assert kld(quantized_logits(tmp_path / "source", target, ids), found) < 1e-3


def test_validation_steps_as_directml_requires(tiny, tmp_path):
    build(tiny, tmp_path, {"t": {"format": "onnx", "type": "fp32"}})
    engine, ids = engine_for(tmp_path / "t", context=12), random_ids(12).tolist()
    ids[6] = engine.genai_config["eos_token_id"][0]
    expected, appended = engine.score(ids), []
    append = genai.Generator.append_tokens

    def append_once(generator, tokens):
        assert not len(generator.get_sequence(0)), "DirectML refuses continuous decoding"
        appended.append(len(tokens))
        append(generator, tokens)

    engine.device, engine.continues = "dml", False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(genai.Generator, "append_tokens", append_once)
        engine.score(ids[:4])
        found = np.stack([engine.step(token) for token in ids[4:]])
    assert kld(expected[4:], found) < 1e-8
    assert appended == [4, 7]


def test_cudas_lookup_has_zero_points_without_padding(tmp_path):
    make_checkpoint(tmp_path / "source", "llama2", hidden=96, heads=3)
    target = {"format": "onnx", "type": "int4", "method": "rtn", "provider": "cuda"}
    record = build(tmp_path / "source", tmp_path, {"t": target})["targets"]["t"]
    assert record["tensors"]["embedding"] == "int4_sym_g16"
    graph = onnx.load(tmp_path / "t" / "model.onnx").graph
    (lookup,) = (node for node in graph.node if node.op_type == "GatherBlockQuantized")
    (zeros,) = (tensor for tensor in graph.initializer if tensor.name == lookup.input[3])
    assert zeros.raw_data == b"\x88" * (520 * 96 // 16 // 2)
    ids = random_ids(32)
    found = engine_for(tmp_path / "t").score(ids.tolist())
    assert kld(quantized_logits(tmp_path / "source", target, ids), found) < 1e-3


def test_the_dml_graph_keeps_to_what_directml_has(odd, tmp_path):
    target = {
        "format": "onnx",
        "type": "int4",
        "method": "rtn",
        "group_size": 128,
        "provider": "dml",
    }
    record = build(odd, tmp_path, {"t": target})["targets"]["t"]
    graph = graph_of(tmp_path / "t")
    kinds = [node.op_type for node in graph.node]
    assert "GatherBlockQuantized" not in kinds
    assert (kinds.count("MatMulNBits"), kinds.count("RotaryEmbedding")) == (2 * 7 + 1, 2 * 2)
    assert "position_ids" in [value.name for value in graph.input]
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type == "MatMulNBits"):
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        assert attributes["K"] % (attributes["block_size"] * 8 // attributes["bits"]) == 0
        assert [types[name] for name in node.input[2:]] == [
            onnx.TensorProto.FLOAT16,
            onnx.TensorProto.UINT8,
        ]
    assert any("int4_sym_g128 does not fit rows of 96" in text for text in record["warnings"])
