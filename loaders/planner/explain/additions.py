"""The shares of a model's plan that its draft and its adapters take, as words and as JSON."""

from collections.abc import Iterator
from typing import Any

from loaders.planner.explain.phrases import format_bytes, format_devices, format_list
from loaders.planner.memory import draft_bytes, element_bytes, lora_bytes, stacked_ranks
from loaders.planner.plan import ModelPlan


def describe_additions(model: ModelPlan) -> Iterator[str]:
    guesses = f"up to {model.limits.draft_tokens} tokens a step"
    if draft := model.spec.draft:
        weights_bytes, token_bytes = draft_bytes(draft, model.dtype)
        cache_bytes = token_bytes * max(replica.cache_tokens for replica in model.replicas)
        leaders = [replica.shards[replica.leader_rank].device.index for replica in model.replicas]
        several = len(leaders) > 1
        yield (
            f"A draft model guesses {guesses}. It takes {format_bytes(weights_bytes)} of the weights and "
            f"{'up to ' * several}{format_bytes(cache_bytes)} of the cache on {'each of ' * several}"
            f"{format_devices(leaders)}."
        )
    elif model.limits.draft_tokens:
        yield f"N-grams guess {guesses}."
    if adapters := model.spec.loras:
        names = format_list(adapter.name for adapter in adapters)
        subject = f"The adapters {names} take" if len(adapters) > 1 else f"The adapter {names} takes"
        yield f"{subject} {format_bytes(max(_adapter_bytes(model)))} of a replica's weights."


def additions_json(model: ModelPlan) -> dict[str, Any]:
    return {
        "draft_tokens": model.limits.draft_tokens,
        "draft": _draft_json(model),
        "adapters": [
            {
                "name": adapter.name,
                "scaling": adapter.scaling,
                "active": adapter.active,
                "rank": max(map(max, adapter.ranks.values()), default=0),
            }
            for adapter in model.spec.loras
        ],
        "adapter_bytes": max(_adapter_bytes(model), default=0),
    }


def _draft_json(model: ModelPlan) -> dict[str, Any] | None:
    if (draft := model.spec.draft) is None:
        return None
    weights_bytes, token_bytes = draft_bytes(draft, model.dtype)
    return {
        "quantization": draft.weight_format.kind if draft.weight_format else None,
        "cache_mode": draft.cache_format,
        "weights_bytes": weights_bytes,
        "cache_bytes_per_token": token_bytes,
        "devices": [replica.shards[replica.leader_rank].device.index for replica in model.replicas],
    }


def _adapter_bytes(model: ModelPlan) -> Iterator[int]:
    """Of each replica."""
    ranks, each_bytes = stacked_ranks(model.spec), element_bytes(model.dtype)
    for replica in model.replicas:
        yield sum(lora_bytes(model.spec, ranks, plan.shard, each_bytes) for plan in replica.shards)
