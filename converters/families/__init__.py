"""One file for each model family."""

from converters.checkpoint.config import Config
from converters.errors import InputError
from converters.families.aquila import AQUILA
from converters.families.chatglm3 import CHATGLM3
from converters.families.family import Family
from converters.families.llama import LLAMA
from converters.families.phi3 import PHI3

FAMILIES = {family.model_type: family for family in (LLAMA, AQUILA, CHATGLM3, PHI3)}


def family_of(config: Config) -> Family:
    model_type = config.text("model_type", "")
    if model_type not in FAMILIES:
        raise InputError(
            f"{config.origin}: model_type {model_type!r} is not supported. "
            f"Use a model of one of these types: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]
