"""Read the model cards of a model and its adapter, keeping what is also true of the artifacts."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from converters.checkpoint.model_card import Card
from pipelines.inputs.licence import LICENCE_KEYS, licence_terms
from pipelines.inputs.readme import description_of, read_readme

MAX_ITEMS = 200
# The values are published, so these patterns exclude anything that could be a local path.
_LANGUAGE = r"[a-z]{2,3}(-[A-Za-z0-9]{2,8}){0,3}|code|multilingual"
_HUB_ID = r"[A-Za-z0-9][\w.-]{0,95}(/[\w.-]{1,96})?"
_DATA_FILE = r".*\.(jsonl?|csv|txt|parquet|arrow)"
_TAG = r"\w[\w .+-]{0,63}"
# These tags describe how the source is stored and loaded, or a part of it that is not converted.
_SOURCE_ONLY_TAG = re.compile(
    r"transformers(\.js)?|safetensors|pytorch|onnx|openvino|gguf|mlx|peft|lora|custom_code"
    r"|generated_from_trainer|text-generation(-inference)?|endpoints_compatible|conversational"
    r"|awq|gptq|bitsandbytes|compressed-tensors|fp8|\d+-?bit|vision|multimodal|image-.*",
    re.IGNORECASE,
)


def read_card(folders: Sequence[Path], repositories: Sequence[str | None]) -> Card:
    """Read the cards in a model's folder and then its adapter's.

    `repositories` has each folder's Hub id, or None for a local one.
    """
    readmes = [read_readme(folder) for folder in folders]
    metadata, body = readmes[-1]

    def matching(pattern: str, texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(t for t in texts if re.fullmatch(pattern, t)))[:MAX_ITEMS]

    languages = metadata.get("language") or readmes[0][0].get("language", [])
    datasets = (name for name in metadata.get("datasets", []) if not re.fullmatch(_DATA_FILE, name))
    tags = (tag for tag in metadata.get("tags", []) if not _SOURCE_ONLY_TAG.fullmatch(tag))
    bases = filter(None, repositories[:-1]) if len(folders) > 1 else metadata.get("base_model", [])
    terms = licence_terms(folders)
    # A link that is not a URL names a file beside the source's card.
    dropped = None if terms.get("license_link", "").startswith("https://") else "license_link"
    return Card(
        description=description_of(body),
        languages=matching(_LANGUAGE, (tag.replace("_", "-") for tag in languages)),
        datasets=matching(_HUB_ID, datasets),
        tags=matching(_TAG, tags),
        base_models=matching(_HUB_ID, bases),
        licence={k: terms[k] for k in LICENCE_KEYS if k in terms and k != dropped},
        repository=repositories[-1],
    )
