"""A build's manifest as it grows: which earlier records stand, and entering each new one."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from pipelines import output as folders
from pipelines.baseline import compared
from pipelines.output import Hashes, Manifest
from pipelines.preflight import Checked
from pipelines.progress import say
from pipelines.records import Record, engine_failed
from pipelines.report.page import report_page


@dataclass(frozen=True)
class Ledger:
    checked: Checked
    manifest: Manifest
    owned: dict[str, Hashes]  # the files of earlier builds, by folder
    faults: dict[str, Record] = field(default_factory=dict)  # that left an earlier target in place

    @property
    def outcome(self) -> Manifest:
        return self.manifest | {"targets": self.manifest["targets"] | self.faults}

    def intact(self, name: str) -> list[str]:
        checked = self.checked
        return folders.intact(checked.output / name, self.owned.get(name, {}), checked.model.cache)


def open_ledger(checked: Checked, heading: Manifest, keep_all: bool) -> Ledger:
    output = checked.output
    earlier = folders.earlier_manifest(output)
    owned = {name: f for name, f in folders.own_files(earlier).items() if (output / name).is_dir()}
    same = earlier and earlier["source"]["fingerprint"] == heading["source"]["fingerprint"]
    records = {
        name: record | _mark(record, earlier, heading)
        for name, record in (earlier["targets"] if same else {}).items()
        if name in owned and (keep_all or name in checked.recipe.targets)
    }
    return Ledger(checked, heading | {"outdated": {}, "targets": records}, owned)


def _mark(record: Record, earlier: Manifest, heading: Manifest) -> Record:
    """For a record that the new recipe did not make or judge. Building its target clears it."""
    sections = ("source", "validation", *record.keys() & {"calibration"})
    changed = any(earlier.get("recipe", {}).get(key) != heading["recipe"][key] for key in sections)
    return {"earlier_recipe": True} if changed else {}


def whole_record(ledger: Ledger, name: str) -> Record | None:
    """The earlier one, if its files are all as they were written."""
    record: Record = ledger.manifest["targets"].get(name, {})
    return (
        record if "files" in record and set(record["files"]) == set(ledger.intact(name)) else None
    )


def enter(ledger: Ledger, name: str, record: Record, staged: Path) -> None:
    checked, manifest = ledger.checked, ledger.manifest
    # Looked at only now, since the user may have edited a file in the meantime.
    replaced = ledger.intact(name)
    stays = replaced and ("files" not in record or engine_failed(record))
    if stays or "files" not in record:
        shutil.rmtree(staged, ignore_errors=True)
    if stays:
        say(f"{name}: a step failed, so its folder stays as it was.")
        ledger.faults[name] = record
        return
    records = manifest["targets"] | {name: compared(record, checked.baseline.get(name))}
    in_order = [name for name in checked.recipe.targets if name in records]
    manifest["targets"] = records = dict.fromkeys(in_order) | records
    manifest["outdated"] = {
        name: files for name, files in ledger.owned.items() if "files" not in records.get(name, {})
    }
    folders.commit(checked.output, manifest, report_page(manifest), name, replaced)
