"""Options that several commands share."""

from collections.abc import Callable, Sequence

import click

Command = Callable[..., None]


cache_option = click.option(
    "--cache",
    metavar="DIR",
    help="Where to keep intermediate results.  [default: ~/.cache/quantkiln]",
)


BUILD_OPTIONS = (
    click.argument("recipes", metavar="RECIPE...", nargs=-1, required=True),
    click.option(
        "--to",
        metavar="FORMAT[:TYPE|:SIZE]",
        multiple=True,
        help="Take a model in place of a recipe, and make this of it; repeatable.",
    ),
    click.option("--name", metavar="NAME", help="What the files and the card call the model."),
    click.option("--output", metavar="DIR", help="Where to build.  [default: artifacts/<recipe>]"),
    click.option("--source", metavar="ID_OR_DIR", help="Use this model in place of the recipe's."),
    click.option("--only", metavar="TARGET", multiple=True, help="Just this target; repeatable."),
    click.option(
        "--set",
        "changes",
        metavar="KEY=VALUE",
        multiple=True,
        help="Change a key of the recipe, such as calibration.samples=32; repeatable.",
    ),
    click.option("--no-validate", is_flag=True, help="Do not run the artifacts on their engines."),
    click.option(
        "--device",
        type=click.Choice(["auto", "cpu", "cuda", "mps"], case_sensitive=False),
        default="auto",
        show_default=True,
        help="Where statistics, sampling and calibrated rounding run. auto takes a card with room.",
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
        help="Tokens in the context, replies included.  [default: grows from 4096 to 32768]",
    ),
    click.option("--device", metavar="NAME", help="CPU, GPU, NPU, cuda or dml, as the engine has."),
    click.option(
        "--gpu-layers", type=click.IntRange(-1), help="GGUF: blocks to put on the GPU; -1 for all."
    ),
)


def with_options(options: Sequence[Callable[[Command], Command]]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate
