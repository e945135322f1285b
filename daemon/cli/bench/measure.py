"""What a benchmark found. The field names are the keys of `gpuloom bench --json`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

import aiohttp

from daemon.cli.bench.client import BenchClient
from daemon.cli.bench.workloads import Measure, Workload, first_token_ms
from daemon.cli.console.address import ServerAddress
from loaders.errors import GpuloomError

_BUSY_CLIENT_CPU_FRACTION = 0.8
_MEASURE_LABELS = {
    "decode": "decode",
    "first_token": "to first token",
    "throughput": "output",
    "longest_gap": "longest gap",
    "speed_up": "sooner",
}


@dataclass(frozen=True)
class Run:
    value: float
    first_token_ms: float  # The median over the run's requests.
    client_cpu_share: float  # The fraction of one core that the benchmark itself used.


@dataclass(frozen=True)
class Result:
    name: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    measure: Measure
    sampled: bool
    late_prompt_tokens: int
    prefix_tokens: int
    turns: int
    unit: str
    median: float | None = None
    runs: Sequence[Run] = ()
    error: str | None = None

    @classmethod
    def unmeasured(cls, workload: Workload) -> "Result":
        return cls(
            name=workload.name,
            requests=workload.requests,
            prompt_tokens=workload.prompt_tokens,
            output_tokens=workload.output_tokens,
            measure=workload.measure,
            sampled=workload.sampling["temperature"] > 0,
            late_prompt_tokens=workload.late_prompt_tokens,
            prefix_tokens=workload.prefix_tokens,
            turns=workload.turns,
            unit=workload.unit,
        )


@dataclass(frozen=True)
class Report:
    """The field names here, in `Result` and in `Run` are the keys of `gpuloom bench --json`."""

    url: str
    model: str
    workloads: Sequence[Result]

    def errors(self) -> list[str]:
        return [f"{result.name}: {result.error}" for result in self.workloads if result.error]

    def warnings(self) -> list[str]:
        return [
            f"{result.name}: the benchmark kept its own core busy, so the server may be faster than this"
            for result in self.workloads
            if result.runs and median(run.client_cpu_share for run in result.runs) > _BUSY_CLIENT_CPU_FRACTION
        ]

    def table(self) -> str:
        rows = [
            f"{self.model!r} at {self.url}",
            f"{'workload':<16}{'requests':<27}{'median':>10}{'':<19}runs",
        ]
        for result in self.workloads:
            size = f"{result.requests} x ({result.prompt_tokens} in, {result.output_tokens} out)"
            if result.median is None:
                outcome = f"{'failed':>10}"
            else:
                label = f"{result.unit} {_MEASURE_LABELS[result.measure]}"
                values = "  ".join(f"{run.value:,.1f}" for run in result.runs)
                outcome = f"{result.median:>10,.1f} {label:<18}{values}"
            rows.append(f"{result.name:<16}{size:<27}{outcome}")
        return "\n".join(rows)


WARM_UP_OUTPUT_TOKENS = 16


async def measure(
    server: ServerAddress,
    workloads: Sequence[Workload],
    *,
    model: str | None,
    runs: int,
    timeout_s: float,
    progress: Callable[[str], None],
) -> Report:
    """A workload that fails gets an error instead of results, and the others still run."""
    async with BenchClient(server, aiohttp.ClientTimeout(total=timeout_s)) as client:
        model = model or await client.first_model()
        results = [await _measure_workload(client, model, workload, runs, progress) for workload in workloads]
    return Report(url=server.base_url, model=model, workloads=results)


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
