"""A new kind of layer, defined in this file alone, is quantized, measured and validated.

The layer is a gated short convolution, like LFM2's. The first one also leaves its input in the
`BlockState`, and a later one reads it, as Gemma 4's layers share their keys and values.
"""

import shutil
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from converters.checkpoint.layout import hf_layout, hf_shapes
from converters.config import read_config
from converters.errors import InputError
from converters.families import FAMILIES, llama
from converters.gguf.architectures import ARCHITECTURES
from converters.registry import FORMATS
from fixtures.sources import open_source
from quantizers.allocation.estimates import matrix_klds
from quantizers.allocation.sensitivity import sensitivities
from quantizers.distillation import training
from quantizers.kernels.matmul import linear
from quantizers.methods.rtn import RTN, rtn
from quantizers.model.forward import embed, final_states, logits
from quantizers.model.layers import Layer, ScalePair
from quantizers.model.sampling import sample
from quantizers.qtypes.qtype import integer_qtype
from tests.support.checkpoints import edit
from tests.support.engines import build, failed_checks, kld, random_ids
from tests.support.toy_format import TOY

pytestmark = pytest.mark.usefixtures("no_children")
SEQUENCES = random_ids(32 * 32).view(32, 32)
TEXT = {"samples": 16, "context": 64}


@dataclass(frozen=True, kw_only=True)
class ShortConv(Layer):
    norm = "attn_norm"
    input_projections = ("conv_in", "conv_gate")
    output_projection = "conv_out"
    float_matrices = ("kernel",)

    shares_input: bool

    def own_shapes(self):
        square = (self.hidden, self.hidden)
        roles = ("conv_in", "conv_gate", "conv_out")
        return dict.fromkeys(roles, square) | {"kernel": (2, self.hidden)}

    def shared_widths(self):
        return {"first_input": self.hidden} if self.shares_input else {}

    def scale_pairs(self):
        return [*super().scale_pairs(), ScalePair("conv_gate", ("conv_out",))]

    def new_cache(self, sequences, length, like):
        return like.new_zeros(sequences, 1, self.hidden)

    def cache_bytes(self, length, dtype):
        return self.hidden * dtype.itemsize

    def inner(self, params, x, shared, cache=None):
        inputs = params.project("conv_in", x)
        if self.shares_input:
            shared["first_input"] = inputs.float()
        else:
            inputs = inputs + 2 * shared["first_input"].to(inputs)
        cache = self.new_cache(len(x), 1, x) if cache is None else cache
        previous = torch.cat([cache, inputs[:, :-1]], dim=1)
        cache.copy_(inputs[:, -1:].detach())
        convolved = previous * params["kernel"][0] + inputs * params["kernel"][1]
        return convolved.tanh() * params.project("conv_gate", x)


def describe(config):
    """Put the new layer in place of attention in the first and the last of three blocks."""
    decoder = llama.describe(config)
    attention, mlp = decoder.blocks[0]
    conv = partial(ShortConv, hidden=decoder.hidden, epsilon=decoder.epsilon)
    mixers = (conv(shares_input=True), attention, conv(shares_input=False))
    return replace(decoder, blocks=tuple((mixer, mlp) for mixer in mixers))


MODULES = {role: f"conv.{role}" for role in ("conv_in", "conv_gate", "conv_out", "kernel")}
CONVOLVED = replace(
    llama.LLAMA,
    name="convolved",
    model_type="convolved",
    describe=describe,
    tensors=llama.TENSORS | llama.layer_tensors(**MODULES),
)


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    """Register the family and the toy format, and return a random checkpoint's folder."""

    monkeypatch.setitem(FAMILIES, "convolved", CONVOLVED)
    monkeypatch.setitem(ARCHITECTURES, "convolved", ARCHITECTURES["llama"])
    monkeypatch.setitem(FORMATS, "toy", TOY)
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("model*"))
    edit(folder / "config.json", model_type="convolved", tie_word_embeddings=False)
    decoder = describe(read_config(folder))
    torch.manual_seed(0)
    # Trained models have a few outlier channels, which calibration exploits.
    outliers = torch.ones(decoder.hidden).index_fill_(0, torch.arange(0, 64, 16), 6.0) / 2
    tensors = {
        name: outliers.clone() if len(shape) == 1 else torch.randn(shape) * min(shape) ** -0.5
        for name, shape in hf_shapes(hf_layout(CONVOLVED, decoder), decoder).items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def predictions(source, ids, changed=()):
    weights = (source.saved.tensors | dict(changed)).get
    return logits(source.decoder, weights, final_states(source.decoder, weights, ids, int))


def test_gptq_and_size_quantize_it_through_the_toy_format(model, tmp_path):
    toy = {"format": "toy", "kld_limit": 5}
    targets = {"rtn": toy | {"type": "four", "method": "rtn"}, "gptq": toy | {"type": "four"}}
    records = build(model, tmp_path / "out", targets, True, calibration=TEXT)["targets"]
    size = records["gptq"]["weight_bytes"]
    targets = {"mix": toy | {"size": f"{size}B"}}
    records |= build(model, tmp_path / "mix", targets, True, calibration=TEXT)["targets"]

    assert [failed_checks(record) for record in records.values()] == [{}] * 3
    assert "tensors" in [check["name"] for check in records["gptq"]["checks"]]
    assert records["gptq"]["smoothed"]
    assert records["mix"]["weight_bytes"] <= size
    assert len({records["mix"]["tensors"][name] for name in records["mix"]["tensors"]}) > 1
    assert "0.conv_in" in records["mix"]["tensors"] and "0.kernel" not in records["mix"]["tensors"]
    assert records["mix"]["kld"] < 0.9 * records["gptq"]["kld"] < 0.7 * records["rtn"]["kld"]


@pytest.mark.parametrize("name", sorted(FORMATS))
def test_a_real_format_refuses_it_by_name(model, tmp_path, name):
    with pytest.raises(
        InputError, match=f"{name} cannot hold this model's .*ShortConv.*Choose toy"
    ):
        build(model, tmp_path / "out", {"t": {"format": name, "type": "f16"}})
    assert not (tmp_path / "out").exists()


def test_calibration_refuses_a_layer_with_a_matrix_that_it_would_miss(model, tmp_path, monkeypatch):
    monkeypatch.setattr(ShortConv, "input_projections", ("conv_in",))
    with pytest.raises(InputError, match=r"ShortConv layers\. .*method: rtn"):
        build(model, tmp_path / "out", {"t": {"format": "toy", "type": "four"}})


def test_sampling_with_its_cache_agrees_with_the_forward_pass(model):
    source, random = open_source(model, "tiny"), torch.Generator()
    ids = sample(source.decoder, source.weight, [([5], 1e-6)], 30, 520, random, torch.float32, int)
    assert len(ids.unique()) > 5
    assert predictions(source, ids)[0, :-1].argmax(-1).equal(ids[0, 1:])


def test_sensitivities_follow_what_it_shares_with_a_later_layer(model):
    source, qtype = open_source(model, "tiny"), integer_qtype(4, 32)
    # Without its output projection, the first layer acts only through the shared tensor.
    source.saved.tensors["0.conv_out"] = torch.zeros(64, 64)
    found = sensitivities(source.decoder, source.weight, SEQUENCES, torch.float32, int)
    weight = source.weight("0.conv_in")
    (estimate,) = matrix_klds(weight, [qtype], found["0.conv_in"], RTN)
    changed = predictions(source, SEQUENCES, {"0.conv_in": rtn(weight, qtype).dequantize()})
    assert kld(predictions(source, SEQUENCES), changed) == pytest.approx(estimate, rel=0.35)


def test_distillation_follows_what_it_shares_with_a_later_layer(model):
    source, ids = open_source(model, "tiny"), SEQUENCES[:2]
    decoder, weight = source.decoder, source.weight("0.conv_in")
    source.saved.tensors["0.conv_out"] = torch.zeros(64, 64)
    head, targets = source.weight("head"), final_states(decoder, source.weight, ids, int)
    matrix = rtn(1.1 * weight, integer_qtype(8, 32))
    scales = {"0.conv_in": torch.zeros(64, 2, 1), "final_norm": torch.zeros(64)}
    loss_grad = partial(training.kld_grad, decoder, head, head, linear, targets)
    checkpoints = embed(decoder, source.weight, ids).map(lambda t: torch.empty(3, *t.shape))

    def student(name):
        return matrix if name == "0.conv_in" else source.weight(name)

    found = training.gradients(decoder, student, scales, ids, loss_grad, torch.float32, checkpoints)
    slope, weight = dict(found)["0.conv_in"].sum() / ids.numel(), matrix.dequantize()
    up, down = (
        kld(predictions(source, ids), predictions(source, ids, {"0.conv_in": weight * scale}))
        for scale in (1.001, 0.999)
    )
    assert float(slope) == pytest.approx((up - down) / 0.002, rel=0.02)
