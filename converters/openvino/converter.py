"""This module is OpenVINO's `Converter`. It imports openvino late, so that planning stays quick."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from converters import child
from converters.checkpoint.source import Source
from converters.converter import Costs, Export, ExtraInputs, GraphConverter, TextLimits
from converters.export.context import STALE_CACHE, with_right_context
from converters.export.plan import FilePlan, type_names
from converters.export.tokenizer_files import write_tokenizer
from converters.openvino import MODEL_FILE, OpenVinoTarget
from converters.openvino.choices import choices, file_bytes
from converters.openvino.plan import BACKUP, matmul_names, typed_plan, weight_fractions
from converters.readback.contents import Contents
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder
from quantizers.model.layers import MoE

LIBRARY_BYTES = 900_000_000


class OpenVinoConverter(GraphConverter[OpenVinoTarget]):
    def plan(self, source: Source, target: OpenVinoTarget, _: ExtraInputs | None) -> FilePlan:
        decoder, engine = source.decoder, "openvino-genai"
        plan, modules = typed_plan(decoder, target), matmul_names(source, target)
        plan = with_right_context(plan, decoder, engine, True, STALE_CACHE, target.long_context)
        if not target.type:
            return replace(plan, choices=choices(decoder, target, modules))
        backup = {name: BACKUP if qtype.bits == 4 else qtype for name, qtype in plan.qtypes.items()}
        narrow, wide = (file_bytes(decoder, qtypes, modules) for qtypes in (plan.qtypes, backup))
        size = round(target.ratio * narrow + (1 - target.ratio) * wide)
        types = type_names(decoder, target.type, plan.qtypes)
        ratio = (target.ratio, BACKUP) if target.ratio < 1 else None
        return replace(plan, types=types, size_range=(size, size), ratio=ratio)

    def costs(self, decoder: Decoder, target: OpenVinoTarget, size: int, calibrated: bool) -> Costs:
        growth = 1.15
        if decoder.layers(MoE):  # the plugin repacks experts, and may widen float16 to float32
            growth = 1.3 if target.quantized else 4
        if not target.by_nncf:
            return Costs(int(growth * size), LIBRARY_BYTES, staging_disk=size)
        memory = LIBRARY_BYTES + size + (4 * decoder.parameters if calibrated else 0)
        return Costs(int(growth * size), memory, staging_disk=4 * decoder.parameters - size)

    def write(self, export: Export[OpenVinoTarget]) -> dict[str, Any]:
        from converters.openvino.constants import matrix_types
        from converters.openvino.writer import write_configs, write_model

        source, target, path = export.source, export.target, export.folder / MODEL_FILE
        first_path = export.folder / "float" / MODEL_FILE if target.by_nncf else path
        first_path.parent.mkdir(exist_ok=True)
        modules = matmul_names(source, target)
        write_model(first_path, source.decoder, export.tensors, modules, target.quantized)
        self.write_tokenizer(export.folder, source)
        write_configs(export.folder, source)
        if target.by_nncf:  # it compresses the float model into the final one
            sequences = [] if export.sequences is None else export.sequences.tolist()
            child.call("converters.openvino.compress:compress", first_path, path, target, sequences)
            shutil.rmtree(first_path.parent)
        stored = matrix_types(path)
        types = {name: stored[name] for name in source.decoder.matrices()}
        record: dict[str, Any] = {"tensors": types}
        if target.quantized:
            all_layers = target.all_layers or not target.type
            record["shares"] = weight_fractions(source.decoder, types, all_layers)
        if target.awq:  # NNCF's AWQ rescales the layers' inputs too
            record["smoothed"] = True
        return record

    def write_tokenizer(self, folder: Path, source: Source) -> bool:
        write_tokenizer(folder, source, source.tokenizer.to_dict())
        child.call("converters.openvino.tokenizer:write_tokenizer_models", folder)
        return True

    def text_limits(self, tokenizer: Tokenizer) -> TextLimits:
        return TextLimits(len(tokenizer.prefix), supports_lstrip=True, supports_rstrip=True)

    def contents(self, path: Path, source: Source) -> Contents:
        from converters.openvino.contents import read_contents

        return read_contents(path, source)

    def notes(self, record: Mapping[str, Any]) -> Iterator[str]:
        if fractions := record.get("shares"):
            overall, defining = (
                f"{fractions[of]['int4']:.0%} INT4, {fractions[of]['int8']:.0%} INT8"
                for of in ("all", "ratio_defining")
            )
            yield f"{overall} of all parameters; {defining} of the ratio-defining ones"
