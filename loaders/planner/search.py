"""The search for one model's replicas: how many, on which devices, and with which parallel degrees.

For each number of replicas, the devices are partitioned into that many groups. Each group then picks its best
candidate, on all or some of its devices. Strategies differ in the degrees that they fix and in their goal.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from loaders.planner import cost
from loaders.planner.apportion import apportion
from loaders.planner.budget import DeviceBudget
from loaders.planner.request import Demand
from loaders.planner.sharding import Candidate, min_overhead_bytes, shard_replica
from loaders.settings.model import ModelSettings

Replicas = tuple[Candidate, ...]  # one candidate for each replica; no two share a device

# Speeds within this ratio count as equal. The tie goes to more replicas, and then to adjacent devices.
_SPEED_MARGIN = 1.1


class SearchSpace(NamedTuple):
    """The parallel degrees, each fixed or left to the search as None, and the goal for each replica."""

    num_replicas: int | None
    tp_size: int | None
    pp_size: int | None
    goal: Literal["speed", "fewest_devices", "most_devices"]
    max_replicas: int | None = None  # limits only a number that is left to the search

    @property
    def device_multiple(self) -> int:
        """The number of devices in a replica is a multiple of this."""
        return (self.tp_size or 1) * (self.pp_size or 1)

    def minimal(self) -> "SearchSpace":
        """Allows only the replicas that were asked for, on few devices unless a wide split was asked for."""
        goal = "fewest_devices" if self.goal == "speed" else self.goal
        return SearchSpace(self.num_replicas or 1, self.tp_size, self.pp_size, goal)


def search_space(settings: ModelSettings) -> SearchSpace:
    replicas, tp, pp = settings.replicas, settings.tensor_parallel_size, settings.pipeline_parallel_size
    match settings.gpu_strategy:
        case "auto":
            return SearchSpace(replicas, tp, pp, "speed")
        case "compact":
            return SearchSpace(replicas or 1, tp, pp, "fewest_devices")
        case "replicas" if replicas:
            return SearchSpace(replicas, tp, pp, "fewest_devices")
        case "replicas":
            return SearchSpace(None, tp or 1, pp or 1, "fewest_devices")
        case "tensor":
            return SearchSpace(replicas or (None if tp else 1), tp, pp or 1, "most_devices")
        case "layers":
            return SearchSpace(replicas or (None if pp else 1), tp or 1, pp, "most_devices")


def first_search_space(demand: Demand) -> SearchSpace:
    """A placement starts out minimal. One that offloads is final, and uses the memory of every device."""
    space = search_space(demand.settings)
    if not demand.offload_bounds:
        return space.minimal()
    if space.goal == "speed":
        return space._replace(num_replicas=space.num_replicas or 1, goal="most_devices")
    return space


def devices_of(replicas: Replicas) -> list[int]:
    return [index for candidate in replicas for index in candidate.device_indices]


class Search:
    """Searches within given budgets. It caches candidates, since many groups of devices share them."""

    def __init__(self, demand: Demand, budgets: Sequence[DeviceBudget], space: SearchSpace) -> None:
        self._demand = demand
        self._space = space
        # Cards that NVLink joins become adjacent. Otherwise the user's order holds, and it gives the ranks.
        groups = [budget.device.nvlink_group for budget in budgets]
        self._budgets = sorted(budgets, key=lambda budget: groups.index(budget.device.nvlink_group))
        self._candidates: dict[tuple[tuple[int, ...], int], Candidate] = {}
        cache_bytes = demand.cache_cost.bytes_for(demand.limits, demand.required_cache_tokens)
        self._replica_bytes = demand.weights_bytes + cache_bytes
        self._net_bytes = {
            budget.device.index: budget.bytes - min_overhead_bytes(demand, budget) for budget in budgets
        }
        # A KV cache of this size takes priority over the goal. An explicit strategy settles for less.
        self._useful_tokens = {
            "speed": demand.useful_cache_tokens,
            "most_devices": demand.useful_context_tokens,
            "fewest_devices": demand.required_cache_tokens,
        }[space.goal]
        self._useful_limits = demand.useful_limits if space.goal == "speed" else demand.limits

    def finds_any(self) -> bool:
        """Equals `best() is not None`, but stops at the first placement that fits."""
        partitions = (groups for count in self._replica_counts() for groups in self._partitions(count))
        return any(all(any(self._fitting(group)) for group in groups) for groups in partitions)

    def best(self) -> Replicas | None:
        """Tries the most replicas first. Fewer win only with a more useful KV cache or a lower latency."""
        seeks_latency = self._space.goal == "speed" and self._demand.settings.optimize_for == "latency"
        best: Replicas | None = None
        for num_replicas in self._replica_counts():
            for groups in self._partitions(num_replicas):
                replicas = self._best_candidates(groups)
                if replicas and (best is None or self._is_better(replicas, best)):
                    best = replicas
            if best and self._usefulness(best) == self._useful_tokens and not seeks_latency:
                break
        return best

    def nearest_miss(self) -> Replicas | None:
        """Returns the replicas that lack the fewest bytes, or None if the degrees allow none at all."""
        misses = []
        for groups in self._partitions(self._space.num_replicas or 1):
            by_group = [list(self._all_candidates(self._subsets(group))) for group in groups]
            if all(by_group):
                misses.append(tuple(min(candidates, key=self.missing_bytes) for candidates in by_group))
        return min(misses, key=lambda replicas: sum(map(self.missing_bytes, replicas)), default=None)

    def missing_bytes(self, candidate: Candidate) -> int:
        tokens = self._demand.required_cache_tokens
        return sum(estimate.missing_bytes(tokens) for estimate in candidate.estimates)

    def _usefulness(self, replicas: Replicas) -> int:
        return min(self._useful_tokens, *(own.cache_tokens_beside(self._useful_limits) for own in replicas))

    def _speed(self, replicas: Replicas) -> float:
        if self._demand.settings.optimize_for == "latency":
            return 1 / max(cost.token_latency_s(self._demand, candidate) for candidate in replicas)
        return sum(cost.tokens_per_s(self._demand, candidate) for candidate in replicas)

    def _is_better(self, replicas: Replicas, best: Replicas) -> bool:
        if self._usefulness(replicas) != self._usefulness(best):
            return self._usefulness(replicas) > self._usefulness(best)
        extra_devices = len(devices_of(replicas)) - len(devices_of(best))
        if extra_devices and self._space.goal != "speed":
            return (extra_devices > 0) == (self._space.goal == "most_devices")
        return self._speed(replicas) > _SPEED_MARGIN * self._speed(best)

    def _replica_counts(self) -> Sequence[int]:
        if self._space.num_replicas:
            return [self._space.num_replicas]
        by_bytes = sum(budget.bytes for budget in self._budgets) // self._replica_bytes
        most = min(len(self._budgets) // self._space.device_multiple, by_bytes)
        return range(min(most, self._space.max_replicas or most), 0, -1)

    def _partitions(self, num_replicas: int) -> Iterator[list[list[DeviceBudget]]]:
        """Yields groups of adjacent devices, which tend to have the best links, then ones of equal bytes."""
        unit = self._space.device_multiple
        units = len(self._budgets) // unit
        if units < num_replicas:
            return
        if num_replicas == 1:
            yield [self._budgets]
            return
        if self._space.tp_size and self._space.pp_size:
            units = num_replicas
        sizes = [unit * part for part in apportion(units, [1] * num_replicas)]
        largest = _largest_first(self._budgets)[: sum(sizes)]

        adjacent = iter(self._in_rank_order(largest))
        yield [[next(adjacent) for _ in range(size)] for size in sizes]

        groups: list[list[DeviceBudget]] = [[] for _ in sizes]
        for budget in largest:
            unfilled = [
                group for group, size in zip(groups, sizes, strict=True) if unit == 1 or len(group) < size
            ]
            smallest = min(unfilled, key=lambda group: (sum(member.bytes for member in group), len(group)))
            smallest.append(budget)
        yield sorted(map(self._in_rank_order, groups), key=lambda group: self._budgets.index(group[0]))

    def _best_candidates(self, groups: Sequence[Sequence[DeviceBudget]]) -> Replicas | None:
        replicas = []
        for group in groups:
            if (candidate := self._best_candidate(group)) is None:
                return None
            replicas.append(candidate)
        return tuple(replicas)

    def _best_candidate(self, group: Sequence[DeviceBudget]) -> Candidate | None:
        fitting = list(self._fitting(group))
        return fitting[0] if len(fitting) == 1 else max(fitting, key=self._score, default=None)

    def _fitting(self, group: Sequence[DeviceBudget]) -> Iterator[Candidate]:
        max_devices = len(group)
        for budgets in filter(self._may_fit, self._subsets(group)):
            if len(budgets) > max_devices:
                return
            for candidate in self._all_candidates([budgets]):
                if candidate.cache_tokens >= self._demand.required_cache_tokens:
                    yield candidate
                    max_devices = len(budgets) if self._space.goal == "fewest_devices" else max_devices

    def _may_fit(self, budgets: Sequence[DeviceBudget]) -> bool:
        """This cheap bound rules out most subsets before they are sharded."""
        net_bytes = sum(self._net_bytes[budget.device.index] for budget in budgets)
        return len(budgets) == 1 or net_bytes >= self._replica_bytes

    def _score(self, candidate: Candidate) -> tuple[int, int, bool, float]:
        devices = [estimate.budget.device for estimate in candidate.estimates]
        num_devices = len(devices) if self._space.goal == "most_devices" else 0
        is_even = cost.have_similar_speed(devices)
        return self._usefulness((candidate,)), num_devices, is_even, self._speed((candidate,))

    def _subsets(self, group: Sequence[DeviceBudget]) -> Iterator[list[DeviceBudget]]:
        """Yields the n largest and the n fastest devices, for n from the smallest replica upwards."""
        largest = _largest_first(group)
        fastest = sorted(largest, key=lambda budget: -budget.device.memory_bytes_per_s)
        unit = self._space.device_multiple
        for count in range(unit, len(group) + 1, unit):
            yield self._in_rank_order(largest[:count])
            if fastest[:count] != largest[:count]:
                yield self._in_rank_order(fastest[:count])

    def _all_candidates(self, subsets: Iterable[list[DeviceBudget]]) -> Iterator[Candidate]:
        for budgets in subsets:
            indices = tuple(budget.device.index for budget in budgets)
            for tp_size in self._tp_sizes(len(budgets)):
                if (indices, tp_size) not in self._candidates:
                    self._candidates[indices, tp_size] = self._shard(budgets, tp_size)
                yield self._candidates[indices, tp_size]

    def _shard(self, budgets: list[DeviceBudget], tp_size: int) -> Candidate:
        """Keeps the devices' order if that fits, and otherwise moves the largest to the pipeline's ends.

        The ends hold the embedding and the sampler, and the leader also holds the whole draft model.
        """
        candidate, largest = shard_replica(self._demand, budgets, tp_size), _largest_first(budgets)
        if not self.missing_bytes(candidate) or largest[0].bytes == largest[-1].bytes:
            return candidate
        orders = [[largest[0], *largest[2:], largest[1]]]
        if self._demand.spec.draft or self._demand.spec.mtp:
            orders.append([*largest[tp_size:], *largest[:tp_size]])
        reordered = (shard_replica(self._demand, order, tp_size) for order in orders)
        return next((other for other in reordered if not self.missing_bytes(other)), candidate)

    def _tp_sizes(self, num_devices: int) -> Iterator[int]:
        for tp_size in range(1, min(num_devices, self._demand.max_tp_size) + 1):
            pp_size, remainder = divmod(num_devices, tp_size)
            is_allowed = self._space.tp_size in (None, tp_size) and self._space.pp_size in (None, pp_size)
            if is_allowed and not remainder and pp_size <= self._demand.spec.max_pipeline_stages:
                yield tp_size

    def _in_rank_order(self, budgets: Sequence[DeviceBudget]) -> list[DeviceBudget]:
        indices = {budget.device.index for budget in budgets}
        return [budget for budget in self._budgets if budget.device.index in indices]


def _largest_first(budgets: Sequence[DeviceBudget]) -> list[DeviceBudget]:
    return sorted(budgets, key=lambda budget: -budget.bytes)
