"""Finds the changes that make a request fit, and the one that gives a model a longer context.

Each change is tried by planning again, so a suggestion states what will really happen.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import islice

from msgspec.structs import replace

from loaders.planner.explain.changes import (
    CONTEXT_CHANGES,
    LENGTH_KEYS,
    LOSSLESS_CHANGES,
    LOSSY_CHANGES,
    Change,
    Remedy,
    add_devices,
    load_again,
    offload,
    set_contexts,
    set_keys,
    shorten,
)
from loaders.planner.explain.host import describe_speed
from loaders.planner.explain.phrases import format_bytes, format_count, format_list
from loaders.planner.placement import Placement, PlacementFailure, place_minimal, reserve_encoders
from loaders.planner.request import (
    CONTEXT_STEP_TOKENS,
    LONG_CONTEXT_TOKENS,
    USEFUL_TOKENS,
    Demand,
    PlanRequest,
    derive_demands,
    runs_on_host,
)
from loaders.planner.solve import Solution, solve

_EXTRA_DEVICE_COUNTS = (1, 2, 4, 8, 16)  # Few come first, since a larger machine takes longer to plan.
_WORTHWHILE_GAIN = 1.5  # A change that lengthens the context this much is preferred to any harsher one.


def find_remedies(request: PlanRequest, failed: Set[int]) -> list[Remedy]:
    """Lists lossless changes, more devices, offloading, lossy changes, and leaving out the `failed` models.

    Changes are combined only if none is enough alone, and touch other models only if they must.
    """
    start, all_models = Remedy(request), frozenset(range(len(request.models)))
    scopes = [failed] if failed == all_models else [failed, all_models]

    def try_singly(changes: Sequence[Change]) -> list[Remedy]:
        found: list[Remedy] = []
        for change in changes:
            attempts = (change(start, scope) for scope in scopes)
            fitting = (remedy for remedy in attempts if remedy.steps and remedy.fits())
            # Any edit of a running model frees its context, which must not be what makes the change work.
            found += islice((own for own in fitting if change is shorten or not _shortened(own, request)), 1)
        return found

    def combine(changes: Sequence[Change], first: Remedy = start) -> list[Remedy]:
        return [set_contexts(own, _shortened(own, request)) for own in _combine(changes, first, all_models)]

    # Quantizing or dropping a feature has a cost, so it must not hide a combination that has none.
    lossless = [*LOSSLESS_CHANGES, set_keys(**dict.fromkeys(LENGTH_KEYS))]
    shared = _shortened(Remedy(replace(request, movable={})), request)
    remedies = [set_contexts(start, shared)] if shared else []
    remedies = [*remedies, *try_singly([shorten, *LOSSLESS_CHANGES])] or combine(lossless)
    lossy = try_singly(LOSSY_CHANGES)
    if not remedies and not lossy:
        lossy = combine([*lossless, *LOSSY_CHANGES])

    if count := _devices_to_add(start):
        remedies.append(add_devices(start, count))
    elif not remedies and (count := _devices_to_add(_apply(lossless, start, all_models))):
        remedies = combine(lossless, add_devices(start, count))  # The settings kept models off new devices.
    remedies += [*try_singly([offload]), *lossy]

    if failed and failed != all_models:
        names = format_list(request.models[index].id for index in sorted(failed))
        others = [model for index, model in enumerate(request.models) if index not in failed]
        remedies.append(start.after(f"leave out {names}", models=others))
    return [remedy for remedy in remedies if remedy.fits()]


def describe_remedy(remedy: Remedy) -> str:
    """Gives the context of every model that would be loaded. The running ones keep theirs."""
    sentence, placements = f"It fits if you {format_list(remedy.steps)}.", solve(remedy.request).placements
    loaded = [placement for placement in placements if not placement.demand.is_running]
    if not loaded:
        return sentence

    def outcome(placement: Placement) -> str:
        text = f"{placement.demand.context_tokens:,} tokens"
        text += f" for {placement.demand.model.id}" if len(placements) > 1 else ""
        if host_bytes := placement.host_weights_bytes:
            text += f", with {format_bytes(host_bytes)} in host memory"
            # The cost model comes near the real speed only where the host link sets it.
            text += f" and {describe_speed(placement)}" if placement.demand.offload_bounds else ""
        return text

    return f"{sentence} That gives a context of {format_list(map(outcome, loaded))}."


def describe_longer_context(request: PlanRequest, solution: Solution, demand: Demand) -> str | None:
    """Names the mildest change that lengthens a lowered context by a good deal, or else the best change.

    A change does not count if it takes another model below a long context, or costs a model a feature.
    """
    name, context = demand.model.id, demand.context_tokens
    wanted = demand.settings.max_seq_len or demand.spec.max_position_embeddings
    if demand.offload_bounds:
        wanted = min(wanted, LONG_CONTEXT_TOKENS)
    is_limited_by_host = runs_on_host(demand.budgets) and context == demand.max_context_tokens
    if not solution.fits or context >= wanted or is_limited_by_host or demand.leaves_room:
        return None
    enough = min(wanted, max(USEFUL_TOKENS, int(_WORTHWHILE_GAIN * context)))
    floors = {other: min(tokens, LONG_CONTEXT_TOKENS) for other, tokens in solution.contexts.items()}
    advice, longest, features = None, context, _features(solution.placements)
    for remedy in _context_remedies(request, demand, enough, features):
        if not remedy.steps or not (outcome := solve(remedy.request)).fits:
            continue
        if not features <= _features(outcome.placements):
            continue
        contexts = outcome.contexts
        if contexts[name] > longest and all(contexts[other] >= floors[other] for other in floors):
            longest, price = contexts[name], _price(solution.placement_of(name), outcome.placement_of(name))
            advice = (
                f"For a longer context, {format_list(remedy.steps)}. That gives {longest:,} tokens{price}."
            )
        if longest >= enough:
            break
    return advice


def _price(before: Placement, after: Placement) -> str:
    if len(after.replicas) < len(before.replicas):
        return f", with {format_count(len(after.replicas), 'replica')} instead of {len(before.replicas)}"
    old, new = (min(int(own.demand.sequences), own.demand.limits.max_batch_size) for own in (before, after))
    losses = ["fewer sequences at once"] if new < old else []
    larger, smaller = before.demand.spec.vision, after.demand.spec.vision
    if larger and smaller and smaller.max_tokens < larger.max_tokens:
        losses.append(f"images of up to {smaller.max_tokens:,} tokens")
    return f", with {format_list(losses)}" if losses else ""


def _features(placements: Sequence[Placement]) -> set[tuple[str, str]]:
    """The parts that the planner would leave out of each model to make it fit, and has not."""
    return {
        (demand.model.id, name)
        for demand, _ in placements
        for name, part in (("mtp", demand.spec.mtp), ("vision", demand.spec.vision))
        if part
    }


def _context_remedies(
    request: PlanRequest, demand: Demand, enough_tokens: int, features: Set[tuple[str, str]]
) -> Iterator[Remedy]:
    start, scope = Remedy(request), {[model.id for model in request.models].index(demand.model.id)}

    def with_context(tokens: int) -> Remedy:
        return set_contexts(start, {demand.model.id: min(tokens, demand.max_context_tokens)})

    def holds(tokens: int) -> bool:
        longer = with_context(tokens).request
        outcome = place_minimal(derive_demands(longer, reserve_encoders(longer)))
        return not isinstance(outcome, PlacementFailure) and features <= _features(outcome)

    yield load_again(start, scope)
    # Asking for more works where replicas or a batch can be given up.
    if not demand.settings.max_seq_len and enough_tokens <= demand.max_context_tokens:
        lowest = enough_tokens + -enough_tokens % CONTEXT_STEP_TOKENS
        choices = range(lowest, demand.max_context_tokens + CONTEXT_STEP_TOKENS, CONTEXT_STEP_TOKENS)
        if holds(choices[0]):
            too_long = bisect_left(choices, True, lo=1, key=lambda tokens: not holds(tokens))
            yield with_context(choices[too_long - 1])
    yield from (change(start, scope) for change in CONTEXT_CHANGES)


def _shortened(remedy: Remedy, request: PlanRequest) -> Mapping[str, int]:
    """The contexts that the remedy leaves to those of the request's running models that it shortens."""
    if request.movable.keys() <= remedy.request.movable.keys() or not (outcome := solve(remedy.request)).fits:
        return {}
    return {
        name: tokens
        for name, tokens in outcome.contexts.items()
        if name in request.movable and tokens < request.movable[name].limits.max_seq_len
    }


def _devices_to_add(remedy: Remedy) -> int:
    """The fewest further devices with which it fits, or 0 if no number is enough."""

    def is_enough(count: int) -> bool:
        return add_devices(remedy, count).fits()

    enough = next(filter(is_enough, _EXTRA_DEVICE_COUNTS), 0)
    return enough and bisect_left(range(enough), True, lo=enough // 2 + 1, key=is_enough)


def _apply(changes: Sequence[Change], remedy: Remedy, scope: Set[int]) -> Remedy:
    for change in changes:
        remedy = change(remedy, scope)
    return remedy


def _combine(changes: Sequence[Change], start: Remedy, scope: Set[int]) -> list[Remedy]:
    """Applies all changes, then drops each that is not needed. Returns nothing if all are not enough."""
    needed = [change for change in changes if change(start, scope) != start]
    if not _apply(needed, start, scope).fits():
        return []
    for change in sorted(needed, key=lambda change: change not in LOSSY_CHANGES):
        others = [other for other in needed if other is not change]
        if _apply(others, start, scope).fits():
            needed = others
    return [_apply(needed, start, scope)]
