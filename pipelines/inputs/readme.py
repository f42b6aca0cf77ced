"""A checkpoint's README.md: the keys in its front matter, and its opening prose."""

import html
import re
from pathlib import Path

import yaml

from converters.checkpoint.licence import CARD
from converters.errors import InputError
from converters.files import read_text

LONGEST_READ = 1 << 17
LONGEST_DESCRIPTION, SHORTEST_PARAGRAPH, LONGEST_PARAGRAPH = 1200, 40, 4000
_FRONT = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.DOTALL | re.MULTILINE)
_HIDDEN = re.compile(
    r"<!--.*?(-->|\Z)|(```|~~~).*?(\2|\Z)|<(script|style)\b.*?(</\4>|\Z)", re.DOTALL
)
_HEADING = re.compile(r"^(?:#+ .*|.+\n(?:=+|-{3,}))[ \t]*$", re.MULTILINE)
_NO_PROSE = re.compile(r"\s*([-*+] |\d+\. |[|>])|    ")
# What the Hub's and the trainers' templates say until the author has written something.
_TEMPLATE = re.compile(
    r"more information needed|automatically generated|generated automatically"
    r"|achieves the following results|following hyperparameters|model card of a|base template",
    re.IGNORECASE,
)


def read_readme(folder: Path) -> tuple[dict[str, list[str]], str]:
    """Each key's texts, and the body. One that is absent or unreadable says nothing."""
    try:
        text = read_text(folder / CARD, LONGEST_READ)
        front = _FRONT.match(text)
        # Nodes, not values: nothing is constructed, and no alias is expanded.
        root = yaml.compose(front[1] if front else "", yaml.SafeLoader)
    except (InputError, RecursionError, yaml.YAMLError):
        return {}, ""
    keys = {}
    for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
        nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
        # To YAML, the code of Norwegian is a truth value.
        texts = [n.value for n in nodes if n.tag.endswith(":str") or n.value == "no"]
        if isinstance(key.value, str) and texts and all(isinstance(each, str) for each in texts):
            keys[key.value] = texts
    return keys, text[front.end() if front else 0 :]


def description_of(body: str) -> str:
    """The prose of the first section that has any, in whole paragraphs and without markup."""
    for section in _HEADING.split(_HIDDEN.sub("", body)):
        blocks = (b for b in re.split(r"\n[ \t]*\n", section.strip("\n")) if not _NO_PROSE.match(b))
        kept: list[str] = []
        for text in (_plain(block[:LONGEST_PARAGRAPH]) for block in blocks):
            if kept and sum(map(len, [*kept, text])) > LONGEST_DESCRIPTION:
                break
            # Not a caption, nor a lead-in to code.
            is_prose = re.search(r"[.!?]( |$)|[。！？]", text) and not text.endswith((":", "："))
            if len(text) >= SHORTEST_PARAGRAPH and is_prose and not _TEMPLATE.search(text):
                kept.append(text)
        if kept:
            return "\n\n".join(kept)
    return ""


def _plain(markdown: str) -> str:
    text = re.sub(r"!\[[^][]*\]\([^()]*\)|</?[a-zA-Z][^<>]*>", "", markdown)
    text = re.sub(r"\[([^][]*)\]\([^()]*\)", r"\1", text)
    text = re.sub(r"\*+|`+|(?<!\w)_+|_+(?!\w)", "", text)
    return " ".join(html.unescape(text).split())
