"""The bytes and operations that counted steps must have taken, and what the cards could do."""

from collections.abc import Sequence
from typing import NamedTuple

from backends.protocol.counters import StepCounters
from loaders.devices.cards import identify_card
from loaders.devices.device import TYPICAL_MEMORY_BYTES_PER_S, Device
from loaders.models.shard import Shard
from loaders.planner.cost import slowest_link
from loaders.planner.memory import cache_bytes_per_token, element_bytes, weights_bytes
from loaders.planner.plan import ModelPlan


class Effort(NamedTuple):
    weight_bytes: float
    cache_bytes: float
    flops: float


def effort_of(plan: ModelPlan, shard: Shard, work: StepCounters) -> Effort:
    """Of the model itself, without its draft and adapters. `work` has at least one step."""
    model, layers = plan.spec, shard.layers
    is_last = layers.stop == model.num_layers
    table = shard.vocab.size * model.hidden_size
    attention = 2 * (shard.heads.size + shard.kv_heads.size) * model.head_dim * model.hidden_size
    expert = 3 * shard.intermediate.size * model.hidden_size
    held, chosen = (model.experts.num_experts, model.experts.top_k) if model.experts else (1, 1)
    touched = held * (1 - (1 - chosen / held) ** (work.tokens / work.steps))  # if rows choose evenly

    table_bytes = table * element_bytes(plan.dtype)
    has_own_embedding = layers.start == 0 and not (is_last and model.tie_word_embeddings)
    layer_bytes = weights_bytes(model, shard, plan.dtype) - (has_own_embedding + is_last) * table_bytes
    step_bytes = layer_bytes * (attention + touched * expert) / (attention + held * expert)

    windowed = sum(layers.start <= layer < layers.stop for layer in model.sliding_layers) / layers.size
    in_window = min(1, model.sliding_window * work.tokens / max(work.attention_pairs, 1))
    seen_share = 1 - windowed * (1 - in_window)
    layer_flops = 2.0 * work.tokens * (attention + chosen * expert)
    layer_flops += 4 * work.attention_pairs * seen_share * shard.heads.size * model.head_dim
    return Effort(
        work.steps * (step_bytes + is_last * table_bytes),
        work.context_tokens * seen_share * cache_bytes_per_token(model, shard, plan.dtype),
        layers.size * layer_flops + is_last * 2 * work.logit_tokens * table,
    )


def peak_bytes_per_s(device: Device) -> float | None:
    is_assumed = device.memory_bytes_per_s == TYPICAL_MEMORY_BYTES_PER_S
    return None if device.kind == "cpu" or device.virtual or is_assumed else device.memory_bytes_per_s


def peak_flops_per_s(device: Device) -> float | None:
    if not peak_bytes_per_s(device):  # a part of a card has the whole card's name
        return None
    card = identify_card(device.name)
    return card.tflops * 1e12 if card and card.tflops else None


def estimate_link_s(
    plan: ModelPlan, devices: Sequence[Device], transfers: int, pieces: int, work: StepCounters
) -> float:
    """By the planner's cost model. A step makes `transfers`, each of 1/`pieces` of its hidden states."""
    hidden_bytes = work.tokens / work.steps * plan.spec.hidden_size * element_bytes(plan.dtype)
    return work.steps * transfers * slowest_link(devices).transfer_s(hidden_bytes / pieces)
