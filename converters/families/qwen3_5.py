"""In Qwen3.5, three blocks in four have a Gated DeltaNet in place of attention.

The others have Qwen3's attention, with a sigmoid gate on each head's output.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor

from converters.config import Config
from converters.families import llama, qwen
from converters.families.family import Family, plus_one, size_defaults
from quantizers.model.decoder import Decoder, map_layers, with_layers
from quantizers.model.layers import MLP_ROLES, Attention, GatedDeltaNet

LINEAR = "linear_attention"


def describe(config: Config) -> Decoder:
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    head_size = config.count("linear_key_head_dim", 128)
    config.require(attention_bias=False, attn_output_gate=True, linear_value_head_dim=head_size)
    decoder = with_layers(llama.describe_base(config), Attention, qk_norm=True, output_gate=True)
    delta_net = GatedDeltaNet(
        hidden=decoder.hidden,
        epsilon=decoder.epsilon,
        key_heads=config.count("linear_num_key_heads", 16),
        value_heads=config.count("linear_num_value_heads", 32),
        head_size=head_size,
        conv_kernel=config.count("linear_conv_kernel_dim", 4),
    )
    if delta_net.value_heads % delta_net.key_heads:
        raise config.error("the Gated DeltaNet's value heads do not divide among its key heads")
    period = config.count("full_attention_interval", 4)
    default = [LINEAR if (i + 1) % period else llama.FULL for i in range(len(decoder.blocks))]
    types = config.per_block("layer_types", (LINEAR, llama.FULL), default)
    if llama.FULL not in types:
        raise config.error("none of its blocks has full attention")
    return map_layers(decoder, Attention, lambda _: delta_net, [each == LINEAR for each in types])


def describe_moe(config: Config) -> Decoder:
    width = config.count("moe_intermediate_size", 512)
    config.require(shared_expert_intermediate_size=width)
    decoder = describe(config.with_defaults(intermediate_size=width))
    return llama.with_experts(decoder, config, intermediate=width, shared_expert=True)


def _reorder(role: str, decoder: Decoder, saved: Tensor) -> Tensor:
    (delta_net,) = set(decoder.layers(GatedDeltaNet))
    order = delta_net.value_order(role)
    return saved.index_select(*order) if order else saved


_BY_VALUE_HEAD = ("qkv", "conv", "z", "alpha", "beta", "alpha_bias", "out")
_LINEAR_KEYS = (
    "num_key_heads",
    "num_value_heads",
    "key_head_dim",
    "value_head_dim",
    "conv_kernel_dim",
)
DELTA_NET_TENSORS = {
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
    tensors=llama.TENSORS | DELTA_NET_TENSORS,
    hf_class="Qwen3_5",
    defaults=size_defaults(248320, 4096, 12288, 32, 16, 32768, 1e-6, num_key_value_heads=4),
    own_keys=("layer_types", "full_attention_interval", *(f"linear_{key}" for key in _LINEAR_KEYS)),
    rewrites={
        **dict.fromkeys(("attn_norm", "ffn_norm", "q_norm", "k_norm", "final_norm"), plus_one),
        **dict.fromkeys(("enorm", "hnorm", "shared_head_norm"), plus_one),
        **{role: partial(_reorder, role) for role in _BY_VALUE_HEAD},
        "decay": lambda decoder, saved: -_reorder("decay", decoder, saved).float().exp(),
    },
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
    has_draft=True,
)
SHARED_EXPERT = {f"shared_{role}": f"mlp.shared_expert.{role}_proj" for role in MLP_ROLES}
SHARED_EXPERT["shared_router"] = "mlp.shared_expert_gate"
QWEN3_5_MOE = replace(
    QWEN3_5,
    name="qwen3.5-moe",
    model_type="qwen3_5_moe_text",
    describe=describe_moe,
    tensors={**qwen.QWEN3_MOE.tensors, **DELTA_NET_TENSORS, **llama.layer_tensors(**SHARED_EXPERT)},
    hf_class="Qwen3_5Moe",
    own_keys=(
        *QWEN3_5.own_keys,
        *llama.MOE_KEYS,
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
    ),
    defaults=size_defaults(248320, 2048, 512, 40, 16, 32768, 1e-6, num_key_value_heads=2)
    | {"num_local_experts": 256, "num_experts_per_tok": 8},
)
