"""The rules for accepting a request: how callers share a model's queue, and who shares a prefix cache."""

from collections import Counter
from dataclasses import dataclass
from hashlib import sha256

import msgspec

from loaders.settings.limits import LimitSettings


@dataclass(frozen=True)
class Admission:
    serves_any_name: bool  # as long as there is only one model
    dummy_names: tuple[str, ...]
    limits: LimitSettings
    shares_prefix_cache: bool = False

    def cache_namespace(self, caller: str, cache_salt: str) -> bytes:
        """A salt only divides a cache further, so no salt leads into another caller's namespace."""
        owner = None if self.shares_prefix_cache else caller
        return sha256(msgspec.msgpack.encode((owner, cache_salt))).digest()


def has_room(used: Counter[str], caller: str, capacity: int) -> bool:
    """A full queue refuses only the callers that hold at least an equal share of it.

    The nth caller can add an nth of the capacity, so the total grows with the logarithm of their number.
    """
    return used.total() < capacity or used[caller] * len({caller, *+used}) < capacity
