"""What a step with guesses costs on a GPU, and the acceptance rate from which it pays.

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
from backends.engine.runner import Runner
from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Sequence
from backends.requests import Request
from backends.sampling import Sampling
from backends.speculation.draft_model import ModelGuesser
from backends.speculation.ngrams import NgramGuesser
from backends.speculation.speculator import Guesser, Speculator
from daemon.bench.client import PROMPT_IDS
from scripts.profile_steps import CACHE_PAGES, LIMITS, load_runner
from tests.support.engine import Heedless

GUESSES = 4
TIMED_STEPS = 60


class AlwaysMatching(NgramGuesser):
    """Searches as usual, and guesses something where it finds nothing."""

    def is_promising(self, sequence: Sequence) -> bool:
        super().is_promising(sequence)
        return True

    def guess(self, wanted: list[tuple[Sequence, int]]) -> tuple[dict[int, list[int]], bool]:
        return {sequence.id: [0] * count for sequence, count in wanted} | super().guess(wanted)[0], True


def step_ms(runner: Runner, draft: Runner | None, streams: int, guesses: bool) -> float:
    scheduler = Scheduler(replace(LIMITS, draft_tokens=GUESSES), CACHE_PAGES)
    vocab_size = runner.model.architecture.vocab_size
    guesser: Guesser = ModelGuesser(draft, scheduler, vocab_size) if draft else AlwaysMatching(2)
    speculator = Speculator(scheduler, guesser, False, Heedless) if guesses else None
    engine = Engine(scheduler, runner, lambda step: None, 1, True, speculator)
    for number in range(streams):
        scheduler.add(number, Request(random.choices(PROMPT_IDS, k=512), 1000, Sampling(0)))
    times_ms = []
    for _ in range(TIMED_STEPS + 20):
        started_s = time.perf_counter()
        engine.advance()
        times_ms.append(1000 * (time.perf_counter() - started_s))
    engine.land_all()
    return statistics.median(times_ms[-TIMED_STEPS:])


def break_even_percent(cost: float) -> int:
    """If each guess holds with this chance, given those before it, a step yields its cost in tokens."""
    return bisect_left(
        range(101), cost, key=lambda percent: sum((percent / 100) ** n for n in range(GUESSES + 1))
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
        plain_ms = step_ms(runner, None, streams, guesses=False)
        for name, source in (("n-grams", None), ("draft model", draft)):
            cost = (guessing_ms := step_ms(runner, source, streams, guesses=True)) / plain_ms
            print(
                f"{streams} streams, {name}: {guessing_ms:.2f} ms against {plain_ms:.2f}, {cost:.2f} times; "
                f"it pays if each guess holds with a chance of {break_even_percent(cost)}%"
            )


if __name__ == "__main__":
    main()
