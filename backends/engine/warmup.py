"""Dummy batches that compile every kernel, find the peak memory of a step, and check the weights."""

import torch
from msgspec.structs import replace

from backends.engine.batch_builder import dummy_batch, with_dummy_images
from backends.engine.model_runner import ModelRunner, cuda_graph_sizes
from backends.errors import WorkerError
from backends.kernels.sampling import PagedTokens
from backends.protocol.packed_step import PackedStep
from backends.protocol.sampling_params import SamplingParams, worst_case_params
from backends.sampling.metadata import NO_TOKEN, SampleRow, SamplingMetadata
from backends.sampling.sampler import Sampler
from loaders.models.mixers import Attention
from loaders.planner.plan import BLOCK_TOKENS, EngineLimits
from loaders.planner.vision_memory import embedding_width

_MAX_TOP_LOGPROBS = 20


def profile_run(runner: ModelRunner, limits: EngineLimits, seq_len: int) -> None:
    """Runs the step that needs the most memory: a full batch, every sampler, and prompt logprobs."""
    num_decodes = limits.max_batch_size - 1
    prefill_tokens = min(limits.max_step_tokens - num_decodes, limits.max_batch_size * limits.max_seq_len)
    step = _with_images(runner, dummy_batch(num_decodes, prefill_tokens, seq_len))
    _run_and_sample(runner, step, worst_case_params(), limits.max_batch_size)
    # Guidance hands the logits processors float32, for which Triton compiles another kernel.
    _run_and_sample(runner, dummy_batch(2), worst_case_params(), 2, guidance_scales=(2.0,))


def compile_kernels(runner: ModelRunner, limits: EngineLimits) -> None:
    """Kernels are specialized by step size, and compiling one while serving would stall every stream."""
    from backends.kernels.triton.linear import warm_up_token_counts

    model = runner.model
    max_context = max(2, limits.max_batch_size) * limits.max_seq_len  # Guidance has two contexts.
    max_tokens = min(limits.max_step_tokens, max_context)
    # Include the largest step with a fused gate and the largest without, which needs more memory.
    largest = {model.fuses_activation(size): size for size in range(1, max_tokens + 1)}
    # Those sizes depend on the shard and its GPU, but a collective needs the same step on every shard.
    sizes = runner.agree_on_sizes(largest.values(), max_tokens)
    for size in sorted({*warm_up_token_counts(model.spec, max_tokens), *sizes}):
        runner.run(step := dummy_batch(0, size) if size > 1 else dummy_batch(1))
        if model.loras:  # Adapters need products that are not fused with their neighbors.
            runner.run(replace(step, has_lora=True))
    # Decode attention's kernels depend on the batch's size, and a worker may run without CUDA graphs.
    for size in cuda_graph_sizes(min(limits.max_decode_tokens, max_tokens)):
        runner.run(dummy_batch(size))
    if max_tokens > 1:  # A short chunk behind a long context is split, and a further kernel merges the parts.
        runner.run(dummy_batch(0, 2, limits.max_seq_len))
    if isinstance(attention := model.spec.attention, Attention) and attention.indexer and max_tokens > 2:
        # Only a step with a prefill and short contexts attends densely, so no CUDA graph meets those kernels.
        seq_len = min(attention.indexer.max_keys, limits.max_seq_len)
        for size in cuda_graph_sizes(min(limits.max_decode_tokens, max_tokens - 2)):
            runner.run(dummy_batch(size, 2, seq_len))
    if model.spec.vision:  # Attention both ways has its own kernels, for short and for long chunks.
        for step in (dummy_batch(0, 2, limits.max_seq_len), dummy_batch(0, max_tokens)):
            runner.run(_with_images(runner, step))
    if model.weights.mtp and runner.draft:  # An MTP head's only steps of its own are decodes.
        for size in cuda_graph_sizes(limits.max_verify_tokens):
            runner.draft.run(dummy_batch(size))


def require_finite_logits(runner: ModelRunner, limits: EngineLimits, whose: str = "the") -> None:
    """Sends a short prefill, and then a decode step, through all shards."""
    for step in (dummy_batch(0, min(8, limits.max_step_tokens)), dummy_batch(1)):
        if NO_TOKEN in _run_and_sample(runner, step, SamplingParams(), step.num_tokens):
            raise WorkerError(
                f"{whose} first forward pass gave logits that are not finite. The weights are damaged, or "
                "they overflow this dtype: download them again, or set `dtype: bfloat16`"
            )


def _with_images(runner: ModelRunner, step: PackedStep) -> PackedStep:
    token_bytes = embedding_width(runner.model.spec) * runner.model.dtype.itemsize
    return with_dummy_images(step, token_bytes) if token_bytes else step


def _run_and_sample(
    runner: ModelRunner,
    step: PackedStep,
    params: SamplingParams,
    num_samples: int,
    guidance_scales: tuple[float, ...] = (),
) -> list[int]:
    model = runner.model
    rows = [SampleRow(params, position=2, prompt_length=1)] * num_samples
    top_logprobs: list[int | None] = [_MAX_TOP_LOGPROBS] * step.num_tokens
    prompt_targets = [0] * (step.num_tokens - num_samples)
    batch = runner.prepare_inputs(replace(step, has_lora=True))
    token_ids = torch.zeros(BLOCK_TOKENS, dtype=torch.int32, device=model.device)
    metadata = SamplingMetadata(top_logprobs, prompt_targets, list(guidance_scales), [])
    sampler = Sampler(model, metadata, PagedTokens(token_ids, batch.device.block_tables))
    for first_row, logits in runner.compute_logits(batch, runner.forward(batch)):
        sampler.sample(logits, first_row, rows)
        del logits
    return sampler.finish().wait_for_tokens()
