"""What an earlier publish left in a repository, and which of its targets may stay."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

from pydantic import ValidationError

from converters.errors import InputError
from pipelines.publishing.eligible import has_plain_paths
from pipelines.publishing.layout import RECORD, Repository
from pipelines.store.manifest import Manifest, Record, SourceRecord

OTHER_SOURCE_FILES = "built with another tokenizer, template, sampling, licence or card metadata"
# A manifest with no hash of its source or of its tasks is compared by what it does record.
_SOURCE_SHOWN = attrgetter(
    *("source.revision", "source.chats", "source.prompt_format", "source.licence"),
    "recipe.source.chat_template",
)
_TASKS = attrgetter("tasks", "task_samples")
_LIMITS = attrgetter("max_kld", "max_perplexity_ratio", "engine_precision")


@dataclass(frozen=True)
class RemoteState:
    commit: str | None
    ids: Mapping[str, str | None]  # of each file's content
    record: bytes | None


def read_record(repo: str, remote: RemoteState) -> Manifest | None:
    if remote.record is None:
        return None
    with suppress(ValidationError):
        if (manifest := Manifest.model_validate_json(remote.record)).published is not None:
            return manifest
    raise InputError(
        f"{repo} has a {RECORD} that we did not write. Delete it, or choose another --repo."
    )


def our_files(earlier: Manifest | None, remote: RemoteState) -> set[str]:
    """Return the files that are still as we published them."""
    published = earlier.published if earlier else None
    return {path for path, ids in (published or {}).items() if remote.ids.get(path) in ids}


def beside_earlier(repository: Repository, remote: RemoteState) -> Repository:
    """Lay the repository out again, with the earlier targets that stay."""
    kept = kept_targets(repository, remote)
    return repository.beside(kept) if kept and repository.beside else repository


def kept_targets(repository: Repository, remote: RemoteState) -> dict[str, Record]:
    """Return the earlier targets that this publish does not replace, as the new card shows them.

    Raises if one of them cannot stay, unless the user has asked to delete them.
    """
    earlier, new = read_record(repository.id, remote), repository.manifest
    if not earlier or repository.replaces:
        return {}
    if not _same_model(earlier.source, new.source):
        raise InputError(
            f"{repository.id} holds another model, {earlier.source.described} with other weights, "
            "which would be deleted. Choose another --repo, or give --replace."
        )
    own = new.targets.keys() - repository.kept.keys()
    others = {name: record for name, record in earlier.targets.items() if name not in own}
    if not others:
        return {}
    if earlier.source.fingerprint != new.source.fingerprint:
        raise cannot_stay(repository.id, others, "built from other weights")
    hashes = earlier.source.content_sha256, new.source.content_sha256
    if not _same(*hashes, _SOURCE_SHOWN(earlier) == _SOURCE_SHOWN(new)):
        raise cannot_stay(repository.id, others, OTHER_SOURCE_FILES)
    ours = our_files(earlier, remote)
    if changed := [name for name, record in others.items() if not _is_whole(record, ours)]:
        raise cannot_stay(repository.id, changed, "changed there since")
    records = [new.targets[name] for name in own]
    texts = {r.validation and r.validation.ids_sha256 for r in (*others.values(), *records)}
    if len(texts) > 1:
        raise InputError(
            f"{repository.id} holds {', '.join(others)}, scored on other text, so one card cannot "
            "compare them with these. Build with the validation keys of its card's recipe, choose "
            "another --repo, or give --replace."
        )
    return {name: _as_shown(record, earlier, new, records) for name, record in others.items()}


def cannot_stay(repo: str, names: Iterable[str], why: str) -> InputError:
    return InputError(
        f"{repo} also holds {', '.join(names)}, {why}. Build and publish those targets with these, "
        "choose another --repo, or give --replace to delete them."
    )


def _same_model(one: SourceRecord, other: SourceRecord) -> bool:
    """A published local path is only its last name, such as ./final, and so identifies nothing."""
    places = filter(None, (one, one.adapter, other, other.adapter))
    on_hub = all(place.revision for place in places)
    same_id = on_hub and one.described.lower() == other.described.lower()
    return same_id or one.fingerprint == other.fingerprint


def _same(before: str | None, now: str | None, shown_alike: bool) -> bool:
    return before == now if before and now else shown_alike


def _is_whole(record: Record, ours: set[str]) -> bool:
    present = record.files and ours >= record.files.keys()
    return bool(record.passed and present and has_plain_paths(record))


def _as_shown(record: Record, earlier: Manifest, new: Manifest, own: list[Record]) -> Record:
    """Drop the scores of other tasks, and mark a target that the card's recipe did not make."""
    before, now = earlier.recipe, new.recipe
    hashes = earlier.source.tasks_sha256, new.source.tasks_sha256
    same_tasks = _TASKS(before.validation) == _TASKS(now.validation)
    same_tasks &= _same(*hashes, earlier.source.tasks == new.source.tasks)
    remade = _LIMITS(before.validation) != _LIMITS(now.validation)
    if used := record.calibration:
        texts = {each.calibration.ids_sha256 for each in own if each.calibration}
        remade |= before.calibration != now.calibration or not texts <= {used.ids_sha256}
    return record.changed(
        earlier_recipe=record.earlier_recipe or remade, tasks=record.tasks if same_tasks else {}
    )
