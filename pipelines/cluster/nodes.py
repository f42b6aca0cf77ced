"""This module connects to a cluster, and sizes a task's request for resources."""

import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from typing import Any
from urllib.parse import urlsplit

import ray

from converters.child import ROOT
from converters.errors import InputError
from converters.sizes import format_size
from pipelines.progress import say

Resources = dict[str, Any]


@contextmanager
def connected(address: str) -> Iterator[None]:
    if ray.is_initialized():
        yield  # the caller's own connection
        return
    address, on_sigterm = address.strip(), signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":
            # Ray itself would keep trying a wrong address for minutes.
            url = urlsplit(f"//{address}")
            if not (url.hostname and url.port):
                raise ValueError
            socket.create_connection((url.hostname, url.port), timeout=10).close()
        # Ray puts the working directory first on the workers' import path, where a user's own
        # `pipelines` would shadow ours.
        with chdir(ROOT):
            ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError):
        raise InputError(
            f"--ray: no cluster answers at {address!r:.100}. On one of its nodes, give its head's "
            "HOST:PORT, or auto. If it has a token, set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN."
        ) from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put in a handler that exits with 1
    with redirect_stdout(sys.stderr):  # where Ray prints its own notices
        try:
            yield
        finally:
            ray.shutdown()


def resources(name: str, memory: int, threads: int, gpu: bool) -> Resources:
    """Return a task's resources, capped at what one node has, since Ray would wait for more.

    `memory` is a high estimate, so a node with less only causes a warning.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    eligible = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpu]
    if not eligible:
        missing = "GPU. Add one, or use --device cpu" if gpu else "CPU for tasks. Add one"
        raise InputError(f"--ray: no node of the cluster has a {missing}.")
    best = max(eligible, key=lambda node: (min(memory, node.get("memory", 0)), node["CPU"]))
    if memory > (limit := int(best.get("memory", 0))):
        needed, available = format_size(memory), format_size(limit)
        say(f"Warning: {name} may take {needed}; the largest node has {available}.")
    cpus = min(threads, best["CPU"])
    return {"num_cpus": cpus, "num_gpus": int(gpu), "memory": min(memory, limit)}


def slots(needs: Resources) -> int:
    """Count how many tasks with these needs the cluster can run at once."""
    keys = {"CPU": needs["num_cpus"], "GPU": needs["num_gpus"], "memory": needs["memory"]}
    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return sum(int(min(node.get(k, 0) // n for k, n in keys.items() if n)) for node in nodes)
