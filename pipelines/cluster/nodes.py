"""Reaching a cluster, and what a task asks of a node."""

import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from urllib.parse import urlsplit

import ray

from converters.errors import InputError
from converters.sizes import spelled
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
            # Ray itself would try for minutes.
            place = urlsplit(f"//{address}")
            if not (place.hostname and place.port):
                raise ValueError
            socket.create_connection((place.hostname, place.port), timeout=10).close()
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


def resources(what: str, memory: int, threads: int, gpu: bool) -> Resources:
    """No more than some node has, since Ray would wait for ever. `memory` is a high estimate."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    able = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpu]
    if not able:
        lacking = "GPU. Add one, or use --device cpu" if gpu else "CPU for tasks. Add one"
        raise InputError(f"--ray: no node of the cluster has a {lacking}.")
    best = max(able, key=lambda node: (min(memory, node.get("memory", 0)), node["CPU"]))
    if memory > (most := int(best.get("memory", 0))):
        say(f"Warning: {what} may take {spelled(memory)}; the largest node has {spelled(most)}.")
    return {
        "num_cpus": min(threads, best["CPU"]),
        "num_gpus": int(gpu),
        "memory": min(memory, most),
    }
