"""Which differences running workers can take up, and which need new ones."""

from msgspec.structs import replace

from backends.launch import Blueprint
from backends.replica import Replica
from loaders.model.architecture import Architecture
from loaders.planning.plan import ReplicaPlan, identity


def without_adapters(architecture: Architecture) -> Architecture:
    return replace(architecture, adapters=())


def same_workers(running: Blueprint, wanted: Blueprint) -> bool:
    def basis(blueprint: Blueprint) -> object:
        plan, draft = blueprint.plan, blueprint.settings.draft_model
        split = any(len(replica.shards) > 1 for replica in plan.replicas)
        route = blueprint.hardware.link_route if split else "auto"
        drafting = (draft, blueprint.draft_checkpoint) if draft.guessed_tokens else None
        bare = without_adapters(plan.architecture)
        return blueprint.fingerprints, blueprint.checkpoint, bare, plan.dtype, plan.limits, route, drafting

    return basis(running) == basis(wanted)


def same_adapters(running: Blueprint, wanted: Blueprint) -> bool:
    return running.plan.architecture.adapters == wanted.plan.architecture.adapters


def can_become(replica: Replica, plan: ReplicaPlan) -> bool:
    def layout(plan: ReplicaPlan) -> object:
        return [(identity(shard.device), shard.shard) for shard in plan.shards]

    # One that is restarting may be about to take all that its old plan allows.
    resizable = replica.up or replica.plan.cache_tokens <= plan.cache_tokens
    return resizable and layout(replica.plan) == layout(plan)
