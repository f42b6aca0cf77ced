"""What licences ask of those who pass a model on, beyond a copy of their text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from converters.checkpoint.licence import CARD
from converters.errors import InputError
from pipelines.inputs.hub import downloaded_folder
from pipelines.inputs.licence import licence_terms
from pipelines.store.manifest import SourceRecord

RESERVED = "Meta Platforms, Inc. All Rights Reserved."
NOTICE_NAMES = ("NOTICE", "NOTICE.txt", "NOTICE.md", "NOTICE.rst")


@dataclass(frozen=True)
class Duties:
    notice: str  # word for word, in a notice file
    credit: str = ""  # to be shown prominently
    name_start: str = ""  # of a model that is made with it


# By the Hub's names for the licences. The Llama ones have these in their section 1.b.
DUTIES = {
    "llama2": Duties(
        f"Llama 2 is licensed under the LLAMA 2 Community License, Copyright (c) {RESERVED}"
    ),
    "llama3": Duties(
        "Meta Llama 3 is licensed under the Meta Llama 3 Community License, "
        f"Copyright © {RESERVED}",
        "Built with Meta Llama 3",
        "Llama 3",
    ),
    **{
        f"llama{v}": Duties(
            f"Llama {v} is licensed under the Llama {v} Community License, Copyright © {RESERVED}",
            "Built with Llama",
            "Llama",
        )
        for v in ("3.1", "3.2", "3.3")
    },
    "gemma": Duties(
        "Gemma is provided under and subject to the Gemma Terms of Use found at "
        "ai.google.dev/gemma/terms"
    ),
}


def whole_terms(source: SourceRecord) -> dict[str, str]:
    """A stored build may have one licence for a model and its adapter; both are then read again."""
    if not source.adapter or "adapter_license" in source.licence:
        return dict(source.licence)
    folders = [
        downloaded_folder(place.path, place.revision, CARD) if place.revision else Path(place.path)
        for place in (source, source.adapter)
    ]
    found = [folder for folder in folders if folder and folder.is_dir()]
    if found != folders:
        raise InputError(
            "The manifest does not tell the adapter's licence from the model's, and their cards "
            "are not on this machine. Build again."
        )
    return licence_terms(found)


def duties_of(terms: Mapping[str, str], licences: Mapping[str, Path]) -> list[Duties]:
    """Fine-tunes often have only the card's key, and local copies only the licence's file."""
    names = set()
    for key, value in terms.items():
        if key != "license_link":
            found = re.findall(r"(?<![a-z])(?:llama[ _-]?\d(?:[._]\d(?!\d))?|gemma)", value.lower())
            names |= {re.sub("llama[ _-]", "llama", name).replace("_", ".") for name in found}
    for text in _texts(licences):
        headings = re.findall(r"LLAMA (\d(?:\.\d)?) COMMUNITY LICENSE AGREEMENT", text)
        names |= {f"llama{version}" for version in headings}
    return [duties for name, duties in DUTIES.items() if name in names]


def notice_file(duties: Sequence[Duties], licences: Mapping[str, Path]) -> dict[str, bytes]:
    """The notices that the source's own files lack, under a name that they leave free."""
    own = {name: path for name, path in licences.items() if "notice" in name.lower()}
    given = " ".join(" ".join(_texts(own)).split())
    lacking = "".join(f"{each.notice}\n" for each in duties if each.notice not in given)
    taken = {name.lower() for name in own}
    name = next((name for name in NOTICE_NAMES if name.lower() not in taken), "NOTICE.quantkiln")
    return {name: lacking.encode()} if lacking else {}


def unmet(repo: str, duties: Sequence[Duties], licences: Sequence[str]) -> Iterator[str]:
    """What only the publisher can judge or supply."""
    if duties and not any(re.search("licen[cs]e|copying", name, re.I) for name in licences):
        yield (
            f"the source has no licence file, and its terms ask for a copy. Add one to {repo} "
            "as LICENSE; later runs leave it there."
        )
    name = _letters(repo.partition("/")[2])
    for start in dict.fromkeys(each.name_start for each in duties):
        if not name.removeprefix("meta").startswith(_letters(start)):
            yield (
                f"the licence wants a model that is made with {start} to have a name that starts "
                f"with it, and {repo} does not. --repo sets the name."
            )


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _texts(files: Mapping[str, Path]) -> Iterator[str]:
    return (path.read_bytes().decode(errors="replace") for path in files.values())
