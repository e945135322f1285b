"""Turns the calls of the admin routes into changes for the reconciler."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from backends.errors import ModelUnavailableError, RefusedChangeError
from backends.serving.entry import PendingChange
from backends.serving.language_model import ServedModel
from daemon.config.model_overrides import resolve_load_request
from daemon.config.task_keys import settings_for_task
from daemon.reconciler.desired_state import DesiredState, with_loras
from daemon.reconciler.diff import restarts_workers
from daemon.reconciler.preparation import Change
from daemon.reconciler.reconciler import Reconciler
from daemon.reconciler.reloader import Reloader
from daemon.reconciler.resolve import read_model_files, read_task, resolve_model
from daemon.reconciler.target import preview_change
from endpoints.generation.control import ConfigStatus, LoadPreview, PendingLoad, ReloadResult
from loaders.checkpoint.lora_folder import locate_lora, read_lora, require_finite_values
from loaders.errors import GpuloomError
from loaders.files.folder_names import is_model_folder, list_model_folders, safe_relative_path
from loaders.planner.plan import EncoderPlan, ModelPlan
from loaders.settings.model import EMBEDDING_KEY, EmbeddingSettings, LoraChoice, ModelSettings, Task

log = logging.getLogger(__name__)


class Admin:
    """Implements the endpoints' `Control` protocol, which documents each method."""

    def __init__(self, reconciler: Reconciler, reloader: Reloader) -> None:
        self._reconciler = reconciler
        self._reloader = reloader

    @property
    def folder(self) -> Path:
        return self._desired.loaded.folder

    @property
    def defaults(self) -> ModelSettings:
        return self._desired.loaded.config.model

    @property
    def embedding_defaults(self) -> EmbeddingSettings:
        return self._desired.loaded.config.embeddings

    @property
    def config_status(self) -> ConfigStatus:
        return self._reloader.status

    @property
    def revision(self) -> str:
        return self._reconciler.current.revision

    @property
    def failed_loads(self) -> Mapping[str, str]:
        return self._reconciler.failed_loads

    def dismiss_failed_load(self, model_id: str) -> None:
        self._reconciler.failed_loads.pop(model_id, None)

    async def load(
        self,
        fields: Mapping[str, Any],
        *,
        keep_others: bool,
        skip_queue: bool,
        keep_settings: bool = False,
        if_revision: str | None = None,
    ) -> PendingLoad:
        self._reconciler.require_revision(if_revision)
        model_id, edit, warnings = await self._read_load(fields, keep_others, keep_settings)
        for warning in warnings:
            log.warning("Loading %r: %s", model_id, warning)
        change = Change(edit, skip_queue=skip_queue, reread=(model_id,), if_revision=if_revision)

        async def load() -> None:
            with self._reconciler.recording_failure(model_id):
                await self._apply(change, f"Loading {model_id!r}")
            self._require_serving(model_id)

        return PendingLoad(
            model_id, warnings, self._reconciler.spawn(load()), partial(self._progress, model_id)
        )

    async def plan(
        self, fields: Mapping[str, Any], *, keep_others: bool, keep_settings: bool = False
    ) -> LoadPreview:
        model_id, edit, warnings = await self._read_load(fields, keep_others, keep_settings)
        current = self._reconciler.current
        with _as_refusal():
            desired = await asyncio.to_thread(edit, current.desired)
            observed = await self._reconciler.preparer.observe(desired, current)
            plan = await asyncio.to_thread(preview_change, desired, model_id, observed)
        planned: dict[str, ModelPlan | EncoderPlan] = {model.id: model for model in plan.models}
        planned |= {encoder.spec.key: encoder for encoder in plan.encoders}
        unloads, restarts = [], []
        for key, running in current.launch_specs.items():
            if key not in desired.running or (plan.fits and key not in planned):
                unloads.append(running.plan.id)
            elif plan.fits and restarts_workers(running, planned[key]):
                restarts.append(running.plan.id)
        return LoadPreview(plan, warnings, current.revision, tuple(unloads), tuple(restarts))

    async def unload(self, model_id: str, *, skip_queue: bool) -> None:
        change = Change(lambda desired: desired.with_unload(model_id), skip_queue=skip_queue, key=model_id)
        await self._apply_shielded(change, f"Unloading {model_id!r}")

    async def switch_template(self, model_id: str, template: str | None) -> None:
        def edit(desired: DesiredState) -> DesiredState:
            desired = desired.with_template(model_id, template)
            if model_id not in desired.running:  # or only its next load would find a bad template
                read_model_files(resolve_model(desired.models[model_id], "everything"), desired)
            return desired

        await self._apply_shielded(Change(edit, key=model_id), "Switching the template")

    async def load_adapters(
        self, model_id: str, choices: Sequence[LoraChoice], *, skip_queue: bool
    ) -> dict[str, str]:
        with _as_refusal():
            errors = await asyncio.to_thread(_check_adapters, self._desired, model_id, choices)
        for name, error in errors.items():
            log.error("The adapter %r was not loaded: %s", name, error)
        if valid := [choice for choice in choices if choice.name not in errors]:
            await self._set_adapters(model_id, valid, skip_queue)
        return errors

    async def unload_adapters(self, model_id: str, *, skip_queue: bool) -> None:
        await self._set_adapters(model_id, [], skip_queue)

    async def load_embedding(self, name: str, device: str | None) -> None:
        def edit(desired: DesiredState) -> DesiredState:
            return desired.with_embedding(_choose_embedding(desired.loaded.config.embeddings, name, device))

        await self._apply_shielded(Change(edit, reread=(EMBEDDING_KEY,)), "Loading the embedding model")
        self._require_serving(EMBEDDING_KEY)

    async def unload_embedding(self) -> None:
        change = Change(lambda desired: desired.with_embedding(EmbeddingSettings()), key=EMBEDDING_KEY)
        await self._apply_shielded(change, "Unloading the embedding model")

    async def reload(self) -> ReloadResult:
        return await self._reloader.reload()

    @property
    def _desired(self) -> DesiredState:
        return self._reconciler.current.desired

    async def _read_load(
        self, fields: Mapping[str, Any], keep_others: bool, keep_settings: bool
    ) -> tuple[str, Callable[[DesiredState], DesiredState], tuple[str, ...]]:
        """Returns the id of the model that a load names, its edit of the desired state, and its warnings."""

        def all_fields(desired: DesiredState) -> Mapping[str, Any]:
            return desired.amended_fields(fields) if keep_settings else fields

        def edit(desired: DesiredState) -> DesiredState:
            own = all_fields(desired)
            edited = desired.with_load(own, resolve_load_request(desired.loaded, own)[0], keep_others, task)
            return edited.with_switches_of(desired, settings.served_id) if keep_settings else edited

        loaded = self._desired.loaded
        task: Task = "generate"
        with _as_refusal():
            settings, warnings = await asyncio.to_thread(
                resolve_load_request, loaded, all_fields(self._desired)
            )
        with suppress(GpuloomError):  # The load itself reports the error.
            task = await asyncio.to_thread(read_task, settings.served_id, settings)
        return (
            settings.served_id,
            edit,
            (*warnings, *settings_for_task(settings, task, loaded.config).warnings),
        )

    def _require_serving(self, key: str) -> None:
        """A load succeeds if it keeps the model's workers, even if they are down.

        By now a later change may have begun to replace or unload the model, which is no failure of this one.
        """
        entry = self._reconciler.registry.all_entries().get(key)
        if entry and not (entry.is_serving or entry.change is not PendingChange.NONE):
            raise ModelUnavailableError(" ".join(entry.errors) or f"{entry.id} is {entry.state}.")

    async def _set_adapters(self, model_id: str, choices: Sequence[LoraChoice], skip_queue: bool) -> None:
        # The files are read again, since an adapter may have been trained further under the same name.
        change = Change(
            lambda desired: desired.with_adapters(model_id, choices),
            skip_queue=skip_queue,
            reread=(model_id,),
        )
        await self._apply_shielded(change, f"Changing the adapters of {model_id!r}")

    async def _apply_shielded(self, change: Change, action: str) -> None:
        """The change goes on even if the client disconnects."""
        await asyncio.shield(self._reconciler.spawn(self._apply(change, action)))

    async def _apply(self, change: Change, action: str) -> None:
        try:
            await self._reconciler.apply(change)
        except RefusedChangeError as error:
            log.error("%s failed, and what ran before stays: %s", action, error)
            raise

    def _progress(self, model_id: str) -> tuple[int, dict[str, int]]:
        """TabbyAPI's clients count progress in modules: here, one for each layer and one for the warm-up."""
        for entry in self._reconciler.registry.entries():
            if (
                entry.id == model_id
                and entry.versions
                and isinstance(model := entry.versions[-1], ServedModel)
            ):
                spec = model.plan.spec
                sizes = {"draft": spec.draft.num_layers} if spec.draft else {}
                sizes["model"] = spec.num_layers + 1
                if not entry.holds_requests:
                    return 0, dict.fromkeys(sizes, 0)
                layers = sum(sizes.values()) - 1
                return min(layers, int(model.loaded_fraction * layers)), sizes
        return 0, {"model": 0}


def _check_adapters(desired: DesiredState, model_id: str, choices: Sequence[LoraChoice]) -> dict[str, str]:
    """Returns, by name, the error of each LoRA adapter that cannot be loaded. Blocks."""
    model = resolve_model(with_loras(desired.settings_of(model_id), ()), "config")
    errors = {}
    for choice in choices:
        try:
            desired.with_adapters(model_id, [choice])
            folder = locate_lora(model.settings.lora.lora_dir, choice.name)
            require_finite_values(read_lora(folder, choice, model.spec))
        except GpuloomError as error:
            errors[choice.name] = str(error)
    return errors


def _choose_embedding(configured: EmbeddingSettings, name: str, device: str | None) -> EmbeddingSettings:
    """Only the config may name a path or a hub id; a call is confined to embedding_model_dir. Blocks."""
    configured_name, folder = configured.embedding_model_name, configured.embedding_model_dir
    inside = safe_relative_path(name)
    if configured_name and name in (configured_name, PurePosixPath(configured_name).name):
        name = configured_name
    elif inside and is_model_folder(folder / inside):
        name = inside
    else:
        known = ", ".join(list_model_folders(folder)) or "none"
        raise RefusedChangeError(
            f"embedding_model_name {name[:200]!r} is not a model folder inside embedding_model_dir, "
            f"which has: {known}."
        )
    changes = {"embedding_model_name": name, "embeddings_device": device or configured.embeddings_device}
    return configured.model_copy(update=changes)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except GpuloomError as error:
        raise RefusedChangeError(str(error)) from None
