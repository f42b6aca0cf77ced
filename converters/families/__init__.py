"""Each file here describes a family of models, and this one finds the family of a config."""

import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

from converters.config import Config
from converters.errors import InputError
from converters.families.aquila import AQUILA
from converters.families.chatglm import CHATGLM2, CHATGLM3, CHATGLM4, chatglm_family
from converters.families.family import Family
from converters.families.gemma import GEMMA2, GEMMA3
from converters.families.glm import GLM, GLM_0414
from converters.families.granite import GRANITE, GRANITE_MOE
from converters.families.llama import LLAMA
from converters.families.mistral import MISTRAL, MIXTRAL
from converters.families.phi3 import PHI3
from converters.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from converters.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from converters.families.smollm3 import SMOLLM3

_LLAMAS = (LLAMA, AQUILA, GRANITE, GRANITE_MOE, MISTRAL, MIXTRAL, PHI3, SMOLLM3)
_GLMS = (CHATGLM2, CHATGLM3, CHATGLM4, GLM, GLM_0414)
_QWENS = (QWEN2, QWEN3, QWEN3_MOE, QWEN3_5, QWEN3_5_MOE)
FAMILIES = {family.name: family for family in (*_LLAMAS, GEMMA3, GEMMA2, *_GLMS, *_QWENS)}
# A multimodal model's config may have these keys outside its text_config.
OUTER_KEYS = ("bos_token_id", "eos_token_id", "quantization_config", "compression_config")


def language_model(config: Config) -> Config:
    """Return the config of a multimodal model's language model, and any other config as it is."""
    model_type = config.text("model_type", "")
    family = next((each for each in FAMILIES.values() if each.wrapper == model_type), None)
    if not family:
        return config
    if not (inner := config.section("text_config")):
        raise config.error("text_config is missing")
    outer = {key: config.values[key] for key in OUTER_KEYS if config.has(key)}
    if flags := _tie_flags(config):
        outer["tie_word_embeddings"] = all(flags)
    return Config(config.origin, {"model_type": family.model_type, **inner.values, **outer})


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
    ties_by_default = config.text("model_type", "") in (GEMMA3.wrapper, MISTRAL.wrapper)
    return any(_tie_flags(config)) or (ties_by_default and not config.has("tie_word_embeddings"))


def family_of(config: Config, settings: Mapping[str, Any] | None) -> Family:
    model_type = config.text("model_type", "")
    by_type = {family.model_type: family for family in FAMILIES.values()}
    if model_type not in by_type:
        nearest = _nearest_family(model_type)
        raise InputError(
            f"{config.origin}: model_type {model_type!r:.60} is not supported. The nearest known "
            f"family is {nearest.name} ({nearest.model_type}); changing the type to it is right "
            f"only if the network is the same. Use a model of one of: {', '.join(by_type)}."
        )
    return chatglm_family(config, settings) if model_type == "chatglm" else by_type[model_type]


def _nearest_family(model_type: str) -> Family:
    """Return the family with the most similar name, or Llama if no name is similar."""
    letters = re.sub("_text$|[^a-z0-9]", "", model_type[:60].lower())

    def similarity(family: Family) -> float:
        return max(0.5, SequenceMatcher(None, letters, re.sub(r"\W", "", family.name)).ratio())

    return max(FAMILIES.values(), key=similarity)
