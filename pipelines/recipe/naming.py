"""Infer a model's name when the recipe gives none."""

import re
from pathlib import Path

from pipelines.recipe.addresses import hub_address

# Trainers and their users give these names to a folder of weights, whatever model is in it.
_GENERIC_WORD = (
    "checkpoints?|ckpt|global|step|epoch|final|last|latest|best|merged|saved?|outputs?|results?"
    "|runs?|models?|weights|export|hf|lora|adapters?|dir|content|workspace|fp16|bf16|16bit"
)
_GENERIC_NAME = re.compile(rf"(?:{_GENERIC_WORD}|[\d_. -])+", re.IGNORECASE)
_HUB_CACHE = re.compile(r"models--(?:.+--)?(.+)")


def infer_model_name(address: str) -> str | None:
    """Return the name of the model's repository or folder, or None if that name is generic.

    The name will be published, so parent folders are not used. The exception is the run folder
    above checkpoint-N, after which the trainer also names the model.
    """
    if on_hub := hub_address(address):
        return on_hub[0].partition("/")[2]
    folder = Path(address).parent if Path(address).name == "config.json" else Path(address)
    if folder.parent.name == "snapshots" and (cached := _HUB_CACHE.match(folder.parents[1].name)):
        return cached[1]
    if re.fullmatch(r"checkpoint-\d+", folder.name) and folder.parent != Path.home():
        folder = folder.parent
    return None if _GENERIC_NAME.fullmatch(folder.name or "-") else folder.name


def file_stem(name: str) -> str:
    """Return the file stem of a recipe for this model, which also names its build's folder."""
    return re.sub(r"[^\w.-]+", "-", name).lower()[:100].strip("-.") or "model"
