"""Checkpoints as trainers and editors save them give the same model as a clean one."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from fixtures.sources import open_source
from tests.support.checkpoints import edit, make_checkpoint, read, resave, write
from tests.support.engines import (
    FLOAT_TARGETS,
    build,
    engine_for,
    failed_checks,
    kld,
    oracle_logits,
    random_ids,
)

pytestmark = pytest.mark.usefixtures("no_children")

CONFIG, SETTINGS, TOKENIZER = "config.json", "tokenizer_config.json", "tokenizer.json"
# ONNX's folder holds the same tokenizer files as OpenVINO's, and is quicker to write.
TARGETS = {name: FLOAT_TARGETS[name] for name in ("gguf", "onnx")}


def built_files(folder, output):
    return {name: r["files"] for name, r in build(folder, output, TARGETS)["targets"].items()}


def pop(path, key):
    values = read(path)
    value = values.pop(key)
    write(path, values)
    return value


def renamed(rename):
    return lambda folder: resave(folder, lambda ts: {rename(n): t for n, t in ts.items()})


def merges_as_strings(folder):
    spec = read(folder / TOKENIZER)
    spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
    write(folder / TOKENIZER, spec)


def template_in_its_own_file(folder):
    template = pop(folder / SETTINGS, "chat_template")
    (folder / "chat_template.jinja").write_bytes(template.replace("\n", "\r\n").encode("utf-8-sig"))


def named_templates(folder):
    default = {"name": "default", "template": read(folder / SETTINGS)["chat_template"]}
    edit(folder / SETTINGS, chat_template=[default])


def special_tokens_in_their_own_file(folder):
    tokens = {key: {"content": pop(folder / SETTINGS, key)} for key in ("bos_token", "eos_token")}
    write(folder / "special_tokens_map.json", tokens)


def older_config_and_newer_map(folder):
    write(folder / "special_tokens_map.json", {"eos_token": read(folder / SETTINGS)["eos_token"]})
    edit(folder / SETTINGS, eos_token="<|endoftext|>")


def padding_left_on(folder):
    truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit(folder / TOKENIZER, truncation=truncation)


def rope_parameters(folder):
    base = pop(folder / CONFIG, "rope_theta")
    edit(folder / CONFIG, rope_parameters={"rope_type": "default", "rope_theta": base})


def other_files(folder):
    save_file({"tok_embeddings.weight": torch.ones(2)}, folder / "consolidated.safetensors")
    for name in ("optimizer.pt", "training_args.bin", "trainer_state.json", "pytorch_model.bin"):
        (folder / name).write_text("not to be read", "utf-8")
    (folder / "checkpoint-500").mkdir()


def saved_on_windows(encoding):
    def save(folder):
        for path in folder.glob("*.json"):
            text = json.dumps(read(path), indent=2, ensure_ascii=False)
            path.write_bytes(text.replace("\n", "\r\n").encode(encoding))

    return save


VARIATIONS = {
    "merges as strings": merges_as_strings,
    "chat_template.jinja": template_in_its_own_file,
    "named templates": named_templates,
    "special_tokens_map.json": special_tokens_in_their_own_file,
    "an outdated eos_token": older_config_and_newer_map,
    "truncation left on": padding_left_on,
    "unknown class": lambda f: edit(f / SETTINGS, tokenizer_class="TokenizersBackend"),
    "negative ids": lambda f: edit(f / CONFIG, pad_token_id=-1, bos_token_id=-1, eos_token_id=-1),
    "null ids": lambda f: edit(f / CONFIG, pad_token_id=None, eos_token_id=None),
    "lists of ids": lambda f: edit(f / CONFIG, bos_token_id=[1], eos_token_id=[2, 2]),
    "rope_parameters": rope_parameters,
    "explicit head_dim": lambda f: edit(f / CONFIG, head_dim=32, rope_scaling=None),
    "training settings": lambda f: edit(
        f / CONFIG, use_cache=False, attention_dropout=0.1, pretraining_tp=2, unsloth_version="1"
    ),
    "DDP": renamed(lambda name: f"module.{name}"),
    "compiled": renamed(lambda name: f"_orig_mod.{name}"),
    "PEFT's prefix": renamed(lambda name: f"base_model.model.{name}"),
    "wrapped blocks": renamed(lambda name: name.replace(".mlp", "._checkpoint_wrapped_module.mlp")),
    "no prefix": renamed(lambda name: name.removeprefix("model.")),
    "tied under the head's name": renamed(lambda n: n.replace("model.embed_tokens", "lm_head")),
    "tied and saved twice": lambda f: resave(
        f, lambda ts: ts | {"lm_head.weight": ts["model.embed_tokens.weight"]}
    ),
    "other files": other_files,
    "byte order marks": saved_on_windows("utf-8-sig"),
    "UTF-16": saved_on_windows("utf-16"),
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_the_files_are_those_of_the_clean_checkpoint(folder, tmp_path, variation):
    clean = built_files(folder, tmp_path / "clean")
    VARIATIONS[variation](folder)
    assert built_files(folder, tmp_path / "saved") == clean


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_float_type(folder, tmp_path, dtype):
    def quantized(output):
        targets = TARGETS | {"q": {"format": "gguf", "type": "Q4_0"}}
        return [record["files"] for record in build(folder, output, targets)["targets"].values()]

    resave(folder, lambda tensors: {n: t.to(dtype).float() for n, t in tensors.items()})
    clean = quantized(tmp_path / "clean")
    resave(folder, lambda tensors: {n: t.to(dtype) for n, t in tensors.items()})
    assert quantized(tmp_path / "saved") == clean


@pytest.mark.parametrize("file", [SETTINGS, "added_tokens.json", TOKENIZER])
def test_added_tokens_in_any_of_their_files(tmp_path, file):
    folder = tmp_path / "model"
    make_checkpoint(folder, "phi3")
    clean = open_source(folder, "tiny").tokenizer
    listed = pop(folder / SETTINGS, "added_tokens_decoder")
    if file == SETTINGS:
        edit(folder / SETTINGS, added_tokens_decoder=listed)
    elif file == TOKENIZER:
        write(folder / TOKENIZER, clean.to_dict())
        (folder / "tokenizer.model").unlink()
    else:
        write(folder / file, {token["content"]: int(i) for i, token in listed.items()})
    saved = open_source(folder, "tiny").tokenizer
    assert saved.encode("<|user|>Hi<|end|>") == [503, *clean.encode("Hi"), 502]
    assert saved.stops == clean.stops == (500, 502, 501)
    records = build(folder, tmp_path / "out", FLOAT_TARGETS, validate=True)["targets"]
    assert [failed_checks(record) for record in records.values()] == [{}] * 3


def test_added_tokens_that_delimit_turns_become_special(tmp_path):
    make_checkpoint(tmp_path, "llama2")
    write(tmp_path / "added_tokens.json", {"<|turn|>": 500, "<|done|>": 501, "<word>": 502})
    turns = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}<|done|>{% endfor %}"
    edit(tmp_path / SETTINGS, chat_template="{{ 'Tools' if tools is not none }}" + turns)
    tokenizer = open_source(tmp_path, "tiny").tokenizer
    added = tokenizer.backend.get_added_tokens_decoder()
    assert [added[index].special for index in (500, 501, 502)] == [True, True, False]
    assert tokenizer.stops == (2, 501)
    assert (
        tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == "<s><|turn|>user Hi<|done|>"
    )


def test_a_model_that_transformers_saved_again(tmp_path):
    """Its config, index and tokenizer files are in the newest forms, and it has 20 spare rows."""
    folder, oracle = tmp_path / "model", make_checkpoint(tmp_path / "old")
    oracle.save_pretrained(folder, max_shard_size="200KB")
    transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "old").save_pretrained(folder)
    records, ids = build(folder, tmp_path, FLOAT_TARGETS, validate=True)["targets"], random_ids(50)
    for name, record in records.items():
        assert failed_checks(record) == {}
        logits = engine_for(tmp_path / name).score(ids.tolist())
        assert kld(oracle_logits(oracle, ids), logits) < 1e-4


def test_su_is_longrope(tmp_path):
    make_checkpoint(tmp_path, "phi3", config={"original_max_position_embeddings": 128})
    ropes = []
    for name in ("su", "longrope"):
        scaling = {"type": name, "short_factor": [1.5] * 16, "long_factor": [4] * 16}
        edit(tmp_path / CONFIG, rope_scaling=scaling)
        ropes.append(open_source(tmp_path, "tiny").decoder.global_rope)
    assert ropes[0] == ropes[1]
    rope = ropes[0]
    assert (rope.divisors[0], rope.long_divisors[0], rope.short_context) == (1.5, 4, 128)


def test_a_head_that_differs_is_kept_with_a_warning(tmp_path):
    oracle = make_checkpoint(tmp_path / "model", config={"tie_word_embeddings": False})
    edit(tmp_path / "model" / CONFIG, tie_word_embeddings=True)
    manifest, ids = build(tmp_path / "model", tmp_path, TARGETS), random_ids(50)
    assert "they differ" in manifest["source"]["warnings"][0]
    for name in TARGETS:
        logits = engine_for(tmp_path / name).score(ids.tolist())
        assert kld(oracle_logits(oracle, ids), logits) < 1e-4


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_dead_channels_zero_blocks_and_a_singular_hessian(folder, tmp_path, method):
    def zero_out(tensors):
        tensors["model.layers.0.input_layernorm.weight"][:40] = 0
        tensors["model.layers.0.mlp.up_proj.weight"][:64] = 0
        return {name: t * ("layers.1." not in name) for name, t in tensors.items()}

    resave(folder, zero_out)
    (tmp_path / "same.txt").write_text("a " * 200, "utf-8")
    targets = {
        "type": {"format": "onnx", "type": "int4", "symmetric": False, "method": method},
        "size": {"format": "gguf", "size": "7bpw", "method": method},
    }
    text = {"text": str(tmp_path / "same.txt"), "samples": 1, "context": 8}
    manifest = build(folder, tmp_path / "out", targets, validate=True, calibration=text)
    for record in manifest["targets"].values():
        assert record["kld"] < 0.3


def test_new_and_old_rope_keys_agree(folder):
    config = read(folder / "config.json")
    write(folder / "config.json", config | {"rope_scaling": {"type": "linear", "factor": 2}})
    old = open_source(folder, "tiny").decoder
    parameters = {"rope_type": "linear", "factor": 2, "rope_theta": config.pop("rope_theta")}
    write(folder / "config.json", config | {"rope_parameters": parameters})
    assert open_source(folder, "tiny").decoder == old
    assert (old.global_rope.base, old.global_rope.divisors[0]) == (100000, 2)


def test_aquila_ignores_its_config_class_default_ids(tmp_path):
    make_checkpoint(tmp_path, "aquila", config={"bos_token_id": 1, "eos_token_id": 2})
    assert open_source(tmp_path, "tiny").tokenizer.stops == (507,)
