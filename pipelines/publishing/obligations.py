"""Some licences require more of a redistributor than a copy: a notice, a credit or a name."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

META = "Meta Platforms, Inc. All Rights Reserved."
LLAMA_NOTICE = "Llama {0} is licensed under the Llama {0} Community License, Copyright © " + META
NOTICE_NAMES = ("NOTICE", "NOTICE.txt", "NOTICE.md", "NOTICE.rst")


@dataclass(frozen=True)
class Obligations:
    notice: str  # must appear word for word in a notice file
    credit: str = ""  # must be shown prominently
    name_prefix: str = ""  # must start the name of a derived model


# The keys are the Hub's licence ids. The Llama licences state these terms in their section 1.b.
OBLIGATIONS = {
    "llama2": Obligations(
        f"Llama 2 is licensed under the LLAMA 2 Community License, Copyright (c) {META}"
    ),
    "llama3": Obligations(
        f"Meta Llama 3 is licensed under the Meta Llama 3 Community License, Copyright © {META}",
        "Built with Meta Llama 3",
        "Llama 3",
    ),
    **{
        f"llama{version}": Obligations(LLAMA_NOTICE.format(version), "Built with Llama", "Llama")
        for version in ("3.1", "3.2", "3.3")
    },
    "gemma": Obligations(
        "Gemma is provided under and subject to the Gemma Terms of Use found at "
        "ai.google.dev/gemma/terms"
    ),
}


def find_obligations(terms: Mapping[str, str], licences: Mapping[str, Path]) -> list[Obligations]:
    """Recognise licences by the model card's keys, and by the headings of the licence files.

    A fine-tune often has only the key, and a local copy only the file.
    """
    declared = "\n".join(value.lower() for key, value in terms.items() if key != "license_link")
    mentions = re.findall(r"(?<![a-z])(?:llama[ _-]?\d(?:[._]\d(?!\d))?|gemma)", declared)
    names = {re.sub("llama[ _-]", "llama", name).replace("_", ".") for name in mentions}
    headings = re.findall(r"LLAMA (\d(?:\.\d)?) COMMUNITY LICENSE AGREEMENT", _read_all(licences))
    names.update(f"llama{version}" for version in headings)
    return [obligations for name, obligations in OBLIGATIONS.items() if name in names]


def notice_file(required: Sequence[Obligations], licences: Mapping[str, Path]) -> dict[str, bytes]:
    """Return a file of the notices that the source's own files lack, under an unused name."""
    notices = {name.lower(): path for name, path in licences.items() if "notice" in name.lower()}
    present = " ".join(_read_all(notices).split())
    missing = "".join(f"{terms.notice}\n" for terms in required if terms.notice not in present)
    name = next((name for name in NOTICE_NAMES if name.lower() not in notices), "NOTICE.quantkiln")
    return {name: missing.encode()} if missing else {}


def licence_warnings(
    repo_id: str, required: Sequence[Obligations], licences: Sequence[str]
) -> Iterator[str]:
    """Yield a warning for each obligation that only the publisher can judge or meet."""
    if required and not any(re.search("licen[cs]e|copying", name, re.I) for name in licences):
        yield (
            "the source has no licence file, and its licence requires a copy. Add one to "
            f"{repo_id} as LICENSE; later runs leave it there."
        )
    name = _alphanumeric(repo_id.partition("/")[2])
    for prefix in dict.fromkeys(terms.name_prefix for terms in required):
        if not name.removeprefix("meta").startswith(_alphanumeric(prefix)):
            yield (
                f"the licence requires the name of a model that is made with {prefix} to start "
                f"with {prefix}, and {repo_id} does not. Use --repo to set the name."
            )


def _alphanumeric(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _read_all(files: Mapping[str, Path]) -> str:
    return "\n".join(path.read_bytes().decode(errors="replace") for path in files.values())
