"""The bytes and operations that counted steps must have taken, and what the cards could do."""

from collections.abc import Sequence
from typing import NamedTuple

from backends.bottleneck.counters import Work
from loaders.devices.cards import identify_card
from loaders.devices.device import TYPICAL_MEMORY_BYTES_PER_S, Device
from loaders.planning.cost import slowest_link
from loaders.planning.memory import cache_bytes_per_token, element_bytes, weights_bytes
from loaders.planning.plan import ModelPlan, Shard


class Effort(NamedTuple):
    weight_bytes: float
    cache_bytes: float
    flops: float


def effort_of(plan: ModelPlan, shard: Shard, work: Work) -> Effort:
    """Of the model itself, without its draft and adapters. `work` has at least one step."""
    model, layers = plan.architecture, shard.layers
    is_last = layers.stop == model.layers
    table = shard.vocabulary.size * model.hidden_size
    attention = 2 * (shard.heads.size + shard.kv_heads.size) * model.head_size * model.hidden_size
    expert = 3 * shard.mlp_channels.size * model.hidden_size
    held, chosen = (model.experts.count, model.experts.per_token) if model.experts else (1, 1)
    touched = held * (1 - (1 - chosen / held) ** (work.rows / work.steps))  # if rows choose evenly

    table_bytes = table * element_bytes(plan.dtype)
    has_own_embedding = layers.start == 0 and not (is_last and model.tied_embeddings)
    layer_bytes = weights_bytes(model, shard, plan.dtype) - (has_own_embedding + is_last) * table_bytes
    step_bytes = layer_bytes * (attention + touched * expert) / (attention + held * expert)

    windowed = sum(layers.start <= layer < layers.stop for layer in model.windowed_layers) / layers.size
    in_window = min(1, model.window_tokens * work.rows / max(work.attended_pairs, 1))
    seen_share = 1 - windowed * (1 - in_window)
    layer_flops = 2.0 * work.rows * (attention + chosen * expert)
    layer_flops += 4 * work.attended_pairs * seen_share * shard.heads.size * model.head_size
    return Effort(
        work.steps * (step_bytes + is_last * table_bytes),
        work.context_tokens * seen_share * cache_bytes_per_token(model, shard, plan.dtype),
        layers.size * layer_flops + is_last * 2 * work.logit_rows * table,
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
    plan: ModelPlan, devices: Sequence[Device], transfers: int, pieces: int, work: Work
) -> float:
    """By the planner's cost model. A step makes `transfers`, each of 1/`pieces` of its hidden states."""
    hidden_bytes = work.rows / work.steps * plan.architecture.hidden_size * element_bytes(plan.dtype)
    return work.steps * transfers * slowest_link(devices).transfer_s(hidden_bytes / pieces)
