"""The Modelfile that gives Ollama a GGUF with its template, stop words and sampling settings."""

import json
import re
from typing import Any

from converters.checkpoint.source import Source
from converters.gguf.ollama.go_template import go_template, refusal
from converters.gguf.ollama.prompt_parts import parts_of
from converters.tokenizer.tokenizer import Tokenizer
from converters.tokenizer.turns import layout_of, stop_words

MODELFILE = "Modelfile"
# With no TEMPLATE, Ollama takes a built-in one that is spelled much like the file's, or none.
NO_FORM = (
    "This chat template has no form in a Modelfile. Use llama-server, or start Ollama 0.30 or "
    "later with OLLAMA_GO_TEMPLATE=0"
)


def modelfile(file_name: str, source: Source) -> str:
    tokenizer, lines = source.tokenizer, [f"FROM ./{file_name}"]
    if tokenizer.template:
        parts = parts_of(tokenizer)
        bos = tokenizer.spelling(tokenizer.bos) if tokenizer.prefix == (tokenizer.bos,) else ""
        lines.append(f'TEMPLATE """{go_template(parts, bos) if parts else refusal(NO_FORM)}"""')
    spellings = [tokenizer.spelling(stop) for stop in tokenizer.stops]
    words = spellings + stop_words(layout_of(tokenizer.chat), spellings)
    lines += [f'PARAMETER stop "{word}"' for word in words if _can_be_quoted(word)]
    numbers = dict(source.sampling)
    # Ollama's own default penalises the prompt's words, which spoils small models' answers.
    numbers["repeat_penalty"] = numbers.pop("repetition_penalty", 1)
    return "\n".join([*lines, *(f"PARAMETER {k} {value}" for k, value in numbers.items()), ""])


def _can_be_quoted(word: str) -> bool:
    """A Modelfile has no escapes, but a quoted value may run over lines."""
    return '"' not in word and re.sub(r"[\n\t]", "", word).isprintable()


def with_file(text: str, file_name: str) -> str:
    return "\n".join([f"FROM ./{file_name}", *text.split("\n")[1:]])


def hub_settings(text: str) -> tuple[str | None, dict[str, Any]]:
    """Our Modelfile's template and parameters, which the Hub hands to Ollama from two files."""
    template = re.search(r'^TEMPLATE """(.*?)"""$', text, re.DOTALL | re.MULTILINE)
    found = re.findall(r'^PARAMETER (\w+) ("[^"]*"|.*)$', text, re.MULTILINE)
    stops = [value[1:-1] for name, value in found if name == "stop"]
    numbers = {name: json.loads(value) for name, value in found if name != "stop"}
    return template[1] if template else None, {"stop": stops} | numbers


def modelfile_warnings(tokenizer: Tokenizer) -> list[str]:
    if tokenizer.template and not parts_of(tokenizer):
        return [f"Ollama will refuse to chat. {NO_FORM}."]
    if "tool_use" in tokenizer.named_templates:
        return ["A Modelfile has one template, so Ollama gets the default one and not tool_use."]
    return []
