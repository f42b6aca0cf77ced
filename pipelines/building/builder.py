"""This module runs a build. `run_locally` goes over the targets, and `build_target` has the stages.

calibration -> bit allocation -> quantization -> distillation -> files -> scores -> manifest

Each stage is a function of plain values, and the costly ones cache their results. The first three
run for all targets together, in `shared_pass.py`. Quantization and distillation themselves are in
`pipelines/quantizing/`. Tensors pass between stages as a function from a name to a tensor, so no
stage holds the whole model in memory.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from converters.child import ChildError, log_error
from converters.errors import collect_errors
from pipelines.building.allocation import allocate_bits
from pipelines.building.build_folder import commit_target, intact_record, open_folder
from pipelines.building.calibration import calibration_sequences, distillation_data
from pipelines.building.records import failed_record, manifest_header, reused_record, target_record
from pipelines.building.scan import check_values, float_model
from pipelines.building.scoring import score_source, score_target
from pipelines.building.search import search_mix
from pipelines.building.shared_pass import SharedPass, quantize_together, shares_pass
from pipelines.building.staleness import is_current
from pipelines.building.writing import prepare_export, write_target
from pipelines.inputs.extra_inputs import download_extra_inputs
from pipelines.inputs.model import download_weights
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan, with_model
from pipelines.planning.summary import resource_warnings, target_warnings
from pipelines.planning.tokenizer_check import check_tokenizer
from pipelines.progress import RESUME, say
from pipelines.quantizing.distillation import distill
from pipelines.quantizing.quantization import quantize
from pipelines.store.manifest import Manifest, Record
from pipelines.store.output import staging
from pipelines.validation.reference import Reference

# These fail one target, and the others go on. torch and OpenVINO report a lack of memory or disk as
# a RuntimeError.
TARGET_ERRORS = (ChildError, FloatingPointError, MemoryError, RuntimeError)


def run_locally(plan: Plan) -> Manifest:
    """Build the plan's targets in turn. Each enters the manifest as soon as it is finished."""
    plan, warnings = fetch_inputs(plan)
    for warning in warnings:
        say(f"Warning: {warning}")
    with explain_disk_errors(plan):
        check_values(plan)
        with staging(plan.output) as staging_folder:
            reference = score_source(plan)
            output = open_folder(plan, manifest_header(plan, reference))
            earlier = {job.name: intact_record(output, job.name) for job in plan.jobs}
            jobs = [job for job in plan.jobs if not is_current(plan, job, earlier[job.name])]
            shared = quantize_shared(plan, jobs)
            for job in plan.jobs:
                folder = staging_folder / job.name
                record = build_target(plan, job, earlier[job.name], folder, reference, shared)
                commit_target(output, job.name, record, folder)
    return output.outcome


def quantize_shared(plan: Plan, jobs: Sequence[Job]) -> SharedPass:
    """Run stages 1 to 3 for all the targets together, if there are several.

    If that fails, each target goes on alone, so that only the one at fault fails.
    """
    jobs = [job for job in jobs if shares_pass(job)]
    try:
        return quantize_together(plan, jobs) if len(jobs) > 1 else SharedPass()
    except TARGET_ERRORS as error:
        say(f"Warning: the targets go on one by one, after this error: {log_error(error)}")
        return SharedPass()


def build_target(
    plan: Plan,
    job: Job,
    earlier: Record | None,
    folder: Path,
    reference: Reference | None,
    shared: SharedPass,
) -> Record:
    """Run one target through the stages into `folder`, and return its record for the manifest.

    If the files of the `earlier` record are up to date, they are only scored.
    """
    if earlier and is_current(plan, job, earlier):
        say(f"{job.name} is up to date.")
        record = reused_record(plan, job, earlier)
        return score_target(plan, job, record, plan.output / job.name, reference)

    model, started = float_model(plan.model), time.monotonic() - shared.seconds_of(job)
    try:
        # 1. Calibration: the token ids that the later stages measure on.
        sequences = calibration_sequences(plan, job)
        # 2. Bit allocation: a type for each matrix. A search tries stages 3 to 5 on several mixes.
        search = None
        if job.target.max_kld:
            qtypes, search = search_mix(plan, job, model, sequences, folder)
        else:
            qtypes = shared.qtypes.get(job.name) or allocate_bits(plan, job, model, sequences)
        config = job.quant_config(model.decoder, qtypes, model.on_lattice)
        # 3. Quantization. After a shared pass only the head is left. An uncalibrated method does
        # no work here: it quantizes each tensor when the writer reads it.
        tensors = quantize(model, config, sequences)
        # 4. Distillation, for `effort: best`.
        data = distillation_data(plan, job, config, sequences)
        tensors, tuning = distill(model, config, tensors, data)
        # 5. Files. A format may first run a stage of its own.
        export = prepare_export(plan, job, qtypes, tensors, sequences, folder)
        content = write_target(job, export)
        history = {"smoothed": config.smoothed, "search": search, "tuning": tuning}
        record = target_record(plan, job, export, history | content, started)
    except TARGET_ERRORS as error:
        return failed_record(job, log_error(error))
    # 6. Scores, on the format's engine.
    return score_target(plan, job, record, folder, reference)


def fetch_inputs(plan: Plan) -> tuple[Plan, list[str]]:
    """Check the disk and the tokenizer, and then download. Return the new plan and all warnings."""
    warnings = resource_warnings(plan)
    with explain_disk_errors(plan), collect_errors() as defer_error:
        for format_name in dict.fromkeys(job.target.format for job in plan.jobs):
            with defer_error():
                check_tokenizer(plan.model, format_name)
    plan = with_model(plan, download_weights(plan.model))
    for job in plan.jobs:
        download_extra_inputs(job.extra_inputs)
    return plan, [*plan.warnings, *warnings, *target_warnings(plan)]


@contextmanager
def explain_disk_errors(plan: Plan) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"A file cannot be written or read ({error}). If a disk is full, free space for "
            f"{plan.output} and {plan.model.cache}, or move --output or --cache. {RESUME}"
        ) from error
