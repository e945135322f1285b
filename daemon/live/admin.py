"""The admin routes' calls, turned into changes."""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from backends.errors import ModelUnavailableError, RefusedChangeError
from daemon.config.requested import resolve_request
from daemon.live.model_files import read_files
from daemon.live.orders import choose_embedding, judge_adapters
from daemon.live.outline import Outline, read_outline
from daemon.live.reconciler import Change, Reconciler
from daemon.live.reloader import Reloader
from daemon.live.target import plan_change
from daemon.live.wishes import Wishes
from endpoints.control import ConfigStatus, Load, Reloaded
from loaders.errors import GpuloomError
from loaders.planning.plan import Plan
from loaders.settings import EmbeddingSettings, LoraChoice, ModelSettings

log = logging.getLogger(__name__)


class Admin:
    """The daemon's side of `endpoints.control.Control`."""

    def __init__(self, reconciler: Reconciler, reloader: Reloader) -> None:
        self._reconciler = reconciler
        self._reloader = reloader

    @property
    def folder(self) -> Path:
        return self._wishes.loaded.folder

    @property
    def defaults(self) -> ModelSettings:
        return self._wishes.loaded.config.model

    @property
    def embedding_defaults(self) -> EmbeddingSettings:
        return self._wishes.loaded.config.embeddings

    @property
    def config_status(self) -> ConfigStatus:
        return self._reloader.status

    async def load(self, fields: Mapping[str, Any], *, keep_others: bool, skip_queue: bool) -> Load:
        with _as_refusal():
            settings, warnings = await asyncio.to_thread(resolve_request, self._wishes.loaded, fields)
        change = Change(
            partial(_with_load, fields=fields, keep_others=keep_others),
            skip_queue=skip_queue,
            reread=(settings.served_id,),
        )
        for warning in warnings:
            log.warning("Loading %r: %s", settings.served_id, warning)
        outcome = self._reconciler.spawn(self._load(settings.served_id, change))
        return Load(settings.served_id, warnings, outcome, partial(self._progress, settings.served_id))

    async def plan(self, fields: Mapping[str, Any], *, keep_others: bool) -> tuple[Plan, tuple[str, ...]]:
        def outlines(wishes: Wishes) -> dict[str, Outline]:
            return {name: read_outline(settings, "config") for name, settings in wishes.running.items()}

        with _as_refusal():
            settings, warnings = await asyncio.to_thread(resolve_request, self._wishes.loaded, fields)
            wishes = await asyncio.to_thread(self._wishes.with_load, fields, settings, keep_others)
            situation = await self._reconciler.survey(wishes)
            embedding = situation.current.embedding
            return await asyncio.to_thread(
                lambda: plan_change(wishes, outlines(wishes), embedding, situation)
            ), warnings

    async def unload(self, model_id: str, *, skip_queue: bool) -> None:
        change = Change(lambda wishes: wishes.with_unload(model_id), skip_queue=skip_queue)
        await self._see_through(change, f"Unloading {model_id!r}")

    async def switch_template(self, model_id: str, template: str | None) -> None:
        change = Change(partial(_with_template, model_id=model_id, template=template))
        await self._see_through(change, "Switching the template")

    async def load_adapters(
        self, model_id: str, choices: Sequence[LoraChoice], *, skip_queue: bool
    ) -> dict[str, str]:
        with _as_refusal():
            reasons = await asyncio.to_thread(judge_adapters, self._wishes, model_id, choices)
        for name, reason in reasons.items():
            log.error("The adapter %r was not loaded: %s", name, reason)
        if sound := [choice for choice in choices if choice.name not in reasons]:
            await self._set_adapters(model_id, sound, skip_queue)
        return reasons

    async def unload_adapters(self, model_id: str, *, skip_queue: bool) -> None:
        await self._set_adapters(model_id, [], skip_queue)

    async def load_embedding(self, name: str, device: str | None) -> None:
        def amend(wishes: Wishes) -> Wishes:
            return wishes.with_embedding(choose_embedding(wishes.loaded.config.embeddings, name, device))

        await self._see_through(Change(amend, reread_embedding=True), "Loading the embedding model")
        if error := self._reconciler.registry.embedding_error:  # its worker was kept, but is down
            raise ModelUnavailableError(error)

    async def unload_embedding(self) -> None:
        change = Change(lambda wishes: wishes.with_embedding(EmbeddingSettings()))
        await self._see_through(change, "Unloading the embedding model")

    async def reload(self) -> Reloaded:
        return await self._reloader.reload()

    @property
    def _wishes(self) -> Wishes:
        return self._reconciler.current.wishes

    async def _load(self, model_id: str, change: Change) -> None:
        await self._apply(change, f"Loading {model_id!r}")
        self._reconciler.registry.current(model_id)  # raises if its workers were kept, but are down

    async def _set_adapters(self, model_id: str, choices: Sequence[LoraChoice], skip_queue: bool) -> None:
        # An adapter may have been trained further under the same name.
        change = Change(
            lambda wishes: wishes.with_adapters(model_id, choices), skip_queue=skip_queue, reread=(model_id,)
        )
        await self._see_through(change, f"Changing the adapters of {model_id!r}")

    async def _see_through(self, change: Change, doing: str) -> None:
        """It goes on if its caller leaves."""
        await asyncio.shield(self._reconciler.spawn(self._apply(change, doing)))

    async def _apply(self, change: Change, doing: str) -> None:
        try:
            await self._reconciler.apply(change)
        except RefusedChangeError as error:
            log.error("%s failed, and what ran before stays: %s", doing, error)
            raise

    def _progress(self, model_id: str) -> tuple[int, dict[str, int]]:
        """A module for each layer, and one for the warm-up."""
        for entry in self._reconciler.registry.entries():
            if entry.id == model_id and entry.versions:
                model = entry.versions[-1]
                architecture = model.plan.architecture
                sizes = {"draft": architecture.draft.layers} if architecture.draft else {}
                sizes["model"] = architecture.layers + 1
                if not entry.expected:
                    return 0, dict.fromkeys(sizes, 0)
                layers = sum(sizes.values()) - 1
                return min(layers, int(model.loaded_share * layers)), sizes
        return 0, {"model": 0}


def _with_load(wishes: Wishes, fields: Mapping[str, Any], keep_others: bool) -> Wishes:
    return wishes.with_load(fields, resolve_request(wishes.loaded, fields)[0], keep_others)


def _with_template(wishes: Wishes, model_id: str, template: str | None) -> Wishes:
    wishes = wishes.with_template(model_id, template)
    if model_id not in wishes.running:
        read_files(wishes, model_id, None)  # or its next load would be what finds a bad template
    return wishes


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except GpuloomError as error:
        raise RefusedChangeError(str(error)) from None
