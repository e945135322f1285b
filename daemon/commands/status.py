"""`gpuloom status`: show a running daemon."""

import json
import sys
import time
from typing import Annotated

import typer

from daemon.commands.options import ConfigOption, UrlOption

_STATUS_INTERVAL_S = 1
_STATUS_TIMEOUT_S = 20
_CLEAR_SCREEN = "\x1b[H\x1b[J"

AdminKeyOption = Annotated[
    str | None,
    typer.Option(
        "--api-key",
        "--admin-key",
        envvar="GPULOOM_API_KEY",
        help="The admin key. Default, for a server on this machine: the config's.",
    ),
]


def status(
    config: ConfigOption = None,
    url: UrlOption = None,
    admin_key: AdminKeyOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print /v1/status as it is; with --watch, one line each time.")
    ] = False,
) -> None:
    """Show a running daemon's models, cards and throughput, and its bottleneck."""
    import msgspec

    from daemon.console.client import ServerError, decode, fetch
    from daemon.console.status import Status
    from daemon.console.status_report import format_status
    from daemon.console.text import show
    from daemon.target import find_target

    target = find_target(config, url, admin_key, admin=True)
    redraws = watch and not as_json and sys.stdout.isatty()
    earlier: Status | None = None
    earlier_s = 0.0
    while True:
        try:
            reply = bytes(fetch(target, "/status", msgspec.Raw, _STATUS_TIMEOUT_S))
            current, now_s = decode(reply, Status), time.monotonic()
        except ServerError as error:
            if not (watch and earlier):
                raise
            print(_CLEAR_SCREEN * redraws, end="", flush=True)
            show(f"error: {error}", sys.stderr)  # --watch goes on, since the daemon may be restarting.
        else:
            if as_json:
                print(json.dumps(json.loads(reply), indent=None if watch else 2), flush=True)
            elif earlier:  # Rates need two readings.
                print(_CLEAR_SCREEN * redraws, end="")
                show(format_status(current, earlier, now_s - earlier_s) + "\n" * watch, sys.stdout)
            if not watch and (as_json or earlier):
                return
            earlier, earlier_s = current, now_s
        time.sleep(_STATUS_INTERVAL_S)
