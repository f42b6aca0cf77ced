"""One file for each model family."""

import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

from converters.config import Config
from converters.errors import InputError
from converters.families.aquila import AQUILA
from converters.families.chatglm import CHATGLM2, CHATGLM3, CHATGLM4, generation_of
from converters.families.family import Family
from converters.families.gemma import GEMMA2, GEMMA3
from converters.families.glm import GLM, GLM_0414
from converters.families.granite import GRANITE
from converters.families.llama import LLAMA
from converters.families.mistral import MISTRAL, MIXTRAL
from converters.families.phi3 import PHI3
from converters.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from converters.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from converters.families.smollm3 import SMOLLM3

FAMILIES = {
    family.name: family
    for family in (
        *(LLAMA, AQUILA, CHATGLM2, CHATGLM3, CHATGLM4, GEMMA3, GEMMA2, GLM, GLM_0414, GRANITE),
        *(MISTRAL, MIXTRAL, PHI3, QWEN2, QWEN3, QWEN3_MOE, QWEN3_5, QWEN3_5_MOE, SMOLLM3),
    )
}
# What a wrapper may say for its language model.
OUTER_KEYS = ("bos_token_id", "eos_token_id", "quantization_config", "compression_config")


def language_model(config: Config) -> Config:
    """That inside a multimodal model. Any other config is its own."""
    model_type = config.text("model_type", "")
    family = next((each for each in FAMILIES.values() if each.wrapper == model_type), None)
    if not family:
        return config
    if not (inner := config.section("text_config")):
        raise config.refuse("text_config is missing")
    outer = {key: config.values[key] for key in OUTER_KEYS if config.has(key)}
    if stated := tying(config):
        outer["tie_word_embeddings"] = all(stated)
    return Config(config.origin, {"model_type": family.model_type, **inner.values, **outer})


def tying(config: Config) -> list[bool]:
    """transformers 4 goes by text_config and 5 by the wrapper, and each saves the other's default.
    So where they disagree, only the tensors tell."""
    key, both = "tie_word_embeddings", (config, config.section("text_config"))
    return [each.flag(key, False) for each in both if each and each.has(key)]


def may_tie(config: Config) -> bool:
    """Whether a checkpoint that has no head is tied. These wrappers tie by default."""
    unstated = not config.has("tie_word_embeddings")
    by_default = config.text("model_type", "") in (GEMMA3.wrapper, MISTRAL.wrapper)
    return any(tying(config)) or (unstated and by_default)


def family_of(config: Config, settings: Mapping[str, Any] | None) -> Family:
    model_type = config.text("model_type", "")
    by_type = {family.model_type: family for family in FAMILIES.values()}
    if model_type not in by_type:
        nearest = _nearest(model_type)
        raise InputError(
            f"{config.origin}: model_type {model_type!r:.60} is not supported. The nearest known "
            f"family is {nearest.name} ({nearest.model_type}); changing the type to it is right "
            f"only if the network is the same. Use a model of one of: {', '.join(by_type)}."
        )
    return generation_of(config, settings) if model_type == "chatglm" else by_type[model_type]


def _nearest(model_type: str) -> Family:
    """By name. Where none is alike it is Llama, from which most derive."""
    letters = re.sub("_text$|[^a-z0-9]", "", model_type[:60].lower())

    def likeness(family: Family) -> float:
        return max(0.5, SequenceMatcher(None, letters, re.sub(r"\W", "", family.name)).ratio())

    return max(FAMILIES.values(), key=likeness)
