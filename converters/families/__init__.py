"""One file for each model family."""

from collections.abc import Mapping
from typing import Any

from converters.config import Config
from converters.errors import InputError
from converters.families.aquila import AQUILA
from converters.families.chatglm import CHATGLM2, CHATGLM3, generation_of
from converters.families.family import Family
from converters.families.llama import LLAMA
from converters.families.phi3 import PHI3

FAMILIES = {family.name: family for family in (LLAMA, AQUILA, CHATGLM2, CHATGLM3, PHI3)}


def family_of(config: Config, settings: Mapping[str, Any] | None) -> Family:
    model_type = config.text("model_type", "")
    by_type = {family.model_type: family for family in FAMILIES.values()}
    if model_type not in by_type:
        raise InputError(
            f"{config.origin}: model_type {model_type!r} is not supported. "
            f"Use a model of one of these types: {', '.join(by_type)}."
        )
    return generation_of(config, settings) if model_type == "chatglm" else by_type[model_type]
