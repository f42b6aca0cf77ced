"""Make tiny checkpoints in each family's published layout, with transformers as the oracle."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from converters.families.aquila import AQUILA
from fixtures.layouts import sentencepiece_model

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared" / "families"
TEXTS = ROOT / "pipelines" / "validation" / "texts"
FAMILIES = ("llama2", "llama3", "aquila", "chatglm3", "phi3")
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
PHI_TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m['role'] + '|>\n' + m['content'] + '<|end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)
CHATGLM_TEMPLATE = (
    "[gMASK]sop{% for m in messages %}{{ '<|' + m['role'] + '|>\n ' + m['content'] }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SMALL = {"hidden": 64, "ffn": 128, "blocks": 2, "heads": 2, "kv_heads": 1}


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def edit(path, **changes):
    write(path, read(path) | changes)


def need_shared():
    if not SHARED.is_dir():
        pytest.skip("the published tokenizers are not in ../shared/families")


def corpus():
    return (TEXTS / "dialogue.txt").read_text(encoding="utf-8").splitlines()


def byte_level_tokenizer(specials, size=500):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(corpus(), trainer)
    return backend


def write_tiny_tokenizer(folder, family):
    """Write a 500-token tokenizer in the family's file format, and return a matching config."""
    config = {"model_type": "llama", "vocab_size": 520, "max_position_embeddings": 512}
    config |= {"rms_norm_eps": 1e-5, "hidden_act": "silu"}
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    if family == "llama3":
        specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        byte_level_tokenizer(specials).save(str(folder / "tokenizer.json"))
        settings = {"bos_token": specials[1], "eos_token": specials[2], "chat_template": CHATML}
        config |= {"tie_word_embeddings": True, "rope_theta": 100000}
    elif family == "aquila":
        byte_level_tokenizer(["<|endoftext|>"]).model.save(str(folder))
        settings = {"bos_token": "[CLS]", "eos_token": "</s>", "unk_token": "<|endoftext|>"}
        config |= {"model_type": "aquila"}
    else:
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(corpus(), 500))
    if family == "llama2":
        settings["chat_template"] = (
            "{% for m in messages %}{% if m['role'] == 'user' %}"
            "{{ bos_token + '[INST] ' + m['content'] + ' [/INST]' }}"
            "{% else %}{{ ' ' + m['content'] + ' ' + eos_token }}{% endif %}{% endfor %}"
        )
    elif family == "phi3":
        specials = ["<|endoftext|>", "<|assistant|>", "<|end|>", "<|user|>"]
        added = {
            str(500 + i): {"content": text, "special": True, "rstrip": i > 0, "normalized": False}
            for i, text in enumerate(specials)
        }
        settings |= {"eos_token": specials[0], "added_tokens_decoder": added}
        settings |= {"add_bos_token": False, "chat_template": PHI_TEMPLATE}
        config |= {"model_type": "phi3", "pad_token_id": 500, "eos_token_id": 500}
    elif family == "chatglm3":
        settings = {"tokenizer_class": "ChatGLMTokenizer", "chat_template": CHATGLM_TEMPLATE}
        config = {"model_type": "chatglm", "padded_vocab_size": 520, "seq_length": 512}
        config |= {"add_qkv_bias": True, "multi_query_attention": True, "eos_token_id": 2}
        config |= {"layernorm_epsilon": 1e-5}
    write(folder / "tokenizer_config.json", settings)
    return config


def copy_published_files(folder, family):
    need_shared()
    for path in (SHARED / family).iterdir():
        if not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    return read(folder / "config.json")


def resized(config, hidden, ffn, blocks, heads, kv_heads):
    common = {"hidden_size": hidden, "num_attention_heads": heads}
    if config["model_type"] == "chatglm":
        sizes = {"ffn_hidden_size": ffn, "num_layers": blocks, "kv_channels": hidden // heads}
        return config | common | sizes | {"multi_query_group_num": kv_heads}
    sizes = {"intermediate_size": ffn, "num_hidden_layers": blocks}
    return config | common | sizes | {"num_key_value_heads": kv_heads}


def oracle_for(config):
    """Return the transformers model that docs/families.md says is equivalent to a config."""
    values = json.loads(json.dumps(config))
    for key in ("model_type", "auto_map", "architectures", "torch_dtype"):
        values.pop(key, None)
    if config["model_type"] == "phi3":
        return transformers.Phi3ForCausalLM(transformers.Phi3Config(**values))
    if config["model_type"] != "chatglm":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**values))
    return transformers.GlmForCausalLM(
        transformers.GlmConfig(
            vocab_size=config["padded_vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["ffn_hidden_size"],
            num_hidden_layers=config["num_layers"],
            num_attention_heads=config["num_attention_heads"],
            num_key_value_heads=config["multi_query_group_num"],
            head_dim=config["kv_channels"],
            rms_norm_eps=config["layernorm_epsilon"],
            rope_theta=10000.0 * config.get("rope_ratio", 1),
            pad_token_id=0,
            eos_token_id=2,
        )
    )


def chatglm_names(state, blocks):
    tensors = {
        "transformer.embedding.word_embeddings.weight": state["model.embed_tokens.weight"],
        "transformer.encoder.final_layernorm.weight": state["model.norm.weight"],
        "transformer.output_layer.weight": state["lm_head.weight"],
        "transformer.rotary_pos_emb.inv_freq": torch.ones(8),
    }
    renamed = {
        "input_layernorm": "input_layernorm",
        "post_attention_layernorm": "post_attention_layernorm",
        "self_attention.dense": "self_attn.o_proj",
        "mlp.dense_h_to_4h": "mlp.gate_up_proj",
        "mlp.dense_4h_to_h": "mlp.down_proj",
    }
    for index in range(blocks):
        glm_prefix, hf_prefix = f"transformer.encoder.layers.{index}.", f"model.layers.{index}."
        tensors |= {
            f"{glm_prefix}{a}.weight": state[f"{hf_prefix}{b}.weight"] for a, b in renamed.items()
        }
        for suffix in ("weight", "bias"):
            fused = torch.cat(
                [state[f"{hf_prefix}self_attn.{part}_proj.{suffix}"] for part in "qkv"]
            )
            tensors[f"{glm_prefix}self_attention.query_key_value.{suffix}"] = fused
    return tensors


def save_weights(folder, oracle, pickled):
    """Save the weights in two shards with an index, as published models are."""
    config = read(folder / "config.json")
    state = {name: tensor.detach().clone() for name, tensor in oracle.state_dict().items()}
    if config["model_type"] == "chatglm":
        state = chatglm_names(state, config["num_layers"])
    if config.get("tie_word_embeddings"):
        del state["lm_head.weight"]
    stem, suffix = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    shards = {name: f"{stem}-0000{1 + i % 2}-of-00002.{suffix}" for i, name in enumerate(state)}
    for file in set(shards.values()):
        part = {name: state[name] for name in state if shards[name] == file}
        (torch.save if pickled else save_file)(part, folder / file)
    write(folder / f"{stem}.{suffix}.index.json", {"metadata": {}, "weight_map": shards})


def resave(folder, change):
    """Replace a checkpoint's safetensors by one file, with `change` applied to all its tensors."""
    tensors = {}
    for path in folder.glob("model*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(path).items()}
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    changed = {name: tensor.clone() for name, tensor in change(tensors).items()}
    save_file(changed, folder / "model.safetensors")


def make_checkpoint(folder, family="llama3", published=False, config=None, **sizes):
    """Save a tiny checkpoint, and return the oracle.

    The weights are random, and large enough for attention to be sharp.
    """
    folder.mkdir(parents=True, exist_ok=True)
    base = (copy_published_files if published else write_tiny_tokenizer)(folder, family)
    values = resized(base, **(SMALL | sizes)) | (config or {})
    write(folder / "config.json", values)
    if family == "aquila":  # Aquila is published without a chat template
        edit(folder / "tokenizer_config.json", chat_template=AQUILA.templates["aquila-chat"])
    torch.manual_seed(0)
    oracle = oracle_for(values).eval()
    with torch.no_grad():
        for name, tensor in oracle.named_parameters():
            if tensor.ndim == 2:
                tensor.normal_(std=1.5 * tensor.shape[1] ** -0.5)
            else:
                tensor.normal_(mean=float("norm" in name), std=0.2)
    save_weights(folder, oracle, pickled=family in ("llama2", "aquila", "chatglm3"))
    return oracle
