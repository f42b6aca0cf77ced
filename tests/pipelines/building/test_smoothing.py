"""These tests check which files are smoothed, and the effect on a LoRA applied at run time."""

import gguf
import pytest
import torch

from converters.errors import InputError
from fixtures.lora import llama_cpp_logits, write_gguf_adapter
from pipelines.quantizing import kld_estimates as estimates
from quantizers.methods.smoothing_scales import norm_scales, smoothing_scales
from tests.support.checkpoints import make_checkpoint, save_weights
from tests.support.engines import build, kld, oracle_logits, random_ids
from tests.support.families import make_family
from tests.support.lora import save_lora

pytestmark = pytest.mark.usefixtures("no_children")
IDS = random_ids(64)


def gguf_targets(**targets):
    return {name: {"format": "gguf", **keys} for name, keys in targets.items()}


def norms_of(folder, record):
    tensors = gguf.GGUFReader(folder / record["path"]).tensors
    return [tensor.data.tolist() for tensor in tensors if "norm" in tensor.name]


def test_an_adapter_works_on_a_default_q8_0_as_on_rtns(tmp_path):
    source = tmp_path / "source"
    oracle = make_checkpoint(source)
    with torch.no_grad():
        for layer in oracle.model.layers:
            layer.post_attention_layernorm.weight[:2] *= 8  # outlier channels
    save_weights(source, oracle, pickled=False)
    expected = oracle_logits(save_lora(oracle, tmp_path / "lora"), IDS)
    adapter = write_gguf_adapter(source, tmp_path / "lora", tmp_path / "lora.gguf")
    q8_0 = {"type": "Q8_0"}
    targets = gguf_targets(
        default=q8_0, rtn=q8_0 | {"method": "rtn"}, on=q8_0 | {"smoothing": True}
    )
    default, rtn, smoothed = (
        kld(expected, llama_cpp_logits(tmp_path / record["path"], IDS[None], adapter)[0])
        for record in build(source, tmp_path, targets)["targets"].values()
    )
    assert default < 1.25 * rtn < kld(expected, oracle_logits(oracle, IDS)) / 20
    assert smoothed > 3 * default


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", "gptq"), ("llama", "awq"), ("mixtral", "gptq"), ("mixtral", "awq")],
)
def test_the_record_says_whether_the_norms_were_rescaled(tmp_path, family, method):
    """The targets share a cache, and two of them the same types."""
    make_family(tmp_path / "source", family)
    targets = gguf_targets(
        floats={"type": "f16"},
        narrow={"type": "Q4_0", "method": method},
        off={"type": "Q4_0", "method": method, "smoothing": False},
        wide={"type": "Q5_0", "method": method},
    )
    records = build(tmp_path / "source", tmp_path, targets)["targets"]
    original = norms_of(tmp_path, records["floats"])
    for name, record in records.items():
        rescaled = norms_of(tmp_path, record) != original
        assert record.get("smoothed", False) == rescaled == (name == "narrow")


def test_distillation_is_cached_apart_for_each_setting(tiny, tmp_path):
    best = {"type": "Q4_0", "effort": "best"}
    targets = gguf_targets(on=best, off=best | {"smoothing": False})
    on, off = build(tiny, tmp_path, targets)["targets"].values()
    assert on["tuning"]["klds"] != off["tuning"]["klds"]


@pytest.mark.parametrize(("tensors", "smoothed"), [({"*": "Q4_0"}, True), ({"*": "Q8_0"}, False)])
def test_a_mix_is_estimated_as_it_is_quantized(tiny, tmp_path, monkeypatch, tensors, smoothed):
    scales, real = [], estimates.matrix_klds

    def matrix_klds(weight, qtypes, sensitivity, *rest):
        scales.append(sensitivity.scales)
        return real(weight, qtypes, sensitivity, *rest)

    monkeypatch.setattr(estimates, "matrix_klds", matrix_klds)
    targets = gguf_targets(t={"size": "1MB", "tensors": tensors})
    assert build(tiny, tmp_path, targets)["targets"]["t"].get("smoothed", False) == smoothed
    assert any((each != 1).any() for each in scales[-10:]) == smoothed


def test_a_norms_scales_change_its_output_as_little_as_they_can():
    energies, weight = torch.ones(64).index_fill_(0, torch.tensor(7), 1e4), torch.randn(100, 64)
    scales, plain = (each(energies, [weight], True) for each in (norm_scales, smoothing_scales))
    torch.testing.assert_close(scales / scales[0], plain / plain[0])

    def change(scales):
        return (energies * (1 - 1 / scales) ** 2).sum()

    assert change(scales) < min(change(0.95 * scales), change(1.05 * scales), change(plain) / 10)


def test_nncfs_awq_counts_as_smoothing(tiny, tmp_path):
    target = {"format": "openvino", "type": "int4", "method": "nncf", "awq": True}
    assert build(tiny, tmp_path, {"t": target})["targets"]["t"]["smoothed"]
    with pytest.raises(InputError, match="NNCF smooths only with awq"):
        build(tiny, tmp_path, {"t": target | {"smoothing": False}})
