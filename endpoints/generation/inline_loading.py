"""Inline loading: a generation request's `model` switches the server to the folder that it names."""

import asyncio
from pathlib import PurePosixPath

from fastapi import Request

from backends.errors import ModelUnavailableError, QueueFullError
from backends.serving.registry import ModelEntry, ModelRegistry
from endpoints.generation.control import DaemonControl
from endpoints.http.auth import is_admin, key_refusal
from endpoints.http.errors import quoted
from loaders.files.folder_names import is_model_folder, safe_relative_path


class InlineLoads:
    """One at a time, each shared by the requests that name its model."""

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
                await self._share(name, registry, control)
        except TimeoutError:
            message = f"{quoted(name)} did not load within {limits.max_wait_s:g} s (limits.max_wait_s)."
            raise ModelUnavailableError(message) from None
        finally:
            self._waiting -= 1

    async def _share(self, name: str, registry: ModelRegistry, control: DaemonControl) -> None:
        # A load of another model replaces this one, so whether this one is loaded counts only afterwards.
        while self._task and not self._task.done():
            if self._name == name:
                await asyncio.shield(self._task)
                return
            await asyncio.wait([self._task])
        if not any(entry.is_available and not entry.is_unloading for entry in _entries_of(name, registry)):
            self._name, self._task = name, asyncio.create_task(_load(name, registry, control))
            # The reconciler logs a failure, and the clients that would hear of it may all have left.
            self._task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.shield(self._task)


async def load_inline(request: Request, name: str | None) -> None:
    """Returns once the registry can be asked for `name`. A name that no load would help is left to it."""
    state = request.app.state
    control: DaemonControl = state.control
    if not name or not control.defaults.inline_model_loading:
        return
    if control.defaults.use_dummy_models and name in control.defaults.dummy_model_names:
        return
    registry: ModelRegistry = state.registry
    if any(name in entry.adapter_names for entry in registry.entries()):
        return
    if not await _is_loadable(name, registry, control):
        return
    if not is_admin(request):
        if not any(entry.is_available for entry in _entries_of(name, registry)):
            raise key_refusal(f"{quoted(name)} is not loaded, and loading needs the admin key", "x-admin-key")
        return
    loads: InlineLoads = state.inline_loads
    await loads.wait_for(name, registry, control)


async def _load(name: str, registry: ModelRegistry, control: DaemonControl) -> None:
    fields: dict[str, object] = {"model_name": name}
    if name != PurePosixPath(name).name and not _is_known(name, registry):
        # Its id is only the last part of the path, and the request is about to ask for the whole.
        fields["aliases"] = [name]
    load = await control.load(fields, keep_others=False, skip_queue=False)
    await asyncio.shield(load.outcome)


async def _is_loadable(name: str, registry: ModelRegistry, control: DaemonControl) -> bool:
    if _is_known(name, registry):
        return True
    if _entries_of(name, registry):
        # This folder is served under another id, so only a server that answers to any name can help.
        return registry.admission.serves_any_name
    return safe_relative_path(name) == name and await asyncio.to_thread(
        is_model_folder, control.defaults.model_dir / name
    )


def _is_known(name: str, registry: ModelRegistry) -> bool:
    return any(name in (entry.id, *entry.aliases) for entry in registry.entries())


def _entries_of(name: str, registry: ModelRegistry) -> list[ModelEntry]:
    return [each for each in registry.entries() if name in (each.id, *each.aliases, each.settings.model_name)]
