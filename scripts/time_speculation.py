"""Measures what a step with draft tokens costs on a GPU, and the acceptance rate from which it pays.

    python -m scripts.time_speculation FOLDER DRAFT_FOLDER    # n-grams and a draft model, with 4 tokens
    python -m scripts.time_speculation FOLDER                 # the model's MTP head, with 3 tokens

The engine runs in this process. A step's time does not depend on the weights, so they may be random.
"""

import argparse
import gc
import random
import statistics
import time
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

import torch
from msgspec.structs import replace

from backends.distributed.groups import ProcessGroups
from backends.engine.engine import Engine
from backends.engine.model_runner import ModelRunner, cuda_graph_sizes
from backends.layers.mtp import MtpModel
from backends.protocol.requests import Request
from backends.protocol.sampling_params import SamplingParams
from backends.quantization.checkpoint import CheckpointReader
from backends.quantization.loader import MatrixLoader
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence
from backends.speculative.proposers import (
    DraftModelProposer,
    MtpProposer,
    NgramProposer,
    Proposal,
    Proposer,
    Wanted,
)
from backends.speculative.speculator import Speculator
from daemon.cli.bench.workloads import PROMPT_IDS
from loaders.models.spec import ModelSpec
from loaders.planner.plan import EngineLimits, blocks_for
from loaders.sources.model_source import open_source
from scripts.profile_steps import load_runner
from tests.support.engine import AlwaysDraft

STREAMS = 1, 8
DRAFT_TOKENS, MTP_TOKENS = 4, 3
PROMPT_TOKENS, MAX_SEQ_LEN = 512, 1024
CACHE_BLOCKS = max(STREAMS) * blocks_for(MAX_SEQ_LEN)
TIMED_STEPS = 60

NewProposer = Callable[[Scheduler], Proposer]
Proposers = dict[str, tuple[ModelRunner, NewProposer]]  # each with the runner that verifies its drafts


class AlwaysMatching(NgramProposer):
    """Searches as usual, and proposes something where it finds nothing."""

    def can_propose(self, sequence: Sequence) -> bool:
        super().can_propose(sequence)
        return True

    def propose(self, wanted: Wanted) -> Proposal:
        fallback = {chunk.sequence.id: [0] * count for chunk, count in wanted}
        return Proposal(fallback | super().propose(wanted).drafts, True)


def load(folder: Path, spec: ModelSpec, draft_tokens: int) -> ModelRunner:
    rows = max(STREAMS) * (draft_tokens + 1)
    # The slots are those of a verifying step, and as many again for snapshots.
    limits = EngineLimits(MAX_SEQ_LEN, rows, 2048, draft_tokens, state_slots=2 * rows * spec.has_state)
    return load_runner(folder, limits, CACHE_BLOCKS, spec)


def draft_model_proposers(plain: ModelRunner, draft_folder: Path) -> Proposers:
    draft = load(draft_folder, open_source(draft_folder).read_spec(), DRAFT_TOKENS)
    vocab_size = plain.model.spec.vocab_size
    return {
        "n-grams": (plain, lambda scheduler: AlwaysMatching(2)),
        "draft model": (plain, lambda scheduler: DraftModelProposer(draft, scheduler, vocab_size)),
    }


def mtp_proposers(plain: ModelRunner, folder: Path) -> Proposers:
    """The model gets a second runner, because a plain step does not fill the head's KV cache."""
    model, limits = plain.model, plain.limits
    stored = CheckpointReader(open_source(folder).find_checkpoint(model.spec), model.device)
    head = MtpModel.load(model, MatrixLoader(stored, model.dtype, lambda _: None), runs_triton=True)
    sizes = cuda_graph_sizes(limits.max_batch_size)
    draft = ModelRunner(head, ProcessGroups(), limits, CACHE_BLOCKS, sizes)
    runner = ModelRunner(model, ProcessGroups(), limits, CACHE_BLOCKS, sizes, draft)
    for each in (runner, draft):
        each.capture_graphs(warm_up=True)
    return {"MTP head": (runner, lambda scheduler: MtpProposer(draft, lambda step: None))}


def step_ms(runner: ModelRunner, new_proposer: NewProposer | None, streams: int) -> float:
    scheduler = Scheduler(replace(runner.limits, max_batch_size=streams), CACHE_BLOCKS)
    speculator = Speculator(scheduler, new_proposer(scheduler), False, AlwaysDraft) if new_proposer else None
    engine = Engine(scheduler, runner, lambda step: None, 1, True, speculator)
    for number in range(streams):
        prompt = random.choices(PROMPT_IDS, k=PROMPT_TOKENS)
        scheduler.add(Sequence(number, Request(prompt, MAX_SEQ_LEN - PROMPT_TOKENS, SamplingParams(0))))
    for _ in range(20):
        engine.advance()
    times_ms, drafted_before = [], scheduler.stats.drafted_tokens
    for _ in range(TIMED_STEPS):
        started_s = time.perf_counter()
        engine.advance()
        times_ms.append(1000 * (time.perf_counter() - started_s))
    engine.drain()
    drafted = scheduler.stats.drafted_tokens - drafted_before
    if speculator and drafted < TIMED_STEPS * streams * runner.limits.draft_tokens:
        raise RuntimeError(f"Some steps had too few draft tokens, with {drafted} in all.")
    return statistics.median(times_ms)


def break_even_percent(cost: float, draft_tokens: int) -> int:
    """Returns the acceptance rate at which a step yields as many tokens as it costs plain steps."""
    return bisect_left(
        range(101), cost, key=lambda percent: sum((percent / 100) ** n for n in range(draft_tokens + 1))
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("draft_folder", type=Path, nargs="?")
    options = parser.parse_args()
    folder, draft_folder = options.folder, options.draft_folder
    spec = open_source(folder).read_spec(with_mtp=not draft_folder)
    if not (draft_folder or spec.mtp):
        parser.error(f"{folder} has no MTP head, so give a draft model's folder too")
    draft_tokens = DRAFT_TOKENS if draft_folder else MTP_TOKENS
    plain = load(folder, spec, draft_tokens)
    proposers = draft_model_proposers(plain, draft_folder) if draft_folder else mtp_proposers(plain, folder)
    gc.freeze()
    for streams in STREAMS:
        plain_ms = step_ms(plain, None, streams)
        for name, (runner, new_proposer) in proposers.items():
            cost = (drafted_ms := step_ms(runner, new_proposer, streams)) / plain_ms
            print(
                f"{streams} streams, {name}: {drafted_ms:.2f} ms against {plain_ms:.2f}, {cost:.2f} times; "
                f"it pays from an acceptance rate of {break_even_percent(cost, draft_tokens)}%"
            )


if __name__ == "__main__":
    main()
