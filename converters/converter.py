"""This module defines `Converter`, through which the pipelines plan, write and read a format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from converters.checkpoint.source import Source
from converters.checkpoint.vision import Vision
from converters.export.plan import Choices, FilePlan, VisionPlan, qtype_name
from converters.readback.contents import Contents
from converters.target import Target
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder
from quantizers.model.features import features
from quantizers.model.forward import Allocate, Tick
from quantizers.model.layers import Attention, MoE
from quantizers.qtypes.qtype import QuantType, Tensors

TargetT = TypeVar("TargetT", bound=Target)
StageResult = dict[str, Tensor]  # what a format's own stage computes for one block
Progress = Callable[[str, int | None], AbstractContextManager[Tick]]
Content = Path | bytes
GRAPH_FEATURES = """
    window, window by block, rope by block, rope.interleaved, rope.divisors, rope.yarn,
    rope.long_divisors, rope.short_context, rope.amplitude, qkv_bias, o_bias, ffn_bias, qk_norm,
    post_norm, activation relu, activation gelu_pytorch_tanh, MoE, raw_routing_weights,
    attention_scale, score_cap, residual_scale, embedding_scale, logit_divisor, logit_cap,
    head_size by block, kv_heads by block, v_norm, k_eq_v, k_eq_v by block, output_scale,
    output_scale by block, temperature, GatedDeltaNet, GatedDeltaNet by block, output_gate,
    shared_expert
"""


@dataclass(frozen=True)
class ExtraInputs:
    """These are the input files that a target names in addition to the source."""

    path: str  # a folder, or a Hub id
    revision: str | None  # the commit, on the Hub
    folder: Path
    files: tuple[str, ...]

    @property
    def missing(self) -> list[str]:
        return [name for name in self.files if not (self.folder / name).is_file()]


@dataclass(frozen=True)
class Costs:
    """These are the bytes of memory and disk that a format needs, beyond what any target does."""

    engine_memory: int  # for the weights
    writing_memory: int = 0
    staging_disk: int = 0  # beside the output, while it is written
    cache_disk: int = 0
    streams: int = 0  # residual streams of the calibration text that its own stage holds
    cache_dtype: torch.dtype = torch.float16  # of the engine's KV cache
    simulated: bool = False  # validation runs `simulate`, which takes more memory than the engine


@dataclass(frozen=True)
class Export(Generic[TargetT]):
    """This is all that a writer gets."""

    target: TargetT
    folder: Path
    path: Path  # of the artifact: a file in `folder`, or the folder itself
    source: Source  # with the context that the artifact declares
    qtypes: Mapping[str, QuantType]
    tensors: Tensors  # reads one at a time, so that the model is never in memory as a whole
    sequences: Tensor | None  # the calibration text
    extra_inputs: ExtraInputs | None
    device: torch.device  # for the format's own stage
    stage_results: Sequence[StageResult] = ()
    vision: VisionPlan | None = None


@dataclass(frozen=True)
class TextLimits:
    """These are the limits of an engine's tokenizer, which hold however correct the file is."""

    max_prefix: int = 1  # tokens that it can add before a prompt, such as BOS
    max_stops: int | None = None
    supports_lstrip: bool = False  # whether it honours a special token's `lstrip`
    supports_rstrip: bool = False  # whether it honours a special token's `rstrip`
    hidden: re.Pattern[str] | None = None  # token strings that it always treats as special
    printed: Collection[str] = ()  # special tokens that it prints


@dataclass(frozen=True)
class Simulation:
    """This is the result of running a file in PyTorch, in the way that its engine would."""

    engine: dict[str, Any]  # the manifest's `engine` entry, used where the engine is absent
    states: Tensor  # the head's inputs
    head: Tensor
    scores: dict[str, Any]  # further keys for the manifest
    perplexity_key: str  # the manifest's key for its perplexity, where the engine also ran


@dataclass(frozen=True)
class Publication:
    """This is one target that is about to be uploaded to a repository."""

    name: str
    folder: Path
    records: Mapping[str, Mapping[str, Any]]  # of all the repository's targets, as JSON
    model_name: str
    split_size: int
    staging: Path
    step: Progress


@dataclass(frozen=True)
class Placement:
    """These are a target's files, by their paths in a repository."""

    path: str  # of the artifact
    files: dict[str, Path]
    extra: dict[str, Content] = field(default_factory=dict)  # files that its record does not list


class Converter(ABC, Generic[TargetT]):
    features: Collection[str] = ()  # of blocks; a model with any other is refused
    effective_bits = 32  # the default KLD limit counts no matrix as wider than this
    score_keys: Collection[str] = ()  # the keys that `simulate` may add to a record
    engine_setting: str | None = None  # the environment variable that names a build of the engine

    def unsupported_features(self, source: Source) -> list[str]:
        """List the model's features that the format cannot hold, whatever the target."""
        return sorted(features(source.decoder).difference(self.features))

    @abstractmethod
    def plan(self, source: Source, target: TargetT, extra_inputs: ExtraInputs | None) -> FilePlan:
        """Plan the files from headers alone, or refuse a model that the format cannot hold."""

    @abstractmethod
    def write(self, export: Export[TargetT]) -> dict[str, Any]:
        """Write the files. Return keys for the target's record: `tensors`, and any of its own."""

    @abstractmethod
    def contents(self, path: Path, source: Source) -> Contents:
        """Read back an artifact, which any tool may have made."""

    def plan_vision(self, source: Source, target: TargetT) -> VisionPlan | str | None:
        """Plan a multimodal source's vision file, or say why there can be none.

        Return None if the target turns vision off. `write` writes the file.
        """
        return "Only GGUF has it."

    def vision_differences(self, path: Path, vision: Vision) -> Iterator[str]:
        """Read back one of `Format.vision_files`, and name all that is not as in the source."""
        raise NotImplementedError

    def run_stage(
        self, export: Export[TargetT], allocate: Allocate, done: Sequence[StageResult]
    ) -> Iterator[StageResult]:
        """Run the format's own stage between quantization and writing, if `Format.stage` is set.

        Yield a result for each block after those that are `done`. The build caches them, and gives
        them to `write` as `export.stage_results`.
        """
        raise NotImplementedError

    def type_name(self, qtype: QuantType | None) -> str:
        return qtype_name(qtype) if qtype else "fp16"

    def label(self, source: Source, target: TargetT, qtypes: Mapping[str, QuantType]) -> str | None:
        """Return the type that names a file with these qtypes, where the format names one."""
        return target.type

    def pin_choices(self, source: Source, target: TargetT) -> Choices | None:
        """Return the types to which `tensors` may pin the matrices of a target with a `type`."""
        any_mix = target.model_copy(update={"type": None, "max_kld": 1.0})
        return self.plan(source, any_mix, None).choices

    def costs(self, decoder: Decoder, target: TargetT, size: int, calibrated: bool) -> Costs:
        return Costs(size)

    def select_extra_inputs(self, names: Collection[str], decoder: Decoder, path: str) -> list[str]:
        """Choose the files that a target needs from the `names` in the folder or Hub id `path`."""
        return []

    def check_extra_inputs(self, extra_inputs: ExtraInputs, decoder: Decoder) -> None:
        """Refuse extra input files whose values cannot be used."""

    def write_tokenizer(self, folder: Path, source: Source) -> bool:
        """Write only the tokenizer. Return False if the engine cannot load one without weights."""
        return False

    def text_limits(self, tokenizer: Tokenizer) -> TextLimits:
        return TextLimits()

    def engine_inputs(self, building: bool = False) -> tuple[Path | None, object]:
        """Check and return the user's own build of the engine, if any, and its settings."""
        return None, None

    def has_engine(self) -> bool:
        """Return whether the engine can run here. If it cannot, `simulate` takes its place."""
        return True

    def simulate(self, path: Path, sequences: Tensor) -> Simulation | None:
        """Run a file in PyTorch, if its engine computes something other than our decoder does."""
        return None

    def notes(self, record: Mapping[str, Any]) -> Iterable[str]:
        """Return sentences about a target, for the scorecard."""
        return ()

    def details(self, record: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
        """Return labelled lines about a target, for the report."""
        return ()

    def place(self, publication: Publication) -> Placement:
        """Lay a target out in a repository: at its root if it is alone, and else in a subfolder."""
        name, record = publication.name, publication.records[publication.name]
        prefix = f"{name}/" if len(publication.records) > 1 else ""
        files = {prefix + file: publication.folder / file for file in record["files"]}
        return Placement((prefix + record["path"].partition("/")[2]).rstrip("/") or ".", files)

    def extra_files(self, record: Mapping[str, Any], published: Collection[str]) -> list[str]:
        """Name what `place` put beside a target, given all that we published in its repository."""
        return []

    def card_values(self, name: str, records: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Return extra values for the format's part of the model card, which reads `values`."""
        return {}


class GraphConverter(Converter[TargetT]):
    """This is the base for formats in which we write the model's graph ourselves."""

    features = tuple(name.strip() for name in GRAPH_FEATURES.split(","))

    def unsupported_features(self, source: Source) -> list[str]:
        # The engines' fused MoE kernels have only the SiLU gate.
        gates = {layer.activation for layer in source.decoder.layers(MoE)} - {"silu"}
        return [
            *super().unsupported_features(source),
            *([] if source.decoder.layers(Attention) else ["lack of attention"]),
            *(f"experts with {gate}" for gate in sorted(gates)),
        ]
