"""The engine in the test's own process."""

from pathlib import Path
from typing import Any

import torch

from backends.engine.engine import Engine
from backends.engine.runner import Runner
from backends.engine.scheduler import Scheduler
from backends.kernels.twins import TorchKernels
from backends.links.group import Group, Links
from backends.matrices.products import TorchProducts
from backends.matrices.reader import MatrixReader
from backends.matrices.stored import StoredTensors
from backends.model.transformer import Transformer
from backends.model.weights import WeightReader
from backends.requests import EngineStats, Output, Request
from backends.sampling import Sampling
from loaders.checkpoint import find_checkpoint
from loaders.model.config_file import read_architecture
from loaders.model.overrides import configure
from loaders.planning.plan import EngineLimits, Shard
from loaders.settings import ModelSettings

GREEDY = Sampling(temperature=0)


def load(
    folder: Path, shard: Shard | None = None, dtype: str = "float32", **settings: Any
) -> tuple[Transformer, int]:
    """The model, and the bytes that it reported reading."""
    as_stored = read_architecture(folder)
    architecture, _ = configure(as_stored, ModelSettings(**settings))
    shard = shard or Shard.whole(architecture)
    blocks: list[int] = []
    stored = StoredTensors(
        find_checkpoint(folder, as_stored), architecture.weight_format, torch.device("cpu")
    )
    weights = WeightReader(
        architecture, shard, MatrixReader(stored, getattr(torch, dtype), blocks.append)
    ).read_shard()
    model = Transformer(
        architecture, [shard], weights, TorchKernels(), TorchProducts(), Group(), lambda: None
    )
    return model, sum(blocks)


@torch.inference_mode()
def generate(
    model: Transformer,
    requests: list[Request],
    *,
    pages: int = 64,
    chunk_size: int = 2048,
    max_batch_size: int = 8,
    overlap: bool = False,
    padded_rows: tuple[int, ...] = (),
) -> tuple[list[list[Output]], EngineStats]:
    limits = EngineLimits(400, max_batch_size, chunk_size)
    runner = Runner(model, Links(), limits, pages, list(padded_rows))
    scheduler = Scheduler(limits, pages, rope=model.architecture.rope)
    engine = Engine(scheduler, runner, lambda step: None, stages=1, overlap=overlap)
    outputs: list[list[Output]] = [[] for _ in requests]
    for number, request in enumerate(requests):
        scheduler.add(number, request)
    while engine.busy:
        for output in engine.advance().outputs:
            outputs[output.sequence_id].append(output)
    return outputs, scheduler.stats


def scored(
    model: Transformer, prompt: list[int], count: int, **options: Any
) -> tuple[list[int], list[float]]:
    """The prompt with its greedy tokens, and the logprob of each but the first."""
    request = Request(prompt, count, GREEDY, top_logprobs=0, score_prompt=True)
    (outputs,), _ = generate(model, [request], **options)
    rows = [*(outputs[0].prompt_logprobs or []), *(output.logprobs for output in outputs)]
    return prompt + [output.token_id or 0 for output in outputs], [row.chosen for row in rows if row]
