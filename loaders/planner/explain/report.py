"""A plan as plain text for people, and as JSON for programs. The JSON's fields are a public interface."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from loaders.planner.explain.phrases import format_bytes, format_count, format_devices, format_list
from loaders.planner.memory import draft_bytes, element_bytes, lora_bytes, stacked_ranks
from loaders.planner.plan import (
    HOST_INDEX,
    DevicePlan,
    EmbeddingPlan,
    ModelPlan,
    Plan,
    ReplicaPlan,
    ShardPlan,
)

_BAR_CELLS = 40
_LINE_WIDTH = 110
_LEGEND = "# weights   = cache   + overhead   . free   x in use already"


def draw_plan(plan: Plan) -> str:
    problems = [line for problem in plan.problems for line in _wrap(problem, "  - ")]
    sections = [
        _draw_devices(plan),
        *(list(_draw_model(model)) for model in plan.models),
        [_draw_embedding(plan.embedding)] if plan.embedding else [],
        ["Does not fit", *problems] if problems else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def draw_turns(plans: Sequence[Plan]) -> str:
    heading = ["The on-demand models do not all fit at once, so they take turns."] if len(plans) > 1 else []
    return "\n\n".join([*heading, *map(draw_plan, plans)])


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "fits": plan.fits,
        "devices": [_device_json(device) for device in plan.devices],
        "models": [model_plan_json(model) for model in plan.models],
        "problems": list(plan.problems),
        "embedding": _embedding_json(plan.embedding) if plan.embedding else None,
    }


def turns_json(plans: Sequence[Plan]) -> dict[str, Any]:
    """The top level describes the first turn, except that `fits` and `problems` cover all turns."""
    return plan_json(plans[0]) | {
        "fits": all(plan.fits for plan in plans),
        "problems": [problem for plan in plans for problem in plan.problems],
        "further_turns": [plan_json(plan) for plan in plans[1:]],
    }


def model_plan_json(model: ModelPlan) -> dict[str, Any]:
    spec = model.spec
    return {
        "id": model.id,
        "strategy": model.strategy,
        "reason": model.reason,
        "notes": list(model.notes),
        "dtype": model.dtype,
        "quantization": spec.weight_format.kind if spec.weight_format else None,
        "cache_mode": spec.cache_format,
        "max_seq_len": model.limits.max_seq_len,
        "max_batch_size": model.limits.max_batch_size,
        "chunk_size": model.limits.chunk_size,
        "draft_tokens": model.limits.draft_tokens,
        "draft": _draft_json(model),
        "adapters": [
            {
                "name": adapter.name,
                "scaling": adapter.scaling,
                "active": adapter.active,
                "rank": max(map(max, adapter.ranks.values()), default=0),
            }
            for adapter in spec.loras
        ],
        "adapter_bytes": _max_lora_bytes(model),
        "replicas": [
            {
                "cache_tokens": replica.cache_tokens,
                "tensor_parallel_size": replica.tp_size,
                "pipeline_parallel_size": replica.pp_size,
                "shards": [_shard_json(shard) for shard in replica.shards],
            }
            for replica in model.replicas
        ],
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
        "devices": _leader_devices(model),
    }


def _embedding_json(plan: EmbeddingPlan) -> dict[str, Any]:
    return {
        "id": plan.id,
        "device": None if plan.device.index == HOST_INDEX else plan.device.index,
        "weights_bytes": plan.weights_bytes,
        "planned_bytes": plan.planned_bytes,
    }


def _device_json(plan: DevicePlan) -> dict[str, Any]:
    device = plan.device
    return {
        "index": device.index,
        "name": device.name,
        "kind": device.kind,
        "uuid": device.uuid,
        "virtual": device.virtual,
        "total_bytes": device.total_bytes,
        "free_bytes": device.free_bytes,
        "budget_bytes": plan.budget_bytes,
        "planned_bytes": plan.planned_bytes,
    }


def _shard_json(plan: ShardPlan) -> dict[str, Any]:
    shard = plan.shard
    return {
        "device": plan.device.index,
        "layers": [shard.layers.start, shard.layers.stop],
        "heads": [shard.heads.start, shard.heads.stop],
        "kv_heads": [shard.kv_heads.start, shard.kv_heads.stop],
        "mlp_channels": [shard.intermediate.start, shard.intermediate.stop],
        "vocabulary": [shard.vocab.start, shard.vocab.stop],
        "weights_bytes": plan.weights_bytes,
        "cache_bytes": plan.cache_bytes,
        "overhead_bytes": plan.overhead_bytes,
    }


def _leader_devices(model: ModelPlan) -> list[int]:
    return [replica.shards[replica.leader_rank].device.index for replica in model.replicas]


def _max_lora_bytes(model: ModelPlan) -> int:
    """The most that the LoRA adapters take in any one replica."""
    ranks, itemsize = stacked_ranks(model.spec), element_bytes(model.dtype)
    return max(
        sum(lora_bytes(model.spec, ranks, plan.shard, itemsize) for plan in replica.shards)
        for replica in model.replicas
    )


def _draw_devices(plan: Plan) -> list[str]:
    all_shards = [shard for replica in plan.replicas for shard in replica.shards]
    rows = [["Device", "", "weights", "cache", "overhead", "free", "budget"]]
    for device_plan in plan.devices:
        device = device_plan.device
        shards = [shard for shard in all_shards if shard.device.index == device.index]
        amounts = [
            sum(shard.weights_bytes for shard in shards),
            sum(shard.cache_bytes for shard in shards),
            sum(shard.overhead_bytes for shard in shards),
            device.free_bytes - device_plan.planned_bytes,
        ]
        bar = _draw_bar([*amounts, device.total_bytes - device.free_bytes])
        sizes = map(format_bytes, [*amounts, device_plan.budget_bytes])
        rows.append([f"{device.index} {device.name}", bar, *sizes])
    lines = _draw_table(rows, left_columns=2)
    return [*lines, " " * lines[-1].rfind("[") + _LEGEND]


def _draw_bar(amounts: Sequence[int]) -> str:
    """Rounds the edges rather than the lengths, so that all bars are equally long."""
    edges = [round(_BAR_CELLS * edge / max(1, sum(amounts))) for edge in accumulate(amounts, initial=0)]
    cells = "".join(
        mark * (stop - start) for mark, (start, stop) in zip("#=+.x", pairwise(edges), strict=True)
    )
    return f"[{cells:{_BAR_CELLS}}]"


def _draw_model(model: ModelPlan) -> Iterator[str]:
    formats: list[str] = [model.dtype]
    formats += [f"{model.spec.weight_format.kind} weights"] if model.spec.weight_format else []
    formats += [f"{model.spec.cache_format} cache"] if model.spec.cache_format != "FP16" else []
    yield f"{model.id}: {model.strategy}, {', '.join(formats)}, max_seq_len {model.limits.max_seq_len:,}"
    yield from _wrap(model.reason, "  ")
    for index, replica in enumerate(model.replicas):
        where = format_devices(shard.device.index for shard in replica.shards)
        requests = format_count(replica.cache_tokens // model.limits.max_seq_len, "full-length request")
        yield f"  Replica {index} on {where}: cache for {replica.cache_tokens:,} tokens, or {requests}"
        if len(replica.shards) > 1:
            yield from (f"    {line}" for line in _draw_shards(replica))
    for sentence in _describe_draft_and_adapters(model):
        yield from _wrap(sentence, "  ")
    for note in model.notes:
        yield from _wrap(note, "  Note: ")


def _describe_draft_and_adapters(model: ModelPlan) -> Iterator[str]:
    proposes = f"proposes up to {model.limits.draft_tokens} tokens a step"
    if draft := model.spec.draft:
        weights_bytes, token_bytes = draft_bytes(draft, model.dtype)
        cache_bytes = token_bytes * max(replica.cache_tokens for replica in model.replicas)
        up_to, each_of = ("up to ", "each of ") if len(model.replicas) > 1 else ("", "")
        yield (
            f"A draft model {proposes}. It takes {format_bytes(weights_bytes)} of the weights and {up_to}"
            f"{format_bytes(cache_bytes)} of the cache on {each_of}{format_devices(_leader_devices(model))}."
        )
    elif model.limits.draft_tokens:
        yield f"N-gram lookup {proposes}."
    if adapters := model.spec.loras:
        names = format_list(adapter.name for adapter in adapters)
        subject = f"The adapters {names} take" if len(adapters) > 1 else f"The adapter {names} takes"
        yield f"{subject} {format_bytes(_max_lora_bytes(model))} of a replica's weights."


def _draw_embedding(plan: EmbeddingPlan) -> str:
    where = "the host" if plan.device.index == HOST_INDEX else format_devices([plan.device.index])
    return f"{plan.id}: embeddings, {format_bytes(plan.planned_bytes)} on {where}"


def _draw_shards(replica: ReplicaPlan) -> list[str]:
    rows = [["device", "layers", "heads", "KV heads", "channels", "weights", "cache"]]
    for plan in replica.shards:
        spans = (plan.shard.layers, plan.shard.heads, plan.shard.kv_heads, plan.shard.intermediate)
        ranges = [f"{span.start}-{span.stop - 1}" if span.size > 1 else str(span.start) for span in spans]
        sizes = map(format_bytes, (plan.weights_bytes, plan.cache_bytes))
        rows.append([str(plan.device.index), *ranges, *sizes])
    return _draw_table(rows, left_columns=0)


def _draw_table(rows: Sequence[Sequence[str]], left_columns: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < left_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]


def _wrap(text: str, prefix: str) -> list[str]:
    return textwrap.wrap(
        text,
        _LINE_WIDTH,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )
