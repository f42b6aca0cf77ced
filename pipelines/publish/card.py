"""A repository's README.md."""

import re
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from converters.checkpoint.licence import licence_names
from converters.registry import FORMATS
from pipelines.inputs.licence import KEYS
from pipelines.publish.layout import RECORD, Files, Repository, model_name
from pipelines.recipe.addresses import hub_uri
from pipelines.report import advice, method
from pipelines.report.scorecard import as_markdown, markdown_scorecard
from pipelines.store.manifest import Record, SourceRecord

TEMPLATES = Environment(
    loader=PackageLoader("pipelines.publish", "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
METRICS = {"kld": "KL divergence from the source", "perplexity": "Perplexity", "top1": "Top-1"}


def model_card(repository: Repository) -> str:
    manifest = repository.manifest
    source, targets = manifest.source, manifest.targets
    recipe, terms = method.recipe_text(manifest), source.licence
    kinds = {name: FORMATS[record.format] for name, record in targets.items()}
    plain = {name: record.plain() for name, record in targets.items()}
    return TEMPLATES.get_template("card.md").render(
        dict(manifest),
        formats=FORMATS,
        repo=repository.id,
        name=model_name(manifest),
        front_matter=yaml.safe_dump(_front_matter(repository), sort_keys=False),
        scorecard=markdown_scorecard(source.perplexity, targets),
        choices=advice.choices_by_format(targets),
        cards={name: TEMPLATES.from_string(kind.card) for name, kind in kinds.items()},
        card_values={name: kind.converter.card_values(name, plain) for name, kind in kinds.items()},
        recipe=recipe,
        fence="`" * (1 + max(map(len, ["``", *re.findall("`+", recipe)]))),
        conditions=method.conditions(manifest),
        record_file=RECORD,
        credits=dict.fromkeys(each.credit for each in repository.duties if each.credit),
        duties=repository.duties,
        licence_files=licence_names(repository.files),
        model_licence=terms.get("model_license", terms.get("license_name", terms.get("license"))),
        not_run=[name for name, record in targets.items() if not record.engine_ran],
        method=method,
        text=as_markdown,
    )


def _front_matter(repository: Repository) -> dict[str, Any]:
    manifest = repository.manifest
    source, targets = manifest.source, manifest.targets
    formats = list(dict.fromkeys(record.format for record in targets.values()))
    library = FORMATS[formats[0]].library
    return {
        **_lineage(source),
        **_licence(source.licence, repository.files),
        "pipeline_tag": "text-generation",
        **({"library_name": library} if library and len(formats) == 1 else {}),
        "tags": ["quantkiln", *formats, *["conversational"] * source.chats],
        "model-index": [
            {"name": model_name(manifest), "results": [_result(*each) for each in targets.items()]}
        ],
    }


def _lineage(source: SourceRecord) -> dict[str, str]:
    """Only what came from the Hub has a revision."""
    nearest = source.adapter or source
    if nearest.revision:
        return {"base_model": nearest.path, "base_model_relation": "quantized"}
    if source.revision:
        return {"base_model": source.path, "base_model_relation": "finetune"}
    return {}


def _licence(terms: dict[str, str], files: Files) -> dict[str, str]:
    """The Hub takes a link only as an address or as a file beside the card."""
    link = terms.get("license_link", "")
    linked = re.fullmatch(r"https://\S+", link) or link in files
    kept = {key: terms[key] for key in KEYS if key in terms and (linked or key != "license_link")}
    return kept | ({"license": kept["license"].lower()} if "license" in kept else {})


def _result(name: str, record: Record) -> dict[str, Any]:
    text = record.validation.text if record.validation else ""
    on_hub = hub_uri(text)
    return {
        "task": {"type": "text-generation"},
        "dataset": {"name": text, "type": on_hub.id if on_hub else "custom"},
        "metrics": [
            {"type": key, "name": f"{title} ({name})", "value": round(getattr(record, key), 6)}
            for key, title in METRICS.items()
        ],
    }
