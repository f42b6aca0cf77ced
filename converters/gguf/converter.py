"""This module is GGUF's `Converter`."""

import re
from contextlib import closing
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import gguf

from converters.checkpoint.source import Source
from converters.converter import Converter, Costs, Export, ExtraInputs, TextLimits
from converters.errors import InputError
from converters.export.context import with_right_context
from converters.export.plan import Choices, FilePlan, VisionPlan, pinned_by, substitutions
from converters.gguf import MMPROJ, GgufTarget, labels, mmproj, publishing, writer
from converters.gguf.architectures import architecture_of
from converters.gguf.blocks import TYPE_NAMES
from converters.gguf.choices import choices
from converters.gguf.contents import read_contents
from converters.gguf.draft import draft_type
from converters.gguf.ollama.modelfile import MODELFILE, modelfile, modelfile_warnings
from converters.gguf.plan import preset_qtypes, preset_types, unsupported_features
from converters.gguf.vocabulary import (
    add_vocabulary,
    model_name,
    pre_tokenizer,
    printed_tokens,
    stop_keys,
)
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder
from quantizers.model.rope import Rope
from quantizers.qtypes.qtype import QuantType

CONTEXT_STEP = 256  # llama.cpp rounds the context that it allocates up to this
LONGROPE_FAULT = (
    "takes longrope's long factors even for short prompts once its context passes the switch"
)
ROUNDED_YARN = "llama.cpp rounds the ends of YaRN's ramp, in any file of this model."
# llama.cpp and its converter treat a token whose string matches this as a special token.
ALWAYS_SPECIAL = re.compile(
    r"<[|｜].*[|｜]>|<fim[-_].*>|▁?<(PRE|SUF|MID|PAD|EOT|REPO|pad|eos|reponame|/s|end_of_turn)>"
    r"|\[(PAD|EOT|EOS)\]"
)


class GgufConverter(Converter[GgufTarget]):
    unsupported_features = staticmethod(unsupported_features)

    def plan(self, source: Source, target: GgufTarget, _: ExtraInputs | None) -> FilePlan:
        decoder, tokenizer = source.decoder, source.tokenizer
        _check_longrope_switch(decoder.global_rope)
        pre_tokenizer(tokenizer)  # these two refuse a tokenizer that GGUF cannot describe
        stop_keys(tokenizer)
        preset = target.type or "f16"
        qtypes = preset_qtypes(source, preset)
        warnings = [*substitutions(preset_types(source, preset)), *modelfile_warnings(tokenizer)]
        if len(tokenizer.prefix) > 1:
            prefix = "".join(map(tokenizer.token_string, tokenizer.prefix))
            warnings.append(f"llama.cpp cannot add {prefix}: outside chat, start prompts with it.")
        draft = draft_type(source, target)
        problem = source.draft.problem if source.draft else "The model has none."
        if target.draft and problem:
            raise InputError(f"draft: true cannot be built. {problem}")
        if source.draft and problem and target.draft is None:
            warnings.append(f"The draft head is left out. {problem}")
        graph = architecture_of(source)
        if graph.rope(decoder) != decoder.global_rope:
            warnings.append(ROUNDED_YARN)
        plan = FilePlan(qtypes, tuple(warnings))
        plan = with_right_context(
            plan, decoder, "llama.cpp", graph.window_period > 0, LONGROPE_FAULT, target.long_context
        )
        if not target.type:
            pinned = {name for key in target.tensors or () for name in pinned_by(decoder, key)}
            offered = choices(source, target.device, pinned, draft)
            budget = (
                _preset_bytes(source, target.size_preset, draft) if target.size_preset else None
            )
            return replace(plan, choices=offered, budget=budget)
        types = writer.matrix_types(decoder, target.type, qtypes)
        size, count = _preset_bytes(source, target.type, draft), writer.tensor_count(source, draft)
        plan = replace(plan, types=types, size_range=(size, size), tensor_count=count)
        return replace(plan, in_float16=()) if target.type in ("f32", "bf16") else plan

    def plan_vision(self, source: Source, target: GgufTarget) -> VisionPlan | str | None:
        assert source.vision
        if target.vision is False:
            return None
        encoder, preset = source.vision.encoder, target.vision or "f16"
        problem = source.vision.problem or (mmproj.unsupported(encoder) if encoder else None)
        if encoder and not problem:
            size = mmproj.file_bytes(source.name, encoder, preset)
            return VisionPlan(f"{MMPROJ}-{preset}.gguf", preset, size)
        if target.vision:
            raise InputError(f"vision: {preset} cannot be built. {problem}")
        return problem

    def type_name(self, qtype: QuantType | None) -> str:
        return TYPE_NAMES[qtype] if qtype else "F16"

    def pin_choices(self, source: Source, target: GgufTarget) -> Choices:
        return choices(source, "cpu", draft=draft_type(source, target))  # `device` is for a mix

    def costs(self, decoder: Decoder, target: GgufTarget, size: int, calibrated: bool) -> Costs:
        # llama.cpp maps the file, but repacks the commonest quantized types in memory.
        # The blocks' tables are only looked up. They are one tensor, which is joined in memory.
        shapes = decoder.matrices()
        tables = size * sum(prod(shapes[name]) for name in decoder.tables()) // decoder.parameters
        return Costs(int(0.85 * (size - tables)) if target.quantized else 0, 3 * tables)

    def write(self, export: Export[GgufTarget]) -> dict[str, Any]:
        source, path = export.source, export.path
        preset = self.label(source, export.target, export.qtypes)
        draft = draft_type(source, export.target)
        types = writer.write(path, source, preset, export.qtypes, export.tensors, draft)
        files = [path.name]
        if source.vision and (vision := export.vision):
            mmproj.write(export.folder / vision.file_name, source.name, source.vision, vision.type)
            files.append(vision.file_name)
        (export.folder / MODELFILE).write_bytes(modelfile(files, source).encode())
        return {"tensors": types, "preset": preset} | ({"draft": draft} if draft else {})

    def write_tokenizer(self, folder: Path, source: Source) -> bool:
        path, architecture = folder / "text.gguf", architecture_of(source).name
        with closing(gguf.GGUFWriter(path, architecture)) as file:
            file.add_name(model_name(source.name, source.tokenizer))
            add_vocabulary(file, source.tokenizer, source.decoder.vocab)
            writer.write_header(file)
        return True

    def text_limits(self, tokenizer: Tokenizer) -> TextLimits:
        return TextLimits(
            supports_rstrip=tokenizer.strips_like_phi3,
            hidden=ALWAYS_SPECIAL,
            printed=printed_tokens(tokenizer),
        )

    label = staticmethod(labels.label)
    contents = staticmethod(read_contents)
    vision_differences = staticmethod(mmproj.differences)
    place = staticmethod(publishing.place)
    extra_files = staticmethod(publishing.extra_files)
    card_values = staticmethod(publishing.card_values)


def _preset_bytes(source: Source, preset: str, draft: str | None) -> int:
    types = writer.matrix_types(source.decoder, preset, preset_qtypes(source, preset))
    return writer.file_bytes(source, types, draft)


def _check_longrope_switch(rope: Rope) -> None:
    if rope.long_divisors and rope.short_context % CONTEXT_STEP:
        raise InputError(
            f"llama.cpp allocates contexts in steps of {CONTEXT_STEP} tokens, so it cannot change "
            f"longrope's factors at {rope.short_context}. Choose another format."
        )
