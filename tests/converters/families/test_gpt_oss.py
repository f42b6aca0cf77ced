"""These test what only gpt-oss has: experts in MXFP4, and replies in several parts."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from converters.checkpoint.source import describe
from converters.config import read_config
from converters.gguf.architectures import ARCHITECTURES
from converters.gguf.network import rope_keys, rope_tables
from fixtures.sources import open_source
from quantizers.model.layers.clamped_moe import ClampedMoE, Mxfp4MoE
from tests.support.checkpoints import SHARED, need_shared, read, write
from tests.support.engines import (
    build,
    engine_for,
    failed_checks,
    kld,
    oracle_logits,
    random_ids,
)
from tests.support.families import make_family

pytestmark = pytest.mark.usefixtures("no_children")
IDS = random_ids(60)


def claim_mxfp4(folder):
    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    write(folder / "config.json", read(folder / "config.json") | settings)


def make_mxfp4(folder):
    """Give the experts random codes. The oracle gets what transformers makes of them."""
    oracle = make_family(folder, "gpt-oss")
    saved = load_file(folder / "model.safetensors")
    for name, stack in oracle.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = saved.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
            saved |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(saved, folder / "model.safetensors")
    claim_mxfp4(folder)
    return oracle


def test_every_target_copies_the_experts_bit_for_bit(tmp_path):
    oracle = make_mxfp4(tmp_path / "source")
    targets = {m: {"format": "gguf", "type": "Q4_0", "method": m} for m in ("gptq", "awq", "rtn")}
    targets |= {"f32": {"format": "gguf", "type": "f32"}, "mix": {"format": "gguf", "size": "7bpw"}}
    sections = {"calibration": {"samples": 16, "context": 64}}
    records = build(tmp_path / "source", tmp_path, targets, validate=True, **sections)["targets"]
    assert [failed_checks(record) for record in records.values()] == [{}] * 5
    assert records["gptq"]["kld"] < records["rtn"]["kld"]
    # llama.cpp rounds the inputs of MXFP4 to int8, which sends a few tokens to other experts.
    actual = engine_for(tmp_path / "f32").score(IDS.tolist())
    assert np.median(list(map(kld, oracle_logits(oracle, IDS), actual))) < 3e-4

    experts = oracle.model.layers[1].mlp.experts
    gate_up = experts.gate_up_proj.detach().mT
    stacks = {"gate": gate_up[:, ::2], "up": gate_up[:, 1::2], "down": experts.down_proj.data.mT}
    scales = load_file(tmp_path / "source" / "model.safetensors")
    for record in records.values():
        stored = {each.name: each for each in gguf.GGUFReader(tmp_path / record["path"]).tensors}
        for role, expected in stacks.items():
            tensor = stored[f"blk.1.ffn_{role}_exps.weight"]
            assert tensor.tensor_type.name == record["tensors"][f"1.{role}"] == "MXFP4"
            assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), expected)
        exponents = scales["model.layers.1.mlp.experts.down_proj_scales"]
        assert np.array_equal(tensor.data[..., ::17], exponents)


def test_a_merged_fine_tune_has_float_experts_whatever_its_config_says(tmp_path):
    make_family(tmp_path, "gpt-oss")
    claim_mxfp4(tmp_path)
    assert type(describe(read_config(tmp_path))[1].blocks[0][1]) is Mxfp4MoE
    assert type(open_source(tmp_path, "tiny").decoder.blocks[0][1]) is ClampedMoE


def test_the_published_ramp_of_yarn_is_written_as_llama_cpps_converter_writes_it():
    need_shared()
    _, decoder = describe(read_config(SHARED / "gpt-oss"))
    arch = ARCHITECTURES["gpt-oss"]
    keys = rope_keys(rope := arch.rope(decoder), arch)
    assert rope != decoder.global_rope and not rope_tables(rope)
    scaling = [keys.pop(f"rope.scaling.{k}") for k in ("type", "factor", "original_context_length")]
    assert scaling == ["yarn", 32, 4096]
    assert keys == {"rope.dimension_count": 64, "rope.freq_base": 150000}
