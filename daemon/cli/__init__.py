"""The `gpuloom` command line.

`commands.py` defines the subcommands. `serve` turns this process into the API process; the other commands run
on their own, using `bench/`, `doctor/` and the shared client and output code in `console/`.
"""

import sys

import typer

from daemon.cli.commands import bench, chat, check, doctor, download, plan, serve, status
from daemon.cli.console.terminal import show
from loaders.errors import GpuloomError


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Serve language models on your own GPUs from one config.yml.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in (serve, check, plan, doctor, status, bench, chat, download):
        app.command()(command)
    return app


def main() -> None:
    try:
        build_app()()
    except GpuloomError as error:
        show(f"error: {error}", sys.stderr)
        sys.exit(1)
