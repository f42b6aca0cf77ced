"""A Ray cluster of two nodes on loopback, which reports to no one."""

import os
import re
import socket
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray replaces 127.0.0.1 by the machine's outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
}
NODE = ("--node-ip-address=127.0.0.1", "--num-gpus=0", "--object-store-memory=80000000", "--block")
HEAD = ("--head", "--include-dashboard=false", "--disable-usage-stats", "--no-monitor")


@contextmanager
def two_nodes(cpus=1):
    """Yields the address, and a function that lists the processes of each node."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, nodes = f"127.0.0.1:{port}", []
    # Short, since Ray's sockets lie in it.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file the head asks the clouds' metadata servers where it runs, even with
        # usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        environment = os.environ | ENVIRONMENT | {"HOME": home}
        log = Path(home, "log")
        try:
            for role in ([*HEAD, f"--port={port}", f"--temp-dir={home}"], [f"--address={address}"]):
                command = [Path(sys.executable).with_name("ray"), "start", *NODE, *role]
                ports = [
                    "--min-worker-port=0",
                    "--max-worker-port=0",
                    "--dashboard-agent-listen-port=0",
                ]
                with log.open("wb") as file:
                    nodes.append(
                        psutil.Popen(
                            [*command, *ports, f"--num-cpus={cpus}"],
                            env=environment | {"PYTHONUNBUFFERED": "1"},
                            stdout=file,
                            stderr=file,
                        )
                    )
                while b"Ray runtime started" not in log.read_bytes():
                    assert nodes[-1].poll() is None, log.read_text()
                    time.sleep(0.2)
            yield address, lambda: [node.children(recursive=True) for node in nodes]
        finally:
            started = [
                p for n in nodes if n.poll() is None for p in (n, *n.children(recursive=True))
            ]
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=5)


def workers(processes, task):
    """Those that are running one of our tasks."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if re.match(rf"ray::\S*{task}\b", " ".join(process.cmdline())):
                found.append(process)
    return found
