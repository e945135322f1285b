"""A plan as plain text for people, and as JSON for programs."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from loaders.planner.explain.additions import additions_json, describe_additions
from loaders.planner.explain.phrases import format_bytes, format_count, format_devices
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
    sections = [
        _draw_devices(plan),
        *(list(_draw_model(model)) for model in plan.models),
        [_draw_embedding(plan.embedding)] if plan.embedding else [],
        ["Does not fit", *(line for problem in plan.problems for line in _wrap(problem, "  - "))]
        * (not plan.fits),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "fits": plan.fits,
        "devices": [_device_json(device) for device in plan.devices],
        "models": [model_plan_json(model) for model in plan.models],
        "problems": list(plan.problems),
        "embedding": _embedding_json(plan.embedding) if plan.embedding else None,
    }


def draw_turns(plans: Sequence[Plan]) -> str:
    heading = ["The on-demand models do not all fit at once, so they take turns."] * (len(plans) > 1)
    return "\n\n".join([*heading, *map(draw_plan, plans)])


def turns_json(plans: Sequence[Plan]) -> dict[str, Any]:
    """The first turn in the usual place, but with every turn's problems."""
    return plan_json(plans[0]) | {
        "fits": all(plan.fits for plan in plans),
        "problems": [problem for plan in plans for problem in plan.problems],
        "further_turns": [plan_json(plan) for plan in plans[1:]],
    }


def model_plan_json(model: ModelPlan) -> dict[str, Any]:
    return {
        "id": model.id,
        "strategy": model.strategy,
        "reason": model.reason,
        "notes": list(model.notes),
        "dtype": model.dtype,
        "quantization": weight_format.kind if (weight_format := model.spec.weight_format) else None,
        "cache_mode": model.spec.cache_format,
        "max_seq_len": model.limits.max_seq_len,
        "max_batch_size": model.limits.max_batch_size,
        "chunk_size": model.limits.chunk_size,
        **additions_json(model),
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
    spans = {
        "layers": shard.layers,
        "heads": shard.heads,
        "kv_heads": shard.kv_heads,
        "mlp_channels": shard.intermediate,
        "vocabulary": shard.vocab,
    }
    return {
        "device": plan.device.index,
        **{name: [span.start, span.stop] for name, span in spans.items()},
        "weights_bytes": plan.weights_bytes,
        "cache_bytes": plan.cache_bytes,
        "overhead_bytes": plan.overhead_bytes,
    }


def _draw_devices(plan: Plan) -> list[str]:
    shards = [shard for model in plan.models for replica in model.replicas for shard in replica.shards]
    rows = [["Device", "", "weights", "cache", "overhead", "free", "budget"]]
    for device_plan in plan.devices:
        device = device_plan.device
        here = [shard for shard in shards if shard.device.index == device.index]
        amounts = [
            sum(shard.weights_bytes for shard in here),
            sum(shard.cache_bytes for shard in here),
            sum(shard.overhead_bytes for shard in here),
            device.free_bytes - device_plan.planned_bytes,
        ]
        if plan.embedding and plan.embedding.bytes_on(device):
            amounts[0] += plan.embedding.weights_bytes
            amounts[2] += plan.embedding.planned_bytes - plan.embedding.weights_bytes
        bar = _bar([*amounts, device.total_bytes - device.free_bytes])
        rows.append(
            [f"{device.index} {device.name}", bar, *map(format_bytes, [*amounts, device_plan.budget_bytes])]
        )
    lines = _table(rows, left_columns=2)
    return [*lines, " " * lines[-1].rfind("[") + _LEGEND]


def _bar(amounts: Sequence[int]) -> str:
    """Edges are rounded, not lengths, so that every bar is as long as the next."""
    edges = [round(_BAR_CELLS * edge / max(1, sum(amounts))) for edge in accumulate(amounts, initial=0)]
    cells = "".join(
        mark * (stop - start) for mark, (start, stop) in zip("#=+.x", pairwise(edges), strict=True)
    )
    return f"[{cells:{_BAR_CELLS}}]"


def _draw_model(model: ModelPlan) -> Iterator[str]:
    spec = model.spec
    formats: list[str] = [model.dtype]
    formats += [f"{spec.weight_format.kind} weights"] if spec.weight_format else []
    formats += [f"{spec.cache_format} cache"] if spec.cache_format != "FP16" else []
    yield f"{model.id}: {model.strategy}, {', '.join(formats)}, max_seq_len {model.limits.max_seq_len:,}"
    yield from _wrap(model.reason, "  ")
    for number, replica in enumerate(model.replicas):
        where = format_devices(shard.device.index for shard in replica.shards)
        requests = format_count(replica.cache_tokens // model.limits.max_seq_len, "full-length request")
        yield f"  Replica {number} on {where}: cache for {replica.cache_tokens:,} tokens, or {requests}"
        if len(replica.shards) > 1:
            yield from (f"    {line}" for line in _draw_shards(replica))
    for sentence in describe_additions(model):
        yield from _wrap(sentence, "  ")
    for note in model.notes:
        yield from _wrap(note, "  Note: ")


def _draw_embedding(plan: EmbeddingPlan) -> str:
    where = "the host" if plan.device.index == HOST_INDEX else format_devices([plan.device.index])
    return f"{plan.id}: embeddings, {format_bytes(plan.planned_bytes)} on {where}"


def _draw_shards(replica: ReplicaPlan) -> list[str]:
    rows = [["device", "layers", "heads", "KV heads", "channels", "weights", "cache"]]
    for plan in replica.shards:
        shard = plan.shard
        spans = (shard.layers, shard.heads, shard.kv_heads, shard.intermediate)
        ranges = [f"{span.start}-{span.stop - 1}" if span.size > 1 else str(span.start) for span in spans]
        rows.append(
            [
                str(plan.device.index),
                *ranges,
                format_bytes(plan.weights_bytes),
                format_bytes(plan.cache_bytes),
            ]
        )
    return _table(rows, left_columns=0)


def _table(rows: Sequence[Sequence[str]], left_columns: int) -> list[str]:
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
