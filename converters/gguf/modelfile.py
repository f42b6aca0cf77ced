"""The Modelfile that gives Ollama a GGUF with its template and stop words."""

import json
import re
from typing import Any

from converters.checkpoint.source import Source
from converters.checkpoint.tokenizer import Tokenizer
from converters.turns import Layout, layout_of, stop_words

MODELFILE = "Modelfile"
# Ollama's own default penalises the prompt's words, which spoils small models' answers.
REPEAT_PENALTY = 1


def modelfile(file_name: str, source: Source) -> str:
    tokenizer = source.tokenizer
    layout, lines = layout_of(tokenizer.chat), [f"FROM ./{file_name}"]
    if layout:
        # Ollama adds this one itself.
        bos = tokenizer.spelling(tokenizer.bos) if tokenizer.prefix == (tokenizer.bos,) else ""
        lines.append(f'TEMPLATE """{_go_template(layout, bos)}"""')
    spellings = [tokenizer.spelling(stop) for stop in tokenizer.stops]
    words = spellings + stop_words(layout, spellings)
    # A Modelfile has no escapes.
    lines += [
        f'PARAMETER stop "{word}"' for word in words if word.isprintable() and '"' not in word
    ]
    return "\n".join([*lines, f"PARAMETER repeat_penalty {REPEAT_PENALTY}", ""])


def with_file(text: str, file_name: str) -> str:
    return "\n".join([f"FROM ./{file_name}", *text.split("\n")[1:]])


def hub_settings(text: str) -> tuple[str | None, dict[str, Any]]:
    """Our Modelfile's template and parameters, which the Hub hands to Ollama from two files."""
    template = re.search(r'^TEMPLATE """(.*?)"""$', text, re.DOTALL | re.MULTILINE)
    stops = re.findall(r'^PARAMETER stop "(.*)"$', text, re.MULTILINE)
    return template[1] if template else None, {"stop": stops, "repeat_penalty": REPEAT_PENALTY}


def modelfile_warnings(tokenizer: Tokenizer) -> list[str]:
    if tokenizer.template and not layout_of(tokenizer.chat):
        return [
            "The chat template treats like turns differently, so the Modelfile has no TEMPLATE."
        ]
    return []


def _go_template(layout: Layout, bos: str) -> str:
    def text(literal: str) -> str:
        """Quoted, so that nothing in it is an action or ends the Modelfile's string."""
        return f"{{{{ {json.dumps(literal, ensure_ascii=False)} }}}}"

    opening, before_system = (t.removeprefix(bos) for t in (layout.opening, layout.before_system))
    lines = (
        "{{- if .System }}" + text(before_system) + "{{ .System }}" + text(layout.after_system),
        "{{- else }}" + text(opening) + "{{ end }}",
        # When the context is full, Ollama may start the messages with a reply.
        "{{- $asked := false }}",
        "{{- range $i, $_ := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "user" }}{{ $asked = true }}{{ .Content }}',
        "{{- if $last }}"
        + text(layout.ending)
        + "{{ else }}"
        + text(layout.after_user)
        + "{{ end }}",
        '{{- else if and $asked (eq .Role "assistant") }}{{ .Content }}',
        "{{- if not $last }}" + text(layout.after_assistant) + "{{ end }}",
        "{{- end }}{{ end }}",
    )
    return "\n".join(lines)
