"""This module writes a first recipe for a model, for `quantkiln init`."""

import json
import os
from pathlib import Path

from converters.errors import InputError
from converters.extras import require
from converters.registry import FORMATS
from converters.sizes import format_size
from pipelines.inputs.model import Model, open_model
from pipelines.planning.jobs import plan_job
from pipelines.planning.tokenizer_check import check_tokenizer
from pipelines.recipe.addresses import hub_address
from pipelines.recipe.naming import file_stem
from pipelines.recipe.sections import SourceSettings

DEFAULT_BPW = 4.8
TEMPLATE = """\
# A recipe for a {family} model of {parameters:,} parameters.
# `quantkiln plan` shows what it will make, and `quantkiln build` makes it.
source:
  path: {path}
{source_keys}
# Each target gets a folder. Give it one of:
#   size: the best mix of types that fits, as 4.5GB, 4.5bpw (bits per weight), or Q4_K_M for GGUF
#   max_kld: the smallest mix that stays this close to the source, as 0.05
#   type: one type, as Q4_K_M for GGUF, or int4 for the others
# `method: rtn` is far quicker than the default, gptq, and loses more.
# `effort: best` takes many times as long, and loses less at few bits.
targets:
{targets}
# Calibration uses a varied built-in text. A text like the model's real inputs does better.
# calibration: {{text: corpus.txt, samples: 64}}

# Each file is scored on its engine, on a built-in text unless you give one.
# validation: {{text: heldout.txt, max_kld: 0.1}}
"""


def write_starter(source: SourceSettings, output: str | None) -> Path:
    model = open_model(source)
    name = file_stem(model.source.name)
    path = Path(os.path.expanduser(output or f"{name}.yaml"))
    # The shell creates an empty file for `init SOURCE > FILE`.
    if path.is_dir() or (path.exists() and path.stat().st_size):
        raise InputError(f"{path} exists. Move it, or choose another --output.")
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Make it, or choose another --output.")
    text = TEMPLATE.format(
        family=model.source.family.name,
        parameters=model.source.decoder.parameters,
        path=_quoted(model.base.path),
        source_keys=_source_keys(model),
        targets=_targets(model),
    )
    path.write_bytes(text.encode())
    return path


def _quoted(address: str) -> str:
    return address if hub_address(address) else json.dumps(address, ensure_ascii=False)


def _source_keys(model: Model) -> str:
    origin, lines = model.origin, []
    if origin.revision:
        lines.append(f'revision: "{origin.revision}"  # keeps later builds on these weights')
    if origin.adapter:
        lines.append(f"adapter: {_quoted(origin.adapter.pinned)}")
    else:
        lines.append("# adapter: my-lora  # a LoRA adapter to merge")
    first, *others = list(model.source.family.templates) or ["template.jinja"]
    alternatives = f"  # or {', '.join(others)}" if others else ""
    lines.append(f"# chat_template: {first}{alternatives}")
    return "".join(f"  {line}\n" for line in lines)


def _targets(model: Model) -> str:
    """Write a target for each format that can hold the model, at a size that it can meet."""
    lines, refusals = [], []
    default_bytes = DEFAULT_BPW * model.source.decoder.parameters / 8
    for name, fmt in FORMATS.items():
        target = fmt.target.model_validate({"format": name, **(fmt.starter or {"max_kld": 1})})
        try:
            min_bytes, _ = plan_job(model.source, name, target, text_given=False).file.size_range
            require("It", *fmt.extras)
            check_tokenizer(model, name)
        except InputError as refusal:
            if not fmt.starter:  # the other formats suit few models, so a refusal is normal
                refusals.append(str(refusal))
                lines.append(f"  # No {name}: {' '.join(str(refusal).split())}\n")
            continue
        size = format_size(int(max(default_bytes, 1.1 * min_bytes))).replace(" ", "")
        keys = ", ".join(f"{k}: {v}" for k, v in (fmt.starter or {"size": size}).items())
        target_name = fmt.starter_name or name
        lines.append(f"  {target_name}: {{format: {name}, {keys}}}  # for {fmt.runs_on}\n")
    if len(refusals) == len(lines):
        raise InputError("\n".join(refusals))
    return "".join(lines)
