"""The models as one caller sees them. Routes reach a model through here, so a key's limit holds on all."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from fastapi import Request

from backends.errors import QueueFullError, UnknownModelError
from backends.protocol.requests import Request as EngineRequest
from backends.serving.encoder_model import ServedEncoder
from backends.serving.entry import ModelEntry
from backends.serving.generation import Generation
from backends.serving.language_model import ServedModel
from backends.serving.model import ModelVersion
from endpoints.generation.context import AppContext, app_context
from endpoints.http.callers import request_record
from endpoints.http.errors import ApiError, quoted
from endpoints.http.keys import redact_keys
from loaders.settings.model import Task


class ModelAccess:
    """Wraps the registry for one request. It applies the key's limit on models, and records its usage.

    A limited key is checked before the wait for a model, so that it cannot cause a load, and again after it,
    since a swap or an edit of the keys may have come in between.
    """

    def __init__(self, request: Request) -> None:
        self.record = request_record(request)
        self.identity = self.record.caller.identity
        self._registry = app_context(request).registry

    def allows(self, entry: ModelEntry, name: str | None = None) -> bool:
        """A model comes with its adapters. A key that lists only an adapter must ask for it by `name`."""
        names = [entry.id, *entry.aliases]
        return self.record.caller.may_use([*names, *_adapter_spellings(entry, name)])

    def check(self, entry: ModelEntry, name: str | None = None) -> None:
        if not self.allows(entry, name):
            raise self.refusal(entry.id)

    def refusal(self, model_id: str) -> ApiError:
        message = f"This key may not use {model_id}. {self._describe_limit()}"
        return ApiError(message, status=403, param="model", code="model_not_allowed")

    def entries(self) -> list[ModelEntry]:
        return list(filter(self.allows, self._registry.entries()))

    def encoders(self) -> list[ModelEntry]:
        return list(filter(self.allows, self._registry.encoders()))

    def first_loaded_id(self) -> str | None:
        return next((entry.id for entry in self.entries() if entry.model), None)

    def find(self, name: str) -> ModelEntry:
        return self._registry.find(self._allowed_name(name))

    def current(self, name: str | None) -> ServedModel:
        model = self._registry.current(self._allowed_name(name or self.first_loaded_id()))
        self._accept(model, name)
        return model

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[ServedModel]:
        self.record.model = name
        await self._registry.wait_for_tasks()
        async with self._registry.use(self._allowed_name(name), self.identity) as model:
            self._accept(model, name)
            yield model

    @contextmanager
    def submit(
        self, model: ServedModel, requests: Sequence[EngineRequest], cache_salt: str
    ) -> Iterator[Generation]:
        """Charges the request to the key. Its tokens are left to whoever reads the outputs."""
        with self._registry.submit(model, requests, self.identity, cache_salt) as generation:
            self.record.charge(requests=1)
            yield generation

    @contextmanager
    def charging_encoder(self) -> Iterator[Callable[[int], None]]:
        """Charges one call of an encoder to the key, and yields the `on_tokens` for that call."""
        self.record.charge(requests=1)
        try:
            yield lambda tokens: self.record.charge(prompt_tokens=tokens)
        except QueueFullError:
            self.record.charge(requests=-1)  # This refusal comes before any wait, so no scrape saw the count.
            raise

    async def wait_for_tasks(self, name: str | None) -> None:
        """The registry may load the model with this name to learn its task."""
        self.record.model = name
        entries = filter(self.allows, self._registry.listed_entries())
        may_load = any(name in (entry.id, *entry.aliases) for entry in entries)
        await self._registry.wait_for_tasks(name if may_load else None, self.identity)

    async def find_encoder(self, name: str | None, task: Task) -> ServedEncoder | None:
        registry = self._registry
        if self._is_limited:
            if name:
                entries = registry.encoders_named(name) or [self.find(name)]
            else:
                entries = [entry for entry in registry.encoders() if entry.task == task]
            allowed = list(filter(self.allows, entries))
            if entries and not allowed:
                raise self.refusal(entries[0].id)
            if allowed != entries:
                name = allowed[0].id
        if encoder := await registry.find_encoder(name, task, self.identity):
            self._accept(encoder, name)
        return encoder

    @contextmanager
    def hiding_other_models(self, name: str) -> Iterator[None]:
        """The registry's error for an unknown name lists every model."""
        try:
            yield
        except UnknownModelError:
            if self._is_limited:
                problem = f"No model is served as {quoted(name)}. {self._describe_limit()}"
                raise UnknownModelError(problem) from None
            raise

    @property
    def _is_limited(self) -> bool:
        return self.record.caller.limits.models is not None

    def _describe_limit(self) -> str:
        return f"This key's models are: {', '.join(self.record.caller.limits.models or ()) or 'none'}."

    def _allowed_name(self, name: str | None) -> str | None:
        """Returns a name by which the registry finds only a model that the key may use."""
        if not self._is_limited or not self._registry.listed_entries():
            return name
        if not name or self._is_dummy(name):
            return self._default_id(may_choose=bool(name))
        with self.hiding_other_models(name):
            entry = self._registry.find(name)
        self.check(entry, name)
        return name if _adapter_spellings(entry, name) else entry.id

    def _is_dummy(self, name: str) -> bool:
        entries = self._registry.listed_entries()
        is_taken = any(name in (entry.id, *entry.aliases) for entry in entries)
        return name in self._registry.admission.dummy_names and not is_taken

    def _default_id(self, *, may_choose: bool) -> str | None:
        """Applies the registry's rule for a request without a model's name to the key's own models."""
        entries = self.entries()
        if not entries and self._registry.entries():
            raise self.refusal(self._registry.entries()[0].id)
        staying = [entry for entry in entries if entry.is_available and not entry.is_unloading]
        if len(staying) > 1 and not may_choose:
            raise UnknownModelError(f"The request names no model. {self._describe_limit()}")
        candidates = [entry for entry in staying if not entry.deferred] or staying or entries
        return candidates[0].id if candidates else None

    def _accept(self, model: ModelVersion[Any, Any], name: str | None) -> None:
        self.record.check_key()
        self.record.model = model.id
        if not self.record.caller.may_use([model.id]):
            owners = (entry for entry in self._registry.all_entries().values() if model in entry.versions)
            if not any(entry.id == model.id and self.allows(entry, name) for entry in owners):
                raise self.refusal(model.id)


def unknown_model_warnings(context: AppContext) -> Iterator[str]:
    """A name that matches nothing is no error, because an admin may load that model later."""
    entries = context.registry.all_entries().values()
    for caller in context.callers.all():
        for name in caller.limits.models or ():
            if not any(
                name in (entry.id, *entry.aliases) or _adapter_spellings(entry, name) for entry in entries
            ):
                shown = redact_keys(name, context.keys)
                yield f"The key of {caller.name} lists the model {shown!r}, which this server does not have."


def _adapter_spellings(entry: ModelEntry, name: str | None) -> list[str]:
    """Returns every name of the adapter that `name` selects, and none if it selects no adapter of `entry`."""
    model_names = (entry.id, *entry.aliases)
    for adapter in entry.adapter_names if name and name not in model_names else ():
        if name in (spellings := [adapter, *(f"{model}:{adapter}" for model in model_names)]):
            return spellings
    return []
