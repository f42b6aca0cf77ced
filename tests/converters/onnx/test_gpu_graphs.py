"""Compare our dml and cuda graphs with onnxruntime-genai's builder's, which run on GPUs."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.converters.families.test_families import LONGROPE
from tests.support.checkpoints import make_checkpoint, read, resave
from tests.support.engines import build, kld, oracle_logits, random_ids

pytestmark = pytest.mark.usefixtures("no_children")

MODELS = {
    "llama3": {"architectures": ["LlamaForCausalLM"]},  # tied
    "phi3": {"architectures": ["Phi3ForCausalLM"], "sliding_window": 300},
}
# These are the operators' own defaults, which one graph may state and the other leave out.
DEFAULTS = {"accuracy_level": 0, "axis": 0, "num_heads": 0, "rotary_embedding_dim": 0}
DEFAULTS |= {"softcap": 0, "stash_type": 1}
FEW = 4  # constants of up to this many values are compared by value
# Each difference is listed as the operator's role and the part of it that differs.
HEAD = {
    # At 4 bits a head causes about as much error as all the blocks, so ours has 8.
    ("head", "bits"),
    ("head", "input 1"),
}
ZERO_POINTS = {
    # Ours stores them, as do the AWQ models that are published for DirectML.
    ("MatMulNBits", "input 3"),
    ("head", "input 3"),
}
OTHER_LOOKUP = {("lookup", part) for part in ("kind", "input 0", "input 2", "bits", "block_size")}
OTHER_LOOKUP |= {("lookup", "gather_axis"), ("lookup", "quantize_axis")}
DIFFERENCES = {
    # DirectML has no GatherBlockQuantized, so ours gathers from a float16 table.
    ("llama3", "dml"): HEAD | ZERO_POINTS | OTHER_LOOKUP,
    ("llama3", "cuda"): HEAD
    # The lookup reads the head's 8 bits.
    | {("lookup", "bits"), ("lookup", "input 0")}
    # CUDA's lookup long took absent zero points as 0, not as the middle code. The head shares ours.
    | {("lookup", "input 3"), ("head", "input 3")},
    ("phi3", "dml"): HEAD
    | ZERO_POINTS
    # DirectML has no window, so our tables end with the context that is declared.
    | {("RotaryEmbedding", "input 2"), ("RotaryEmbedding", "input 3")},
    ("phi3", "cuda"): HEAD
    # An untied embedding is quantized too, by the operator that the builder has for tied ones.
    | OTHER_LOOKUP
    | {("lookup", "input 3")}
    # The source has a window, which CUDA's attention applies and the builder leaves out.
    | {("GroupQueryAttention", "local_window_size")},
}


def run_builder(source, folder, provider):
    pytest.importorskip("onnxruntime_genai", "0.18")  # each release's builder has other graphs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))  # it adds folders of generic names
        from onnxruntime_genai.models.builder import create_model, parse_extra_options

        given = (None, str(source), str(folder), "int4", provider, str(folder / "cache"))
        create_model(*given, **parse_extra_options(*given, ["hf_token=false"]))


def operators(model):
    """List the operators that remain once constants are folded, as onnxruntime does at load.

    Each is a role and its parts. An input is a constant's type and shape, or where it comes from.
    """
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    origins, found = {value.name: value.name for value in model.graph.input}, []

    def described(name):
        if name in origins:
            return origins[name]
        value = constants[name]
        return value.dtype, value.shape, value.tolist() if value.size <= FEW else None

    for node in model.graph.node:
        if not origins.keys() & set(node.input):
            inputs = {name: constants[name] for name in node.input}
            (constants[node.output[0]],) = ReferenceEvaluator(node).run(None, inputs)
            continue
        stated = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        parts = {key: value for key, value in stated.items() if DEFAULTS.get(key) != value}
        parts |= {f"input {i}": described(name) for i, name in enumerate(node.input) if name}
        role = "lookup" if "input_ids" in node.input else node.op_type
        role = "head" if "logits" in node.output else role
        origins |= {name: (len(found), i) for i, name in enumerate(node.output) if name}
        found.append((role, parts | {"kind": (node.domain, node.op_type)}))
    return found


def ports(model):
    return {
        value.name: (value.type.tensor_type.elem_type, len(value.type.tensor_type.shape.dim))
        for value in (*model.graph.input, *model.graph.output)
    }


@pytest.mark.parametrize(("family", "provider"), DIFFERENCES)
def test_only_the_listed_parts_differ_from_the_builders(tmp_path, family, provider):
    config = MODELS[family] | {"original_max_position_embeddings": 512}
    make_checkpoint(tmp_path / "source", family, config=config)
    resave(tmp_path / "source", dict)
    run_builder(tmp_path / "source", tmp_path / "theirs", provider)
    target = {"format": "onnx", "type": "int4", "method": "rtn", "provider": provider}
    build(tmp_path / "source", tmp_path, {"ours": target})
    folders = [tmp_path / "ours", tmp_path / "theirs"]

    ours, theirs = (onnx.load(folder / "model.onnx") for folder in folders)
    assert ports(ours) == ports(theirs)
    ours, theirs = operators(ours), operators(theirs)
    assert [role for role, _ in ours] == [role for role, _ in theirs]
    differences = {
        (role, key)
        for (role, our), (_, their) in zip(ours, theirs, strict=True)
        for key in our | their
        if our.get(key) != their.get(key)
    }
    assert differences == DIFFERENCES[family, provider]

    ours, theirs = (read(folder / "genai_config.json")["model"]["decoder"] for folder in folders)
    for each in (ours, theirs):
        each["session_options"].pop("log_id", None)
    # It names the layers whose cache is cut to the window. Ours stays whole, so chat can rewind.
    assert not theirs.pop("sliding_window", {}).get("layers")
    assert ours == theirs


@pytest.mark.parametrize("provider", ["cuda", "dml"])
@pytest.mark.parametrize("length", [256, 257])
def test_longrope_switches_by_the_tokens_not_by_the_masks_width(tmp_path, provider, length):
    """Under graph capture the mask is as wide as the whole context from the first step."""
    oracle = make_checkpoint(tmp_path / "source", "phi3", config=LONGROPE)
    target = {"format": "onnx", "type": "fp16", "provider": provider, "long_context": True}
    build(tmp_path / "source", tmp_path, {"t": target})
    model = onnx.load(tmp_path / "t" / "model.onnx")
    # A GPU's sines are poor at large angles, so none may be left to it.
    assert not {"Cos", "Sin", "Range"} & {role for role, _ in operators(model)}

    # The CPU's attention, unlike theirs, takes the mask's width as the length.
    model.graph.input.append(helper.make_tensor_value_info("exact", onnx.TensorProto.INT32, []))
    for node in model.graph.node:
        if node.op_type == "GroupQueryAttention":
            node.input[6] = "exact"
    ids = random_ids(length)
    inputs = {
        "input_ids": ids[None].numpy(),
        "position_ids": np.arange(length)[None],
        "exact": np.array(length, np.int32),
        "attention_mask": (np.arange(512) < length).astype(np.int64)[None],
    }
    session = onnxruntime.InferenceSession(model.SerializeToString())
    empty = np.zeros((1, 1, 0, 32), np.float16)
    given = {port.name: inputs.get(port.name, empty) for port in session.get_inputs()}
    assert kld(oracle_logits(oracle, ids), session.run(["logits"], given)[0][0]) < 1e-3
