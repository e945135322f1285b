"""Start the daemon on one device with a random-weight model, check it, and time it.

    python scripts/benchmark.py Llama-3.1-8B
    python scripts/benchmark.py Qwen3.8-27B --quantized gptq --workload single,deep_prompt,team
    python scripts/benchmark.py Llama-3.1-8B --quantized Q4_K_M --workload single,team

The exit status is 1 if a check or a request fails, or if the card's memory rises above the plan.
CUDA_VISIBLE_DEVICES chooses the card: the first visible one is used.
"""

import argparse
import json
import math
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import yaml

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from daemon.cli.bench.measure import Report, Result
from daemon.cli.bench.workloads import Workload, choose_workloads
from daemon.cli.console.client import quote_reply
from daemon.config.load import load_config
from loaders.devices.inventory import read_inventory
from loaders.errors import GpuloomError
from loaders.planner.explain.report_json import turns_json
from loaders.planner.plan import ModelPlan
from loaders.settings.hardware import HardwareSettings
from loaders.settings.model import ModelSettings
from loaders.sources.hub import locate_model
from loaders.sources.model_source import open_source
from scripts.planning import add_set_option, decode_step_bytes, model_settings, plan_config
from scripts.watching import card_memory, watching_peak, watching_verdicts
from tests.support.daemon import GPULOOM, Daemon, DaemonError, checkout_environment, running_daemon

RANDOM_MODEL_FLAGS = ("layers", "dtype", "quantized")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
LOG_LINES_ON_FAILURE = 80
MIB = 1 << 20


class BenchmarkError(Exception):
    """A step failed."""


def run_step(step: str, command: Sequence[str | Path], environment: Mapping[str, str]) -> str:
    """Steps that need torch run in a child process, so their CUDA context is gone when the daemon starts."""
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if child.returncode != 0:
        raise BenchmarkError(f"{step} failed with status {child.returncode}\n{child.stdout}".strip())
    return child.stdout


def provide_model(options: argparse.Namespace, scratch: Path, environment: Mapping[str, str]) -> Path:
    """Returns a folder or a GGUF file."""
    given = Path(options.model)
    flags = [f"--{name}={value}" for name in RANDOM_MODEL_FLAGS if (value := vars(options)[name]) is not None]
    if not any(path.suffix in WEIGHT_SUFFIXES for path in (given.iterdir() if given.is_dir() else [given])):
        given, started_s = scratch / "random-model", time.monotonic()
        command = [sys.executable, "-m", "scripts.random_model", *flags, "--", options.model, given]
        run_step("making the model", command, environment)
        say(f"random weights written in {time.monotonic() - started_s:.1f} s")
    elif flags:
        raise BenchmarkError(f"{flags[0]} shapes a new model, but {given} has weights already")
    return locate_model(ModelSettings(model_name=str(given.absolute())), download="everything")


def report_weights(daemon: Daemon, path: Path, plan: ModelPlan) -> dict[str, int | None]:
    source, (worker, *_) = open_source(path), daemon.status()["models"][0]["workers"]
    files = {tensor.values.path for tensor in source.find_checkpoint(source.read_spec()).values()}
    sizes = {
        "stored_bytes": sum(Path(file).stat().st_size for file in files),
        "planned_bytes": plan.replicas[0].shards[0].weights_bytes,
        "loaded_bytes": worker["measured_weights_bytes"],
    }
    known = (f"{size / MIB:,.1f} MiB {name.removesuffix('_bytes')}" for name, size in sizes.items() if size)
    say(f"weights: {', '.join(known)}")
    return sizes


def check_answers(daemon: Daemon) -> None:
    greedy = {
        "model": daemon.status()["models"][0]["id"],
        "temperature": 0,
        "ignore_eos": True,
        "max_tokens": 32,
    }
    chat = daemon.request(
        "/v1/chat/completions", {**greedy, "messages": [{"role": "user", "content": "Hello"}]}
    )
    message = chat["choices"][0]["message"]
    if (
        not (message["content"] or message.get("reasoning_content"))
        or chat["usage"]["completion_tokens"] != 32
    ):
        raise BenchmarkError(f"the chat was not answered in full: {chat}")

    def complete(first_id: int) -> Any:
        # The prompt is shorter than a KV cache block, as a prefix hit could change the rounding and a token.
        prompt = list(range(first_id, first_id + 12))
        return daemon.request("/v1/completions", {**greedy, "prompt": prompt, "logprobs": 1})["choices"][0]

    first, other, again = complete(300), complete(400), complete(300)
    if not all(value is not None and math.isfinite(value) for value in first["logprobs"]["token_logprobs"]):
        raise BenchmarkError(f"the logprobs are not finite: {first['logprobs']['token_logprobs']}")
    if first["logprobs"]["tokens"] != again["logprobs"]["tokens"]:
        raise BenchmarkError(f"greedy tokens did not repeat: {first['text']!r}, then {again['text']!r}")
    if first["text"] == other["text"]:
        raise BenchmarkError(f"two different prompts both gave {first['text']!r}")
    say("checks passed: a chat is answered, logprobs are finite, greedy tokens repeat and follow the prompt")


def time_daemon(
    config_file: Path, workloads: Sequence[str], runs: int, environment: Mapping[str, str]
) -> Report:
    flags = [f"--config={config_file}", f"--runs={runs}", *(f"--workload={name}" for name in workloads)]
    # A failed workload gives status 1 and still a report, which holds its error.
    child = subprocess.run([*GPULOOM, "bench", "--json", *flags], env=environment, stdout=subprocess.PIPE)
    if not child.stdout:
        raise BenchmarkError(f"gpuloom bench failed with status {child.returncode}")
    return msgspec.json.decode(child.stdout, type=Report)


def time_watched(daemon: Daemon, timed: Result, config_file: Path, environment: Mapping[str, str]) -> object:
    """Times the workload again while /v1/status is polled, and counts the bottleneck verdicts."""
    with watching_verdicts(daemon) as causes:
        [again] = time_daemon(config_file, [timed.name], len(timed.runs), environment).workloads
    if again.median is None or timed.median is None:
        raise BenchmarkError(f"{timed.name} failed: {again.error or timed.error}")
    verdicts = ", ".join(f"{cause} {count} times" for cause, count in causes.most_common()) or "no verdict"
    change = again.median / timed.median - 1
    say(f"{timed.name}, watched: {again.median:,.1f} {again.unit} ({change:+.1%}); {verdicts}")
    return {"median": again.median, "verdicts": causes}


def describe_plan(plan: ModelPlan) -> str:
    limits, (replica, *_) = plan.limits, plan.replicas
    facts = {
        "max_seq_len": limits.max_seq_len,
        "max_batch_size": limits.max_batch_size,
        "cache_tokens": replica.cache_tokens,
        "window_tokens": limits.window_tokens,
        "state_slots": limits.state_slots,
    }
    return "planned: " + ", ".join(f"{name} {value:,}" for name, value in facts.items() if value)


def report_bandwidth(
    plan: ModelPlan, workloads: Sequence[Workload], report: Report, read_bytes_per_s: float
) -> dict[str, float]:
    """Returns each single stream's share of the bandwidth. It is unknown if a step may yield more tokens."""
    shares = {}
    for workload, timed in zip(workloads, report.workloads, strict=True):
        if workload.measure == "decode" and timed.median and not plan.limits.draft_tokens:
            step_bytes = decode_step_bytes(plan, workload)
            shares[workload.name] = share = step_bytes * timed.median / read_bytes_per_s
            say(
                f"{workload.name}: a step reads about {step_bytes / 1e9:,.2f} GB, "
                f"so it reaches {share:.1%} of the measured {read_bytes_per_s / 1e9:,.0f} GB/s"
            )
    return shares


def benchmark(options: argparse.Namespace, scratch: Path, results: dict[str, Any]) -> None:
    """Fills `results` as it goes, so that a failure keeps what was measured before it."""
    workloads, problems = choose_workloads(options.workload), []
    uuid = read_inventory(HardwareSettings())[0].uuid  # None for the CPU
    one_card = {"CUDA_VISIBLE_DEVICES": uuid} if uuid else {}
    environment = checkout_environment() | one_card

    folder = provide_model(options, scratch, environment)
    ceilings = json.loads(
        run_step("measuring the ceilings", [sys.executable, "-m", "scripts.ceilings"], environment)
    )
    results["ceilings"] = ceilings
    say(
        f"{ceilings['device']}, torch {ceilings['torch']}: "
        f"reads {ceilings['read_bytes_per_s'] / 1e9:,.0f} GB/s, "
        f"multiplies {ceilings['bfloat16_flop_per_s'] / 1e12:,.2f} TFLOP/s in bfloat16"
    )

    config = {"model": model_settings(folder, workloads) | dict(options.set)}
    config_file = scratch / "config.yml"
    config_file.write_text(yaml.safe_dump(config), encoding="utf-8")
    plan = plan_config(load_config(config_file, environment=environment), environment)
    planned_bytes = sum(device.planned_bytes for device in plan.devices)
    results |= {"plan": turns_json([plan]), "planned_bytes": planned_bytes}
    say(describe_plan(plan.models[0]))

    with ExitStack() as stack:
        peak = stack.enter_context(watching_peak(stack.enter_context(card_memory(uuid)))) if uuid else None
        started_s = time.monotonic()
        daemon = stack.enter_context(running_daemon(scratch, config, environment=one_card, wait_ready=False))
        daemon.wait_ready(timeout_s=1800)
        results["ready_s"] = time.monotonic() - started_s
        say(f"ready in {results['ready_s']:.1f} s")
        results["weights"] = report_weights(daemon, folder, plan.models[0])
        start_up_peak_bytes = peak.used_bytes if peak else 0
        try:
            check_answers(daemon)
        except BenchmarkError as error:  # The timings help to find the cause, and a start is slow.
            say(f"a check failed: {error}")
            problems.append(str(error))
        report = time_daemon(config_file, options.workload, options.runs, environment)
        results["bench"] = asdict(report)
        say(report.table())
        results["bandwidth_shares"] = report_bandwidth(
            plan.models[0], workloads, report, ceilings["read_bytes_per_s"]
        )
        if options.verdicts and not report.errors():
            results["watched"] = {
                timed.name: time_watched(daemon, timed, config_file, environment)
                for timed in report.workloads
            }

    problems += report.errors()
    if peak is None:
        say(f"memory: {planned_bytes / MIB:,.0f} MiB planned; the peak is measured on a GPU only")
    else:
        results["peak_bytes"] = peak.used_bytes
        say(
            f"memory: {planned_bytes / MIB:,.0f} MiB planned, {peak.used_bytes / MIB:,.0f} MiB at the peak "
            f"({start_up_peak_bytes / MIB:,.0f} MiB before the first request)"
        )
        if peak.used_bytes > planned_bytes:
            problems.append(f"the peak is {(peak.used_bytes - planned_bytes) / MIB:,.0f} MiB above the plan")
    if problems:
        raise BenchmarkError("; ".join(problems))


def say(message: str) -> None:
    print(message, flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a name in examples/shapes, a config.json, a folder with weights, or a GGUF file")
    add("--layers", type=int, help="layers of the random model (default: the shape's)")
    add("--dtype", help="type of the random model's weights (default: the shape's)")
    add("--quantized", help="the random model's weight format, as for scripts/random_model.py")
    add("--workload", action="append", default=[], help="as for gpuloom bench (default: its first five)")
    add("--runs", type=int, default=3, help="timed runs of each workload (default: 3)")
    add_set_option(parser)
    add("--verdicts", action="store_true", help="time each workload again while /v1/status is read")
    add("--out", type=Path, metavar="FOLDER", help="keep benchmark.json and daemon.log here")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"error": None}
    with tempfile.TemporaryDirectory(prefix="gpuloom-benchmark-") as scratch:
        try:
            benchmark(options, Path(scratch), results)
        except urllib.error.HTTPError as error:
            results["error"] = f"{error.url} answered {error.code}: {quote_reply(error.read())}"
        except DaemonError as error:
            results["error"] = str(error).partition(":\n")[0]
        except (BenchmarkError, GpuloomError, OSError) as error:
            results["error"] = str(error)
        except KeyboardInterrupt:
            results["error"] = "interrupted"
        log_file = Path(scratch) / "daemon.log"
        log = log_file.read_text(encoding="utf-8", errors="replace") if log_file.exists() else ""
    if options.out:
        (options.out / "benchmark.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        (options.out / "daemon.log").write_text(log, encoding="utf-8")
    if results["error"]:
        if log:
            print(
                "The daemon's log ends:", *log.splitlines()[-LOG_LINES_ON_FAILURE:], sep="\n", file=sys.stderr
            )
        sys.exit(f"error: {results['error']}")


if __name__ == "__main__":
    # If a time limit stops the script, it still shows the log and removes its gigabytes of weights.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
