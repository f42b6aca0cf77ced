"""Several commands share these options."""

from collections.abc import Callable, Sequence

import click

Command = Callable[..., None]

cache_option = click.option(
    "--cache", metavar="DIR", help="The folder for cached work.  [default: ~/.cache/quantkiln]"
)

BUILD_OPTIONS = (
    click.argument("recipes", metavar="RECIPE...", nargs=-1, required=True),
    click.option(
        "--to",
        metavar="FORMAT[:TYPE|:SIZE]",
        multiple=True,
        help="Build this target from a model, given in place of a recipe; repeatable.",
    ),
    click.option("--name", metavar="NAME", help="The model's name in files and the model card."),
    click.option("--output", metavar="DIR", help="Where to build.  [default: artifacts/<recipe>]"),
    click.option("--source", metavar="ID_OR_DIR", help="Use this model in place of the recipe's."),
    click.option("--only", metavar="TARGET", multiple=True, help="Only this target; repeatable."),
    click.option(
        "--set",
        "assignments",
        metavar="KEY=VALUE",
        multiple=True,
        help="Override a key of the recipe, such as calibration.samples=32; repeatable.",
    ),
    click.option("--no-validate", is_flag=True, help="Do not run the artifacts on their engines."),
    click.option(
        "--device",
        type=click.Choice(["auto", "cpu", "cuda", "mps"], case_sensitive=False),
        default="auto",
        help="Where to calibrate and quantize. The default, auto, uses a GPU with enough memory.",
    ),
    cache_option,
    click.option(
        "--baseline",
        metavar="MANIFEST",
        help="Fail a target whose KLD, perplexity or size is clearly above this earlier build's.",
    ),
    click.option("--ray", metavar="ADDRESS", help="Build on this Ray cluster."),
)
ENGINE_OPTIONS = (
    click.argument("artifact"),
    click.option(
        "--max-length",
        type=click.IntRange(8),
        help="The context length in tokens, replies included.  [default: grows from 4096 to 32768]",
    ),
    click.option("--device", metavar="NAME", help="The engine's device: CPU, GPU, NPU, cuda, dml."),
    click.option(
        "--gpu-layers", type=click.IntRange(-1), help="GGUF layers on the GPU; -1 is all."
    ),
)


def with_options(options: Sequence[Callable[[Command], Command]]) -> Callable[[Command], Command]:
    """Return a decorator that adds all of the options to a command, in their order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate
