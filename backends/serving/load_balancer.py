"""Chooses a replica for each request: the least loaded, unless another has its prefix cached."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from backends.protocol.images import ImageSpan

_HASHED_TOKENS = 64
# One more running sequence on a replica is taken to cost as much as the prefill of this many tokens.
_TOKENS_PER_SEQUENCE = 256
# A long prefix that all requests share must not leave the other replicas idle.
_MAX_EXTRA_SEQUENCES = 4


class LoadBalancer:
    """Remembers the prefixes sent to each replica, as many as its KV cache holds. A miss costs only time."""

    def __init__(self, cache_tokens: Sequence[int], max_batch_size: int) -> None:
        self._capacities = [tokens // _HASHED_TOKENS for tokens in cache_tokens]
        self._prefixes: list[OrderedDict[int, None]] = [OrderedDict() for _ in cache_tokens]
        self._last_chosen = [0] * len(cache_tokens)
        self._max_batch_size = max_batch_size

    def choose(
        self,
        prompt: Sequence[int],
        loads: Mapping[int, int],
        cache_namespace: bytes = b"",
        images: Sequence[ImageSpan] = (),
    ) -> int:
        """`loads` gives the number of sequences on each replica that may be chosen."""
        if len(self._prefixes) == 1:
            return 0
        prefixes = _prefix_hashes(prompt, cache_namespace, images)

        def cost(replica: int) -> tuple[bool, int, int]:
            cached_tokens = _HASHED_TOKENS * sum(prefix in self._prefixes[replica] for prefix in prefixes)
            saving = min(cached_tokens, _MAX_EXTRA_SEQUENCES * _TOKENS_PER_SEQUENCE)
            would_queue = loads[replica] >= self._max_batch_size
            return would_queue, loads[replica] * _TOKENS_PER_SEQUENCE - saving, self._last_chosen[replica]

        chosen = min(loads, key=cost)
        self._last_chosen[chosen] = max(self._last_chosen) + 1
        remembered = self._prefixes[chosen]
        for prefix in reversed(prefixes):
            remembered[prefix] = None
            remembered.move_to_end(prefix)
        while len(remembered) > self._capacities[chosen]:
            remembered.popitem(last=False)
        return chosen


def _prefix_hashes(prompt: Sequence[int], cache_namespace: bytes, images: Sequence[ImageSpan]) -> list[int]:
    prompt = list(prompt)
    for span in images:  # All images of one size have the same tokens.
        prompt[span.start] = hash(span.image.content_hash)
    hashes, last = [], hash(cache_namespace)
    for stop in range(_HASHED_TOKENS, len(prompt) + 1, _HASHED_TOKENS):
        last = hash((last, *prompt[stop - _HASHED_TOKENS : stop]))
        hashes.append(last)
    return hashes
