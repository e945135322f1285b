"""Made-up steps that load every kernel, and take as much memory as any real step can."""

from array import array

from msgspec.structs import replace

from backends.engine.packing import made_up_step
from backends.engine.readout import Readout
from backends.engine.runner import Runner, too_many_to_gather
from backends.engine.sampler import NO_TOKEN, Draw
from backends.errors import WorkerError
from backends.model.layout import PackedStep
from backends.sampling import Sampling, costliest_sampling
from loaders.planning.plan import EngineLimits

_MOST_TOP_LOGPROBS = 20


def run_worst_case(runner: Runner, limits: EngineLimits, context_length: int) -> None:
    """The fullest step, with every sampler on and every prompt token scored."""
    decode_rows = limits.max_batch_size - 1
    prefill_rows = min(limits.step_tokens - decode_rows, limits.max_batch_size * limits.max_seq_len)
    _run(
        runner,
        made_up_step(decode_rows, prefill_rows, context_length),
        costliest_sampling(),
        limits.max_batch_size,
    )


def compile_kernels(runner: Runner, limits: EngineLimits) -> None:
    """Products and attention have kernels by size of step, and none may compile under a stream."""
    from backends.kernels.triton.products import warm_up_rows

    shard = runner.model.shard
    most_tokens = max(2, limits.max_batch_size) * limits.max_seq_len  # guidance has two contexts
    most_rows = min(limits.step_tokens, most_tokens)
    # The largest step with a fused gate and without: the second takes more memory.
    largest = {runner.model.fuses_gate(rows): rows for rows in range(1, most_rows + 1)}
    for rows in sorted({*warm_up_rows(runner.model.architecture, most_rows), *largest.values()}):
        runner.run(made_up_step(0, rows) if rows > 1 else made_up_step(1))
    rows = min(limits.chunk_size, most_tokens)
    gathered = made_up_step(0, rows, min(too_many_to_gather(shard, rows) * 15 // 16, most_tokens))
    # Even if no context is that long: fewer rows need the same kernel with a shorter one.
    paged = made_up_step(0, most_rows, too_many_to_gather(shard, most_rows))
    for step in (gathered, paged):
        runner.run(replace(step, logit_rows=1))


def require_finite_logits(runner: Runner, limits: EngineLimits, whose: str = "the") -> None:
    """Sends a short prompt, and then a decode step, through all shards."""
    for step in (made_up_step(0, min(8, limits.step_tokens)), made_up_step(1)):
        if NO_TOKEN in _run(runner, step, Sampling(), step.rows):
            raise WorkerError(
                f"{whose} first forward pass gave logits that are not finite. The weights are damaged, or "
                "they overflow this dtype: download them again, or set `dtype: bfloat16`"
            )


def _run(runner: Runner, step: PackedStep, sampling: Sampling, draws: int) -> list[int]:
    draw = Draw(sampling, position=2, history=array("i", [0, 0]), prompt_length=1)
    readout = Readout(
        runner.model,
        lambda: ([draw] * draws, {}),
        [0] * (step.rows - draws),
        [_MOST_TOP_LOGPROBS] * step.rows,
    )
    runner.run(replace(step, adapted=True), take_logits=readout.take_logits)
    readout.close()
    return readout.wait()[0]
