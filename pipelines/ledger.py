"""A build's manifest as it grows: which earlier records stand, and entering each new one."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from pipelines import output as folders
from pipelines.baseline import compared
from pipelines.identity import check_same_model
from pipelines.output import Hashes, Manifest, flattered
from pipelines.preflight import Checked
from pipelines.progress import say
from pipelines.records import Record, engine_failed
from pipelines.report.page import report_page


@dataclass(frozen=True)
class Ledger:
    checked: Checked
    manifest: Manifest
    owned: dict[str, Hashes]  # the files of earlier builds, by folder
    verdicts: dict[str, bool | None]  # on those folders, but for the outdated ones
    faults: dict[str, Record] = field(default_factory=dict)  # that left an earlier target in place

    @property
    def outcome(self) -> Manifest:
        return self.manifest | {"targets": self.manifest["targets"] | self.faults}

    def intact(self, name: str) -> list[str]:
        checked = self.checked
        return folders.intact(checked.output / name, self.owned.get(name, {}), checked.model.cache)


def open_ledger(checked: Checked, heading: Manifest, keep_all: bool) -> Ledger:
    output, source = checked.output, heading["source"]
    # Another build may have written the folder since this one was planned.
    check_same_model(output, source, lambda: source["fingerprint"])
    earlier = folders.earlier_manifest(output)
    owned = {name: f for name, f in folders.own_files(earlier).items() if (output / name).is_dir()}
    built = {name: r for name, r in earlier.get("targets", {}).items() if "files" in r}
    same = earlier and earlier["source"]["fingerprint"] == source["fingerprint"]
    records = {
        name: record | _mark(record, earlier, heading)
        for name, record in (earlier["targets"] if same else {}).items()
        if name in owned and (keep_all or name in checked.recipe.targets)
    }
    if not source["perplexity"] and any(map(_still_passed, records.values())):
        source = source | {key: earlier["source"][key] for key in ("perplexity", "replies")}
    manifest = heading | {"source": source, "outdated": {}, "targets": records}
    return Ledger(checked, manifest, owned, {name: r.get("passed") for name, r in built.items()})


def _mark(record: Record, earlier: Manifest, heading: Manifest) -> Record:
    """For a record that the new recipe did not make or judge. Validating its target clears it."""
    sections = ("source", "validation", *record.keys() & {"calibration"})
    changed = any(earlier.get("recipe", {}).get(key) != heading["recipe"][key] for key in sections)
    return {"earlier_recipe": True} if changed or flattered(earlier, record) else {}


def _still_passed(record: Record) -> bool:
    return bool(record.get("passed")) and not record.get("earlier_recipe")


def whole_record(ledger: Ledger, name: str) -> Record | None:
    """The earlier one, if its files are all as they were written."""
    record: Record = ledger.manifest["targets"].get(name, {})
    return (
        record if "files" in record and set(record["files"]) == set(ledger.intact(name)) else None
    )


def enter(ledger: Ledger, name: str, record: Record, staged: Path) -> None:
    """Files that passed are deleted only for others that passed."""
    checked, manifest = ledger.checked, ledger.manifest
    record = compared(record, checked.baseline.get(name))
    # Looked at only now, since the user may have edited a file in the meantime.
    replaced = ledger.intact(name)
    unchanged = record.get("files") == ledger.owned.get(name)
    # Nothing tells any more whether an outdated folder passed, or of which weights it is.
    outdated = name not in ledger.verdicts
    good_at_stake = bool(replaced and not unchanged and (outdated or ledger.verdicts[name]))
    unjudged = "files" not in record or engine_failed(record)
    stays = (replaced and unjudged) or (good_at_stake and record["passed"] is False)
    if stays or "files" not in record:
        shutil.rmtree(staged, ignore_errors=True)
    if stays:
        say(f"{name} failed, so its folder keeps the earlier files.")
        ledger.faults[name] = {k: v for k, v in record.items() if k != "files"} | {"path": None}
        return
    earlier = manifest["targets"].get(name, {})
    if unchanged and record["passed"] is None and earlier.get("passed"):
        mark = {} if earlier["settings"] == record["settings"] else {"earlier_recipe": True}
        record = earlier | {"inputs_sha256": record["inputs_sha256"]} | mark
    records = manifest["targets"] | {name: record}
    in_order = [name for name in checked.recipe.targets if name in records]
    manifest["targets"] = records = dict.fromkeys(in_order) | records
    manifest["outdated"] = {
        name: files for name, files in ledger.owned.items() if "files" not in records.get(name, {})
    }
    set_aside = good_at_stake and (outdated or not record["passed"])
    folders.commit(checked.output, manifest, report_page(manifest), name, replaced, set_aside)
