"""Shows where a GPU's time goes in each workload, with the engine in this process and no HTTP.

python -m scripts.profile_steps FOLDER [WORKLOAD ...] [--set KEY=VALUE]
"""

import argparse
import gc
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from backends.distributed.groups import GroupCoordinator, ProcessGroups
from backends.engine.engine import Engine
from backends.engine.model_runner import ModelRunner, cuda_graph_sizes
from backends.kernels.offload import choose_offload_ops
from backends.layers.decoder import Transformer
from backends.layers.weights import WeightLoader
from backends.protocol.requests import ConstraintSpec, Request
from backends.protocol.sampling_params import SamplingParams
from backends.quantization.checkpoint import CheckpointReader
from backends.quantization.loader import MatrixLoader
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence
from backends.structured_output.grammars import json_expression
from backends.structured_output.text_constraint import ConstraintFactory
from backends.worker.device import choose_kernels, open_device
from daemon.cli.bench.workloads import Workload, choose_workloads
from daemon.config.load import load_config
from loaders.devices.inventory import read_inventory
from loaders.models.spec import ModelSpec
from loaders.planner.plan import NO_OFFLOAD, EngineLimits, ModelPlan, Offload, blocks_for
from loaders.settings.hardware import HardwareSettings
from loaders.sources.model_source import open_source
from scripts.planning import add_set_option, model_settings, plan_config

MAX_CACHE_BLOCKS = blocks_for(220_000)
LISTED_KERNELS = 16


def plan_engine(folder: Path, workloads: list[Workload], changes: Mapping[str, object]) -> ModelPlan:
    """Returns the plan that scripts/benchmark.py would run with."""
    settings = {**model_settings(folder, workloads), "gpus": [0], **changes}
    loaded = load_config(Path(os.devnull), {f"model.{key}": value for key, value in settings.items()})
    (plan,) = plan_config(loaded, os.environ).models
    return plan


def load_runner(
    folder: Path, limits: EngineLimits, num_blocks: int, spec: ModelSpec, offload: Offload = NO_OFFLOAD
) -> ModelRunner:
    card, shard = read_inventory(HardwareSettings())[0], spec.full_shard
    torch.backends.cuda.preferred_blas_library("cublaslt")  # as a worker's environment does
    stored = CheckpointReader(open_source(folder).find_checkpoint(spec), open_device(card))
    matrices = MatrixLoader(stored, torch.bfloat16, lambda _: None)
    weights = WeightLoader(spec, shard, matrices).load_shard(offload, choose_offload_ops(card))
    model = Transformer(
        spec, [shard], weights, *choose_kernels(card, spec.fp8_activations), GroupCoordinator(), lambda: None
    )
    runner = ModelRunner(model, ProcessGroups(), limits, num_blocks, cuda_graph_sizes(limits.max_batch_size))
    runner.capture_graphs(warm_up=True)
    return runner


def new_request(workload: Workload, prompt: list[int], number: int = 0) -> Request:
    schema, sampling = workload.json_schema, SamplingParams(seed=number, **workload.sampling)
    constraint = ConstraintSpec(f"start: {json_expression(schema)}") if schema else None
    return Request(prompt, workload.output_tokens, sampling, constraint=constraint, group_id=number)


def run(
    new_engine: Callable[[], Engine], workload: Workload, constraints: ConstraintFactory | None = None
) -> None:
    """Each turn starts when all the requests of the last have ended."""
    engine = new_engine()
    for prompts in zip(*workload.fresh_prompts(), strict=True):
        for number, prompt in enumerate(prompts):
            request, constraint = new_request(workload, prompt, number), None
            if constraints and request.constraint:
                constraint = constraints.compile(request).create(request.max_tokens)
            engine.scheduler.add(Sequence(number, request, constraint=constraint))
        while engine.busy:
            engine.advance()


def busy_fraction(
    new_engine: Callable[[], Engine], workload: Workload, constraints: ConstraintFactory | None
) -> float:
    """Uses CUDA events around each step, since the profiler itself stalls the host in a long run."""
    marks: list[torch.cuda.Event] = []

    def mark() -> None:
        marks.append(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
        marks[-1].record()

    def marked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            mark()
            result = method(*arguments)
            mark()
            return result

        return call

    with mock.patch.multiple(Engine, _forward=marked(Engine._forward), _sample=marked(Engine._sample)):
        run(new_engine, workload, constraints)
    torch.cuda.synchronize()
    steps = zip(marks[::2], marks[1::2], strict=True)
    return float(sum(start.elapsed_time(end) for start, end in steps) / marks[0].elapsed_time(marks[-1]))


def report(
    new_engine: Callable[[], Engine], workload: Workload, constraints: ConstraintFactory | None = None
) -> None:
    run(new_engine, replace(workload, output_tokens=min(2, workload.output_tokens)), constraints)
    fraction = busy_fraction(new_engine, workload, constraints)
    print(f"{workload.name}: the GPU was in a step {fraction:.1%} of the time")
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run(new_engine, workload, constraints)
    events = [
        event for event in profiler.profiler.kineto_results.events() if event.device_type().name == "CUDA"
    ]
    times_ns, calls = Counter[str](), Counter[str]()
    events.sort(key=lambda event: event.start_ns())
    busy_until_ns = first_ns = events[0].start_ns()
    longest_pause_ns = 0
    for event in events:  # An overlapping kernel is charged only from the end of those before it.
        times_ns[event.name()] += max(0, event.end_ns() - max(event.start_ns(), busy_until_ns))
        calls[event.name()] += 1
        longest_pause_ns = max(longest_pause_ns, event.start_ns() - busy_until_ns)
        busy_until_ns = max(busy_until_ns, event.end_ns())
    span_ns = busy_until_ns - first_ns
    span_ms, kernels_ms, pause_ms = span_ns / 1e6, times_ns.total() / 1e6, longest_pause_ns / 1e6
    print(
        f"  profiled: {kernels_ms:.1f} ms of kernels in {span_ms:.1f}; the longest pause took {pause_ms:.1f}"
    )
    for name, time_ns in times_ns.most_common(LISTED_KERNELS):
        fraction, mean_us = time_ns / times_ns.total(), time_ns / calls[name] / 1e3
        print(f"  {fraction:6.1%} {calls[name]:6} x {mean_us:7.1f} µs  {name[:60]}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a model, as scripts/random_model.py writes one")
    parser.add_argument("workloads", nargs="*", help="as for gpuloom bench")
    add_set_option(parser)
    options = parser.parse_args()
    workloads = choose_workloads(options.workloads)
    if any(workload.late_prompt_tokens or workload.measure == "speed_up" for workload in workloads):
        parser.error("only workloads that send all their requests at once can be profiled")
    folder = options.folder.resolve()
    plan = plan_engine(folder, workloads, dict(options.set))
    limits, spec, (replica,) = plan.limits, plan.spec, plan.replicas
    num_blocks = min(MAX_CACHE_BLOCKS, blocks_for(replica.cache_tokens))
    runner = load_runner(folder, limits, num_blocks, spec, replica.shards[0].offload)
    constraints = ConstraintFactory(folder, spec.vocab_size)

    def new_engine() -> Engine:
        scheduler = Scheduler(limits, num_blocks, sliding_window=spec.sliding_window)
        return Engine(scheduler, runner, lambda step: None, pp_size=1, overlap=True)

    gc.freeze()  # as a worker does
    for workload in workloads:
        report(new_engine, workload, constraints)


if __name__ == "__main__":
    main()
