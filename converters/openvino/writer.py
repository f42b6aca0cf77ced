"""Write the folder that openvino-genai loads."""

from pathlib import Path

import openvino as ov

from converters.checkpoint.generation_config import to_generation_config
from converters.checkpoint.source import Source
from converters.export.model_config import model_config
from converters.export.modules import Modules
from converters.export.tokenizer_files import special_ids, write_json
from converters.openvino.graph import decoder_model
from converters.openvino.weights import mark_decompression, spill_file
from quantizers.model.decoder import Decoder
from quantizers.qtypes.qtype import Tensors


def write_model(
    path: Path, decoder: Decoder, tensors: Tensors, modules: Modules, compressed: bool
) -> None:
    with spill_file(path.parent, capacity=2 * decoder.parameters + (1 << 20)) as spill:
        model = decoder_model(decoder, tensors, spill, modules)
        _number_nodes(model)
        # GPUs compute in float16, which the largest activations would overflow.
        model.set_rt_info("8.0", ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
        if not compressed:
            model.set_rt_info("f16", ["runtime_options", "KV_CACHE_PRECISION"])
        try:
            ov.save_model(model, path, compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(f"{path}: {str(error).strip().splitlines()[-1]}") from None
    mark_decompression(path)


def _number_nodes(model: ov.Model) -> None:
    """Rename the unnamed nodes, so that one model always gets the same bytes.

    OpenVINO's own names come from a counter that runs through the whole process.
    """
    for index, node in enumerate(model.get_ordered_ops()):
        if node.get_friendly_name() == node.get_name():
            node.set_friendly_name(f"{node.get_type_name()}_{index}")
        if node.get_type_name() == "Loop":
            _number_nodes(node.get_function())


def write_configs(folder: Path, source: Source) -> None:
    generation = special_ids(source) | to_generation_config(source.sampling)
    if source.decoder.context == source.decoder.global_rope.short_context:
        generation["max_length"] = source.decoder.context  # openvino-genai reads no other limit
    write_json(folder / "generation_config.json", generation)
    write_json(folder / "config.json", model_config(source))
