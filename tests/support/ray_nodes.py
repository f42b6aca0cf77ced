"""This module starts a Ray cluster of two nodes on loopback, with usage reporting off."""

import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray replaces 127.0.0.1 by the machine's outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}


@contextmanager
def two_nodes(cpus=1):
    """Yield the address, and a function that lists the processes of each node."""
    # The path must be short, since Ray's sockets lie in it.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file the head asks the clouds' metadata servers where it runs, even with
        # usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}", "utf-8")
        with psutil.Popen(
            [sys.executable, "-P", __file__, str(cpus)],
            env=os.environ | ENVIRONMENT | {"HOME": home, "RAY_TMPDIR": home},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as cluster:
            try:
                address, raylets = json.loads(cluster.stdout.readline())
                yield address, lambda: [psutil.Process(pid).children() for pid in raylets]
            finally:
                started = [cluster, *cluster.children(recursive=True)]
                for process in started:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                psutil.wait_procs(started, timeout=5)


def workers(processes, task):
    """Return the processes that are running the named task."""
    running = []
    for process in processes:
        with suppress(psutil.Error):
            if re.match(rf"ray::\S*{task}\b", " ".join(process.cmdline())):
                running.append(process)
    return running


def run_nodes(cpus):
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    each = {"node_ip_address": "127.0.0.1", "num_cpus": cpus, "object_store_memory": 80_000_000}
    head = {"include_dashboard": False, "no_monitor": True}
    nodes = [cluster.add_node(**each, **role) for role in (head, {})]
    raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
    print(json.dumps([cluster.address, raylets]), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    run_nodes(int(sys.argv[1]))
