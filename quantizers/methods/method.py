"""This is the interface of a quantization method. `layerwise.py` runs methods over a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from quantizers.methods.float_layer import FloatLayer
from quantizers.model.decoder import Decoder
from quantizers.model.forward import Weights
from quantizers.model.layers import MoE
from quantizers.model.state import BlockState
from quantizers.qtypes.qtype import Quantized, QuantType, Stored

# These are the tensors to store. Those that are not quantized may have changed too, by smoothing.
QuantizedLayer = dict[str, Stored]


@dataclass(frozen=True)
class LayerRequest:
    """This is what one target asks of a layer."""

    qtypes: Mapping[str, QuantType]  # by role; the other matrices stay float
    # The target's quantized stream as it enters the layer, if it has one. The method advances it.
    stream: BlockState | None = None


@dataclass(frozen=True)
class Calibrated:
    """This is how a method quantizes with calibration text."""

    # This yields a result for each request in turn, by role. No result may depend on the others.
    quantize_layer: Callable[[FloatLayer, Sequence[LayerRequest]], Iterator[QuantizedLayer]]
    # The last argument is the Hessian of the head's inputs.
    quantize_head: Callable[[Decoder, Weights, QuantType, Tensor], QuantizedLayer]
    # Later columns compensate for a column's error, as in GPTQ. Given a quantized stream, later
    # layers compensate for a layer's too.
    feedback: bool = False


@dataclass(frozen=True)
class Method:
    # This quantizes one matrix alone. The last argument is each column's importance, if known.
    quantize_matrix: Callable[[Tensor, QuantType, Tensor | None], Quantized]
    calibrated: Calibrated | None = None
    unsmoothed: Calibrated | None = None  # the variant of `calibrated` without smoothing


def uncalibrated_layers(decoder: Decoder) -> list[str]:
    """Name the layer kinds that have a matrix whose inputs calibration does not observe."""
    return sorted(
        {
            type(layer).__name__
            for layer in decoder.all_layers
            if not isinstance(layer, MoE)
            if layer.matrices().keys()
            - {*layer.input_projections, layer.output_projection, *layer.tables}
        }
    )
