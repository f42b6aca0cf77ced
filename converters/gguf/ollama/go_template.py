"""This module writes a chat template's `TemplateTable` as one of Ollama's Go templates.

Go templates have no arithmetic and no string functions. For example, `len (slice S 1)` stands for
the length of S minus one, and `printf "%.3s" S` for its first three characters.
"""

import json
from collections.abc import Iterable

from converters.gguf.ollama.template_analysis import (
    END,
    END_THINK,
    ROLES,
    SLOT,
    START,
    SYSTEM_START,
    TemplateTable,
    Transitions,
)
from converters.tokenizer.turns import SYSTEM_SEPARATOR

# strftime's names would depend on the locale.
MONTHS = "January February March April May June July August September October November December"
# This is the Go expression for each slot's value.
VALUES = {
    "content": "$content",
    "system": "$system",
    "name": ".Function.Name",
    "arguments": ".Function.Arguments",
}
_LEADING_SYSTEM = """{{ $system := "" }}
{{- with index .Messages 0 }}{{ if eq .Role "system" }}{{ $system = .Content }}{{ end }}{{ end }}"""
_NOTE_TOOLS = '{{ if .Tools }}{{ $before = print "tools " $before }}{{ end }}'
_JOIN_SYSTEM_LAST = (
    '{{ if and $system (eq .Role "user") (eq (len (slice $.Messages $n)) 1) }}'
    f"{{{{ $content = print $system {json.dumps(SYSTEM_SEPARATOR)} $content }}}}{{{{ end }}}}"
)


def go_template(table: TemplateTable, bos: str) -> str:
    """Return the Go template. It leaves out `bos`, which Ollama adds to the prompt itself.

    The template loops over the messages. `$kind` is the current message's type and `$before` the
    previous one's, and together they select the transition to print.
    """
    steps = table.transitions | {(f"tools {a}", b): t for (a, b), t in table.tool_starts.items()}
    steps |= {key: t.removeprefix(bos) for key, t in steps.items() if key[0].endswith(START)}
    # If the last message is the assistant's, the model continues it.
    steps |= {(name, END): "" for name, role in ROLES.items() if role == "assistant"}
    # If the template has no place for a later system message, Ollama's `.System` collects them all.
    system_in_place = ("system", "user") in steps
    starts = [table.transitions, table.tool_starts or table.transitions]
    never_first = [t for t in ROLES if t != "user" and any((START, t) not in s for s in starts)]
    lines = [
        _LEADING_SYSTEM if system_in_place else "{{ $system := .System }}",
        *map(_refuse_switch, table.switches),
        f'{{{{ $before := "{START}" }}}}'
        f'{{{{ if $system }}}}{{{{ $before = "{SYSTEM_START}" }}}}{{{{ end }}}}',
        _NOTE_TOOLS if table.tool_starts else "",
        "{{ $start := $before }}",
        "{{ range $n, $_ := .Messages }}",
        '{{ $kind := .Role }}{{ if eq $kind "tool" }}{{ $kind = "result" }}{{ end }}',
        _classify_calls(table.calls.tag) if table.calls else "",
        "" if system_in_place else '{{ if eq $kind "system" }}{{ continue }}{{ end }}',
        # When the context is full, Ollama may start anywhere in the conversation.
        f"{{{{ if and (eq $before $start) (eq $kind {_quote_all(never_first)}) }}}}"
        "{{ continue }}{{ end }}",
        "{{ $content := .Content }}",
        _JOIN_SYSTEM_LAST if table.system_last else "",
        *_drop_reasoning(table.strip_after_reasoning),
        '{{ $step := print $before ", " $kind }}{{ $before = $kind }}',
        *_select_transition({key: text for key, text in steps.items() if key[1] != END}, table),
        "{{ end }}",
        "{{ if eq $before $start }}"
        + raise_error("There is no question, or it does not fit the context: raise num_ctx")
        + "{{ end }}",
        f'{{{{ $step := print $before ", {END}" }}}}',
        *_select_transition({key: text for key, text in steps.items() if key[1] == END}, table),
    ]
    for name, body in _subtemplates().items():
        if any(f'{{{{ template "{name}" ' in line for line in lines):
            lines += [f'{{{{ define "{name}" }}}}', *body, "{{ end }}"]
    # The hyphen makes Go trim the line break before each line.
    return "\n".join(line.replace("{{", "{{-", 1) for line in lines if line)


def raise_error(message: str) -> str:
    """Return an action that fails with this message.

    A Go template cannot raise an error, so this calls a missing template, whose name Ollama shows.
    """
    return f"{{{{ template {_quote(message)} $.Messages }}}}"


def _quote(text: str) -> str:
    """Return a Go string literal, so that the text cannot act as code or end the TEMPLATE value.

    Unprintable characters are escaped, because Ollama drops them from a Modelfile.
    """
    literal = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in literal)


def _quote_all(texts: Iterable[str]) -> str:
    return " ".join(map(_quote, texts))


def _refuse_switch(word: str) -> str:
    substring = f'printf "%.{len(word)}s" (slice $system $i)'
    message = f"This Modelfile cannot follow {word} in a system message. Use llama-server"
    return (
        f"{{{{ range $i := len $system }}}}{{{{ if eq ({substring}) {_quote(word)} }}}}"
        f"{raise_error(message)}{{{{ end }}}}{{{{ end }}}}"
    )


def _classify_calls(tag: str) -> str:
    """Set `$kind` for a message with tool calls, and tell Ollama the tag that starts a call.

    Ollama takes the first literal text under `if .ToolCalls` as that tag, or else a brace.
    """
    return (
        f"{{{{ if .ToolCalls }}}}{{{{ if false }}}}{tag.strip('{')}{{{{ end }}}}"
        '{{ $kind = "call" }}{{ if .Content }}{{ $kind = "remark" }}{{ end }}{{ end }}'
    )


def _drop_reasoning(strip: str | None) -> list[str]:
    """Return the lines that remove an earlier reply's reasoning, and then any leading `strip`."""
    if strip is None:
        return []
    lstrip = f'{{{{ range len $content }}}}{{{{ if eq (printf "%.1s" $content) {_quote(strip)} }}}}'
    return [
        '{{ if and (eq .Role "assistant") (gt (len (slice $.Messages $n)) 1) }}',
        "{{ $all := .Content }}{{ range $i := len $all }}",
        f'{{{{ if eq (printf "%.{len(END_THINK)}s" (slice $all $i)) "{END_THINK}" }}}}',
        f"{{{{ $content = slice (slice $all $i) {len(END_THINK)} }}}}",
        lstrip + "{{ $content = slice $content 1 }}{{ end }}{{ end }}" if strip else "",
        "{{ end }}{{ end }}{{ end }}",
    ]


def _select_transition(steps: Transitions, table: TemplateTable) -> list[str]:
    """Return an if-else chain on `$step`, with one branch for each distinct text."""
    lines: list[str] = []
    for text in dict.fromkeys(steps.values()):
        keys = _quote_all(", ".join(key) for key in steps if steps[key] == text)
        keyword = "else if" if lines else "if"
        lines.append(f"{{{{ {keyword} eq $step {keys} }}}}{_print(text, table)}")
    message = "This Modelfile cannot give the prompt for messages of these roles in this order"
    return [*lines, f"{{{{ else }}}}{raise_error(message)}{{{{ end }}}}"]


def _print(text: str, table: TemplateTable) -> str:
    """Return the actions that print a text with its slots filled in."""
    return "".join(
        _print_slot(*part.split(":"), table=table) if i % 2 else f"{{{{ {_quote(part)} }}}}"
        for i, part in enumerate(SLOT.split(text))
        if part
    )


def _print_slot(value: str, form: str, *, table: TemplateTable) -> str:
    if value == "date":
        return _print_date(form)
    if value == "calls" and (calls := table.calls):
        error = raise_error("This model takes one tool call in a message")
        separator = error if calls.separator is None else _print(calls.separator, table)
        return _join(".ToolCalls", separator, _print(calls.call, table))
    if value == "tools":
        return _join("$.Tools", _print(table.tool_separator, table), _print_tool(indent=form))
    if form == "json":
        return f'{{{{ template "json" print "|" (json {VALUES[value]}) }}}}'
    return f'{{{{ template "{form}" {VALUES[value]} }}}}' if form else f"{{{{ {VALUES[value]} }}}}"


def _join(items: str, separator: str, body: str) -> str:
    loop = f"{{{{ range $i, $_ := {items} }}}}"
    return loop + "{{ if $i }}" + separator + "{{ end }}" + body + "{{ end }}"


def _print_date(form: str) -> str:
    """Print one strftime field from Ollama's `currentDate`, which is YYYY-MM-DD."""
    if form in ("%b", "%B"):
        return "".join(
            f'{{{{ if eq (slice currentDate 5 7) "{number:02}" }}}}'
            f"{name[:3] if form == '%b' else name}{{{{ end }}}}"
            for number, name in enumerate(MONTHS.split(), 1)
        )
    if form == "%-d":
        tens = '{{ if ne (slice currentDate 8 9) "0" }}{{ slice currentDate 8 9 }}{{ end }}'
        return tens + "{{ slice currentDate 9 }}"
    digits = {"%Y": "0 4", "%y": "2 4", "%m": "5 7", "%d": "8 10"}[form]
    return f"{{{{ slice currentDate {digits} }}}}"


def _print_tool(indent: str) -> str:
    """Print a tool as JSON. Ollama loses the order of its keys, so this restores transformers'."""

    def member(name: str, value: str) -> str:
        return f'(print `,"{name}":` (json {value}))'

    def optional(name: str, value: str) -> str:
        return f'(or (and {value} {member(name, value)}) "")'

    return (
        f'{{{{ $p := .Function.Parameters }}}}{{{{ template "json" print "{indent}|" '
        '`{"type":` (json .Type) `,"function":{"name":` (json .Function.Name) '
        f"{optional('description', '.Function.Description')} "
        '`,"parameters":{"type":` (json (or $p.Type "object")) `,"properties":` '
        f"(print $p.Properties) {optional('required', '$p.Required')} "
        f"{optional('items', '$p.Items')} {optional('$defs', '$p.Defs')} `}}}}}}` }}}}"
    )


def _subtemplates() -> dict[str, list[str]]:
    """Return the templates that trim whitespace and format JSON, each before those it calls."""
    spaces = _quote_all(c for c in map(chr, range(0x3001)) if c.isspace())

    def lstrip(name: str, then: str) -> list[str]:
        return [
            f'{{{{ $first := printf "%.1s" . }}}}{{{{ if eq $first {spaces} }}}}',
            f'{{{{ template "{name}" slice . (len $first) }}}}{{{{ else }}}}{then}{{{{ end }}}}',
        ]

    # A whitespace character has up to three bytes in UTF-8.
    rstrip = [
        "{{ $cut := . }}{{ $kept := . }}",
        "{{ range 3 }}{{ if $cut }}{{ $cut = slice $cut 0 (len (slice $cut 1)) }}",
        f"{{{{ if eq (slice $ (len $cut)) {spaces} }}}}{{{{ $kept = $cut }}}}",
        "{{ end }}{{ end }}{{ end }}",
        '{{ if eq (len $kept) (len .) }}{{ . }}{{ else }}{{ template "right" $kept }}{{ end }}',
    ]
    return {
        "both": lstrip("both", '{{ template "right" . }}'),
        "left": lstrip("left", "{{ . }}"),
        "right": rstrip,
        "json": _JSON.splitlines(),
    }


# This template reformats Go's JSON as Python writes it: with spaces, optional indentation, and no
# HTML escapes. Its input is one level of indentation, a `|`, and the JSON. `$skip` is a counter,
# with one dot for each byte to skip.
_JSON = r"""{{ $step := "" }}{{ $pad := "" }}{{ $skip := "" }}{{ $in := "head" }}
{{ range $i := len . }}{{ $rest := slice $ $i }}{{ $c := slice $rest 0 1 }}
{{ if $skip }}{{ $skip = slice $skip 1 }}
{{ else if eq $in "string" }}
{{ if ne $c `\` }}{{ $c }}{{ if eq $c `"` }}{{ $in = "value" }}{{ end }}
{{ else if ne (slice $rest 1 2) "u" }}{{ slice $rest 0 2 }}{{ $skip = "." }}
{{ else }}{{ $u := slice $rest 2 6 }}{{ $skip = "....." }}
{{ if eq $u "003c" }}<{{ else if eq $u "003e" }}>{{ else if eq $u "0026" }}&
{{ else if eq $u "2028" }}{{ "\u2028" }}{{ else if eq $u "2029" }}{{ "\u2029" }}
{{ else }}{{ slice $rest 0 6 }}{{ end }}{{ end }}
{{ else if eq $in "head" }}
{{ if eq $c "|" }}{{ $in = "value" }}
{{ else }}{{ $step = print $step $c }}{{ $pad = "\n" }}{{ end }}
{{ else if eq (printf "%.2s" $rest) "{}" "[]" }}{{ slice $rest 0 2 }}{{ $skip = "." }}
{{ else if eq $c "{" "[" }}{{ $pad = print $pad $step }}{{ $c }}{{ $pad }}
{{ else if eq $c "}" "]" }}{{ $pad = slice $pad 0 (len (slice $pad (len $step))) }}
{{ $pad }}{{ $c }}
{{ else if eq $c "," }},{{ or $pad " " }}
{{ else if eq $c ":" }}{{ ": " }}
{{ else }}{{ $c }}{{ if eq $c `"` }}{{ $in = "string" }}{{ end }}
{{ end }}{{ end }}"""
