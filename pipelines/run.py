"""Running plans, here or on a cluster."""

from collections.abc import Iterator, Mapping

from pipelines.building.builder import run_here
from pipelines.planning.plan import Plan
from pipelines.store.manifest import Manifest


def run_builds(plans: Mapping[str, Plan], ray: str | None) -> Iterator[tuple[str, Manifest]]:
    """The manifests also have the faults that left an earlier target in place."""
    if ray is None:
        return ((name, run_here(plan)) for name, plan in plans.items())
    from pipelines.cluster.driver import run_on_cluster

    return iter(run_on_cluster(ray, plans).items())
