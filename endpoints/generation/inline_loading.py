"""Inline loading: a request's `model` field makes the server switch to the model folder that it names."""

import asyncio
from pathlib import PurePosixPath

from fastapi import Request

from backends.errors import ModelUnavailableError, QueueFullError, WrongTaskError
from backends.serving.entry import ModelEntry
from backends.serving.registry import ModelRegistry
from endpoints.generation.access import ModelAccess
from endpoints.generation.context import app_context
from endpoints.generation.control import DaemonControl
from endpoints.http.auth import is_admin, unauthorized
from endpoints.http.errors import quoted
from endpoints.http.origins import is_untrusted_origin
from loaders.files.folder_names import is_loadable, safe_relative_path
from loaders.files.gguf_names import is_same_model
from loaders.sources.encoder import is_encoder_folder


class InlineLoader:
    """Runs one load at a time. Requests for the same model share a load."""

    def __init__(self) -> None:
        self._name: str | None = None
        self._task: asyncio.Task[None] | None = None
        self._waiting = 0

    async def wait_for(self, name: str, registry: ModelRegistry, control: DaemonControl) -> None:
        limits = registry.admission.limits
        if self._waiting >= limits.max_queued_requests:
            raise QueueFullError(
                f"The queue for loads is full: {limits.max_queued_requests} requests "
                "(limits.max_queued_requests)."
            )
        self._waiting += 1
        try:
            async with asyncio.timeout(limits.max_wait_s):
                await self._join_or_start_load(name, registry, control)
        except TimeoutError:
            message = f"{quoted(name)} did not load within {limits.max_wait_s:g} s (limits.max_wait_s)."
            raise ModelUnavailableError(message) from None
        finally:
            self._waiting -= 1

    async def _join_or_start_load(self, name: str, registry: ModelRegistry, control: DaemonControl) -> None:
        # Loading another model unloads this one, so wait for it before checking what is loaded.
        while self._task and not self._task.done():
            if self._name == name:
                await asyncio.shield(self._task)
                return
            await asyncio.wait([self._task])
        if not any(entry.is_available and not entry.is_unloading for entry in _entries_of(name, registry)):
            self._name, self._task = name, asyncio.create_task(_load(name, registry, control))
            # Mark the exception as retrieved: the reconciler logs it, and all clients may have disconnected.
            self._task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.shield(self._task)


async def load_inline(request: Request, name: str | None) -> None:
    """Loads `name` if inline loading applies to it. Any other name is left for the registry to resolve."""
    context = app_context(request)
    control, registry = context.control, context.registry
    # With authentication off, a page from an untrusted origin must not be able to load models.
    if not name or not control.defaults.inline_model_loading or is_untrusted_origin(request):
        return
    if control.defaults.use_dummy_models and name in control.defaults.dummy_model_names:
        return
    await registry.wait_for_tasks()
    if any(
        name in (entry.id, *entry.aliases) for entry in registry.listed_entries() if entry.task != "generate"
    ):
        return
    if any(name in entry.adapter_names for entry in registry.entries()):
        return
    if not await _is_loadable(name, registry, control):
        return
    access, entries = ModelAccess(request), _entries_of(name, registry)
    access.record.model = name
    if not (access.record.caller.may_use([name]) or any(map(access.allows, entries))):
        raise access.refusal(entries[0].id if entries else "that model")
    if not is_admin(request):
        if not any(entry.is_available for entry in entries):
            raise unauthorized(
                f"{quoted(name)} is not loaded, and loading needs the admin key", "x-admin-key"
            )
        return
    await context.state(InlineLoader).wait_for(name, registry, control)


async def _load(name: str, registry: ModelRegistry, control: DaemonControl) -> None:
    fields: dict[str, object] = {"model_name": name}
    if name != PurePosixPath(name).name and not _is_known(name, registry):
        # The model's id is the last part of the path, but the request will ask for the whole path.
        fields["aliases"] = [name]
    load = await control.load(fields, keep_others=False, skip_queue=False)
    await asyncio.shield(load.outcome)


async def _is_loadable(name: str, registry: ModelRegistry, control: DaemonControl) -> bool:
    if _is_known(name, registry):
        return True
    if _entries_of(name, registry):
        # The folder is served under another id, which only helps if the server accepts any model name.
        return registry.admission.serves_any_name
    model_dir = control.defaults.model_dir
    if safe_relative_path(name) != name or not await asyncio.to_thread(is_loadable, model_dir, name):
        return False
    if await asyncio.to_thread(is_encoder_folder, model_dir / name):
        raise WrongTaskError(f"{quoted(name)} is an embedding model or a reranker, and cannot generate.")
    return True


def _is_known(name: str, registry: ModelRegistry) -> bool:
    return any(name in (entry.id, *entry.aliases) for entry in registry.entries())


def _entries_of(name: str, registry: ModelRegistry) -> list[ModelEntry]:
    return [
        entry
        for entry in registry.entries()
        if name in (entry.id, *entry.aliases) or is_same_model(name, entry.settings.model_name or "")
    ]
