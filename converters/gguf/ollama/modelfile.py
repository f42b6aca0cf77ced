"""A Modelfile gives Ollama a GGUF file, with its template, stop words and sampling settings."""

import json
import re
from collections.abc import Sequence
from typing import Any

from converters.checkpoint.source import Source
from converters.gguf.ollama.go_template import go_template, raise_error
from converters.gguf.ollama.template_analysis import analyze_template
from converters.tokenizer.tokenizer import Tokenizer
from converters.tokenizer.turns import infer_turn_layout, stop_words

MODELFILE = "Modelfile"
# An unsupported template becomes one that fails with this message. Without a TEMPLATE, Ollama would
# silently use a built-in one that looks similar, or none.
UNSUPPORTED = (
    "This chat template has no form in a Modelfile. Use llama-server, or start Ollama 0.30 or "
    "later with OLLAMA_GO_TEMPLATE=0"
)


def modelfile(files: Sequence[str], source: Source) -> str:
    """Return the Modelfile for a model's file, which its mmproj file may follow."""
    tokenizer = source.tokenizer
    lines = [f"FROM ./{name}" for name in files]
    if tokenizer.template:
        table = analyze_template(tokenizer)
        bos = tokenizer.token_string(tokenizer.bos) if tokenizer.prefix == (tokenizer.bos,) else ""
        template = go_template(table, bos) if table else raise_error(UNSUPPORTED)
        lines.append(f'TEMPLATE """{template}"""')
    stop_strings = [tokenizer.token_string(stop) for stop in tokenizer.stops]
    words = stop_strings + stop_words(infer_turn_layout(tokenizer.render_chat), stop_strings)
    lines += [f'PARAMETER stop "{word}"' for word in words if _can_be_quoted(word)]
    sampling = dict(source.sampling)
    # Ollama's own default penalises the prompt's words, which spoils small models' answers.
    sampling["repeat_penalty"] = sampling.pop("repetition_penalty", 1)
    return "\n".join([*lines, *(f"PARAMETER {k} {v}" for k, v in sampling.items()), ""])


def _can_be_quoted(word: str) -> bool:
    """Return whether a Modelfile can hold it. There are no escapes, but a value may span lines."""
    return '"' not in word and re.sub(r"[\n\t]", "", word).isprintable()


def with_files(text: str, files: Sequence[str]) -> str:
    """Return the Modelfile with other file names in its FROM lines."""
    return "\n".join([*(f"FROM ./{name}" for name in files), *text.split("\n")[len(files) :]])


def hub_settings(text: str) -> tuple[str | None, dict[str, Any]]:
    """Parse a Modelfile of ours into the `template` and `params` that the Hub serves to Ollama."""
    template = re.search(r'^TEMPLATE """(.*?)"""$', text, re.DOTALL | re.MULTILINE)
    parameters = re.findall(r'^PARAMETER (\w+) ("[^"]*"|.*)$', text, re.MULTILINE)
    stops = [value[1:-1] for name, value in parameters if name == "stop"]
    numbers = {name: json.loads(value) for name, value in parameters if name != "stop"}
    return template[1] if template else None, {"stop": stops} | numbers


def modelfile_warnings(tokenizer: Tokenizer) -> list[str]:
    if tokenizer.template and not analyze_template(tokenizer):
        return [f"Ollama will refuse to chat. {UNSUPPORTED}."]
    if "tool_use" in tokenizer.named_templates:
        return ["A Modelfile has one template, so Ollama gets the default one and not tool_use."]
    return []
