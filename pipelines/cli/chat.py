"""`quantkiln chat`."""

import math
from typing import Any

import click

from pipelines.cli.options import ENGINE_OPTIONS, with_options
from pipelines.cli.process import plain_errors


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
@_number("--repetition-penalty", 0.01, 2, 1, "Shrinks the logit of a token seen before.")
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
    from converters.running.engine import EngineOptions
    from pipelines.serving.chat import run_chat
    from pipelines.serving.replies import Ask, load_speaker
    from pipelines.serving.sampling import SamplerOptions

    speaker = load_speaker(artifact, EngineOptions(max_length, device, gpu_layers), timing)
    options = Ask([], SamplerOptions(**sampling), max_tokens, list(filter(None, stop)))
    run_chat(speaker, options, system, prompt, timing)
