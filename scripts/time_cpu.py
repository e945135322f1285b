"""Times one stream of SmolLM2-135M on the CPU: gpuloom through HTTP, against transformers' `generate`.

    python -m scripts.time_cpu

Both run the `single` workload: gpuloom with its default settings, and transformers in float32 and in
bfloat16. They take turns, since a machine's speed drifts. Trust only rounds in which other programs left the
cores alone: transformers suffers far more from them than gpuloom.
"""

import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

from daemon.cli.bench.measure import measure
from daemon.cli.bench.workloads import PROMPT_IDS, choose_workloads
from daemon.cli.console.address import ServerAddress, find_server
from loaders.settings.model import ModelSettings
from loaders.sources.hub import locate_model
from tests.support.daemon import running_daemon

(SINGLE,) = choose_workloads(["single"])
ROUNDS = 3


def gpuloom_tokens_per_s(target: ServerAddress) -> float:
    report = asyncio.run(
        measure(target, [SINGLE], model=None, runs=1, timeout_s=600, progress=lambda _: None)
    )
    if (tokens_per_s := report.workloads[0].median) is None:
        raise SystemExit(f"error: {report.errors()[0]}")
    return tokens_per_s


def transformers_tokens_per_s(model: Any) -> float:
    def generate_s(tokens: int) -> float:
        prompt, started_s = (
            torch.tensor([random.choices(PROMPT_IDS, k=SINGLE.prompt_tokens)]),
            time.monotonic(),
        )
        model.generate(prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        return time.monotonic() - started_s

    generate_s(4)
    return (SINGLE.output_tokens - 1) / (generate_s(SINGLE.output_tokens) - generate_s(1))


def others_cpu_s() -> float:
    """Returns the CPU time used so far by programs other than this one and its daemon."""
    machine, own = psutil.cpu_times(), psutil.Process()
    own_s = sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))
    return float(machine.user + machine.nice + machine.system - own_s)


def comparison(ours: float, float32: float, bfloat16: float) -> str:
    return (
        f"gpuloom {ours:.1f} tokens/s, transformers {float32:.1f} in float32 and {bfloat16:.1f} in bfloat16: "
        f"{ours / max(float32, bfloat16):.2f} times the faster"
    )


def main() -> None:
    folder = locate_model(
        ModelSettings(model_name="HuggingFaceTB/SmolLM2-135M-Instruct"), download="everything"
    )
    config, no_gpu = {"model": {"model_name": folder}}, {"CUDA_VISIBLE_DEVICES": ""}
    dtypes, rounds = (torch.float32, torch.bfloat16), []
    models = [AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in dtypes]
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch, running_daemon(Path(scratch), config, environment=no_gpu):
        target = find_server(Path(scratch) / "config.yml", None, None)
        for number in range(1, ROUNDS + 1):
            started_s, others_before_s = time.monotonic(), others_cpu_s()
            rounds.append((gpuloom_tokens_per_s(target), *map(transformers_tokens_per_s, models)))
            cores = (others_cpu_s() - others_before_s) / (time.monotonic() - started_s)
            print(f"{number}: {comparison(*rounds[-1])}; other programs took {cores:.2f} cores", flush=True)
    print(f"medians: {comparison(*map(statistics.median, zip(*rounds, strict=True)))}")


if __name__ == "__main__":
    main()
