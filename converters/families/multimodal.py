"""A multimodal model's config wraps those of its language model and its vision encoder."""

from collections.abc import Callable
from typing import NamedTuple

from converters.config import Config
from converters.families import gemma4_vision, vision
from quantizers.model.vision import VisionEncoder


class Wrapper(NamedTuple):
    text_type: str  # the language model's model_type, unless text_config gives another
    # It takes the whole config, the image processor's and the decoder's width.
    describe_vision: Callable[[Config, Config, int], VisionEncoder] | None
    ties_by_default: bool = False


# The keys are the outer model_types.
WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", vision.describe_gemma3, ties_by_default=True),
    "gemma4": Wrapper("gemma4_text", gemma4_vision.describe, ties_by_default=True),
    "gemma4_unified": Wrapper(
        "gemma4_unified_text", gemma4_vision.describe_unified, ties_by_default=True
    ),
    "idefics3": Wrapper("llama", vision.describe_idefics3),
    "mistral3": Wrapper("mistral", None, ties_by_default=True),
    "qwen3_5": Wrapper("qwen3_5_text", vision.describe_qwen3_vl),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", vision.describe_qwen3_vl),
    "qwen3_vl": Wrapper("qwen3_vl_text", vision.describe_qwen3_vl),
    "smolvlm": Wrapper("llama", vision.describe_idefics3),
}
# mistral3 also wraps Ministral 3.
TEXT_TYPES = {"ministral3", *(wrapper.text_type for wrapper in WRAPPERS.values())}
# A multimodal model's config may have these keys outside its text_config.
OUTER_KEYS = ("bos_token_id", "eos_token_id", "quantization_config", "compression_config")


def wrapper_of(config: Config) -> Wrapper | None:
    return WRAPPERS.get(config.text("model_type", ""))


def language_model(config: Config) -> Config:
    """Return the config of a multimodal model's language model, and any other config as it is."""
    if not (wrapper := wrapper_of(config)):
        return config
    if not (inner := config.section("text_config")):
        raise config.error("text_config is missing")
    outer = {key: config.values[key] for key in OUTER_KEYS if config.has(key)}
    if flags := _tie_flags(config):
        outer["tie_word_embeddings"] = all(flags)
    return Config(config.origin, {"model_type": wrapper.text_type, **inner.values, **outer})


def _tie_flags(config: Config) -> list[bool]:
    """List the values of tie_word_embeddings in the config and in its text_config.

    transformers 4 reads the inner one and transformers 5 the outer one, and each saves a default
    for the other. So where they disagree, only the tensors tell whether the head is tied.
    """
    key = "tie_word_embeddings"
    sections = (config, config.section("text_config"))
    return [each.flag(key, False) for each in sections if each and each.has(key)]


def may_tie(config: Config) -> bool:
    """Return whether a checkpoint that has no lm_head may be read as tied."""
    wrapper = wrapper_of(config)
    by_default = wrapper and wrapper.ties_by_default and not config.has("tie_word_embeddings")
    return any(_tie_flags(config)) or bool(by_default)
