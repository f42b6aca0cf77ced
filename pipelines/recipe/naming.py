"""What a model is called where the recipe does not say."""

import re
from pathlib import Path

from pipelines.recipe.addresses import hub_address

# What trainers and their users call a folder of weights, whatever model is in it.
_WORD = (
    "checkpoints?|ckpt|global|step|epoch|final|last|latest|best|merged|saved?|outputs?|results?"
    "|runs?|models?|weights|export|hf|lora|adapters?|dir|content|workspace|fp16|bf16|16bit"
)
_TELLS_NOTHING = re.compile(rf"(?:{_WORD}|[\d_. -])+", re.IGNORECASE)
_HUB_CACHE = re.compile(r"models--(?:.+--)?(.+)")


def own_name(address: str) -> str | None:
    """Its repository's or its folder's, if that tells something.

    It will be published, so no folder above is read, but for that of a trainer's checkpoints: the
    trainer, too, names the model after it.
    """
    if on_hub := hub_address(address):
        return on_hub[0].partition("/")[2]
    folder = Path(address).parent if Path(address).name == "config.json" else Path(address)
    if folder.parent.name == "snapshots" and (cached := _HUB_CACHE.match(folder.parents[1].name)):
        return cached[1]
    if re.fullmatch(r"checkpoint-\d+", folder.name) and folder.parent != Path.home():
        folder = folder.parent
    return None if _TELLS_NOTHING.fullmatch(folder.name or "-") else folder.name


def file_stem(name: str) -> str:
    """Of a recipe for that model, and so of its build's folder."""
    return re.sub(r"[^\w.-]+", "-", name).lower()[:100].strip("-.") or "model"
