"""llama.cpp builds a fixed graph for each architecture name, and this file says what each computes.

A model is refused at planning if its family has no entry in `ARCHITECTURES`, or if it needs
something that the graph would leave out or compute differently.
"""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.families.rope import yarn_divisors
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP_ROLES, Attention
from quantizers.model.rope import Rope

# Every architecture has these. Where it applies no sliding window, the context is shortened.
COMMON_FEATURES = {"qkv_bias", "window", "window by block"}
COMMON_FEATURES |= {"rope.interleaved", "rope.divisors", "rope.yarn", "rope.amplitude"}
# Only llama.cpp tells these features apart, so `quantizers.model.features` does not name them.
PARTIAL_ROPE = "partial RoPE"
HEAD_DIM = "custom head_dim"  # heads × head_dim is not hidden_size
ROPE_FREQS = "per-frequency RoPE scaling"  # it needs the tensor rope_freqs
UNTIED = "untied head"


@dataclass(frozen=True)
class Architecture:
    name: str  # the value of general.architecture
    features: Set[str]  # those that a file can turn on or set
    built_in: Set[str] = frozenset()  # features whose values are fixed in the graph
    # This names a setting of the model that differs from such a fixed value.
    mismatch: Callable[[Decoder], str | None] = lambda _: None
    interleaved: bool = False  # RoPE pairs the channels (2j, 2j+1), not (j, j + size/2)
    mrope: bool = False  # an image's tokens have positions on three axes
    # By default, the last of every so many blocks has full attention, and the others a sliding
    # window. It is 0 if the graph applies no window.
    window_period: int = 0
    renamed: Mapping[str, str] = field(default_factory=dict)  # by role
    rounds_yarn: bool = False  # its models' ramp ends between pairs, which llama.cpp rounds

    def rope(self, decoder: Decoder) -> Rope:
        """Return the RoPE that a file describes."""
        rope = decoder.global_rope
        if not (self.rounds_yarn and rope.yarn):
            return rope
        is_usual = rope.divisors == yarn_divisors(rope, *rope.yarn, truncate=False)
        return replace(rope, divisors=yarn_divisors(rope, *rope.yarn)) if is_usual else rope


def built_in_yarn(rope: Rope) -> tuple[float, int] | None:
    """Return YaRN's factor and original context, if its ramp is llama.cpp's default one.

    Few architectures read the keys for another ramp.
    """
    default = rope.yarn and rope.yarn[0] >= 1 and rope.divisors == yarn_divisors(rope, *rope.yarn)
    return rope.yarn if default else None


def _gemma_mismatch(blocks_of_27b: int, decoder: Decoder) -> str | None:
    """Check what Gemma's graphs assume.

    No key holds the attention scale: llama.cpp derives it from the number of blocks. A file has
    one RoPE for full attention, and one window and one unscaled RoPE for sliding-window attention.
    """
    layers, is_27b = decoder.layers(Attention), len(decoder.blocks) == blocks_of_27b
    if any(a.scale != (a.hidden // a.heads if is_27b else a.head_size) ** -0.5 for a in layers):
        return "query_pre_attn_scalar"
    if len({layer.window for layer in layers if layer.window}) > 1:
        return "sliding windows of several sizes"
    if not any(layer.qk_norm for layer in layers):  # Gemma 2
        capped = decoder.logit_cap and all(layer.score_cap for layer in layers)
        return None if capped else "lack of soft-capping"
    scaled = any(a.rope.amplitude != 1 or (a.window and a.rope.divisors) for a in layers)
    varies = len({(a.window, a.rope) for a in layers}) > len({a.window for a in layers})
    unrotated = not all(layer.rope.size for layer in layers)
    return "RoPE in its local blocks" if scaled or varies or unrotated else None


def _gemma(name: str, window_period: int, blocks_of_27b: int, *features: str) -> Architecture:
    shared = {HEAD_DIM, "post_norm", "logit_cap", "activation gelu_pytorch_tanh"}
    built_in = {"attention_scale", "embedding_scale"}
    mismatch = partial(_gemma_mismatch, blocks_of_27b)
    return Architecture(name, {*shared, *features}, built_in, mismatch, window_period=window_period)


def _gemma4_mismatch(decoder: Decoder) -> str | None:
    """Check that local blocks are all alike, and global ones too, and whose keys are reused."""
    layers = decoder.layers(Attention)
    if len({(a.window, a.head_size, a.rope) for a in layers}) > len({a.window for a in layers}):
        return "per_layer_config"
    if any(a.rope.amplitude != 1 or bool(a.window) == bool(a.rope.divisors) for a in layers):
        return "rope_parameters"
    if decoder.global_rope.linear_factor or decoder.global_rope.yarn:
        return "rope_parameters"
    own = sum(not layer.reuses_kv for layer in layers)
    sources = all(a.shares_kv <= (i == own - 1 - bool(a.window)) for i, a in enumerate(layers))
    return None if own >= 2 and sources else "num_kv_shared_layers"


def _mistral3_mismatch(decoder: Decoder) -> str | None:
    """llama.cpp takes the temperature's length from YaRN's keys."""
    temperature, yarn = decoder.common(Attention, "temperature"), built_in_yarn(decoder.global_rope)
    return "llama_4_scaling_beta without plain YaRN" if temperature and not yarn else None


def _smollm3_mismatch(decoder: Decoder) -> str | None:
    """Check that every fourth block has no RoPE, and that the others share one."""
    layers = enumerate(decoder.layers(Attention), 1)
    matches = all(bool(layer.rope.size) == bool(number % 4) for number, layer in layers)
    return None if matches and len(decoder.ropes) == 1 else "no_rope_layers"


_LLAMA = {HEAD_DIM, UNTIED, ROPE_FREQS, "o_bias", "ffn_bias"}
_MULTIPLIERS = {"attention_scale", "residual_scale", "embedding_scale", "logit_divisor"}
_LONGROPE = {"rope.long_divisors", "rope.short_context"}
_QWEN3 = {HEAD_DIM, UNTIED, "qk_norm"}
_QWEN35 = _QWEN3 | {PARTIAL_ROPE, "output_gate", "GatedDeltaNet", "GatedDeltaNet by block"}
LLAMA = Architecture("llama", _LLAMA | {"MoE"}, interleaved=True)
CHATGLM = Architecture("chatglm", {PARTIAL_ROPE, UNTIED}, interleaved=True)
QWEN35 = Architecture("qwen35", _QWEN35, mrope=True, renamed={"ffn_norm": "post_attention_norm"})
_GEMMA4 = {HEAD_DIM, UNTIED, ROPE_FREQS, "PerLayerInput", "logit_cap", "order of layers"}
_GEMMA4 |= {"qk_norm", "post_norm", "activation gelu_pytorch_tanh"}
_BY_BLOCK = {"v_norm", "k_eq_v", "shares_kv", "reuses_kv", "output_scale"}
_GEMMA4 |= {*_BY_BLOCK, *(f"{name} by block" for name in _BY_BLOCK)}
_GEMMA4 |= {f"{name} by block" for name in ("rope", "head_size", "kv_heads", "intermediate")}
GEMMA4 = Architecture(
    "gemma4", _GEMMA4, {"attention_scale", "embedding_scale"}, _gemma4_mismatch, window_period=6
)
_PARALLEL_NAMES = {f"shared_{role}": f"ffn_{role}" for role in MLP_ROLES}
_PARALLEL_NAMES |= {"ffn_norm": "pre_ffw_norm_2", "ffn_post_norm": "post_ffw_norm_2"}

# The keys are the families' names.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "aquila", "mistral", "mixtral"), LLAMA),
    **dict.fromkeys(("chatglm2", "chatglm3", "chatglm4", "glm4"), CHATGLM),
    "glm4-0414": replace(CHATGLM, name="glm4", features=CHATGLM.features | {HEAD_DIM, "post_norm"}),
    "gemma2": _gemma("gemma2", 2, 46, "score_cap"),
    "gemma3": _gemma("gemma3", 6, 62, UNTIED, "qk_norm", "rope by block"),
    **dict.fromkeys(("gemma4", "gemma4-unified"), GEMMA4),
    "gemma4-moe": replace(
        GEMMA4, features=_GEMMA4 | {"SharedExpert", "ParallelMoE"}, renamed=_PARALLEL_NAMES
    ),
    "gpt-oss": Architecture(
        "gpt-oss",
        {HEAD_DIM, UNTIED, "o_bias", "sinks", "ClampedMoE", "Mxfp4MoE"},
        mismatch=lambda decoder: "tied head" if decoder.tied else None,
        window_period=2,
        renamed={"ffn_norm": "post_attention_norm"},
        rounds_yarn=True,
    ),
    "granite": Architecture("granite", _LLAMA | _MULTIPLIERS, interleaved=True),
    "granite-moe": Architecture("granitemoe", _LLAMA | _MULTIPLIERS | {"MoE"}, interleaved=True),
    "lfm2": Architecture(
        "lfm2",
        {UNTIED, "qk_norm", "ShortConv", "ShortConv by block"},
        renamed={"conv": "shortconv.conv", "final_norm": "token_embd_norm"},
    ),
    "ministral3": Architecture(
        "mistral3", _LLAMA | {"temperature"}, mismatch=_mistral3_mismatch, interleaved=True
    ),
    "phi3": Architecture("phi3", {PARTIAL_ROPE, UNTIED} | _LONGROPE),
    "qwen2": Architecture("qwen2", {UNTIED}),
    "qwen3": Architecture("qwen3", _QWEN3),
    "qwen3-moe": Architecture("qwen3moe", _QWEN3 | {"MoE"}),
    "qwen3-vl": Architecture("qwen3vl", _QWEN3, mrope=True),
    "qwen3.5": QWEN35,
    "qwen3.5-moe": replace(QWEN35, name="qwen35moe", features=_QWEN35 | {"MoE", "shared_expert"}),
    "smollm3": Architecture(
        "smollm3", {HEAD_DIM, UNTIED}, {"rope by block"}, _smollm3_mismatch, interleaved=True
    ),
}


def architecture_of(source: Source) -> Architecture:
    if (name := source.family.name) not in ARCHITECTURES:
        raise InputError(f"GGUF has no architecture for the family {name}. Choose another format.")
    return ARCHITECTURES[name]
