"""Turns the desired state into a target: what is to run where, moving as little as possible.

Nothing that runs is touched here. These functions block, perhaps for a download, so they run in threads.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from backends.errors import RefusedChangeError
from backends.serving.launch_spec import AnyLaunchSpec, EmbeddingLaunchSpec, LaunchSpec, ModelFiles
from backends.serving.registry import EMBEDDING_KEY
from daemon.reconciler.desired_state import DesiredState, check_names
from daemon.reconciler.diff import keeps_placement
from daemon.reconciler.resolve import read_model_files, resolve_model
from loaders.checkpoint.lora_folder import require_finite_values
from loaders.devices.device import Device
from loaders.planner.explain.report import draw_plan
from loaders.planner.plan import ModelPlan, Plan
from loaders.planner.planner import fits, make_plan
from loaders.planner.request import PlanRequest
from loaders.settings.model import EmbeddingSettings
from loaders.sources.embedding import EmbeddingSpec, embedding_fingerprint, read_embedding_spec
from loaders.sources.fingerprint import Fingerprint
from loaders.sources.hub import missing_hub_ids
from loaders.sources.resolved import ResolvedModel


@dataclass(frozen=True)
class TargetState:
    desired: DesiredState
    launch_specs: Mapping[str, AnyLaunchSpec] = field(default_factory=dict)  # by key, for the models that run
    plan: Plan = field(default_factory=lambda: Plan((), ()))

    @property
    def language_models(self) -> dict[str, LaunchSpec]:
        return {name: spec for name, spec in self.launch_specs.items() if isinstance(spec, LaunchSpec)}

    @property
    def embedding(self) -> EmbeddingSpec | None:
        launch_spec = self.launch_specs.get(EMBEDDING_KEY)
        return launch_spec.model if isinstance(launch_spec, EmbeddingLaunchSpec) else None


class ObservedState(NamedTuple):
    current: TargetState
    devices: Sequence[Device]  # with the memory of our own workers counted as free
    evictable: Sequence[str]  # the on-demand models that run, least recently used first


@dataclass
class ModelsRead:
    """What was read from disk for the models that are to run."""

    models: dict[str, ResolvedModel] = field(default_factory=dict)
    files: dict[str, ModelFiles] = field(default_factory=dict)
    embedding: EmbeddingSpec | None = None
    embedding_fingerprints: tuple[Fingerprint, ...] = ()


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
        if isinstance(running, EmbeddingLaunchSpec) and not is_stale:
            read.embedding, read.embedding_fingerprints = running.model, running.fingerprints
        elif isinstance(running, LaunchSpec) and not is_stale:
            read.models[key], read.files[key] = running.model, running.files
        elif isinstance(settings, EmbeddingSettings):
            read.embedding = read_embedding_spec(settings, download)
            read.embedding_fingerprints = (embedding_fingerprint(read.embedding.folder),)
        elif download == "config":
            read.models[key] = resolve_model(settings, download)
        else:
            earlier = current.language_models.get(key)
            read.models[key] = model = resolve_model(settings, download)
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
    _require_fit(plan_change(desired, read.models, read.embedding, observed), "no weights were downloaded")


def make_target(desired: DesiredState, read: ModelsRead, observed: ObservedState) -> TargetState:
    # A model's tabby_config.yml may add LoRA adapters, whose names the desired state has not seen.
    check_names(desired.models | {name: model.settings for name, model in read.models.items()})
    plan = plan_change(desired, read.models, read.embedding, observed)
    _require_fit(plan)
    hardware, spare_bytes = desired.loaded.config.hardware, _spare_bytes(plan)
    launch_specs: dict[str, AnyLaunchSpec] = {
        model.id: LaunchSpec(read.models[model.id], read.files[model.id], model, hardware, spare_bytes)
        for model in plan.models
    }
    if read.embedding and plan.embedding:
        launch_specs[EMBEDDING_KEY] = EmbeddingLaunchSpec(
            read.embedding, read.embedding_fingerprints, plan.embedding, hardware
        )
    evicted = read.models.keys() - launch_specs.keys()
    return TargetState(desired.with_deferred(evicted), launch_specs, plan)


def plan_change(
    desired: DesiredState,
    models: Mapping[str, ResolvedModel],
    embedding: EmbeddingSpec | None,
    observed: ObservedState,
) -> Plan:
    """Tries to shrink KV caches, then to evict on-demand models, and only then to move running models."""
    hardware, current = desired.loaded.config.hardware, observed.current
    placements = {
        name: running.plan
        for name, running in current.language_models.items()
        if name in models and keeps_placement(running, models[name], hardware, observed.devices)
    }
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
    embedding_plan = current.plan.embedding if embedding == current.embedding else None

    def without(evicted: Collection[str], request: PlanRequest) -> PlanRequest:
        return replace(request, models=[model for name, model in models.items() if name not in evicted])

    base = PlanRequest((), observed.devices, embedding, hardware.link_route)
    for kept, kept_embedding in ((placements, embedding_plan), (fixed, embedding_plan), (fixed, None)):
        request = replace(base, current=kept, current_embedding=kept_embedding)
        if fits(without(evictable, request)):
            evicted = set(evictable)
            for name in reversed(evictable):
                if fits(without(evicted - {name}, request)):
                    evicted.remove(name)
            return make_plan(without(evicted, request))
    return make_plan(without(evictable, request))


def check_deferred_models(target: TargetState, names: Collection[str], devices: Sequence[Device]) -> None:
    """Each of `names` must fit beside the config's start-up models, or only its first request would find out.

    What an admin loaded does not count, since it may have been meant to take their place.
    """
    desired = target.desired
    configured = [
        spec.model for name, spec in target.language_models.items() if name not in desired.admin_loads
    ]
    resident = [model for model in configured if model.settings.load == "startup"]
    embedding = None if EMBEDDING_KEY in desired.admin_loads else target.embedding
    link_route = desired.loaded.config.hardware.link_route
    for name in sorted(desired.deferred.intersection(names)):
        models = [*resident, resolve_model(desired.models[name], "config")]
        request = PlanRequest(models, devices, embedding, link_route, current_embedding=target.plan.embedding)
        if not fits(request):
            _require_fit(make_plan(request))


def _require_fit(plan: Plan, outcome: str = "nothing was loaded") -> None:
    if not plan.fits:
        raise RefusedChangeError(f"the config does not fit, so {outcome}.\n{draw_plan(plan)}")


def _limits_fill_memory(model: ResolvedModel, plan: ModelPlan) -> bool:
    """Whether the planner fitted the pools, or an unset max_seq_len, to what memory allowed."""
    limits, is_unset = plan.limits, not (model.settings.max_seq_len or model.settings.cache_size)
    has_pools = bool(limits.window_tokens or limits.state_slots)
    return has_pools or (is_unset and limits.max_seq_len < plan.spec.max_position_embeddings)


def _spare_bytes(plan: Plan) -> dict[int, int]:
    workers = Counter(
        index for model in plan.models for replica in model.replicas for index in replica.device_indices
    )
    return {
        entry.device.index: max(0, entry.budget_bytes - entry.planned_bytes) // workers[entry.device.index]
        for entry in plan.devices
        if workers[entry.device.index]
    }
