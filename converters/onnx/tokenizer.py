"""Write the tokenizer, with the changes that onnxruntime-genai needs to tokenize correctly."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from converters.checkpoint.source import Source
from converters.export.tokenizer_files import write_tokenizer
from converters.tokenizer.portable_template import without_upper
from converters.tokenizer.pre_tokenizer import make_pre_tokenizer
from converters.tokenizer.template import run_on_template

# With no pre-tokenizer, the engine splits SentencePiece text by Llama 2's pattern, which cuts
# through ChatGLM3's tokens. This pattern splits only before spaces. Its repeats are bounded because
# std::regex recurses on each byte, and they end on a whole UTF-8 character. In the `tokenizers`
# library, Contiguous makes it do nothing.
SPLIT_BEFORE_SPACES = {
    "type": "Split",
    "pattern": {"Regex": r" {0,1000}[^ ]{1,1000}[\u0080-\u00bf]{0,3}| {1,1000}"},
    "behavior": "Contiguous",
    "invert": False,
}
# Unless a template holds these words, the engine flattens each tool before rendering, and so drops
# its `required` and `enum`. Release 0.14 always does.
KEEP_TOOLS = "{#+ onnxruntime-genai passes tools unchanged if it finds tool.function here. #}"


def write_onnx_tokenizer(folder: Path, source: Source) -> None:
    tokenizer = source.tokenizer
    if tokenizer.template and "tools" in tokenizer.template:
        template = run_on_template(without_upper, tokenizer.template)
        tokenizer = replace(tokenizer, template=template.removesuffix("\n") + KEEP_TOOLS)
    write_tokenizer(folder, replace(source, tokenizer=tokenizer), tokenizer_spec(source))


def tokenizer_spec(source: Source) -> dict[str, Any]:
    tokenizer = source.tokenizer
    spec = tokenizer.to_dict()
    if spec["model"].get("byte_fallback") and not spec["pre_tokenizer"]:
        spec["pre_tokenizer"] = SPLIT_BEFORE_SPACES
    elif name := tokenizer.pre_tokenizer_name:
        # The engine ignores every step but Split, and recognises patterns by their exact text.
        spec["pre_tokenizer"] = json.loads(make_pre_tokenizer(name).__getstate__())
    return spec
