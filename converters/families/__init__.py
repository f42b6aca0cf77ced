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
from converters.families.multimodal import WRAPPERS
from converters.families.phi3 import PHI3
from converters.families.qwen import QWEN2, QWEN3, QWEN3_MOE, QWEN3_VL
from converters.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from converters.families.smollm3 import SMOLLM3

_LLAMAS = (LLAMA, AQUILA, GRANITE, GRANITE_MOE, MISTRAL, MIXTRAL, PHI3, SMOLLM3)
_GLMS = (CHATGLM2, CHATGLM3, CHATGLM4, GLM, GLM_0414)
_QWENS = (QWEN2, QWEN3, QWEN3_MOE, QWEN3_VL, QWEN3_5, QWEN3_5_MOE)
FAMILIES = {family.name: family for family in (*_LLAMAS, GEMMA3, GEMMA2, *_GLMS, *_QWENS)}


def family_of(config: Config, settings: Mapping[str, Any] | None) -> Family:
    model_type = config.text("model_type", "")
    by_type = {family.model_type: family for family in FAMILIES.values()}
    if model_type not in by_type:
        nearest = _nearest_family(model_type)
        raise InputError(
            f"{config.origin}: model_type {model_type!r:.60} is not supported. The nearest known "
            f"family is {nearest.name} ({nearest.model_type}); changing the type to it is right "
            "only if the network is the same. Use a model of one of: "
            f"{', '.join(sorted({*by_type, *WRAPPERS}))}."
        )
    return chatglm_family(config, settings) if model_type == "chatglm" else by_type[model_type]


def _nearest_family(model_type: str) -> Family:
    """Return the family with the most similar name, or Llama if no name is similar."""
    letters = re.sub("_text$|[^a-z0-9]", "", model_type[:60].lower())

    def similarity(family: Family) -> float:
        return max(0.5, SequenceMatcher(None, letters, re.sub(r"\W", "", family.name)).ratio())

    return max(FAMILIES.values(), key=similarity)
