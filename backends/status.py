"""Describes the models and devices for /v1/status and /metrics: the plan, beside what is measured."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from backends.bottleneck.verdict import judge_model
from backends.model_entry import ModelEntry
from backends.replica import Replica
from backends.totals import ModelTotals
from loaders.devices.readings import CardReading
from loaders.planning.plan import PAGE_TOKENS
from loaders.planning.report import model_plan_json


def describe_model(entry: ModelEntry, cards: Mapping[int, CardReading]) -> dict[str, Any]:
    """During a swap, `replicas` and `workers` list the old and the new."""
    model = entry.model or next(reversed(entry.versions), None)
    replicas = sorted(entry.replicas, key=lambda replica: replica.index)
    counts = ("drafted_tokens", "accepted_tokens") if model and model.plan.limits.draft_tokens else ()
    verdict = judge_model(model, cards) if model else None
    return {
        "id": entry.id,
        "aliases": entry.aliases,
        "state": entry.state,
        "error": " ".join(entry.errors) or None,
        "held_requests": entry.held_requests,
        "plan": model_plan_json(model.plan) if model else None,
        "max_seq_len": model.max_seq_len if model else None,
        "loaded_share": entry.versions[-1].loaded_fraction if entry.versions else 0.0,
        "bottleneck": asdict(verdict) if verdict else None,
        "totals": _describe_totals(entry.totals),
        **{name: sum(getattr(replica.stats, name) for replica in replicas) for name in counts},
        "replicas": [_describe_replica(replica) for replica in replicas],
        "workers": [worker for replica in replicas for worker in _describe_workers(replica)],
    }


def _describe_totals(totals: ModelTotals) -> dict[str, float]:
    return {
        "prompt_tokens": totals.prompt_tokens,
        "generated_tokens": totals.generated_tokens,
        "first_tokens": sum(totals.first_tokens.counts),
        "first_token_s": totals.first_tokens.sum_s,
        "token_gaps": sum(totals.token_gaps.counts),
        "token_gap_s": totals.token_gaps.sum_s,
    }


def _describe_replica(replica: Replica) -> dict[str, Any]:
    launch, stats = replica.launch, replica.stats
    return {
        "serving": replica.is_serving,
        "restarts": replica.restarts,
        "error": replica.error,
        "route": launch.route.name if launch.route else None,
        "link_findings": launch.link_findings,
        "cuda_graphs": launch.num_cuda_graphs,
        "cache_tokens": launch.cache_tokens,
        "used_cache_tokens": stats.used_pages * PAGE_TOKENS,
        "running": stats.running,
        "waiting": stats.waiting,
        "served": replica.served_sequences,
        "preemptions": stats.preemptions,
        "reused_tokens": stats.reused_tokens,
    }


def _describe_workers(replica: Replica) -> list[dict[str, Any]]:
    overheads = dict(enumerate(replica.launch.measured_overhead_bytes))
    return [
        {
            "pid": worker.process.pid,
            "device": worker.device.index,
            "replica": replica.index,
            "stage": str(worker.heartbeat.stage),
            "uuid": worker.heartbeat.uuid,
            "planned_bytes": replica.plan.shards[rank].planned_bytes,
            "measured_overhead_bytes": overheads.get(rank),
            "memory_bytes": worker.heartbeat.memory_bytes,
            "peak_memory_bytes": worker.heartbeat.peak_memory_bytes,
        }
        for rank, worker in enumerate(replica.group.workers)
    ]
