"""The subcommands of `gpuloom`. Each imports what it needs only when it runs, so that all start quickly."""

from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="The config file. Default: config.yml in the current folder, if there is one.",
        show_default=False,
    ),
]

UrlOption = Annotated[
    str | None,
    typer.Option(help="The server, such as http://host:5000/v1. Default: the config's daemon."),
]

ApiKeyOption = Annotated[
    str | None,
    typer.Option(envvar="GPULOOM_API_KEY", help="Default, for a server on this machine: the config's key."),
]
