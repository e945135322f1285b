"""The fields of /v1/status that the commands read, and their rendering by `gpuloom status`.

Field names are the reply's JSON keys. A field with a default may be absent from the reply.
"""

from collections.abc import Iterator

import msgspec
from msgspec.structs import astuple

from daemon.cli.console.terminal import one_line
from loaders.planner.explain.phrases import format_bytes, format_count, format_devices
from loaders.version import VERSION


class Worker(msgspec.Struct):
    pid: int | None
    device: int | None
    planned_bytes: int
    stage: str | None = None
    uuid: str | None = None
    memory_bytes: int | None = None


class Replica(msgspec.Struct):
    running: int
    waiting: int
    cache_tokens: int
    used_cache_tokens: int
    restarts: int
    route: str | None
    link_findings: list[str]
    host_reused_tokens: int = 0
    expert_hits: int = 0
    expert_misses: int = 0


class Totals(msgspec.Struct):
    prompt_tokens: int
    generated_tokens: int
    first_tokens: int
    first_token_s: float
    token_gaps: int
    token_gap_s: float


class Verdict(msgspec.Struct):
    cause: str
    evidence: str
    advice: str


class Placement(msgspec.Struct):
    strategy: str


class Model(msgspec.Struct):
    id: str
    state: str
    error: str | None
    workers: list[Worker]
    replicas: list[Replica] = []
    plan: Placement | None = None
    held_requests: int = 0
    loaded_share: float | None = None
    totals: Totals | None = None
    bottleneck: Verdict | None = None
    restarting: bool = False


class FailedLoad(msgspec.Struct):
    id: str
    error: str


class DeviceStatus(msgspec.Struct):
    index: int
    name: str
    total_bytes: int
    planned_bytes: int
    used_bytes: int | None
    utilization: float | None


class HostStatus(msgspec.Struct):
    total_bytes: int
    planned_bytes: int


class ConfigState(msgspec.Struct):
    error: str | None
    restart_needed: list[str] = []
    file_errors: dict[str, str] = {}


class Usage(msgspec.Struct):
    requests: int
    prompt_tokens: int
    completion_tokens: int


class Status(msgspec.Struct):
    config: ConfigState
    models: list[Model]
    embedding: Model | None = None
    devices: list[DeviceStatus] = []
    host: HostStatus | None = None
    version: str | None = None
    failed_loads: list[FailedLoad] = []
    usage: dict[str, Usage] = {}

    @property
    def all_models(self) -> list[Model]:
        return [*self.models, self.embedding] if self.embedding else self.models


def format_status(status: Status, earlier: Status | None, elapsed_s: float) -> str:
    """Rates are computed from the counters' growth since `earlier`."""
    totals = {model.id: model.totals for model in earlier.models} if earlier else {}
    sections = [
        [_format_version(status.version)] if status.version else [],
        list(_format_config(status)),
        *(list(_format_model(model, totals.get(model.id), elapsed_s)) for model in status.all_models),
        [] if status.all_models else ["No model is configured or loaded."],
        *(list(_format_failed_load(load)) for load in status.failed_loads),
        [*map(_format_device, status.devices), *_format_host(status.host)],
        [_format_usage(name, usage) for name, usage in status.usage.items()],
    ]
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in sections if lines)


def _format_version(running: str) -> str:
    """The two differ between an upgrade and the restart."""
    return f"gpuloom {running}" + ("" if running == VERSION else f" (this command is {VERSION})")


def _format_config(status: Status) -> Iterator[str]:
    if status.config.error:
        yield "The config file was refused, and the last good one runs:"
        yield from (f"  {line}" for line in status.config.error.splitlines())
    for file, error in status.config.file_errors.items():
        yield f"{file} has an error:"
        yield from (f"  {line}" for line in error.splitlines())
    if status.config.restart_needed:
        yield f"A restart is needed for {', '.join(status.config.restart_needed)}."


def _format_model(model: Model, earlier: Totals | None, elapsed_s: float) -> Iterator[str]:
    facts = ["restarting" if model.restarting else model.state]
    if model.state == "loading":
        facts += [] if model.loaded_share is None else [f"{model.loaded_share:.0%}"]
        facts += dict.fromkeys(worker.stage for worker in model.workers if worker.stage)
    if devices := sorted({worker.device for worker in model.workers if worker.device is not None}):
        facts.append(f"on {format_devices(devices)}" + (f" ({model.plan.strategy})" if model.plan else ""))
    yield f"{model.id}: {', '.join(facts)}"
    rows = [("error", line) for line in (model.error or "").splitlines()]
    if replicas := model.replicas:
        running = sum(replica.running for replica in replicas)
        waiting = model.held_requests + sum(replica.waiting for replica in replicas)
        rows.append(("requests", f"{running:,} running, {waiting:,} waiting"))
        if capacity := sum(replica.cache_tokens for replica in replicas):
            used = sum(replica.used_cache_tokens for replica in replicas)
            rows.append(("KV cache", f"{used:,} of {capacity:,} tokens in use"))
        if reused := sum(replica.host_reused_tokens for replica in replicas):
            rows.append(("host cache", f"{format_count(reused, 'token')} came back from host memory"))
        hits = sum(replica.expert_hits for replica in replicas)
        if lookups := hits + sum(replica.expert_misses for replica in replicas):
            rows.append(("experts", f"{hits / lookups:.0%} hit rate in the expert cache"))
        if restarts := sum(replica.restarts for replica in replicas):
            rows.append(("restarts", f"{restarts:,}"))
        if routes := sorted({replica.route for replica in replicas if replica.route}):
            rows.append(("route", ", ".join(routes)))
        if model.totals:
            rows += _format_speed(model.totals, earlier, elapsed_s)
    if verdict := model.bottleneck:
        rows += [("verdict", verdict.cause), ("evidence", verdict.evidence), ("advice", verdict.advice)]
    yield from (f"  {label:<11}{text}" for label, text in rows)


def _format_failed_load(load: FailedLoad) -> Iterator[str]:
    yield f"{load.id}: could not be loaded"
    yield from (f"  {line}" for line in load.error.splitlines())


def _format_speed(now: Totals, earlier: Totals | None, elapsed_s: float) -> Iterator[tuple[str, str]]:
    yield (
        "so far",
        f"{format_count(now.generated_tokens, 'token')} generated, {now.prompt_tokens:,} prefilled",
    )
    if earlier is None:
        return
    growth = [after - before for after, before in zip(astuple(now), astuple(earlier), strict=True)]
    if min(growth) < 0:  # The daemon was restarted.
        return
    new = Totals(*growth)
    generated, prefilled = new.generated_tokens / elapsed_s, new.prompt_tokens / elapsed_s
    yield "throughput", f"{generated:,.0f} tokens/s generated, {prefilled:,.0f} prefilled"
    means = [
        f"{1000 * sum_s / count:,.1f} ms {what}"
        for sum_s, count, what in (
            (new.first_token_s, new.first_tokens, "to the first token"),
            (new.token_gap_s, new.token_gaps, "between tokens"),
        )
        if count
    ]
    if means:
        yield "latency", ", ".join(means)


def _format_usage(name: str, usage: Usage) -> str:
    tokens = f"{usage.prompt_tokens:,} prompt and {usage.completion_tokens:,} completion tokens"
    return f"key {name}: {format_count(usage.requests, 'request')}, {tokens}"


def _format_host(host: HostStatus | None) -> Iterator[str]:
    if host and host.planned_bytes:
        yield f"host memory: {format_bytes(host.planned_bytes)} planned of {format_bytes(host.total_bytes)}"


def _format_device(device: DeviceStatus) -> str:
    facts = [f"{format_bytes(device.planned_bytes)} planned of {format_bytes(device.total_bytes)}"]
    facts += [] if device.used_bytes is None else [f"{format_bytes(device.used_bytes)} in use"]
    facts += [] if device.utilization is None else [f"{device.utilization:.0%} busy"]
    return f"device {device.index} ({device.name}): {', '.join(facts)}"
