"""Tests that one wrong row fails a file, and that unusual rows in the source do not."""

import shutil

import pytest
import torch

from fixtures.faults import FOUR_BIT_TYPES, row_faults
from fixtures.sources import open_source
from tests.support.checkpoints import make_checkpoint, resave
from tests.support.engines import FLOAT_TARGETS, build
from tests.support.families import make_family
from tests.support.weights import weight_failures

pytestmark = pytest.mark.usefixtures("no_children")

FOUR_BITS = {k: {"format": k, "type": t, "method": "rtn"} for k, t in FOUR_BIT_TYPES.items()}
EMBEDDING, GATE = "model.embed_tokens.weight", "model.layers.1.mlp.gate_proj.weight"
WIDE = {"hidden": 256, "ffn": 256, "blocks": 1}  # as K-quants need


def edit_tensor(folder, name, change):
    def apply(tensors):
        change(tensors[name])
        return tensors

    resave(folder, apply)


@pytest.mark.parametrize("format_name", FOUR_BITS)
def test_a_fault_in_one_row_fails_and_is_named(tmp_path, format_name):
    make_checkpoint(source := tmp_path / "source", **WIDE)
    build(source, tmp_path, {"t": FOUR_BITS[format_name]})
    assert weight_failures(tmp_path / "t", source) == {}
    for index, (name, inject) in enumerate(
        row_faults(format_name, open_source(source, "t"), [0]).items()
    ):
        inject(copy := shutil.copytree(tmp_path / "t", tmp_path / str(index)))
        assert name.split()[1] in weight_failures(copy, source).get("tensors", ""), name


def test_swapped_similar_rows_fail_even_at_four_bits(tmp_path):
    """SmolLM2's <|im_start|> and <|im_end|> are 14% apart, and Q4_0's error is 9%."""
    make_checkpoint(source := tmp_path / "source", config={"tie_word_embeddings": False}, **WIDE)

    def make_similar(table):
        table[1] = table[2] + 0.14 * table[1]
        table[7:16] = table[6] * (1 + 1e-4 * torch.randn(9, 256))

    edit_tensor(source, EMBEDDING, make_similar)
    build(source, tmp_path, {"t": FOUR_BITS["gguf"]})
    edit_tensor(source, EMBEDDING, lambda table: table[6:16].copy_(table[6:16].flip(0)))
    assert weight_failures(tmp_path / "t", source) == {}
    edit_tensor(source, EMBEDDING, lambda table: table[1:3].copy_(table[1:3].flip(0)))
    assert "(<|im_" in weight_failures(tmp_path / "t", source)["tensors"]


def test_swapped_similar_neighbours_in_q_fail(tmp_path):
    """Rows 192 and 193 of SmolLM2's first q have a cosine of 0.64."""
    make_checkpoint(source := tmp_path / "source", **WIDE)
    q = "model.layers.0.self_attn.q_proj.weight"
    edit_tensor(source, q, lambda w: w[8].mul_(0.77).add_(w[9], alpha=0.64))
    build(source, tmp_path, {"t": FOUR_BITS["gguf"]})
    edit_tensor(source, q, lambda w: w[8:10].copy_(w[8:10].flip(0)))
    assert "of 0.q is nearer the source's row" in weight_failures(tmp_path / "t", source)["tensors"]


def test_noise_in_a_matrix_does_not_excuse_a_wrong_scale(tiny, folder, tmp_path):
    edit_tensor(folder, GATE, lambda w: w.add_(torch.randn_like(w), alpha=0.35 * w.std()).mul_(1.2))
    build(folder, tmp_path, {"t": FOUR_BITS["gguf"] | {"type": "Q8_0"}})
    assert "off the source's scale" in weight_failures(tmp_path / "t", tiny)["tensors"]


def test_a_float_file_of_a_slightly_different_model_fails(tiny, folder, tmp_path):
    build(tiny, tmp_path, {"t": FLOAT_TARGETS["gguf"] | {"type": "bf16"}})
    assert weight_failures(tmp_path / "t", tiny) == {}
    edit_tensor(folder, GATE, lambda w: w.add_(torch.randn_like(w), alpha=0.01 * w.std()))
    assert "1.gate" in weight_failures(tmp_path / "t", folder)["tensors"]


def test_one_wrong_row_of_one_expert_fails(tmp_path):
    make_family(source := tmp_path / "source", "qwen3-moe")
    build(source, tmp_path, {"t": FOUR_BITS["gguf"]})
    edit_tensor(source, "model.layers.1.mlp.experts.4.up_proj.weight", lambda w: w[9].copy_(w[10]))
    assert "row 9 of 1.up#4" in weight_failures(tmp_path / "t", source)["tensors"]


def test_dead_rows_duplicates_and_outliers_pass(tmp_path):
    make_checkpoint(source := tmp_path / "source", config={"tie_word_embeddings": False}, **WIDE)

    def add_unusual_rows(tensors):
        for tensor in tensors.values():
            tensor[3] = 0
            tensor[4] *= 1e-6
            tensor[5] *= 1e-2
            if tensor.ndim == 2:
                tensor[7] = tensor[6]
                tensor[8, 9] = 40 * tensor.std()
                tensor[10] *= 8
                tensor[:, 40] *= 12
                tensor[:, 70] *= 1e-3
        return tensors

    resave(source, add_unusual_rows)
    targets = {
        "f16": FLOAT_TARGETS["gguf"],
        "k-quants": {"format": "gguf", "type": "Q2_K"},
        "awq": {"format": "onnx", "type": "int4", "method": "awq", "provider": "dml"},
        "per-row": {"format": "openvino", "type": "int4", "group_size": -1, "all_layers": True},
    }
    build(source, tmp_path, targets)
    failures = {name: weight_failures(tmp_path / name, source) for name in targets}
    assert failures == {name: {} for name in targets}
