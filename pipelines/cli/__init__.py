"""This is the `quantkiln` command. Subcommands import heavy modules late, so `--help` is fast."""

import sys

import click

from converters.threads import respect_cpu_quota
from pipelines.cli.allocator import reuse_pages
from pipelines.cli.build import build, plan
from pipelines.cli.cache import show_cache
from pipelines.cli.chat import chat
from pipelines.cli.publish import publish
from pipelines.cli.recipes import init, recipes, schema
from pipelines.cli.serve import serve
from pipelines.cli.validate import validate

COMMANDS = [init, recipes, schema, plan, build, validate, publish, chat, serve, show_cache]


@click.group(commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="quantkiln")
def commands() -> None:
    """Turn a Hugging Face model into validated GGUF, ONNX, OpenVINO and PowerInfer files.

    The exit status is 0 on success, 1 if a target or a step failed, 2 if the input was refused,
    and 130 after an interrupt.
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    reuse_pages()
    respect_cpu_quota()
    commands(prog_name="quantkiln")
