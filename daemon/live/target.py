"""From wishes to a target: what is to run where, disturbing as little as possible. It changes nothing."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from backends.errors import RefusedChangeError
from backends.launch import Blueprint
from daemon.live.likeness import without_adapters
from daemon.live.model_files import ModelFiles, read_files
from daemon.live.outline import Outline, read_outline
from daemon.live.wishes import Wishes, check_names
from loaders.checkpoint.adapter_values import require_finite_values
from loaders.devices.device import Device
from loaders.embedding_model import EmbeddingModel, read_embedding_model
from loaders.fingerprint import Fingerprint
from loaders.planning.plan import ModelPlan, Plan, identity
from loaders.planning.planner import ModelToPlan, fit_together, make_plan
from loaders.planning.report import draw_plan
from loaders.settings import SERVER_WIDE_KEYS

# Changing these moves nothing on a device.
_KEYS_IN_PLACE = {
    *("aliases", "prompt_template", "template_vars_default", "template_vars_force", "load", "idle_unload_s"),
    *("model_dir", "model_name", "id", *SERVER_WIDE_KEYS),
    *("tool_format", "tool_calls_in_reasoning", "reasoning", "reasoning_start_token", "reasoning_end_token"),
    *("start_in_reasoning", "reasoning_budget_tokens", "reasoning_budget_message"),
}


@dataclass(frozen=True)
class Goal:
    files: ModelFiles
    blueprint: Blueprint


@dataclass(frozen=True)
class Target:
    wishes: Wishes
    goals: Mapping[str, Goal] = field(default_factory=dict)  # by id, for the models that run
    plan: Plan = field(default_factory=lambda: Plan((), ()))
    embedding: EmbeddingModel | None = None
    embedding_fingerprint: Fingerprint | None = None


@dataclass(frozen=True)
class Situation:
    current: Target
    devices: Sequence[Device]  # with the memory of our own workers counted as free
    evictable: Sequence[str]  # on-demand models that run, the most dispensable first


def gather_files(wishes: Wishes, current: Target, reread: Collection[str]) -> dict[str, ModelFiles]:
    """Blocks, perhaps for a download."""
    files = {}
    for name, settings in wishes.running.items():
        earlier = goal.files if (goal := current.goals.get(name)) else None
        before = current.wishes
        same = (settings, wishes.templates.get(name, "")) == (
            before.models.get(name),
            before.templates.get(name, ""),
        )
        files[name] = (
            earlier if earlier and same and name not in reread else read_files(wishes, name, earlier)
        )
        for adapter in files[name].outline.architecture.adapters:
            if not (earlier and adapter in earlier.outline.architecture.adapters):
                require_finite_values(adapter)
    return files


def gather_embedding(wishes: Wishes, current: Target, reread: bool) -> EmbeddingModel | None:
    """Blocks, perhaps for a download."""
    if not wishes.embeds:
        return None
    if current.embedding and current.embedding.settings == wishes.embedding and not reread:
        return current.embedding
    return read_embedding_model(wishes.embedding, "everything")


def find_target(
    wishes: Wishes, files: Mapping[str, ModelFiles], embedding: EmbeddingModel | None, situation: Situation
) -> Target:
    outlines = {name: own.outline for name, own in files.items()}
    # A model's own file may add adapters.
    check_names(wishes.models | {name: outline.settings for name, outline in outlines.items()})
    plan = plan_change(wishes, outlines, embedding, situation)
    _require_fit(plan)
    hardware, spare_bytes = wishes.loaded.config.hardware, _spare_bytes(plan)
    goals = {}
    for model in plan.models:
        own = files[model.id]
        blueprint = Blueprint(
            own.outline.settings,
            hardware,
            model,
            own.outline.folder,
            own.checkpoint,
            spare_bytes,
            own.draft_checkpoint,
            own.outline.fingerprints,
        )
        goals[model.id] = Goal(own, blueprint)
    return Target(wishes.with_dormant(files.keys() - goals.keys()), goals, plan, embedding)


def plan_change(
    wishes: Wishes, outlines: Mapping[str, Outline], embedding: EmbeddingModel | None, situation: Situation
) -> Plan:
    """Tries to shrink caches, then to evict on-demand models, and only then to move models that run."""
    hardware, devices = wishes.loaded.config.hardware, situation.devices
    afresh = {name: outline.to_plan(hardware) for name, outline in outlines.items()}
    in_place = {
        name: replace(model, standing=_standing(name, outlines[name], wishes, situation))
        for name, model in afresh.items()
    }
    adapting = [
        name
        for name, model in in_place.items()
        if model.standing and model.standing.architecture.adapters != model.architecture.adapters
    ]
    evictable = [name for name in situation.evictable if name not in adapting]
    if adapting and all(model.standing for model in in_place.values()):
        # Adapters alone cost a model its workers only if the planner gave all their room to its context.
        afresh = in_place | {name: afresh[name] for name in adapting if _context_is_cut(in_place[name])}

    current = situation.current
    seat = current.plan.embedding if embedding == current.embedding else None

    def others(models: Mapping[str, ModelToPlan], evicted: Sequence[str]) -> list[ModelToPlan]:
        return [model for name, model in models.items() if name not in evicted]

    for models, standing in ((in_place, seat), (afresh, seat), (afresh, None)):
        fits = partial(fit_together, devices=devices, embedding=embedding, standing_embedding=standing)
        if fits(others(models, evictable)):
            evicted = list(evictable)
            for name in reversed(evictable):
                spared = [other for other in evicted if other != name]
                evicted = spared if fits(others(models, spared)) else evicted
            return make_plan(others(models, evicted), devices, embedding, standing)
    return make_plan(others(afresh, evictable), devices, embedding)


def check_dormant_models(target: Target, names: Collection[str], devices: Sequence[Device]) -> None:
    """Each of `names` must fit beside the file's residents, or its first request would be what finds out.

    What an admin loaded does not count, since it may have been meant to take their place.
    """
    wishes, hardware = target.wishes, target.wishes.loaded.config.hardware
    outlines = [goal.files.outline for name, goal in target.goals.items() if name not in wishes.admin_loads]
    resident = [outline.to_plan(hardware) for outline in outlines if outline.settings.load == "startup"]
    embedding = None if wishes.admin_embedding else target.embedding
    for name in sorted(wishes.dormant.intersection(names)):
        models = [*resident, read_outline(wishes.models[name], "config").to_plan(hardware)]
        if not fit_together(models, devices, embedding, target.plan.embedding):
            _require_fit(make_plan(models, devices, embedding, target.plan.embedding))


def _require_fit(plan: Plan) -> None:
    if not plan.fits:
        raise RefusedChangeError(f"the config does not fit, so nothing was loaded.\n{draw_plan(plan)}")


def _standing(name: str, outline: Outline, wishes: Wishes, situation: Situation) -> ModelPlan | None:
    """The model's running plan, if nothing that it rests on has changed."""
    if (goal := situation.current.goals.get(name)) is None:
        return None

    def basis(outline: Outline, wishes: Wishes) -> Any:
        hardware = wishes.loaded.config.hardware
        settings = outline.settings.model_dump(exclude={*_KEYS_IN_PLACE, "lora"})
        bare = without_adapters(outline.architecture)
        return settings, outline.folder, bare, hardware.virtual_gpus, hardware.link_route

    plan = goal.blueprint.plan
    used = {identity(shard.device) for replica in plan.replicas for shard in replica.shards}
    unchanged = basis(outline, wishes) == basis(goal.files.outline, situation.current.wishes)
    return plan if unchanged and used <= set(map(identity, situation.devices)) else None


def _context_is_cut(model: ModelToPlan) -> bool:
    """Whether its running max_seq_len is what the room allowed, and not what it or its settings ask for."""
    settings, plan = model.settings, model.standing
    is_unset = not (settings.max_seq_len or settings.cache_size)
    return is_unset and plan is not None and plan.limits.max_seq_len < plan.architecture.context_tokens


def _spare_bytes(plan: Plan) -> dict[int, int]:
    workers = Counter(
        index for model in plan.models for replica in model.replicas for index in replica.device_indices
    )
    return {
        entry.device.index: max(0, entry.budget_bytes - entry.planned_bytes) // workers[entry.device.index]
        for entry in plan.devices
        if workers[entry.device.index]
    }
