"""Checkpoints that are refused, and ones that only look unusual."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from converters.checkpoint.source import open_source
from pipelines import InputError
from tests.checkpoints import edit, make_checkpoint, read, write
from tests.engines import FLOAT_TARGETS, build

SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "a model é")


def change_tensors(folder, changes):
    save_file(
        {k: v.clone() for k, v in load_file(folder / SHARD).items()} | changes, folder / "new"
    )
    (folder / "new").replace(folder / SHARD)


def refusal(folder, tmp_path):
    with pytest.raises(InputError) as error:
        build(folder, tmp_path / "out", {"t": FLOAT_TARGETS["gguf"]})
    assert not (tmp_path / "out" / "t").exists()
    return str(error.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"hidden_act": "relu"}, 'hidden_act: "relu" is not supported'),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "RoPE scaling 'yarn'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"hidden_size": "64"}, "hidden_size must be a positive whole number"),
        ({"rms_norm_eps": None}, "rms_norm_eps is missing"),
        ({"intermediate_size": 96}, "has shape [64, 128], but config.json implies [64, 96]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has no place for"),
        ({"vocab_size": 400}, "500 tokens but the embedding only 400 rows"),
        ({"partial_rotary_factor": 0.5}, "Choose another format"),
    ],
    ids=str,
)
def test_bad_configs(folder, tmp_path, config, message):
    edit(folder / "config.json", **config)
    assert message in refusal(folder, tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", "[]", "tokenizer.json cannot be read"),
        (SHARD, None, f"{SHARD} is missing"),
        (SHARD, "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.safetensors.index.json", None, "has no weights"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../x"}}', "beside their index"),
        ("chat_template.jinja", "{{ ''.__class__.__mro__ }}", "The chat template fails"),
    ],
)
def test_bad_files(folder, tmp_path, file, content, message):
    (folder / file).unlink(missing_ok=True)
    if content:
        (folder / file).write_text(content)
    assert message in refusal(folder, tmp_path)


def test_a_value_too_large_for_the_type(folder, tmp_path):
    change_tensors(folder, {"model.embed_tokens.weight": torch.full((520, 64), 1e6)})
    assert "embedding has values that are not finite as float16" in refusal(folder, tmp_path)


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_nan_weights_are_never_rounded_into_a_file(folder, tmp_path, method):
    change_tensors(folder, {"model.embed_tokens.weight": torch.full((520, 64), torch.nan)})
    with pytest.raises(InputError, match="embedding has values that are not finite"):
        build(folder, tmp_path / "out", {"t": {"format": "gguf", "type": "Q4_0", "method": method}})


def test_an_unknown_way_of_splitting_text(folder, tmp_path):
    edit(folder / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    assert "no known name in llama.cpp" in refusal(folder, tmp_path)


def test_no_code_in_a_checkpoint_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    make_checkpoint(tmp_path / "model", "aquila")
    torch.save({"x": Payload()}, tmp_path / "model" / "pytorch_model-00001-of-00002.bin")
    assert "could run code" in refusal(tmp_path / "model", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_head_that_differs_is_not_tied(folder):
    change_tensors(folder, {"lm_head.weight": torch.ones(520, 64)})
    source = open_source(folder, "tiny")
    assert not source.decoder.tied
    assert "they differ" in source.warnings[0]


def test_new_and_old_rope_keys_agree(folder):
    config = read(folder / "config.json")
    write(folder / "config.json", config | {"rope_scaling": {"type": "linear", "factor": 2}})
    old = open_source(folder, "tiny").decoder
    parameters = {"rope_type": "linear", "factor": 2, "rope_theta": config.pop("rope_theta")}
    write(folder / "config.json", config | {"rope_parameters": parameters})
    assert open_source(folder, "tiny").decoder == old
    assert (old.rope.base, old.rope.divisors[0]) == (100000, 2)


def test_aquila_gets_a_template_and_ignores_its_config_class_default_ids(tmp_path):
    make_checkpoint(tmp_path, "aquila", config={"bos_token_id": 1, "eos_token_id": 2})
    source = open_source(tmp_path, "tiny")
    assert source.tokenizer.stops == (507,)
    assert source.tokenizer.chat([{"role": "user", "content": "Hi"}]).endswith(
        ".###Human: Hi###Assistant:"
    )
    assert ["aquila-chat" in warning for warning in source.warnings] == [False, True]


def test_sentencepiece_as_transformers_saves_it(tmp_path):
    make_checkpoint(tmp_path, "llama2")
    original = open_source(tmp_path, "tiny").tokenizer
    splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    write(
        tmp_path / "tokenizer.json",
        original.spec() | {"normalizer": None, "pre_tokenizer": splitter},
    )
    text = " one<s>two"
    assert open_source(tmp_path, "tiny").tokenizer.encode(text) == original.encode(text)


@pytest.mark.parametrize(
    ("template", "warning"),
    [
        ("{{ raise_exception('Start with a system turn') }}", "refuses a plain user turn"),
        ("{{ messages | tojson(ensure_ascii=False) }}", "does not start with the ids [1]"),
    ],
)
def test_unusual_templates_get_a_warning(tmp_path, template, warning):
    make_checkpoint(tmp_path, "llama2")
    (found,) = open_source(tmp_path, "tiny", template).warnings
    assert warning in found
