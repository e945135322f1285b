"""Changes that make a plan fit. Each is tried by planning again, and is listed only if that succeeds."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from loaders.devices.device import Device
from loaders.planner.budget import free_bytes_when_idle
from loaders.planner.demand import SHORTEST_CONTEXT_TOKENS, Demand, ModelToPlan, demand_of
from loaders.planner.embedding import EmbeddingToPlan
from loaders.planner.explain.phrases import format_count, format_devices, format_list
from loaders.planner.explain.reasons import DEGREE_KEYS
from loaders.planner.explain.shortage import split_as_device_numbers
from loaders.planner.placement import Misfit, choose_seat, find_footholds

_MOST_EXTRA_DEVICES = 16
_SMALL_STEPS = {"chunk_size": 512, "max_batch_size": 16}
_TOKEN_KEYS = ("max_seq_len", "cache_size")


class Remedy(NamedTuple):
    """Models and devices as they would be after some changes, which `steps` puts into words."""

    models: tuple[ModelToPlan, ...]
    devices: tuple[Device, ...]
    steps: tuple[str, ...] = ()
    embedding: EmbeddingToPlan | None = None

    def fits(self) -> bool:
        seat = choose_seat(self.embedding, self.models, self.devices)
        demands = [demand_of(model, self.devices, seat) for model in self.models]
        return not seat.problem and not isinstance(find_footholds(demands), Misfit)

    def after(self, *steps: str, **changed: Any) -> "Remedy":
        return self._replace(steps=(*self.steps, *steps), **changed)


# Takes the positions of the models that it may touch. Where it does not apply, it adds no step.
_Change = Callable[[Remedy, Set[int]], Remedy]


def find_remedies(
    models: Sequence[ModelToPlan],
    devices: Sequence[Device],
    misfits: Set[int],
    embedding: EmbeddingToPlan | None = None,
) -> list[Remedy]:
    """Single changes (to the misfits alone if that will do) or a combination; more devices; sacrifices."""
    start = Remedy(tuple(models), tuple(devices), embedding=embedding)
    everyone = frozenset(range(len(models)))
    scopes = [misfits] if misfits == everyone else [misfits, everyone]

    def singly(changes: Sequence[_Change]) -> list[Remedy]:
        found: list[Remedy] = []
        for change in changes:
            tries = (change(start, scope) for scope in scopes)
            found += islice((remedy for remedy in tries if remedy.steps and remedy.fits()), 1)
        return found

    # Quantizing and dropping a feature cost something, so they never hide a way that does not.
    harmless = [*_CHANGES, _setting(**dict.fromkeys(_TOKEN_KEYS))]
    remedies = singly([_shorten, *_CHANGES]) or _combine(harmless, start, everyone)
    lossy = singly(_LOSSY_CHANGES)
    if not remedies and not lossy:
        lossy = _combine([*harmless, *_LOSSY_CHANGES], start, everyone)

    larger = _add_devices(start, start)
    if larger.steps:
        remedies.append(larger)
    elif not remedies:  # the settings keep the models off new devices too
        remedies = _combine(harmless, _add_devices(start, _apply(harmless, start, everyone)), everyone)
    remedies += lossy

    if misfits and misfits != everyone:
        names = format_list(models[position].settings.served_id for position in sorted(misfits))
        others = tuple(model for position, model in enumerate(models) if position not in misfits)
        remedies.append(start.after(f"leave out {names}", models=others))
    return [remedy for remedy in remedies if remedy.fits()]


def _apply(changes: Sequence[_Change], remedy: Remedy, scope: Set[int]) -> Remedy:
    for change in changes:
        remedy = change(remedy, scope)
    return remedy


def _combine(changes: Sequence[_Change], start: Remedy, scope: Set[int]) -> list[Remedy]:
    """Every change at once, less each that it can do without. Empty if even all of them are not enough."""
    needed = [change for change in changes if change(start, scope) != start]
    if not _apply(needed, start, scope).fits():
        return []
    for change in sorted(needed, key=lambda change: change not in _LOSSY_CHANGES):
        others = [other for other in needed if other is not change]
        if _apply(others, start, scope).fits():
            needed = others
    return [_apply(needed, start, scope)]


def _edit(
    remedy: Remedy, scope: Set[int], values_for: Callable[[ModelToPlan], Mapping[str, object]]
) -> Remedy:
    models = list(remedy.models)
    names_by_step: dict[str, list[str]] = {}
    for position in sorted(scope):
        settings = models[position].settings
        values = {
            key: new for key, new in values_for(models[position]).items() if getattr(settings, key) != new
        }
        if values:
            # Other settings mean a reload, so it need not keep its layout.
            models[position] = replace(
                models[position], settings=settings.model_copy(update=values), standing=None
            )
            names_by_step.setdefault(_in_words(values), []).append(settings.served_id)
    steps = [_step_for(step, names, remedy) for step, names in names_by_step.items()]
    return remedy.after(*steps, models=tuple(models))


def _step_for(step: str, names: Sequence[str], remedy: Remedy) -> str:
    return f"{step} for {format_list(names)}" if len(remedy.models) > 1 else step


def _alter(step: str, altered: Callable[[ModelToPlan], ModelToPlan | None]) -> _Change:
    """`altered` gives None for a model that the step does not apply to."""

    def change(remedy: Remedy, scope: Set[int]) -> Remedy:
        changed = {at: model for at in sorted(scope) if (model := altered(remedy.models[at]))}
        if not changed:
            return remedy
        names = [model.settings.served_id for model in changed.values()]
        models = tuple(changed.get(at, model) for at, model in enumerate(remedy.models))
        return remedy.after(_step_for(step, names, remedy), models=models)

    return change


def _in_words(values: Mapping[str, object]) -> str:
    removed = [key for key, value in values.items() if value in (None, ())]
    written = [
        f"{key}: {list(value) if isinstance(value, tuple) else value}"
        for key, value in values.items()
        if key not in removed
    ]
    return format_list(
        f"{verb} {format_list(keys)}" for verb, keys in (("remove", removed), ("set", written)) if keys
    )


def _setting(**values: object) -> _Change:
    return lambda remedy, scope: _edit(remedy, scope, lambda _: values)


def _at_most(limits: Mapping[str, int]) -> _Change:
    def values_for(model: ModelToPlan) -> dict[str, int]:
        return {key: limit for key, limit in limits.items() if (getattr(model.settings, key) or 0) > limit}

    return lambda remedy, scope: _edit(remedy, scope, values_for)


def _shorten(remedy: Remedy, scope: Set[int]) -> Remedy:
    """The longest max_seq_len and cache_size that fit."""

    def capped(steps: int) -> Remedy:
        return _at_most(dict.fromkeys(_TOKEN_KEYS, steps * SHORTEST_CONTEXT_TOKENS))(remedy, scope)

    longest = max(
        (getattr(remedy.models[at].settings, key) or 0 for at in scope for key in _TOKEN_KEYS), default=0
    )
    if not longest or not capped(1).fits():
        return remedy
    candidates = range(longest // SHORTEST_CONTEXT_TOKENS + 1)
    return capped(max(1, bisect_left(candidates, True, lo=1, key=lambda steps: not capped(steps).fits()) - 1))


def _halve_precision(remedy: Remedy, scope: Set[int]) -> Remedy:
    def values_for(model: ModelToPlan) -> dict[str, str]:
        if demand_of(model, remedy.devices).dtype != "float32":
            return {}
        return {"dtype": "auto" if remedy.devices[0].kind == "cuda" else "bfloat16"}

    return _edit(remedy, scope, values_for)


def _mildest(key: str, rungs: Sequence[str], bytes_of: Callable[[Demand], int]) -> _Change:
    """The first of `rungs` that fits, or else the last. It passes over a model that would not get smaller."""

    def change(remedy: Remedy, scope: Set[int]) -> Remedy:
        def values_for(model: ModelToPlan, rung: str) -> dict[str, str]:
            changed = replace(model, settings=model.settings.model_copy(update={key: rung}))
            smaller = bytes_of(demand_of(changed, remedy.devices)) < bytes_of(
                demand_of(model, remedy.devices)
            )
            return {key: rung} if smaller else {}

        tries = [_edit(remedy, scope, partial(values_for, rung=rung)) for rung in rungs]
        return next((tried for tried in tries[:-1] if tried.fits()), tries[-1])

    return change


def _lift_split(remedy: Remedy, scope: Set[int]) -> Remedy:
    def values_for(model: ModelToPlan) -> dict[str, object]:
        meant = split_as_device_numbers(model.settings.gpu_split, len(remedy.devices))
        if meant and max(meant) < len(remedy.devices):
            return {"gpu_split": (), "gpus": tuple(meant)}
        return {"gpu_split": ()}

    return _edit(remedy, scope, values_for)


def _stop_other_programs(remedy: Remedy, _scope: Set[int]) -> Remedy:
    busy = [device.index for device in remedy.devices if device.free_bytes < free_bytes_when_idle(device)]
    if not busy:
        return remedy
    step = f"stop what else runs on {format_devices(busy)}"
    return remedy.after(step, devices=tuple(map(_idle, remedy.devices)))


def _embed_on_host(remedy: Remedy, _scope: Set[int]) -> Remedy:
    if remedy.embedding is None or remedy.embedding.wanted == "cpu":
        return remedy
    return remedy.after("set embeddings_device: cpu", embedding=remedy.embedding._replace(wanted="cpu"))


def _drop_embedding(remedy: Remedy, _scope: Set[int]) -> Remedy:
    return remedy.after("remove embedding_model_name", embedding=None) if remedy.embedding else remedy


def _without_standing(model: ModelToPlan) -> ModelToPlan | None:
    return replace(model, standing=None) if model.standing else None


def _without_draft(model: ModelToPlan) -> ModelToPlan | None:
    if not model.settings.draft_model.num_draft_tokens:
        return None
    disabled = model.settings.draft_model.model_copy(update={"draft_mode": "disabled"})
    settings = model.settings.model_copy(update={"draft_model": disabled})
    return replace(model, settings=settings, spec=replace(model.spec, draft=None), standing=None)


def _without_guidance(model: ModelToPlan) -> ModelToPlan | None:
    if not model.settings.use_cfg or model.settings.cache_size:
        return None
    return replace(model, settings=model.settings.model_copy(update={"use_cfg": False}), standing=None)


def _without_adapters(model: ModelToPlan) -> ModelToPlan | None:
    if not model.spec.loras:
        return None
    return replace(model, spec=replace(model.spec, loras=()))


def _idle(device: Device) -> Device:
    return replace(device, free_bytes=free_bytes_when_idle(device))


def _add_devices(remedy: Remedy, trial: Remedy) -> Remedy:
    """Adds to `remedy` the fewest devices like its largest with which `trial` fits."""
    largest = max(remedy.devices, key=lambda device: device.total_bytes)
    first_index = 1 + max(device.index for device in remedy.devices)
    spare = [replace(_idle(largest), index=first_index + n, uuid=None) for n in range(_MOST_EXTRA_DEVICES)]

    def is_enough(count: int) -> bool:
        return trial.after(devices=(*trial.devices, *spare[:count])).fits()

    if (largest.kind == "cpu" and not largest.virtual) or not is_enough(len(spare)):
        return remedy
    count = bisect_left(range(len(spare)), True, lo=1, key=is_enough)
    step = f"add {format_count(count, 'device')} like {largest.label}"
    return remedy.after(step, devices=(*remedy.devices, *spare[:count]))


_CHANGES: tuple[_Change, ...] = (
    _alter("unload the model first, and load it with the change", _without_standing),
    _embed_on_host,
    _stop_other_programs,
    _at_most(_SMALL_STEPS),
    _setting(gpu_strategy="auto", **dict.fromkeys(DEGREE_KEYS)),
    _setting(gpus=None),
    _lift_split,
    _setting(gpu_memory_utilization=None),
    _setting(autosplit_reserve=()),
    _halve_precision,
)
_LOSSY_CHANGES: tuple[_Change, ...] = (
    _mildest("cache_mode", ("Q8", "Q4"), lambda demand: demand.token_bytes),
    _mildest("quantization", ("int8", "int4"), lambda demand: demand.weights_bytes),
    _alter("set draft_mode: disabled", _without_draft),
    _alter("set use_cfg: false", _without_guidance),
    _alter("remove the adapters in loras", _without_adapters),
    _drop_embedding,
)
