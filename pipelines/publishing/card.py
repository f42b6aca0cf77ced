"""This module renders the model card, a repository's README.md, from the template `card.md`."""

import posixpath
import re
from collections import Counter
from math import ceil
from typing import Any
from urllib.parse import quote

import yaml

from converters.checkpoint.licence import licence_names
from converters.registry import FORMATS
from converters.sizes import format_size
from pipelines.inputs.licence import LICENCE_KEYS, as_identifier
from pipelines.publishing.layout import HUB_MANIFEST, Files, Repository, model_name
from pipelines.recipe.addresses import hub_uri
from pipelines.report import methodology, ranking
from pipelines.report.scorecard import escape_markdown, markdown_scorecard
from pipelines.report.templates import template_environment
from pipelines.store.manifest import Record, SourceRecord

TEMPLATES = template_environment("pipelines.publishing", keep_trailing_newline=True)
METRICS = {"kld": "KL divergence from the source", "perplexity": "Perplexity", "top1": "Top-1"}


def model_card(repo: Repository) -> str:
    manifest = repo.manifest
    source, targets = manifest.source, manifest.targets
    formats = {name: FORMATS[record.format] for name, record in targets.items()}
    as_dicts = {name: record.plain() for name, record in targets.items()}
    rankings = ranking.rank_by_engine(targets)
    better = {name: other for r in rankings.values() for name, other in r.dominated.items()}
    return TEMPLATES.get_template("card.md").render(
        dict(manifest),
        repo=repo.id,
        name=model_name(manifest),
        front_matter=yaml.safe_dump(_front_matter(repo), sort_keys=False),
        quotes=[_block_quote(text) for text in source.description.split("\n\n") if text],
        rankings=rankings,
        downloads={n: _download_row(repo.id, r, better.get(n)) for n, r in targets.items()},
        quality_labels=ranking.QUALITY_LABELS,
        scorecard=markdown_scorecard(source, targets),
        vision_files={
            r.vision.file: format_size(r.vision.size) for r in targets.values() if r.vision
        },
        text_only=[name for name, r in targets.items() if source.multimodal and not r.vision],
        smoothed=[name for name, record in targets.items() if record.smoothed],
        not_run={n: formats[n].runs_on for n, record in targets.items() if not record.engine_ran},
        usage_templates={name: TEMPLATES.from_string(fmt.card) for name, fmt in formats.items()},
        usage_values={n: fmt.converter.card_values(n, as_dicts) for n, fmt in formats.items()},
        type_counts={name: Counter(record.tensors.values()) for name, record in targets.items()},
        credits=dict.fromkeys(terms.credit for terms in repo.obligations if terms.credit),
        obligations=repo.obligations,
        licence_file_names=licence_names(repo.files),
        manifest=manifest,
        manifest_file=HUB_MANIFEST,
        methodology=methodology,
        code_block=_code_block,
        escape=escape_markdown,
    )


def _code_block(language: str, text: str) -> str:
    """Return the text in a fence that is longer than any run of backticks in it."""
    fence = "`" + max(["``", *re.findall("`+", text)], key=len)
    return f"{fence}{language}\n{text}\n{fence}"


def _block_quote(text: str) -> str:
    # At the start of a line, these characters would also make a list or a heading.
    return "> " + re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", escape_markdown(text))


def _download_row(repo_id: str, record: Record, better: str | None) -> dict[str, str]:
    """Return a target's row in the table of downloads. Several files are linked by their folder."""
    files = record.files.keys() - {record.vision and record.vision.file}
    folder = posixpath.commonpath(map(posixpath.dirname, files))
    path = f"tree/main/{folder}" if len(files) > 1 else f"blob/main/{record.path}"
    return {
        "link": f"https://huggingface.co/{repo_id}/{quote(path).rstrip('/')}",
        "engine": ranking.engine_label(record),
        "size": format_size(record.weight_bytes or 0),
        "memory": f"{ceil(record.memory_bytes / 1e8) / 10} GB" if record.memory_bytes else "-",
        "quality": f"use `{better}` instead" if better else ranking.quality_label(record.kld or 0),
    }


def _front_matter(repo: Repository) -> dict[str, Any]:
    source, targets = repo.manifest.source, repo.manifest.targets
    formats = list(dict.fromkeys(record.format for record in targets.values()))
    chat_tags = ["conversational"] if source.chats else []
    takes_images = any(record.vision for record in targets.values())
    results = [_eval_result(name, record) for name, record in targets.items()]
    optional = {
        "library_name": FORMATS[formats[0]].library if len(formats) == 1 else None,
        # The Hub takes only ISO 639 codes as `language`. A tag such as zh-Hans has its own key.
        "language": list(dict.fromkeys(tag.partition("-")[0] for tag in source.languages)),
        "language_bcp47": [tag for tag in source.languages if "-" in tag],
        "datasets": source.datasets,
    }
    return {
        **_base_model_keys(source),
        **_licence_keys(source.licence, repo.files),
        "pipeline_tag": "image-text-to-text" if takes_images else "text-generation",
        **{key: value for key, value in optional.items() if value},
        "tags": list(dict.fromkeys(["quantkiln", *formats, *chat_tags, *source.tags])),
        "model-index": [{"name": model_name(repo.manifest), "results": results}],
    }


def _base_model_keys(source: SourceRecord) -> dict[str, str]:
    """Name the nearest ancestor that is on the Hub. Only a model from the Hub has a revision."""
    parent = source.adapter or source
    if parent.revision:
        return {"base_model": parent.path, "base_model_relation": "quantized"}
    if source.revision:
        return {"base_model": source.path, "base_model_relation": "finetune"}
    return {}


def _licence_keys(terms: dict[str, str], files: Files) -> dict[str, str]:
    keys = {key: terms[key] for key in LICENCE_KEYS if key in terms}
    # The Hub takes a link only if it is a URL, or names a file in the repository.
    link = keys.get("license_link", "")
    if not re.fullmatch(r"https://\S+", link) and link not in files:
        keys.pop("license_link", None)
    if "license" in keys:
        keys["license"] = "-".join(keys["license"].lower().split())
    if "license_name" in keys:
        keys["license_name"] = as_identifier(keys["license_name"])
    return keys


def _eval_result(name: str, record: Record) -> dict[str, Any]:
    text = record.validation.text if record.validation else ""
    dataset = hub_uri(text)
    return {
        "task": {"type": "text-generation"},
        "dataset": {"name": text, "type": dataset.id if dataset else "custom"},
        "metrics": [
            {"type": key, "name": f"{title} ({name})", "value": round(getattr(record, key), 6)}
            for key, title in METRICS.items()
        ],
    }
