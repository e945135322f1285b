"""A plan as plain text for people, and as JSON for programs. The JSON's fields are a public interface."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from msgspec.structs import replace

from loaders.devices.device import GIB
from loaders.models.mixers import LinearAttention
from loaders.models.quantization_config import weight_kinds
from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.planner.budget import required_host_bytes
from loaders.planner.explain.phrases import format_bytes, format_count, format_devices, format_list
from loaders.planner.memory import CacheCost, Footprint
from loaders.planner.plan import (
    BLOCK_TOKENS,
    HOST_INDEX,
    DevicePlan,
    EncoderPlan,
    ModelPlan,
    Plan,
    ReplicaPlan,
    ShardPlan,
)
from loaders.planner.pools import full_length_sequences
from loaders.planner.request import main_ffn_axis
from loaders.planner.vision_memory import encoder_scratch_bytes, encoder_weights_bytes
from loaders.settings.model import EMBEDDING_KEY, TASK_NOUNS

_BAR_CELLS = 40
_LINE_WIDTH = 110
_LEGEND = "# weights   = cache   + overhead   . free   x in use already"
_SPAN_TITLES = {
    "layers": "layers",
    "heads": "heads",
    "kv_heads": "KV heads",
    "linear_heads": "linear heads",
    "experts": "experts",
    "mlp_channels": "channels",
}


def draw_plan(plan: Plan) -> str:
    problems = [line for problem in plan.problems for line in _wrap(problem, "  - ")]
    sections = [
        _draw_devices(plan),
        *(list(_draw_model(model)) for model in plan.models),
        [line for encoder in plan.encoders for line in _draw_encoder(encoder)],
        ["Does not fit", *problems] if problems else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def draw_turns(plans: Sequence[Plan]) -> str:
    heading = ["The on-demand models do not all fit at once, so they take turns."] if len(plans) > 1 else []
    return "\n\n".join([*heading, *map(draw_plan, plans)])


def plan_json(plan: Plan) -> dict[str, Any]:
    encoders = {encoder.spec.key: encoder for encoder in plan.encoders}
    embedding = encoders.pop(EMBEDDING_KEY, None)
    return {
        "fits": plan.fits,
        "devices": [_device_json(device) for device in plan.devices],
        "host": _host_json(plan),
        "models": [*map(model_plan_json, plan.models), *map(encoder_plan_json, encoders.values())],
        "problems": list(plan.problems),
        "embedding": _encoder_summary(embedding) if embedding else None,
    }


def turns_json(plans: Sequence[Plan]) -> dict[str, Any]:
    """The top level describes the first turn, except that `fits` and `problems` cover all turns."""
    return plan_json(plans[0]) | {
        "fits": all(plan.fits for plan in plans),
        "problems": [problem for plan in plans for problem in plan.problems],
        "further_turns": [plan_json(plan) for plan in plans[1:]],
    }


def model_plan_json(model: ModelPlan) -> dict[str, Any]:
    spec, footprint = model.spec, Footprint(model.spec, model.dtype)
    return {
        "id": model.id,
        "task": "generate",
        "strategy": model.strategy,
        "reason": model.reason,
        "notes": list(model.notes),
        "dtype": model.dtype,
        "quantization": _quantization(spec),
        "cache_mode": spec.cache_format,
        "max_seq_len": model.limits.max_seq_len,
        "max_batch_size": model.limits.max_batch_size,
        "chunk_size": model.limits.chunk_size,
        "draft_tokens": model.limits.draft_tokens,
        "window_tokens": model.limits.window_tokens,
        "state_slots": model.limits.state_slots,
        "mtp": spec.mtp is not None,
        "draft": _draft_json(model, footprint),
        "adapters": [
            {
                "name": adapter.name,
                "scaling": adapter.scaling,
                "active": adapter.active,
                "rank": max(map(max, adapter.ranks.values()), default=0),
            }
            for adapter in spec.loras
        ],
        "adapter_bytes": _max_lora_bytes(model, footprint),
        "replicas": [
            {
                "cache_tokens": replica.cache_tokens,
                "host_cache_tokens": replica.host_cache.blocks * BLOCK_TOKENS,
                "host_state_slots": replica.host_cache.state_slots,
                "tensor_parallel_size": replica.tp_size,
                "pipeline_parallel_size": replica.pp_size,
                "shards": [_shard_json(model, footprint, replica, shard) for shard in replica.shards],
            }
            for replica in model.replicas
        ],
    }


def encoder_plan_json(plan: EncoderPlan) -> dict[str, Any]:
    """It has those fields of a language model's plan that apply to an encoder."""
    summary, ((shard,),) = _encoder_summary(plan), (replica.shards for replica in plan.replicas)
    sizes = {"weights_bytes": shard.weights_bytes, "cache_bytes": 0, "overhead_bytes": shard.overhead_bytes}
    sizes["host_bytes"] = 0
    degrees = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1}
    return summary | {
        "strategy": "single",
        "reason": f"It is {TASK_NOUNS[plan.spec.task]}, and runs in one worker on {_encoder_place(plan)}.",
        "notes": list(plan.spec.notes),
        "dtype": plan.spec.dtype,
        "max_seq_len": plan.spec.max_tokens,
        "replicas": [{"cache_tokens": 0, **degrees, "shards": [{"device": summary["device"], **sizes}]}],
    }


def _quantization(spec: ModelSpec) -> str | None:
    return "+".join(sorted(weight_kinds(spec))) or None


def _draft_json(model: ModelPlan, footprint: Footprint) -> dict[str, Any] | None:
    if (draft := model.spec.draft) is None:
        return None
    return {
        "quantization": _quantization(draft),
        "cache_mode": draft.cache_format,
        "weights_bytes": footprint.draft_weights_bytes,
        "cache_bytes_per_token": footprint.draft_token_bytes,
        "devices": _leader_devices(model),
    }


def _encoder_summary(plan: EncoderPlan) -> dict[str, Any]:
    return {
        "id": plan.id,
        "task": plan.spec.task,
        "device": None if plan.device.index == HOST_INDEX else plan.device.index,
        "weights_bytes": plan.spec.weights_bytes,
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


def _host_json(plan: Plan) -> dict[str, Any]:
    memory = plan.host.memory
    return {
        "total_bytes": memory and memory.total_bytes,
        "free_bytes": memory and memory.free_bytes,
        "budget_bytes": memory and plan.host.budget_bytes,
        "planned_bytes": plan.host_bytes,
        "required_bytes": _required_host_bytes(plan),
    }


def _required_host_bytes(plan: Plan) -> int:
    return required_host_bytes(plan.host_bytes, [entry.device for entry in plan.devices])


def _shard_json(
    model: ModelPlan, footprint: Footprint, replica: ReplicaPlan, plan: ShardPlan
) -> dict[str, Any]:
    spans = _spans(model.spec, plan.shard) | {"vocabulary": plan.shard.vocab}
    window_bytes, state_bytes = _pool_bytes(model, footprint.cache_cost(plan.shard), replica.cache_tokens)
    return {
        "device": plan.device.index,
        **{name: span and [span.start, span.stop] for name, span in spans.items()},
        "weights_bytes": plan.weights_bytes,
        "cache_bytes": plan.cache_bytes,
        "window_bytes": window_bytes,
        "state_bytes": state_bytes,
        "overhead_bytes": plan.overhead_bytes,
        "host_bytes": plan.host_bytes,
        "host_cache_bytes": plan.host_cache_bytes,
        "offloaded_layers": list(plan.offload.layers),
        "expert_slots": plan.offload.expert_slots,
        "expert_cache_bytes": plan.expert_cache_bytes,
    }


def _spans(spec: ModelSpec, shard: Shard) -> dict[str, Span | None]:
    """A span is None if the model has nothing of the kind."""
    by_name = {axis.name: shard.span(axis) for axis in spec.axes}
    mixers = (layer.mixer for layer in spec.layers)
    return {
        "layers": shard.layers,
        "heads": spec.attention.heads(shard),
        "kv_heads": spec.attention.kv_heads(shard),
        "linear_heads": next(
            (own.key_heads(shard) for own in mixers if isinstance(own, LinearAttention)), None
        ),
        "experts": by_name.get("experts"),
        "mlp_channels": shard.span(main_ffn_axis(spec)),
    }


def _pool_bytes(model: ModelPlan, cost: CacheCost, cache_tokens: int) -> tuple[int, int]:
    """Returns the bytes of the window pool and of the state slots."""
    limits = model.limits
    window_bytes = min(cache_tokens, limits.window_tokens) * cost.window_token_bytes
    return window_bytes, limits.state_slots * cost.slot_bytes


def _leader_devices(model: ModelPlan) -> list[int]:
    return [replica.shards[replica.leader_rank].device.index for replica in model.replicas]


def _max_lora_bytes(model: ModelPlan, footprint: Footprint) -> int:
    """The most that the LoRA adapters take in any one replica."""
    return max(sum(footprint.lora_bytes(plan.shard) for plan in own.shards) for own in model.replicas)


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
    if plan.host_bytes:
        rows.append(_host_row(plan, all_shards))
    lines = _draw_table(rows, left_columns=2)
    lines.append(" " * lines[-1].rfind("[") + _LEGEND)
    if plan.host_bytes and plan.host.memory is None:
        enough = f"{_required_host_bytes(plan) // GIB:,} GiB"
        lines.append(
            f"This assumes that the machine has {enough} of RAM or more. Give its size with --host-ram."
        )
    return lines


def _host_row(plan: Plan, shards: Sequence[ShardPlan]) -> list[str]:
    """A host of unknown size is drawn as the smallest that is enough."""
    encoders = [shard for shard in shards if shard.device.index == HOST_INDEX]
    total_bytes, free_bytes = plan.host.memory or (_required_host_bytes(plan),) * 2
    amounts = [
        sum(shard.host_weights_bytes for shard in shards) + sum(shard.weights_bytes for shard in encoders),
        sum(shard.host_cache_bytes for shard in shards),
        sum(shard.overhead_bytes for shard in encoders),
        max(0, free_bytes - plan.host_bytes),
    ]
    budget = format_bytes(int(plan.host.budget_bytes)) if plan.host.memory else "assumed"
    return ["Host", _draw_bar([*amounts, total_bytes - free_bytes]), *map(format_bytes, amounts), budget]


def _draw_bar(amounts: Sequence[int]) -> str:
    """Rounds the edges rather than the lengths, so that all bars are equally long."""
    edges = [round(_BAR_CELLS * edge / max(1, sum(amounts))) for edge in accumulate(amounts, initial=0)]
    cells = "".join(
        mark * (stop - start) for mark, (start, stop) in zip("#=+.x", pairwise(edges), strict=True)
    )
    return f"[{cells:{_BAR_CELLS}}]"


def _draw_model(model: ModelPlan) -> Iterator[str]:
    formats: list[str] = [model.dtype]
    formats += [f"{kinds} weights"] if (kinds := _quantization(model.spec)) else []
    formats += [f"{model.spec.cache_format} cache"] if model.spec.cache_format != "FP16" else []
    yield f"{model.id}: {model.strategy}, {', '.join(formats)}, max_seq_len {model.limits.max_seq_len:,}"
    yield from _wrap(model.reason, "  ")
    for index, replica in enumerate(model.replicas):
        where = format_devices(shard.device.index for shard in replica.shards)
        requests = format_count(_full_length_requests(model, replica), "full-length request")
        yield f"  Replica {index} on {where}: cache for {replica.cache_tokens:,} tokens, or {requests}"
        if len(replica.shards) > 1:
            yield from (f"    {line}" for line in _draw_shards(model.spec, replica))
    footprint = Footprint(model.spec, model.dtype)
    for sentence in (*_describe_pools(model, footprint), *_describe_draft_and_adapters(model, footprint)):
        yield from _wrap(sentence, "  ")
    for note in model.notes:
        yield from _wrap(note, "  Note: ")


def _full_length_requests(model: ModelPlan, replica: ReplicaPlan) -> int:
    limits, requests = model.limits, replica.cache_tokens // model.limits.max_seq_len
    if 0 < limits.window_tokens < replica.cache_tokens:
        return min(requests, full_length_sequences(limits, model.spec.sliding_window))
    return requests


def _describe_pools(model: ModelPlan, footprint: Footprint) -> Iterator[str]:
    limits, replica = model.limits, max(model.replicas, key=lambda own: own.cache_tokens)
    cost = CacheCost.total((footprint.cache_cost(plan.shard), 1) for plan in replica.shards)
    window_bytes, state_bytes = _pool_bytes(model, cost, replica.cache_tokens)
    if window_bytes:
        windows = format_count(full_length_sequences(limits, model.spec.sliding_window), "full window")
        yield (
            f"Sliding-window layers keep {limits.window_tokens:,} tokens, or {windows}, in "
            f"{format_bytes(window_bytes)} of a replica's cache."
        )
    if state_bytes:
        has_recurrent_layers = replace(model.spec, mtp=None).is_recurrent
        yield (
            f"{'Recurrent layers keep' if has_recurrent_layers else 'The MTP head keeps'} "
            f"{limits.state_slots:,} states, for "
            f"{format_count(limits.max_batch_size, 'sequence')} and for snapshots"
            f"{' and draft tokens' if limits.draft_tokens else ''}, in {format_bytes(state_bytes)} of a "
            "replica's cache."
        )


def _describe_draft_and_adapters(model: ModelPlan, footprint: Footprint) -> Iterator[str]:
    proposes = f"proposes up to {model.limits.draft_tokens} tokens a step"
    if model.spec.draft:
        weights_bytes = footprint.draft_weights_bytes
        cache_bytes = footprint.draft_token_bytes * max(replica.cache_tokens for replica in model.replicas)
        up_to, each_of = ("up to ", "each of ") if len(model.replicas) > 1 else ("", "")
        yield (
            f"A draft model {proposes}. It takes {format_bytes(weights_bytes)} of the weights and {up_to}"
            f"{format_bytes(cache_bytes)} of the cache on {each_of}{format_devices(_leader_devices(model))}."
        )
    elif model.spec.mtp:
        yield f"The model's own MTP head {proposes}."
    elif model.limits.draft_tokens:
        yield f"N-gram lookup {proposes}."
    if vision := model.spec.vision:
        weights_bytes = encoder_weights_bytes(model.spec, footprint.itemsize)
        scratch_bytes = encoder_scratch_bytes(
            model.spec, footprint.itemsize, model.replicas[0].shards[0].device
        )
        yield (
            f"The image encoder takes {format_bytes(weights_bytes)} of the weights on "
            f"{format_devices(_leader_devices(model))}, and {format_bytes(scratch_bytes)} of the overhead "
            f"for images of up to {vision.max_tokens:,} tokens."
        )
    if adapters := model.spec.loras:
        names = format_list(adapter.name for adapter in adapters)
        subject = f"The adapters {names} take" if len(adapters) > 1 else f"The adapter {names} takes"
        yield f"{subject} {format_bytes(_max_lora_bytes(model, footprint))} of a replica's weights."


def _draw_encoder(plan: EncoderPlan) -> Iterator[str]:
    work = "reranking" if plan.spec.task == "rerank" else "embeddings"
    yield f"{plan.id}: {work}, {format_bytes(plan.planned_bytes)} on {_encoder_place(plan)}"
    for note in plan.spec.notes:
        yield from _wrap(note, "  Note: ")


def _encoder_place(plan: EncoderPlan) -> str:
    return "the host" if plan.device.index == HOST_INDEX else format_devices([plan.device.index])


def _draw_shards(spec: ModelSpec, replica: ReplicaPlan) -> list[str]:
    titles = [_SPAN_TITLES[name] for name, span in _spans(spec, spec.full_shard).items() if span]
    rows = [["device", *titles, "weights", "cache"]]
    for plan in replica.shards:
        spans = filter(None, _spans(spec, plan.shard).values())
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
