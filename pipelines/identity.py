"""Telling another model from a later state of the same one, so that it replaces no files."""

from collections.abc import Callable
from pathlib import Path

from converters.errors import InputError
from pipelines.output import Manifest, earlier_manifest, own_files

Fingerprint = Callable[[], str | None]


def same_model(earlier: Manifest, source: Manifest, fingerprint: Fingerprint) -> bool:
    """New weights at the same address are, and the same weights at a new one.

    Both are manifests' sources. `fingerprint` reads all the weights, and so is asked last.
    """
    return described(earlier) == described(source) or (
        earlier.get("parameters") == source["parameters"]
        and earlier.get("fingerprint") == fingerprint()
    )


def described(source: Manifest) -> str:
    adapter = source.get("adapter")
    return f"{source.get('path')}" + (f" with {adapter['path']}" if adapter else "")


def check_same_model(output: Path, source: Manifest, fingerprint: Fingerprint) -> None:
    earlier = earlier_manifest(output)
    held = [
        name
        for name, files in own_files(earlier).items()
        if any((output / name / file).exists() for file in files)
    ]
    if held and not same_model(earlier["source"], source, fingerprint):
        raise InputError(
            f"{output} holds a build of another model, {described(earlier['source'])}. Choose "
            f"another --output for {described(source)}, or first move or delete these folders "
            f"there: {', '.join(held)}."
        )
