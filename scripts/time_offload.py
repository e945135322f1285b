"""Times a model whose experts are offloaded, beside what the host link allows for the bytes that missed.

    python -m scripts.time_offload FOLDER [--gpu-gib 22.5]

The exit status is 1 if the peak memory, on the GPU or on the host, is above the plan.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from daemon.cli.bench.workloads import PROMPT_IDS
from loaders.devices.device import MIB
from loaders.planner.budget import WORKER_HOST_BYTES
from scripts.watching import settled_status, watching_peak
from tests.support.daemon import Daemon, running_daemon

OUTPUT_TOKENS = 256
STREAM_PROMPT_TOKENS = 129  # All but the last token fill whole blocks of the prefix cache.
LONG_PROMPT_TOKENS = 16_384


def complete(daemon: Daemon, prompts: list[list[int]], max_tokens: int) -> float:
    """Sends the prompts at once, and returns the seconds until the last answer."""
    bodies = [
        {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        for prompt in prompts
    ]
    started_s = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(partial(daemon.request, "/v1/completions", timeout_s=600), bodies))
    return time.perf_counter() - started_s


def time_streams(daemon: Daemon, count: int, link_bytes_per_s: float) -> None:
    """The prompts are prefilled first, so that the time and the misses are those of decoding alone."""
    prompts = [random.choices(PROMPT_IDS, k=STREAM_PROMPT_TOKENS) for _ in range(count)]
    complete(daemon, prompts, 1)
    [before] = settled_status(daemon)["replicas"]
    seconds = complete(daemon, prompts, OUTPUT_TOKENS)
    [after] = settled_status(daemon)["replicas"]
    hits, misses, fetched_bytes = (
        after[key] - before[key] for key in ("expert_hits", "expert_misses", "expert_fetched_bytes")
    )
    print(
        f"{count} x {OUTPUT_TOKENS} tokens: {count * OUTPUT_TOKENS / seconds:,.1f} tokens/s, with a hit rate "
        f"of {hits / (hits + misses):.0%}. A step fetches {fetched_bytes / OUTPUT_TOKENS / 1e6:,.0f} MB, so "
        f"this is {fetched_bytes / seconds / link_bytes_per_s:.0%} of what the link allows"
    )


def time_long_prompt(daemon: Daemon) -> None:
    seconds = complete(daemon, [random.choices(PROMPT_IDS, k=LONG_PROMPT_TOKENS)], 1)
    print(f"A prompt of {LONG_PROMPT_TOKENS:,} tokens: {LONG_PROMPT_TOKENS / seconds:,.0f} tokens/s")


def anonymous_bytes() -> int:
    """The host memory of this script's descendants, without the mapped files that the kernel can reclaim."""
    total_bytes = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            usage = process.memory_info()
            total_bytes += usage.rss - usage.shared
    return total_bytes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="an MoE model, as scripts/random_model.py writes one")
    parser.add_argument("--gpu-gib", type=float, default=22.5, help="how much of the first GPU it may use")
    options = parser.parse_args()
    ceilings = json.loads(subprocess.check_output([sys.executable, "-m", "scripts.ceilings"]))
    if not (link_bytes_per_s := ceilings["host_link_bytes_per_s"]):
        sys.exit("error: this script needs a GPU")
    print(f"{ceilings['device']}: the link carries {link_bytes_per_s / 1e9:.1f} GB/s")

    model = {"model_name": options.folder.resolve(), "expert_offload": True, "gpu_split": [options.gpu_gib]}
    with (
        watching_peak(anonymous_bytes) as host_peak,
        tempfile.TemporaryDirectory() as scratch,
        running_daemon(Path(scratch), {"model": model}) as daemon,
    ):
        time_streams(daemon, 1, link_bytes_per_s)
        time_streams(daemon, 8, link_bytes_per_s)
        time_long_prompt(daemon)
        [worker] = settled_status(daemon)["workers"]
        available_bytes = psutil.virtual_memory().available
        daemon.request("/v1/model/unload", {})
        print(
            f"Unloading gave the host {(psutil.virtual_memory().available - available_bytes) / MIB:,.0f} MiB"
        )

    peaks = {
        "GPU": (worker["peak_memory_bytes"], worker["planned_bytes"]),
        "Host": (host_peak.used_bytes, worker["host_bytes"] + WORKER_HOST_BYTES),
    }
    for name, (peak_bytes, planned_bytes) in peaks.items():
        print(f"{name}: {planned_bytes / MIB:,.0f} MiB planned, {peak_bytes / MIB:,.0f} MiB at the peak")
    if any(peak_bytes > planned_bytes for peak_bytes, planned_bytes in peaks.values()):
        sys.exit("error: a peak is above the plan")


if __name__ == "__main__":
    main()
