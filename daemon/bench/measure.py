"""Runs each workload (a warm-up, then the timed runs) and reports the medians."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

import aiohttp

from daemon.bench.client import BenchClient
from daemon.bench.report import Report, Result, Run
from daemon.bench.workloads import Workload, first_token_ms
from daemon.target import Target
from loaders.errors import GpuloomError

WARM_UP_OUTPUT_TOKENS = 16


async def measure(
    target: Target,
    workloads: Sequence[Workload],
    *,
    model: str | None,
    runs: int,
    timeout_s: float,
    progress: Callable[[str], None],
) -> Report:
    """A workload that fails gets an error instead of results, and the others still run."""
    async with BenchClient(target, aiohttp.ClientTimeout(total=timeout_s)) as client:
        model = model or await client.first_model()
        results = [await _measure_workload(client, model, workload, runs, progress) for workload in workloads]
    return Report(url=target.base_url, model=model, workloads=results)


async def _measure_workload(
    client: BenchClient, model: str, workload: Workload, run_count: int, progress: Callable[[str], None]
) -> Result:
    result = Result.unmeasured(workload)
    # The warm-up has the timed runs' batch and prompt sizes, since servers compile and autotune on first use.
    warm_up = replace(workload, output_tokens=min(workload.output_tokens, WARM_UP_OUTPUT_TOKENS))
    if workload.late_prompt_tokens:
        warm_up = workload  # Shorter streams could end before the late prompt shares a step with them.
    runs: list[Run] = []
    try:
        progress(f"{workload.name}: warming up")
        await client.run(model, warm_up)
        for number in range(1, run_count + 1):
            runs.append(await _timed_run(client, model, workload))
            progress(f"{workload.name}: run {number} of {run_count}, {runs[-1].value:,.1f} {workload.unit}")
    except GpuloomError as error:
        return replace(result, error=str(error))
    return replace(result, median=median(run.value for run in runs), runs=runs)


async def _timed_run(client: BenchClient, model: str, workload: Workload) -> Run:
    started_s, started_cpu_s = time.perf_counter(), time.thread_time()
    timings = await client.run(model, workload)
    cpu_fraction = (time.thread_time() - started_cpu_s) / (time.perf_counter() - started_s)
    return Run(workload.score(timings), first_token_ms(timings), cpu_fraction)
