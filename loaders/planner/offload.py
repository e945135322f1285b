"""Which of a shard's weights stay in host memory, and how many experts its device then caches."""

from typing import NamedTuple

from loaders.models.ffn import MoE
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.models.weights import Linear
from loaders.planner.memory import Footprint
from loaders.planner.plan import NO_OFFLOAD, Offload

_SLOT_ALIGNMENT_BYTES = 256


class OffloadBounds(NamedTuple):
    """The layers whose experts must be offloaded, and all that may be."""

    required_layers: tuple[int, ...] = ()
    allowed_layers: tuple[int, ...] = ()  # begins with the required ones
    allows_tables: bool = False


class OffloadSizer:
    """Counts the bytes of one shard's experts and look-up tables."""

    def __init__(self, footprint: Footprint, shard: Shard) -> None:
        spec, costs = footprint.spec, footprint.layer_costs(shard)
        layers, outer = range(shard.layers.start, shard.layers.stop), spec.outer_weights(shard)
        self.layer_experts = spec.moe.held_experts(shard).size if spec.moe else 0
        self._layer_bytes = {
            index: size for index in layers if (size := costs[spec.layers[index]].experts_bytes)
        }
        self._table_bytes = {
            role: footprint.bytes_of([outer[role]], spec.formats) for role in lookup_tables(spec, shard)
        }

    def host_bytes(self, offload: Offload) -> int:
        """An expert keeps its place on the host while it is cached, so an eviction copies nothing."""
        return self.experts_bytes(offload) + sum(self._table_bytes[role] for role in offload.tables)

    def experts_bytes(self, offload: Offload) -> int:
        return sum(self._layer_bytes[index] for index in offload.layers)

    def expert_cache_bytes(self, offload: Offload) -> int:
        return offload.expert_slots * self._slot_bytes(offload.layers)

    def cached_fraction(self, offload: Offload) -> float:
        """The fraction of the offloaded experts that the device's cache holds."""
        return offload.expert_slots / (len(offload.layers) * self.layer_experts) if offload.layers else 1.0

    def saved_bytes(self, offload: Offload) -> int:
        """How much less the shard takes of its device than with all weights resident."""
        return self.host_bytes(offload) - self.expert_cache_bytes(offload)

    def largest(self, bounds: OffloadBounds) -> Offload:
        """The offload that leaves the least on the device."""
        layers = tuple(index for index in bounds.allowed_layers if index in self._layer_bytes)
        tables = tuple(self._table_bytes) if bounds.allows_tables else ()
        return Offload(layers, self.layer_experts if layers else 0, tables)

    def within(self, bounds: OffloadBounds, spare_bytes: int, cached_fraction: float) -> Offload:
        """Spends `spare_bytes`, which the largest offload leaves free, on resident layers and on the cache.

        It offloads the fewest layers with which the cache holds `cached_fraction` of their experts. Unless
        that is 0, the cache also holds two layers, so that prefill overlaps its copies with compute.
        """
        largest, experts = self.largest(bounds), self.layer_experts
        required = len(set(largest.layers).intersection(bounds.required_layers))
        missing_bytes = self.saved_bytes(largest) - max(0, spare_bytes)
        if missing_bytes <= 0 and not required:
            return NO_OFFLOAD
        for count in range(required, len(largest.layers) + 1):
            offload = Offload(largest.layers[:count], 0, largest.tables if missing_bytes > 0 else ())
            room_bytes = self.host_bytes(offload) - missing_bytes
            if not count:
                if room_bytes >= 0:
                    return offload
                continue
            slots = min(room_bytes // self._slot_bytes(offload.layers), count * experts)
            wanted_layers = min(count, max(2, cached_fraction * count)) if cached_fraction else 1
            if slots >= (experts if count == len(largest.layers) else wanted_layers * experts):
                return Offload(offload.layers, slots, offload.tables)
        return largest

    def _slot_bytes(self, layers: tuple[int, ...]) -> int:
        if not layers:
            return 0
        layer_bytes = max(self._layer_bytes[index] for index in layers)
        return -(-layer_bytes // (self.layer_experts * _SLOT_ALIGNMENT_BYTES)) * _SLOT_ALIGNMENT_BYTES


def moe_layers(spec: ModelSpec) -> tuple[int, ...]:
    return tuple(index for index, layer in enumerate(spec.layers) if isinstance(layer.ffn, MoE))


def lookup_tables(spec: ModelSpec, shard: Shard) -> list[str]:
    """The roles of the device's tables that a step only looks up. A tied embedding is also the LM head."""
    is_lm_head = spec.tie_word_embeddings and shard.layers.stop == spec.num_layers
    return [
        role
        for role, weight in spec.outer_weights(shard).items()
        if isinstance(weight, Linear)
        and weight.is_table
        and not (weight.on_host or (is_lm_head and role == "embed_tokens"))
    ]
