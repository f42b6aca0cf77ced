"""`quantkiln init`: a first recipe for a model."""

import json
import os
from pathlib import Path

from converters.errors import InputError
from converters.extras import require
from converters.registry import FORMATS
from converters.sizes import spelled
from pipelines.inputs.model import Model, open_model
from pipelines.planning.jobs import plan_job
from pipelines.planning.tokenizer_trial import try_tokenizer
from pipelines.recipe.addresses import hub_address
from pipelines.recipe.naming import file_stem
from pipelines.recipe.sections import SourceSettings

USUAL_BITS = 4.8
TEMPLATE = """\
# A recipe for a {family} model of {parameters:,} parameters.
# `quantkiln plan` shows what it will make, and `quantkiln build` makes it.
source:
  path: {path}
{source_keys}
# Each target gets a folder. Give it one of:
#   size: the best mix of types that fits, as 4.5GB or 4.5bpw (bits per weight)
#   max_kld: the smallest mix that stays this close to the source, as 0.05
#   type: one type, as Q4_K_M for GGUF, or int4 for the others
# `method: rtn` is far quicker than the default, gptq, and loses more.
# `effort: best` takes over twice as long, and loses less at two bits.
targets:
{targets}
# A varied text is built in for calibration. One like that which the model will meet does better.
# calibration: {{text: corpus.txt, samples: 64}}

# Each file is scored on its engine, on a built-in text unless you give one.
# validation: {{text: heldout.txt, max_kld: 0.1}}
"""


def write_starter(source: SourceSettings, output: str | None) -> Path:
    model = open_model(source)
    name = file_stem(model.source.name)
    path = Path(os.path.expanduser(output or f"{name}.yaml"))
    # The shell makes an empty one for `init SOURCE > FILE`.
    if path.is_dir() or (path.exists() and path.stat().st_size):
        raise InputError(f"{path} exists. Move it, or choose another --output.")
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Make it, or choose another --output.")
    decoder = model.source.decoder
    text = TEMPLATE.format(
        family=model.source.family.name,
        parameters=decoder.parameters,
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
    lines.append(f"# chat_template: {first}" + f"  # or {', '.join(others)}" * bool(others))
    return "".join(f"  {line}\n" for line in lines)


def _targets(model: Model) -> str:
    """One for each format that can hold the model, at a size that it can meet."""
    lines, refusals, parameters = [], [], model.source.decoder.parameters
    for name, kind in FORMATS.items():
        target = kind.target.model_validate({"format": name, **(kind.starter or {"max_kld": 1})})
        try:
            least, _ = plan_job(model.source, name, target, text_given=False).file.size_range
            require("It", *kind.extras)
            try_tokenizer(model, name)
        except InputError as refusal:
            if not kind.starter:  # the others are for few models
                refusals.append(str(refusal))
                lines.append(f"  # No {name}: {' '.join(str(refusal).split())}\n")
            continue
        size = spelled(int(max(USUAL_BITS * parameters / 8, 1.1 * least))).replace(" ", "")
        keys = ", ".join(f"{k}: {v}" for k, v in (kind.starter or {"size": size}).items())
        called = "sparse" if kind.converter.sparse else name
        lines.append(f"  {called}: {{format: {name}, {keys}}}  # for {kind.runs_on}\n")
    if len(refusals) == len(lines):
        raise InputError("\n".join(refusals))
    return "".join(lines)
