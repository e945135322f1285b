"""Decides which changes may be under way together. It is pure data.

A change claims the models that it alters, and the memory that their old and new replicas take together.
While it holds the claim, it can go forward or roll back without regard to any other change.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from backends.serving.launch_spec import AnyLaunchSpec
from daemon.reconciler.diff import same_replicas
from daemon.reconciler.target import TargetState
from loaders.planner.plan import ReplicaPlan, bytes_by_device, device_identity


@dataclass(frozen=True)
class Claim:
    keys: frozenset[str]
    names: frozenset[str]  # that these models answer to, before or after the change
    replicas: Mapping[str, tuple[ReplicaPlan, ...]]  # old and new, by key, of the models whose memory changes
    takes_memory: bool  # False if it only stops replicas
    redefines_devices: bool

    @classmethod
    def between(cls, before: TargetState, after: TargetState, named: Iterable[str] = ()) -> Self:
        """The `named` keys are claimed even if nothing about them changes."""
        old, new = before.launch_specs, after.launch_specs
        replicas = {
            key: (*_replicas(old.get(key)), *_replicas(new.get(key)))
            for key in old.keys() | new.keys()
            if not (key in old and key in new and same_replicas(old[key], new[key]))
        }
        keys = frozenset({*replicas, *before.desired.keys_changed_in(after.desired), *named})
        return cls(
            keys,
            before.desired.names_of(keys) | after.desired.names_of(keys),
            replicas,
            takes_memory=not replicas.keys().isdisjoint(new),
            redefines_devices=bool(before.plan.devices) and _devices(before) != _devices(after),
        )

    def __or__(self, other: "Claim") -> "Claim":
        return Claim(
            self.keys | other.keys,
            self.names | other.names,
            {
                key: (*self.replicas.get(key, ()), *other.replicas.get(key, ()))
                for key in {*self.replicas, *other.replicas}
            },
            self.takes_memory or other.takes_memory,
            self.redefines_devices or other.redefines_devices,
        )

    @property
    def device_indices(self) -> set[int]:
        return set(self._bytes_by_device())

    def keys_in_the_way(self, held: Collection["Claim"], target: TargetState) -> set[str]:
        """The keys in the `held` claims that this change, which leads to `target`, has to wait for."""
        crowded = self._crowded_devices(held, target)
        keys: set[str] = set()
        for other in held:
            keys |= self.keys & other.keys
            keys |= {
                key
                for key, replicas in other.replicas.items()
                if any(replica.memory_indices & crowded for replica in replicas)
            }
            # A rollback of either change must not find its names or its devices gone.
            shares_alias = self.keys.isdisjoint(other.keys) and self.names & other.names
            if shares_alias or self.redefines_devices or (other.redefines_devices and self.keys):
                keys |= other.keys
        return keys

    def _crowded_devices(self, held: Collection["Claim"], target: TargetState) -> set[int]:
        """The devices of this claim that cannot hold all claims at once, beside the models at rest."""
        if not self.takes_memory or self.redefines_devices:
            return set()
        claims = [self, *held]
        peak_bytes = sum((claim._bytes_by_device() for claim in claims), Counter[int]())
        for key, launch_spec in target.launch_specs.items():
            if not any(key in claim.replicas for claim in claims):
                peak_bytes += bytes_by_device(launch_spec.plan.replicas)
        return {index for index in self.device_indices if peak_bytes[index] > target.plan.budget_bytes(index)}

    def _bytes_by_device(self) -> Counter[int]:
        return bytes_by_device(replica for replicas in self.replicas.values() for replica in replicas)


def _replicas(launch_spec: AnyLaunchSpec | None) -> tuple[ReplicaPlan, ...]:
    return launch_spec.plan.replicas if launch_spec else ()


def _devices(target: TargetState) -> list[object]:
    return [device_identity(entry.device) for entry in target.plan.devices]
