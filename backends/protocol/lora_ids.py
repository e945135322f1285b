"""A LoRA id is one number that says which of the loaded adapters apply to a token."""

from collections.abc import Sequence

from backends.protocol.requests import NO_LORA
from loaders.models.lora import LoraAdapter


def lora_id_table(adapters: Sequence[LoraAdapter]) -> list[list[bool]]:
    """For each id, lists whether each adapter applies: none, then the active ones, then each one alone."""
    alone = [[other is adapter for other in adapters] for adapter in adapters]
    return [[False] * len(adapters), [adapter.active for adapter in adapters], *alone]


def resolve_lora_id(name: str | None, adapters: Sequence[LoraAdapter]) -> int | None:
    """Returns None for an unknown adapter. Equal selections get one id, so they share cached prefixes."""
    applied = [adapter.active if name is None else adapter.name == name for adapter in adapters]
    if name not in (None, NO_LORA) and not any(applied):
        return None
    return lora_id_table(adapters).index(applied)
