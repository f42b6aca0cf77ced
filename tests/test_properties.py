"""Seeded properties of packing, budgets and recipe parsing."""

import json
import random
from decimal import Decimal

import gguf
import numpy as np
import pytest
import torch
import yaml

from converters.export.tensors import pack_bits
from converters.gguf.blocks import QTYPES, pack
from converters.sizes import UNITS, parse_size
from pipelines import InputError
from pipelines.recipe.reading import load_recipe
from pipelines.recipe.sections import Recipe
from quantizers.methods.rtn import rtn
from quantizers.qtypes.packing import flattened, unflattened
from quantizers.qtypes.qtype import integer_qtype
from tests.support.checkpoints import FAMILIES, make_checkpoint
from tests.support.engines import build


@pytest.mark.parametrize("seed", range(5))
def test_gguf_blocks_of_any_shape_and_scale_read_back(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for name, qtype in QTYPES.items():
        shape = (draw.randint(1, 9), 256 * draw.randint(1, 3))
        weight = torch.randn(shape) ** draw.choice([1, 2, 3]) * 10 ** draw.uniform(-6, 1)
        matrix = rtn(weight * (torch.rand(shape) < draw.random()), qtype)
        found = gguf.dequantize(pack(matrix), gguf.GGMLQuantizationType[name])
        np.testing.assert_allclose(found, matrix.dequantize(), 1e-5, 1e-6 * abs(found).max())


def test_packed_bits_unpack():
    draw = np.random.default_rng(0)
    for _ in range(200):
        bits, stride = 2 ** int(draw.integers(4)), int(draw.integers(1, 33))
        shape = (draw.integers(1, 4), draw.integers(1, 4), 8 // bits, stride)
        values = draw.integers(2**bits, size=shape, dtype=np.uint8)
        packed = pack_bits(values.reshape(len(values), -1), bits, stride)
        shifts = bits * np.arange(8 // bits)[:, None]
        assert ((packed.reshape(*shape[:2], 1, stride) >> shifts) % 2**bits == values).all()


@pytest.mark.usefixtures("no_children")
@pytest.mark.parametrize("seed", range(5))
def test_no_file_of_any_shape_exceeds_its_budget(tmp_path, seed):
    draw = random.Random(seed)
    sizes = {"hidden": draw.choice([64, 96, 256]), "ffn": 32 * draw.randint(2, 16)}
    oracle = make_checkpoint(tmp_path / "model", FAMILIES[seed], blocks=draw.randint(1, 3), **sizes)
    weights = oracle.num_parameters()
    # A tiny model's graph or vocabulary is much of its file.
    budgets = {
        kind: overhead + int(weights * draw.uniform(5, 12) / 8)
        for kind, overhead in {"gguf": 20_000, "onnx": 20_000, "openvino": 300_000}.items()
    }
    targets = {kind: {"format": kind, "size": b, "method": "rtn"} for kind, b in budgets.items()}
    for kind, record in build(tmp_path / "model", tmp_path, targets)["targets"].items():
        assert record["weight_bytes"] <= budgets[kind]
        all_float = all(
            name.endswith("16") and "int" not in name for name in record["tensors"].values()
        )
        assert all_float or record["weight_bytes"] > 0.85 * budgets[kind]


def test_a_size_means_the_same_however_it_is_typed():
    draw = random.Random(0)
    for _ in range(500):
        unit, number = draw.choice(list(UNITS)), Decimal(draw.randint(100, 99999)) / 100
        spelled = "".join(draw.choice([letter, letter.upper()]) for letter in unit)
        assert parse_size(f"{number}{' ' * draw.randint(0, 2)}{spelled}") == int(
            number * UNITS[unit]
        )


def random_recipe(draw):
    def target():
        kind = draw.choice(["gguf", "onnx", "openvino"])
        goals = [
            {"type": "Q5_K_M" if kind == "gguf" else "int8"},
            {"size": "4.5bpw"},
            {"max_kld": 0.1},
        ]
        return {"format": kind, "method": draw.choice(["gptq", "awq", "rtn"]), **draw.choice(goals)}

    names = draw.sample(["a", "q4_k_m", "v1.5", "模型", "7", "no"], draw.randint(1, 4))
    return {
        "source": {"path": "me/model", "revision": draw.choice([None, "v1", "1234"])},
        "calibration": {"samples": draw.randint(1, 999)},
        "targets": {name: target() for name in names},
    }


def test_a_recipe_reads_the_same_in_any_style(tmp_path):
    draw, path = random.Random(0), tmp_path / "r.yaml"
    for _ in range(100):
        values = random_recipe(draw)
        style = {
            "default_flow_style": draw.choice([True, False, None]),
            "indent": draw.randint(2, 8),
        }
        text = draw.choice([yaml.safe_dump(values, **style), json.dumps(values, indent=2)])
        text = text.replace("\n", draw.choice(["\n", "\r\n", "\r", "  # é\n"]))
        path.write_bytes(text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"])))
        assert load_recipe(path, None, {})[1] == Recipe.model_validate(values)


def test_a_slip_of_the_hand_is_read_or_refused_by_its_file(tmp_path):
    draw, path, refusals = random.Random(0), tmp_path / "r.yaml", 0
    for _ in range(500):
        text = yaml.safe_dump(random_recipe(draw), default_flow_style=draw.choice([False, None]))
        at = draw.randrange(len(text))
        typed = draw.choice(["", *" \t\n:-,.'\"{}[]&*!|#x0"])
        path.write_bytes((text[:at] + typed + text[at + draw.randint(0, 2) :]).encode())
        try:
            load_recipe(path, None, {})
        except InputError as refusal:
            assert str(refusal).startswith(str(path))
            refusals += 1
    assert 250 < refusals < 500


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("columns", [64, 36])
def test_a_rounding_comes_back_from_the_cache_which_holds_only_its_bits(bits, columns):
    torch.manual_seed(bits)
    rounded = rtn(torch.randn(5, columns), qtype := integer_qtype(bits, 32, symmetric=False))
    flat = flattened({"w": rounded})
    assert torch.equal(unflattened(flat, "w", qtype).dequantize(), rounded.dequantize())
    codes = sum(t.nbytes for t in flat.values() if t.dtype == torch.uint8)
    assert codes == 5 * columns * (bits if columns == 64 else 8) // 8
