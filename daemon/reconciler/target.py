"""Turns the desired state into a target: what is to run where, moving as little as possible.

Nothing that runs is touched here. These functions block, perhaps for a download, so they run in threads.
"""

import secrets
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from backends.errors import RefusedChangeError
from backends.serving.launch_spec import AnyLaunchSpec, EncoderLaunchSpec, LaunchSpec, ModelFiles
from daemon.reconciler.desired_state import DesiredState, check_names
from daemon.reconciler.diff import keeps_placement
from daemon.reconciler.resolve import read_model_files, read_task, resolve_any
from loaders.checkpoint.lora_folder import require_finite_values
from loaders.checkpoint.weight_files import list_tensors, weight_file_sets
from loaders.devices.device import Device
from loaders.devices.host_memory import HostMemory
from loaders.errors import GpuloomError
from loaders.planner.explain.report import draw_plan
from loaders.planner.plan import (
    NO_OFFLOAD,
    DevicePlan,
    EncoderPlan,
    HostPlan,
    ModelPlan,
    Plan,
    bytes_by_device,
    device_identity,
)
from loaders.planner.planner import fits, make_plan
from loaders.planner.request import AnyModel, PlanRequest
from loaders.settings.model import Task
from loaders.sources.encoder import EncoderSpec, encoder_fingerprint
from loaders.sources.fingerprint import Fingerprint
from loaders.sources.hub import missing_hub_ids
from loaders.sources.resolved import ResolvedModel


@dataclass(frozen=True)
class TargetState:
    desired: DesiredState
    launch_specs: Mapping[str, AnyLaunchSpec] = field(default_factory=dict)  # by key, for the models that run
    plan: Plan = field(default_factory=lambda: Plan((), ()))
    revision: str = field(default_factory=lambda: secrets.token_hex(8), init=False)

    @property
    def language_models(self) -> dict[str, LaunchSpec]:
        return {name: spec for name, spec in self.launch_specs.items() if isinstance(spec, LaunchSpec)}

    def with_failures(self, failures: Mapping[str, str]) -> "TargetState":
        running = {key: launch_spec for key, launch_spec in self.launch_specs.items() if key not in failures}
        return TargetState(self.desired.with_failures(failures), running, self.plan)

    def reverted(self, earlier: "TargetState", keys: Collection[str], with_file: bool) -> "TargetState":
        """Puts these models back as they were in an earlier target, and leaves the others alone."""
        launch_specs = {key: spec for key, spec in self.launch_specs.items() if key not in keys}
        launch_specs |= {key: spec for key, spec in earlier.launch_specs.items() if key in keys}
        # The models come from two plans, so each device has the larger of its two budgets.
        budgets = {device_identity(own.device): own.budget_bytes for own in self.plan.devices}
        devices = [
            replace(own, budget_bytes=max(own.budget_bytes, budgets.get(device_identity(own.device), 0)))
            for own in earlier.plan.devices or self.plan.devices
        ]
        host = max(self.plan.host, earlier.plan.host, key=lambda own: own.budget_bytes if own.memory else -1)
        desired = self.desired.reverted(earlier.desired, keys, with_file)
        return TargetState(desired, launch_specs, _plan_of(launch_specs, devices, host))


class ObservedState(NamedTuple):
    current: TargetState
    devices: Sequence[Device]  # with the memory of our own workers counted as free
    host: HostMemory  # likewise
    evictable: Sequence[str]  # the on-demand models that run, least recently used first


@dataclass
class ModelsRead:
    """What was read from disk for the models that are to run."""

    models: dict[str, AnyModel] = field(default_factory=dict)  # by key
    files: dict[str, ModelFiles] = field(default_factory=dict)  # of the language models
    fingerprints: dict[str, tuple[Fingerprint, ...]] = field(default_factory=dict)  # of the encoders


def read_tasks(desired: DesiredState, keys: Collection[str]) -> DesiredState:
    """Finds the tasks of these models, which a request needs before they load, from their JSON files."""
    tasks: dict[str, Task] = {}
    for key, settings in desired.all_models.items():
        if key in keys or key in desired.awaited:
            try:
                tasks[key] = read_task(key, settings)
            except GpuloomError:
                if key not in desired.unloaded | desired.replaced | desired.awaited:
                    raise
    return desired.with_tasks(tasks)


def read_models(
    desired: DesiredState,
    current: TargetState,
    reread: Collection[str],
    download: Literal["everything", "config"] = "everything",
) -> ModelsRead:
    """A running model's files are read again only if its settings changed, or its key is in `reread`."""
    read, before = ModelsRead(), current.desired
    for key, settings in desired.running.items():
        running = current.launch_specs.get(key)
        is_stale = key in reread or settings != before.all_models.get(key)
        is_stale |= desired.templates.get(key, "") != before.templates.get(key, "")
        if running and not is_stale:
            read.models[key] = running.model
            if isinstance(running, LaunchSpec):
                read.files[key] = running.files
            else:
                read.fingerprints[key] = running.fingerprints
            continue
        read.models[key] = model = resolve_any(key, settings, desired.loaded.config, download)
        if isinstance(model, EncoderSpec):
            read.fingerprints[key] = (encoder_fingerprint(model.folder),)
        elif download == "everything":
            earlier = current.language_models.get(key)
            read.files[key] = read_model_files(model, desired, earlier.files if earlier else None)
            for adapter in model.spec.loras:
                if not (earlier and adapter in earlier.model.spec.loras):
                    require_finite_values(adapter)
    return read


def needs_downloads(desired: DesiredState) -> bool:
    return any(map(missing_hub_ids, desired.running.values()))


def check_before_downloading(desired: DesiredState, reread: Collection[str], observed: ObservedState) -> None:
    """Refuses, from their JSON files alone, models that cannot run or do not fit."""
    read = read_models(desired, observed.current, reread, "config")
    _require_fit(plan_change(desired, read.models, observed), "no weights were downloaded")


def make_target(desired: DesiredState, read: ModelsRead, observed: ObservedState) -> TargetState:
    models = _language_models(read.models)
    # A model's tabby_config.yml may add LoRA adapters, whose names the desired state has not seen.
    check_names(desired.models | {name: model.settings for name, model in models.items()})
    plan = plan_change(desired, read.models, observed)
    _require_fit(plan)
    hardware, spare_bytes = desired.loaded.config.hardware, _spare_bytes(plan)
    launch_specs: dict[str, AnyLaunchSpec] = {
        model.id: LaunchSpec(models[model.id], read.files[model.id], model, hardware, spare_bytes)
        for model in plan.models
    }
    tasks: dict[str, Task] = dict.fromkeys(launch_specs, "generate")
    for encoder in plan.encoders:
        spec = encoder.spec
        launch_specs[spec.key] = EncoderLaunchSpec(spec, read.fingerprints[spec.key], encoder, hardware)
        tasks[spec.key] = spec.task
    evicted = read.models.keys() - launch_specs.keys()
    return TargetState(desired.with_deferred(evicted).with_tasks(tasks), launch_specs, plan)


def target_without_devices(
    target: TargetState, indices: Collection[int], observed: ObservedState
) -> TargetState | None:
    """Places a target's new models off these devices, unless that shortens one or splits it further."""
    devices = [replace(own, free_bytes=0) if own.index in indices else own for own in observed.devices]
    try:
        other = make_target(
            target.desired, read_models(target.desired, target, ()), observed._replace(devices=devices)
        )
    except RefusedChangeError:
        return None
    if other.launch_specs.keys() != target.launch_specs.keys():
        return None
    for first, second in zip(target.plan.models, other.plan.models, strict=True):
        is_split_further = len(second.replicas[0].shards) > len(first.replicas[0].shards)
        if is_split_further or second.limits.max_seq_len < first.limits.max_seq_len:
            return None
    # The plan keeps the devices' real budgets.
    plan = _plan_of(other.launch_specs, target.plan.devices, target.plan.host)
    return TargetState(other.desired, other.launch_specs, plan)


def preview_change(desired: DesiredState, key: str, observed: ObservedState) -> Plan:
    """Plans a load of `key`, even if it does not fit, and checks those of its files that are on disk."""
    download: Literal["everything", "config"] = "config" if needs_downloads(desired) else "everything"
    models = read_models(desired, observed.current, [key], download).models
    if download == "everything" and isinstance(encoder := models.get(key), EncoderSpec):
        # Its load leaves the weights to the worker.
        if not (paths := next(weight_file_sets(encoder.folder), None)):
            raise RefusedChangeError(f"{encoder.folder} has no weights. Download the model again.")
        for path in paths:
            list_tensors(path)
    return plan_change(desired, models, observed)


def plan_change(desired: DesiredState, wanted: Mapping[str, AnyModel], observed: ObservedState) -> Plan:
    """Tries to shrink KV caches, then to evict on-demand models, and only then to move running models.

    A model that moves keeps its context.
    """
    hardware, models = desired.loaded.config.hardware, _language_models(wanted)
    staying = {
        key: running.plan
        for key, running in observed.current.launch_specs.items()
        if key in wanted and keeps_placement(running, wanted[key], hardware, observed.devices)
    }
    placements = {key: plan for key, plan in staying.items() if isinstance(plan, ModelPlan)}
    encoders = {key: plan for key, plan in staying.items() if isinstance(plan, EncoderPlan)}
    new_adapters = [name for name, plan in placements.items() if plan.spec.loras != models[name].spec.loras]
    fixed = {}  # the placements that stay even if the models do not fit otherwise
    if new_adapters and placements.keys() == models.keys():
        # New LoRA adapters need new workers only if automatic limits must shrink to make room.
        fixed = {
            name: plan
            for name, plan in placements.items()
            if not (name in new_adapters and _limits_fill_memory(models[name], plan))
        }
    evictable = [name for name in observed.evictable if name not in new_adapters]

    def without(evicted: Collection[str], request: PlanRequest) -> PlanRequest:
        return request.with_models(model for key, model in wanted.items() if key not in evicted)

    # Only a start-up model that is placed anew can still leave room for the deferred ones.
    anew = (model for name, model in models.items() if name not in placements or name in new_adapters)
    deferred = _read_deferred(desired) if any(model.settings.load == "startup" for model in anew) else ()
    base = PlanRequest(
        (), observed.devices, link_route=hardware.link_route, host=observed.host, deferred=deferred
    )
    for kept, kept_encoders in ((placements, encoders), (fixed, encoders), (fixed, {})):
        movable = {name: plan for name, plan in placements.items() if name not in (*kept, *new_adapters)}
        request = replace(base, current=kept, movable=movable, current_encoders=kept_encoders)
        if fits(without(evictable, request)):
            evicted = set(evictable)
            for name in reversed(evictable):
                if fits(without(evicted - {name}, request)):
                    evicted.remove(name)
            return make_plan(without(evicted, request))
    return make_plan(without(evictable, request))


def check_deferred_models(target: TargetState, names: Collection[str], observed: ObservedState) -> None:
    """Each of `names` must fit beside the config's start-up models, or only its first request would find out.

    What an admin loaded does not count, since it may have been meant to take their place.
    """
    desired, config = target.desired, target.desired.loaded.config
    configured = [spec.model for key, spec in target.launch_specs.items() if key not in desired.admin_loads]
    resident = [model for model in configured if model.settings.load == "startup"]
    encoders = {plan.spec.key: plan for plan in target.plan.encoders}
    base = PlanRequest(
        (),
        observed.devices,
        link_route=config.hardware.link_route,
        host=observed.host,
        current_encoders=encoders,
    )
    for name in sorted(desired.deferred.intersection(names)):
        request = base.with_models([*resident, resolve_any(name, desired.all_models[name], config, "config")])
        # Only a save that adds or edits this model answers for the contexts that the others already have.
        if not desired.has_same_settings(observed.current.desired, name):
            request = replace(request, movable={plan.id: plan for plan in target.plan.models})
        if not fits(request):
            _require_fit(make_plan(request))


def _read_deferred(desired: DesiredState) -> list[AnyModel]:
    models = []
    for name, settings in desired.all_models.items():
        if name in desired.deferred and name not in desired.failures:
            with suppress(GpuloomError):  # Its own load reports that.
                models.append(resolve_any(name, settings, desired.loaded.config, "config"))
    return models


def _plan_of(
    launch_specs: Mapping[str, AnyLaunchSpec], devices: Sequence[DevicePlan], host: HostPlan
) -> Plan:
    plans = [launch_spec.plan for launch_spec in launch_specs.values()]
    planned_bytes = bytes_by_device(replica for plan in plans for replica in plan.replicas)
    return Plan(
        tuple(replace(own, planned_bytes=planned_bytes[own.device.index]) for own in devices),
        tuple(plan for plan in plans if isinstance(plan, ModelPlan)),
        encoders=tuple(plan for plan in plans if isinstance(plan, EncoderPlan)),
        host=host,
    )


def _language_models(models: Mapping[str, AnyModel]) -> dict[str, ResolvedModel]:
    return {key: model for key, model in models.items() if isinstance(model, ResolvedModel)}


def _require_fit(plan: Plan, outcome: str = "nothing was loaded") -> None:
    if not plan.fits:
        raise RefusedChangeError(f"the config does not fit, so {outcome}.\n{draw_plan(plan)}")


def _limits_fill_memory(model: ResolvedModel, plan: ModelPlan) -> bool:
    """Whether the planner fitted the pools, an offload or an unset max_seq_len, to what memory allowed."""
    limits, is_unset = plan.limits, not (model.settings.max_seq_len or model.settings.cache_size)
    has_pools = bool(limits.window_tokens or limits.state_slots)
    offloads = any(shard.offload != NO_OFFLOAD for replica in plan.replicas for shard in replica.shards)
    return has_pools or offloads or (is_unset and limits.max_seq_len < plan.spec.max_position_embeddings)


def _spare_bytes(plan: Plan) -> dict[int, int]:
    workers = Counter(
        index for model in plan.models for replica in model.replicas for index in replica.device_indices
    )
    return {
        entry.device.index: max(0, entry.budget_bytes - entry.planned_bytes) // workers[entry.device.index]
        for entry in plan.devices
        if workers[entry.device.index]
    }
