"""Check that the API process's memory is flat from 1,000 to 10,000 requests to a tiny model.

    python scripts/soak.py

The requests mix both routes, whole replies and streams, logprobs, refusals and clients that leave. Memory is
the process's resident set, read with no request in flight. The exit status is 1 if it is not flat.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
import psutil

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from scripts.random_model import make_random_model
from tests.support.daemon import Daemon, running_daemon

CLIENTS = 16
READINGS = 10
# The prompts use few distinct words, because the word cache of `tokenizers` would look like a leak.
WORDS = [f"{first}{rest}" for first in "bcdfghlmpst" for rest in ("at", "en", "ill", "old", "un")]
# Over 9,000 requests this is 233 bytes each: less than any one object of a request that could be left behind.
ALLOWED_GROWTH_MIB = 2.0


async def send_request(session: aiohttp.ClientSession, number: int) -> None:
    rng = random.Random(number)
    kind = rng.choice(["whole", "whole", "stream", "stream", "logprobs", "refused", "leaves"])
    # Some bodies are large enough to be read in a thread.
    text, padding = " ".join(rng.choices(WORDS, k=rng.randint(1, 16))), "x" * rng.choice([0, 0, 0, 5000])
    route = rng.choice(["/v1/completions", "/v1/chat/completions"])
    body: dict[str, Any] = {"prompt": text, "messages": [{"role": "user", "content": text}]}
    extras: dict[str, dict[str, Any]] = {
        "whole": {"stop": [text[:3]], "n": rng.randint(1, 2)},
        "stream": {"stream": True, "stream_options": {"include_usage": True}},
        "logprobs": {"logprobs": 5},
        "refused": {"top_p": 2},
        "leaves": {"stream": True, "max_tokens": 4000, "ignore_eos": True},
    }
    fields = {"max_tokens": 4, "user": padding} | body | extras[kind]
    async with session.post(route, json=fields) as response:
        reply = await (response.content.readline() if kind == "leaves" else response.read())
        if response.status != (400 if kind == "refused" else 200) or b"server_error" in reply:
            sys.exit(f"error: request {number} got {response.status}: {reply[:200]!r}")


async def soak(daemon: Daemon, requests: int) -> list[float]:
    """Returns the MiB in use after each tenth of the requests."""
    readings_mib = []
    async with aiohttp.ClientSession(daemon.url, headers={"x-api-key": daemon.api_key}) as session:

        async def send_each(numbers: range) -> None:
            for number in numbers:
                await send_request(session, number)

        for reading in range(READINGS):
            numbers = range(requests * reading // READINGS, requests * (reading + 1) // READINGS)
            await asyncio.gather(*(send_each(numbers[first::CLIENTS]) for first in range(CLIENTS)))
            await asyncio.sleep(0.5)
            readings_mib.append(psutil.Process(daemon.process.pid).memory_info().rss / 2**20)
            print(f"{numbers.stop:>7} requests  {readings_mib[-1]:7.2f} MiB", flush=True)
    return readings_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000, help="the first tenth only warms up")
    requests = parser.parse_args().requests
    if requests < READINGS * CLIENTS:
        parser.error(f"--requests must be at least {READINGS * CLIENTS}")
    with tempfile.TemporaryDirectory() as scratch:
        config = {"model": {"model_name": make_random_model("tiny", Path(scratch) / "tiny")}}
        with running_daemon(Path(scratch), config, environment={"OMP_NUM_THREADS": "1"}) as daemon:
            readings_mib = asyncio.run(soak(daemon, requests))
    growth_mib = readings_mib[-1] - readings_mib[0]
    print(f"Growth: {growth_mib:+.2f} MiB, of {ALLOWED_GROWTH_MIB:g} allowed.")
    if growth_mib > ALLOWED_GROWTH_MIB:
        sys.exit("error: the API process's memory is not flat")


if __name__ == "__main__":
    main()
