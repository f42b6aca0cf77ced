"""A fingerprint that a release stored still matches, for every family.

The values are the start of the SHA-256 of `network_text`, as release 653605c computed it, or for a
later family, the first release that had it.
"""

from hashlib import sha256
from pathlib import Path

import pytest

from converters.checkpoint.source import describe
from converters.config import Config
from converters.families import FAMILIES
from pipelines.store.fingerprint import network_text
from tests.support.checkpoints import SHARED, need_shared, read
from tests.support.families import CONFIGS, SIZES

TINY = {
    "gemma2": "7fb7579471cf",
    "gemma3": "59c7aceb5eaa",
    "gemma4": "b42ab54d6534",
    "gemma4-e2b": "042124927dcf",
    "gemma4-moe": "cd4ba915b7e2",
    "glm4": "37db3f24b83f",
    "glm4-0414": "3d34b4802482",
    "gpt-oss": "77caa42f09b7",
    "granite": "76c47ba0e04f",
    "granite-moe": "4453aa7689b0",
    "lfm2": "206a7b200585",
    "llama": "7bb579b56e0c",
    "ministral3": "7e9fa558049e",
    "mistral": "df6d4327a9af",
    "mixtral": "6a5f9ee84fcb",
    "phi3": "787617fc519e",
    "qwen2": "938d552d9b9e",
    "qwen3": "223775e5db8e",
    "qwen3-moe": "6d665a242c75",
    "qwen3-vl": "0df62198e28a",
    "qwen3.5": "e7337eb2e79a",
    "qwen3.5-moe": "e7a014e59453",
    "smollm3": "653fd59b0176",
}
PUBLISHED = {
    "aquila": "a957c012a5b9",
    "chatglm3": "7d7a243bf8b8",
    "variants/chatglm2-6b": "7e127a31b0a8",
    "variants/glm-4-9b-chat": "90c74d99416b",
    "gemma2": "9ba83d205117",
    "gemma3": "d71ad3c8534e",
    "glm4": "a98e01822e44",
    "granite": "577803fde6cb",
    "llama2": "568d71e6e8db",
    "llama3": "ea6964911eb2",
    "mistral": "22f3809e20c9",
    "mistral-small": "4bd41fefafa5",
    "variants/mistral-7b-v0.1": "57bd88a845c0",
    "mixtral": "b7dd0daa4b66",
    "phi3": "c4dccd35ea46",
    "phi4-mini": "554448887c46",
    "qwen2.5": "9867972c1bc3",
    "qwen3": "00b11d05bb98",
    "qwen3-moe": "9e122768916b",
    "qwen3.5": "d161af63f5f1",
    "next/qwen3.5-35b-a3b": "84b73ce15f5b",
}


def described(values):
    return describe(Config(Path("config.json"), values))


def tiny_config(family):
    model_type, keys = CONFIGS[family]
    return SIZES | keys | {"model_type": model_type}


def digest(decoder):
    return sha256(network_text(decoder).encode()).hexdigest()[:12]


@pytest.mark.parametrize("family", TINY)
def test_a_tiny_model_with_all_its_features_keeps_its_fingerprint(family):
    assert digest(described(tiny_config(family))[1]) == TINY[family]


def test_published_models_keep_their_fingerprints():
    need_shared()
    models = {name: described(read(SHARED / name / "config.json")) for name in PUBLISHED}
    assert {name: digest(decoder) for name, (_, decoder) in models.items()} == PUBLISHED
    # The 12B's decoder is Gemma 4's.
    covered = {*TINY, "gemma4-unified", *(family.name for family, _ in models.values())}
    assert covered - {"gemma4-e2b"} == set(FAMILIES)
