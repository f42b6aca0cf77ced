"""This module reads what an earlier publish left in a repository, and decides what may stay."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

from pydantic import ValidationError

from converters.errors import InputError
from pipelines.publishing.eligibility import has_safe_paths
from pipelines.publishing.layout import HUB_MANIFEST, Repository
from pipelines.publishing.migrations import substitute_for_source_hash
from pipelines.store.manifest import Manifest, Record, SourceRecord

OTHER_SOURCE = "built with another tokenizer, template, sampling, licence or card metadata"
_task_settings = attrgetter("tasks", "task_samples")
_validation_limits = attrgetter("max_kld", "max_perplexity_ratio", "engine_precision")


@dataclass(frozen=True)
class RemoteState:
    """This is what a repository's main branch holds now."""

    commit: str | None
    content_ids: Mapping[str, str | None]  # by path: the SHA-256 in Git LFS, or else the blob id
    manifest_json: bytes | None = None  # the content of HUB_MANIFEST
    manifest: Manifest | None = None  # the same, parsed

    @property
    def published(self) -> dict[str, list[str]]:
        """Return the content ids of the files that we published, by path."""
        return (self.manifest.published or {}) if self.manifest else {}

    @property
    def our_files(self) -> set[str]:
        """Return the files that we published, and that nobody has changed since."""
        return {path for path, ids in self.published.items() if self.content_ids.get(path) in ids}


def parse_hub_manifest(repo_id: str, data: bytes) -> Manifest:
    with suppress(ValidationError):
        if (manifest := Manifest.model_validate_json(data)).published is not None:
            return manifest
    raise InputError(
        f"Quantkiln did not write {repo_id}'s {HUB_MANIFEST}. Delete it, or use another --repo."
    )


def kept_targets(repo: Repository, remote: RemoteState) -> dict[str, Record]:
    """Return the targets on the Hub that this publish does not replace.

    If one of them cannot stay beside the new targets, this raises an error. With `--replace`,
    none is kept.
    """
    old, new = remote.manifest, repo.manifest
    if not old or repo.replace:
        return {}
    if not _is_same_model(old.source, new.source):
        raise InputError(
            f"{repo.id} holds another model, {old.source.described} with other weights, which "
            "would be deleted. Choose another --repo, or give --replace."
        )
    added = {name: record for name, record in new.targets.items() if name not in repo.kept}
    kept = {name: record for name, record in old.targets.items() if name not in added}
    if not kept:
        return {}
    if old.source.fingerprint != new.source.fingerprint:
        raise cannot_keep_error(repo.id, kept, "built from other weights")
    substitutes_match = substitute_for_source_hash(old) == substitute_for_source_hash(new)
    if not _hashes_match(old.source.content_sha256, new.source.content_sha256, substitutes_match):
        raise cannot_keep_error(repo.id, kept, OTHER_SOURCE)
    ours = remote.our_files
    if damaged := [name for name, record in kept.items() if not _is_intact(record, ours)]:
        raise cannot_keep_error(repo.id, damaged, "changed there since it was published")
    if len({r.validation and r.validation.ids_sha256 for r in (kept | added).values()}) > 1:
        raise InputError(
            f"{repo.id} holds {', '.join(kept)}, scored on other text, so one model card cannot "
            "compare them with the new targets. Build with the validation keys of the recipe in "
            "its model card, choose another --repo, or give --replace."
        )
    return {name: _carry_over(record, old, new, added.values()) for name, record in kept.items()}


def cannot_keep_error(repo_id: str, names: Iterable[str], reason: str) -> InputError:
    return InputError(
        f"{repo_id} also holds {', '.join(names)}, {reason}. Build and publish all the targets "
        "together, choose another --repo, or give --replace to delete the earlier ones."
    )


def _is_same_model(old: SourceRecord, new: SourceRecord) -> bool:
    # A local path is published as its last name, such as ./final, which identifies nothing.
    on_hub = all(model.revision for model in (old, old.adapter, new, new.adapter) if model)
    same_id = on_hub and old.described.lower() == new.described.lower()
    return same_id or old.fingerprint == new.fingerprint


def _hashes_match(old: str | None, new: str | None, if_absent: bool) -> bool:
    return old == new if old and new else if_absent


def _is_intact(record: Record, ours: set[str]) -> bool:
    present = record.files and ours >= record.files.keys()
    return bool(record.passed and present and has_safe_paths(record))


def _carry_over(record: Record, old: Manifest, new: Manifest, added: Iterable[Record]) -> Record:
    """Adapt a kept target's record to the new manifest.

    Its task scores are dropped if the tasks differ. It is marked if the new recipe, which the
    model card shows, would not reproduce it.
    """
    same_scores = old.source.tasks == new.source.tasks
    same_tasks = _hashes_match(old.source.tasks_sha256, new.source.tasks_sha256, same_scores)
    same_tasks &= _task_settings(old.recipe.validation) == _task_settings(new.recipe.validation)
    stale = _validation_limits(old.recipe.validation) != _validation_limits(new.recipe.validation)
    if record.calibration:
        # `effort: fast` takes fewer samples of the same text, so they cannot be compared.
        own, texts = record.calibration, (other.calibration for other in added if other.calibration)
        same_text = all(t.ids_sha256 == own.ids_sha256 for t in texts if t.samples == own.samples)
        unused = set() if record.tuning else {"distillation_tokens"}
        before, now = (each.recipe.calibration.model_dump(exclude=unused) for each in (old, new))
        stale |= before != now or not same_text
    tasks = record.tasks if same_tasks else {}
    return record.changed(earlier_recipe=record.earlier_recipe or stale, tasks=tasks)
