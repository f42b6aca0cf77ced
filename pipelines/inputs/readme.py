"""A checkpoint's README.md: the keys in its front matter, and its opening prose."""

import html
import json
import re
from pathlib import Path

import yaml

from converters.checkpoint.licence import CARD
from converters.files import LARGEST_JSON

LONGEST_READ, LONGEST_ENTRY = 1 << 17, 1 << 15
LONGEST_DESCRIPTION, SHORTEST_PARAGRAPH, LONGEST_PARAGRAPH = 1200, 40, 4000
_FRONT = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.DOTALL | re.MULTILINE)
_ENTRY_START = re.compile(r"\n(?=\w)")
_HIDDEN = re.compile(
    r"<!--.*?(-->|\Z)|(```|~~~).*?(\2|\Z)|<(script|style)\b.*?(</\4>|\Z)", re.DOTALL
)
_HEADING = re.compile(r"^(?:#+ .*|.+\n(?:=+|-{3,}))[ \t]*$", re.MULTILINE)
_NO_PROSE = re.compile(r"\s*([-*+] |\d+\. |[|>])|    ")
# What the Hub's and the trainers' templates say until the author has written something.
_BOILERPLATE = re.compile(
    r"more information needed|automatically generated|generated automatically"
    r"|achieves the following results|following hyperparameters|model card of a|base template"
    r"|use the code below|carbon emissions can be estimated|version of None\b"
    r"|on (the None|an unknown) dataset|trained 2x faster|trained using AutoTrain",
    re.IGNORECASE,
)
# From such a heading on, a card no longer says what the model is.
_PAST_THE_OPENING = re.compile(
    r"^#{2,} \W*(uses|usage|how to|quick ?start|bias, risks|training (details|procedure|hyper\w+)"
    r"|evaluation|environmental impact|framework versions|citations?|licen[cs]e)\b",
    re.IGNORECASE | re.MULTILINE,
)
_UNREADABLE = "\N{REPLACEMENT CHARACTER}"


def read_readme(folder: Path) -> tuple[dict[str, list[str]], str]:
    """Return each key's texts, and the body. A fault in one key or paragraph loses no other."""
    try:
        with (folder / CARD).open("rb") as file:
            text = _decoded(file.read(LARGEST_JSON))
    except OSError:
        return {}, ""
    front = _FRONT.match(text)
    # A very long entry is a table of results, and would take long to parse.
    entries = [e for e in _ENTRY_START.split(front[1] if front else "") if len(e) <= LONGEST_ENTRY]
    whole = "\n".join(entries)[:LONGEST_READ]
    keys = _keys(whole) or {
        key: texts for entry in _ENTRY_START.split(whole) for key, texts in _keys(entry).items()
    }
    return keys, text[front.end() if front else 0 :][:LONGEST_READ]


def _decoded(data: bytes) -> str:
    """Read bytes that are not UTF-8 as cp1252, in which Windows saves Western text.

    Three in a row are of some other code page, which cannot be told, and are marked unreadable.
    """

    def in_cp1252(run: re.Match[str]) -> str:
        stray = run[0].encode(errors="surrogateescape")
        return stray.decode("cp1252", "replace") if len(stray) < 3 else _UNREADABLE

    encoding = json.detect_encoding(data)
    text = data.decode(encoding, "surrogateescape" if "8" in encoding else "replace")
    return re.sub(r"\r\n?", "\n", re.sub("[\udc80-\udcff]+", in_cp1252, text))


def _keys(front: str) -> dict[str, list[str]]:
    try:
        # Nodes, not values: nothing is constructed, and no alias is expanded.
        root = yaml.compose(front, yaml.SafeLoader)
    except (RecursionError, yaml.YAMLError):
        return {}
    keys = {}
    for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
        nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
        # To YAML, the code of Norwegian is a truth value.
        texts = [n.value for n in nodes if n.tag.endswith(":str") or n.value == "no"]
        if isinstance(key.value, str) and texts and all(isinstance(each, str) for each in texts):
            keys[key.value] = texts
    return keys


def is_boilerplate(paragraph: str) -> bool:
    return bool(_BOILERPLATE.search(paragraph))


def description_of(body: str) -> str:
    """The prose of the first section that has any, in whole paragraphs and without markup."""
    opening = _PAST_THE_OPENING.split(_HIDDEN.sub("", body))[0]
    for section in _HEADING.split(opening):
        blocks = (b for b in re.split(r"\n[ \t]*\n", section.strip("\n")) if not _NO_PROSE.match(b))
        kept: list[str] = []
        for text in (_plain(block[:LONGEST_PARAGRAPH]) for block in blocks):
            if kept and sum(map(len, [*kept, text])) > LONGEST_DESCRIPTION:
                break
            # Not a caption, nor a lead-in to code.
            is_prose = re.search(r"[.!?]( |$)|[。！？]", text) and not text.endswith((":", "："))
            is_unfit = is_boilerplate(text) or _UNREADABLE in text
            if len(text) >= SHORTEST_PARAGRAPH and is_prose and not is_unfit:
                kept.append(text)
        if kept:
            return "\n\n".join(kept)
    return ""


def _plain(markdown: str) -> str:
    """Strip the markup. What stands in backticks, such as <think> or __init__, is no markup."""

    def escaped(code: re.Match[str]) -> str:
        return re.sub(r"[<>&*_\[\]]", lambda mark: f"&#{ord(mark[0])};", code[1])

    text = re.sub(r"`([^`]+)`", escaped, markdown)
    text = re.sub(r"!\[[^][]*\]\([^()]*\)|</?[a-zA-Z][^<>]*>", "", text)
    text = re.sub(r"\[([^][]*)\]\([^()]*\)", r"\1", text)
    text = re.sub(r"\*\*+|(?<!\w)\*(?=\S)|(?<=\S)\*(?!\w)|`+|(?<!\w)_+|_+(?!\w)", "", text)
    return " ".join(html.unescape(text).split())
