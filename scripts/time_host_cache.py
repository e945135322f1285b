"""Compares the first token of a prompt that is computed with that of one which was evicted to host memory.

    python -m scripts.time_host_cache FOLDER [--tokens 30000] [--host-mib 16384]

The KV cache holds one such prompt, so each evicts the one before it. If the first prompt returns as soon as
the second is answered, it is loaded while the second is saved. After a pause, the saving is done already.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from daemon.cli.bench.workloads import PROMPT_IDS
from tests.support.daemon import Daemon, running_daemon

PAUSES_S = 0.0, 0.0, 0.5, 0.5


def first_token(daemon: Daemon, prompt: list[int]) -> tuple[float, int]:
    """Returns the milliseconds that it took, and how many tokens were found in a cache."""
    start_s = time.perf_counter()
    reply = daemon.request("/v1/completions", {"prompt": prompt, "max_tokens": 1}, timeout_s=600)
    return (time.perf_counter() - start_s) * 1e3, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a model, as scripts/random_model.py writes one")
    parser.add_argument("--tokens", type=int, default=30_000, help="the length of each prompt")
    parser.add_argument("--host-mib", type=int, default=16_384, help="memory.sysmem_kv_cache")
    options = parser.parse_args()
    context = (options.tokens // 256 + 1) * 256
    model = {"model_name": options.folder.resolve(), "max_seq_len": context, "cache_size": context}
    config = {"model": model, "memory": {"sysmem_kv_cache": options.host_mib}}
    with tempfile.TemporaryDirectory() as scratch, running_daemon(Path(scratch), config) as daemon:
        for pause_s in PAUSES_S:
            prompt, other = (random.choices(PROMPT_IDS, k=options.tokens) for _ in range(2))
            computed_ms, _ = first_token(daemon, prompt)
            first_token(daemon, other)
            time.sleep(pause_s)
            restored_ms, cached_tokens = first_token(daemon, prompt)
            print(
                f"computed in {computed_ms:.0f} ms; after a pause of {pause_s} s, {cached_tokens:,} tokens "
                f"came back in {restored_ms:.0f} ms: {computed_ms / restored_ms:.1f} times sooner"
            )


if __name__ == "__main__":
    main()
