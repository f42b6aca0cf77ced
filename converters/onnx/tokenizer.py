"""The tokenizer as onnxruntime-genai reads it."""

from typing import Any

from converters.checkpoint.source import Source

# Given no rule, the engine cuts SentencePiece text by Llama 2's, which ChatGLM3's pieces cross.
# This one cuts only before spaces. Its repeats are bounded because std::regex recurses on each
# byte, and end on a whole UTF-8 character. For `tokenizers`, Contiguous makes it do nothing.
SPLIT_BEFORE_SPACES = {
    "type": "Split",
    "pattern": {"Regex": r" {0,1000}[^ ]{1,1000}[\u0080-\u00bf]{0,3}| {1,1000}"},
    "behavior": "Contiguous",
    "invert": False,
}


def tokenizer_spec(source: Source) -> dict[str, Any]:
    spec = source.tokenizer.spec()
    if spec["model"].get("byte_fallback") and not spec["pre_tokenizer"]:
        spec["pre_tokenizer"] = SPLIT_BEFORE_SPACES
    return spec
