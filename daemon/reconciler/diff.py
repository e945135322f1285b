"""Decides what a reload does to a running model: keep its workers, resize their cache, or restart them.

Before planning, `keeps_placement` tells whether the planner must leave the model on its devices. After
planning, `diff_model` compares the new launch spec with what runs. Workers restart if `same_workers` is
false, or if the plan has no replica with their devices and shards.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from backends.serving.launch_spec import AnyLaunchSpec, EncoderLaunchSpec
from backends.serving.model import ModelVersion
from backends.serving.replica import Replica
from loaders.devices.device import Device
from loaders.planner.plan import EncoderPlan, ModelPlan, ReplicaPlan, device_identity
from loaders.planner.request import AnyModel
from loaders.settings.hardware import HardwareSettings
from loaders.settings.model import SERVER_WIDE_KEYS
from loaders.sources.encoder import EncoderSpec

# Changing these keys moves nothing on a device. LoRA adapters take their memory from the KV cache.
_KEYS_CHANGED_IN_PLACE = {
    *("aliases", "prompt_template", "template_vars_default", "template_vars_force", "load", "idle_unload_s"),
    *("model_dir", "model_name", "id", "lora", *SERVER_WIDE_KEYS),
    *("tool_format", "tool_calls_in_reasoning", "reasoning", "reasoning_start_token", "reasoning_end_token"),
    *("start_in_reasoning", "reasoning_budget_tokens", "reasoning_budget_message", "parse_control_tokens"),
}


class ModelDiff(NamedTuple):
    version: ModelVersion[Any, Any] | None  # the running version that goes on, or None for a new one
    kept: dict[int, Replica[Any]]  # by index in the new plan; every other index needs new workers


def diff_model(versions: Sequence[ModelVersion[Any, Any]], wanted: AnyLaunchSpec) -> ModelDiff:
    for version in versions:
        if not same_workers(version.launch_spec, wanted):
            continue
        kept = {
            index: replica
            for index, plan in enumerate(wanted.plan.replicas)
            for replica in version.replicas
            if _can_become(replica, plan)
        }
        # Changing LoRA adapters in place is worthwhile only if some workers stay.
        if kept or version.launch_spec.adapters == wanted.adapters:
            return ModelDiff(version, kept)
    return ModelDiff(None, {})


def same_workers(running: AnyLaunchSpec, wanted: AnyLaunchSpec) -> bool:
    """Whether the two agree in all that a worker cannot change once it has started."""

    def fixed_at_start(launch_spec: AnyLaunchSpec) -> object:
        if isinstance(launch_spec, EncoderLaunchSpec):
            return launch_spec.fingerprints, launch_spec.model, device_identity(launch_spec.plan.device)
        plan, files, draft = launch_spec.plan, launch_spec.files, launch_spec.model.settings.draft_model
        is_sharded = any(len(replica.shards) > 1 for replica in plan.replicas)
        transport = launch_spec.hardware.link_route if is_sharded else "auto"
        drafting = (draft, files.draft_checkpoint) if plan.limits.draft_tokens else None
        spec = replace(plan.spec, loras=())
        read = files.fingerprints, files.checkpoint, files.tokenizer_config
        return read, spec, plan.dtype, plan.limits, transport, drafting

    return fixed_at_start(running) == fixed_at_start(wanted)


def same_replicas(running: AnyLaunchSpec, wanted: AnyLaunchSpec) -> bool:
    """Whether going from one to the other asks nothing of any worker."""

    def held(launch_spec: AnyLaunchSpec) -> object:
        replicas = [(_placement(plan), plan.cache_tokens) for plan in launch_spec.plan.replicas]
        return replicas, launch_spec.adapters

    return same_workers(running, wanted) and held(running) == held(wanted)


def keeps_placement(
    running: AnyLaunchSpec, wanted: AnyModel, hardware: HardwareSettings, devices: Sequence[Device]
) -> bool:
    """Whether nothing has changed that the running plan was made from."""

    def planner_inputs(model: AnyModel, hardware: HardwareSettings) -> object:
        settings = model.settings.model_dump(exclude=_KEYS_CHANGED_IN_PLACE)
        if isinstance(model, EncoderSpec):
            return settings, model
        spec = replace(model.spec, loras=())
        return settings, model.folder, spec, hardware.virtual_gpus, hardware.link_route

    used = {device_identity(shard.device) for replica in running.plan.replicas for shard in replica.shards}
    unchanged = planner_inputs(wanted, hardware) == planner_inputs(running.model, running.hardware)
    return unchanged and used <= set(map(device_identity, devices))


def restarts_workers(running: AnyLaunchSpec, planned: ModelPlan | EncoderPlan) -> bool:
    """Whether a plan alone shows that a running model needs new workers."""

    def fixed_at_start(plan: ModelPlan | EncoderPlan) -> object:
        if isinstance(plan, EncoderPlan):
            return plan.spec
        return replace(plan.spec, loras=()), plan.dtype, plan.limits

    placements = list(map(_placement, running.plan.replicas))
    moves = any(_placement(replica) not in placements for replica in planned.replicas)
    return moves or fixed_at_start(running.plan) != fixed_at_start(planned)


def _placement(plan: ReplicaPlan) -> object:
    return [(device_identity(own.device), own.shard, own.offload) for own in plan.shards], plan.host_cache


def _can_become(replica: Replica[Any], plan: ReplicaPlan) -> bool:
    # A replica that is starting cannot shrink, since it may still allocate its old, larger cache.
    resizable = replica.is_ready or replica.plan.cache_tokens <= plan.cache_tokens
    return resizable and _placement(replica.plan) == _placement(plan)
