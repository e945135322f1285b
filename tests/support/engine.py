"""Runs the engine in the test's own process."""

from pathlib import Path
from typing import Any, Literal

import torch
from msgspec.structs import replace

from backends.distributed.groups import GroupCoordinator, ProcessGroups
from backends.engine.engine import Engine
from backends.engine.host_copier import HostCopier
from backends.engine.model_runner import ModelRunner
from backends.kernels.host_memory import host_buffer
from backends.kernels.linear import ReferenceLinearOps
from backends.kernels.offload import choose_offload_ops
from backends.kernels.reference import ReferenceKernels
from backends.layers.decoder import Transformer
from backends.layers.mtp import MtpModel
from backends.layers.weights import WeightLoader
from backends.protocol.lora_ids import resolve_lora_id
from backends.protocol.requests import EngineStats, Output, Request
from backends.protocol.sampling_params import SamplingParams
from backends.quantization.checkpoint import CheckpointReader
from backends.quantization.loader import MatrixLoader
from backends.scheduler.images import EncoderCache
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence
from backends.speculative.proposers import DraftModelProposer, MtpProposer, NgramProposer, Proposer
from backends.speculative.speculator import BackoffPolicy, Speculator
from backends.worker.device import choose_kernels, open_device
from loaders.devices.inventory import read_inventory
from loaders.models.lora import LoraAdapter
from loaders.models.shard import Shard
from loaders.planner.plan import NO_HOST_CACHE, EngineLimits, HostCache, min_window_tokens
from loaders.settings.hardware import HardwareSettings
from loaders.settings.model import ModelSettings
from loaders.settings.overrides import apply_overrides
from loaders.sources.model_source import open_source

GREEDY = SamplingParams(temperature=0)


class AlwaysDraft(BackoffPolicy):
    @property
    def wants_drafts(self) -> bool:
        return True


def load(
    folder: Path,
    shard: Shard | None = None,
    dtype: str = "float32",
    adapters: tuple[LoraAdapter, ...] = (),
    with_mtp: bool = False,
    device: str = "cpu",
    **settings: Any,
) -> tuple[Transformer, int]:
    """Returns the model, and the bytes that it reported reading."""
    as_stored = open_source(folder).read_spec(with_mtp)
    spec, _ = apply_overrides(as_stored, ModelSettings(**settings))
    shard = shard or spec.full_shard
    read_bytes: list[int] = []
    place, kernels, offload_ops = torch.device("cpu"), (ReferenceKernels(), ReferenceLinearOps()), None
    if device == "cuda":
        card = read_inventory(HardwareSettings())[0]
        place, kernels, offload_ops = open_device(card), choose_kernels(card), choose_offload_ops(card)
    stored = CheckpointReader(open_source(folder).find_checkpoint(as_stored), place)
    reader = WeightLoader(spec, shard, MatrixLoader(stored, getattr(torch, dtype), read_bytes.append))
    weights = reader.load_shard(ops=offload_ops)
    model = Transformer(spec, [shard], weights, *kernels, GroupCoordinator(), lambda: None)
    model.loras = reader.load_loras(adapters)
    return model, sum(read_bytes)


def new_engine(
    model: Transformer,
    limits: EngineLimits,
    num_blocks: int,
    graph_sizes: list[int],
    draft: Transformer | Literal["ngram", "mtp"] | None = None,
    *,
    stages: int = 1,
    overlap: bool = False,
    dynamic_draft: bool = False,
    spare_slots: int = 24,
    host_cache: HostCache = NO_HOST_CACHE,
    encoder_cache: EncoderCache | None = None,
) -> Engine:
    """With `draft`, it drafts whether or not that pays. Of several stages, the one shard is the last."""
    spec, draft_limits, draft_runner = model.spec, limits, None
    window_tokens = 2 * min_window_tokens(spec.sliding_window, limits.max_step_tokens)
    state_slots = max(2, limits.max_batch_size) + spare_slots
    limits = replace(
        limits,
        window_tokens=window_tokens * bool(spec.sliding_window),
        state_slots=state_slots * spec.has_state,
    )
    scheduler = Scheduler(
        limits,
        num_blocks,
        stages,
        rope=spec.rope,
        sliding_window=spec.sliding_window,
        host_cache=host_cache,
        encoder_cache=encoder_cache,
    )
    proposer: Proposer = NgramProposer(1 if dynamic_draft else 2)
    if draft == "mtp":
        draft_runner = ModelRunner(MtpModel(model), ProcessGroups(), limits, num_blocks, graph_sizes)
        proposer = MtpProposer(draft_runner, lambda step: None)
    elif isinstance(draft, Transformer):
        draft_runner = ModelRunner(draft, ProcessGroups(), draft_limits, num_blocks, graph_sizes)
        proposer = DraftModelProposer(draft_runner, scheduler, spec.vocab_size)
    speculator = Speculator(scheduler, proposer, dynamic_draft, AlwaysDraft) if draft else None
    runner = ModelRunner(model, ProcessGroups(), limits, num_blocks, graph_sizes, draft_runner)
    for each in filter(None, (runner, draft_runner)) if model.device.type == "cuda" else ():
        each.capture_graphs(warm_up=True)
    copier = None
    if host_cache != NO_HOST_CACHE:
        copier = HostCopier(runner.pool_tensors(True), host_cache, model.device, host_buffer)
    return Engine(scheduler, runner, lambda step: None, stages, overlap, speculator, copier)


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
    draft: Transformer | Literal["ngram", "mtp"] | None = None,
    adapters: tuple[LoraAdapter, ...] = (),
) -> tuple[list[list[Output]], EngineStats]:
    limits = EngineLimits(400, max_batch_size, chunk_size, draft_tokens=4 if draft else 0)
    engine = new_engine(model, limits, num_blocks, list(graph_sizes), draft, overlap=overlap)
    scheduler = engine.scheduler
    outputs: list[list[Output]] = [[] for _ in requests]
    for number, request in enumerate(requests):
        scheduler.add(Sequence(number, request, resolve_lora_id(request.lora_name, adapters) or 0))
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
