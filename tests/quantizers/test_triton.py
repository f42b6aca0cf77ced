"""The Triton kernels run in Triton's interpreter, compile for an H100, and need few launches."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from fixtures.quantizing import quantize_blocks
from quantizers.methods import method_named
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP, Attention, MoE
from quantizers.model.rope import Rope
from quantizers.qtypes import device_check
from quantizers.qtypes.error_feedback import factorize, quantize_gptq
from quantizers.qtypes.nearest import quantize_with_search
from tests.quantizers.test_methods import ALL_QTYPES, layer
from tests.support.launches import SHAPES_ONLY, CountingGpu
from tests.support.mock_gpu import CUDA, MockGpu, plug_in

triton = pytest.importorskip("triton")


def small(name):
    """Return a type with short super-blocks, since the interpreter is slow."""
    qtype = ALL_QTYPES[name]
    return replace(qtype, super_block=qtype.super_block and 2 * qtype.group)


def assert_as_on_the_cpu(monkeypatch, quantize, *inputs):
    monkeypatch.setattr("quantizers.qtypes.error_feedback.fast_dtype", lambda _: torch.float32)
    plug_in(monkeypatch, triton=True)
    with MockGpu():
        found = quantize(*(each.to(CUDA) for each in inputs)).dequantize().cpu()
    torch.testing.assert_close(found, quantize(*inputs).dequantize(), rtol=0, atol=0)


# Rows of 80 and 264 columns end in a short group or segment. Nine rows take two programs.
@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [
        ("Q8_0", 9, 96),
        ("Q4_1", 2, 64),
        ("IQ4_NL", 3, 64),
        ("int4-asym", 3, 80),
        ("int8-row-asym", 3, 264),
        ("Q4_K", 2, 128),
        ("Q6_K", 3, 96),
    ],
)
@pytest.mark.usefixtures("no_shortlist")
def test_the_fused_kernel_quantizes_as_the_cpu_does(monkeypatch, name, rows, columns):
    monkeypatch.setattr("quantizers.qtypes.error_feedback.BATCH_COLUMNS", 64)
    qtype, (weight, hessian) = small(name), layer(rows, columns)
    drift = 0.001 * torch.randn_like(weight) @ hessian
    weight[0] = drift[0] = 0

    def quantize(weight, hessian, drift):
        return quantize_gptq(weight, qtype, factorize(hessian, qtype, 0.5), drift)

    assert_as_on_the_cpu(monkeypatch, quantize, weight, hessian, drift)


# These have free signs, even signs with two entries in a vector, and the two kinds of shift.
@pytest.mark.parametrize("name", ["IQ2_S", "IQ3_XXS", "IQ1_S", "IQ1_M"])
def test_the_fused_kernel_searches_a_codebook_as_the_cpu_does(monkeypatch, name):
    qtype = small(name)
    half = triton.language.constexpr(len(qtype.codebook.entries) // 2)
    monkeypatch.setattr("quantizers.kernels.gpu.triton_gptq.ENTRIES", half)

    def quantize(weight, hessian):
        return quantize_gptq(weight, qtype, factorize(hessian, qtype, 0.5))

    assert_as_on_the_cpu(monkeypatch, quantize, *layer(1, qtype.super_block))


@pytest.mark.parametrize(("name", "columns"), [("Q4_K", 64), ("IQ4_NL", 64), ("int4-row", 200)])
def test_the_nearest_kernel_quantizes_as_the_cpu_does(monkeypatch, name, columns):
    weight, hessian = layer(3, columns)
    weight[0] = 0

    def quantize(weight, importance):
        return quantize_with_search(weight, small(name), importance)

    assert_as_on_the_cpu(monkeypatch, quantize, weight, hessian.diagonal())


@pytest.mark.parametrize("name", device_check.QTYPES)
def test_the_device_check_runs_the_fused_kernel(monkeypatch, name):
    def zero_codes(*args):
        args[-3].zero_()

    plug_in(monkeypatch, triton=True)
    monkeypatch.setattr(device_check, "QTYPES", {name: device_check.QTYPES[name]})
    monkeypatch.setattr("quantizers.kernels.search.uses_triton", lambda _: False)
    monkeypatch.setattr("quantizers.kernels.gpu.triton_gptq.quantize_batch", zero_codes)
    with MockGpu():
        assert f"{name} gave" in device_check.device_fault(CUDA)


def test_the_kernels_compile_for_an_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.triton_compile", "Q4_K", "IQ2_XS", "int4-row"]
    compiled = subprocess.check_output(command, env=environment, encoding="utf-8", timeout=300)
    assert compiled.split() == ["gptq_kernel"] * 2 + ["nearest_kernel", "gptq_kernel"]


def count_block(gpu, block, qtype):
    """Count what `gptq` launches for one block, on 64 sequences of 512 tokens."""
    decoder = Decoder(vocab=8, context=512, blocks=(block,))
    shapes = {f"0.{r}": shape for each in block for r, shape in each.sliced_shapes().items()}
    shapes["embedding"] = decoder.vocab, decoder.hidden
    qtypes = {f"0.{role}": qtype for each in block for role in each.matrices()}

    def allocate(shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=SHAPES_ONLY)

    with gpu:
        weights = {name: allocate(shape) for name, shape in shapes.items()}
        method, text = method_named("gptq").calibrated, allocate((64, 512), torch.long)
        next(quantize_blocks(method, decoder, weights.get, qtypes, text, torch.bfloat16, allocate))
    return gpu.launches


LLAMA_8B = (
    Attention(hidden=4096, epsilon=1e-5, heads=32, kv_heads=8, head_size=128, rope=Rope(5e5, 128)),
    MLP(hidden=4096, epsilon=1e-5, intermediate=14336),
)


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_S"])
def test_a_block_of_an_8b_takes_few_launches(monkeypatch, name):
    launches = count_block(CountingGpu(monkeypatch), LLAMA_8B, ALL_QTYPES[name])
    assert 0 < launches.by_name["triton"] < launches.by_name.total() < 5000
    # The host waits only to learn whether a Cholesky factorization has succeeded.
    assert launches.waits <= 8


QWEN3_30B = (
    Attention(hidden=2048, epsilon=1e-6, heads=32, kv_heads=4, head_size=128, rope=Rope(1e6, 128)),
    MoE(hidden=2048, epsilon=1e-6, intermediate=768, num_experts=128, top_k=8),
)


def uneven_routing(shape):
    """Return what the host reads of a batch: the tokens of each expert, or the whole routing."""
    random = torch.Generator().manual_seed(0)
    probs = (torch.randn(8192, 128, generator=random) + torch.linspace(0, 3, 128)).softmax(1)
    weights = probs * (probs >= probs.topk(8).values[:, -1:])
    return weights.count_nonzero(0) if len(shape) == 1 else torch.stack([probs, weights])


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_S"])
def test_a_block_of_128_experts_takes_few_launches(monkeypatch, name):
    launches = count_block(CountingGpu(monkeypatch, uneven_routing), QWEN3_30B, ALL_QTYPES[name])
    assert 0 < launches.by_name["triton"] < launches.by_name.total() < 10_000
    assert launches.waits < 50


@pytest.mark.parametrize(("name", "rows"), [("Q4_K", 2), ("Q8_0", 9), ("IQ2_XXS", 1)])
def test_a_batch_of_experts_is_quantized_as_each_is_alone(monkeypatch, name, rows):
    monkeypatch.setattr("quantizers.qtypes.error_feedback.BATCH_COLUMNS", 32)
    monkeypatch.setattr("quantizers.qtypes.error_feedback.fast_dtype", lambda _: torch.float32)
    qtype, (weight, hessian) = small(name), layer(2 * rows, 64)
    weights, hessians = weight.view(2, rows, 64), torch.stack([hessian, hessian.flip(0, 1)])
    scales = torch.linspace(0.5, 2, 128).view(2, 64)
    inputs = weights, hessians, scales, 0.001 * weights.flip(0) @ hessians

    def quantize(weight, hessian, scales, drift):
        factor = factorize(hessian, qtype, 0.5, scales)
        return quantize_gptq(weight, qtype, factor, drift).dequantize().cpu()

    plug_in(monkeypatch, triton=True)
    with MockGpu():
        found = quantize(*(each.to(CUDA) for each in inputs))
    assert torch.equal(found, torch.cat(list(map(quantize, *inputs))))
