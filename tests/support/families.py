"""Make tiny models of the families that transformers has, using each one's special features."""

import re

import torch
import transformers

from tests.support.checkpoints import CHATML, byte_level_tokenizer, resave, write

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 520}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
SIZES |= {"max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}
GLM = {"head_dim": 16, "attention_bias": True}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
QWEN_VISION = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
QWEN_VISION |= {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 25}
MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [8, 4, 4]}
IMAGE_TOKEN = 519

# This gives each family's model_type, and its config keys as publishers write them.
CONFIGS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"rope_theta": 1e6, "rope_scaling": YARN, "sliding_window": 24}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_theta": 1e6, "tie_word_embeddings": True}),
    "qwen3-vl": (
        "qwen3_vl_text",
        {"head_dim": 32, "num_hidden_layers": 3, "rope_theta": 100.0, "rope_scaling": MROPE},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        {"head_dim": 32, "moe_intermediate_size": 64, "norm_topk_prob": True}
        | {"num_experts": 6, "num_experts_per_tok": 3},
    ),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 72}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"rope_theta": 1e6, "rope_local_base_freq": 100.0, "sliding_window_pattern": 2}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": (
        "phi3",
        {"partial_rotary_factor": 0.75, "num_attention_heads": 2, "tie_word_embeddings": True},
    ),
    "glm4": ("glm", GLM),
    "glm4-0414": ("glm4", GLM | {"head_dim": 32}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "rope_theta": 5e6}),
    "granite": (
        "granite",
        {"attention_multiplier": 0.125, "residual_multiplier": 0.4, "tie_word_embeddings": True}
        | {"embedding_multiplier": 3.0, "logits_scaling": 0.7},
    ),
    "qwen3.5": (
        "qwen3_5_text",
        {"head_dim": 32, "num_hidden_layers": 3, "partial_rotary_factor": 0.25}
        | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    ),
}
CONFIGS["granite-moe"] = ("granitemoe", CONFIGS["granite"][1] | CONFIGS["mixtral"][1])
CONFIGS["qwen3.5-moe"] = (
    "qwen3_5_moe_text",
    CONFIGS["qwen3.5"][1]
    | {"num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
)
GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 24, "num_key_value_heads": 2}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 4.0}
GEMMA4["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e3,
    },
}
AS_31B = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
AS_31B |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
CONFIGS["gemma4"] = ("gemma4_text", GEMMA4 | AS_31B)
CONFIGS["gemma4-e2b"] = (
    "gemma4_text",
    GEMMA4
    | {"layer_types": 2 * GEMMA4["layer_types"], "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": SIZES["vocab_size"]}
    | {"use_double_wide_mlp": True},
)
CONFIGS["gemma4-moe"] = (
    "gemma4_text",
    CONFIGS["gemma4"][1]
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
)
MINISTRAL_ROPE = YARN | {"original_max_position_embeddings": 16, "factor": 16.0, "rope_theta": 1e3}
MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
CONFIGS["ministral3"] = ("ministral3", {"head_dim": 32, "rope_parameters": MINISTRAL_ROPE})
CONFIGS["lfm2"] = (
    "lfm2",
    {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
    | {"block_ff_dim": 170, "block_multiple_of": 32},
)
CONFIGS["gpt-oss"] = (
    "gpt_oss",
    {"head_dim": 32, "sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"rope_parameters": YARN | {"rope_theta": 1e3}},
)
GEMMA4_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
GEMMA4_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 4}
GEMMA4_VISION |= {"position_embedding_size": 64, "use_clipped_linears": True, "standardize": True}
# This gives the model_type and the vision config of the multimodal model around a family.
WRAPPERS = {
    "gemma3": ("gemma3", VISION),
    "gemma4": ("gemma4", GEMMA4_VISION),
    "mistral": ("mistral3", VISION | {"model_type": "pixtral", "head_dim": 16}),
    "llama": ("idefics3", VISION),
    "qwen3-vl": ("qwen3_vl", QWEN_VISION | {"deepstack_visual_indexes": [0, 2]}),
    "qwen3.5": ("qwen3_5", QWEN_VISION),
    "qwen3.5-moe": ("qwen3_5_moe", QWEN_VISION),
}
STORED_BUFFERS = r"layer_scalar|std_|put_m(in|ax)"
PLUS_ONE = ("gemma2", "gemma3", "qwen3.5", "qwen3.5-moe")


def make_family(folder, family, wrapped=False, **changes):
    """Save a tiny model with transformers, and return that model as the oracle."""
    model_type, family_keys = CONFIGS[family]
    values, loader = SIZES | family_keys | changes, transformers.AutoModelForCausalLM
    values = {"model_type": model_type, **values}
    if wrapped or family == "qwen3-vl":  # transformers has no class for its text alone
        outer, vision = WRAPPERS[family]
        tied = values.get("tie_word_embeddings", family.startswith("gemma"))
        values = {"model_type": outer, "text_config": values, "vision_config": vision}
        values |= {"tie_word_embeddings": tied, "mm_tokens_per_image": 4, "pad_token_id": 0}
        values |= dict.fromkeys(("image_token_id", "image_token_index"), IMAGE_TOKEN)
        loader = transformers.AutoModelForImageTextToText
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "config.json", values)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    oracle = loader.from_config(config, attn_implementation="eager").eval()
    scalars = [each for each in oracle.named_buffers() if re.search(STORED_BUFFERS, each[0])]
    with torch.no_grad():
        for name, tensor in [*oracle.named_parameters(), *scalars]:
            if name.endswith("gate_up_proj_bias"):  # so that gpt-oss's clipping is in play
                tensor.normal_().mul_(1 + 6 * (torch.rand_like(tensor) < 0.1))
            elif tensor.ndim > 1:
                inputs = tensor[0].numel() if tensor.ndim > 3 else tensor.shape[-1]
                tensor.normal_(std=1.1 * inputs**-0.5)
            elif not tensor.ndim:
                tensor.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
            elif "gemma4" in family and re.search("[qk]_norm", name):  # its scores are not scaled
                tensor.uniform_(0.2, 0.6)
            elif "norm" in name or re.search("layer_scalar|router.*scale", name):
                adds_one = family in PLUS_ONE and not re.search("linear_attn|vis", name)
                tensor.uniform_(0.4, 1.6).sub_(float(adds_one))
            else:
                tensor.normal_(mean=-1.5 * ("A_log" in name), std=0.5)
    oracle.save_pretrained(folder)
    write(folder / "config.json", values)

    prefix = ["[gMASK]", "<sop>"] if family.startswith("glm") else []
    prefix += ["<bos>"] if family.startswith("gemma4") else []
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *prefix]
    if wrapped and family == "llama":  # libmtmd puts these around an image's tiles
        specials += ["<fake_token_around_image>", "<global-img>", "\n\n"]
    byte_level_tokenizer(specials).save(str(folder / "tokenizer.json"))
    settings = {
        "bos_token": "<bos>" if "<bos>" in prefix else specials[1],
        "eos_token": specials[2],
    }
    write(folder / "tokenizer_config.json", settings | {"chat_template": "".join(prefix) + CHATML})
    return oracle


def make_with_draft(folder, family, **changes):
    """Save a Qwen3.5 with a random draft head, which transformers lacks. Return that head too."""
    oracle = make_family(folder, family, mtp_num_hidden_layers=1, **changes)
    block = oracle.model.layers[1].state_dict()
    head = {f"mtp.layers.0.{name}": tensor.flip(-1) for name, tensor in block.items()}
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    head |= {f"mtp.{name}.weight": torch.rand(64) - 0.5 for name in norms}
    head["mtp.fc.weight"] = torch.randn(64, 128) / 11
    resave(folder, lambda old: old | head)
    return oracle, head
