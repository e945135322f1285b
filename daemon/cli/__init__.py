"""The `gpuloom` command line.

`commands/` defines the subcommands. `serve` turns this process into the API process; the other commands run
on their own, using `bench/`, `doctor/` and the shared client and output code in `console/`.
"""

import sys

from daemon.cli.console.terminal import show
from loaders.errors import GpuloomError


def main() -> None:
    # The doctor's child processes import this package too, and do not need typer.
    from daemon.cli.commands import build_app

    try:
        build_app()()
    except GpuloomError as error:
        show(f"error: {error}", sys.stderr)
        sys.exit(1)
