"""Whether a file is the source's model, and the engine computes what the file holds.

Scores cannot tell: a zeroed matrix may cost less KLD than sound 4-bit rounding.
"""

from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np
from torch import Tensor

from converters.checkpoint.source import Source
from converters.child import summary
from converters.readback.contents import Contents
from converters.readback.header import Claim
from converters.registry import Artifact
from converters.tokenizer.tokenizer import Tokenizer
from pipelines.store.manifest import Check
from pipelines.validation.checks import check, for_bits
from pipelines.validation.fidelity.adapter import adapter_check
from pipelines.validation.fidelity.inspection import Inspection, Replay
from pipelines.validation.scores import mean_kld
from quantizers.model.names import unsliced

# For a matrix of at least so many bits. One that is zeroed, transposed or another has nearly 1.
MOST_ERROR = ((16, 0.3), (4, 0.45), (3, 0.6), (0, 0.8))
# In a file with no quantized matrix. Narrowing to bfloat16 changes no weight by over 0.4%.
MOST_FLOAT_ERROR = 0.005
# Channels may drift by this much, and by this share of their matrices' error. Damage raises that
# error, so it counts only up to what a sound file has whose coarsest matrix has so many bits, or
# up to twice the error of plain rounding, where the source's outliers make that more.
LEAST_DRIFT, DRIFT_SHARE = 0.03, 0.8
SOUND_ERROR = ((16, 0.0), (8, 0.05), (5, 0.1), (4, 0.2), (3, 0.35), (0, 0.6))
# An engine may be this far from our own pass, or so many times what 8-bit inputs cost there.
LEAST_NOISE, NOISE_FACTOR = 0.02, 4


class UnreadableError(Exception):
    """An engine may load it, but it cannot be held against the source."""


def readable_contents(artifact: Artifact, source: Source) -> Contents:
    try:
        return artifact.format.converter.contents(artifact.path, source)
    except Exception as error:  # each format's library has its own types
        raise UnreadableError(f"it cannot be compared with the source: {summary(error)}") from None


def header_check(claims: Sequence[Claim]) -> Check:
    faults = [_difference(claim) for claim in claims if not claim.holds]
    return check("header", not faults, listed(faults) or f"the source's {len(claims)} values")


def weight_checks(source: Source, contents: Contents, inspection: Inspection) -> list[Check]:
    adapted = [adapter_check(inspection.projections)] if inspection.projections else []
    return [tensors_check(source, contents, inspection), *adapted]


def tensors_check(source: Source, contents: Contents, inspection: Inspection) -> Check:
    faults = list(dict.fromkeys(_unlike(contents, inspection)))
    # A matrix that is wrong as a whole would list its rows too.
    faults = faults or list(_outliers(source.tokenizer, inspection))
    worst = max(error for _, each in inspection.likenesses for error in each.errors.values())
    detail = f"all are the source's; the largest rounding error is {worst:.1%}"
    return check("tensors", not faults, listed(faults) or detail)


def replay_checks(replays: Sequence[Replay], inspection: Inspection) -> Iterator[Check]:
    if inspection.coarse_logits is None:
        return
    noise = mean_kld(inspection.logits[0], inspection.coarse_logits)
    for name, replay, own in zip(("replay", "long"), replays, inspection.logits, strict=False):
        yield replay_check(name, replay, own, noise)


def replay_check(name: str, replay: Replay, own: Tensor, noise: float) -> Check:
    kld, limit = mean_kld(own, replay.logits), max(LEAST_NOISE, NOISE_FACTOR * noise)
    detail = f"KLD {kld:.4f} from our own pass over the file's weights, at {len(replay.ids)} tokens"
    return check(name, kld <= limit, f"{detail}; the limit is {limit:.4f}")


def listed(faults: Sequence[str]) -> str:
    return "; ".join(faults[:3]) + f"; and {len(faults) - 3} more" * (len(faults) > 3)


def _unlike(contents: Contents, inspection: Inspection) -> Iterator[str]:
    # Error feedback moves a finely rounded matrix too, to repair what the others lose.
    usual = median(e for _, each in inspection.likenesses for e in each.errors.values())
    coarsest = contents.least_bits
    for start, likeness in inspection.likenesses:
        unlike = set()
        for part, error in likeness.errors.items():
            bits = contents.tensors[start + unsliced(part)].bits
            if error > (MOST_FLOAT_ERROR if coarsest >= 16 else for_bits(MOST_ERROR, bits)):
                unlike.add(part)
                yield f"{start}{part} is {100 * error:.3g}% unlike the source's"
        for parts, drift in likeness.drifts.items():
            error = max(usual, *(likeness.errors.get(part, 0) for part in parts))
            error = min(error, max(for_bits(SOUND_ERROR, coarsest), 2 * likeness.noise))
            if drift > LEAST_DRIFT + DRIFT_SHARE * error and unlike.isdisjoint(parts):
                names = " → ".join(start + part for part in parts)
                yield f"{names} is {drift:.0%} off the source's scale"


def _outliers(tokenizer: Tokenizer, inspection: Inspection) -> Iterator[str]:
    named = set()
    for start, likeness in inspection.likenesses:
        for each in likeness.outliers:
            names = " → ".join(start + part for part in each.parts)
            where = f"{each.axis} {each.index}"
            if not start and each.axis == "row" and (token := tokenizer.spelling(each.index)):
                where += f" ({token:.40})"
            if (names, where) not in named:
                named.add((names, where))
                others = f", the worst of {each.count}" if each.count > 1 else ""
                yield f"{where} of {names} {each.fault}{others}"


def _difference(claim: Claim) -> str:
    found, right = claim.found, claim.allowed[0]
    if isinstance(found, np.ndarray) and found.shape == right.shape:
        at = int(np.abs(found / right - 1).argmax())
        return f"{claim.name}: number {at + 1} is {found[at]:g}, the source's {right[at]:g}"
    if isinstance(found, np.ndarray):
        return f"{claim.name}: there are {found.size}, the source has {right.size}"
    shown = (f"{v:g}" if isinstance(v, float) else f"{v!s:.60}" for v in (found, right))
    return "{} is {}, the source's {}".format(claim.name, *shown)
