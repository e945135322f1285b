"""Runs the engine in the test's own process."""

from pathlib import Path
from typing import Any, Literal

import torch

from backends.engine.engine import Engine
from backends.engine.runner import ModelRunner
from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Sequence
from backends.kernels.twins import TorchKernels
from backends.links.group import Group, Links
from backends.matrices.products import TorchProducts
from backends.matrices.reader import MatrixReader
from backends.matrices.stored import StoredTensors
from backends.model.adapters import read_adapters
from backends.model.mixes import choose_mix
from backends.model.transformer import Transformer
from backends.model.weights import WeightReader
from backends.requests import EngineStats, Output, Request
from backends.sampling import Sampling
from backends.speculation.draft_model import DraftModelProposer, NgramProposer, Proposer
from backends.speculation.speculator import BackoffPolicy, Speculator
from loaders.checkpoint import find_checkpoint
from loaders.model.adapter import Adapter
from loaders.model.config_file import read_architecture
from loaders.model.overrides import configure
from loaders.planning.plan import EngineLimits, Shard
from loaders.settings import ModelSettings

GREEDY = Sampling(temperature=0)


class AlwaysDraft(BackoffPolicy):
    @property
    def wants_drafts(self) -> bool:
        return True


def load(
    folder: Path,
    shard: Shard | None = None,
    dtype: str = "float32",
    adapters: tuple[Adapter, ...] = (),
    **settings: Any,
) -> tuple[Transformer, int]:
    """Returns the model, and the bytes that it reported reading."""
    as_stored = read_architecture(folder)
    architecture, _ = configure(as_stored, ModelSettings(**settings))
    shard = shard or Shard.whole(architecture)
    read_bytes: list[int] = []
    stored = StoredTensors(
        find_checkpoint(folder, as_stored), architecture.weight_format, torch.device("cpu")
    )
    reader = WeightReader(architecture, shard, MatrixReader(stored, getattr(torch, dtype), read_bytes.append))
    model = Transformer(
        architecture, [shard], reader.read_shard(), TorchKernels(), TorchProducts(), Group(), lambda: None
    )
    model.adapters = read_adapters(adapters, reader)
    return model, sum(read_bytes)


@torch.inference_mode()
def generate(
    model: Transformer,
    requests: list[Request],
    *,
    num_blocks: int = 64,
    chunk_size: int = 2048,
    max_batch_size: int = 8,
    overlap: bool = False,
    graph_sizes: tuple[int, ...] = (),
    draft: Transformer | Literal["ngram"] | None = None,
    adapters: tuple[Adapter, ...] = (),
) -> tuple[list[list[Output]], EngineStats]:
    """With `draft`, it drafts whether or not that pays."""
    limits = EngineLimits(400, max_batch_size, chunk_size, draft_tokens=4 if draft else 0)
    runner = ModelRunner(model, Links(), limits, num_blocks, list(graph_sizes))
    scheduler = Scheduler(limits, num_blocks, rope=model.architecture.rope)
    proposer: Proposer = NgramProposer(2)
    if isinstance(draft, Transformer):
        draft_runner = ModelRunner(draft, Links(), limits, num_blocks, list(graph_sizes))
        proposer = DraftModelProposer(draft_runner, scheduler, model.architecture.vocab_size)
    speculator = Speculator(scheduler, proposer, False, AlwaysDraft) if draft else None
    engine = Engine(scheduler, runner, lambda step: None, 1, overlap, speculator)
    outputs: list[list[Output]] = [[] for _ in requests]
    for number, request in enumerate(requests):
        scheduler.add(Sequence(number, request, choose_mix(request.adapter, adapters) or 0))
    while engine.busy:
        for output in engine.advance().outputs:
            outputs[output.sequence_id].append(output)
    return outputs, scheduler.stats


def scored(
    model: Transformer, prompt: list[int], count: int, **options: Any
) -> tuple[list[int], list[float]]:
    """Returns the prompt with its greedy tokens, and the logprob of each but the first."""
    request = Request(prompt, count, GREEDY, top_logprobs=0, score_prompt=True)
    (outputs,), _ = generate(model, [request], **options)
    rows = [*(outputs[0].prompt_logprobs or []), *(output.logprobs for output in outputs)]
    return prompt + [output.token_id or 0 for output in outputs], [row.chosen for row in rows if row]
