"""An output folder during a build: which earlier records stand, and entering each new one."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from pipelines.building.staleness import content_hash, is_stale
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
    plan: Plan
    manifest: Manifest
    owned: dict[str, Hashes]  # the files of earlier builds, by folder
    verdicts: dict[str, bool | None]  # on those folders, but for the outdated ones
    contents: dict[str, str | None]  # the content hash of each job's inputs as the build began
    faults: dict[str, Record] = field(default_factory=dict)  # that left an earlier target in place

    @property
    def outcome(self) -> Manifest:
        return self.manifest.changed(targets=self.manifest.targets | self.faults)

    def intact(self, name: str) -> list[str]:
        """Those of the target's files that are still as they were written."""
        folder, cache = self.plan.output / name, self.plan.model.cache
        return [
            file
            for file, written in self.owned.get(name, {}).items()
            if (folder / file).is_file() and remembered_hash(cache, folder / file) == written
        ]


def mark_private(plan: Plan) -> None:
    """Record `publish.private` before any work, since the folder's earlier files can be published
    even if this build fails. Only a finished target makes a folder public again."""
    if not plan.recipe.publish.private or not earlier_manifest(plan.output):
        return
    with staging(plan.output):
        if (earlier := earlier_manifest(plan.output)) and not earlier.recipe.publish.private:
            kept = earlier.changed(recipe=earlier.recipe.as_private())
            commit(plan.output, kept, report_page(kept))


def open_folder(plan: Plan, heading: Manifest) -> BuildFolder:
    output, source = plan.output, heading.source
    # Another build may have written the folder since this one was planned.
    check_same_model(output, source, lambda: source.fingerprint)
    earlier = earlier_manifest(output) or heading
    owned = {name: f for name, f in earlier.own_files().items() if (output / name).is_dir()}
    same = earlier.source.fingerprint == source.fingerprint
    records = {
        name: record.changed(
            earlier_recipe=record.earlier_recipe or is_stale(plan, name, earlier, source)
        )
        for name, record in earlier.targets.items()
        if same and name in owned and (plan.keeps_others or name in plan.recipe.targets)
    }
    if not source.perplexity and any(r.passed and not r.earlier_recipe for r in records.values()):
        scores = {key: getattr(earlier.source, key) for key in SOURCE_SCORES}
        heading = heading.changed(source=source.changed(**scores))
    verdicts = {name: record.passed for name, record in earlier.targets.items() if record.files}
    contents = {job.name: content_hash(plan, source, job.target) for job in plan.jobs}
    return BuildFolder(plan, heading.changed(targets=records), owned, verdicts, contents)


def whole_record(folder: BuildFolder, name: str) -> Record | None:
    """The earlier one, if its files are all as they were written."""
    record = folder.manifest.targets.get(name)
    whole = record and record.files and set(record.files) == set(folder.intact(name))
    return record if whole else None


def enter(folder: BuildFolder, name: str, record: Record, staged: Path) -> None:
    """Files that passed are deleted only for others that passed."""
    plan, records = folder.plan, folder.manifest.targets
    record = record.changed(content_sha256=folder.contents[name])
    if plan.baseline:
        tolerance = plan.recipe.validation.baseline_tolerance
        record = compared(name, record, plan.baseline, tolerance)
    # Looked at only now, since the user may have edited a file in the meantime.
    replaced = folder.intact(name)
    unchanged = record.files == folder.owned.get(name)
    # Nothing tells any more whether an outdated folder passed, or of which weights it is.
    outdated = name not in folder.verdicts
    good_at_stake = bool(replaced and not unchanged and (outdated or folder.verdicts[name]))
    unjudged = not record.files or record.engine_failed
    stays = (replaced and unjudged) or (good_at_stake and record.passed is False)
    if stays or not record.files:
        shutil.rmtree(staged, ignore_errors=True)
    if stays:
        say(f"{name} failed, so its folder keeps the earlier files.")
        folder.faults[name] = record.changed(files={}, path=None)
        return

    if unchanged and record.passed is None and (earlier := records.get(name)) and earlier.passed:
        record = earlier.changed(inputs_sha256=record.inputs_sha256)
    records = records | {name: record}
    records = {each: records[each] for each in plan.recipe.targets if each in records} | records
    written = {each for each in records if records[each].files}
    left = {each: files for each, files in folder.owned.items() if each not in written}
    folder.manifest = manifest = folder.manifest.changed(targets=records, outdated=left)
    set_aside = good_at_stake and (outdated or not record.passed)
    commit(plan.output, manifest, report_page(manifest), name, replaced, set_aside)
