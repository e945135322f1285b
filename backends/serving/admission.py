"""The rules for accepting a request: how callers share a model's queue, and who shares a prefix cache."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256

import msgspec

from backends.errors import QueueFullError
from loaders.settings.limits import LimitSettings

# Whatever its prompt, a sequence takes memory for its parameters, its detokenizer and its parser.
MIN_QUEUED_TOKENS = 1024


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


@contextmanager
def counted(used: Counter[str], caller: str, amount: int = 1) -> Iterator[None]:
    used[caller] += amount
    try:
        yield
    finally:
        used[caller] -= amount
        if not used[caller]:
            del used[caller]


def check_queued_requests(
    model_id: str, requests: Counter[str], caller: str, slots: int, limits: LimitSettings
) -> None:
    """Requests take turns, so as many as there are slots may be running, whatever their sizes."""
    if not _has_room(requests, caller, slots + (limit := limits.max_queued_requests)):
        raise QueueFullError(
            f"The queue for {model_id} is full: {limit} requests (limits.max_queued_requests)."
        )


def check_queued_tokens(model_id: str, tokens: Counter[str], caller: str, limits: LimitSettings) -> None:
    """A request may have thousands of sequences, so a count of requests alone would not bound memory."""
    if not _has_room(tokens, caller, limit := limits.max_queued_tokens):
        raise QueueFullError(f"The queue for {model_id} is full: {limit} tokens (limits.max_queued_tokens).")


def _has_room(used: Counter[str], caller: str, capacity: int) -> bool:
    """A full queue refuses only the callers that hold at least an equal share of it.

    The nth caller can add an nth of the capacity, so the total grows with the logarithm of their number.
    """
    return used.total() < capacity or used[caller] * len({caller, *used}) < capacity
