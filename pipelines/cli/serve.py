"""`quantkiln serve`."""

import os
from pathlib import Path

import click

from converters.errors import InputError
from converters.extras import require
from pipelines.cli.options import ENGINE_OPTIONS, with_options
from pipelines.cli.process import plain_errors


@click.command(context_settings={"show_default": True})
@with_options(ENGINE_OPTIONS)
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option("--api-key", metavar="KEY", help="Require it.  [default: $QUANTKILN_API_KEY]")
@click.option(
    "--allow-host", metavar="NAME", multiple=True, help="Also answer under it; repeatable."
)
@click.option(
    "--allow-origin", metavar="URL", multiple=True, help="Let this site's pages call; repeatable."
)
@click.option("--name", metavar="ID", help="The model's id.  [default: from the artifact's path]")
@click.option("--queue", type=click.IntRange(0), default=16, help="Requests that may wait.")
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
    from converters.running.engine import EngineOptions
    from pipelines.serving.callers import allowed_callers
    from pipelines.serving.server import Service, reserve, run_server
    from pipelines.serving.worker import engine_process

    api_key = os.environ.get("QUANTKILN_API_KEY") if api_key is None else api_key
    # An unset variable in a script must not open the server.
    if api_key is not None and not api_key.strip():
        raise InputError("The API key is empty. Give one, or leave it out to require none.")
    if not host.strip():
        raise InputError("--host is empty. Give an address, or 0.0.0.0 for all of them.")
    wanted = EngineOptions(max_length, device, gpu_layers)
    path = Path(os.path.abspath(artifact))
    name = name or (path.stem if path.is_file() else f"{path.parent.name}-{path.name}")
    with reserve(host, port) as listener:
        address = listener.getsockname()[0]
        callers = allowed_callers(host, address, bool(api_key), allow_host, allow_origin)
        with engine_process(artifact, wanted) as engine:
            run_server(Service(engine, name, api_key and api_key.strip(), queue, callers), listener)
