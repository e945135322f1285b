"""Which of the loaded adapters apply to a row, as one number."""

from collections.abc import Sequence

from backends.requests import NO_ADAPTER
from loaders.model.adapter import Adapter


def mix_table(adapters: Sequence[Adapter]) -> list[list[bool]]:
    """For each mix, whether each adapter applies: none, the active ones, and then each alone."""
    alone = [[other is adapter for other in adapters] for adapter in adapters]
    return [[False] * len(adapters), [adapter.active for adapter in adapters], *alone]


def choose_mix(name: str | None, adapters: Sequence[Adapter]) -> int | None:
    """Like choices get one number, so that they share prefixes. None if there is no such adapter."""
    applied = [adapter.active if name is None else adapter.name == name for adapter in adapters]
    if name not in (None, NO_ADAPTER) and not any(applied):
        return None
    return mix_table(adapters).index(applied)
