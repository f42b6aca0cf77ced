"""ONNX's answers to the pipelines. Its libraries are imported late, so that refusals come soon."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch

from converters.checkpoint.source import Source
from converters.converter import ROPE_FEATURES, Companion, Converter, Costs, Export, TextLimits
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
from quantizers.model.layers.moe import MoE

QMOE_GROUP_BYTES = 6  # for each group of weights, beyond what the factor on the size covers


class OnnxConverter(Converter[OnnxTarget]):
    features = (
        *("window", "window by block", "rope by block", *ROPE_FEATURES),
        *("qkv_bias", "o_bias", "ffn_bias", "qk_norm", "post_norm"),
        *("activation relu", "activation gelu_pytorch_tanh", "MoE", "raw_routing_weights"),
        *("attention_scale", "score_cap", "residual_scale"),
        *("embedding_scale", "logit_divisor", "logit_cap"),
    )

    def lacks(self, source: Source) -> list[str]:
        """MoE's only gate is SiLU."""
        gates = {layer.activation for layer in source.decoder.layers(MoE)} - {"silu"}
        return [*super().lacks(source), *(f"experts with {gate}" for gate in sorted(gates))]

    def plan(self, source: Source, target: OnnxTarget, companion: Companion | None) -> FilePlan:
        decoder, kind, dml = source.decoder, target.type, target.provider == "dml"
        check_provider(decoder, target.provider)
        plan = integer_plan(decoder, target) if kind and target.quantized else FilePlan({})
        engine = "DirectML" if dml else "onnxruntime-genai"
        plan = with_right_context(plan, decoder, engine, not dml, STALE_CACHE, target.long_context)
        if kind == "fp32" or target.provider != "cpu":
            plan = replace(plan, in_float16=() if kind == "fp32" else tuple(decoder.shapes()))
        if not kind:
            return replace(plan, choices=choices(decoder, target))
        size = file_bytes(decoder, kind, target.provider, plan.qtypes)
        return replace(plan, types=type_names(decoder, kind, plan.qtypes), size_range=(size, size))

    def costs(self, decoder: Decoder, target: OnnxTarget, size: int, calibrated: bool) -> Costs:
        """onnxruntime lays quantized weights out anew, and widens float16 ones."""
        stacks = (shape for name, shape in decoder.matrices().items() if decoder.experts_in(name))
        groups = target.quantized * sum(map(prod, stacks)) // (target.group_size or DEFAULT_GROUP)
        memory = int((3 if target.type == "fp16" else 1.35) * size) + QMOE_GROUP_BYTES * groups
        return Costs(
            memory, cache_dtype=torch.float32 if target.provider == "cpu" else torch.float16
        )

    def write(self, export: Export[OnnxTarget]) -> dict[str, Any]:
        from converters.onnx.writer import write

        source, target = export.source, export.target
        with export.writing() as tensors:
            write(export.folder, source, target, tensors)
            write_onnx_tokenizer(export.folder, source)
        return {"tensors": type_names(source.decoder, target.type or "fp16", export.qtypes)}

    def write_tokenizer(self, folder: Path, source: Source) -> bool:
        write_onnx_tokenizer(folder, source)
        described = {"type": model_type(source), "context_length": source.decoder.context}
        write_json(folder / GENAI_CONFIG, {"model": described | special_ids(source)})
        return True

    def text_limits(self, tokenizer: Tokenizer) -> TextLimits:
        return TextLimits(swallows_after=True)

    def contents(self, path: Path, source: Source) -> Contents:
        from converters.onnx.contents import read_contents

        return read_contents(path, source)
