"""This module is the manifest stage. It decides which earlier targets stay, and commits new ones.

A *stale* target keeps its record, but was built from other inputs than the recipe now names. An
*outdated* folder has lost its record, and the manifest lists only its files. docs/cache.md has the
rules as a table, under "What a rebuild replaces".
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pipelines.building.staleness import content_hashes, is_stale
from pipelines.planning.plan import Plan
from pipelines.progress import say
from pipelines.report.page import report_page
from pipelines.store.cache import remembered_hash
from pipelines.store.manifest import Hashes, Manifest, Record
from pipelines.store.output import check_same_model, commit, earlier_manifest, staging
from pipelines.validation.baseline import compared

SOURCE_SCORES = ("perplexity", "replies", "tasks", "tasks_sha256")


@dataclass
class BuildFolder:
    """This is the state of an output folder during a build."""

    plan: Plan
    manifest: Manifest  # as it is on disk, or will be at the next commit
    earlier_files: dict[str, Hashes]  # by target
    earlier_passed: dict[str, bool | None]  # by target; outdated folders have no verdict
    content_hashes: dict[str, str | None]  # of each target's inputs as the build began
    failures: dict[str, Record] = field(default_factory=dict)  # whose earlier files stayed

    @property
    def outcome(self) -> Manifest:
        return self.manifest.changed(targets=self.manifest.targets | self.failures)

    def intact_files(self, name: str) -> list[str]:
        """List the target's earlier files that are still as they were written."""
        folder, cache = self.plan.output / name, self.plan.model.cache
        return [
            file
            for file, sha256 in self.earlier_files.get(name, {}).items()
            if (folder / file).is_file() and remembered_hash(cache, folder / file) == sha256
        ]


def mark_private(plan: Plan) -> None:
    """Record `publish.private` before any work. Only a finished target makes a folder public again.

    The folder's earlier files can be published even if this build fails.
    """
    if not plan.recipe.publish.private or not earlier_manifest(plan.output):
        return
    with staging(plan.output):
        if (earlier := earlier_manifest(plan.output)) and not earlier.recipe.publish.private:
            private = earlier.changed(recipe=earlier.recipe.as_private())
            commit(plan.output, private, report_page(private))


def open_folder(plan: Plan, header: Manifest) -> BuildFolder:
    """Carry over the earlier records that are of the same weights, and mark the stale ones."""
    output, source = plan.output, header.source
    # Another build may have written the folder since this one was planned.
    check_same_model(output, source, lambda: source.fingerprint)
    earlier = earlier_manifest(output) or header
    files = {name: f for name, f in earlier.own_files().items() if (output / name).is_dir()}
    same_weights = earlier.source.fingerprint == source.fingerprint
    records = {
        name: record
        for name, record in earlier.targets.items()
        if same_weights and name in files and (plan.keeps_others or name in plan.recipe.targets)
    }
    targets = {name: plan.recipe.targets.get(name, r.settings) for name, r in records.items()}
    hashes = content_hashes(plan, source, targets | {job.name: job.target for job in plan.jobs})
    for name, record in records.items():
        if is_stale(plan, name, earlier, source, hashes[name]):
            records[name] = record.changed(earlier_recipe=True)
    if not source.perplexity and any(r.passed and not r.earlier_recipe for r in records.values()):
        scores = {key: getattr(earlier.source, key) for key in SOURCE_SCORES}
        header = header.changed(source=source.changed(**scores))
    passed = {name: record.passed for name, record in earlier.targets.items() if record.files}
    return BuildFolder(plan, header.changed(targets=records), files, passed, hashes)


def intact_record(folder: BuildFolder, name: str) -> Record | None:
    """Return the target's earlier record, if all of its files are as they were written."""
    record = folder.manifest.targets.get(name)
    intact = record and record.files and set(record.files) == set(folder.intact_files(name))
    return record if intact else None


def commit_target(folder: BuildFolder, name: str, record: Record, staged: Path) -> None:
    """Move the staged files into place, and write the manifest and the report.

    Files that passed validation are deleted only for new files that passed.
    """
    plan, records = folder.plan, folder.manifest.targets
    record = record.changed(content_sha256=folder.content_hashes[name])
    if plan.baseline:
        record = compared(name, record, plan.baseline, plan.recipe.validation.baseline_tolerance)
    # The files are checked only now, since the user may have edited one during the build.
    replaced = folder.intact_files(name)
    unchanged = record.files == folder.earlier_files.get(name)
    # Nothing tells whether an outdated folder passed, so it is treated as if it had.
    outdated = name not in folder.earlier_passed
    replaces_good = bool(replaced and not unchanged and (outdated or folder.earlier_passed[name]))
    crashed = not record.files or record.engine_failed
    keep_earlier = (replaced and crashed) or (replaces_good and record.passed is False)
    if keep_earlier or not record.files:
        shutil.rmtree(staged, ignore_errors=True)
    if keep_earlier:
        say(f"{name} failed, so its folder keeps the earlier files.")
        folder.failures[name] = record.changed(files={}, path=None)
        return

    if unchanged and record.passed is None and (earlier := records.get(name)) and earlier.passed:
        record = earlier.changed(inputs_sha256=record.inputs_sha256)  # it keeps its pass
    if record.vision and staged.is_dir():
        _share_file(folder, staged / record.vision.file, record.files[record.vision.file])
    records = records | {name: record}
    # The recipe's targets come first, in its order.
    records = {each: records[each] for each in plan.recipe.targets if each in records} | records
    written = {each for each in records if records[each].files}
    left = {each: files for each, files in folder.earlier_files.items() if each not in written}
    folder.manifest = manifest = folder.manifest.changed(targets=records, outdated=left)
    set_aside = replaces_good and (outdated or not record.passed)
    commit(plan.output, manifest, report_page(manifest), name, replaced, set_aside)


def _share_file(folder: BuildFolder, path: Path, sha256: str) -> None:
    """Replace a staged file with a hard link to another target's equal one, if the disk can."""
    for name in folder.manifest.targets:
        other, link = folder.plan.output / name / path.name, path.with_suffix(".link")
        with suppress(OSError):
            if remembered_hash(folder.plan.model.cache, other) == sha256:
                link.hardlink_to(other)
                link.replace(path)
                return
