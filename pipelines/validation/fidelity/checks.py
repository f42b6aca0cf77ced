"""This module defines the `header`, `tensors`, `replay` and `long` checks.

They show that a file is the source's model, and that the engine computes what the file holds.
Scores cannot show that: a zeroed matrix may cost less KLD than correct 4-bit quantization.
"""

from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np
from torch import Tensor

from converters.checkpoint.source import Source
from converters.child import error_summary
from converters.readback.contents import Contents
from converters.readback.header import HeaderField
from converters.registry import Artifact
from converters.tokenizer.tokenizer import Tokenizer
from pipelines.progress import step
from pipelines.store.manifest import Check
from pipelines.validation.checks import check, for_bits
from pipelines.validation.fidelity.adapter import adapter_check
from pipelines.validation.fidelity.inspection import Inspection, Replay, inspect, shape_errors
from quantizers.model.kld import mean_kld
from quantizers.model.names import unsliced

# The relative error that a matrix may have, by its bits. A zeroed, transposed or swapped matrix has
# an error of nearly 1.
MAX_ERROR = ((16, 0.3), (4, 0.45), (3, 0.6), (0, 0.8))
# The limit in a file with no quantized matrix. bfloat16 changes no weight by over 0.4%.
MAX_FLOAT_ERROR = 0.005
# Scales may drift by BASE_DRIFT, plus DRIFT_PER_ERROR times their matrices' error. Damage raises
# that error, so it is capped: at the INTACT_ERROR for the file's lowest bit width, or at twice the
# error of round-to-nearest, where the source's outliers make that larger.
BASE_DRIFT, DRIFT_PER_ERROR = 0.03, 0.8
INTACT_ERROR = ((16, 0.0), (8, 0.05), (5, 0.1), (4, 0.2), (3, 0.35), (0, 0.6))
# An engine may be this KLD from our forward pass, or this many times what int8 inputs cost there.
MIN_REPLAY_LIMIT, INT8_KLD_FACTOR = 0.02, 4


class UnreadableError(Exception):
    """The artifact cannot be read back and compared, although an engine may still load it."""


def readable_contents(artifact: Artifact, source: Source) -> Contents:
    try:
        return artifact.format.converter.contents(artifact.path, source)
    except Exception as error:  # each format's library has its own exception types
        reason = error_summary(error)
        raise UnreadableError(f"it cannot be compared with the source: {reason}") from None


def read_and_check(artifact: Artifact, source: Source) -> tuple[Contents | None, list[Check]]:
    """Read an artifact back, and check its header and the shapes of its tensors.

    The contents are None if they cannot be read, or do not have the source's shapes.
    """
    try:
        contents = readable_contents(artifact, source)
    except UnreadableError as error:
        return None, [check("tensors", False, str(error))]
    fields = contents.header_fields
    errors = [_describe_field(field) for field in fields if not field.holds]
    header = check("header", not errors, join_errors(errors) or f"all {len(fields)} values match")
    if errors := list(shape_errors(source.decoder, contents)):
        return None, [header, check("tensors", False, join_errors(errors))]
    return contents, [header]


def fidelity_checks(
    name: str, source: Source, contents: Contents, replays: list[Replay], simulated: Tensor | None
) -> Iterator[Check]:
    """Compare the weights with the source's, and the engine's logits with our own.

    Ours are the `simulated` logits if the format has a simulation, and else our decoder's.
    """
    with step(f"Comparing {name} with the source", len(source.decoder.blocks)) as tick:
        inspection = inspect(source, contents, replays if simulated is None else [], tick)
    yield from weight_checks(source, contents, inspection)
    ours = inspection.logits if simulated is None else [simulated]
    limit = max(MIN_REPLAY_LIMIT, INT8_KLD_FACTOR * inspection.int8_kld)
    for check_name, replay, logits in zip(("replay", "long"), replays, ours, strict=False):
        kld = mean_kld(logits, replay.logits)
        detail = f"KLD {kld:.4f} from our own pass with its weights, at {len(replay.ids)} tokens"
        yield check(check_name, kld <= limit, f"{detail}; the limit is {limit:.4f}")


def weight_checks(source: Source, contents: Contents, inspection: Inspection) -> list[Check]:
    """Return the `tensors` check, and the `adapter` check if the source has an adapter."""
    errors = list(dict.fromkeys(_matrix_errors(contents, inspection)))
    # A matrix that is wrong as a whole would list its rows too.
    errors = errors or list(_channel_errors(source.tokenizer, inspection))
    worst = max(error for _, each in inspection.comparisons for error in each.errors.values())
    detail = f"all match the source's; the largest quantization error is {worst:.1%}"
    adapter = [adapter_check(inspection.projections)] if inspection.projections else []
    return [check("tensors", not errors, join_errors(errors) or detail), *adapter]


def join_errors(errors: Sequence[str]) -> str:
    return "; ".join(errors[:3]) + (f"; and {len(errors) - 3} more" if len(errors) > 3 else "")


def _matrix_errors(contents: Contents, inspection: Inspection) -> Iterator[str]:
    """Describe each matrix whose error, and each scale whose drift, is past its limit."""
    # Error feedback also changes a high-precision matrix, to make up for what the others lose.
    typical = median(e for _, each in inspection.comparisons for e in each.errors.values())
    min_bits = contents.min_bits
    for prefix, comparison in inspection.comparisons:
        wrong = set()
        for role, error in comparison.errors.items():
            bits = contents.tensors[prefix + unsliced(role)].bits
            if error > (MAX_FLOAT_ERROR if min_bits >= 16 else for_bits(MAX_ERROR, bits)):
                wrong.add(role)
                yield f"{prefix}{role} differs from the source's by {100 * error:.3g}%"
        for roles, drift in comparison.drifts.items():
            error = max(typical, *(comparison.errors.get(role, 0) for role in roles))
            error = min(error, max(for_bits(INTACT_ERROR, min_bits), 2 * comparison.noise))
            if drift > BASE_DRIFT + DRIFT_PER_ERROR * error and wrong.isdisjoint(roles):
                names = " → ".join(prefix + role for role in roles)
                yield f"{names} is {drift:.0%} off the source's scale"


def _channel_errors(tokenizer: Tokenizer, inspection: Inspection) -> Iterator[str]:
    """Describe each row and column that is past a limit, once."""
    reported = set()
    for prefix, comparison in inspection.comparisons:
        for each in comparison.violations:
            names = " → ".join(prefix + role for role in each.names)
            where = f"{each.axis} {each.index}"
            if not prefix and each.axis == "row" and (token := tokenizer.token_string(each.index)):
                where += f" ({token:.40})"
            if (names, where) not in reported:
                reported.add((names, where))
                others = f", the worst of {each.count}" if each.count > 1 else ""
                yield f"{where} of {names} {each.problem}{others}"


def _describe_field(field: HeaderField) -> str:
    actual, expected = field.actual, field.expected
    if isinstance(actual, np.ndarray) and actual.shape == expected.shape:
        at = int(np.abs(actual / expected - 1).argmax())
        return f"{field.name}: number {at + 1} is {actual[at]:g}, the source's {expected[at]:g}"
    if isinstance(actual, np.ndarray):
        return f"{field.name}: there are {actual.size}, the source has {expected.size}"
    shown = (f"{v:g}" if isinstance(v, float) else f"{v!s:.60}" for v in (actual, expected))
    return "{} is {}, the source's {}".format(field.name, *shown)
