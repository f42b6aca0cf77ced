"""A chat template's parts as one of Ollama's Go templates.

Those have no arithmetic and no string functions: `len (slice S 1)` stands for a length less one.
"""

import json
from collections.abc import Iterable, Mapping

from converters.gguf.ollama.prompt_parts import (
    END,
    ROLES,
    SLOT,
    START,
    SYSTEM_START,
    THOUGHT_END,
    Calls,
    Parts,
)
from converters.tokenizer.turns import SYSTEM_BREAK

# Not strftime's, which follow the locale.
MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July", "August"),
    *("September", "October", "November", "December"),
)
VALUES = {
    "content": "$content",
    "system": "$system",
    "name": ".Function.Name",
    "arguments": ".Function.Arguments",
}


def go_template(parts: Parts, bos: str) -> str:
    """`bos` is what Ollama puts before the prompt itself."""
    starts = (START, SYSTEM_START)
    steps = dict(parts.steps) | {(f"tools {a}", b): t for (a, b), t in parts.tool_starts.items()}
    steps = {key: t.removeprefix(bos * key[0].endswith(starts)) for key, t in steps.items()}
    # A reply that comes last is continued.
    steps |= {(kind, END): "" for kind, role in ROLES.items() if role == "assistant"}
    in_place = ("system", "user") in steps
    firsts = [parts.steps, *filter(None, [parts.tool_starts])]
    never_first = [k for k in ROLES if k != "user" and any((START, k) not in s for s in firsts)]
    lines = [
        '{{ $system := "" }}' if in_place else "{{ $system := .System }}",
        '{{ with index .Messages 0 }}{{ if eq .Role "system" }}{{ $system = .Content }}'
        "{{ end }}{{ end }}" * in_place,
        *map(_refusing_switch, parts.switches),
        f'{{{{ $before := "{START}" }}}}'
        f'{{{{ if $system }}}}{{{{ $before = "{SYSTEM_START}" }}}}{{{{ end }}}}',
        '{{ if .Tools }}{{ $before = print "tools " $before }}{{ end }}' * bool(parts.tool_starts),
        "{{ $start := $before }}",
        "{{ range $n, $_ := .Messages }}",
        '{{ $kind := .Role }}{{ if eq $kind "tool" }}{{ $kind = "result" }}{{ end }}',
        _call_kinds(parts.calls) if parts.calls else "",
        '{{ if eq $kind "system" }}{{ continue }}{{ end }}' * (not in_place),
        # When the context is full, Ollama may start anywhere in the conversation.
        f"{{{{ if and (eq $before $start) (eq $kind {_all(never_first)}) }}}}"
        "{{ continue }}{{ end }}",
        "{{ $content := .Content }}",
        '{{ if and $system (eq .Role "user") (eq (len (slice $.Messages $n)) 1) }}'
        f"{{{{ $content = print $system {_quoted(SYSTEM_BREAK)} $content }}}}{{{{ end }}}}"
        * parts.system_last,
        *([] if parts.after_thought is None else _without_thought(parts.after_thought)),
        '{{ $step := print $before ", " $kind }}{{ $before = $kind }}',
        *_choice({key: text for key, text in steps.items() if key[1] != END}, parts),
        "{{ end }}",
        "{{ if eq $before $start }}"
        + refusal("There is no question, or it does not fit the context: raise num_ctx")
        + "{{ end }}",
        f'{{{{ $step := print $before ", {END}" }}}}',
        *_choice({key: text for key, text in steps.items() if key[1] == END}, parts),
    ]
    for name, body in _definitions().items():
        if any(f'{{{{ template "{name}" ' in line for line in lines):
            lines += [f'{{{{ define "{name}" }}}}', *body, "{{ end }}"]
    return "\n".join(line.replace("{{", "{{-", 1) for line in lines if line)


def refusal(message: str) -> str:
    """A template can raise no error but by calling one that is not there, whose name is shown."""
    return f"{{{{ template {_quoted(message)} $.Messages }}}}"


def _quoted(text: str) -> str:
    """So that nothing in it is an action or ends the Modelfile's string. Ollama drops characters
    that do not print from a Modelfile."""
    spelled = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in spelled)


def _all(texts: Iterable[str]) -> str:
    return " ".join(map(_quoted, texts))


def _refusing_switch(word: str) -> str:
    here = f'printf "%.{len(word)}s" (slice $system $i)'
    cause = f"This Modelfile cannot follow {word} in a system message. Use llama-server"
    return (
        f"{{{{ range $i := len $system }}}}{{{{ if eq ({here}) {_quoted(word)} }}}}"
        f"{refusal(cause)}{{{{ end }}}}{{{{ end }}}}"
    )


def _call_kinds(calls: Calls) -> str:
    """In a reply, Ollama looks for the first bare text under `if .ToolCalls`, or else a brace."""
    return (
        f"{{{{ if .ToolCalls }}}}{{{{ if false }}}}{calls.tag.strip('{')}{{{{ end }}}}"
        '{{ $kind = "call" }}{{ if .Content }}{{ $kind = "remark" }}{{ end }}{{ end }}'
    )


def _without_thought(gap: str) -> list[str]:
    size = len(THOUGHT_END)
    return [
        '{{ if and (eq .Role "assistant") (gt (len (slice $.Messages $n)) 1) }}',
        "{{ $all := .Content }}{{ range $i := len $all }}",
        f'{{{{ if eq (printf "%.{size}s" (slice $all $i)) "{THOUGHT_END}" }}}}',
        f"{{{{ $content = slice (slice $all $i) {size} }}}}",
        f'{{{{ range len $content }}}}{{{{ if eq (printf "%.1s" $content) {_quoted(gap)} }}}}'
        "{{ $content = slice $content 1 }}{{ end }}{{ end }}" * bool(gap),
        "{{ end }}{{ end }}{{ end }}",
    ]


def _choice(steps: Mapping[tuple[str, str], str], parts: Parts) -> list[str]:
    keys = {
        text: [", ".join(key) for key in steps if steps[key] == text] for text in steps.values()
    }
    lines = [
        f"{{{{ {'else ' * bool(i)}if eq $step {_all(keys[text])} }}}}{_printed(text, parts)}"
        for i, text in enumerate(keys)
    ]
    cause = "This Modelfile cannot give the prompt for messages of these roles in this order"
    return [*lines, f"{{{{ else }}}}{refusal(cause)}{{{{ end }}}}"]


def _printed(text: str, parts: Parts) -> str:
    return "".join(
        _filled(*piece.split(":"), parts=parts) if i % 2 else f"{{{{ {_quoted(piece)} }}}}"
        for i, piece in enumerate(SLOT.split(text))
        if piece
    )


def _filled(value: str, form: str, *, parts: Parts) -> str:
    if value == "date":
        return _date(form)
    if value == "calls" and (calls := parts.calls):
        single = refusal("This model takes one tool call in a message")
        between = single if calls.between is None else _printed(calls.between, parts)
        return _each(".ToolCalls", between, _printed(calls.one, parts))
    if value == "tools":
        return _each("$.Tools", _printed(parts.between_tools, parts), _tool(indent=form))
    if form == "json":
        return f'{{{{ template "json" print "|" (json {VALUES[value]}) }}}}'
    return f'{{{{ template "{form}" {VALUES[value]} }}}}' if form else f"{{{{ {VALUES[value]} }}}}"


def _each(items: str, between: str, one: str) -> str:
    return (
        f"{{{{ range $i, $_ := {items} }}}}{{{{ if $i }}}}{between}{{{{ end }}}}{one}{{{{ end }}}}"
    )


def _date(form: str) -> str:
    """From YYYY-MM-DD."""
    if form in ("%b", "%B"):
        return "".join(
            f'{{{{ if eq (slice currentDate 5 7) "{number:02}" }}}}'
            f"{name[:3] if form == '%b' else name}{{{{ end }}}}"
            for number, name in enumerate(MONTHS, 1)
        )
    if form == "%-d":
        tens = '{{ if ne (slice currentDate 8 9) "0" }}{{ slice currentDate 8 9 }}{{ end }}'
        return tens + "{{ slice currentDate 9 }}"
    digits = {"%Y": "0 4", "%y": "2 4", "%m": "5 7", "%d": "8 10"}[form]
    return f"{{{{ slice currentDate {digits} }}}}"


def _tool(indent: str) -> str:
    """Ollama forgets the order of a tool's keys. This is the one that transformers gives them."""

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


def _definitions() -> dict[str, list[str]]:
    """Each comes before those that it calls."""
    spaces = _all(c for c in map(chr, range(0x3001)) if c.isspace())

    def left(name: str, then: str) -> list[str]:
        return [
            f'{{{{ $first := printf "%.1s" . }}}}{{{{ if eq $first {spaces} }}}}',
            f'{{{{ template "{name}" slice . (len $first) }}}}{{{{ else }}}}{then}{{{{ end }}}}',
        ]

    # A space has up to three bytes.
    right = [
        "{{ $cut := . }}{{ $kept := . }}",
        "{{ range 3 }}{{ if $cut }}{{ $cut = slice $cut 0 (len (slice $cut 1)) }}",
        f"{{{{ if eq (slice $ (len $cut)) {spaces} }}}}{{{{ $kept = $cut }}}}",
        "{{ end }}{{ end }}{{ end }}",
        '{{ if eq (len $kept) (len .) }}{{ . }}{{ else }}{{ template "right" $kept }}{{ end }}',
    ]
    return {
        "both": left("both", '{{ template "right" . }}'),
        "left": left("left", "{{ . }}"),
        "right": right,
        "json": _JSON.splitlines(),
    }


# Go's JSON as Python writes it: with spaces, perhaps indented, and with no escapes for HTML.
# It is given one step of indentation, a bar, and the JSON. $skip has a dot for each byte to skip.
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
