"""What a benchmark found. The field names are the keys of `gpuloom bench --json`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import median

from daemon.bench.workloads import Measure, Workload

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
    unit: str
    median: float | None = None
    runs: Sequence[Run] = ()
    error: str | None = None

    @classmethod
    def unmeasured(cls, workload: Workload) -> "Result":
        return cls(**asdict(workload), unit=workload.unit)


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
