"""Loads to put on a daemon that serves a random model, and what must hold afterwards."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from backends.protocol.messages import HEARTBEAT_S
from loaders.devices.device import MIB
from tests.support.daemon import Daemon
from tests.support.serving import greedy


def random_prompt(length: int, seed: int, vocab_size: int = 30_000) -> list[int]:
    return random.Random(seed).choices(range(300, vocab_size), k=length)


def scored_answers(daemon: Daemon, prompts: list[list[int]], count: int) -> list[Any]:
    """The logprobs of each prompt and its greedy tokens, all asked for at once, with unlike lengths."""

    def ask(number: int) -> Any:
        return greedy(daemon, prompts[number], count + number, echo=True, logprobs=0)["logprobs"]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(ask, range(len(prompts))))


def put_under_worst_load(daemon: Daemon, model: Any, batch_size: int) -> None:
    """On every replica: a full batch with every sampler on, while a full-length prompt is scored."""
    common = {"model": model["id"], "logprobs": 20, "ignore_eos": True, "top_p": 0.9, "top_k": 500}
    common |= {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": {"7": 1}}
    copies = len(model["replicas"])
    streams = [{"prompt": random_prompt(8, seed), "max_tokens": 12} for seed in range(copies * batch_size)]
    long_prompts = [
        {"prompt": random_prompt(model["max_seq_len"] - 2, seed), "max_tokens": 2, "echo": True}
        for seed in range(copies)
    ]

    def ask(body: dict[str, Any]) -> None:
        usage = daemon.request("/v1/completions", common | body, timeout_s=500)["usage"]
        assert usage["completion_tokens"] == body["max_tokens"]

    bodies = [*streams[copies:], *long_prompts, *streams[:copies]]
    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(ask, bodies))


def assert_peaks_match_the_plan(daemon: Daemon) -> None:
    time.sleep(3 * HEARTBEAT_S)  # for a reading taken after the load
    wrong = []
    for model in daemon.status()["models"]:
        shards = [shard for replica in model["plan"]["replicas"] for shard in replica["shards"]]
        for worker, shard in zip(model["workers"], shards, strict=True):
            planned, peak = worker["planned_bytes"], worker["peak_memory_bytes"]
            assert peak is not None, "this driver does not list memory by process"
            line = (
                f"{model['id']} on device {worker['device']}: planned {planned // MIB} MiB, "
                f"peak {peak // MIB}; overhead planned {shard['overhead_bytes'] // MIB}, "
                f"profiled {worker['measured_overhead_bytes'] // MIB}"
            )
            print(line)
            if not 0 <= planned - peak <= max(0.05 * planned, 512 * MIB):
                wrong.append(line)
    assert not wrong
