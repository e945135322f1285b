"""The subcommands that work on this machine's config, cards and model folders."""

import enum
import json
import sys
from typing import Annotated

import typer

from daemon.cli.commands.options import CacheModeOption, ConfigOption, MaxSeqLenOption, QuantizationOption
from daemon.cli.console.terminal import one_line, print_stderr, show
from loaders.errors import GpuloomError

_MAX_CHECK_TIMEOUT_S = 86_400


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
    fallback_model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_HUB_ID", help="Serve this model until a config.yml is written."),
    ] = None,
) -> None:
    """Serve the config's models until interrupted."""
    import uvloop

    from daemon.config.load import DEFAULT_FILE, LoadedConfig, load_config
    from daemon.server import run_daemon
    from daemon.service.log import start_logging

    start_logging()
    flags = _model_flags(
        model_name=model, quantization=quantization, max_seq_len=max_seq_len, cache_mode=cache_mode
    )
    flags |= {"network.host": host, "network.port": port}

    def read_config() -> LoadedConfig:
        loaded = load_config(config, flags)
        if fallback_model and loaded.path is None and not loaded.config.served_models:
            return load_config(config, flags | _model_flags(model_name=fallback_model))
        return loaded

    uvloop.run(run_daemon(config or DEFAULT_FILE, read_config))


def check(
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of YAML.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print only the problems.")] = False,
) -> None:
    """Validate the config and print it in full, under the current key names. Needs no model files."""
    from daemon.config.effective import effective_config, effective_yaml
    from daemon.config.load import load_config

    loaded = load_config(config)
    for warning in loaded.warnings:
        print_stderr(f"warning: {warning}")
    if loaded.path is None:
        print_stderr("note: there is no config.yml in this folder, so no file was read")
    elif not loaded.config.served_models:
        print_stderr("note: the config names no model; set model.model_name")
    if quiet:
        return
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
            help="Plan this model instead of the config's. Of a hub id, only the config is fetched. "
            "Of a repository or folder with several GGUF quantizations, all are compared.",
        ),
    ] = None,
    quantization: QuantizationOption = None,
    max_seq_len: MaxSeqLenOption = None,
    cache_mode: CacheModeOption = None,
    gpus: GpusOption = None,
    host_ram: Annotated[
        str | None,
        typer.Option(
            metavar="GIB", help="The machine's RAM. With --gpus, the default is as much as it needs."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the drawing.")] = False,
) -> None:
    """Show the models' placement, and exit with 1 if they do not fit. Their config.json is enough."""
    from daemon.cli.commands.quantizations import draw_quantizations, plan_quantizations, quantizations_json
    from daemon.config.load import load_config
    from daemon.reconciler.resolve import resolve_config
    from loaders.devices.description import describe_host, describe_machine
    from loaders.devices.host_memory import read_host_memory
    from loaders.devices.inventory import read_inventory
    from loaders.planner.explain.report import draw_turns
    from loaders.planner.explain.report_json import turns_json
    from loaders.planner.planner import plan_turns
    from loaders.planner.request import PlanRequest

    flags = _model_flags(
        model_name=model, quantization=quantization, max_seq_len=max_seq_len, cache_mode=cache_mode
    )
    loaded = load_config(config, flags)
    for warning in loaded.warnings:
        print_stderr(f"warning: {warning}")
    if model and loaded.path and not config:
        print_stderr(f"note: as with `gpuloom serve --model`, the other settings come from {loaded.path}")
    embeddings = loaded.config.embeddings
    if not loaded.config.served_models and not embeddings.embedding_model_name:
        source = f"{loaded.path} names none" if loaded.path else "this folder has no config.yml"
        raise GpuloomError(
            f"There is no model to plan: {source}. Pass --model, or set model.model_name in a config file."
        )

    hardware = loaded.config.hardware
    if gpus is not None and hardware.virtual_gpus:
        print_stderr("note: --gpus takes the place of hardware.virtual_gpus")
    devices = read_inventory(hardware) if gpus is None else describe_machine(gpus)
    host = read_host_memory() if gpus is None else None
    machine = PlanRequest(
        (),
        devices,
        link_route=hardware.link_route,
        host=host if host_ram is None else describe_host(host_ram),
    )
    if model and (options := plan_quantizations(loaded.config, machine)):
        print(
            json.dumps(quantizations_json(options), indent=2)
            if as_json
            else draw_quantizations(model, options)
        )
        raise typer.Exit(0 if any(option.plan for option in options) else 1)
    models, encoders, warnings = resolve_config(loaded)
    for warning in warnings:
        print_stderr(f"warning: {warning}")
    plans = plan_turns(machine.with_models([*models, *encoders]))
    for warning in dict.fromkeys(own for plan in plans for placed in plan.models for own in placed.warnings):
        print_stderr(f"warning: {warning}")
    print(json.dumps(turns_json(plans), indent=2) if as_json else draw_turns(plans))
    if not all(plan.fits for plan in plans):
        raise typer.Exit(1)


def doctor(
    config: ConfigOption = None,
    timeout_s: Annotated[
        float, typer.Option("--timeout", help="Seconds that a check may go without an answer.")
    ] = 60,
    self_test: Annotated[
        bool,
        typer.Option(
            "--self-test",
            help="Instead, serve a small random model over each strategy and transport, and compare its "
            "tokens with one device's. The report can be pasted into a bug report.",
        ),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the driver, cards, links, port and models, and exit with 1 if the config cannot be served."""
    import msgspec

    from daemon.cli.doctor.checks import run_checks
    from daemon.cli.doctor.messages import format_finding
    from daemon.cli.doctor.self_test import run_self_test
    from loaders.planner.explain.phrases import format_count

    if not 0 < timeout_s <= _MAX_CHECK_TIMEOUT_S:
        raise GpuloomError(
            f"--timeout must be above 0 and at most {_MAX_CHECK_TIMEOUT_S:,} s, not {timeout_s:g}"
        )
    findings = []
    for finding in (run_self_test if self_test else run_checks)(config, timeout_s):
        findings.append(finding)
        if not as_json:
            show(format_finding(finding), sys.stdout)
    failed = [finding.check for finding in findings if finding.level == "error"]
    if as_json:
        print(json.dumps({"ok": not failed, "findings": msgspec.to_builtins(findings)}, indent=2))
    if failed:
        problem = "the self-test failed" if self_test else "the config cannot be served"
        raise GpuloomError(f"{problem}. See: {', '.join(dict.fromkeys(failed))}.")
    if not as_json:
        warnings = sum(finding.level == "warning" for finding in findings)
        verdict = "The self-test passed" if self_test else "Nothing found stops the config from being served"
        print(f"\n{verdict}; {format_count(warnings, 'warning')}.")


class RepoType(enum.StrEnum):
    MODEL = "model"
    LORA = "lora"


def download(
    repo_id: Annotated[str, typer.Argument(metavar="REPO", help="Such as owner/name, or owner/name:Q4_K_M.")],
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
    from daemon.config.partial import load_partial_config
    from endpoints.admin.download import DownloadBody, parse_download
    from loaders.files.folder_names import safe_relative_path
    from loaders.sources.download import DownloadError, download_repository

    request = parse_download(
        DownloadBody.model_construct(
            repo_id=repo_id, revision=revision, token=token, include=include or [], exclude=exclude or []
        )
    )
    if (name := safe_relative_path(folder_name.strip() or repo_id.rpartition("/")[2])) is None:
        raise DownloadError(
            f"--folder-name is {folder_name!r}. Give a plain name, with no leading / and no `..`."
        )
    is_lora = repo_type == RepoType.LORA
    loaded, error = load_partial_config(config, ["lora.lora_dir" if is_lora else "model.model_dir"])
    if error:
        print_stderr(f"warning: {error}")
    defaults = loaded.config.model
    folder = (defaults.lora.lora_dir if is_lora else defaults.model_dir) / name
    with progress_display() as on_progress:
        on_unservable = None if is_lora else warn_and_ask
        asyncio.run(download_repository(request, folder, on_progress, on_unservable))
    show(one_line(str(folder)), sys.stdout)
