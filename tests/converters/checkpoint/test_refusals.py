"""A malformed or unsupported checkpoint is rejected with its cause, before anything is written."""

import os
import pickle

import pytest
import torch

from pipelines import InputError
from tests.support.checkpoints import edit, make_checkpoint, read, resave, write
from tests.support.engines import FLOAT_TARGETS, build

SHARD, INDEX = "model-00001-of-00002.safetensors", "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def build_error(folder, tmp_path, target=FLOAT_TARGETS["gguf"]):
    with pytest.raises(InputError) as error:
        build(folder, tmp_path / "out", {"t": target})
    assert not (tmp_path / "out").exists()
    return str(error.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"hidden_act": "gelu"}, 'hidden_act: "gelu" is not supported'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "already quantized"),
        ({"hidden_size": "64"}, "hidden_size must be a positive whole number"),
        ({"rms_norm_eps": None}, "rms_norm_eps is missing"),
        ({"intermediate_size": 96}, "has shape [128, 64], but config.json implies [96, 64]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has no place for"),
        (
            {"num_hidden_layers": 10**6},
            "num_hidden_layers must be a positive whole number up to 1,024",
        ),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"vocab_size": 400}, "500 tokens but the embedding only 400 rows"),
        ({"partial_rotary_factor": 0.5}, "Choose onnx or openvino"),
    ],
    ids=str,
)
def test_bad_configs(folder, tmp_path, config, message):
    edit(folder / "config.json", **config)
    assert message in build_error(folder, tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", "[]", "tokenizer.json cannot be read"),
        (SHARD, None, f"{SHARD} is missing"),
        (SHARD, POINTER, "git lfs pull"),
        ("tokenizer.json", POINTER, "git lfs pull"),
        (SHARD, "<!doctype html><title>Sign in</title>", f"{SHARD} is cut short, or is not"),
        pytest.param("config.json", '{"a":' * 99 + "1" + "}" * 99, "64 levels", id="deep"),
        pytest.param("config.json", "[" * 10**5, "64 levels", id="deeper"),
        (INDEX, '{"weight_map": {"a": "../x"}}', "beside their index"),
        ("chat_template.jinja", "{{ ''.__class__.__mro__ }}", "The chat template fails"),
    ],
)
def test_bad_files(folder, tmp_path, file, content, message):
    (folder / file).unlink(missing_ok=True)
    if content:
        (folder / file).write_text(content, "utf-8")
    assert message in build_error(folder, tmp_path)


def test_a_folder_with_no_weights(folder, tmp_path):
    for path in folder.glob("model*"):
        path.unlink()
    assert "has no weights" in build_error(folder, tmp_path)


@pytest.mark.parametrize("file", ["config.json", INDEX, "tokenizer.json", SHARD])
def test_a_huge_file_or_header_is_not_read(folder, tmp_path, file):
    with (folder / file).open("wb") as sparse:
        sparse.write((90 << 20).to_bytes(8, "little"))
        sparse.truncate(100 << 20)
    assert f"{file} is over the limit" in build_error(folder, tmp_path)


@pytest.mark.parametrize("family", ["llama3", "aquila"])
def test_every_truncated_shard_is_named(tmp_path, family):
    make_checkpoint(tmp_path / "model", family)
    shards = sorted((tmp_path / "model").glob("*-of-*"))
    for shard in shards:
        os.truncate(shard, shard.stat().st_size - 1000)
    lines = build_error(tmp_path / "model", tmp_path).splitlines()
    assert [line.partition(" is cut short")[0] for line in lines] == list(map(str, shards))


@pytest.mark.parametrize(
    ("name", "message"),
    [("extra", "lists extra in"), ("model.embed_tokens.weight", "omits model.e")],
)
def test_an_index_that_disagrees_with_its_shards(folder, tmp_path, name, message):
    weight_map = read(folder / INDEX)["weight_map"]
    if not weight_map.pop(name, None):
        weight_map[name] = SHARD
    write(folder / INDEX, {"weight_map": weight_map})
    assert message in build_error(folder, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"probe.weight": torch.ones(2, 64)}, "no place for, such as probe.weight"),
        ({f"module.{UP}": torch.ones(128, 64)}, f"no place for, such as module.{UP}"),
        ({UP: torch.ones(64, 128)}, f"{UP} has shape [64, 128]"),
        ({UP: torch.ones(4096, 1).byte()}, f"{UP} is uint8, so the weights are already quantized"),
        ({"model.layers.0.mlp.up_proj.qweight": torch.ones(8, 128).int()}, "already quantized"),
        ({UP: torch.ones(128, 64).to(torch.float8_e4m3fn)}, "already quantized"),
        ({UP: torch.full((128, 64), torch.nan)}, f"{UP} has values that are not finite"),
        ({"model.norm.weight": torch.full((64,), -torch.inf)}, "model.norm.weight has values"),
        ({UP: torch.full((128, 64), 1e6)}, f"{UP} has a value of 1e+06, which overflows float16"),
    ],
)
@pytest.mark.parametrize("type_name", ["f16", "Q4_0"])
def test_bad_tensors(folder, tmp_path, changes, message, type_name):
    resave(folder, lambda tensors: tensors | changes)
    assert message in build_error(folder, tmp_path, {"format": "gguf", "type": type_name})


def test_bf16_accepts_a_value_that_overflows_float16(folder, tmp_path):
    resave(folder, lambda tensors: tensors | {UP: torch.full((128, 64), 1e6)})
    manifest = build(folder, tmp_path, {"t": {"format": "gguf", "type": "bf16"}})
    assert manifest["targets"]["t"]["path"]


def test_an_unknown_pre_tokenizer(folder, tmp_path):
    steps = [{"type": "Punctuation"}, read(folder / "tokenizer.json")["pre_tokenizer"]]
    edit(folder / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    assert "no known name in llama.cpp" in build_error(folder, tmp_path)


@pytest.mark.parametrize("save", [torch.save, lambda x, path: path.write_bytes(pickle.dumps(x))])
def test_no_code_in_a_checkpoint_runs(tmp_path, save):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    make_checkpoint(tmp_path / "model", "aquila")
    save({"x": Payload()}, tmp_path / "model" / "pytorch_model-00001-of-00002.bin")
    assert "could run code" in build_error(tmp_path / "model", tmp_path)
    assert not (tmp_path / "ran").exists()
