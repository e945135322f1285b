"""The subcommands of `gpuloom`. Each imports what it needs only when it runs, so that all start quickly."""

import enum
import json
import logging
import math
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from daemon.cli.console.terminal import one_line, show
from loaders.errors import GpuloomError

_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_MAX_CHECK_TIMEOUT_S = 86_400
_STATUS_INTERVAL_S = 1
_STATUS_TIMEOUT_S = 20
_CLEAR_SCREEN = "\x1b[H\x1b[J"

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


QuantizationOption = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="Replaces model.quantization: none, fp8, int8 or int4.")
]
MaxSeqLenOption = Annotated[str | None, typer.Option(metavar="TOKENS", help="Replaces model.max_seq_len.")]
CacheModeOption = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="Replaces model.cache_mode: FP16, FP8, Q8 or Q4.")
]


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


def _start_logging() -> None:
    variable = next((name for name in ("GPULOOM_LOG_LEVEL", "TABBY_LOG_LEVEL") if os.environ.get(name)), None)
    level = os.environ[variable].strip().upper() if variable else "INFO"
    if level not in _LOG_LEVELS:
        raise GpuloomError(f"{variable} is {level!r}. Use one of {', '.join(_LOG_LEVELS)}.")
    # Libraries log each request that they make at INFO, so only our own packages go below WARNING.
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for package in ("daemon", "endpoints", "backends", "loaders"):
        logging.getLogger(package).setLevel(level)


def _print_stderr(message: str) -> None:
    print(message, file=sys.stderr)


def _model_flags(**values: str | None) -> dict[str, object]:
    return {f"model.{key}": value for key, value in values.items()}


def serve(
    config: ConfigOption = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_HUB_ID", help="Serve this model instead of the config's.")
    ] = None,
    quantization: QuantizationOption = None,
    max_seq_len: MaxSeqLenOption = None,
    cache_mode: CacheModeOption = None,
    host: Annotated[str | None, typer.Option(help="Replaces network.host.")] = None,
    port: Annotated[int | None, typer.Option(help="Replaces network.port.")] = None,
) -> None:
    """Serve the config's models until interrupted."""
    import uvloop

    from daemon.config.load import DEFAULT_FILE, load_config
    from daemon.server import run_daemon

    _start_logging()
    flags = _model_flags(
        model_name=model, quantization=quantization, max_seq_len=max_seq_len, cache_mode=cache_mode
    )
    flags |= {"network.host": host, "network.port": port}
    uvloop.run(run_daemon(config or DEFAULT_FILE, lambda: load_config(config, flags)))


def check(
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of YAML.")] = False,
) -> None:
    """Validate the config and print it in full, under the current key names. Needs no model files."""
    from daemon.config.effective import effective_config, effective_yaml
    from daemon.config.load import load_config

    loaded = load_config(config)
    for warning in loaded.warnings:
        _print_stderr(f"warning: {warning}")
    if loaded.path is None:
        print("note: there is no config.yml in this folder, so no file was read", file=sys.stderr)
    elif not loaded.config.served_models:
        print("note: the config names no model; set model.model_name", file=sys.stderr)
    if as_json:
        print(json.dumps(effective_config(loaded.config), indent=2))
    else:
        # The output is a config file, so it is UTF-8 whatever the locale.
        sys.stdout.buffer.write(effective_yaml(loaded.config).encode())


GpusOption = Annotated[
    str | None,
    typer.Option(
        "--gpus",
        metavar="SPEC",
        help="Plan for another machine: GiB per card (24,24,8) or card names (4xA10G, 2x3090,1x4090).",
        show_default=False,
    ),
]


def plan(
    config: ConfigOption = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_HUB_ID",
            help="Plan this model instead of the config's. Of a hub id, only the config is fetched.",
        ),
    ] = None,
    quantization: QuantizationOption = None,
    max_seq_len: MaxSeqLenOption = None,
    cache_mode: CacheModeOption = None,
    gpus: GpusOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the drawing.")] = False,
) -> None:
    """Show the models' placement, and exit with 1 if they do not fit. Their config.json is enough."""
    from daemon.config.load import load_config
    from daemon.reconciler.resolve import resolve_config
    from loaders.devices.description import describe_machine
    from loaders.devices.inventory import read_inventory
    from loaders.planner.explain.report import draw_turns, turns_json
    from loaders.planner.planner import plan_turns
    from loaders.planner.request import PlanRequest

    flags = _model_flags(
        model_name=model, quantization=quantization, max_seq_len=max_seq_len, cache_mode=cache_mode
    )
    loaded = load_config(config, flags)
    for warning in loaded.warnings:
        _print_stderr(f"warning: {warning}")
    if model and loaded.path and not config:
        _print_stderr(f"note: as with `gpuloom serve --model`, the other settings come from {loaded.path}")
    embeddings = loaded.config.embeddings
    if not loaded.config.served_models and not embeddings.embedding_model_name:
        source = f"{loaded.path} names none" if loaded.path else "this folder has no config.yml"
        raise GpuloomError(
            f"There is no model to plan: {source}. Pass --model, or set model.model_name in a config file."
        )

    hardware = loaded.config.hardware
    if gpus is not None and hardware.virtual_gpus:
        print("note: --gpus takes the place of hardware.virtual_gpus", file=sys.stderr)
    devices = read_inventory(hardware) if gpus is None else describe_machine(gpus)
    models, encoders, warnings = resolve_config(loaded)
    for warning in warnings:
        _print_stderr(f"warning: {warning}")
    plans = plan_turns(PlanRequest(models, devices, encoders, hardware.link_route))
    print(json.dumps(turns_json(plans), indent=2) if as_json else draw_turns(plans))
    if not all(plan.fits for plan in plans):
        raise typer.Exit(1)


def doctor(
    config: ConfigOption = None,
    timeout_s: Annotated[
        float, typer.Option("--timeout", help="Seconds that a check may go without an answer.")
    ] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the driver, cards, links, port and models, and exit with 1 if the config cannot be served."""
    import msgspec

    from daemon.cli.doctor.checks import run_checks
    from daemon.cli.doctor.messages import format_finding
    from loaders.planner.explain.phrases import format_count

    if not 0 < timeout_s <= _MAX_CHECK_TIMEOUT_S:
        raise GpuloomError(
            f"--timeout must be above 0 and at most {_MAX_CHECK_TIMEOUT_S:,} s, not {timeout_s:g}"
        )
    findings = []
    for finding in run_checks(config, timeout_s):
        findings.append(finding)
        if not as_json:
            show(format_finding(finding), sys.stdout)
    failed = [finding.check for finding in findings if finding.level == "error"]
    if as_json:
        print(json.dumps({"ok": not failed, "findings": msgspec.to_builtins(findings)}, indent=2))
    if failed:
        raise GpuloomError(f"the config cannot be served. See: {', '.join(dict.fromkeys(failed))}.")
    if not as_json:
        warnings = sum(finding.level == "warning" for finding in findings)
        print(f"\nNothing found stops the config from being served; {format_count(warnings, 'warning')}.")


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
            "stall, prefix, deep_prompt and deep. Repeat it, or use commas."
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
        measure(server, workloads, model=model, runs=runs, timeout_s=timeout_s, progress=_print_stderr)
    )

    print(json.dumps(asdict(report), indent=2) if as_json else report.table(), flush=True)
    for warning in report.warnings():
        _print_stderr(f"warning: {warning}")
    for error in report.errors():
        _print_stderr(f"error: {error}")
    if report.errors():
        raise typer.Exit(1)


def chat(
    config: ConfigOption = None,
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The maximum tokens per answer.")] = None,
) -> None:
    """Chat with a served model. Each line, typed or piped, is one message."""
    from daemon.cli.console.address import find_server
    from daemon.cli.console.chat import Conversation, first_model, piped_questions, typed_questions
    from daemon.cli.console.client import ServerError

    server = find_server(config, url, api_key)
    model = model or first_model(server)
    conversation = Conversation(server, model, system, max_tokens)
    is_typed = sys.stdin.isatty()
    if is_typed:
        show(f"Chatting with {one_line(model)}. Ctrl-C stops an answer, and Ctrl-D leaves.", sys.stderr)
    for question in filter(str.strip, typed_questions() if is_typed else piped_questions()):
        try:
            conversation.ask(question)
        except ServerError as error:
            if not is_typed:
                raise
            show(f"error: {error}", sys.stderr)


class RepoType(enum.StrEnum):
    MODEL = "model"
    LORA = "lora"


def download(
    repo_id: Annotated[str, typer.Argument(metavar="REPO", help="Such as owner/name.")],
    config: ConfigOption = None,
    repo_type: Annotated[RepoType, typer.Option(help="Into model_dir, or lora_dir.")] = RepoType.MODEL,
    folder_name: Annotated[str, typer.Option(help="Default: the repository's name.")] = "",
    revision: Annotated[str, typer.Option(help="A branch, tag or commit.")] = "",
    token: Annotated[str, typer.Option(help="Default: HF_TOKEN, which other users cannot see.")] = "",
    include: Annotated[list[str] | None, typer.Option(help="Only files of this pattern. Repeat it.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="No files of this pattern. Repeat it.")] = None,
) -> None:
    """Download a model or LoRA adapter, and print its folder. A failure or Ctrl-C leaves nothing behind.

    If gpuloom cannot serve the model, a warning says so before any weights are fetched.
    """
    import asyncio

    from daemon.cli.console.download_progress import progress_display, warn_and_ask
    from daemon.config.load import load_config
    from endpoints.admin.download import DownloadBody, parse_download
    from loaders.files.folder_names import safe_relative_path
    from loaders.sources.download import DownloadError, download_repository

    request = parse_download(
        DownloadBody.model_construct(
            repo_id=repo_id, revision=revision, token=token, include=include or [], exclude=exclude or []
        )
    )
    if (name := safe_relative_path(folder_name.strip() or request.repo_id.rpartition("/")[2])) is None:
        raise DownloadError(
            f"--folder-name is {folder_name!r}. Give a plain name, with no leading / and no `..`."
        )
    defaults = load_config(config).config.model
    folder = (defaults.lora.lora_dir if repo_type == RepoType.LORA else defaults.model_dir) / name
    with progress_display() as on_progress:
        on_unservable = warn_and_ask if repo_type == RepoType.MODEL else None
        asyncio.run(download_repository(request, folder, on_progress, on_unservable))
    show(one_line(str(folder)), sys.stdout)
