"""This module defines the `quantkiln serve` command."""

import os
from contextlib import closing
from pathlib import Path

import click

from converters.errors import InputError
from converters.extras import require
from pipelines.cli.options import ENGINE_OPTIONS, with_options
from pipelines.cli.process import plain_errors


@click.command(context_settings={"show_default": True})
@with_options(ENGINE_OPTIONS)
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free port.")
@click.option("--api-key", metavar="KEY", help="Require this key.  [default: $QUANTKILN_API_KEY]")
@click.option("--allow-host", metavar="NAME", multiple=True, help="Accept this Host; repeatable.")
@click.option("--allow-origin", metavar="URL", multiple=True, help="Allow this site; repeatable.")
@click.option("--name", metavar="ID", help="The model's id.  [default: from the artifact's path]")
@click.option("--queue", type=click.IntRange(0), default=16, help="How many requests may wait.")
@plain_errors(after_interrupt="")
def serve(
    artifact: str,
    max_length: int | None,
    device: str | None,
    gpu_layers: int | None,
    host: str,
    port: int,
    api_key: str | None,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    name: str | None,
    queue: int,
) -> None:
    """Serve ARTIFACT, a target's folder or a .gguf file, over the OpenAI API."""
    require("The server", "serve")
    from converters.runtime.engine import EngineOptions
    from pipelines.serving.access import make_access_policy
    from pipelines.serving.server import Service, bind_socket, run_server
    from pipelines.serving.worker import EngineProcess

    api_key = os.environ.get("QUANTKILN_API_KEY") if api_key is None else api_key
    # An empty key, as from an unset variable in a script, must not turn authentication off.
    if api_key is not None and not (api_key := api_key.strip()):
        raise InputError("The API key is empty. Give one, or leave it out to require none.")
    if not host.strip():
        raise InputError("--host is empty. Give an address, or 0.0.0.0 for all of them.")
    options = EngineOptions(max_length, device, gpu_layers)
    path = Path(os.path.abspath(artifact))
    name = name or (path.stem if path.is_file() else f"{path.parent.name}-{path.name}")
    with bind_socket(host, port) as listener:
        address = listener.getsockname()[0]
        access = make_access_policy(host, address, bool(api_key), allow_host, allow_origin)
        with closing(EngineProcess(artifact, options)) as worker:
            worker.start()
            run_server(Service(worker.send, name, api_key, queue, access), listener)
