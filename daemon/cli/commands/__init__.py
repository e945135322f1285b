"""The subcommands of `gpuloom`. Each imports what it needs only when it runs, so that all start quickly."""

from typing import Annotated

import typer

from daemon.cli.commands.client import bench, chat, status
from daemon.cli.commands.local import check, doctor, download, plan, serve
from loaders.version import VERSION


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Serve language models on your own GPUs from one config.yml.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_global_options)
    for command in (serve, check, plan, doctor, status, bench, chat, download):
        app.command()(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpuloom {VERSION}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Typer reads the options that come before a subcommand from this signature."""
