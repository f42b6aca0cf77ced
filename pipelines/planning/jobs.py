"""What its format would make of each of a recipe's targets, known before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from converters.checkpoint.source import Source
from converters.converter import Companion, Converter
from converters.errors import InputError
from converters.export.plan import FilePlan
from converters.registry import FORMATS
from converters.sizes import rounded_up, size_bytes
from converters.target import Target
from pipelines.inputs.companions import open_companion
from pipelines.planning.pins import with_pins
from quantizers.methods import QUICKEST_METHOD, method_named
from quantizers.methods.method import Calibrated, Method, uncalibrated_layers
from quantizers.methods.smoothing import is_smoothed
from quantizers.model.decoder import Decoder
from quantizers.model.layers.mlp import MLP
from quantizers.qtypes.qtype import QuantType


@dataclass(frozen=True)
class Job:
    name: str
    target: Target
    file: FilePlan
    calibrated: bool  # whether anything of it goes by the calibration text
    companion: Companion | None

    @property
    def converter(self) -> Converter[Any]:
        return FORMATS[self.target.format].converter

    @property
    def method(self) -> Method | None:
        """None where the format's exporter rounds."""
        return method_named(self.target.method)

    @property
    def calibrated_method(self) -> Calibrated | None:
        return self.method.calibrated if self.method else None

    @property
    def mixes(self) -> bool:
        """Whether we choose the matrices' types from the weights."""
        return bool(self.method and (self.file.choices or self.file.ratio))

    @property
    def may_smooth(self) -> bool:
        return bool(self.method and self.method.unsmoothed) and self.target.smoothing is not False

    def smooths(self, decoder: Decoder, qtypes: Mapping[str, QuantType]) -> bool:
        """Return whether our method smooths this target when its matrices have these types."""
        return bool(
            self.method and is_smoothed(self.method, decoder, qtypes, self.target.smoothing)
        )


def plan_job(source: Source, name: str, target: Target, text_given: bool) -> Job:
    decoder, converter = source.decoder, FORMATS[target.format].converter
    if lacking := converter.lacks(source):
        able = [
            each
            for each, kind in FORMATS.items()
            if not kind.converter.lacks(source)
            if not kind.converter.sparse or decoder.common(MLP, "activation") == "relu"
        ]
        raise InputError(
            f"targets.{name}: {target.format} cannot hold this model's {', '.join(lacking)}. "
            + (f"Choose {' or '.join(able)}." if able else "No format here can.")
        )
    if needs_text(target, text_given) and (unknown := uncalibrated_layers(decoder)):
        raise InputError(
            f"targets.{name}: calibration does not reach every matrix of this model's "
            f"{', '.join(unknown)} layers. Give the target a type, and method: {QUICKEST_METHOD}."
        )
    companion = open_companion(target, decoder)
    file = converter.plan(source, target, companion)
    try:
        file = with_pins(file, source, target, converter) if target.tensors else file
    except InputError as error:
        raise InputError(f"targets.{name}.tensors: {error}.") from None
    if choices := file.choices:
        least, most = choices.least_bytes, choices.most_bytes
        if target.size and (allowed := size_bytes(target.size, decoder.parameters)) < least:
            raise InputError(
                f"targets.{name}.size: {source.name} does not fit in {allowed:,} bytes. "
                f"The smallest possible size is {rounded_up(least, decoder.parameters)}."
            )
        file = replace(file, size_range=(min(allowed, most),) * 2 if target.size else (least, most))
    return Job(name, target, file, needs_text(target, text_given), companion)


def needs_text(target: Target, text_given: bool) -> bool:
    method = method_named(target.method)
    rounds_by_text = target.quantized and bool(method and method.calibrated)
    return rounds_by_text or not target.type or target.exporter_reads_text(text_given)
