"""Placing several models on one machine.

Each model first gets a foothold: the least that its settings allow. Only when all have one do they spread
out, so that one model's second replica never crowds out another's first. A model that is standing keeps its
layout throughout.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from loaders.devices.device import Device
from loaders.planner.budget import Room, usable_bytes
from loaders.planner.demand import Demand, ModelToPlan, demand_of
from loaders.planner.embedding import NO_SEAT, EmbeddingToPlan, Seat, seat_embedding
from loaders.planner.search import Layout, Search, devices_of, rules_of
from loaders.planner.sharding import cut_as_it_stands


class Placement(NamedTuple):
    demand: Demand
    layout: Layout

    def claimed_bytes(self) -> Counter[int]:
        """By device: weights, overhead, and the cache that it cannot do without."""
        tokens = self.demand.required_cache_tokens
        pieces = (piece for cut in self.layout for piece in cut.pieces)
        return Counter({piece.room.device.index: piece.with_cache(tokens).planned_bytes for piece in pieces})


class Misfit(NamedTuple):
    """A model that found no foothold, with the rooms that the models before it had left."""

    position: int
    demand: Demand
    rooms: list[Room]


def capacity_bytes(demands: Sequence[Demand]) -> dict[int, int]:
    """What all language models together may take of each device. The largest reserve among them holds."""
    capacities: dict[int, int] = {}
    for demand in demands:
        for room in demand.rooms:
            usable = max(0, usable_bytes(demand.settings, room.device) - demand.seat.bytes_on(room.device))
            capacities[room.device.index] = min(usable, capacities.get(room.device.index, usable))
    return capacities


def find_footholds(demands: Sequence[Demand]) -> list[Placement] | Misfit:
    """Whether models fit is decided here. Contexts that were left unset are shortened only if need be."""
    outcome = _footholds_in_any_order(demands)
    shortened = [demand.with_shortest_context() for demand in demands]
    if isinstance(outcome, Misfit) and shortened != list(demands):
        return _footholds_in_any_order(shortened)
    return outcome


def choose_seat(
    embedding: EmbeddingToPlan | None, models: Sequence[ModelToPlan], devices: Sequence[Device]
) -> Seat:
    """On the roomiest device or, if the language models then do not fit, the one that they leave most of."""

    def footholds_beside(seat: Seat) -> list[Placement] | Misfit:
        return find_footholds([demand_of(model, devices, seat) for model in models])

    roomiest = seat_embedding(embedding, devices, {})
    has_choice = len(devices) > 1 and any(map(roomiest.bytes_on, devices)) and roomiest.is_new
    if not has_choice or not isinstance(footholds_beside(roomiest), Misfit):
        return roomiest
    if isinstance(alone := footholds_beside(NO_SEAT), Misfit):
        return roomiest
    aside = seat_embedding(embedding, devices, sum(map(Placement.claimed_bytes, alone), Counter[int]()))
    return roomiest if aside.problem or isinstance(footholds_beside(aside), Misfit) else aside


def spread_out(footholds: Sequence[Placement]) -> list[Placement]:
    """A named strategy may use every allowed device. `auto` keeps its own, and shares out the empty ones."""
    placements = list(footholds)
    movable = {at: demand for at, (demand, _) in enumerate(footholds) if not demand.standing}
    automatic = [at for at, demand in movable.items() if demand.settings.gpu_strategy == "auto"]
    for position, demand in movable.items():
        rules = rules_of(demand.settings)
        stays_small = rules.aim == "fewest_devices" and rules.replicas
        if position not in automatic and not stays_small:
            placements[position] = _place_again(placements, position, _allowed_devices(demand))
    for position, share in _share_empty_devices(placements, automatic).items():
        placements[position] = _place_again(placements, position, share)
    # What one model could not use is offered to each of the others.
    for position in automatic if len(automatic) > 1 else ():
        if empty := _empty_devices(placements):
            own = set(devices_of(placements[position].layout))
            placements[position] = _place_again(placements, position, own | empty)
    return placements


def _footholds_in_any_order(demands: Sequence[Demand]) -> list[Placement] | Misfit:
    """Models with little choice go first, then large ones. One that finds no room is tried at the front."""
    order = sorted(range(len(demands)), key=lambda at: (len(demands[at].rooms), -demands[at].weights_bytes))
    outcome = _footholds_in_order(demands, order)
    if isinstance(outcome, Misfit) and outcome.position != order[0]:
        order.remove(outcome.position)
        second_try = _footholds_in_order(demands, [outcome.position, *order])
        # A model that fails even at the front fails on its own, which is the plainer thing to report.
        if not isinstance(second_try, Misfit) or second_try.position == outcome.position:
            return second_try
    return outcome


def _footholds_in_order(demands: Sequence[Demand], order: Sequence[int]) -> list[Placement] | Misfit:
    capacities = capacity_bytes(demands)
    claimed: Counter[int] = Counter()
    placed: dict[int, Placement] = {}
    for position, demand in enumerate(demands):
        if demand.standing:
            standing = tuple(cut_as_it_stands(demand, replica) for replica in demand.standing.replicas)
            placed[position] = Placement(demand, standing)
            claimed += placed[position].claimed_bytes()
    for position, placement in placed.items():
        if squeezed := _squeezed_devices(placement):
            own = placement.claimed_bytes()
            rooms = _rooms_left(placement.demand, capacities, claimed - own)
            if any(own[room.device.index] > room.bytes for room in rooms if room.device.index in squeezed):
                return Misfit(position, placement.demand, rooms)
    for position in order:
        if position in placed:
            continue
        demand = demands[position]
        rules = rules_of(demand.settings).at_their_smallest()
        rooms = _rooms_left(demand, capacities, claimed)
        layout = Search(demand, rooms, rules).best_layout()
        if layout is None:
            return Misfit(position, demand, rooms)
        if any(index in claimed for index in devices_of(layout)):
            # Models on one card take turns on it, so as many empty cards are better, even smaller ones.
            empty = [room for room in rooms if room.device.index not in claimed]
            apart = Search(demand, empty, rules).best_layout()
            if apart and len(devices_of(apart)) == len(devices_of(layout)):
                layout = apart
        placed[position] = Placement(demand, layout)
        claimed += placed[position].claimed_bytes()
    return [placed[position] for position in range(len(demands))]


def _squeezed_devices(placement: Placement) -> set[int]:
    """Where a standing model takes more than it did, or is left less. Elsewhere it has shown that it fits."""
    demand, layout = placement
    assert demand.standing
    before = (shard for replica in demand.standing.replicas for shard in replica.shards)
    now = (piece for cut in layout for piece in cut.pieces)
    return {
        old.device.index
        for old, new in zip(before, now, strict=True)
        if new.weights_bytes + new.overhead_bytes > old.weights_bytes + old.overhead_bytes
        or old.device.index in demand.seat.newly_taken
    }


def _place_again(placements: Sequence[Placement], position: int, devices: set[int]) -> Placement:
    demand = placements[position].demand
    capacities = capacity_bytes([placement.demand for placement in placements])
    claimed: Counter[int] = Counter()
    for other in (*placements[:position], *placements[position + 1 :]):
        claimed += other.claimed_bytes()
    rooms = [room for room in _rooms_left(demand, capacities, claimed) if room.device.index in devices]
    layout = Search(demand, rooms, rules_of(demand.settings)).best_layout()
    return Placement(demand, layout) if layout else placements[position]


def _share_empty_devices(placements: Sequence[Placement], among: Sequence[int]) -> dict[int, set[int]]:
    """Each empty device goes to the model that has the fewest devices so far, and of those to the largest."""
    shares = {at: set(devices_of(placements[at].layout)) for at in among}
    for index in sorted(_empty_devices(placements)):
        if takers := [at for at in among if index in _allowed_devices(placements[at].demand)]:
            taker = min(takers, key=lambda at: (len(shares[at]), -placements[at].demand.weights_bytes))
            shares[taker].add(index)
    return shares


def _allowed_devices(demand: Demand) -> set[int]:
    return {room.device.index for room in demand.rooms}


def _empty_devices(placements: Sequence[Placement]) -> set[int]:
    allowed = {index for placement in placements for index in _allowed_devices(placement.demand)}
    return allowed - {index for placement in placements for index in devices_of(placement.layout)}


def _rooms_left(demand: Demand, capacities: dict[int, int], claimed: Counter[int]) -> list[Room]:
    return [
        Room(room.device, min(room.bytes, capacities[room.device.index] - claimed[room.device.index]))
        for room in demand.rooms
    ]
