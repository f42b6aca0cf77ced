"""This module plans one target. A Job is a target with all that headers tell about its files."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from math import prod, sqrt
from pathlib import Path
from typing import Any

from converters.checkpoint.source import Source
from converters.converter import Converter, ExtraInputs
from converters.errors import InputError
from converters.export.plan import FilePlan, VisionPlan
from converters.format import Format
from converters.registry import FORMATS, Artifact
from converters.sizes import format_size_up, size_bytes
from converters.target import DEFAULT_GROUP, Target
from pipelines.inputs.extra_inputs import open_extra_inputs
from pipelines.planning.pins import with_pins
from pipelines.quantizing.config import QuantConfig
from pipelines.recipe.sections import Validation
from quantizers.allocation.sensitivity import SENSITIVITY_TOKENS
from quantizers.distillation.training import can_gain
from quantizers.methods import QUICKEST_METHOD, method_named
from quantizers.methods.method import Calibrated, Method, uncalibrated_layers
from quantizers.methods.smoothing import is_smoothed, mean_bits
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MoE
from quantizers.qtypes.lattice import LATTICE
from quantizers.qtypes.qtype import QuantType

MAX_TRIALS = 5  # on held-out text, in a search for `max_kld`
# A target has a quantized stream of its own if the mean width of its blocks' codes is under this.
OWN_STREAM_BELOW_BITS = 7
TEXT_ONLY = "Vision is left out, so it takes no images."


@dataclass(frozen=True)
class Job:
    name: str
    target: Target
    file: FilePlan
    calibrated: bool  # whether any stage reads the calibration text
    extra_inputs: ExtraInputs | None

    @property
    def format(self) -> Format:
        return FORMATS[self.target.format]

    @property
    def converter(self) -> Converter[Any]:
        return self.format.converter

    @property
    def method(self) -> Method | None:
        """Return the method, or None if the format's exporter quantizes by itself."""
        return method_named(self.target.method)

    @property
    def calibrated_method(self) -> Calibrated | None:
        return self.method.calibrated if self.method and self.calibrated else None

    @property
    def mixes(self) -> bool:
        """Return whether bit allocation chooses the matrices' types."""
        return bool(self.method and (self.file.choices or self.file.ratio))

    @property
    def may_smooth(self) -> bool:
        return bool(self.method and self.method.unsmoothed) and self.target.smoothing is not False

    @property
    def may_have_stream(self) -> bool:
        """Return whether it gets a quantized stream of its own, if its codes are narrow enough."""
        method = self.calibrated_method
        return bool(method and method.feedback) and self.target.effort != "fast"

    @property
    def likely_qtypes(self) -> Mapping[str, QuantType]:
        """Return the matrices' types. If they are yet to be chosen, assume equal bits for all."""
        if not self.file.choices:
            return self.file.qtypes
        # The size for `max_kld` is not known either. It is taken as its range's geometric mean.
        share = sqrt(prod(self.file.size_range)) / self.file.choices.max_bytes
        qtypes: dict[str, QuantType] = {}
        for names, sizes in self.file.choices.options.items():
            misses = {
                qtype: abs(size - share * max(sizes.values())) for qtype, size in sizes.items()
            }
            if nearest := min(misses, key=misses.__getitem__):
                qtypes |= dict.fromkeys(names, nearest)
        return qtypes

    def likely_distilled(self, decoder: Decoder) -> bool:
        """Return whether its codes will be narrow enough for that. A `max_kld` target's may be."""
        target = self.target
        return target.distilled and bool(target.max_kld or can_gain(decoder, self.likely_qtypes))

    def sensitivity_tokens(self, decoder: Decoder) -> int:
        """`effort: fast` takes half as many, unless experts would each see too few."""
        is_halved = self.target.effort == "fast" and not decoder.layers(MoE)
        return SENSITIVITY_TOKENS // 2 if is_halved else SENSITIVITY_TOKENS

    def quant_config(
        self, decoder: Decoder, qtypes: Mapping[str, QuantType], on_lattice: Set[str] = frozenset()
    ) -> QuantConfig:
        """Matrices that are `on_lattice` keep their values, so smoothing must not move them."""
        method, smoothing = self.method, self.target.smoothing
        recovered = (
            () if smoothing else tuple(n for n in sorted(on_lattice) if qtypes.get(n) == LATTICE)
        )
        smoothed = method and not recovered and is_smoothed(method, decoder, qtypes, smoothing)
        rounded = {name: qtype for name, qtype in qtypes.items() if name not in recovered}
        repairs = self.may_have_stream and mean_bits(decoder, rounded) < OWN_STREAM_BELOW_BITS
        return QuantConfig(self.target.method, qtypes, bool(smoothed), repairs, recovered)

    @property
    def vision_bytes(self) -> int:
        return self.file.vision.size if self.file.vision else 0

    def artifact(self, folder: Path) -> Artifact:
        """Locate the target's artifact in `folder`. If pins changed its type, it is named a mix."""
        label = None if self.file.retyped else self.target.named_type
        path = folder / self.format.file_name.format(label or "mixed")
        return Artifact(self.target.format, self.format, path)

    def kld_limit(self, validation: Validation) -> float | None:
        """Return the tightest limit that the recipe puts on the target's KLD."""
        limits = (self.target.max_kld, self.target.kld_limit or validation.max_kld)
        return min(filter(None, limits), default=None)


def plan_job(source: Source, name: str, target: Target, text_given: bool) -> Job:
    decoder, converter = source.decoder, FORMATS[target.format].converter
    if unsupported := converter.unsupported_features(source):
        others = [
            other
            for other, fmt in FORMATS.items()
            if not fmt.converter.unsupported_features(source)
        ]
        raise InputError(
            f"targets.{name}: {target.format} cannot hold this model's {', '.join(unsupported)}. "
            + (f"Choose {' or '.join(others)}." if others else "No format here can.")
        )
    calibrated = needs_text(target, text_given)
    if calibrated and (unknown := uncalibrated_layers(decoder)):
        raise InputError(
            f"targets.{name}: calibration does not reach every matrix of this model's "
            f"{', '.join(unknown)} layers. Give the target a type, and method: {QUICKEST_METHOD}."
        )
    extra_inputs = open_extra_inputs(target, decoder)
    file = converter.plan(source, target, extra_inputs)
    try:
        file = with_pins(file, source, target, converter) if target.tensors else file
    except InputError as error:
        raise InputError(f"targets.{name}.tensors: {error}.") from None
    file = _with_vision(file, source, name, target)
    if _gains_nothing(target, file) and not target.exporter_reads_text(text_given):
        calibrated = False
    if choices := file.choices:
        smallest, largest = choices.min_bytes, choices.max_bytes
        if target.size:
            budget = file.budget or size_bytes(target.size, decoder.parameters)
            if budget < smallest:
                raise InputError(
                    f"targets.{name}.size: {source.name} does not fit in {budget:,} bytes. "
                    f"The smallest possible size is {format_size_up(smallest, decoder.parameters)}."
                )
            file = replace(file, budget=budget)
            smallest = largest = min(budget, largest)
        file = replace(file, size_range=(smallest, largest))
    return Job(name, target, file, calibrated, extra_inputs)


def _with_vision(file: FilePlan, source: Source, name: str, target: Target) -> FilePlan:
    """Add a multimodal source's vision file to the plan, or a warning that says why it has none."""
    try:
        planned = source.vision and FORMATS[target.format].converter.plan_vision(source, target)
    except InputError as error:
        raise InputError(f"targets.{name}.{error}") from None
    if source.vision and isinstance(planned, VisionPlan):
        return replace(file, vision=planned, warnings=(*file.warnings, *source.vision.warnings))
    if source.saved.adapter_unused:
        raise InputError(
            f"targets.{name}: the adapter changes only vision or a value head, which this target "
            "leaves out. Convert its base."
        )
    return replace(file, warnings=(*file.warnings, f"{TEXT_ONLY} {planned}")) if planned else file


def _gains_nothing(target: Target, file: FilePlan) -> bool:
    """Return whether all its types are as fine as Q8_0, where the engine's own noise dominates."""
    if not target.type or target.smoothing or file.ratio:
        return False
    return all(each.bits >= 8 and each.group == DEFAULT_GROUP for each in file.qtypes.values())


def needs_text(target: Target, text_given: bool) -> bool:
    """Return whether the method, the bit allocation or the format reads the calibration text."""
    method = method_named(target.method)
    calibrates = target.quantized and bool(method and method.calibrated)
    return calibrates or not target.type or target.exporter_reads_text(text_given)
