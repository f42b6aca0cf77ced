"""Check GGUF's bytes against the gguf package's decoders and against llama.cpp itself."""

import ctypes
import re

import gguf
import llama_cpp
import numpy as np
import pytest
import torch

from converters.gguf import GgufTarget
from converters.gguf.blocks import QTYPES, TYPE_NAMES, pack
from converters.gguf.codebooks import CODEBOOK_QTYPES
from converters.gguf.converter import GgufConverter
from converters.gguf.plan import file_tensors
from converters.gguf.presets import FLOAT_PRESETS, PRESETS
from fixtures.sources import open_source
from quantizers.methods.rtn import rtn
from tests.support.checkpoints import make_checkpoint
from tests.support.engines import build, engine_for, kld, quantized_logits, random_ids
from tests.support.families import make_family


def awkward_weights():
    torch.manual_seed(0)
    weight = torch.randn(8, 512) * torch.logspace(-8, 1, 8)[:, None]
    weight[0], weight[5, 32:64], weight[6], weight[7, :256] = 0, 0, weight[6].abs() + 1, 0
    return weight


@pytest.mark.parametrize("name", QTYPES)
def test_stock_decoders_read_back_our_values(name):
    matrix, kind = rtn(awkward_weights(), QTYPES[name]), gguf.GGMLQuantizationType[name]
    packed, expected = pack(matrix), matrix.dequantize().numpy()
    np.testing.assert_allclose(gguf.dequantize(packed, kind), expected, rtol=1e-6, atol=1e-12)

    symbol = name.lower().replace("_k", "_K")
    found = np.empty_like(expected)
    pointers = (array.ctypes.data_as(ctypes.c_void_p) for array in (packed, found))
    getattr(llama_cpp.llama_cpp._lib, f"dequantize_row_{symbol}")(
        *pointers, ctypes.c_int64(found.size)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("name", CODEBOOK_QTYPES)
def test_a_codebook_is_decoded_to_the_bit(name):
    torch.manual_seed(0)
    qtype = QTYPES[name]
    matrix = rtn(torch.randn(256, 1024) ** 3 / 4 + torch.randn(256, 1024), qtype)
    found = gguf.dequantize(pack(matrix), gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(found, matrix.dequantize().numpy())
    levels = torch.tensor(qtype.levels)[matrix.codes.long()].view(-1, qtype.codebook.size)
    entries = levels.abs() if qtype.codebook.signs else (levels / 8).round()
    assert len(entries.unique(dim=0)) > 0.99 * len(qtype.codebook.entries)


def tensor_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def types_by_llama_quantize(path, preset):
    """Return the type that llama-quantize gives each tensor, from the log of a dry run."""
    options, log = llama_cpp.llama_model_quantize_default_params(), []
    options.ftype, options.dry_run = gguf.LlamaFileType[f"MOSTLY_{preset}"], True
    if PRESETS[preset] in CODEBOOK_QTYPES:
        options.imatrix = ctypes.pointer(llama_cpp.llama_model_imatrix_data())
    listener = llama_cpp.llama_log_callback(lambda _, text, __: log.append(text))
    llama_cpp.llama_log_set(listener, None)
    try:
        assert llama_cpp.llama_model_quantize(bytes(path), b"", ctypes.byref(options)) == 0
    finally:
        llama_cpp.llama_log_set(llama_cpp._logger.llama_log_callback, None)
    lines = re.findall(r"\] (\S+) .*type = +(\w+), size.*?(?:\((\w+)\))?\n", b"".join(log).decode())
    return {name: (after or before).upper() for name, before, after in lines if before != "f32"}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama3", {"hidden": 256, "ffn": 256, "blocks": 16, "heads": 4}),
        ("aquila", {"hidden": 256, "ffn": 288, "blocks": 8, "heads": 4, "kv_heads": 4}),
        ("chatglm3", {"hidden": 256, "ffn": 144, "blocks": 8, "heads": 4, "kv_heads": 2}),
        ("llama3", {"hidden": 64, "ffn": 64, "blocks": 80}),
        ("llama3", {"hidden": 256, "ffn": 256, "blocks": 8, "heads": 4, "kv_heads": 1}),
    ],
)
def test_presets_choose_the_types_that_llama_quantize_does(tmp_path, family, sizes):
    make_checkpoint(tmp_path / "source", family, **sizes)
    source = open_source(tmp_path / "source", "tiny")
    build(tmp_path / "source", tmp_path, {"f16": {"format": "gguf", "type": "f16"}})
    for preset in PRESETS.keys() - set(FLOAT_PRESETS):
        expected = types_by_llama_quantize(tmp_path / "f16" / "model-f16.gguf", preset)
        qtypes = GgufConverter().plan(source, GgufTarget(format="gguf", type=preset), None).qtypes
        matrices = source.decoder.matrices()
        found = {
            name: TYPE_NAMES.get(qtypes.get(parts[0]), "F16")
            for name, parts in file_tensors(source).items()
            if parts[0] in matrices
        }
        assert found == expected, preset


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Return a model with rows of 256, which every type fits."""
    folder = tmp_path_factory.mktemp("wide")
    make_checkpoint(folder, "aquila", hidden=256, ffn=256, heads=4, kv_heads=2)
    return folder


ONE_OF_EACH = ("Q2_K", "Q3_K_S", "Q4_K_M", "Q5_K_S", "Q6_K", "IQ4_XS", "IQ4_NL")
ONE_OF_EACH += ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
ONE_OF_EACH += ("IQ3_XXS", "IQ2_S", "IQ1_M", "IQ1_S")  # these use the other three i-quants too


@pytest.mark.parametrize("method", ["gptq", "awq", "rtn"])
@pytest.mark.parametrize("preset", ONE_OF_EACH)
def test_the_engine_computes_with_our_codes(wide, tmp_path, preset, method):
    target = {"format": "gguf", "type": preset, "method": method}
    record = build(wide, tmp_path, {"t": target})["targets"]["t"]
    ids = random_ids(64)
    # The remaining error is the engine's rounding of activations to 8 bits.
    assert (
        kld(quantized_logits(wide, target, ids), engine_for(tmp_path / "t").score(ids.tolist()))
        < 0.003
    )
    assert (
        record["tensors"]["1.gate"]
        == tensor_types(tmp_path / record["path"])["blk.1.ffn_gate.weight"]
    )


@pytest.mark.parametrize("preset", FLOAT_PRESETS)
def test_float_types(tiny, tmp_path, preset):
    target = {"format": "gguf", "type": preset}
    record = build(tiny, tmp_path, {"t": target})["targets"]["t"]
    ids, types = random_ids(64), tensor_types(tmp_path / record["path"])
    assert (
        kld(quantized_logits(tiny, target, ids), engine_for(tmp_path / "t").score(ids.tolist()))
        < 0.002
    )
    assert set(types.values()) == {"F32", preset.upper()}
    assert "output.weight" not in types


def test_a_block_without_rope_is_permuted_as_by_llama_cpps_converter(tmp_path):
    """The logits are the same either way, but adapters and other tools' files assume this order."""
    oracle = make_family(tmp_path / "source", "smollm3")
    build(tmp_path / "source", tmp_path, {"t": {"format": "gguf", "type": "f32"}})
    stored = {t.name: t.data for t in gguf.GGUFReader(tmp_path / "t" / "model-f32.gguf").tensors}
    q = oracle.model.layers[3].self_attn.q_proj.weight.detach().numpy()
    expected = q.reshape(4, 2, 8, 64).swapaxes(1, 2).reshape(64, 64)
    np.testing.assert_array_equal(stored["blk.3.attn_q.weight"], expected)


@pytest.mark.parametrize(("features", "repacks"), [(b"AVX2 = 1", True), (b"AMX_INT8 = 1", False)])
def test_only_amx_loses_llama_cpps_repacked_kernels(tiny, tmp_path, monkeypatch, features, repacks):
    build(tiny, tmp_path, {"t": {"format": "gguf", "type": "f16"}})
    monkeypatch.setattr(llama_cpp, "llama_print_system_info", lambda: features)
    assert engine_for(tmp_path / "t").llama.model_params.use_extra_bufts == repacks
