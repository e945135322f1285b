"""Turns the counters of a served model's replicas into a bottleneck verdict, and logs it now and then."""

import asyncio
import logging
from collections.abc import Mapping, Sequence

from backends.bottleneck import estimates
from backends.bottleneck.advice import with_place
from backends.bottleneck.rules import judge
from backends.bottleneck.window import ReplicaConfig, Verdict, Window
from backends.protocol.counters import since
from backends.protocol.requests import EngineStats
from backends.serving.entry import ModelEntry
from backends.serving.history import Snapshot
from backends.serving.language_model import EngineReplica, ServedModel
from backends.serving.registry import ModelRegistry
from loaders.devices.readings import CardReading
from loaders.planner.memory import CacheCost, Footprint
from loaders.planner.plan import BLOCK_TOKENS
from loaders.planner.pools import max_batch_within

_LOG_INTERVAL_S = 30
_POLL_S = 1
_MIN_BATCH_GAIN = 1.25

log = logging.getLogger(__name__)


def judge_entry(entry: ModelEntry, cards: Mapping[int, CardReading]) -> Verdict | None:
    """The verdict of the version that serves, with advice that says where to apply it."""
    verdict = judge_model(entry.model, cards) if entry.model else None
    return verdict and verdict._replace(advice=with_place(verdict.advice, entry.loaded_by_call))


def judge_model(model: ServedModel, cards: Mapping[int, CardReading]) -> Verdict | None:
    """Among several replicas, a throttled one decides the verdict, or else the one with the most load."""
    judged = []
    for replica in model.replicas:
        if replica.is_serving:
            window = _build_window(model, replica, replica.history.snapshots(replica.load > 0), cards)
            verdict = judge(window)
            request_s = window.busy_s * (window.running + window.waiting)
            priority = verdict.cause == "throttled", verdict.cause != "none", request_s, window.requests
            judged.append((priority, replica.index, verdict))
    if not judged:
        return None
    _, index, verdict = max(judged, key=lambda entry: entry[0])
    if len(judged) == 1 or verdict.cause == "none":
        return verdict
    return verdict._replace(evidence=f"Replica {index}: {verdict.evidence}")


def _build_window(
    model: ServedModel,
    replica: EngineReplica,
    snapshots: Sequence[Snapshot],
    cards: Mapping[int, CardReading],
) -> Window:
    first, last, plan, config = snapshots[0], snapshots[-1], replica.plan, _replica_config(model, replica)
    counters, seconds = since(first.stats.counters, last.stats.counters), last.clock_s - first.clock_s
    if not (counters.steps and counters.busy_s > 0 and seconds > 0):
        return Window(config=config, seconds=seconds, requests=replica.load)

    transport, times = replica.launch.transport, estimates.ParallelTimes(0.0, ())
    by_rank = list(map(since, first.times, last.times))
    is_estimated = transport is not None and transport.backend == "nccl"
    if is_estimated:
        times = estimates.estimate_parallel_times(model.plan, plan, counters)
    elif transport and len(first.times) == len(last.times) == len(plan.shards):
        times = estimates.measure_parallel_times(plan, by_rank, seconds)
    by_shard = [estimates.estimate_work(model.plan, shard.shard, counters) for shard in plan.shards]
    cache_bytes = sum(shard.cache_bytes for shard in by_shard)
    read_bytes = sum(shard.total_bytes for shard in by_shard)
    stats = [snapshot.stats for snapshot in snapshots]

    def fraction(part_s: float) -> float:
        return min(max(part_s / counters.busy_s, 0.0), 1.0)

    return Window(
        config=config,
        seconds=max(seconds, counters.busy_s),
        busy_s=counters.busy_s,
        requests=replica.load,
        prefill_fraction=fraction(counters.prefill_s),
        host_fraction=fraction(counters.busy_s - counters.device_s),
        link_fraction=fraction(times.link_s),
        stage_fractions=tuple(map(fraction, times.stages_s)),
        is_estimated=is_estimated,
        host_link=estimates.busiest_host_link(plan, by_rank, min(counters.busy_s / seconds, 1.0)),
        api_fraction=(last.api_s - first.api_s) / seconds,
        running=counters.running_request_s / counters.busy_s,
        waiting=counters.waiting_request_s / counters.busy_s,
        peak_requests=max(stat.running + stat.waiting for stat in stats),
        batch_full_fraction=fraction(counters.batch_full_s),
        cache_full_fraction=fraction(counters.cache_full_s),
        preemptions=last.stats.preemptions - first.stats.preemptions,
        peak_cache_usage=max(stat.used_blocks for stat in stats) * BLOCK_TOKENS / config.cache_tokens,
        context_tokens=counters.context_tokens / counters.steps * plan.pp_size,
        request_tokens=_request_tokens(stats),
        bytes_per_s=read_bytes / counters.busy_s,
        cache_read_fraction=cache_bytes / read_bytes,
        state_fraction=sum(shard.state_bytes for shard in by_shard) / read_bytes,
        flops_per_s=sum(shard.flops for shard in by_shard) / counters.busy_s,
        cards={index: card for index, card in cards.items() if index in plan.device_indices},
    )


def _request_tokens(stats: Sequence[EngineStats]) -> int:
    """Requests often ask for far more max_tokens than they use, so this is capped at twice what they held."""
    busy = [stat for stat in stats if stat.running]
    used = max((stat.used_blocks / stat.running for stat in busy), default=0)
    projected = max((stat.projected_blocks / (stat.running + stat.waiting) for stat in busy), default=0)
    return round(min(projected, 2 * used) * BLOCK_TOKENS)


def _replica_config(model: ServedModel, replica: EngineReplica) -> ReplicaConfig:
    plan, limits, transport = replica.plan, model.plan.limits, replica.launch.transport
    devices = [shard.device for shard in plan.shards]
    cache_tokens = replica.launch.cache_tokens or plan.cache_tokens
    footprint, spare_bytes = Footprint(model.plan.spec, model.plan.dtype), model.launch_spec.spare_bytes
    cache_budgets = [
        (footprint.cache_cost(own.shard), own.cache_bytes + spare_bytes.get(own.device.index, 0))
        for own in plan.shards
    ]
    spare_tokens = (
        min(cost.tokens_within(limits, budget) for cost, budget in cache_budgets) - plan.cache_tokens
    )
    return ReplicaConfig(
        on_gpu=devices[0].kind == "cuda",
        max_batch_size=limits.max_batch_size,
        chunk_size=limits.chunk_size,
        cache_tokens=cache_tokens,
        max_cache_tokens=cache_tokens + spare_tokens,
        window_tokens=limits.window_tokens,
        max_fitting_batch=_max_fitting_batch(model, cache_budgets),
        cache_mode=model.plan.spec.cache_format,
        cache_size_is_set=model.settings.cache_size is not None,
        replicas=len(model.plan.replicas),
        tp_size=plan.tp_size,
        stage_devices=tuple(device.index for device in devices[:: plan.tp_size]),
        transport=transport.name if transport else None,
        peak_bytes_per_s=_sum_if_known([estimates.peak_bytes_per_s(device) for device in devices]),
        peak_flops_per_s=_sum_if_known([estimates.peak_flops_per_s(own, model.plan.spec) for own in devices]),
    )


def _max_fitting_batch(model: ServedModel, cache_budgets: Sequence[tuple[CacheCost, int]]) -> int | None:
    """Returns None unless recurrent states limit the batch. A batch that is barely larger is not advised."""
    if not (limits := model.plan.limits).state_slots:
        return None
    batch = min(
        max_batch_within(*pair, model.settings, limits) for pair in cache_budgets if pair[0].slot_bytes
    )
    return batch if batch >= _MIN_BATCH_GAIN * limits.max_batch_size else limits.max_batch_size


def _sum_if_known(peaks: Sequence[float | None]) -> float | None:
    return sum(filter(None, peaks)) if all(peaks) else None


async def log_verdicts(registry: ModelRegistry) -> None:
    """Only busy seconds count towards a model's next line. Its first comes once a window has filled."""
    due_in_s: dict[str, float] = {}
    while True:
        await asyncio.sleep(_POLL_S)
        due_in_s = _log_due_verdicts(registry, due_in_s)


def _log_due_verdicts(registry: ModelRegistry, due_in_s: dict[str, float]) -> dict[str, float]:
    models = [entry.model for entry in registry.entries() if entry.model]
    due_in_s = {model.id: due_in_s.get(model.id, 0) - _POLL_S * bool(model.load) for model in models}
    for entry in registry.entries():
        verdict = judge_entry(entry, registry.cards) if due_in_s.get(entry.id, 0) < 0 else None
        if verdict and verdict.cause != "none":
            due_in_s[entry.id] = _LOG_INTERVAL_S
            log.info(
                "%s: bottleneck %s. %s %s", entry.id, verdict.cause, verdict.evidence, verdict.advice.text
            )
    return due_in_s
