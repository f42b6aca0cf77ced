"""This module runs the first stages for several targets, with one pass over the blocks for all."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pipelines.building.allocation import allocate_bits
from pipelines.building.calibration import calibration_sequences
from pipelines.building.scan import float_model
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.quantizing.blocks import quantize_blocks
from quantizers.qtypes.qtype import QuantType


@dataclass(frozen=True)
class SharedPass:
    """The quantized blocks are in the cache, where each target's own stages then find them."""

    qtypes: Mapping[str, Mapping[str, QuantType]] = field(default_factory=dict)  # by target
    seconds: float = 0.0

    def seconds_of(self, job: Job) -> float:
        """Return the target's equal share of the time."""
        return self.seconds / len(self.qtypes) if job.name in self.qtypes else 0.0


def shares_pass(job: Job) -> bool:
    """A search for `max_kld` cannot take part, since each trial depends on the last one's score."""
    return bool(job.calibrated_method and job.target.quantized and not job.target.max_kld)


def quantize_together(plan: Plan, jobs: Sequence[Job], blocks: range | None = None) -> SharedPass:
    """Allocate each target's bits, and quantize its `blocks`, which are all by default.

    Targets that are calibrated on different subsets of the text take a pass for each subset.
    """
    model, started = float_model(plan.model), time.monotonic()
    qtypes: dict[str, Mapping[str, QuantType]] = {}
    for stride in dict.fromkeys(map(plan.calibration_stride, jobs)):
        group = [job for job in jobs if plan.calibration_stride(job) == stride]
        sequences = calibration_sequences(plan, group[0])
        assert sequences is not None
        qtypes |= {job.name: allocate_bits(plan, job, model, sequences) for job in group}
        configs = (
            job.quant_config(model.decoder, qtypes[job.name], model.on_lattice) for job in group
        )
        if calibrated := [config for config in configs if config.calibrated]:
            quantize_blocks(model, calibrated, sequences, blocks)
    return SharedPass(qtypes, time.monotonic() - started)
