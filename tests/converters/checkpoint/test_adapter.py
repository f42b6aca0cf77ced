"""LoRA adapters are merged as peft applies them."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fixtures.sources import open_source
from pipelines import InputError
from pipelines.inputs.model import open_model
from pipelines.recipe.sections import SourceSettings
from tests.support.checkpoints import edit, make_checkpoint
from tests.support.engines import (
    FLOAT_TARGETS,
    build,
    engine_for,
    failed_checks,
    kld,
    oracle_logits,
    random_ids,
)

pytestmark = [pytest.mark.usefixtures("no_children"), pytest.mark.filterwarnings("ignore:::peft")]

WEIGHTS, ONNX = "adapter_model.safetensors", {"t": FLOAT_TARGETS["onnx"]}
EMBED_AND_HEAD = ["embed_tokens", "lm_head"]


def adapted(root, family="llama3", rows=None, pickled=False, **options):
    """Save `base` and `adapter` in `root`, and return peft's model."""
    model = make_checkpoint(root / "base", family)
    model.name_or_path = str(root / "base")
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    model = peft.get_peft_model(model, peft.LoraConfig(**defaults | options)).eval()
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.requires_grad:
                tensor.add_(torch.randn_like(tensor), alpha=0.08)
    model.save_pretrained(root / "adapter", not pickled, save_embedding_layers=bool(rows))
    return model


def engine_kld(oracle, artifact, rows=500):
    ids = random_ids(60, rows)
    return kld(oracle_logits(oracle, ids), engine_for(artifact).score(ids.tolist()))


CASES = {
    "plain": {},
    "pickled": {"pickled": True},
    "rsLoRA": {"use_rslora": True},
    "patterns": {
        "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\.up_proj": 7},
        "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 30, "down_proj": 3},
    },
    "one layer": {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
    "fused": {"family": "phi3", "use_rslora": True, "rank_pattern": {"qkv_proj": 6}},
    "DoRA": {"family": "phi3", "use_dora": True},
    "embedding and head": {"family": "llama2", "target_modules": EMBED_AND_HEAD},
    "a tied head alone": {"target_modules": ["lm_head"]},
    "a tied embedding alone": {"target_modules": ["embed_tokens"]},
    "whole norms": {"modules_to_save": ["input_layernorm", "norm"]},
    "new rows": {"family": "llama2", "rows": 530, "modules_to_save": EMBED_AND_HEAD},
    "new rows, tied": {"rows": 530, "modules_to_save": EMBED_AND_HEAD},
    "new rows, untrained": {"rows": 530},
    "new rows, adapted": {"family": "llama2", "rows": 530, "target_modules": EMBED_AND_HEAD},
}


@pytest.mark.parametrize("case", CASES)
def test_the_engine_computes_what_peft_does(tmp_path, case):
    oracle = adapted(tmp_path, **CASES[case])
    build(tmp_path / "adapter", tmp_path, ONNX)
    assert engine_kld(oracle, tmp_path / "t", CASES[case].get("rows", 500)) < 1e-6
    if "rows" not in CASES[case]:
        build(tmp_path / "base", tmp_path / "plain", ONNX)
        assert engine_kld(oracle, tmp_path / "plain" / "t") > 1e-3


def test_new_tokens_reach_every_engine(tmp_path):
    oracle = adapted(tmp_path, rows=530, modules_to_save=EMBED_AND_HEAD)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens([f"<tool{number}>" for number in range(30)], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    manifest = build(tmp_path / "adapter", tmp_path, FLOAT_TARGETS, validate=True)
    for format_name, record in manifest["targets"].items():
        assert failed_checks(record) == {}
        assert engine_kld(oracle, tmp_path / format_name, 530) < 1e-4
        assert engine_for(tmp_path / format_name).native_tokenizer().encode("<tool29>")[-1] == 529


def test_calibrated_quantization_sees_the_merged_weights(tmp_path):
    oracle = adapted(tmp_path)
    source = {"path": str(tmp_path / "base"), "adapter": str(tmp_path / "adapter")}
    targets = {"t": {"format": "gguf", "size": "9bpw"}}
    manifest = build("", tmp_path, targets, validate=True, source=source)
    assert manifest["source"]["adapter"]["path"] == source["adapter"]
    assert manifest["targets"]["t"]["passed"]
    assert engine_kld(oracle, tmp_path / "t") < 0.01


def test_an_adapter_with_chatglms_module_names(tmp_path):
    """peft needs ChatGLM3's remote code, so the test computes B @ A itself."""
    make_checkpoint(tmp_path / "base", "chatglm3")
    peft.LoraConfig(r=2, lora_alpha=6).save_pretrained(tmp_path / "adapter")
    module = "base_model.model.transformer.encoder.layers.1.self_attention.query_key_value"
    a, b = torch.randn(2, 64), torch.randn(128, 2)
    factors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    save_file(factors, tmp_path / "adapter" / WEIGHTS)
    base = open_source(tmp_path / "base", "tiny")
    merged = open_model(
        SourceSettings(path=str(tmp_path / "base"), adapter=str(tmp_path / "adapter"))
    ).source
    change = torch.cat([merged.weight(f"1.{part}") - base.weight(f"1.{part}") for part in "qkv"])
    torch.testing.assert_close(change, 3 * b @ a)


def with_tensors(change):
    def save(folder):
        tensors = {name: t.clone() for name, t in load_file(folder / WEIGHTS).items()}
        save_file(change(tensors), folder / WEIGHTS)

    return save


def with_config(**changes):
    return lambda folder: edit(folder / "adapter_config.json", **changes)


Q = "base_model.model.model.layers.1.self_attn.q_proj"
FAULTS = {
    "such as probe.weight": with_tensors(lambda ts: ts | {"probe.weight": torch.ones(1, 64)}),
    f"such as {Q}.lora_A": with_tensors(
        lambda ts: {n: ts[n] for n in ts if f"{Q}.lora_B" not in n}
    ),
    "such as base_model.model.model.layers.2": with_tensors(
        lambda ts: {name.replace("layers.1", "layers.2"): t for name, t in ts.items()}
    ),
    "as [96, 64], but the base has [64, 64]": with_tensors(
        lambda ts: ts | {f"{Q}.lora_B.weight": torch.ones(96, 4)}
    ),
    "q_proj.weight has values that are not finite": with_tensors(
        lambda ts: ts | {f"{Q}.lora_B.weight": torch.full((64, 4), torch.nan)}
    ),
    "holds no tensors": with_tensors(lambda _: {}),
    "a rank of 8, but its factors": with_config(r=8),
    "only LoRA adapters": with_config(peft_type="IA3"),
    "'pissa' is not supported": with_config(init_lora_weights="pissa"),
    "Name the base in source.path": with_config(base_model_name_or_path="/another/machine"),
    "both a model and an adapter": lambda f: shutil.copytree(
        f.parent / "base", f, dirs_exist_ok=True
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_an_adapter_that_cannot_be_used_whole_is_refused(tmp_path, message):
    adapted(tmp_path)
    FAULTS[message](tmp_path / "adapter")
    with pytest.raises(InputError) as raised:
        build(tmp_path / "adapter", tmp_path / "out", ONNX)
    assert message in str(raised.value)
