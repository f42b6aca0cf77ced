"""The `chat` and `serve` commands."""

import math
import os
from pathlib import Path
from typing import Any

import click

from converters.errors import InputError
from pipelines.options import with_options
from pipelines.process import plain_errors

ENGINE_OPTIONS = (
    click.argument("artifact"),
    click.option(
        "--max-length",
        type=click.IntRange(8),
        help="Tokens in the context, replies included.  [default: the model's, up to 4096]",
    ),
    click.option("--device", metavar="NAME", help="CPU, GPU, NPU, cuda or dml, as the engine has."),
    click.option(
        "--gpu-layers", type=click.IntRange(-1), help="GGUF: blocks to put on the GPU; -1 for all."
    ),
)


def _number(name: str, least: float, most: float, default: float, about: str) -> Any:
    def a_number(_: click.Context, __: click.Parameter, value: float) -> float:
        if math.isnan(value):
            raise click.BadParameter("nan is not a number.")
        return value

    kind = click.FloatRange(least, most)
    return click.option(name, type=kind, default=default, callback=a_number, help=about)


@click.command(context_settings={"show_default": True})
@with_options(ENGINE_OPTIONS)
@click.option("--prompt", metavar="TEXT", help="Answer this and exit; - reads all of the input.")
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--max-tokens", type=click.IntRange(1), help="The most tokens in a reply.")
@click.option("--stop", metavar="TEXT", multiple=True, help="End a reply before this; repeatable.")
@_number("--temperature", 0, 2, 0, "0 always takes the likeliest token.")
@click.option("--top-k", type=click.IntRange(0), default=0, help="Only this many; 0 for all.")
@_number("--top-p", 0, 1, 1, "Only the likeliest tokens that add up to this.")
@_number("--min-p", 0, 1, 0, "Only tokens with this share of the best one's chance.")
@_number("--presence-penalty", -2, 2, 0, "Off the logit of a token that the reply has.")
@_number("--frequency-penalty", -2, 2, 0, "The same, for each time that it has it.")
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--timing", is_flag=True, help="Show the load time and each reply's speeds.")
@plain_errors(after_interrupt="")
def chat(
    artifact: str,
    max_length: int | None,
    device: str | None,
    gpu_layers: int | None,
    prompt: str | None,
    system: str | None,
    max_tokens: int | None,
    stop: tuple[str, ...],
    timing: bool,
    **sampling: Any,
) -> None:
    """Talk to ARTIFACT, a target's folder or a .gguf file. Each line of the input is a turn."""
    from converters.session import Placement
    from pipelines.talk.chat import run_chat
    from pipelines.talk.replies import Ask, load_speaker
    from pipelines.talk.sampling import Sampling

    speaker = load_speaker(artifact, Placement(max_length, device, gpu_layers), timing)
    options = Ask([], Sampling(**sampling), max_tokens, list(filter(None, stop)))
    run_chat(speaker, options, system, prompt, timing)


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
    from converters.session import Placement
    from pipelines.talk.callers import allowed_callers
    from pipelines.talk.server import Service, reserve, run_server
    from pipelines.talk.worker import engine_process

    api_key = os.environ.get("QUANTKILN_API_KEY") if api_key is None else api_key
    # An unset variable in a script must not open the server.
    if api_key is not None and not api_key.strip():
        raise InputError("The API key is empty. Give one, or leave it out to require none.")
    if not host.strip():
        raise InputError("--host is empty. Give an address, or 0.0.0.0 for all of them.")
    wanted = Placement(max_length, device, gpu_layers)
    path = Path(os.path.abspath(artifact))
    name = name or (path.stem if path.is_file() else f"{path.parent.name}-{path.name}")
    with reserve(host, port) as listener:
        address = listener.getsockname()[0]
        callers = allowed_callers(host, address, bool(api_key), allow_host, allow_origin)
        with engine_process(artifact, wanted) as engine:
            run_server(Service(engine, name, api_key and api_key.strip(), queue, callers), listener)
