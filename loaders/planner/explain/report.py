"""A plan as plain text for people."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from loaders.devices.device import GIB
from loaders.models.spec import ModelSpec
from loaders.planner.explain.phrases import format_bytes, format_count, format_devices, format_list
from loaders.planner.explain.report_json import (
    encoder_place,
    leader_devices,
    max_lora_bytes,
    pool_bytes,
    quantization_name,
    required_ram_bytes,
    shard_spans,
)
from loaders.planner.memory import CacheCost, Footprint
from loaders.planner.plan import (
    HOST_INDEX,
    EncoderPlan,
    ModelPlan,
    Plan,
    ReplicaPlan,
    ShardPlan,
)
from loaders.planner.pools import full_length_sequences
from loaders.planner.vision_memory import vision_scratch_bytes, vision_weights_bytes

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
        enough = f"{required_ram_bytes(plan) // GIB:,} GiB"
        lines.append(
            f"This assumes that the machine has {enough} of RAM or more. Give its size with --host-ram."
        )
    return lines


def _host_row(plan: Plan, shards: Sequence[ShardPlan]) -> list[str]:
    """A host of unknown size is drawn as the smallest that is enough."""
    encoders = [shard for shard in shards if shard.device.index == HOST_INDEX]
    total_bytes, free_bytes = plan.host.memory or (required_ram_bytes(plan),) * 2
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
    formats += [f"{kinds} weights"] if (kinds := quantization_name(model.spec)) else []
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
    for sentence in (*_describe_pools(model, footprint), *_describe_features(model, footprint)):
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
    window_bytes, state_bytes = pool_bytes(model, cost, replica.cache_tokens)
    if window_bytes:
        windows = format_count(full_length_sequences(limits, model.spec.sliding_window), "full window")
        yield (
            f"Sliding-window layers keep {limits.window_tokens:,} tokens, or {windows}, in "
            f"{format_bytes(window_bytes)} of a replica's cache."
        )
    if state_bytes:
        yield (
            f"{'Recurrent layers keep' if model.spec.has_recurrent_layers else 'The MTP head keeps'} "
            f"{limits.state_slots:,} states, for "
            f"{format_count(limits.max_batch_size, 'sequence')} and for snapshots"
            f"{' and draft tokens' if limits.draft_tokens else ''}, in {format_bytes(state_bytes)} of a "
            "replica's cache."
        )


def _describe_features(model: ModelPlan, footprint: Footprint) -> Iterator[str]:
    proposes = f"proposes up to {model.limits.draft_tokens} tokens a step"
    if model.spec.draft:
        weights_bytes = footprint.draft_weights_bytes
        cache_bytes = footprint.draft_token_bytes * max(replica.cache_tokens for replica in model.replicas)
        up_to, each_of = ("up to ", "each of ") if len(model.replicas) > 1 else ("", "")
        yield (
            f"A draft model {proposes}. It takes {format_bytes(weights_bytes)} of the weights and {up_to}"
            f"{format_bytes(cache_bytes)} of the cache on {each_of}{format_devices(leader_devices(model))}."
        )
    elif model.spec.mtp:
        yield f"The model's own MTP head {proposes}."
    elif model.limits.draft_tokens:
        yield f"N-gram lookup {proposes}."
    if vision := model.spec.vision:
        weights_bytes = vision_weights_bytes(model.spec, footprint.itemsize)
        scratch_bytes = vision_scratch_bytes(
            model.spec, footprint.itemsize, model.replicas[0].shards[0].device
        )
        yield (
            f"The image encoder takes {format_bytes(weights_bytes)} of the weights on "
            f"{format_devices(leader_devices(model))}, and {format_bytes(scratch_bytes)} of the overhead "
            f"for images of up to {vision.max_tokens:,} tokens."
        )
    if adapters := model.spec.loras:
        names = format_list(adapter.name for adapter in adapters)
        subject = f"The adapters {names} take" if len(adapters) > 1 else f"The adapter {names} takes"
        yield f"{subject} {format_bytes(max_lora_bytes(model, footprint))} of a replica's weights."


def _draw_encoder(plan: EncoderPlan) -> Iterator[str]:
    work = "reranking" if plan.spec.task == "rerank" else "embeddings"
    yield f"{plan.id}: {work}, {format_bytes(plan.planned_bytes)} on {encoder_place(plan)}"
    for note in plan.spec.notes:
        yield from _wrap(note, "  Note: ")


def _draw_shards(spec: ModelSpec, replica: ReplicaPlan) -> list[str]:
    titles = [_SPAN_TITLES[name] for name, span in shard_spans(spec, spec.full_shard).items() if span]
    rows = [["device", *titles, "weights", "cache"]]
    for plan in replica.shards:
        spans = filter(None, shard_spans(spec, plan.shard).values())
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
