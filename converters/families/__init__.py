"""Each file here describes a family of models, and this one finds the family of a config."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from converters.config import Config
from converters.errors import InputError
from converters.families.aquila import AQUILA
from converters.families.chatglm import CHATGLM2, CHATGLM3, CHATGLM4, chatglm_family
from converters.families.family import Family
from converters.families.gemma import GEMMA2, GEMMA3
from converters.families.gemma4 import GEMMA4, GEMMA4_MOE, GEMMA4_UNIFIED
from converters.families.glm import GLM, GLM_0414
from converters.families.gpt_oss import GPT_OSS
from converters.families.granite import GRANITE, GRANITE_MOE
from converters.families.lfm2 import LFM2
from converters.families.llama import LLAMA
from converters.families.mistral import MINISTRAL3, MISTRAL, MIXTRAL
from converters.families.multimodal import WRAPPERS
from converters.families.phi3 import PHI3
from converters.families.qwen import QWEN2, QWEN3, QWEN3_MOE, QWEN3_VL
from converters.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from converters.families.smollm3 import SMOLLM3

_LLAMAS = (LLAMA, AQUILA, GRANITE, GRANITE_MOE, LFM2, MISTRAL, MINISTRAL3, MIXTRAL, PHI3, SMOLLM3)
_GEMMAS = (GEMMA4_MOE, GEMMA4, GEMMA4_UNIFIED, GEMMA3, GEMMA2)
_GLMS = (CHATGLM2, CHATGLM3, CHATGLM4, GLM, GLM_0414)
_QWENS = (QWEN2, QWEN3, QWEN3_MOE, QWEN3_VL, QWEN3_5, QWEN3_5_MOE)
FAMILIES = {family.name: family for family in (*_LLAMAS, *_GEMMAS, *_GLMS, *_QWENS, GPT_OSS)}
NEAR = 0.9  # the share of their letters that two names have in common


def family_of(config: Config, settings: Mapping[str, Any] | None) -> Family:
    model_type = config.text("model_type", "")
    by_type = {family.model_type: family for family in FAMILIES.values()}
    if model_type not in by_type:
        supported = sorted({*by_type, *WRAPPERS})
        raise InputError(
            f"{config.origin}: model_type {model_type!r:.60} is not supported. "
            f"{_suggestion(model_type, supported)}Use a model of one of: {', '.join(supported)}."
        )
    if model_type == GEMMA4.model_type:
        return GEMMA4_MOE if config.flag("enable_moe_block", False) else GEMMA4
    return chatglm_family(config, settings) if model_type == "chatglm" else by_type[model_type]


def _suggestion(model_type: str, supported: list[str]) -> str:
    """Name a supported type only if the two differ in little more than their spelling."""
    letters = {re.sub("[^a-z0-9]", "", name): name for name in supported}
    typed = re.sub("[^a-z0-9]", "", model_type[:60].lower())
    # Other digits mean another generation, which is another network.
    same_digits = [each for each in letters if re.findall(r"\d", each) == re.findall(r"\d", typed)]
    return "".join(
        f"It is near {letters[each]}; changing it is right only if the network is the same. "
        for each in get_close_matches(typed, same_digits, 1, NEAR)
    )
