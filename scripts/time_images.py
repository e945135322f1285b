"""Sends several large images at once beside text streams, and compares the peak memory with the plan.

    python scripts/random_model.py Qwen3.8-27B-vision FOLDER --vision
    python -m scripts.time_images FOLDER [--images 8] [--size 3840 2160] [--streams 8]

The exit status is 1 if the peak is above the plan.
"""

import argparse
import base64
import io
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median

from PIL import Image

from daemon.cli.bench.workloads import PROMPT_IDS
from loaders.devices.device import MIB
from loaders.devices.inventory import read_inventory
from loaders.settings.hardware import HardwareSettings
from scripts.planning import add_set_option
from scripts.watching import settled_status
from tests.support.daemon import Daemon, running_daemon
from tests.support.live import events

_MAX_SEQ_LEN = 32768
_QUIET_S = 1.0  # for which the streams are timed alone


def random_image_url(width: int, height: int) -> str:
    coarse = Image.frombytes("RGB", (64, 64), random.randbytes(3 * 64 * 64))
    coarse.resize((width, height)).save(file := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def first_token(daemon: Daemon, url: str) -> tuple[float, int]:
    """Returns the seconds that it took, and the prompt's tokens."""
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe this."}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    start_s = time.perf_counter()
    usage = daemon.request("/v1/chat/completions", body, timeout_s=600)["usage"]
    return time.perf_counter() - start_s, usage["prompt_tokens"]


def stream_text(daemon: Daemon, arrivals_s: list[float], done: threading.Event) -> None:
    body = {"prompt": random.choices(PROMPT_IDS, k=128), "ignore_eos": True, "stream": True}
    while not done.is_set():
        with closing(events(daemon, "/v1/completions", body | {"max_tokens": 4096})) as chunks:
            for chunk in chunks:
                if "error" in chunk:
                    raise RuntimeError(f"a text stream failed: {chunk['error']}")
                arrivals_s.append(time.perf_counter())
                if done.is_set():
                    break


def time_beside_streams(daemon: Daemon, urls: list[str], num_streams: int) -> None:
    streams, done = [list[float]() for _ in range(num_streams)], threading.Event()
    with ThreadPoolExecutor(num_streams + len(urls)) as pool:
        jobs = [pool.submit(stream_text, daemon, arrivals_s, done) for arrivals_s in streams]
        try:
            while not (all(streams) or any(job.done() for job in jobs)):
                time.sleep(0.01)
            time.sleep(_QUIET_S)
            start_s = time.perf_counter()
            waits_s = [wait_s for wait_s, _ in pool.map(lambda url: first_token(daemon, url), urls)]
        finally:
            done.set()
    for job in jobs:
        job.result()
    gaps = [(end_s, end_s - last_s) for arrivals_s in streams for last_s, end_s in pairwise(arrivals_s)]
    usual_s = median(gap_s for end_s, gap_s in gaps if end_s <= start_s)
    longest_s = max(gap_s for end_s, gap_s in gaps if end_s > start_s)
    print(
        f"{len(urls)} at once: first tokens after {min(waits_s):.2f} to {max(waits_s):.2f} s, median "
        f"{median(waits_s):.2f}. The longest gap in {num_streams} text streams was {longest_s * 1e3:.0f} ms, "
        f"and their median gap before was {usual_s * 1e3:.1f} ms"
    )


def stays_in_plan(daemon: Daemon) -> bool:
    workers = settled_status(daemon)["workers"]
    for worker in workers:
        planned, peak = worker["planned_bytes"] // MIB, worker["peak_memory_bytes"] // MIB
        print(f"device {worker['device']}: {planned:,} MiB planned, {peak:,} MiB at the peak")
    return all(worker["peak_memory_bytes"] <= worker["planned_bytes"] for worker in workers)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a model with an image encoder")
    parser.add_argument("--images", type=int, default=8, help="requests with one image each")
    parser.add_argument("--size", type=int, nargs=2, default=(3840, 2160), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--streams", type=int, default=8, help="text streams that run meanwhile")
    parser.add_argument("--runs", type=int, default=2)
    add_set_option(parser)
    options = parser.parse_args()
    model = {"model_name": options.folder.resolve(), "vision": True, "max_seq_len": _MAX_SEQ_LEN}
    config, start_s = {"model": model | dict(options.set)}, time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch, running_daemon(Path(scratch), config) as daemon:
        print(f"ready in {time.perf_counter() - start_s:.1f} s")
        for _ in range(options.runs):
            url, *urls = (random_image_url(*options.size) for _ in range(1 + options.images))
            (wait_s, tokens), (again_s, _) = first_token(daemon, url), first_token(daemon, url)
            print(
                f"one alone, in {tokens:,} tokens: first token after {wait_s:.2f} s, and again {again_s:.2f}"
            )
            time_beside_streams(daemon, urls, options.streams)
        if not read_inventory(HardwareSettings())[0].uuid:
            print("the peak is measured on a GPU only")
        elif not stays_in_plan(daemon):
            sys.exit("error: the peak is above the plan")


if __name__ == "__main__":
    main()
