"""A repository's README.md."""

import posixpath
import re
from collections import Counter
from math import ceil
from typing import Any
from urllib.parse import quote

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from converters.checkpoint.licence import licence_names
from converters.registry import FORMATS
from converters.sizes import spelled
from pipelines.inputs.licence import KEYS, as_identifier
from pipelines.inputs.readme import is_boilerplate
from pipelines.publishing.layout import RECORD, Files, Repository, model_name
from pipelines.recipe.addresses import hub_uri
from pipelines.report import advice, method
from pipelines.report.scorecard import as_markdown, markdown_scorecard
from pipelines.store.manifest import Record, SourceRecord

TEMPLATES = Environment(
    loader=PackageLoader("pipelines.publishing", "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
HUB = "https://huggingface.co"
METRICS = {"kld": "KL divergence from the source", "perplexity": "Perplexity", "top1": "Top-1"}


def model_card(repository: Repository) -> str:
    manifest = repository.manifest
    source, targets = manifest.source, manifest.targets
    recipe, terms = method.recipe_text(manifest), source.licence
    kinds = {name: FORMATS[record.format] for name, record in targets.items()}
    plain = {name: record.plain() for name, record in targets.items()}
    choices = advice.choices_by_engine(targets)
    better = {name: other for each in choices.values() for name, other in each.outdone.items()}
    paragraphs = filter(None, source.description.split("\n\n"))
    return TEMPLATES.get_template("card.md").render(
        dict(manifest),
        formats=FORMATS,
        repo=repository.id,
        name=model_name(manifest),
        front_matter=yaml.safe_dump(_front_matter(repository), sort_keys=False),
        scorecard=markdown_scorecard(source, targets),
        downloads={n: _download(repository.id, r, better.get(n)) for n, r in targets.items()},
        qualities=advice.QUALITIES,
        paragraphs=[_quoted(text) for text in paragraphs if not is_boilerplate(text)],
        tasks_sentence=method.tasks_sentence(manifest.recipe),
        choices=choices,
        smoothed=[name for name, record in targets.items() if record.smoothed],
        type_counts=_type_counts,
        cards={name: TEMPLATES.from_string(kind.card) for name, kind in kinds.items()},
        card_values={name: kind.converter.card_values(name, plain) for name, kind in kinds.items()},
        recipe=recipe,
        fence=_fence,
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


def _fence(text: str) -> str:
    return "`" * (1 + max(map(len, ["``", *re.findall("`+", text)])))


def _quoted(text: str) -> str:
    """At the start of a line, further characters make markup."""
    return "> " + re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", as_markdown(text))


def _type_counts(record: Record) -> str:
    counts = Counter(record.tensors.values()).most_common()
    return ", ".join(f"{count} × {kind}" for kind, count in counts)


def _download(repo: str, record: Record, better: str | None) -> dict[str, str]:
    """A target of several files is linked by their folder."""
    folder = posixpath.commonpath(map(posixpath.dirname, record.files))
    place = f"tree/main/{folder}" if len(record.files) > 1 else f"blob/main/{record.path}"
    return {
        "link": f"{HUB}/{repo}/{quote(place).rstrip('/')}",
        "engine": advice.runs_on(record),
        "size": spelled(record.weight_bytes or 0),
        "memory": f"{ceil(record.memory_bytes / 1e8) / 10} GB" if record.memory_bytes else "-",
        "quality": f"take `{better}` instead" if better else advice.quality(record.kld or 0),
    }


def _front_matter(repository: Repository) -> dict[str, Any]:
    manifest = repository.manifest
    source, targets = manifest.source, manifest.targets
    formats = list(dict.fromkeys(record.format for record in targets.values()))
    library = FORMATS[formats[0]].library
    ours = ["quantkiln", *formats, *["conversational"] * source.chats]
    return {
        **_lineage(source),
        **_licence(source.licence, repository.files),
        "pipeline_tag": "text-generation",
        **({"library_name": library} if library and len(formats) == 1 else {}),
        **_languages(source.languages),
        **({"datasets": source.datasets} if source.datasets else {}),
        "tags": list(dict.fromkeys([*ours, *source.tags])),
        "model-index": [
            {"name": model_name(manifest), "results": [_result(*each) for each in targets.items()]}
        ],
    }


def _languages(tags: list[str]) -> dict[str, list[str]]:
    """The Hub takes only ISO 639 codes as `language`. A tag such as zh-Hans has its own key."""
    codes = list(dict.fromkeys(tag.partition("-")[0] for tag in tags))
    keys = {"language": codes, "language_bcp47": [tag for tag in tags if "-" in tag]}
    return {key: values for key, values in keys.items() if values}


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
    if "license" in kept:
        kept["license"] = "-".join(kept["license"].lower().split())
    if "license_name" in kept:
        kept["license_name"] = as_identifier(kept["license_name"])
    return kept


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
