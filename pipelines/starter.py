"""`quantkiln init`: a first recipe for a model."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from converters.errors import InputError
from converters.powerinfer import plan as powerinfer_plan
from pipelines.addresses import hub_address
from pipelines.model import Model, open_model
from pipelines.recipe import Recipe, Source
from pipelines.report.method import ENGINES
from pipelines.sizes import spelled
from pipelines.targets import plan_target, target_ladder
from pipelines.tokenizer_trial import try_tokenizer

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
targets:
{targets}
# The model writes its own calibration text, unless you give one like that which it will meet.
# calibration: {{text: corpus.txt, samples: 64}}

# Each file is scored on its engine, on a built-in text unless you give one.
# validation: {{text: heldout.txt, max_kld: 0.1}}
"""


def write_starter(source: Source, output: str | None) -> Path:
    model = open_model(source)
    name = re.sub(r"[^\w.-]+", "-", model.source.name).lower().strip("-.") or "recipe"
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
        targets=_targets(model, source),
    )
    path.write_bytes(text.encode())
    return path


def _quoted(address: str) -> str:
    return address if hub_address(address) else json.dumps(address, ensure_ascii=False)


def _source_keys(model: Model) -> str:
    base, adapter, family = model.base, model.adapter, model.source.family
    lines = [f'revision: "{base.revision}"  # keeps later builds on these weights'] * bool(
        base.revision
    )
    if adapter:
        address = "@".join(filter(None, (adapter.path, adapter.revision)))
        lines.append(f"adapter: {_quoted(address)}")
    else:
        lines.append("# adapter: my-lora  # a LoRA adapter to merge")
    names = list(family.templates) or ["template.jinja"]
    lines.append(
        f"# chat_template: {names[0]}" + f"  # or {', '.join(names[1:])}" * bool(names[1:])
    )
    return "".join(f"  {line}\n" for line in lines)


def _targets(model: Model, source: Source) -> str:
    """One for each format that can hold the model, at a size that it can meet."""
    wanted = {kind: {"format": kind, "max_kld": 1} for kind in ENGINES if kind != "powerinfer"}
    recipe, lines, refusals = Recipe.model_validate({"source": source, "targets": wanted}), [], []
    for kind, target in recipe.targets.items():
        try:
            plan_target(model.source, target)
            ladder = target_ladder(model.source, kind, target)
            try_tokenizer(model, kind)
        except InputError as refusal:
            refusals.append(str(refusal))
            lines.append(f"  # No {kind}: {' '.join(str(refusal).split())}\n")
            continue
        assert ladder
        size = max(USUAL_BITS * model.source.decoder.parameters / 8, 1.1 * ladder.least_bytes)
        size_text = spelled(int(size)).replace(" ", "")
        lines.append(f"  {kind}: {{format: {kind}, size: {size_text}}}  # for {ENGINES[kind]}\n")
    with suppress(InputError):
        powerinfer_plan.plan(model.source, "Q4_0")
        lines.append("  sparse: {format: powerinfer, type: Q4_0}  # for PowerInfer\n")
    if len(refusals) == len(lines):
        raise InputError("\n".join(refusals))
    return "".join(lines)
