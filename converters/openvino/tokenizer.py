"""The tokenizer and detokenizer models, made by openvino-tokenizers. Runs in a child process."""

from pathlib import Path

import openvino as ov
from openvino_tokenizers import convert_tokenizer
from transformers import PreTrainedTokenizerFast


def write_tokenizer_models(folder: Path) -> None:
    """From the folder's tokenizer.json, which a family's own class would rebuild differently."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    models = convert_tokenizer(tokenizer, with_detokenizer=True, clean_up_tokenization_spaces=False)
    for name, model in zip(("tokenizer", "detokenizer"), models, strict=True):
        ov.save_model(model, folder / f"openvino_{name}.xml")
