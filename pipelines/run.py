"""This module runs plans, on this machine or on a Ray cluster."""

from collections.abc import Iterator, Mapping

from pipelines.building.build_folder import mark_private
from pipelines.building.builder import run_locally
from pipelines.planning.plan import Plan
from pipelines.store.manifest import Manifest
from pipelines.store.output import save_recipe


def run_builds(plans: Mapping[str, Plan], ray: str | None) -> Iterator[tuple[str, Manifest]]:
    """Build each plan, and yield its name and manifest.

    Unlike the one on disk, this manifest shows the failure of a target whose earlier files stayed.
    """
    for plan in plans.values():
        mark_private(plan)
        if plan.recipe_file:
            save_recipe(plan.output / plan.recipe_file, plan.recipe)
    if ray is None:
        return ((name, run_locally(plan)) for name, plan in plans.items())
    from pipelines.cluster.driver import run_on_cluster

    return iter(run_on_cluster(ray, plans).items())
