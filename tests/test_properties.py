"""These seeded property tests cover packing, size budgets and recipe parsing."""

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
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for name, qtype in QTYPES.items():
        shape = (rng.randint(1, 9), 256 * rng.randint(1, 3))
        weight = torch.randn(shape) ** rng.choice([1, 2, 3]) * 10 ** rng.uniform(-6, 1)
        matrix = rtn(weight * (torch.rand(shape) < rng.random()), qtype)
        found = gguf.dequantize(pack(matrix), gguf.GGMLQuantizationType[name])
        np.testing.assert_allclose(found, matrix.dequantize(), 1e-5, 1e-6 * abs(found).max())


def test_packed_bits_unpack():
    rng = np.random.default_rng(0)
    for _ in range(200):
        bits, stride = 2 ** int(rng.integers(4)), int(rng.integers(1, 33))
        shape = (rng.integers(1, 4), rng.integers(1, 4), 8 // bits, stride)
        values = rng.integers(2**bits, size=shape, dtype=np.uint8)
        packed = pack_bits(values.reshape(len(values), -1), bits, stride)
        shifts = bits * np.arange(8 // bits)[:, None]
        assert ((packed.reshape(*shape[:2], 1, stride) >> shifts) % 2**bits == values).all()


@pytest.mark.usefixtures("no_children")
@pytest.mark.parametrize("seed", range(5))
def test_no_file_of_any_shape_exceeds_its_budget(tmp_path, seed):
    rng = random.Random(seed)
    sizes = {"hidden": rng.choice([64, 96, 256]), "ffn": 32 * rng.randint(2, 16)}
    model = make_checkpoint(tmp_path / "model", FAMILIES[seed], blocks=rng.randint(1, 3), **sizes)
    weights = model.num_parameters()
    # A tiny model's graph or vocabulary is much of its file.
    budgets = {
        format_name: overhead + int(weights * rng.uniform(5, 12) / 8)
        for format_name, overhead in {"gguf": 20_000, "onnx": 20_000, "openvino": 300_000}.items()
    }
    targets = {
        format_name: {"format": format_name, "size": b, "method": "rtn"}
        for format_name, b in budgets.items()
    }
    for format_name, record in build(tmp_path / "model", tmp_path, targets)["targets"].items():
        assert record["weight_bytes"] <= budgets[format_name]
        all_float = all(
            name.endswith("16") and "int" not in name for name in record["tensors"].values()
        )
        assert all_float or record["weight_bytes"] > 0.85 * budgets[format_name]


def test_a_size_means_the_same_however_it_is_typed():
    rng = random.Random(0)
    for _ in range(500):
        unit, number = rng.choice(list(UNITS)), Decimal(rng.randint(100, 99999)) / 100
        mixed_case = "".join(rng.choice([letter, letter.upper()]) for letter in unit)
        assert parse_size(f"{number}{' ' * rng.randint(0, 2)}{mixed_case}") == int(
            number * UNITS[unit]
        )


def random_recipe(rng):
    def target():
        format_name = rng.choice(["gguf", "onnx", "openvino"])
        goals = [
            {"type": "Q5_K_M" if format_name == "gguf" else "int8"},
            {"size": "4.5bpw"},
            {"max_kld": 0.1},
        ]
        return {
            "format": format_name,
            "method": rng.choice(["gptq", "awq", "rtn"]),
            **rng.choice(goals),
        }

    names = rng.sample(["a", "q4_k_m", "v1.5", "模型", "7", "no"], rng.randint(1, 4))
    return {
        "source": {"path": "me/model", "revision": rng.choice([None, "v1", "1234"])},
        "calibration": {"samples": rng.randint(1, 999)},
        "targets": {name: target() for name in names},
    }


def test_a_recipe_reads_the_same_in_any_style(tmp_path):
    rng, path = random.Random(0), tmp_path / "r.yaml"
    for _ in range(100):
        values = random_recipe(rng)
        style = {
            "default_flow_style": rng.choice([True, False, None]),
            "indent": rng.randint(2, 8),
        }
        text = rng.choice([yaml.safe_dump(values, **style), json.dumps(values, indent=2)])
        text = text.replace("\n", rng.choice(["\n", "\r\n", "\r", "  # é\n"]))
        path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        assert load_recipe(path, None, {})[1] == Recipe.model_validate(values)


def test_a_recipe_with_a_typo_is_read_or_refused_with_its_path(tmp_path):
    rng, path, refusals = random.Random(0), tmp_path / "r.yaml", 0
    for _ in range(500):
        text = yaml.safe_dump(random_recipe(rng), default_flow_style=rng.choice([False, None]))
        at = rng.randrange(len(text))
        typed = rng.choice(["", *" \t\n:-,.'\"{}[]&*!|#x0"])
        path.write_bytes((text[:at] + typed + text[at + rng.randint(0, 2) :]).encode())
        try:
            load_recipe(path, None, {})
        except InputError as refusal:
            assert str(refusal).startswith(str(path))
            refusals += 1
    assert 250 < refusals < 500


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("columns", [64, 36])
def test_a_quantized_matrix_is_bit_packed_in_the_cache_and_restored(bits, columns):
    torch.manual_seed(bits)
    quantized = rtn(torch.randn(5, columns), qtype := integer_qtype(bits, 32, symmetric=False))
    flat = flattened({"w": quantized})
    assert torch.equal(unflattened(flat, "w", qtype).dequantize(), quantized.dequantize())
    codes = sum(t.nbytes for t in flat.values() if t.dtype == torch.uint8)
    assert codes == 5 * columns * (bits if columns == 64 else 8) // 8
