"""This module is ONNX's `Converter`. It imports onnx late, so that planning stays quick."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch

from converters.checkpoint.source import Source
from converters.converter import Costs, Export, ExtraInputs, GraphConverter, TextLimits
from converters.export.context import STALE_CACHE, with_right_context
from converters.export.plan import FilePlan, type_names
from converters.export.tokenizer_files import special_ids, write_json
from converters.onnx import GENAI_CONFIG, OnnxTarget
from converters.onnx.choices import choices, file_bytes
from converters.onnx.plan import check_provider, integer_plan, model_type
from converters.onnx.tokenizer import write_onnx_tokenizer
from converters.readback.contents import Contents
from converters.target import DEFAULT_GROUP
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder

QMOE_GROUP_BYTES = 6  # for each group of weights, beyond what the factor on the size covers


class OnnxConverter(GraphConverter[OnnxTarget]):
    def plan(self, source: Source, target: OnnxTarget, _: ExtraInputs | None) -> FilePlan:
        decoder, dml = source.decoder, target.provider == "dml"
        check_provider(decoder, target.provider)
        plan = integer_plan(decoder, target) if target.type and target.quantized else FilePlan({})
        engine = "DirectML" if dml else "onnxruntime-genai"
        plan = with_right_context(plan, decoder, engine, not dml, STALE_CACHE, target.long_context)
        if target.type == "fp32":
            plan = replace(plan, in_float16=())
        elif target.provider != "cpu":  # a GPU's graph keeps every tensor in float16
            plan = replace(plan, in_float16=tuple(decoder.shapes()))
        if not target.type:
            return replace(plan, choices=choices(decoder, target))
        size = file_bytes(decoder, target.type, target.provider, plan.qtypes)
        types = type_names(decoder, target.type, plan.qtypes)
        return replace(plan, types=types, size_range=(size, size))

    def costs(self, decoder: Decoder, target: OnnxTarget, size: int, calibrated: bool) -> Costs:
        # onnxruntime repacks quantized weights, and widens float16 ones to float32.
        stacks = (shape for name, shape in decoder.matrices().items() if decoder.experts_in(name))
        expert_weights = sum(map(prod, stacks)) if target.quantized else 0
        groups = expert_weights // (target.group_size or DEFAULT_GROUP)
        memory = int((3 if target.type == "fp16" else 1.35) * size) + QMOE_GROUP_BYTES * groups
        cache_dtype = torch.float32 if target.provider == "cpu" else torch.float16
        return Costs(memory, cache_dtype=cache_dtype)

    def write(self, export: Export[OnnxTarget]) -> dict[str, Any]:
        from converters.onnx.writer import write

        source, target = export.source, export.target
        write(export.folder, source, target, export.tensors)
        write_onnx_tokenizer(export.folder, source)
        return {"tensors": type_names(source.decoder, target.type or "fp16", export.qtypes)}

    def write_tokenizer(self, folder: Path, source: Source) -> bool:
        write_onnx_tokenizer(folder, source)
        model = {"type": model_type(source), "context_length": source.decoder.context}
        write_json(folder / GENAI_CONFIG, {"model": model | special_ids(source)})
        return True

    def text_limits(self, tokenizer: Tokenizer) -> TextLimits:
        return TextLimits(supports_rstrip=True)

    def contents(self, path: Path, source: Source) -> Contents:
        from converters.onnx.contents import read_contents

        return read_contents(path, source)
