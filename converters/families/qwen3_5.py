"""Qwen3.5: three blocks in four are recurrent. The others are Qwen3's, with a gate on each head."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from converters.config import Config
from converters.families import llama, qwen
from converters.families.family import Architecture, Family, plus_one, size_defaults
from quantizers.model.description import Decoder, Recurrence, with_blocks

LINEAR = "linear_attention"


def describe(config: Config) -> Decoder:
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    size = config.count("linear_key_head_dim", 128)
    config.require(attention_bias=False, attn_output_gate=True, linear_value_head_dim=size)
    rule = Recurrence(
        key_heads=config.count("linear_num_key_heads", 16),
        value_heads=config.count("linear_num_value_heads", 32),
        head_size=size,
        reach=config.count("linear_conv_kernel_dim", 4),
    )
    if rule.value_heads % rule.key_heads:
        raise config.refuse("the recurrent value heads do not divide among the key heads")
    decoder = with_blocks(llama.unbiased(config), qk_norm=True, output_gate=True)
    period = config.count("full_attention_interval", 4)
    usual = [LINEAR if (i + 1) % period else llama.FULL for i in range(len(decoder.blocks))]
    kinds = config.each_of("layer_types", (LINEAR, llama.FULL), usual)
    return with_blocks(decoder, [kind == LINEAR for kind in kinds], recurrence=rule)


def describe_experts(config: Config) -> Decoder:
    ffn = config.count("moe_intermediate_size", 512)
    config.require(shared_expert_intermediate_size=ffn)
    experts = replace(llama.read_experts(config), shared=True)
    return with_blocks(
        describe(config.with_defaults(intermediate_size=ffn)), ffn=ffn, experts=experts
    )


def _tiled(decoder: Decoder, saved: Tensor, axis: int = 0, after_keys: bool = False) -> Tensor:
    """As saved, the value heads of one key head are neighbours. Ours take the keys in turn."""
    rule = next(spec.recurrence for spec in decoder.blocks if spec.recurrence)
    if rule.value_heads == rule.key_heads:
        return saved
    start = sum(rule.widths[:2]) * after_keys
    heads = torch.arange(start, saved.shape[axis]).view(rule.value_heads, -1)
    values = heads.unflatten(0, (rule.key_heads, -1)).transpose(0, 1).flatten()
    return saved.index_select(axis, torch.cat([torch.arange(start), values]))


RECURRENT = {
    **llama.layer_tensors(qkv="linear_attn.in_proj_qkv", z="linear_attn.in_proj_z"),
    **llama.layer_tensors(beta="linear_attn.in_proj_b", out="linear_attn.out_proj"),
    **llama.layer_tensors(conv="linear_attn.conv1d", state_norm="linear_attn.norm"),
    "model.layers.{}.linear_attn.in_proj_a.weight": ("alpha",),
    "model.layers.{}.linear_attn.dt_bias": ("alpha_bias",),
    "model.layers.{}.linear_attn.A_log": ("decay",),
}
QWEN3_5 = Family(
    name="qwen3.5",
    model_type="qwen3_5_text",
    describe=describe,
    tensors=llama.TENSORS | RECURRENT,
    architecture=Architecture(
        "qwen35", renamed={"ffn_norm.weight": "post_attention_norm.weight"}
    ).also("partial rotation", "qk_norm", "output_gate", "recurrence", "recurrence by block"),
    plain_class="Qwen3_5",
    defaults=size_defaults(248320, 4096, 12288, 32, 16, 32768, 1e-6, num_key_value_heads=4),
    wrapper="qwen3_5",
    rewrites={
        **dict.fromkeys(("attn_norm", "ffn_norm", "q_norm", "k_norm", "final_norm"), plus_one),
        **dict.fromkeys(("z", "alpha", "beta", "alpha_bias"), _tiled),
        **dict.fromkeys(("qkv", "conv"), partial(_tiled, after_keys=True)),
        "out": partial(_tiled, axis=1),
        "decay": lambda decoder, saved: -_tiled(decoder, saved).float().exp(),
    },
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
)
SHARED = {f"shared_{part}": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")}
QWEN3_5_MOE = replace(
    QWEN3_5,
    name="qwen3.5-moe",
    model_type="qwen3_5_moe_text",
    describe=describe_experts,
    tensors={
        **qwen.QWEN3_MOE.tensors,
        **RECURRENT,
        **llama.layer_tensors(**SHARED, shared_router="mlp.shared_expert_gate"),
    },
    architecture=replace(QWEN3_5.architecture, name="qwen35moe").also("experts", "experts.shared"),
    plain_class="Qwen3_5Moe",
    defaults=size_defaults(248320, 2048, 512, 40, 16, 32768, 1e-6, num_key_value_heads=2)
    | {"num_local_experts": 256, "num_experts_per_tok": 8},
    wrapper="qwen3_5_moe",
)
