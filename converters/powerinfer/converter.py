"""This module is PowerInfer's `Converter`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from converters.checkpoint.source import Source
from converters.converter import Converter, Costs, ExtraInputs, TextLimits
from converters.errors import InputError
from converters.export.plan import FilePlan
from converters.export.tensors import as_float
from converters.powerinfer import PowerInferTarget, library, predictors
from converters.powerinfer.contents import read_contents
from converters.powerinfer.imported import CONFIG, predictor_files, read_imported
from converters.powerinfer.library import THRESHOLD_VARIABLE, library_path, threshold_override
from converters.powerinfer.plan import typed_plan
from converters.powerinfer.sparse_pass import sparse_pass
from converters.powerinfer.writer import SparseWriter
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP
from quantizers.sparse.predictors import MIN_TOKENS_PER_CHANNEL

# Training a predictor at the highest rank takes this many bytes for each weight of the gate.
TRAINING_BYTES = 48


class PowerInferConverter(Converter[PowerInferTarget]):
    features = ("activation relu", "rope.divisors")
    effective_bits = 5  # skipped neurons lose quality too
    score_keys = ("sparsity", "sparse_pass_perplexity")
    engine_setting = library.SETTING

    def unsupported_features(self, source: Source) -> list[str]:
        # SiLU is the default activation, and so is not listed as a feature.
        silu = any(layer.activation == "silu" for layer in source.decoder.layers(MLP))
        return super().unsupported_features(source) + (
            ["SiLU (the engine always computes ReLU)"] if silu else []
        )

    def plan(self, source: Source, target: PowerInferTarget, given: ExtraInputs | None) -> FilePlan:
        """Plan the file. Its size is a range until the predictors' ranks are known."""
        decoder, type_name = source.decoder, target.type
        if (target.predictor_rank or 0) > decoder.hidden:
            raise InputError(f"predictor_rank is over the hidden size, {decoder.hidden}. Lower it.")
        plan = typed_plan(source, type_name)
        possible = predictors.possible_ranks(decoder.hidden, target)
        extremes = [(rank,) * len(decoder.blocks) for rank in sorted({possible[0], possible[-1]})]
        if given and not given.missing:
            extremes = [tuple(len(b["fc1"]) for b in read_imported(given.folder, decoder).blocks)]
        writers = [SparseWriter(source, type_name, plan.qtypes, ranks) for ranks in extremes]
        sizes = [writer.file_bytes() for writer in writers]
        return replace(
            plan,
            types=writers[-1].types,
            size_range=(sizes[0], sizes[-1]),
            tensor_count=len(writers[-1].names),
            min_tokens=0 if given else MIN_TOKENS_PER_CHANNEL * decoder.hidden,
        )

    def costs(self, decoder: Decoder, _: PowerInferTarget, size: int, calibrated: bool) -> Costs:
        hidden, ffn = decoder.hidden, decoder.common(MLP, "intermediate")
        cached = 2 * len(decoder.blocks) * hidden * (hidden + ffn)
        # The engine maps the file, so the weights take no memory there.
        return Costs(0, TRAINING_BYTES * ffn * hidden, cache_disk=cached, streams=1, simulated=True)

    def select_extra_inputs(self, names: Collection[str], decoder: Decoder, path: str) -> list[str]:
        files = predictor_files(names, len(decoder.blocks), path)
        return [*files, CONFIG] if CONFIG in names else files

    def check_extra_inputs(self, extra_inputs: ExtraInputs, decoder: Decoder) -> None:
        for index, block in enumerate(read_imported(extra_inputs.folder, decoder).blocks):
            for role, tensor in block.items():  # `as_float` refuses values that overflow
                as_float(f"{index}.{role} of the predictors", tensor, torch.float16)

    def text_limits(self, tokenizer: Tokenizer) -> TextLimits:
        return TextLimits(max_stops=1)

    def engine_inputs(self, building: bool = False) -> tuple[Path | None, object]:
        path, threshold = library_path(), threshold_override()
        if building and threshold is not None:
            raise InputError(
                f"{THRESHOLD_VARIABLE} is set, and a build is judged by its files' own threshold. "
                "Unset it; `quantkiln validate` takes it."
            )
        return path, threshold

    def has_engine(self) -> bool:
        return library_path() is not None

    def notes(self, record: Mapping[str, Any]) -> Iterator[str]:
        if not (blocks := record.get("sparsity")):
            return
        if threshold_override() is None:  # another threshold says nothing of the file's predictors
            yield from predictors.chance_warnings(blocks, "validation")
        firing = 1 - fmean(block["sparsity"] for block in blocks)
        picked = 1 - fmean(block["predicted_sparsity"] for block in blocks)
        recall = min(block["recall"] for block in blocks)
        yield f"{firing:.1%} of neurons fire, {picked:.1%} are computed; least recall {recall:.1%}"

    def details(self, record: Mapping[str, Any]) -> list[tuple[str, str]]:
        line = "sparsity {sparsity:.1%}, predicted {predicted_sparsity:.1%}, recall {recall:.1%}"
        return [(f"block {i}", line.format(**b)) for i, b in enumerate(record.get("sparsity", ()))]

    run_stage = staticmethod(predictors.compute_predictors)
    write = staticmethod(predictors.write_files)
    contents = staticmethod(read_contents)
    simulate = staticmethod(sparse_pass)
