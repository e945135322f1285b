"""The `gpuloom` command line.

`commands.py` defines the subcommands. `serve` turns this process into the API process; the other commands run
on their own, using `bench/`, `doctor/` and the shared client and output code in `console/`.
"""

import sys

import typer

from daemon.commands.bench import bench
from daemon.commands.chat import chat
from daemon.commands.check import check
from daemon.commands.doctor import doctor
from daemon.commands.download import download
from daemon.commands.plan import plan
from daemon.commands.serve import serve
from daemon.commands.status import status
from daemon.console.text import show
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
