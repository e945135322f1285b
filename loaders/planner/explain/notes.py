"""What the operator should know about a model's plan, above all where it departs from the settings."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from loaders.devices.device import Device
from loaders.planner.budget import excluding_key, named_devices
from loaders.planner.explain.host import describe_offload
from loaders.planner.explain.phrases import format_bytes, format_count, format_devices
from loaders.planner.placement import Placement
from loaders.planner.plan import BLOCK_TOKENS, round_up_to_blocks
from loaders.planner.request import LONG_CONTEXT_TOKENS, Demand, runs_on_host
from loaders.planner.sharding import reestimate
from loaders.settings.model import DEFAULT_BATCH_SIZE, DEFAULT_CHUNK_SIZE, ModelSettings

_NOTABLE_SHARE = 0.05  # of a device's budget


def model_notes(placement: Placement, devices: Sequence[Device], longer_context: str | None) -> Iterator[str]:
    demand = placement.demand
    if runs_on_host(demand.budgets):
        yield "No GPU is visible, so the model runs on the CPU."
    yield from demand.override_notes
    yield from describe_offload(placement)
    yield from _length_notes(demand)
    if longer_context:
        yield longer_context
    yield from _batch_notes(demand)
    yield from _step_notes(placement)
    yield from _feature_notes(demand)
    yield from _strategy_notes(demand)
    yield from _dtype_notes(placement)
    yield from _kernel_notes(placement)
    num_kv_heads = demand.spec.attention.num_kv_heads
    if any(candidate.tp_size > num_kv_heads for candidate in placement.replicas):
        kv_heads = format_count(num_kv_heads, "KV head")
        yield f"The split is wider than the model's {kv_heads}, so some devices hold the same cache."
    yield from budget_notes(demand.settings, devices)


def dropped_feature_warnings(demand: Demand) -> Iterator[str]:
    """Names the features that the model has and the settings ask for, but that do not fit."""
    settings, wanted, name = demand.settings, demand.model.spec, demand.model.id
    if wanted.mtp and not demand.spec.mtp:
        yield f"Serving {name} without draft_mode: mtp, as its MTP head does not fit."
    if wanted.vision and not demand.spec.vision:
        sizes = ("max_image_tokens", "max_seq_len", "cache_size", "max_batch_size")
        keys = " or ".join(key for key in sizes if getattr(settings, key))
        advice = f" Try a lower {keys}." if keys else ""
        yield f"Serving {name} without vision, as its image encoder does not fit.{advice}"


def budget_notes(settings: ModelSettings, devices: Sequence[Device]) -> Iterator[str]:
    """Points out entries that have no effect, and excluded devices that the user may not expect."""
    per_device = {"gpu_split": settings.gpu_split, "autosplit_reserve": settings.autosplit_reserve}
    for key, entries in per_device.items():
        if any(entries[len(devices) :]):
            available = format_count(len(devices), "device")
            yield f"{key} has {len(entries)} entries for {available}: the rest have no effect."
    named = named_devices(settings, devices)
    for key in per_device:
        if excluded := [device.index for device in named if excluding_key(settings, device) == key]:
            yield f"{key} excludes {format_devices(excluded)}: its entries go by device number, from 0."
    if len(settings.gpu_split) == 1 and len(named) > 1:
        each = ", ".join([f"{settings.gpu_split[0]:g}"] * (1 + max(device.index for device in named)))
        yield f"To allow {settings.gpu_split[0]:g} GiB on each device, write gpu_split: [{each}]."
    if len({device.kind for device in named if not excluding_key(settings, device)}) > 1:
        yield "A model cannot span cards and the CPU, so this one keeps to the cards."


def _length_notes(demand: Demand) -> Iterator[str]:
    native, context = demand.spec.max_position_embeddings, demand.context_tokens
    requested, cache_size = demand.settings.max_seq_len, demand.settings.cache_size
    if cache_size and cache_size % BLOCK_TOKENS:
        rounded = round_up_to_blocks(cache_size)
        yield f"cache_size is rounded up to {rounded:,}, in blocks of {BLOCK_TOKENS} tokens."
    if context > native:
        yield f"max_seq_len {context:,} is above the model's own {native:,}: text is worse beyond that."
    if context == (requested or native):
        return
    origin = f"{requested:,}" if requested else f"the model's own {native:,}"
    lowered = f"max_seq_len is lowered from {origin} to {context:,}"
    if demand.leaves_room:
        yield f"{lowered}, which is what fits beside the models that load on demand."
    elif demand.offload_bounds and context == LONG_CONTEXT_TOKENS:
        yield f"{lowered}, to leave memory for the weights. Set it for more."
    elif context < demand.max_context_tokens:
        yield f"{lowered}, which is what fits{' beside a batch' if demand.pools.has_pools else ''}."
    elif cache_size:
        yield f"{lowered}, which is all that cache_size holds."
    else:
        yield f"{lowered} to spare the host's memory. Set it, or cache_size, for more."


def _batch_notes(demand: Demand) -> Iterator[str]:
    limits, default = demand.limits, demand.settings.batch_limit
    if limits.max_batch_size < default:
        yield (
            f"max_batch_size is lowered from {default} to {limits.max_batch_size}, since each sequence's "
            f"recurrent state takes {format_bytes(demand.cache_cost.slot_bytes)}."
        )
    if limits.state_slots and limits.state_slots < limits.max_batch_size + limits.draft_tokens:
        yield "Each draft token needs a spare state slot, so a full batch leaves room for only a few."


def _step_notes(placement: Placement) -> Iterator[str]:
    """Points out a limit on the step whose scratch memory takes much from the KV cache."""
    demand, candidate = placement.demand, placement.replicas[0]
    for key, default, why in (
        ("chunk_size", DEFAULT_CHUNK_SIZE, "A longer prompt is prefilled in several steps"),
        ("max_batch_size", DEFAULT_BATCH_SIZE, "Further requests wait for their turn"),
    ):
        if (value := getattr(demand.settings, key) or 0) <= default:
            continue
        model = replace(demand.model, settings=demand.settings.model_copy(update={key: default}))
        pools = replace(demand.pools, settings=model.settings)
        usual = reestimate(replace(demand, model=model, pools=pools, current=None), candidate)
        pairs = zip(candidate.estimates, usual.estimates, strict=True)
        extra_bytes = max(own.overhead_bytes - other.overhead_bytes for own, other in pairs)
        if extra_bytes >= _NOTABLE_SHARE * min(own.budget.bytes for own in candidate.estimates):
            tokens = usual.cache_tokens - candidate.cache_tokens
            yield (
                f"{key}: {value} takes {format_bytes(extra_bytes)} more of a device than the default, which "
                f"is room for {tokens:,} tokens of cache. {why}, so {key}: {default} is usually enough."
            )


def _feature_notes(demand: Demand) -> Iterator[str]:
    draft, context = demand.spec.draft, demand.context_tokens
    if demand.settings.draft_model.draft_mode == "mtp" and not demand.model.spec.mtp:
        yield "The model runs without drafts despite draft_mode: mtp, since it has no MTP head."
    yield from _image_notes(demand)
    if draft and context > draft.max_position_embeddings:
        tokens = draft.max_position_embeddings
        yield f"The draft's own context is {tokens:,} tokens: acceptance falls beyond that."
    if demand.settings.use_cfg and demand.required_cache_tokens < 2 * round_up_to_blocks(context):
        yield "cache_size is below twice max_seq_len, so a request with guidance cannot reach full length."


def _image_notes(demand: Demand) -> Iterator[str]:
    wanted, vision, limit = demand.model.spec.vision, demand.spec.vision, demand.settings.max_image_tokens
    if limit and not demand.settings.vision:
        yield "max_image_tokens has no effect without vision: true."
    if not (wanted and vision):
        return
    if vision.max_tokens < wanted.max_tokens:
        yield f"max_image_tokens is lowered from {wanted.max_tokens:,} to {vision.max_tokens:,} to fit."
    elif limit and limit < vision.max_tokens:
        yield f"max_image_tokens is raised to {vision.max_tokens:,}, the fewest that an image takes here."


def _strategy_notes(demand: Demand) -> Iterator[str]:
    strategy = demand.settings.gpu_strategy
    if strategy not in ("replicas", "tensor", "layers"):
        return
    if len(demand.budgets) == 1:
        yield f"The {strategy} strategy has no effect on one device."
    elif demand.settings.optimize_for == "latency":
        yield f"optimize_for does not choose the strategy, since that is set to {strategy}."


def _dtype_notes(placement: Placement) -> Iterator[str]:
    spec, dtype = placement.demand.spec, placement.demand.settings.dtype
    old = [estimate.device_index for estimate in placement.estimates if estimate.budget.device.lacks_bfloat16]
    if (dtype == "float16" or (old and dtype == "auto")) and spec.family.overflows_float16:
        yield "This architecture tends to overflow float16. If its logits are not finite, set another dtype."
    if old and dtype == "bfloat16":
        yield f"bfloat16 is slow or missing on {format_devices(old)}: prefer dtype: float16 before Ampere."
    elif old and dtype == "auto" and spec.checkpoint_dtype != "float16":
        yield f"The model runs in float16, for want of bfloat16 on {format_devices(old)}."


def _kernel_notes(placement: Placement) -> Iterator[str]:
    devices = [estimate.budget.device for estimate in placement.estimates]
    if old := [device.index for device in devices if device.kind == "cuda" and not device.runs_triton]:
        yield (
            "The fast kernels and CUDA graphs need Ampere or later, so the model runs slower PyTorch code "
            f"on {format_devices(old)}."
        )
    lacking = [device.index for device in devices if not device.generation.has_fp8]
    if lacking and placement.demand.settings.fp8_activations:
        yield f"fp8_activations has no effect on {format_devices(lacking)}: it needs Ada, Hopper or later."
