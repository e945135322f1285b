"""`gpuloom bench`."""

import json
import math
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from daemon.commands.options import ApiKeyOption, ConfigOption, UrlOption


def bench(
    config: ConfigOption = None,
    url: UrlOption = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help="single, prompt, team, full and long by default; also single-sampled, full-sampled, "
            "stall and prefix. Repeat it, or use commas."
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

    from daemon.bench.errors import BenchError
    from daemon.bench.measure import measure
    from daemon.bench.workloads import choose_workloads
    from daemon.target import find_target

    if not 0 < timeout_s < math.inf:
        raise BenchError(f"--timeout must be a positive number of seconds, not {timeout_s:g}")
    workloads = choose_workloads(workload or ())
    target = find_target(config, url, api_key)
    report = uvloop.run(
        measure(target, workloads, model=model, runs=runs, timeout_s=timeout_s, progress=_print_stderr)
    )

    print(json.dumps(asdict(report), indent=2) if as_json else report.table(), flush=True)
    for warning in report.warnings():
        _print_stderr(f"warning: {warning}")
    for error in report.errors():
        _print_stderr(f"error: {error}")
    if report.errors():
        raise typer.Exit(1)


def _print_stderr(message: str) -> None:
    print(message, file=sys.stderr)
