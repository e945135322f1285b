"""The subcommands that talk to a running server."""

import json
import math
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from daemon.cli.commands.options import ApiKeyOption, ConfigOption, UrlOption
from daemon.cli.console.terminal import one_line, print_stderr, show
from loaders.errors import GpuloomError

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

    from daemon.cli.console.address import find_server
    from daemon.cli.console.client import ServerError, decode, fetch
    from daemon.cli.console.status import Status, format_status

    server = find_server(config, url, admin_key, admin=True)
    redraws = watch and not as_json and sys.stdout.isatty()
    earlier: Status | None = None
    earlier_s = 0.0
    while True:
        try:
            reply = bytes(fetch(server, "/status", msgspec.Raw, _STATUS_TIMEOUT_S))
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


def bench(
    config: ConfigOption = None,
    url: UrlOption = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help="single, prompt, team, full and long by default; also single-sampled, full-sampled, "
            "few, stall, prefix, deep_prompt, deep, agents, json and penalties. Repeat it, or use commas."
        ),
    ] = None,
    runs: Annotated[
        int, typer.Option(min=1, help="Timed runs of each workload; the median is reported.")
    ] = 3,
    api_key: ApiKeyOption = None,
    timeout_s: Annotated[float, typer.Option("--timeout", help="Seconds that one request may take.")] = 600,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Time an OpenAI-compatible server over HTTP."""
    import uvloop

    from daemon.cli.bench.measure import measure
    from daemon.cli.bench.workloads import BenchError, choose_workloads
    from daemon.cli.console.address import find_server

    if not 0 < timeout_s < math.inf:
        raise BenchError(f"--timeout must be a positive number of seconds, not {timeout_s:g}")
    workloads = choose_workloads(workload or ())
    server = find_server(config, url, api_key)
    report = uvloop.run(
        measure(server, workloads, model=model, runs=runs, timeout_s=timeout_s, progress=print_stderr)
    )

    print(json.dumps(asdict(report), indent=2) if as_json else report.table(), flush=True)
    for warning in report.warnings():
        print_stderr(f"warning: {warning}")
    for error in report.errors():
        print_stderr(f"error: {error}")
    if report.errors():
        raise typer.Exit(1)


def chat(
    config: ConfigOption = None,
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The maximum tokens per answer.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image for the first message. Repeat it for more.")
    ] = None,
) -> None:
    """Chat with a served model. Each line, typed or piped, is one message."""
    from daemon.cli.console.address import find_server
    from daemon.cli.console.chat import (
        Conversation,
        first_model,
        piped_questions,
        typed_image,
        typed_questions,
    )

    server = find_server(config, url, api_key)
    model = model or first_model(server)
    conversation = Conversation(server, model, system, max_tokens)
    for path in image or ():
        conversation.attach(path)
    is_typed = sys.stdin.isatty()
    if is_typed:
        show(f"Chatting with {one_line(model)}. Ctrl-C stops an answer, and Ctrl-D leaves.", sys.stderr)
        show("`/image FILE` attaches an image to your next message.", sys.stderr)
    for question in filter(str.strip, typed_questions() if is_typed else piped_questions()):
        try:
            # Piped text may come from anywhere, so it cannot have a file read.
            if is_typed and (file := typed_image(question)):
                conversation.attach(file)
            else:
                conversation.ask(question)
        except GpuloomError as error:
            if not is_typed:
                raise
            show(f"error: {error}", sys.stderr)
