"""A `FilePlan` says what a format will store of a model, before any weight is read."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product
from math import prod

from quantizers.model.decoder import Decoder
from quantizers.model.names import role_of
from quantizers.qtypes.qtype import QuantType

Options = dict[tuple[str, ...], dict[QuantType | None, int]]


@dataclass(frozen=True)
class DecodingTime:
    """This is the time to decode a token, for a format whose kernels differ in speed by type."""

    times: Mapping[tuple[str, ...], Mapping[QuantType | None, float]]  # each option's, in any unit
    max_time: Callable[[int], float]  # the limit on the total time, given the file's bytes
    kld_per_time: float  # the percent of KLD that may be given up for one percent of time


@dataclass(frozen=True)
class Choices:
    """These are the types that bit allocation may choose from, with upper bounds on their bytes."""

    # Each key names matrices that must share a type. Its value has their bytes in each type, where
    # None stands for float16.
    options: Mapping[tuple[str, ...], Mapping[QuantType | None, int]]
    fixed_bytes: int  # the rest of the file
    time: DecodingTime | None = None

    @property
    def min_bytes(self) -> int:
        return self.fixed_bytes + sum(min(sizes.values()) for sizes in self.options.values())

    @property
    def max_bytes(self) -> int:
        return self.fixed_bytes + sum(max(sizes.values()) for sizes in self.options.values())


@dataclass(frozen=True)
class VisionPlan:
    """This is the file for the vision encoder. It counts in no size of the language model's."""

    file_name: str
    type: str
    size: int


@dataclass(frozen=True)
class FilePlan:
    qtypes: Mapping[str, QuantType]  # the matrices to quantize; the others stay float
    warnings: tuple[str, ...] = ()
    context: int | None = None  # the length that the artifact declares; None: the model's
    budget: int | None = None  # a `size` in bytes; the format sets it only for a preset's name
    choices: Choices | None = None  # a target with no type has this in place of the next four
    types: dict[str, str] | None = None  # each matrix's type name, before any ratio is applied
    size_range: tuple[int, int] = (0, 0)  # the file's minimum and maximum bytes
    tensor_count: int | None = None  # None if the format does not list its tensors
    # This is the fraction of the weights that keep their type, and the wider type of the rest.
    ratio: tuple[float, QuantType] | None = None
    in_float16: Collection[str] | None = None  # tensors that must not overflow; None: the matrices
    min_tokens: int = 0  # the calibration tokens that a good result needs
    retyped: bool = False  # `tensors` changed so much that the target's type no longer names it
    vision: VisionPlan | None = None


def integer_options(group: int | None, symmetric: bool | None) -> list[tuple[int, bool]]:
    """List the group sizes and symmetries to choose from. None leaves that setting open."""
    # Groups of 16 buy little for their bytes.
    groups = (32, 64, 128, 256) if group is None else (group,)
    return list(product(groups, (True, False) if symmetric is None else (symmetric,)))


def vector_elements(decoder: Decoder) -> int:
    """Count the parameters that are never quantized, such as norms and biases."""
    return decoder.parameters - sum(map(prod, decoder.matrices().values()))


def scaling_ops(decoder: Decoder) -> int:
    """Count the operations that scale the embedding, and that scale and cap the logits."""
    scales = (decoder.embedding_scale, decoder.logit_divisor)
    return sum(scale != 1 for scale in scales) + (3 if decoder.logit_cap else 0)


def qtype_name(qtype: QuantType) -> str:
    """Return a name such as `int4_sym_g32`, for a format that does not name its types."""
    group = f"_g{qtype.group}" if qtype.group else ""
    return f"int{qtype.bits}_{'asym' if qtype.offset else 'sym'}{group}"


def type_names(decoder: Decoder, dtype: str, qtypes: Mapping[str, QuantType]) -> dict[str, str]:
    floats = dict.fromkeys(decoder.matrices(), "fp32" if dtype == "fp32" else "fp16")
    return floats | {name: qtype_name(qtype) for name, qtype in qtypes.items()}


def substitutions(changes: Mapping[str, tuple[int, str, str]]) -> tuple[str, ...]:
    """Warn of each fallback, given each matrix's row length, requested type and stored type."""
    return tuple(
        f"{requested} does not fit rows of {columns}: {count} "
        f"{'matrix takes' if count == 1 else 'matrices take'} {stored} instead."
        for (columns, requested, stored), count in Counter(changes.values()).items()
        if requested != stored
    )


def pinned_by(decoder: Decoder, pattern: str) -> set[str]:
    """Return the matrices that a key of `tensors` names, by a glob or a tensor role."""
    glob = decoder.head if pattern == "head" else pattern
    return {name for name in decoder.matrices() if fnmatchcase(name, glob) or role_of(name) == glob}
