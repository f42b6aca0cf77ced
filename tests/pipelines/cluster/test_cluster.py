"""These tests run `--ray` on two nodes that they start."""

import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import ray

import pipelines
from fixtures.ray_nodes import ENVIRONMENT, local_cluster, workers
from pipelines import InputError
from pipelines.cli.process import plain_errors
from pipelines.cluster import driver, nodes, tasks
from pipelines.planning.preflight import preflight
from pipelines.planning.request import Request
from pipelines.recipe.reading import load_recipe
from pipelines.store.hashes import build_version
from tests.support.checkpoints import read, write
from tests.support.command import quantkiln
from tests.support.engines import LITTLE_TEXT
from tests.support.systems import linux_only

pytestmark = linux_only

RECIPES = {
    "one": {
        "fit": {"format": "gguf", "size": "7bpw"},
        "ov": {"format": "openvino", "type": "int4", "ratio": 0.5},
    },
    "two": {"ort": {"format": "onnx", "type": "int4", "method": "awq"}},
}
RECIPES["two"]["fast"] = {"format": "gguf", "type": "Q4_0", "effort": "fast"}


@pytest.mark.slow
def test_two_nodes_give_the_bytes_of_a_local_build_though_a_worker_is_killed(tiny, tmp_path):
    """Both builds start from nothing, in a folder that has its own package called `pipelines`."""
    (tmp_path / "pipelines").mkdir()
    (tmp_path / "pipelines/__init__.py").write_text("raise SystemExit('the wrong one')", "utf-8")
    for name, targets in RECIPES.items():
        texts = dict.fromkeys(("calibration", "validation"), LITTLE_TEXT)
        write(tmp_path / f"{name}.yaml", {"source": str(tiny), "targets": targets} | texts)

    def build(name, *flags):
        places = ("--output", name, "--cache", f"{name}-cache")
        return quantkiln(
            "build", "one.yaml", "two.yaml", *places, *flags, cwd=tmp_path, **ENVIRONMENT
        )

    with local_cluster() as (address, processes), ThreadPoolExecutor(1) as pool:
        running, used, killed = pool.submit(build, "spread", "--ray", address), set(), []
        while not running.done():
            busy = [workers(each, "target") for each in processes()]
            used |= {node for node, running_here in enumerate(busy) if running_here}
            if not killed and any(tmp_path.glob("spread-cache/blocks/*/")):
                killed = [worker for running_here in busy for worker in running_here]
                for worker in killed:
                    worker.kill()
            time.sleep(0.5 if killed else 0.1)
    result = running.result()
    assert result.returncode == 0, result.stderr
    assert killed
    assert used == {0, 1}
    for shared in ("Measuring sensitivities", "Scoring the source"):
        assert result.stderr.count(f"{shared}: done") == 1, result.stderr
    assert result.stderr.count("Quantizing blocks with gptq: done") >= 4, result.stderr
    assert "\x1b" not in result.stderr
    assert result.stdout.startswith("\none, in spread")

    assert build("local", "--no-validate").returncode == 0
    for name, targets in RECIPES.items():
        spread, local = (read(tmp_path / d / name / "manifest.json") for d in ("spread", "local"))
        assert list(spread["targets"]) == list(targets)
        for target, record in spread["targets"].items():
            assert record["passed"]
            assert record["files"] == local["targets"][target]["files"]
            assert {p.name for p in (tmp_path / "spread" / name / target).iterdir()} == set(
                record["files"]
            )


def test_sigterm_still_interrupts_once_ray_is_connected(monkeypatch):
    def init(*_, **__):
        ray._private.utils.set_sigterm_handler(lambda *_: sys.exit(1))  # as ray.init does

    monkeypatch.setattr(ray, "init", init)
    before = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(SystemExit, match="130"), plain_errors(), nodes.connected("auto"):
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("address", ["", "local", "ray://127.0.0.1", "127.0.0.1:{port}"])
def test_an_address_with_no_cluster_is_refused(tiny, tmp_path, address):
    recipe = {"source": tiny, "targets": RECIPES["two"]}
    with socket.socket() as closed, pytest.raises(InputError, match="no cluster answers"):
        closed.bind(("127.0.0.1", 0))
        pipelines.build(recipe, tmp_path / "out", ray=address.format(port=closed.getsockname()[1]))
    assert not (tmp_path / "out").exists()


def test_a_node_with_other_storage_code_or_weights_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("QUANTKILN_POWERINFER", raising=False)
    _, recipe = load_recipe({"source": tiny, "targets": RECIPES["two"]}, None, {})
    plan = preflight(recipe, Request(tmp_path))
    context = tasks.TaskContext(plan, tmp_path, (tmp_path,), build_version(), 1, custom_engines=[])
    for changes, message in [
        ({"shared_paths": (tmp_path / "unseen",)}, "does not see"),
        ({"version": "another"}, "another version"),
        ({"custom_engines": ["powerinfer"]}, "before `ray start`"),
        ({}, "different weights"),
    ]:
        with pytest.raises(InputError, match=message):
            tasks.statistics(replace(context, **changes), "another fingerprint")


def test_a_task_asks_for_no_more_than_some_node_has(monkeypatch):
    shapes = [{"CPU": 16, "memory": 8e9}, {"CPU": 4, "memory": 64e9}, {"memory": 99e9}]
    listed = [{"Alive": True, "Resources": shape} for shape in shapes]
    monkeypatch.setattr(nodes.ray, "nodes", lambda: listed)
    assert nodes.resources("t", 10**9, 8, False) == {"num_cpus": 8, "num_gpus": 0, "memory": 1e9}
    assert nodes.resources("t", 10**11, 8, False) == {"num_cpus": 4, "num_gpus": 0, "memory": 64e9}
    with pytest.raises(InputError, match="has a GPU"):
        nodes.resources("t", 10**9, 8, True)
    shapes[0]["GPU"] = 1
    assert nodes.resources("t", 10**10, 8, True) == {"num_cpus": 8, "num_gpus": 1, "memory": 8e9}


@pytest.mark.parametrize(("blocks", "workers"), [(80, 8), (2, 2), (3, 16)])
def test_the_spans_cover_each_block_once_and_later_ones_are_shorter(blocks, workers):
    spans = driver.block_spans(blocks, workers)
    assert [index for span in spans for index in span] == list(range(blocks))
    assert 1 < len(spans) <= workers and len(spans[0]) >= len(spans[-1])
