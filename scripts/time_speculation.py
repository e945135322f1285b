"""Measures what a step with draft tokens costs on a GPU, and the acceptance rate from which it pays.

    python -m scripts.time_speculation FOLDER DRAFT_FOLDER

The engine runs in this process. A step's time does not depend on the weights, so they may be random.
"""

import argparse
import gc
import random
import statistics
import time
from bisect import bisect_left
from pathlib import Path

import torch
from msgspec.structs import replace

from backends.engine.engine import Engine
from backends.engine.model_runner import ModelRunner
from backends.protocol.requests import Request
from backends.protocol.sampling_params import SamplingParams
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence
from backends.speculative.proposers import DraftModelProposer, NgramProposer, Proposal, Proposer, Wanted
from backends.speculative.speculator import Speculator
from daemon.cli.bench.client import PROMPT_IDS
from scripts.profile_steps import CACHE_BLOCKS, LIMITS, load_runner
from tests.support.engine import AlwaysDraft

DRAFT_TOKENS = 4
TIMED_STEPS = 60


class AlwaysMatching(NgramProposer):
    """Searches as usual, and proposes something where it finds nothing."""

    def can_propose(self, sequence: Sequence) -> bool:
        super().can_propose(sequence)
        return True

    def propose(self, wanted: Wanted) -> Proposal:
        return {chunk.sequence.id: [0] * count for chunk, count in wanted} | super().propose(wanted)[0], True


def step_ms(runner: ModelRunner, draft: ModelRunner | None, streams: int, drafts: bool) -> float:
    scheduler = Scheduler(replace(LIMITS, draft_tokens=DRAFT_TOKENS), CACHE_BLOCKS)
    vocab_size = runner.model.spec.vocab_size
    proposer: Proposer = DraftModelProposer(draft, scheduler, vocab_size) if draft else AlwaysMatching(2)
    speculator = Speculator(scheduler, proposer, False, AlwaysDraft) if drafts else None
    engine = Engine(scheduler, runner, lambda step: None, 1, True, speculator)
    for number in range(streams):
        scheduler.add(Sequence(number, Request(random.choices(PROMPT_IDS, k=512), 1000, SamplingParams(0))))
    times_ms = []
    for _ in range(TIMED_STEPS + 20):
        started_s = time.perf_counter()
        engine.advance()
        times_ms.append(1000 * (time.perf_counter() - started_s))
    engine.drain()
    return statistics.median(times_ms[-TIMED_STEPS:])


def break_even_percent(cost: float) -> int:
    """Returns the acceptance rate at which a step yields as many tokens as it costs plain steps."""
    return bisect_left(
        range(101), cost, key=lambda percent: sum((percent / 100) ** n for n in range(DRAFT_TOKENS + 1))
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", type=Path, nargs=2)
    runner, draft = map(load_runner, parser.parse_args().folders)
    gc.freeze()
    for streams in (1, 8):
        plain_ms = step_ms(runner, None, streams, drafts=False)
        for name, source in (("n-grams", None), ("draft model", draft)):
            cost = (drafted_ms := step_ms(runner, source, streams, drafts=True)) / plain_ms
            print(
                f"{streams} streams, {name}: {drafted_ms:.2f} ms against {plain_ms:.2f}, {cost:.2f} times; "
                f"it pays from an acceptance rate of {break_even_percent(cost)}%"
            )


if __name__ == "__main__":
    main()
