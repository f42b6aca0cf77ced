"""This module holds all that publishing does only for manifests written by earlier releases.

Every release writes schema 1, so a migration recognises an old manifest by its content. The
migrations change only the copy in memory: a later build still needs the stored manifest as it is,
to know which files are its own.
"""

import re
from pathlib import Path

from converters.checkpoint.licence import README, licence_names
from converters.errors import InputError
from pipelines.inputs.hub import downloaded_folder
from pipelines.inputs.licence import licence_terms
from pipelines.inputs.readme import is_boilerplate
from pipelines.progress import say
from pipelines.store.manifest import Manifest, Record, SourceRecord


def migrate(manifest: Manifest) -> Manifest:
    """Apply every migration to a manifest that has just been read for publishing."""
    targets = {
        name: drop_false_licence_files(name, flag_calibration_overlap(record, manifest.source))
        for name, record in manifest.targets.items()
    }
    source = drop_boilerplate(reread_adapter_licence(manifest.source))
    return manifest.changed(source=source, targets=targets)


def flag_calibration_overlap(record: Record, source: SourceRecord) -> Record:
    """Flag a target that was calibrated on its validation text.

    Release 95a900b built such targets with only a warning. Later releases refuse to build them.
    """
    warned = any("the scores are too good" in warning for warning in source.warnings)
    return record.changed(calibration_overlaps=warned and record.calibration is not None)


def drop_false_licence_files(name: str, record: Record) -> Record:
    """Leave out files such as `license_key.txt`, which release 95a900b copied as licences."""
    files = dict(record.files)
    for file in sorted(files.keys() - licence_names(files)):
        if re.search("licen[cs]e|notice|use[_ -]policy|copying", file, re.IGNORECASE):
            say(f"{name}/{file} is left out, because that is not the name of a licence file.")
            del files[file]
    return record.changed(files=files)


def reread_adapter_licence(source: SourceRecord) -> SourceRecord:
    """Read the licences of a model and its adapter again, where release 95a900b kept only one."""
    if not source.adapter or "adapter_license" in source.licence:
        return source
    folders = []
    for model in (source, source.adapter):
        path, revision = model.path, model.revision
        folder = downloaded_folder(path, revision, README) if revision else Path(path)
        if not folder or not folder.is_dir():
            raise InputError(
                "The manifest does not record the adapter's licence separately from the model's, "
                "and their model cards are not on this machine. Build again."
            )
        folders.append(folder)
    return source.changed(licence=licence_terms(folders))


def drop_boilerplate(source: SourceRecord) -> SourceRecord:
    """Remove a trainer's boilerplate, which release 653605c kept in the source's description."""
    paragraphs = [text for text in source.description.split("\n\n") if not is_boilerplate(text)]
    return source.changed(description="\n\n".join(paragraphs))


def substitute_for_source_hash(manifest: Manifest) -> object:
    """Return what to compare in place of `content_sha256`, which 95a900b and 653605c lack."""
    source, chat_template = manifest.source, manifest.recipe.source.chat_template
    return source.revision, source.chats, source.prompt_format, source.licence, chat_template
