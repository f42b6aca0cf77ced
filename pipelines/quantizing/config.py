"""This module says how a target is quantized, in the terms that the cache keys it by."""

from collections.abc import Mapping
from dataclasses import dataclass

from quantizers.methods import method_named
from quantizers.methods.method import Calibrated
from quantizers.qtypes.qtype import QuantType


@dataclass(frozen=True)
class QuantConfig:
    """This is all that the quantization stage knows of a target."""

    method: str
    qtypes: Mapping[str, QuantType]  # the other tensors stay float
    smoothed: bool
    own_stream: bool = False  # it has a quantized stream, so layers repair earlier layers' errors
    recovered: tuple[str, ...] = ()  # these lie on their type's lattice, so no method rounds them

    @property
    def calibrated(self) -> Calibrated | None:
        rounds = len(self.qtypes) > len(self.recovered)
        if not (rounds and (method := method_named(self.method))):
            return None
        return method.calibrated if self.smoothed else method.unsmoothed or method.calibrated
