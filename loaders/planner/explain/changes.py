"""The changes that the planner may suggest. Each edits a request, and puts that edit into words."""

import dataclasses
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from loaders.devices.device import Device
from loaders.planner.explain.phrases import format_count, format_devices, format_list
from loaders.planner.explain.reasons import DEGREE_KEYS
from loaders.planner.explain.shortage import device_key, free_bytes_when_idle, gpu_split_as_indices
from loaders.planner.placement import can_place
from loaders.planner.request import CONTEXT_STEP_TOKENS, Demand, PlanRequest, derive_demand
from loaders.settings.model import DEFAULT_BATCH_SIZE, DEFAULT_CHUNK_SIZE, EMBEDDING_KEY
from loaders.sources.encoder import EncoderSpec
from loaders.sources.resolved import ResolvedModel

LENGTH_KEYS = ("max_seq_len", "cache_size")


class Remedy(NamedTuple):
    """A request after some changes, which `steps` puts into words."""

    request: PlanRequest
    steps: tuple[str, ...] = ()

    def fits(self) -> bool:
        return can_place(self.request)

    def after(self, *steps: str, **changed: object) -> "Remedy":
        return Remedy(replace(self.request, **changed), (*self.steps, *steps))


# A change gets the indices of the models that it may touch. Where it does not apply, it adds no step.
Change = Callable[[Remedy, Set[int]], Remedy]


def _replace_models(
    remedy: Remedy, step: str, changed: Mapping[int, ResolvedModel], reloads: bool = True
) -> Remedy:
    """A model that the step `reloads` need not keep its current placement."""
    if not changed:
        return remedy
    request, names = remedy.request, [model.id for model in changed.values()]
    return remedy.after(
        f"{step} for {format_list(names)}" if len(request.models) > 1 else step,
        models=[changed.get(index, model) for index, model in enumerate(request.models)],
        current={name: plan for name, plan in request.current.items() if not (reloads and name in names)},
        movable={name: plan for name, plan in request.movable.items() if name not in names},
    )


def _edit_settings(
    remedy: Remedy, scope: Set[int], values_for: Callable[[ResolvedModel], Mapping[str, object]]
) -> Remedy:
    changed_by_step: dict[str, dict[int, ResolvedModel]] = {}
    for index in sorted(scope):
        model = remedy.request.models[index]
        values = {key: new for key, new in values_for(model).items() if getattr(model.settings, key) != new}
        if values:
            changed_by_step.setdefault(_describe_edit(values), {})[index] = _with_settings(model, **values)
    for step, changed in changed_by_step.items():
        remedy = _replace_models(remedy, step, changed)
    return remedy


def _with_settings(model: ResolvedModel, **values: object) -> ResolvedModel:
    return replace(model, settings=model.settings.model_copy(update=values))


def _describe_edit(values: Mapping[str, object]) -> str:
    removed = [key for key, value in values.items() if value in (None, ())]
    written = [
        f"{key}: {list(value) if isinstance(value, tuple) else 'true' if value is True else value}"
        for key, value in values.items()
        if key not in removed
    ]
    clauses = (("remove", removed), ("set", written))
    return format_list(f"{verb} {format_list(keys)}" for verb, keys in clauses if keys)


def set_keys(**values: object) -> Change:
    return lambda remedy, scope: _edit_settings(remedy, scope, lambda _: values)


def _cap(**limits: int) -> Change:
    def values_for(model: ResolvedModel) -> dict[str, int]:
        return {key: limit for key, limit in limits.items() if (getattr(model.settings, key) or 0) > limit}

    return lambda remedy, scope: _edit_settings(remedy, scope, values_for)


def _drop(step: str, without: Callable[[ResolvedModel], ResolvedModel | None], reloads: bool) -> Change:
    """`without` returns None for a model that does not have the feature."""

    def change(remedy: Remedy, scope: Set[int]) -> Remedy:
        models = remedy.request.models
        changed = {index: model for index in sorted(scope) if (model := without(models[index]))}
        return _replace_models(remedy, step, changed, reloads)

    return change


def _quantize(key: str, levels: Sequence[str], bytes_of: Callable[[Demand], int]) -> Change:
    """Takes the first of `levels` that fits, or else the last. It skips models that would not get smaller."""

    def change(remedy: Remedy, scope: Set[int]) -> Remedy:
        def values_for(model: ResolvedModel, level: str) -> dict[str, str]:
            quantized = derive_demand(_with_settings(model, **{key: level}), remedy.request)
            is_smaller = bytes_of(quantized) < bytes_of(derive_demand(model, remedy.request))
            return {key: level} if is_smaller else {}

        attempts = [_edit_settings(remedy, scope, partial(values_for, level=level)) for level in levels]
        return next((attempt for attempt in attempts[:-1] if attempt.fits()), attempts[-1])

    return change


def shorten(remedy: Remedy, scope: Set[int]) -> Remedy:
    """Finds the largest max_seq_len and cache_size that fit."""

    def capped(steps: int) -> Remedy:
        return _cap(**dict.fromkeys(LENGTH_KEYS, steps * CONTEXT_STEP_TOKENS))(remedy, scope)

    in_scope = [remedy.request.models[index].settings for index in scope]
    longest = max((getattr(settings, key) or 0 for settings in in_scope for key in LENGTH_KEYS), default=0)
    if not longest or not capped(1).fits():
        return remedy
    choices = range(longest // CONTEXT_STEP_TOKENS + 1)
    return capped(max(1, bisect_left(choices, True, lo=1, key=lambda steps: not capped(steps).fits()) - 1))


def set_contexts(remedy: Remedy, contexts: Mapping[str, int]) -> Remedy:
    """Sets max_seq_len for the models with these ids."""
    scope = {index for index, model in enumerate(remedy.request.models) if model.id in contexts}
    return _edit_settings(remedy, scope, lambda model: {"max_seq_len": contexts[model.id]})


def load_again(remedy: Remedy, scope: Set[int]) -> Remedy:
    request = remedy.request
    models = {index: request.models[index] for index in sorted(scope)}
    running = {
        index: model for index, model in models.items() if model.id in {*request.current, *request.movable}
    }
    return _replace_models(remedy, "unload the model and load it again", running)


def offload(remedy: Remedy, scope: Set[int]) -> Remedy:
    """A token embedding alone is too small to be worth suggesting."""

    def values_for(model: ResolvedModel) -> dict[str, bool]:
        gains = model.spec.moe or model.spec.layers[0].per_layer_embedding
        return {"expert_offload": True} if gains else {}

    return _edit_settings(remedy, scope, values_for)


def _unload_first(remedy: Remedy, scope: Set[int]) -> Remedy:
    models, current = remedy.request.models, remedy.request.current
    running = {index: models[index] for index in sorted(scope) if models[index].id in current}
    return _replace_models(remedy, "unload the model first, and load it with the change", running)


def _smaller_steps(remedy: Remedy, scope: Set[int]) -> Remedy:
    def values_for(model: ResolvedModel) -> dict[str, int]:
        settings = model.settings
        # A recurrent model's unset max_batch_size has been lowered already.
        batch = settings.max_batch_size or (0 if model.spec.has_recurrent_layers else settings.batch_limit)
        chunk_size = settings.chunk_size or DEFAULT_CHUNK_SIZE
        choices = ("chunk_size", chunk_size, 512), ("max_batch_size", batch, 16)
        return {key: limit for key, value, limit in choices if value > limit}

    return _edit_settings(remedy, scope, values_for)


def _unset_batch_size(remedy: Remedy, scope: Set[int]) -> Remedy:
    """Only a recurrent model's max_batch_size follows the memory."""
    return _edit_settings(
        remedy, scope, lambda own: {"max_batch_size": None} if own.spec.has_recurrent_layers else {}
    )


def _halve_precision(remedy: Remedy, scope: Set[int]) -> Remedy:
    def values_for(model: ResolvedModel) -> dict[str, str]:
        if derive_demand(model, remedy.request).dtype != "float32":
            return {}
        return {"dtype": "auto" if remedy.request.devices[0].kind == "cuda" else "bfloat16"}

    return _edit_settings(remedy, scope, values_for)


def _remove_gpu_split(remedy: Remedy, scope: Set[int]) -> Remedy:
    def values_for(model: ResolvedModel) -> dict[str, object]:
        num_devices = len(remedy.request.devices)
        meant = gpu_split_as_indices(model.settings.gpu_split, num_devices)
        if meant and max(meant) < num_devices:
            return {"gpu_split": (), "gpus": tuple(meant)}
        return {"gpu_split": ()}

    return _edit_settings(remedy, scope, values_for)


def _stop_other_programs(remedy: Remedy, _scope: Set[int]) -> Remedy:
    devices = remedy.request.devices
    if busy := [device.index for device in devices if device.free_bytes < free_bytes_when_idle(device)]:
        step = f"stop what else runs on {format_devices(busy)}"
        return remedy.after(step, devices=[_when_idle(device) for device in devices])
    return remedy


def _encode_on_host(remedy: Remedy, _scope: Set[int]) -> Remedy:
    def move(spec: EncoderSpec) -> tuple[str, EncoderSpec]:
        step = f"set {device_key(spec)}: cpu" + ("" if spec.key == EMBEDDING_KEY else f" for {spec.id}")
        settings = spec.settings.model_copy(update={"encoder_device": "cpu"})
        return step, dataclasses.replace(spec, settings=settings)

    return _change_encoders(remedy, lambda spec: spec.settings.encoder_device != "cpu", move)


def _drop_encoders(remedy: Remedy, _scope: Set[int]) -> Remedy:
    def drop(spec: EncoderSpec) -> tuple[str, None]:
        return "remove embedding_model_name" if spec.key == EMBEDDING_KEY else f"leave out {spec.id}", None

    return _change_encoders(remedy, lambda _: True, drop)


def _change_encoders(
    remedy: Remedy,
    applies: Callable[[EncoderSpec], bool],
    change: Callable[[EncoderSpec], tuple[str, EncoderSpec | None]],
) -> Remedy:
    """Changes one encoder after another, the largest first, until the request fits."""
    for spec in sorted(filter(applies, remedy.request.encoders), key=lambda own: -own.weights_bytes):
        step, changed = change(spec)
        encoders = (changed if own is spec else own for own in remedy.request.encoders)
        if (remedy := remedy.after(step, encoders=list(filter(None, encoders)))).fits():
            break
    return remedy


def _without_draft(model: ResolvedModel) -> ResolvedModel | None:
    if not model.settings.draft_model.num_draft_tokens:
        return None
    disabled = model.settings.draft_model.model_copy(update={"draft_mode": "disabled"})
    return replace(
        _with_settings(model, draft_model=disabled), spec=replace(model.spec, draft=None, mtp=None)
    )


def _without_guidance(model: ResolvedModel) -> ResolvedModel | None:
    takes_cache = model.settings.use_cfg and not model.settings.cache_size
    return _with_settings(model, use_cfg=False) if takes_cache else None


def _without_adapters(model: ResolvedModel) -> ResolvedModel | None:
    return replace(model, spec=replace(model.spec, loras=())) if model.spec.loras else None


def _when_idle(device: Device) -> Device:
    return replace(device, free_bytes=free_bytes_when_idle(device))


def add_devices(remedy: Remedy, count: int) -> Remedy:
    """Adds copies of the largest device, unless that is the host."""
    devices = remedy.request.devices
    largest = max(devices, key=lambda device: device.total_bytes)
    if largest.kind == "cpu" and not largest.virtual:
        return remedy
    first_index = 1 + max(device.index for device in devices)
    extra = [replace(_when_idle(largest), index=first_index + n, uuid=None) for n in range(count)]
    step = f"add {format_count(count, 'device')} like {largest.label}"
    return remedy.after(step, devices=[*devices, *extra])


_quantize_cache = partial(_quantize, "cache_mode", bytes_of=lambda demand: demand.cache_cost.token_bytes)
_quantize_weights = partial(
    _quantize, "quantization", bytes_of=lambda demand: demand.footprint.weights_bytes(demand.spec.full_shard)
)

_LIFT_LIMITS: tuple[Change, ...] = (
    set_keys(gpu_strategy="auto", **dict.fromkeys(DEGREE_KEYS)),
    set_keys(gpus=None),
    _remove_gpu_split,
    set_keys(gpu_memory_utilization=None),
    set_keys(autosplit_reserve=()),
    _halve_precision,
)
_FREE_MEMORY: tuple[Change, ...] = (
    _encode_on_host,
    _stop_other_programs,
    _unset_batch_size,
    _cap(chunk_size=DEFAULT_CHUNK_SIZE),
)
LOSSLESS_CHANGES: tuple[Change, ...] = (_unload_first, *_FREE_MEMORY, _smaller_steps, *_LIFT_LIMITS)
LOSSY_CHANGES: tuple[Change, ...] = (
    _quantize_cache(("Q8", "Q4")),
    _quantize_weights(("int8", "int4")),
    _drop("set draft_mode: disabled", _without_draft, reloads=True),
    _drop("set use_cfg: false", _without_guidance, reloads=True),
    _drop("remove the adapters in loras", _without_adapters, reloads=False),
    _drop_encoders,
)
# These make room for a longer context, the mildest first. Four bits cost too much quality to be suggested.
CONTEXT_CHANGES: tuple[Change, ...] = (
    set_keys(cache_size=None),
    *_FREE_MEMORY,
    _cap(max_batch_size=DEFAULT_BATCH_SIZE),
    *_LIFT_LIMITS,
    _quantize_cache(("Q8",)),
    _quantize_weights(("int8",)),
    lambda remedy, _scope: add_devices(remedy, 1),
)
