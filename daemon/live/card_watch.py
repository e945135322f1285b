"""Keeps the registry's readings of the cards fresh."""

import asyncio
import logging
from functools import partial

from anyio import to_thread

from backends.registry import ModelRegistry
from loaders.devices.readings import take_readings

_INTERVAL_S = 1.0
_STALE_AFTER_S = 3.0

log = logging.getLogger(__name__)


async def watch_cards(registry: ModelRegistry) -> None:
    """Takes one reading at a time, so a driver that hangs costs only one thread and the status's figures."""
    loop = asyncio.get_running_loop()
    while True:
        if cards := [entry.device for entry in registry.devices if entry.device.uuid]:
            expiry = loop.call_later(_STALE_AFTER_S, setattr, registry, "cards", {})
            try:
                registry.cards = await to_thread.run_sync(
                    partial(take_readings, cards), abandon_on_cancel=True
                )
            except Exception:
                log.exception("The cards cannot be read, so the status leaves their figures out.")
                registry.cards = {}
                return
            finally:
                expiry.cancel()
        else:
            registry.cards = {}
        await asyncio.sleep(_INTERVAL_S)
