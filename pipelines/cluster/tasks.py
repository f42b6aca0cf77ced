"""What runs on the nodes. Any task may be run again, after its worker was lost."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from converters.errors import InputError
from converters.powerinfer.library import SETTING, library_path
from pipelines import builder
from pipelines.hashes import whole_version
from pipelines.output import Manifest
from pipelines.preflight import Checked, Request, preflight
from pipelines.records import Record
from pipelines.writing import prepare_statistics


@dataclass(frozen=True)
class Order:
    request: Request  # every path in it is absolute
    staging: Path
    marks: tuple[Path, ...]  # exist only where the driver's storage is shared
    version: str
    threads: int  # sums are split by thread, so their number can change the last bits
    on_powerinfer: bool = False  # the driver names a build of it, which a target needs


def prepare(order: Order) -> tuple[Manifest, list[str]]:
    """The manifest's heading, and the plan's warnings."""
    with _opened(order) as (checked, warnings, _):
        builder.check_values(checked)
        return builder.heading(checked, builder.reference_of(checked)), warnings


def statistics(order: Order, fingerprint: str) -> None:
    with _opened(order, fingerprint) as (checked, _, _):
        for job in checked.jobs:
            prepare_statistics(checked.model, job)


def target(
    order: Order, fingerprint: str, name: str, earlier: Record | None, *after: None
) -> tuple[Record, Path]:
    """Its record, and where its files lie. `after` only makes Ray wait for those tasks."""
    with _opened(order, fingerprint) as (checked, _, own):
        job = next(job for job in checked.jobs if job.name == name)
        reference = builder.reference_of(checked)
        return builder.build_target(checked, job, earlier, own / name, reference), own / name


@contextmanager
def _opened(order: Order, fingerprint: str = "") -> Iterator[tuple[Checked, list[str], Path]]:
    """With a folder for this attempt alone, since an earlier one may be cut off and still alive."""
    for mark in order.marks:
        if not mark.exists():
            raise InputError(
                f"--ray: a node does not see {mark.parent}. Put --output and --cache on storage "
                "that all nodes mount at the same path."
            )
    if whole_version() != order.version:
        raise InputError(
            "--ray: a node has another version of Quantkiln or an engine. Install the same on all."
        )
    if order.on_powerinfer and not library_path():
        raise InputError(f"--ray: a node has no {SETTING}. Set it before `ray start`.")
    torch.set_num_threads(order.threads)
    own = Path(tempfile.mkdtemp(dir=order.staging))
    own.chmod(order.staging.stat().st_mode)
    # The output is the driver's business, and changes meanwhile.
    request = replace(order.request, output=own, baseline=None, ray=None)
    checked, warnings = builder.with_weights(request, preflight(request))
    checked = replace(checked, output=Path(order.request.output))
    with builder.explained_disk(checked):
        if fingerprint not in ("", checked.model.fingerprint):
            raise InputError("--ray: the nodes see different weights. Set source.revision.")
        yield checked, warnings, own
