"""A plan as JSON, whose fields are a public interface. The text in `report.py` shows the same figures."""

from collections.abc import Sequence
from typing import Any

from loaders.models.mixers import LinearAttention
from loaders.models.quantization_config import weight_kinds
from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.planner.budget import required_host_bytes
from loaders.planner.explain.phrases import format_devices
from loaders.planner.memory import CacheCost, Footprint
from loaders.planner.plan import (
    BLOCK_TOKENS,
    HOST_INDEX,
    DevicePlan,
    EncoderPlan,
    ModelPlan,
    Plan,
    ReplicaPlan,
    ShardPlan,
)
from loaders.planner.request import main_ffn_axis
from loaders.settings.model import EMBEDDING_KEY, TASK_NOUNS


def plan_json(plan: Plan) -> dict[str, Any]:
    encoders = {encoder.spec.key: encoder for encoder in plan.encoders}
    embedding = encoders.pop(EMBEDDING_KEY, None)
    return {
        "fits": plan.fits,
        "devices": [_device_json(device) for device in plan.devices],
        "host": _host_json(plan),
        "models": [*map(model_plan_json, plan.models), *map(encoder_plan_json, encoders.values())],
        "problems": list(plan.problems),
        "embedding": _encoder_summary(embedding) if embedding else None,
    }


def turns_json(plans: Sequence[Plan]) -> dict[str, Any]:
    """The top level describes the first turn, except that `fits` and `problems` cover all turns."""
    return plan_json(plans[0]) | {
        "fits": all(plan.fits for plan in plans),
        "problems": [problem for plan in plans for problem in plan.problems],
        "further_turns": [plan_json(plan) for plan in plans[1:]],
    }


def model_plan_json(model: ModelPlan) -> dict[str, Any]:
    spec, footprint = model.spec, Footprint(model.spec, model.dtype)
    return {
        "id": model.id,
        "task": "generate",
        "strategy": model.strategy,
        "reason": model.reason,
        "notes": list(model.notes),
        "dtype": model.dtype,
        "quantization": quantization_name(spec),
        "cache_mode": spec.cache_format,
        "max_seq_len": model.limits.max_seq_len,
        "max_batch_size": model.limits.max_batch_size,
        "chunk_size": model.limits.chunk_size,
        "draft_tokens": model.limits.draft_tokens,
        "window_tokens": model.limits.window_tokens,
        "state_slots": model.limits.state_slots,
        "mtp": spec.mtp is not None,
        "draft": _draft_json(model, footprint),
        "adapters": [
            {
                "name": adapter.name,
                "scaling": adapter.scaling,
                "active": adapter.active,
                "rank": max(map(max, adapter.ranks.values()), default=0),
            }
            for adapter in spec.loras
        ],
        "adapter_bytes": max_lora_bytes(model, footprint),
        "replicas": [
            {
                "cache_tokens": replica.cache_tokens,
                "host_cache_tokens": replica.host_cache.blocks * BLOCK_TOKENS,
                "host_state_slots": replica.host_cache.state_slots,
                "tensor_parallel_size": replica.tp_size,
                "pipeline_parallel_size": replica.pp_size,
                "shards": [_shard_json(model, footprint, replica, shard) for shard in replica.shards],
            }
            for replica in model.replicas
        ],
    }


def encoder_plan_json(plan: EncoderPlan) -> dict[str, Any]:
    """It has those fields of a language model's plan that apply to an encoder."""
    summary, ((shard,),) = _encoder_summary(plan), (replica.shards for replica in plan.replicas)
    sizes = {"weights_bytes": shard.weights_bytes, "cache_bytes": 0, "overhead_bytes": shard.overhead_bytes}
    sizes["host_bytes"] = 0
    degrees = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1}
    return summary | {
        "strategy": "single",
        "reason": f"It is {TASK_NOUNS[plan.spec.task]}, and runs in one worker on {encoder_place(plan)}.",
        "notes": list(plan.spec.notes),
        "dtype": plan.spec.dtype,
        "max_seq_len": plan.spec.max_tokens,
        "replicas": [{"cache_tokens": 0, **degrees, "shards": [{"device": summary["device"], **sizes}]}],
    }


def quantization_name(spec: ModelSpec) -> str | None:
    return "+".join(sorted(weight_kinds(spec))) or None


def _draft_json(model: ModelPlan, footprint: Footprint) -> dict[str, Any] | None:
    if (draft := model.spec.draft) is None:
        return None
    return {
        "quantization": quantization_name(draft),
        "cache_mode": draft.cache_format,
        "weights_bytes": footprint.draft_weights_bytes,
        "cache_bytes_per_token": footprint.draft_token_bytes,
        "devices": leader_devices(model),
    }


def _encoder_summary(plan: EncoderPlan) -> dict[str, Any]:
    return {
        "id": plan.id,
        "task": plan.spec.task,
        "device": None if plan.device.index == HOST_INDEX else plan.device.index,
        "weights_bytes": plan.spec.weights_bytes,
        "planned_bytes": plan.planned_bytes,
    }


def _device_json(plan: DevicePlan) -> dict[str, Any]:
    device = plan.device
    return {
        "index": device.index,
        "name": device.name,
        "kind": device.kind,
        "uuid": device.uuid,
        "virtual": device.virtual,
        "total_bytes": device.total_bytes,
        "free_bytes": device.free_bytes,
        "budget_bytes": plan.budget_bytes,
        "planned_bytes": plan.planned_bytes,
    }


def _host_json(plan: Plan) -> dict[str, Any]:
    memory = plan.host.memory
    return {
        "total_bytes": memory and memory.total_bytes,
        "free_bytes": memory and memory.free_bytes,
        "budget_bytes": memory and plan.host.budget_bytes,
        "planned_bytes": plan.host_bytes,
        "required_bytes": required_ram_bytes(plan),
    }


def required_ram_bytes(plan: Plan) -> int:
    return required_host_bytes(plan.host_bytes, [entry.device for entry in plan.devices])


def _shard_json(
    model: ModelPlan, footprint: Footprint, replica: ReplicaPlan, plan: ShardPlan
) -> dict[str, Any]:
    spans = shard_spans(model.spec, plan.shard) | {"vocabulary": plan.shard.vocab}
    window_bytes, state_bytes = pool_bytes(model, footprint.cache_cost(plan.shard), replica.cache_tokens)
    return {
        "device": plan.device.index,
        **{name: span and [span.start, span.stop] for name, span in spans.items()},
        "weights_bytes": plan.weights_bytes,
        "cache_bytes": plan.cache_bytes,
        "window_bytes": window_bytes,
        "state_bytes": state_bytes,
        "overhead_bytes": plan.overhead_bytes,
        "host_bytes": plan.host_bytes,
        "host_cache_bytes": plan.host_cache_bytes,
        "offloaded_layers": list(plan.offload.layers),
        "expert_slots": plan.offload.expert_slots,
        "expert_cache_bytes": plan.expert_cache_bytes,
    }


def shard_spans(spec: ModelSpec, shard: Shard) -> dict[str, Span | None]:
    """A span is None if the model has nothing of the kind."""
    by_name = {axis.name: shard.span(axis) for axis in spec.axes}
    mixers = (layer.mixer for layer in spec.layers)
    return {
        "layers": shard.layers,
        "heads": spec.attention.heads(shard),
        "kv_heads": spec.attention.kv_heads(shard),
        "linear_heads": next(
            (own.key_heads(shard) for own in mixers if isinstance(own, LinearAttention)), None
        ),
        "experts": by_name.get("experts"),
        "mlp_channels": shard.span(main_ffn_axis(spec)),
    }


def pool_bytes(model: ModelPlan, cost: CacheCost, cache_tokens: int) -> tuple[int, int]:
    """Returns the bytes of the window pool and of the state slots."""
    limits = model.limits
    window_bytes = min(cache_tokens, limits.window_tokens) * cost.window_token_bytes
    return window_bytes, limits.state_slots * cost.slot_bytes


def leader_devices(model: ModelPlan) -> list[int]:
    return [replica.shards[replica.leader_rank].device.index for replica in model.replicas]


def max_lora_bytes(model: ModelPlan, footprint: Footprint) -> int:
    """The most that the LoRA adapters take in any one replica."""
    return max(sum(footprint.lora_bytes(plan.shard) for plan in own.shards) for own in model.replicas)


def encoder_place(plan: EncoderPlan) -> str:
    return "the host" if plan.device.index == HOST_INDEX else format_devices([plan.device.index])
