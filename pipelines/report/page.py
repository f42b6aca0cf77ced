"""report.html: one page, with no script and nothing to fetch."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from converters.registry import FORMATS
from converters.sizes import spelled
from pipelines.report import advice, method, pictures, scorecard
from pipelines.report.privacy import without_paths
from pipelines.store.manifest import Manifest

TEMPLATES = Environment(
    loader=PackageLoader("pipelines.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def report_page(manifest: Manifest) -> str:
    manifest = without_paths(manifest)
    source, targets = manifest.source, manifest.targets
    replies = [source.replies, *(record.replies for record in targets.values())]
    return TEMPLATES.get_template("page.html").render(
        dict(manifest),
        formats=FORMATS,
        overall=advice.choice(targets),
        choices=advice.choices_by_engine(targets),
        rows=scorecard.rows(source.perplexity, targets, errors=True),
        task_rows=scorecard.task_rows(source, targets),
        plot=pictures.kld_against_size(targets),
        prompts=dict.fromkeys(prompt for each in replies for prompt in each),
        recipe_text=method.recipe_text(manifest),
        conditions=method.conditions(manifest),
        method=method,
        pictures=pictures,
        scorecard=scorecard,
        spelled=spelled,
    )
