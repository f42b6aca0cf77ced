"""Running plans, here or on a cluster."""

from collections.abc import Iterator, Mapping

from pipelines.building.build_folder import mark_private
from pipelines.building.builder import run_here
from pipelines.planning.plan import Plan
from pipelines.store.manifest import Manifest
from pipelines.store.output import leave_recipe


def run_builds(plans: Mapping[str, Plan], ray: str | None) -> Iterator[tuple[str, Manifest]]:
    """The manifests also have the faults that left an earlier target in place."""
    for plan in plans.values():
        mark_private(plan)
        if plan.recipe_file:
            leave_recipe(plan.output / plan.recipe_file, plan.recipe)
    if ray is None:
        return ((name, run_here(plan)) for name, plan in plans.items())
    from pipelines.cluster.driver import run_on_cluster

    return iter(run_on_cluster(ray, plans).items())
