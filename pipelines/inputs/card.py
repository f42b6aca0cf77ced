"""What the cards of a model and its adapter say, as far as it stays true of our files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from converters.checkpoint.card import Card
from pipelines.inputs.licence import KEYS, licence_terms
from pipelines.inputs.readme import description_of, read_readme

MOST_ITEMS = 200
# These are published, so nothing that could be a local path is taken.
_LANGUAGE = r"[a-z]{2,3}(-[A-Za-z0-9]{2,8}){0,3}|code|multilingual"
_HUB_ID = r"[A-Za-z0-9][\w.-]{0,95}(/[\w.-]{1,96})?"
_DATA_FILE = r".*\.(jsonl?|csv|txt|parquet|arrow)"
_TAG = r"\w[\w .+-]{0,63}"
# Of how the source is stored and loaded, or of a part of it that is left out.
_OF_THE_SOURCE = re.compile(
    r"transformers(\.js)?|safetensors|pytorch|onnx|openvino|gguf|mlx|peft|lora|custom_code"
    r"|generated_from_trainer|text-generation(-inference)?|endpoints_compatible|conversational"
    r"|awq|gptq|bitsandbytes|compressed-tensors|fp8|\d+-?bit|vision|multimodal|image-.*",
    re.IGNORECASE,
)


def read_card(folders: Sequence[Path], repositories: Sequence[str | None]) -> Card:
    """Of a model and then its adapter, each with its id if it is on the Hub."""
    readmes = [read_readme(folder) for folder in folders]
    own, body = readmes[-1]

    def listed(pattern: str, texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(t for t in texts if re.fullmatch(pattern, t)))[:MOST_ITEMS]

    languages = own.get("language") or readmes[0][0].get("language", [])
    datasets = (name for name in own.get("datasets", []) if not re.fullmatch(_DATA_FILE, name))
    bases = filter(None, repositories[:-1]) if len(folders) > 1 else own.get("base_model", [])
    terms = licence_terms(folders)
    linked = terms.get("license_link", "").startswith("https://")
    return Card(
        description=description_of(body),
        languages=listed(_LANGUAGE, (tag.replace("_", "-") for tag in languages)),
        datasets=listed(_HUB_ID, datasets),
        tags=listed(
            _TAG, (tag for tag in own.get("tags", []) if not _OF_THE_SOURCE.fullmatch(tag))
        ),
        base_models=listed(_HUB_ID, bases),
        licence={k: terms[k] for k in KEYS if k in terms and (linked or k != "license_link")},
        repository=repositories[-1],
    )
