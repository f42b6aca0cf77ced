"""Write the tokenizer as Hugging Face's files, for the engines that read those."""

import json
from pathlib import Path
from typing import Any

from converters.checkpoint.source import Source
from converters.tokenizer.portable_template import make_portable
from converters.tokenizer.settings import TEMPLATE_FOLDER
from converters.tokenizer.template import run_on_template


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def special_ids(source: Source) -> dict[str, Any]:
    """Return the special token ids under transformers' keys. Engines require all three."""
    tokenizer = source.tokenizer
    eos = tokenizer.stops[0]
    return {
        "bos_token_id": eos if tokenizer.bos is None else tokenizer.bos,
        "eos_token_id": list(tokenizer.stops),
        "pad_token_id": eos if tokenizer.pad is None else tokenizer.pad,
    }


def rope_switch(source: Source) -> dict[str, int]:
    """Return config.json's key for the length at which longrope invalidates the KV cache."""
    rope = source.decoder.global_rope
    return {"original_max_position_embeddings": rope.short_context} if rope.long_divisors else {}


def write_tokenizer(folder: Path, source: Source, spec: dict[str, Any]) -> None:
    """Write the tokenizer's files and chat templates. `spec` is the content of tokenizer.json."""
    tokenizer = source.tokenizer
    ids = special_ids(source)
    settings = {
        # Any other class makes transformers rebuild tokenizer.json by its own rules.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": tokenizer.prefix == (tokenizer.bos,),
        "add_eos_token": False,
        "bos_token": tokenizer.token_string(ids["bos_token_id"]),
        "eos_token": tokenizer.token_string(tokenizer.stops[0]),
        "pad_token": tokenizer.token_string(ids["pad_token_id"]),
        "clean_up_tokenization_spaces": False,
        # transformers would pad on the right, and a batch's replies would then follow padding.
        "padding_side": tokenizer.padding_side or "left",
        "model_max_length": source.decoder.context,
    }
    if tokenizer.unk is not None:
        settings["unk_token"] = tokenizer.token_string(tokenizer.unk)
    if tokenizer.template:
        settings["chat_template"] = template = run_on_template(make_portable, tokenizer.template)
        (folder / "chat_template.jinja").write_bytes(template.encode())
    for name, template in tokenizer.named_templates.items():
        path = folder / TEMPLATE_FOLDER / f"{name}.jinja"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(run_on_template(make_portable, template).encode())
    write_json(folder / "tokenizer_config.json", settings)
    (folder / "tokenizer.json").write_bytes(json.dumps(spec, ensure_ascii=False).encode())
