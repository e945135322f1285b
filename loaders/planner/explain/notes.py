"""What the operator should know about a model's plan: above all, where it departs from the settings."""

from collections.abc import Iterator

from loaders.planner.demand import Demand, lacks_bfloat16, runs_on_host, whole_pages
from loaders.planner.explain.phrases import format_count, format_devices
from loaders.planner.placement import Placement
from loaders.planner.plan import BLOCK_TOKENS


def model_notes(placement: Placement) -> Iterator[str]:
    demand, layout = placement
    if runs_on_host(demand.rooms):
        yield "No GPU is visible, so the model runs on the CPU."
    yield from demand.notes
    yield from _length_notes(demand)
    yield from _addition_notes(demand)
    yield from _strategy_notes(demand)
    yield from _dtype_notes(placement)
    if any(cut.tp_size > demand.spec.num_kv_heads for cut in layout):
        kv_heads = format_count(demand.spec.num_kv_heads, "KV head")
        yield f"The split is wider than the model's {kv_heads}, so some devices hold the same cache."


def _length_notes(demand: Demand) -> Iterator[str]:
    own, context = demand.spec.max_position_embeddings, demand.context_tokens
    asked, cache_size = demand.settings.max_seq_len, demand.settings.cache_size
    if cache_size and cache_size % BLOCK_TOKENS:
        yield f"cache_size is rounded up to {whole_pages(cache_size):,}, in pages of {BLOCK_TOKENS} tokens."
    if context > own:
        yield f"max_seq_len {context:,} is above the model's own {own:,}: text is worse beyond that."
    if context == (asked or own):
        return
    origin = f"{asked:,}" if asked else f"the model's own {own:,}"
    lowered = f"max_seq_len is lowered from {origin} to {context:,}"
    if context < demand.longest_context_tokens:
        yield f"{lowered}, which is what fits."
    elif cache_size:
        yield f"{lowered}, which is all that cache_size holds."
    else:
        yield f"{lowered} to spare the host's memory. Set it, or cache_size, for more."


def _addition_notes(demand: Demand) -> Iterator[str]:
    draft, settings = demand.spec.draft, demand.settings
    if draft and demand.context_tokens > draft.max_position_embeddings:
        yield f"The draft's own context is {draft.max_position_embeddings:,} tokens: it guesses worse beyond that."
    if settings.use_cfg and demand.required_cache_tokens < 2 * whole_pages(demand.context_tokens):
        yield "cache_size is below twice max_seq_len, so a request with guidance cannot reach full length."


def _strategy_notes(demand: Demand) -> Iterator[str]:
    strategy = demand.settings.gpu_strategy
    if strategy not in ("replicas", "tensor", "layers"):
        return
    if len(demand.rooms) == 1:
        yield f"The {strategy} strategy has no effect on one device."
    elif demand.settings.optimize_for == "latency":
        yield f"optimize_for does not choose the strategy, since that is set to {strategy}."


def _dtype_notes(placement: Placement) -> Iterator[str]:
    demand, layout = placement
    devices = [piece.room.device for cut in layout for piece in cut.pieces]
    old = [device.index for device in devices if lacks_bfloat16(device)]
    in_float16 = demand.settings.dtype == "float16" or (old and demand.settings.dtype == "auto")
    if in_float16 and demand.spec.family.overflows_float16:
        yield "This architecture tends to overflow float16. If its logits are not finite, set another dtype."
    if old and demand.settings.dtype == "bfloat16":
        yield f"bfloat16 is slow or missing on {format_devices(old)}: prefer dtype: float16 before Ampere."
    elif old and demand.settings.dtype == "auto" and demand.spec.checkpoint_dtype != "float16":
        yield f"The model runs in float16, for want of bfloat16 on {format_devices(old)}."
