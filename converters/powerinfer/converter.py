"""PowerInfer's answers to the pipelines."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from converters.checkpoint.source import Source
from converters.converter import Companion, Converter, Costs, TextLimits
from converters.errors import InputError
from converters.export.plan import FilePlan
from converters.powerinfer import PowerInferTarget
from converters.powerinfer.chance import chance_warnings
from converters.powerinfer.contents import read_contents
from converters.powerinfer.library import (
    SETTING,
    THRESHOLD_VARIABLE,
    library_path,
    threshold_override,
)
from converters.powerinfer.plan import typed_plan
from converters.powerinfer.predictors import possible_ranks, write_sparse
from converters.powerinfer.published import CONFIG, check_range, predictor_files, read_published
from converters.powerinfer.sparse_pass import sparse_pass
from converters.powerinfer.writer import SparseWriter
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder
from quantizers.model.layers.mlp import MLP
from quantizers.sparse.predictors import LEAST_TOKENS_A_CHANNEL

# For each weight of a gate, while its predictor is trained at the highest rank.
PREDICTING_BYTES = 48


class PowerInferConverter(Converter[PowerInferTarget]):
    features = ("activation relu", "rope.divisors")
    sparse = True
    effective_bits = 5  # skipped neurons lose quality too
    engine_setting = SETTING

    def plan(
        self, source: Source, target: PowerInferTarget, companion: Companion | None
    ) -> FilePlan:
        """Ranks that are still to be chosen, or downloaded, give a range of sizes."""
        decoder, kind = source.decoder, target.type
        if (target.predictor_rank or 0) > decoder.hidden:
            raise InputError(f"predictor_rank is over the hidden size, {decoder.hidden}. Lower it.")
        plan, possible = typed_plan(source, kind), possible_ranks(decoder.hidden, target)
        extremes = [(rank,) * len(decoder.blocks) for rank in sorted({possible[0], possible[-1]})]
        if companion and not companion.absent:
            extremes = [read_published(companion.folder, decoder).ranks]
        writers = [SparseWriter(source, kind, plan.qtypes, ranks) for ranks in extremes]
        sizes = [writer.file_bytes() for writer in writers]
        return replace(
            plan,
            types=writers[-1].types,
            size_range=(sizes[0], sizes[-1]),
            tensor_count=len(writers[-1].names),
            least_tokens=0 if companion else LEAST_TOKENS_A_CHANNEL * decoder.hidden,
        )

    def costs(
        self, decoder: Decoder, target: PowerInferTarget, size: int, calibrated: bool
    ) -> Costs:
        """Its engine maps the file."""
        hidden, ffn = decoder.hidden, decoder.common(MLP, "intermediate")
        kept = 2 * len(decoder.blocks) * hidden * (hidden + ffn)
        return Costs(0, PREDICTING_BYTES * ffn * hidden, cache_disk=kept, streams=1)

    def companion_files(self, present: Collection[str], decoder: Decoder, origin: str) -> list[str]:
        files = predictor_files(present, len(decoder.blocks), origin)
        return [*files, CONFIG] if CONFIG in present else files

    def check_companion(self, companion: Companion, decoder: Decoder) -> None:
        check_range(read_published(companion.folder, decoder))

    def text_limits(self, tokenizer: Tokenizer) -> TextLimits:
        return TextLimits(most_stops=1)

    def engine_inputs(self, building: bool = False) -> tuple[Path | None, object]:
        library, threshold = library_path(), threshold_override()
        if building and threshold is not None:
            raise InputError(
                f"{THRESHOLD_VARIABLE} is set, and a build is judged by its files' own threshold. "
                "Unset it; `quantkiln validate` takes it."
            )
        return library, threshold

    def has_engine(self) -> bool:
        return library_path() is not None

    def notes(self, record: Mapping[str, Any]) -> list[str]:
        """A replaced threshold says nothing of the file's own predictors."""
        if threshold_override() is not None:
            return []
        return chance_warnings(record.get("sparsity", ()), "validation")

    write = staticmethod(write_sparse)
    contents = staticmethod(read_contents)
    simulate = staticmethod(sparse_pass)
