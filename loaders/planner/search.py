"""The search for one model's layout: how many replicas, on which devices, and cut in which way.

For each number of replicas, the devices are dealt into that many groups. Each group then picks its best
cut, of all or some of its devices. Strategies differ in the degrees that they fix and in what "best" means.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from loaders.planner import cost
from loaders.planner.budget import Room
from loaders.planner.demand import Demand
from loaders.planner.sharding import Cut, cut_replica, least_overhead_bytes
from loaders.planner.spans import apportion
from loaders.settings.model import ModelSettings

Layout = tuple[Cut, ...]  # a cut for each replica; no two share a device
Aim = Literal["speed", "fewest_devices", "most_devices"]

# Estimates this close count as equal, and then the layout with more replicas, or of neighbours, is taken.
_MARGIN = 1.1


class Rules(NamedTuple):
    """The degrees that are fixed (None leaves one to the search), and what each replica aims at."""

    replicas: int | None
    tp_size: int | None
    stages: int | None
    aim: Aim

    @property
    def devices_per_replica(self) -> int:
        """A replica takes a multiple of this."""
        return (self.tp_size or 1) * (self.stages or 1)

    def at_their_smallest(self) -> "Rules":
        """No more copies than were asked for, and on few devices unless a wide split was asked for."""
        return self._replace(
            replicas=self.replicas or 1, aim="fewest_devices" if self.aim == "speed" else self.aim
        )


def rules_of(settings: ModelSettings) -> Rules:
    replicas, tp_size, stages = (
        settings.replicas,
        settings.tensor_parallel_size,
        settings.pipeline_parallel_size,
    )
    match settings.gpu_strategy:
        case "auto":
            return Rules(replicas, tp_size, stages, "speed")
        case "compact":
            return Rules(replicas or 1, tp_size, stages, "fewest_devices")
        case "replicas" if replicas:
            return Rules(replicas, tp_size, stages, "fewest_devices")
        case "replicas":
            return Rules(None, tp_size or 1, stages or 1, "fewest_devices")
        case "tensor":
            return Rules(replicas or (None if tp_size else 1), tp_size, stages or 1, "most_devices")
        case "layers":
            return Rules(replicas or (None if stages else 1), tp_size or 1, stages, "most_devices")


def devices_of(layout: Layout) -> list[int]:
    return [index for cut in layout for index in cut.device_indices]


class Search:
    """One model's layouts within given rooms. Cuts are remembered, since many groups share them."""

    def __init__(self, demand: Demand, rooms: Sequence[Room], rules: Rules) -> None:
        self._demand = demand
        self._rules = rules
        # Cards that NVLink joins stand side by side. Otherwise the user's order holds, and gives the ranks.
        groups = [room.device.nvlink_group for room in rooms]
        self._rooms = sorted(rooms, key=lambda room: groups.index(room.device.nvlink_group))
        self._cuts: dict[tuple[tuple[int, ...], int], Cut] = {}
        self._copy_bytes = demand.weights_bytes + demand.required_cache_tokens * demand.token_bytes
        self._net_bytes = {
            room.device.index: room.bytes - least_overhead_bytes(demand, room) for room in rooms
        }

    def best_layout(self) -> Layout | None:
        """From most replicas to fewest. Fewer must hold a cache nearer to useful, or cut the latency."""
        seeks_latency = self._rules.aim == "speed" and self._demand.settings.optimize_for == "latency"
        best: Layout | None = None
        for replicas in self._replica_counts():
            for groups in self._groupings(replicas):
                layout = self._best_cuts(groups)
                if layout and (best is None or self._improves(layout, best)):
                    best = layout
            if best and self._usefulness(best) == self._useful_tokens and not seeks_latency:
                break
        return best

    def nearest_miss(self) -> Layout | None:
        """The layout that lacks the fewest bytes. None if the degrees allow no layout at all."""
        layouts = []
        for groups in self._groupings(self._rules.replicas or 1):
            cuts = [list(self._all_cuts(self._subsets(group))) for group in groups]
            if all(cuts):
                layouts.append(tuple(min(choices, key=self.missing_bytes) for choices in cuts))
        return min(layouts, key=lambda layout: sum(map(self.missing_bytes, layout)), default=None)

    def missing_bytes(self, cut: Cut) -> int:
        tokens = self._demand.required_cache_tokens
        return sum(max(0, tokens * piece.token_bytes - piece.spare_bytes) for piece in cut.pieces)

    @property
    def _useful_tokens(self) -> int:
        """The cache that comes before the aim. Who names a strategy is held to less than `auto` is."""
        return {
            "speed": self._demand.useful_cache_tokens,
            "most_devices": self._demand.useful_context_tokens,
            "fewest_devices": self._demand.required_cache_tokens,
        }[self._rules.aim]

    def _usefulness(self, layout: Layout) -> int:
        return min(self._useful_tokens, *(cut.cache_tokens for cut in layout))

    def _speed(self, layout: Layout) -> float:
        if self._demand.settings.optimize_for == "latency":
            return 1 / max(cost.token_latency_s(self._demand, cut) for cut in layout)
        return sum(cost.tokens_per_s(self._demand, cut) for cut in layout)

    def _improves(self, layout: Layout, best: Layout) -> bool:
        if self._usefulness(layout) != self._usefulness(best):
            return self._usefulness(layout) > self._usefulness(best)
        extra_devices = len(devices_of(layout)) - len(devices_of(best))
        if extra_devices and self._rules.aim != "speed":
            return (extra_devices > 0) == (self._rules.aim == "most_devices")
        return self._speed(layout) > _MARGIN * self._speed(best)

    def _replica_counts(self) -> Sequence[int]:
        if self._rules.replicas:
            return [self._rules.replicas]
        by_bytes = sum(room.bytes for room in self._rooms) // self._copy_bytes
        return range(min(len(self._rooms) // self._rules.devices_per_replica, by_bytes), 0, -1)

    def _groupings(self, replicas: int) -> Iterator[list[list[Room]]]:
        """Groups of neighbours, which tend to have the best links; then groups of about equal room."""
        unit = self._rules.devices_per_replica
        units = len(self._rooms) // unit
        if units < replicas:
            return
        if replicas == 1:
            yield [self._rooms]
            return
        if self._rules.tp_size and self._rules.stages:
            units = replicas
        sizes = [unit * share for share in apportion(units, [1] * replicas)]
        roomiest = sorted(self._rooms, key=lambda room: -room.bytes)[: sum(sizes)]

        neighbours = iter(self._in_order(roomiest))
        yield [[next(neighbours) for _ in range(size)] for size in sizes]

        groups: list[list[Room]] = [[] for _ in sizes]
        for room in roomiest:
            unfilled = [
                group for group, size in zip(groups, sizes, strict=True) if unit == 1 or len(group) < size
            ]
            min(unfilled, key=lambda group: (sum(member.bytes for member in group), len(group))).append(room)
        yield sorted(map(self._in_order, groups), key=lambda group: self._rooms.index(group[0]))

    def _best_cuts(self, groups: Sequence[Sequence[Room]]) -> Layout | None:
        layout = []
        for group in groups:
            if (cut := self._best_cut(group)) is None:
                return None
            layout.append(cut)
        return tuple(layout)

    def _best_cut(self, group: Sequence[Room]) -> Cut | None:
        fitting: list[Cut] = []
        for cut in self._all_cuts(filter(self._may_fit, self._subsets(group))):
            if fitting and self._rules.aim == "fewest_devices" and len(cut.pieces) > len(fitting[0].pieces):
                break
            if cut.cache_tokens >= self._demand.required_cache_tokens:
                fitting.append(cut)
        return max(fitting, key=self._merit, default=None)

    def _may_fit(self, rooms: Sequence[Room]) -> bool:
        """A sum that spares most of the cutting."""
        return (
            len(rooms) == 1 or sum(self._net_bytes[room.device.index] for room in rooms) >= self._copy_bytes
        )

    def _merit(self, cut: Cut) -> tuple[int, int, float]:
        breadth = len(cut.pieces) if self._rules.aim == "most_devices" else 0
        return self._usefulness((cut,)), breadth, self._speed((cut,))

    def _subsets(self, group: Sequence[Room]) -> Iterator[list[Room]]:
        """The roomiest few and the fastest few of each number, from one device up."""
        roomiest = sorted(group, key=lambda room: -room.bytes)
        fastest = sorted(roomiest, key=lambda room: -room.device.memory_bytes_per_s)
        unit = self._rules.devices_per_replica
        for count in range(unit, len(group) + 1, unit):
            yield self._in_order(roomiest[:count])
            if fastest[:count] != roomiest[:count]:
                yield self._in_order(fastest[:count])

    def _all_cuts(self, subsets: Iterator[list[Room]]) -> Iterator[Cut]:
        for rooms in subsets:
            indices = tuple(room.device.index for room in rooms)
            for tp_size in self._tensor_sizes(len(rooms)):
                if (indices, tp_size) not in self._cuts:
                    self._cuts[indices, tp_size] = self._cut(rooms, tp_size)
                yield self._cuts[indices, tp_size]

    def _cut(self, rooms: list[Room], tp_size: int) -> Cut:
        """In the given order if that fits. Else the roomiest go to the ends, with embedding and sampler.

        A draft lies whole on the leader, so the last stage may need the roomiest of all.
        """
        cut = cut_replica(self._demand, rooms, tp_size)
        if not self.missing_bytes(cut):
            return cut
        roomiest = sorted(rooms, key=lambda room: -room.bytes)
        if roomiest[0].bytes == roomiest[-1].bytes:
            return cut
        orders = [[roomiest[0], *roomiest[2:], roomiest[1]]]
        if self._demand.spec.draft:
            orders.append([*roomiest[tp_size:], *roomiest[:tp_size]])
        reordered = (cut_replica(self._demand, order, tp_size) for order in orders)
        return next((other for other in reordered if not self.missing_bytes(other)), cut)

    def _tensor_sizes(self, device_count: int) -> Iterator[int]:
        for tp_size in range(1, min(device_count, self._demand.most_tensor_shards) + 1):
            stages, left_over = divmod(device_count, tp_size)
            as_fixed = self._rules.tp_size in (None, tp_size) and self._rules.stages in (None, stages)
            if as_fixed and not left_over and stages <= self._demand.spec.num_layers:
                yield tp_size

    def _in_order(self, rooms: Sequence[Room]) -> list[Room]:
        indices = {room.device.index for room in rooms}
        return [room for room in self._rooms if room.device.index in indices]
