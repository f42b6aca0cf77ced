"""Checkpoints that are already quantized are dequantized, or refused with the cause."""

import re
from dataclasses import replace
from math import ceil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from converters.checkpoint.layout import hf_layout, hf_shapes
from converters.checkpoint.quantization_config import Scheme, read_schemes
from converters.checkpoint.shards import Folder
from converters.checkpoint.source import describe, read_source
from converters.checkpoint.weights import ALREADY_QUANTIZED, read_weights
from converters.config import read_config
from fixtures.sources import open_source
from pipelines import InputError
from pipelines.inputs import model as inputs_model
from pipelines.inputs.model import open_model
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.planning.summary import plan_text
from pipelines.recipe.reading import load_recipe
from pipelines.recipe.sections import SourceSettings
from pipelines.store.fingerprint import network_text
from pipelines.store.hashes import digest, file_hash
from tests.support.checkpoints import SHARED, edit, make_checkpoint, need_shared, resave
from tests.support.engines import (
    FLOAT_TARGETS,
    build,
    engine_for,
    failed_checks,
    kld,
    oracle_logits,
    random_ids,
)
from tests.support.families import make_family
from tests.support.writable_hub import Repo

pytestmark = [pytest.mark.usefixtures("no_children"), pytest.mark.filterwarnings("ignore:::peft")]

UP, SHAPE, E4M3 = "model.layers.0.mlp.up_proj", (128, 64), torch.float8_e4m3fn
FP8 = {"quant_method": "fp8", "weight_block_size": [48, 48]}


def compressed(layout, *groups, **more):
    listed = {f"group_{index}": {"weights": item} for index, item in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": listed, **more}


def expand_blocks(per_block, block, shape=SHAPE):
    return torch.kron(per_block.float(), torch.ones(block))[: shape[0], : shape[1]]


def packed(codes, bits):
    """Pack each row's codes into one long integer, and cut it into int32 words."""
    rows = [sum(c << bits * j for j, c in enumerate(row)) for row in codes.tolist()]
    size = 4 * ceil(codes.shape[1] * bits / 32)
    data = torch.tensor([list(row.to_bytes(size, "little")) for row in rows], dtype=torch.uint8)
    return data.view(torch.int32)


# Each of these returns a module's tensors, and the matrix that they dequantize to.
def fp8(block, name="weight_scale", shape=SHAPE):
    codes = (50 * torch.randn(shape)).to(E4M3)
    scales = (1 + torch.rand([ceil(n / side) for n, side in zip(shape, block, strict=True)])) / 600
    stored = {"weight": codes, name: scales.squeeze() if block == SHAPE else scales}
    return stored | {"input_scale": torch.ones(1)}, codes.float() * expand_blocks(
        scales, block, shape
    )


def int8():
    codes, zeros = (torch.randint(-128, 128, size).char() for size in (SHAPE, (128, 1)))
    stored = {"weight": codes, "weight_scale": torch.rand(128, 1), "weight_zero_point": zeros}
    return stored, (codes.float() - zeros) * stored["weight_scale"]


def pack(bits, asymmetric=False, reordered=False):
    codes, zeros = (torch.randint(1 << bits, size) for size in (SHAPE, (128, 4)))
    groups = (torch.randperm(64) if reordered else torch.arange(64)) // 16
    scales = torch.rand(128, 4).bfloat16()
    stored = {"weight_packed": packed(codes, bits), "weight_scale": scales}
    stored["weight_shape"] = torch.tensor(SHAPE)
    stored |= {"weight_zero_point": packed(zeros.T, bits).T.contiguous()} if asymmetric else {}
    stored |= {"weight_g_idx": groups.int()} if reordered else {}
    zero = zeros[:, groups] if asymmetric else 1 << bits - 1
    return stored, (codes - zero) * scales.float()[:, groups]


def nvfp4():
    codes, scales = torch.randint(16, SHAPE), (1 + 99 * torch.rand(128, 4)).to(E4M3)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
    stored = {"weight_packed": packed(codes, 4).view(torch.uint8), "weight_scale": scales}
    stored |= {"weight_global_scale": torch.tensor([512.0]), "input_global_scale": torch.ones(1)}
    return stored, values * expand_blocks(scales, (1, 16)) / 512


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 16}
ASYMMETRIC_ACT_ORDER = INT4 | {"symmetric": False, "actorder": "group"}
BY_ROW = {"type": "float", "strategy": "channel"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 8, "data_type": "fp", "fmt": "e4m3"}


def fp8_with_a_vector_of_scales():
    stored, matrix = fp8((1, 64))
    return stored | {"weight_scale": stored["weight_scale"].flatten()}, matrix


CASES = {
    "AutoRound's blocks": (
        AUTO_ROUND | {"group_size": [48, 48]},
        lambda: fp8((48, 48), "weight_scale_inv"),
    ),
    "AutoRound's rows": (AUTO_ROUND | {"group_size": -1}, fp8_with_a_vector_of_scales),
    "blocks": (FP8, lambda: fp8((48, 48), "weight_scale_inv")),
    "one scale": ({"quant_method": "fp8"}, lambda: fp8(SHAPE, "weight_scale_inv")),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, lambda: fp8((1, 64))),
    "float": (compressed("float-quantized", BY_ROW), lambda: fp8((1, 64))),
    "float blocks": (
        compressed("float-quantized", BY_ROW | {"strategy": "block", "block_structure": [48, 32]}),
        lambda: fp8((48, 32)),
    ),
    "int8": (compressed("int-quantized", {"strategy": "channel", "symmetric": False}), int8),
    "int4": (compressed("pack-quantized", INT4), lambda: pack(4)),
    "act-order": (compressed("pack-quantized", ASYMMETRIC_ACT_ORDER), lambda: pack(4, True, True)),
    "int3": (compressed("pack-quantized", INT4 | {"num_bits": 3}), lambda: pack(3, True)),
    "mixed": (compressed("mixed-precision", BY_ROW, INT4, INT4 | {"num_bits": 8}), lambda: pack(8)),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", INT4 | {"type": "float", "strategy": "tensor_group"}),
        nvfp4,
    ),
}


def store(folder, settings, modules):
    def change(tensors):
        for module, stored in modules.items():
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{last}": t for last, t in stored.items() if t is not None}
        return tensors

    resave(folder, change)
    edit(folder / "config.json", quantization_config=settings)


def headers_only(folder):
    """Return the folder as the Hub reader gives it, with headers in place of weights."""
    header = {name: t.to("meta") for name, t in load_file(folder / "model.safetensors").items()}
    return Folder(folder, {"model.safetensors": header})


@pytest.mark.parametrize("case", CASES)
def test_a_matrix_is_dequantized_and_its_header_is_enough_to_plan(folder, case):
    settings, make = CASES[case]
    stored, expected = make()
    store(folder, settings, {UP: stored})
    source = open_source(folder, "tiny")
    assert torch.equal(source.weight("0.up"), expected)
    assert torch.equal(source.saved.tensors["0.up"][50:101].dequantize(), expected[50:101])
    for item in (source, read_source(headers_only(folder), None, "tiny", None)):
        assert item.derived_matrices() == {"0.up": SHAPE}
        assert item.warnings == (ALREADY_QUANTIZED,)
        names = {"act-order": "int4", "mixed": "int8", "nvfp4": "NVFP4"}
        assert item.quantization == (case if case[:3] == "int" else names.get(case, "FP8"))


def test_fused_rows_are_dequantized_before_an_adapter_is_merged(tmp_path):
    make_checkpoint(tmp_path / "base", "phi3")
    fused, (stored, matrix) = "model.layers.0.mlp.gate_up_proj", fp8((48, 48), shape=(256, 64))
    store(tmp_path / "base", FP8, {fused: stored})
    peft.LoraConfig(r=2, lora_alpha=6).save_pretrained(tmp_path / "lora")
    a, b = torch.randn(2, 64), torch.randn(256, 2)
    factors = {f"{fused}.lora_A.weight": a, f"{fused}.lora_B.weight": b}
    save_file(factors, tmp_path / "lora" / "adapter_model.safetensors")
    source = read_source(Folder(tmp_path / "base"), Folder(tmp_path / "lora"), "tiny", None)
    merged = torch.cat([source.weight("0.gate"), source.weight("0.up")])
    torch.testing.assert_close(merged, matrix + 3 * b @ a)


def test_experts_in_fp8_are_built_and_validated(tmp_path):
    folder, modules, floats = tmp_path / "source", {}, {}
    oracle = make_family(folder, "qwen3-moe")
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            weight = fp8((48, 48), "weight_scale_inv", tensor.shape)
            modules[name.removesuffix(".weight")], floats[name] = weight
    resave(folder, lambda tensors: tensors | floats)
    oracle = type(oracle).from_pretrained(folder)
    expected = oracle_logits(oracle, ids := random_ids(60))
    store(folder, FP8, modules)
    targets = {"float": FLOAT_TARGETS["gguf"], "q": {"format": "gguf", "type": "Q4_0"}}
    # With no text named, the model writes its own, so the sampler reads the matrices too.
    manifest = build(folder, tmp_path, targets, True, calibration={"samples": 4, "context": 64})
    assert [failed_checks(record) for record in manifest["targets"].values()] == [{}, {}]
    assert kld(expected, engine_for(tmp_path / "float").score(ids.tolist())) < 1e-4


def test_a_plan_from_the_hub_warns_and_fetches_no_weights(folder, tmp_path, hub):
    stored, expected = pack(4, True, True)
    store(folder, CASES["act-order"][0], {UP: stored})
    hub.repos["me/x"] = Repo(commits=[{path.name: path.read_bytes() for path in folder.iterdir()}])
    recipe = {"source": "me/x", "targets": {"t": FLOAT_TARGETS["gguf"]}}
    plan = preflight(load_recipe(recipe, None, {})[1], Request(tmp_path / "out"))
    assert ALREADY_QUANTIZED in plan_text(plan)
    assert not list(plan.model.folders[0].glob("*.safetensors"))
    assert torch.equal(inputs_model.download_weights(plan.model).source.weight("0.up"), expected)


def test_the_fingerprint_depends_on_the_block_size(folder):
    store(folder, FP8, {UP: fp8((48, 48))[0]})
    before = open_model(SourceSettings(path=str(folder))).fingerprint
    edit(folder / "config.json", quantization_config=FP8 | {"weight_block_size": [50, 50]})
    assert open_model(SourceSettings(path=str(folder))).fingerprint != before


def test_the_fingerprint_of_a_quantized_source_hashes_the_released_text(folder):
    store(folder, CASES["act-order"][0], {UP: pack(4, True, True)[0]})
    model = open_model(SourceSettings(path=str(folder)))
    scheme = "Scheme(integer=True, bits=4, block=(1, 16), asymmetric=True, reordered=True)"
    hashes = [file_hash(folder / "model.safetensors")]
    assert model.fingerprint == digest(network_text(model.source.decoder), hashes, scheme)


@pytest.mark.parametrize("name", ["granite-3.3-8b-fp8", "qwen3-30b-a3b-fp8", "qwen3-32b-fp8"])
def test_published_configs(name):
    need_shared()
    config = read_config(folder := SHARED / "variants" / name)
    family, decoder = describe(config)
    decoder, header = replace(decoder, blocks=decoder.blocks[:1]), {}
    for key, shape in hf_shapes(hf_layout(family, decoder), decoder).items():
        is_fp8 = key.endswith("_proj.weight")
        header[key] = torch.empty(shape, dtype=E4M3 if is_fp8 else torch.bfloat16, device="meta")
        if is_fp8 and "granite" in name:
            header[f"{key}_scale"] = torch.empty(shape[0], 1, device="meta")
        elif is_fp8:
            header[f"{key}_scale_inv"] = torch.empty([n // 128 for n in shape], device="meta")
    listed = Folder(folder, {"model.safetensors": header})
    saved = read_weights(listed, None, family, decoder, read_schemes(config), False)
    block = (1, decoder.hidden) if "granite" in name else (128, 128)
    assert saved.tensors["0.q"].scheme == Scheme(False, 8, block)


FAULTS = {
    "its scale is missing": ("blocks", {}, {"weight_scale_inv": None}),
    "its weight is missing": ("blocks", {}, {"weight": None}),
    "scale of float32 [2, 3], which": ("blocks", {}, {"weight_scale_inv": torch.ones(2, 3)}),
    "scale of uint8 [3, 2], which": ("blocks", {}, {"weight_scale_inv": torch.ones(3, 2).byte()}),
    "may or may not have been applied": ("blocks", {}, {"weight": torch.ones(SHAPE)}),
    "not finite": ("blocks", {}, {"weight": torch.full(SHAPE, torch.nan).to(E4M3)}),
    "weight_block_size must be": ("blocks", {"weight_block_size": [0.5, 48]}, {}),
    "its zero point is missing": ("act-order", {}, {"weight_zero_point": None}),
    "zero point of int32 [4, 16]": (
        "act-order",
        {},
        {"weight_zero_point": torch.ones(4, 16).int()},
    ),
    "its g_idx is missing": ("act-order", {}, {"weight_g_idx": None}),
    "g_idx of int32 [64]": ("act-order", {}, {"weight_g_idx": torch.arange(64).int()}),
    "shape of int64 [2]": ("int4", {}, {"weight_shape": torch.tensor([128, 60])}),
    "which is not [128, 64]": ("int4", {}, {"weight_packed": torch.ones(128, 16).int()}),
    "its global scale is missing": ("nvfp4", {}, {"weight_global_scale": None}),
    "fits several": ("int4", compressed("dense", INT4, INT4 | {"group_size": 20}), {}),
    "transform_config rotates": ("int4", {"transform_config": {"config_groups": {"u": {}}}}, {}),
    "sparse compression": ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}),
    "'marlin-24' is not supported": ("int4", {"format": "marlin-24"}, {}),
    "strategy 'token'": ("int4", compressed("dense", INT4 | {"strategy": "token"}), {}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_cannot_be_dequantized_correctly_is_refused(folder, tmp_path, message):
    case, changes, tensors = FAULTS[message]
    settings, make = CASES[case]
    store(folder, settings | changes, {UP: make()[0] | tensors})
    with pytest.raises(InputError, match=re.escape(message)):
        build(folder, tmp_path / "out", {"t": FLOAT_TARGETS["gguf"]})


@pytest.mark.parametrize(
    ("repo", "method", "recorded", "guess"),
    [
        ("unsloth/Tiny-unsloth-bnb-4bit", "bitsandbytes", None, " (probably unsloth/Tiny)"),
        ("you/Tiny-GPTQ", "gptq", "author/Tiny", " (probably author/Tiny)"),
        ("you/small", "awq", "/home/you/merged", ""),
    ],
)
@pytest.mark.parametrize("pickled", [False, True])
def test_an_unreadable_quantized_copy_gets_advice_from_headers_alone(
    folder, tmp_path, monkeypatch, repo, method, recorded, guess, pickled
):
    store(folder, {"quant_method": method}, {UP: {"weight": torch.ones(4096, 1).byte()}})
    edit(folder / "config.json", _name_or_path=recorded)
    listed = Folder(folder, {"pytorch_model.bin": None}) if pickled else headers_only(folder)
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(inputs_model, "fetch_metadata", lambda *_: listed)
    peft.LoraConfig(base_model_name_or_path=repo).save_pretrained(lora := tmp_path / "lora")
    cause = f"is already quantized by {method}, which cannot be read."
    fix = f"Set source.path to the float model that it was made from{guess}"
    with_adapter = f"{repo}, the base of this adapter, {cause} {fix}, and source.adapter to {lora}."
    for path, message in {repo: f"{repo} {cause} {fix}.", str(lora): with_adapter}.items():
        with pytest.raises(InputError) as raised:
            open_model(SourceSettings(path=path))
        assert str(raised.value) == message
