"""Prometheus metrics, computed at each scrape. Their names and labels must not change."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import get_args

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from backends.bottleneck.window import Cause
from backends.serving.entry import ModelEntry, ModelState
from backends.serving.registry import ModelRegistry
from backends.serving.totals import LoadOutcome, ModelTotals
from backends.serving.verdict import judge_model
from endpoints.generation.context import app_context
from endpoints.http.auth import is_admin
from endpoints.http.callers import Callers
from endpoints.http.context import HttpContext
from endpoints.monitoring.descriptions import describe_devices
from loaders.planner.plan import BLOCK_TOKENS
from loaders.version import VERSION

router = APIRouter()
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"  # Every Prometheus version reads this one.
# Maps a metric's name to its field of ModelTotals and its help text.
_HISTOGRAMS = {
    "gpuloom_time_to_first_token_seconds": ("time_to_first_token", "From a request to each first token."),
    "gpuloom_inter_token_seconds": ("inter_token_latency", "From one token of a choice to its next."),
}
_COUNTERS = {
    "gpuloom_prompt_tokens_total": ("prompt_tokens", "Prompt tokens processed, cached ones included."),
    "gpuloom_cached_tokens_total": ("cached_tokens", "Prompt tokens that came from the prefix cache."),
    "gpuloom_generated_tokens_total": ("generated_tokens", "Tokens that were generated."),
    "gpuloom_drafted_tokens_total": ("drafted_tokens", "Draft tokens that were proposed."),
    "gpuloom_accepted_tokens_total": ("accepted_tokens", "Draft tokens that were accepted."),
    "gpuloom_preemptions_total": ("preemptions", "Sequences preempted to free KV cache."),
    "gpuloom_restarts_total": ("restarts", "Attempts to restart a replica."),
}
# Maps a metric's name to its field of DeviceStatus and its help text.
_DEVICE_GAUGES = {
    "gpuloom_device_memory_capacity_bytes": ("total_bytes", "All of the device's memory."),
    "gpuloom_device_memory_budget_bytes": ("budget_bytes", "Memory that plans may use."),
    "gpuloom_device_memory_planned_bytes": ("planned_bytes", "Memory planned for the device's workers."),
    "gpuloom_device_memory_used_bytes": ("used_bytes", "Memory that is in use."),
    "gpuloom_device_utilization_ratio": ("utilization", "The fraction of time in which a kernel ran."),
}
# Maps a metric's name to its field of Usage and its help text.
_KEY_COUNTERS = {
    "gpuloom_key_requests_total": ("requests", "Requests of a key that reached a model."),
    "gpuloom_key_prompt_tokens_total": ("prompt_tokens", "Prompt tokens processed for a key."),
    "gpuloom_key_completion_tokens_total": ("completion_tokens", "Tokens generated for a key."),
}


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Returns the metrics in Prometheus' text format. With the admin key, they include each key's usage."""
    context = app_context(request)
    # This runs on the event loop, which also writes all the figures, so the snapshot is consistent.
    content = generate_latest(RegistryCollector(context.registry))
    content += generate_latest(HttpCollector(context, shows_keys=is_admin(request)))
    return Response(content, media_type=_TEXT_FORMAT)


class RegistryCollector(Collector):
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        yield from _histograms(self._registry.totals)
        yield from _counters(self._registry.totals)
        yield from _model_gauges(self._registry.listed_entries())
        yield _bottlenecks(self._registry)
        yield from _device_gauges(self._registry)


class HttpCollector(Collector):
    def __init__(self, context: HttpContext, *, shows_keys: bool) -> None:
        self._context = context
        self._shows_keys = shows_keys

    def collect(self) -> Iterator[Metric]:
        build = GaugeMetricFamily("gpuloom_build_info", "1, with the version as a label.", labels=["version"])
        build.add_metric([VERSION], 1)
        yield build
        yield from _request_counters(self._context)
        if self._shows_keys:
            yield from _key_metrics(self._context.callers)


def _request_counters(context: HttpContext) -> Iterator[Metric]:
    for name, help_text, label, counts in (
        ("gpuloom_requests_total", "HTTP requests that have ended.", "status", context.request_counts),
        ("gpuloom_request_errors_total", "Requests that ended in an error.", "code", context.error_counts),
    ):
        family = CounterMetricFamily(name, help_text, labels=["route", label])
        for labels, count in counts.items():
            family.add_metric(labels, count)
        yield family


def _key_metrics(callers: Callers) -> Iterator[Metric]:
    for name, (field, help_text) in _KEY_COUNTERS.items():
        family = CounterMetricFamily(name, help_text, labels=["key"])
        for key_name, usage in callers.usage.items():
            family.add_metric([key_name], getattr(usage, field))
        yield family
    help_text = "Open requests that count against a key's max_concurrent_requests."
    concurrent = GaugeMetricFamily("gpuloom_key_concurrent_requests", help_text, labels=["key"])
    for key_name in callers.usage:
        concurrent.add_metric([key_name], callers.concurrent_requests[key_name])
    yield concurrent


def _histograms(models: Mapping[str, ModelTotals]) -> Iterator[Metric]:
    for name, (field, help_text) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(name, help_text, labels=["model"])
        for model_id, totals in models.items():
            durations = getattr(totals, field)
            bounds = [*map(str, durations.bounds_s), "+Inf"]
            buckets = list(zip(bounds, accumulate(durations.counts), strict=True))
            family.add_metric([model_id], buckets, durations.sum_s)
        yield family


def _counters(models: Mapping[str, ModelTotals]) -> Iterator[Metric]:
    for name, (field, help_text) in _COUNTERS.items():
        family = CounterMetricFamily(name, help_text, labels=["model"])
        for model_id, totals in models.items():
            family.add_metric([model_id], getattr(totals, field))
        yield family
    loads = CounterMetricFamily("gpuloom_loads_total", "Loads, by outcome.", labels=["model", "outcome"])
    for model_id, totals in models.items():
        for outcome in get_args(LoadOutcome):
            loads.add_metric([model_id, outcome], totals.loads[outcome])
    yield loads


def _model_gauges(entries: list[ModelEntry]) -> Iterator[Metric]:
    def gauge(name: str, help_text: str, read: Callable[[ModelEntry], int]) -> Metric:
        family = GaugeMetricFamily(name, help_text, labels=["model"])
        for entry in entries:
            family.add_metric([entry.id], read(entry))
        return family

    yield gauge("gpuloom_requests_running", "Sequences that are in a batch.", _running)
    yield gauge("gpuloom_requests_waiting", "Sequences that wait for a batch or for the model.", _waiting)
    yield gauge("gpuloom_cache_used_tokens", "KV cache that sequences hold.", _used_cache_tokens)
    yield gauge("gpuloom_cache_capacity_tokens", "KV cache of the replicas that are up.", _cache_tokens)
    states = GaugeMetricFamily("gpuloom_model_state", "1 for the model's state.", labels=["model", "state"])
    for entry in entries:
        for state in get_args(ModelState):
            states.add_metric([entry.id, state], state == entry.state)
    yield states


def _running(entry: ModelEntry) -> int:
    """A worker's last report may still count sequences that have since been cancelled."""
    encoding = sum(
        version.load for version in entry.encoder_versions
    )  # Its requests take turns in each batch.
    return encoding + sum(min(replica.stats.running, replica.load) for replica in entry.replicas)


def _waiting(entry: ModelEntry) -> int:
    """Computed here, because a worker does not report its queue during a long step."""
    return entry.held_requests + sum(version.load for version in entry.versions) - _running(entry)


def _used_cache_tokens(entry: ModelEntry) -> int:
    return BLOCK_TOKENS * sum(replica.stats.used_blocks for replica in entry.replicas)


def _cache_tokens(entry: ModelEntry) -> int:
    return sum(replica.launch.cache_tokens for replica in entry.replicas if replica.is_ready)


def _bottlenecks(registry: ModelRegistry) -> Metric:
    family = GaugeMetricFamily("gpuloom_bottleneck", "1 for what limits a model.", labels=["model", "cause"])
    for entry in registry.entries():
        verdict = judge_model(entry.model, registry.cards) if entry.model else None
        for cause in get_args(Cause):
            family.add_metric([entry.id, cause], verdict is not None and cause == verdict.cause)
    return family


def _device_gauges(registry: ModelRegistry) -> Iterator[Metric]:
    devices = describe_devices(registry)
    for name, (field, help_text) in _DEVICE_GAUGES.items():
        family = GaugeMetricFamily(name, help_text, labels=["device"])
        for device in devices:
            if (value := getattr(device, field)) is not None:
                family.add_metric([str(device.index)], value)
        yield family
