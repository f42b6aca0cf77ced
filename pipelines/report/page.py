"""This module renders report.html, a single page with no script and no external resource."""

from converters.registry import FORMATS
from converters.sizes import format_size
from pipelines.report import charts, methodology, ranking, scorecard
from pipelines.report.privacy import redact_manifest
from pipelines.report.templates import template_environment
from pipelines.store.manifest import Manifest

TEMPLATES = template_environment("pipelines.report", autoescape=True)


def report_page(manifest: Manifest) -> str:
    manifest = redact_manifest(manifest)
    replies = [manifest.source.replies, *(record.replies for record in manifest.targets.values())]
    return TEMPLATES.get_template("page.html").render(
        dict(manifest),
        manifest=manifest,
        formats=FORMATS,
        overall=ranking.rank(manifest.targets),
        rankings=ranking.rank_by_engine(manifest.targets),
        prompts=dict.fromkeys(prompt for by_prompt in replies for prompt in by_prompt),
        charts=charts,
        methodology=methodology,
        scorecard=scorecard,
        format_size=format_size,
    )
