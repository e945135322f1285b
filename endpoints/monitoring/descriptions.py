"""Describes the models and devices for /v1/status and /metrics: the plan, beside what is measured."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from backends.bottleneck.window import Verdict
from backends.serving.encoder_model import EncoderReplica
from backends.serving.entry import ModelEntry
from backends.serving.language_model import EngineReplica
from backends.serving.registry import ModelRegistry
from backends.serving.replica import ReplicaState
from backends.serving.totals import ModelTotals
from backends.serving.verdict import judge_entry
from endpoints.generation.models import reads_images
from loaders.devices.readings import CardReading
from loaders.planner.explain.report_json import encoder_plan_json, model_plan_json
from loaders.planner.plan import BLOCK_TOKENS, HOST_INDEX, bytes_by_device


def describe_model(entry: ModelEntry, cards: Mapping[int, CardReading]) -> dict[str, Any]:
    """During a swap, `replicas` and `workers` list the old and the new."""
    model = entry.model or next(reversed(entry.language_versions), None)
    encoder = None if model else next(reversed(entry.encoder_versions), None)
    replicas = sorted(entry.replicas, key=lambda replica: replica.index)
    counts = ("drafted_tokens", "accepted_tokens") if model and model.plan.limits.draft_tokens else ()
    verdict = judge_entry(entry, cards)
    plan = model_plan_json(model.plan) if model else encoder and encoder_plan_json(encoder.launch_spec.plan)
    return {
        "id": entry.id,
        "task": entry.task,
        "aliases": entry.aliases,
        "vision": reads_images(entry),
        "state": entry.state,
        "restarting": _is_restarting(entry),
        "on_demand": entry.deferred,
        "error": " ".join(entry.errors) or None,
        "held_requests": entry.held_requests,
        "plan": plan,
        "max_seq_len": model.max_seq_len if model else encoder and encoder.launch_spec.model.max_tokens,
        "loaded_share": entry.versions[-1].loaded_fraction if entry.versions else 0.0,
        "bottleneck": verdict and _describe_verdict(verdict),
        "totals": _describe_totals(entry.totals),
        **{name: sum(getattr(replica.stats, name) for replica in replicas) for name in counts},
        "replicas": [_describe_replica(replica) for replica in replicas],
        "workers": [
            *(worker for replica in replicas for worker in _describe_workers(replica)),
            *_describe_encoders(entry),
        ],
    }


def _is_restarting(entry: ModelEntry) -> bool:
    return any(
        replica.is_active and replica.state is ReplicaState.RESTARTING for replica in entry.all_replicas
    )


def _describe_verdict(verdict: Verdict) -> dict[str, Any]:
    cause, evidence, advice = verdict
    return {"cause": cause, "evidence": evidence, "advice": advice.text, "settings": advice.settings}


def _describe_totals(totals: ModelTotals) -> dict[str, float]:
    return {
        "prompt_tokens": totals.prompt_tokens,
        "generated_tokens": totals.generated_tokens,
        "first_tokens": sum(totals.time_to_first_token.counts),
        "first_token_s": totals.time_to_first_token.sum_s,
        "token_gaps": sum(totals.inter_token_latency.counts),
        "token_gap_s": totals.inter_token_latency.sum_s,
    }


def _describe_replica(replica: EngineReplica) -> dict[str, Any]:
    launch, stats = replica.launch, replica.stats
    shards = [worker.heartbeat.times for worker in replica.group.workers]
    hits, misses = sum(shard.expert_hits for shard in shards), sum(shard.expert_misses for shard in shards)
    return {
        "serving": replica.is_serving,
        "restarts": replica.restarts,
        "error": replica.error,
        "route": launch.transport.name if launch.transport else None,
        "link_findings": launch.link_findings,
        "cuda_graphs": launch.num_cuda_graphs,
        "cache_tokens": launch.cache_tokens,
        "used_cache_tokens": stats.used_blocks * BLOCK_TOKENS,
        "running": stats.running,
        "waiting": stats.waiting,
        "served": replica.served_sequences,
        "preemptions": stats.preemptions,
        "reused_tokens": stats.reused_tokens,
        "host_reused_tokens": stats.host_reused_tokens,
        "expert_hits": hits,
        "expert_misses": misses,
        "expert_hit_rate": hits / (hits + misses) if hits + misses else None,
        "expert_fetched_bytes": sum(shard.fetched_bytes for shard in shards),
    }


def _describe_workers(replica: EngineReplica) -> list[dict[str, Any]]:
    profiles = replica.launch.profiles
    return [
        {
            "pid": worker.process.pid,
            "device": worker.device.index,
            "replica": replica.index,
            "stage": str(worker.heartbeat.phase),
            "uuid": worker.heartbeat.uuid,
            "planned_bytes": replica.plan.shards[rank].planned_bytes,
            "host_bytes": replica.plan.shards[rank].host_bytes,
            "measured_overhead_bytes": profiles[rank].overhead_bytes if profiles else None,
            "measured_weights_bytes": profiles[rank].weights_bytes if profiles else None,
            "memory_bytes": worker.heartbeat.memory_bytes,
            "peak_memory_bytes": worker.heartbeat.peak_memory_bytes,
        }
        for rank, worker in enumerate(replica.group.workers)
    ]


def describe_embedding(entry: ModelEntry) -> dict[str, Any]:
    """Describes the model of `embeddings:`. During a swap, its id and state are the new model's."""
    is_swapping = entry.holds_requests and not (entry.versions and entry.versions[-1].is_serving)
    return {
        "id": entry.id,
        "task": entry.task,
        "state": "loading" if is_swapping else entry.state,
        "restarting": not is_swapping and _is_restarting(entry),
        "error": None if is_swapping else " ".join(entry.errors) or None,
        "workers": _describe_encoders(entry),
    }


def _describe_encoders(entry: ModelEntry) -> list[dict[str, Any]]:
    return [_describe_encoder(replica) for version in entry.encoder_versions for replica in version.replicas]


def _describe_encoder(replica: EncoderReplica) -> dict[str, Any]:
    (shard,), worker = replica.plan.shards, next(iter(replica.group.workers), None)
    return {
        "pid": worker and worker.process.pid,
        "device": None if shard.device.index == HOST_INDEX else shard.device.index,
        "stage": worker and str(worker.heartbeat.phase),
        "restarts": replica.restarts,
        "planned_bytes": shard.planned_bytes,
        "memory_bytes": worker and worker.heartbeat.memory_bytes,
        "peak_memory_bytes": worker and worker.heartbeat.peak_memory_bytes,
    }


def describe_host(registry: ModelRegistry) -> dict[str, Any] | None:
    """The budget is as of the newest plan, and the planned bytes are for the workers that exist now."""
    if (memory := registry.host.memory) is None:
        return None
    return {
        "total_bytes": memory.total_bytes,
        "budget_bytes": registry.host.budget_bytes,
        "planned_bytes": bytes_by_device(replica.plan for replica in registry.all_replicas())[HOST_INDEX],
    }


@dataclass(frozen=True)
class DeviceStatus:
    index: int
    name: str
    total_bytes: int
    budget_bytes: int
    planned_bytes: int  # for the workers that are on it now
    used_bytes: int | None  # by every process on a card; by our workers on a CPU or a virtual GPU
    utilization: float | None


def describe_devices(registry: ModelRegistry) -> list[DeviceStatus]:
    planned_bytes: defaultdict[int, int] = defaultdict(int)
    held_bytes: defaultdict[int, list[int | None]] = defaultdict(list)
    for replica in registry.all_replicas():
        for shard in replica.plan.shards:
            planned_bytes[shard.device.index] += shard.planned_bytes
        for worker in replica.group.workers:
            held_bytes[worker.device.index].append(worker.heartbeat.memory_bytes)

    described = []
    for entry in registry.devices:
        device = entry.device
        reading, held = registry.cards.get(device.index, CardReading()), held_bytes[device.index]
        workers_bytes = None if None in held else sum(filter(None, held))
        described.append(
            DeviceStatus(
                index=device.index,
                name=device.name,
                total_bytes=device.total_bytes,
                budget_bytes=entry.budget_bytes,
                planned_bytes=planned_bytes[device.index],
                used_bytes=workers_bytes if device.virtual or device.kind == "cpu" else reading.used_bytes,
                utilization=reading.utilization,
            )
        )
    return described
