"""Gemma's MLP stays within float16 in the graphs that may be computed in it.

An x86-64 CPU silently computes float16 in float32, so these tests look at the values themselves.
"""

import numpy as np
import onnx
import onnxruntime
import openvino as ov
import pytest
import torch

from converters.openvino import MODEL_FILE
from converters.openvino.engine import FLOAT32_HINTS, model_inputs
from fixtures.sources import open_source
from tests.converters.openvino.test_layers import write_floats
from tests.support.checkpoints import read, write
from tests.support.engines import build, kld, oracle_logits, random_ids
from tests.support.families import make_family

pytestmark = pytest.mark.usefixtures("no_children")
IDS = random_ids(20)
LARGEST = np.finfo(np.float16).max


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Return a model in which gate × up overflows float16, and its logits."""
    folder, inputs = tmp_path_factory.mktemp("gemma"), []
    oracle, config = make_family(folder, "gemma3"), read(folder / "config.json")
    layer = oracle.model.layers[0]
    with torch.no_grad():
        layer.pre_feedforward_layernorm.weight.fill_(120)
    oracle.save_pretrained(folder)
    write(folder / "config.json", config)
    with layer.mlp.down_proj.register_forward_pre_hook(lambda _, x: inputs.extend(x)):
        logits = oracle_logits(oracle, IDS)
    assert inputs[0].abs().max() > 1.5 * float(LARGEST)
    return folder, logits


def test_onnx_for_cuda(gemma, tmp_path):
    build(gemma[0], tmp_path, {"t": {"format": "onnx", "type": "fp16", "provider": "cuda"}})
    model = onnx.load(tmp_path / "t" / "model.onnx")
    # As an output of the graph, a value must really be float16.
    matmuls = [node for node in model.graph.node if node.op_type == "MatMul"]
    names = {name for node in matmuls for name in (node.input[0], node.output[0])} - {"logits"}
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    inputs, empty = model_inputs(IDS.tolist(), 0), np.zeros((1, 2, 0, 32), np.float16)
    given = {port.name: inputs.get(port.name, empty) for port in session.get_inputs()}
    logits, *values = session.run(["logits", *names], given)
    assert all(each.dtype == np.float16 and np.isfinite(each).all() for each in values)
    assert kld(gemma[1], logits[0]) < 1e-3


def test_openvino(gemma, tmp_path):
    source = open_source(gemma[0], "tiny")
    write_floats(tmp_path / "t", source, source.decoder)
    model = ov.Core().read_model(tmp_path / "t" / MODEL_FILE)
    downs = [node for node in model.get_ops() if "down_proj" in node.get_friendly_name()]
    model.add_outputs([port for node in downs for port in (node.input_value(0), node.output(0))])
    compiled = ov.Core().compile_model(model, "CPU", FLOAT32_HINTS)
    logits, *values = compiled(model_inputs(IDS.tolist(), 0)).values()
    assert len(values) == 4 and all(np.abs(each).max() < LARGEST for each in values)
    assert kld(gemma[1], logits[0]) < 1e-3
