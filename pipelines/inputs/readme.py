"""Read a model card (README.md): its YAML front matter, and its opening description."""

import html
import json
import re
from pathlib import Path

import yaml

from converters.checkpoint.licence import README
from converters.files import MAX_JSON_BYTES

# These limits are in characters.
MAX_TEXT, MAX_ENTRY = 1 << 17, 1 << 15
MAX_DESCRIPTION, MIN_PARAGRAPH, MAX_PARAGRAPH = 1200, 40, 4000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.DOTALL | re.MULTILINE)
_ENTRY_START = re.compile(r"\n(?=\w)")
_HIDDEN = re.compile(
    r"<!--.*?(-->|\Z)|(```|~~~).*?(\2|\Z)|<(script|style)\b.*?(</\4>|\Z)", re.DOTALL
)
_HEADING = re.compile(r"^(?:#+ .*|.+\n(?:=+|-{3,}))[ \t]*$", re.MULTILINE)
_NOT_PROSE = re.compile(r"\s*([-*+] |\d+\. |[|>])|    ")
# The card templates of the Hub and of trainers have these phrases until the author edits them.
_BOILERPLATE = re.compile(
    r"more information needed|automatically generated|generated automatically"
    r"|achieves the following results|following hyperparameters|model card of a|base template"
    r"|use the code below|carbon emissions can be estimated|version of None\b"
    r"|on (the None|an unknown) dataset|trained 2x faster|trained using AutoTrain",
    re.IGNORECASE,
)
# From one of these headings on, a model card no longer describes what the model is.
_END_OF_INTRO = re.compile(
    r"^#{2,} \W*(uses|usage|how to|quick ?start|bias, risks|training (details|procedure|hyper\w+)"
    r"|evaluation|environmental impact|framework versions|citations?|licen[cs]e)\b",
    re.IGNORECASE | re.MULTILINE,
)
_UNREADABLE = "\N{REPLACEMENT CHARACTER}"


def read_readme(folder: Path) -> tuple[dict[str, list[str]], str]:
    """Return the front matter, as a list of strings for each key, and the body.

    A syntax error in one key does not lose the others.
    """
    try:
        with (folder / README).open("rb") as file:
            text = _decode(file.read(MAX_JSON_BYTES))
    except OSError:
        return {}, ""
    front = _FRONT_MATTER.match(text)
    # A very long entry is a table of results, and would take long to parse.
    entries = [e for e in _ENTRY_START.split(front[1] if front else "") if len(e) <= MAX_ENTRY]
    joined = "\n".join(entries)[:MAX_TEXT]
    if not (keys := _parse_front_matter(joined)):
        for entry in _ENTRY_START.split(joined):
            keys |= _parse_front_matter(entry)
    return keys, text[front.end() if front else 0 :][:MAX_TEXT]


def _decode(data: bytes) -> str:
    """Decode a file, reading bytes that are not UTF-8 as cp1252, which Windows uses.

    Three such bytes in a row are from some other code page, which cannot be identified, so they are
    marked as unreadable.
    """

    def decode_cp1252(run: re.Match[str]) -> str:
        stray = run[0].encode(errors="surrogateescape")
        return stray.decode("cp1252", "replace") if len(stray) < 3 else _UNREADABLE

    encoding = json.detect_encoding(data)
    text = data.decode(encoding, "surrogateescape" if "8" in encoding else "replace")
    return re.sub(r"\r\n?", "\n", re.sub("[\udc80-\udcff]+", decode_cp1252, text))


def _parse_front_matter(front: str) -> dict[str, list[str]]:
    try:
        # Composing nodes, unlike loading, constructs no objects and expands no aliases.
        root = yaml.compose(front, yaml.SafeLoader)
    except (RecursionError, yaml.YAMLError):
        return {}
    keys = {}
    for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
        nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
        # YAML reads "no", the language code of Norwegian, as a boolean.
        texts = [n.value for n in nodes if n.tag.endswith(":str") or n.value == "no"]
        if isinstance(key.value, str) and texts and all(isinstance(text, str) for text in texts):
            keys[key.value] = texts
    return keys


def is_boilerplate(paragraph: str) -> bool:
    return bool(_BOILERPLATE.search(paragraph))


def description_of(body: str) -> str:
    """Return the prose of the first section that has any, in whole paragraphs without markup."""
    intro = _END_OF_INTRO.split(_HIDDEN.sub("", body))[0]
    for section in _HEADING.split(intro):
        paragraphs = re.split(r"\n[ \t]*\n", section.strip("\n"))
        kept: list[str] = []
        for text in (_to_plain(p[:MAX_PARAGRAPH]) for p in paragraphs if not _NOT_PROSE.match(p)):
            if kept and sum(map(len, [*kept, text])) > MAX_DESCRIPTION:
                break
            # A caption, or a line that introduces code, is not prose.
            is_prose = re.search(r"[.!?]( |$)|[。！？]", text) and not text.endswith((":", "："))
            is_unfit = is_boilerplate(text) or _UNREADABLE in text
            if len(text) >= MIN_PARAGRAPH and is_prose and not is_unfit:
                kept.append(text)
        if kept:
            return "\n\n".join(kept)
    return ""


def _to_plain(markdown: str) -> str:
    """Strip Markdown and HTML. Text in backticks, such as <think> or __init__, is kept as it is."""

    def escape(code: re.Match[str]) -> str:
        return re.sub(r"[<>&*_\[\]]", lambda mark: f"&#{ord(mark[0])};", code[1])

    text = re.sub(r"`([^`]+)`", escape, markdown)
    text = re.sub(r"!\[[^][]*\]\([^()]*\)|</?[a-zA-Z][^<>]*>", "", text)
    text = re.sub(r"\[([^][]*)\]\([^()]*\)", r"\1", text)
    text = re.sub(r"\*\*+|(?<!\w)\*(?=\S)|(?<=\S)\*(?!\w)|`+|(?<!\w)_+|_+(?!\w)", "", text)
    return " ".join(html.unescape(text).split())
