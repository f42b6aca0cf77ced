"""This module is the quantization stage.

Results are cached by quantization type and not by target, so targets of any format can share them.
"""

from torch import Tensor

from pipelines.progress import step
from pipelines.quantizing.blocks import HEAD_HESSIAN, quantize_blocks
from pipelines.quantizing.config import QuantConfig
from pipelines.quantizing.model import FloatModel
from pipelines.store.cached_tensors import Part, cached_tensors
from quantizers.methods import method_named
from quantizers.qtypes.lattice import recover
from quantizers.qtypes.packing import flattened, unflattened
from quantizers.qtypes.qtype import Stored, Tensors


def quantize(model: FloatModel, config: QuantConfig, sequences: Tensor | None) -> Tensors:
    """Quantize the model, and return a function that reads one tensor of the result at a time."""
    method, qtypes = method_named(config.method), config.qtypes
    if not method or not qtypes:
        return model.weight
    stored = Part()
    if config.calibrated and sequences is not None:
        (stored,) = quantize_blocks(model, [config], sequences)
        stored |= _quantize_head(model, config, sequences, stored[HEAD_HESSIAN])

    def read_tensor(name: str) -> Stored:
        if name not in qtypes:
            return stored[name] if name in stored else model.weight(name)
        if name in config.recovered:
            return recover(model.weight(name))
        if f"{name}:scales" in stored:
            return unflattened(stored, name, qtypes[name])
        # The method is not calibrated, or this is an untied embedding, which has no inputs.
        return method.quantize_matrix(model.weight(name), qtypes[name], None)

    return read_tensor


def _quantize_head(
    model: FloatModel, config: QuantConfig, sequences: Tensor, hessian: Tensor
) -> Part:
    """The head is calibrated on the float stream, so all targets that give it one type share it."""
    method, qtype = config.calibrated, config.qtypes.get(model.decoder.head)
    if not (method and qtype) or model.decoder.head in config.recovered:
        return {}

    def compute() -> Part:
        with step(f"Quantizing the head with {config.method}"):
            inputs = model.decoder, model.on_device, qtype, hessian.to(model.device)
            return flattened(method.quantize_head(*inputs))

    inputs = (model.cache_key, config.method, config.smoothed, qtype, sequences)
    return cached_tensors(model.cache, "head", inputs, compute)
