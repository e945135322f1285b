"""A served model's verdict: its replicas' counters, made into windows and judged."""

import asyncio
import logging
from collections.abc import Mapping, Sequence

from backends.bottleneck.arithmetic import effort_of, peak_bytes_per_s, peak_flops_per_s
from backends.bottleneck.rules import judge
from backends.bottleneck.splits import Split, estimated_split, measured_split
from backends.bottleneck.window import Card, Setup, Verdict, Window
from backends.protocol.counters import since
from backends.serving.history import Snapshot
from backends.serving.language_model import EngineReplica, ServedModel
from backends.serving.registry import ModelRegistry
from loaders.devices.readings import CardReading
from loaders.planner.plan import BLOCK_TOKENS

__all__ = ["Verdict", "judge_model"]


def judge_model(model: ServedModel, cards: Mapping[int, CardReading]) -> Verdict | None:
    """Of several replicas, one that is throttled speaks for the model, or else the one with most to do."""
    judged = []
    for replica in model.replicas:
        if replica.is_serving:
            window = window_of(model, replica, replica.history.samples(replica.load > 0), cards)
            verdict = judge(window)
            weight = verdict.cause == "throttled", window.busy_s * (window.running + window.waiting)
            judged.append((weight, replica.index, verdict))
    if not judged:
        return None
    (_, request_s), index, verdict = max(judged, key=lambda each: each[0])
    if len(judged) == 1 or not request_s:
        return verdict
    return Verdict(verdict.cause, f"Replica {index}: {verdict.evidence}", verdict.advice)


def window_of(
    model: ServedModel, replica: EngineReplica, samples: Sequence[Snapshot], cards: Mapping[int, CardReading]
) -> Window:
    first, last, plan, setup = samples[0], samples[-1], replica.plan, _setup(model, replica)
    work, seconds = since(first.stats.work, last.stats.work), last.clock_s - first.clock_s
    if not (work.steps and work.busy_s > 0 and seconds > 0):
        return Window(setup=setup, seconds=seconds, requests=replica.load)

    route, split = replica.launch.transport, Split(0.0, ())
    is_estimated = route is not None and route.backend == "nccl"
    if is_estimated:
        split = estimated_split(model.plan, plan, work)
    elif route and len(first.times) == len(last.times) == len(plan.shards):
        split = measured_split(plan, list(map(since, first.times, last.times)), seconds)
    efforts = [effort_of(model.plan, each.shard, work) for each in plan.shards]
    cache_bytes = sum(effort.cache_bytes for effort in efforts)
    read_bytes = cache_bytes + sum(effort.weight_bytes for effort in efforts)

    def share(part_s: float) -> float:
        return min(max(part_s / work.busy_s, 0.0), 1.0)

    return Window(
        setup=setup,
        seconds=max(seconds, work.busy_s),
        busy_s=work.busy_s,
        requests=replica.load,
        prefill_share=share(work.prefill_s),
        host_share=share(work.busy_s - work.device_s),
        link_share=share(split.link_s),
        stage_shares=tuple(map(share, split.stages_s)),
        is_estimated=is_estimated,
        api_share=(last.api_s - first.api_s) / seconds,
        running=work.running_request_s / work.busy_s,
        waiting=work.waiting_request_s / work.busy_s,
        most_requests=max(each.stats.running + each.stats.waiting for each in samples),
        batch_full_share=share(work.batch_full_s),
        cache_full_share=share(work.cache_full_s),
        preemptions=last.stats.preemptions - first.stats.preemptions,
        used_cache_share=max(each.stats.used_blocks for each in samples) * BLOCK_TOKENS / setup.cache_tokens,
        request_tokens=_request_tokens(samples),
        bytes_per_s=read_bytes / work.busy_s,
        cache_read_share=cache_bytes / read_bytes,
        flops_per_s=sum(effort.flops for effort in efforts) / work.busy_s,
        cards=tuple(
            Card(
                index=index,
                utilization=card.utilization,
                throttle_reasons=card.throttle_reasons,
                clock_share=card.clock_share,
            )
            for index, card in cards.items()
            if index in plan.device_indices
        ),
    )


def _request_tokens(samples: Sequence[Snapshot]) -> int:
    """What requests may grow to, but at most twice what they were seen to hold: max_tokens is often vast."""
    stats = [each.stats for each in samples if each.stats.running]
    held = max((each.used_blocks / each.running for each in stats), default=0)
    promised = max((each.projected_blocks / (each.running + each.waiting) for each in stats), default=0)
    return round(min(promised, 2 * held) * BLOCK_TOKENS)


def _setup(model: ServedModel, replica: EngineReplica) -> Setup:
    plan, limits, route = replica.plan, model.plan.limits, replica.launch.transport
    devices = [each.device for each in plan.shards]
    cache_tokens = replica.launch.cache_tokens or plan.cache_tokens
    spare_tokens = min(
        model.launch_spec.spare_bytes.get(each.device.index, 0) * plan.cache_tokens // each.cache_bytes
        for each in plan.shards
    )
    return Setup(
        on_gpu=devices[0].kind == "cuda",
        max_batch_size=limits.max_batch_size,
        chunk_size=limits.chunk_size,
        cache_tokens=cache_tokens,
        most_cache_tokens=cache_tokens + spare_tokens,
        cache_mode=model.plan.spec.cache_format,
        cache_size_is_set=model.settings.cache_size is not None,
        replicas=len(model.plan.replicas),
        tp_size=plan.tp_size,
        stage_devices=tuple(device.index for device in devices[:: plan.tp_size]),
        route=route.name if route else None,
        peak_bytes_per_s=_total([peak_bytes_per_s(device) for device in devices]),
        peak_flops_per_s=_total([peak_flops_per_s(device) for device in devices]),
    )


def _total(peaks: Sequence[float | None]) -> float | None:
    return sum(filter(None, peaks)) if all(peaks) else None


_PERIOD_S = 30
_POLL_S = 1
_WARM_UP_S = 5  # a load is reported once it has filled a window

log = logging.getLogger(__name__)


async def log_verdicts(registry: ModelRegistry) -> None:
    """Only seconds in which a model has requests count towards its next line."""
    due_in_s: dict[str, int] = {}
    while True:
        await asyncio.sleep(_POLL_S)
        due_in_s = _log_those_due(registry, due_in_s)


def _log_those_due(registry: ModelRegistry, due_in_s: dict[str, int]) -> dict[str, int]:
    models = [entry.model for entry in registry.entries() if entry.model]
    due_in_s = {model.id: due_in_s.get(model.id, _WARM_UP_S) - _POLL_S * bool(model.load) for model in models}
    for model in models:
        if due_in_s[model.id] <= 0 and (verdict := judge_model(model, registry.cards)):
            due_in_s[model.id] = _PERIOD_S
            log.info("%s: bottleneck %s. %s %s", model.id, verdict.cause, verdict.evidence, verdict.advice)
    return due_in_s
