"""The report and the model card are rendered with these Jinja settings."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def template_environment(package: str, **options: Any) -> Environment:
    """Return an environment for the templates in a package's folder."""
    options |= {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    return Environment(loader=PackageLoader(package, "."), **options)
