"""Puts each busy model's verdict in the log, now and then."""

import asyncio
import logging

from backends.bottleneck.verdict import judge_model
from backends.registry import ModelRegistry

_PERIOD_S = 30
_POLL_S = 1
_WARM_UP_S = 5  # a load is reported once it has filled a window

log = logging.getLogger(__name__)


async def log_verdicts(registry: ModelRegistry) -> None:
    """Only seconds in which a model has requests count towards its next line."""
    due_in_s: dict[str, int] = {}
    while True:
        await asyncio.sleep(_POLL_S)
        due_in_s = _log_those_due(registry, due_in_s)


def _log_those_due(registry: ModelRegistry, due_in_s: dict[str, int]) -> dict[str, int]:
    models = [entry.model for entry in registry.entries() if entry.model]
    due_in_s = {model.id: due_in_s.get(model.id, _WARM_UP_S) - _POLL_S * bool(model.load) for model in models}
    for model in models:
        if due_in_s[model.id] <= 0 and (verdict := judge_model(model, registry.cards)):
            due_in_s[model.id] = _PERIOD_S
            log.info("%s: bottleneck %s. %s %s", model.id, verdict.cause, verdict.evidence, verdict.advice)
    return due_in_s
