"""This module defines the `quantkiln chat` command."""

import math
from typing import Any

import click

from pipelines.cli.options import ENGINE_OPTIONS, with_options
from pipelines.cli.process import plain_errors


def _float_option(name: str, low: float, high: float, default: float, text: str) -> Any:
    def reject_nan(_: click.Context, __: click.Parameter, value: float) -> float:
        if math.isnan(value):
            raise click.BadParameter("nan is not a number.")
        return value

    bounds = click.FloatRange(low, high)
    return click.option(name, type=bounds, default=default, callback=reject_nan, help=text)


@click.command(context_settings={"show_default": True})
@with_options(ENGINE_OPTIONS)
@click.option("--prompt", metavar="TEXT", help="Answer this and exit; - reads all of stdin.")
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--max-tokens", type=click.IntRange(1), help="Limit a reply to this many tokens.")
@click.option("--stop", metavar="TEXT", multiple=True, help="End a reply at this text; repeatable.")
@_float_option("--temperature", 0, 2, 0, "0 means greedy decoding.")
@click.option("--top-k", type=click.IntRange(0), default=0, help="Keep the top k; 0 for all.")
@_float_option("--top-p", 0, 1, 1, "Keep the top tokens whose probabilities add up to this.")
@_float_option("--min-p", 0, 1, 0, "Keep tokens with this fraction of the top probability.")
@_float_option("--repetition-penalty", 0.01, 2, 1, "Penalize tokens in the prompt or the reply.")
@_float_option("--presence-penalty", -2, 2, 0, "Subtract from the logits of tokens in the reply.")
@_float_option("--frequency-penalty", -2, 2, 0, "Subtract this for each occurrence in the reply.")
@click.option("--seed", type=int, help="Make sampling repeatable.")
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
    """Chat with ARTIFACT, a target's folder or a .gguf file. Each line of the input is a turn."""
    from converters.runtime.engine import EngineOptions
    from pipelines.serving.chat import run_chat
    from pipelines.serving.replies import GenerationRequest, load_generator
    from pipelines.serving.sampling import SamplerOptions

    generator = load_generator(artifact, EngineOptions(max_length, device, gpu_layers), timing)
    request = GenerationRequest([], SamplerOptions(**sampling), max_tokens, [*filter(None, stop)])
    run_chat(generator, request, system, prompt, timing)
