"""One model on several devices."""

import pytest
from msgspec.structs import replace

from loaders.devices.description import describe_machine
from loaders.devices.device import GIB
from loaders.models.ffn import MLP
from tests.support.planning import cpus, model, placed, plan_on, replica_devices


def sizes(model_plan, name):
    shards = [plan.shard for plan in model_plan.replicas[0].shards]
    if axis := next((axis for axis in model_plan.spec.axes if axis.name == name), None):
        return [shard.span(axis).size for shard in shards]
    return [getattr(shard, name).size for shard in shards]


@pytest.mark.parametrize(
    ("machine", "shape", "strategy", "replicas"),
    [
        ("24", "7B", "single", [[0]]),
        ("3x24", "7B", "replicas", [[0], [1], [2]]),
        ("4xA10G", "3B", "replicas", [[0], [1], [2], [3]]),
        ("4xA10G", "8B", "replicas", [[0, 1], [2, 3]]),  # One card would hold only 49,664 tokens.
        ("2xA10G", "13B", "tensor", [[0, 1]]),
        ("4xA10G", "13B", "replicas", [[0, 1], [2, 3]]),
        ("5xA10G", "13B", "replicas", [[0, 1, 2], [3, 4]]),
        ("80,24,24", "13B", "replicas", [[0], [1, 2]]),
        ("12,24,12,24", "7B", "replicas", [[0, 2], [1], [3]]),
        ("24,24,12,12", "13B", "replicas", [[0, 2], [1, 3]]),
        ("8xH100", "104B", "replicas", [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_auto_makes_as_many_replicas_as_it_can_and_uses_every_card(machine, shape, strategy, replicas):
    plan = placed(machine, model(shape))
    assert (plan.strategy, replica_devices(plan)) == (strategy, replicas)


def test_auto_joins_cards_on_which_a_copy_fits_but_its_cache_would_be_of_little_use():
    assert replica_devices(placed("4x16", model("7B", gpu_strategy="replicas", max_seq_len=1024))) == [
        [0],
        [1],
        [2],
        [3],
    ]
    assert replica_devices(placed("4x16", model("7B", max_seq_len=1024))) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("objective", ["throughput", "latency"])
def test_auto_takes_a_slow_card_before_it_gives_up_context(objective):
    tight_bytes = plan_on("24", model("8B", cache_size=4096)).devices[0].planned_bytes
    fast, slow = describe_machine(f"2x{tight_bytes / GIB + 0.1:.2f}")
    devices = (fast, replace(slow, memory_bytes_per_s=100e9))
    assert placed(devices[:1], model("8B")).limits.max_seq_len < 8192
    assert placed(devices, model("8B", optimize_for=objective)).limits.max_seq_len > 65536


@pytest.mark.parametrize("machine", ["4xA10G", "4x3090", "8xH100"])
def test_latency_takes_a_tensor_split(machine):
    plan = placed(machine, model("7B", optimize_for="latency"))
    assert (plan.strategy, plan.replicas[0].tp_size) == ("tensor", len(describe_machine(machine)))


def test_latency_takes_replicas_where_the_links_are_too_slow():
    devices = [replace(device, link_latency_s=1e-3) for device in describe_machine("4xA10G")]
    assert replica_devices(placed(devices, model("7B", optimize_for="latency"))) == [[0], [1], [2], [3]]


def test_a_model_that_must_span_slow_links_becomes_a_pipeline():
    devices = [replace(device, link_bytes_per_s=0.4e9) for device in describe_machine("2xA10G")]
    assert placed(devices, model("13B")).strategy == "layers"


def test_cards_that_nvlink_joins_form_a_replica():
    devices = [
        replace(device, nvlink_group=device.index % 2, nvlink_bytes_per_s=56e9)
        for device in describe_machine("4x3090")
    ]
    assert replica_devices(placed(devices, model("13B"))) == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("machine", "shape", "settings", "used", "why"),
    [
        ("24,24,0.2", "13B", {}, [[0, 1]], "device 2 is idle, as a budget of 109 MiB does not cover"),
        ("4090,T4", "7B", {"optimize_for": "latency"}, [[0]], "device 1 is idle, as by the cost model"),
        ("3x24", "7B", {"gpu_strategy": "compact"}, [[0]], "devices 1 and 2 are idle, as the model fits"),
        ("24,8,24", "7B", {"gpu_strategy": "replicas"}, [[0], [2]], "device 1 is idle, as a whole copy"),
        ("5x24", "tiny", {"gpu_strategy": "tensor"}, [[0, 1, 2, 3]], "divides into at most 4 shards"),
        ("3x24", "tiny", {"gpu_strategy": "layers"}, [[0, 1]], "the model has only 2 layers"),
        ("3x24", "7B", {"tensor_parallel_size": 2}, [[0, 1]], "device 2 is idle, as these degrees"),
    ],
)
def test_an_idle_card_is_named_with_its_cause(machine, shape, settings, used, why):
    plan = placed(machine, model(shape, **settings))
    assert replica_devices(plan) == used
    assert why in plan.reason


@pytest.mark.parametrize(
    ("cards", "settings", "degrees"),
    [
        (4, {"tensor_parallel_size": 2}, [(2, 1), (2, 1)]),
        (4, {"pipeline_parallel_size": 2}, [(1, 2), (1, 2)]),
        (4, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, [(2, 2)]),
        (8, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, [(2, 2), (2, 2)]),
        (4, {"tensor_parallel_size": 2, "replicas": 1}, [(2, 2)]),
        (4, {"gpu_strategy": "tensor", "replicas": 2}, [(2, 1), (2, 1)]),
        (6, {"gpu_strategy": "tensor", "pipeline_parallel_size": 2}, [(3, 2)]),
        (6, {"gpu_strategy": "layers", "tensor_parallel_size": 2}, [(2, 3)]),
        (6, {"gpu_strategy": "layers", "pipeline_parallel_size": 3}, [(1, 3), (1, 3)]),
        (4, {"gpu_strategy": "replicas", "replicas": 2}, [(1, 1), (1, 1)]),
        (4, {"gpu_strategy": "replicas", "tensor_parallel_size": 2}, [(2, 1), (2, 1)]),
        (4, {"gpu_strategy": "compact", "tensor_parallel_size": 2}, [(2, 1)]),
    ],
)
def test_fixed_degrees_hold_and_the_planner_chooses_the_rest(cards, settings, degrees):
    plan = placed(f"{cards}x24", model("7B", **settings))
    assert [(replica.tp_size, replica.pp_size) for replica in plan.replicas] == degrees


def test_compact_takes_the_fewest_cards_that_fit():
    assert replica_devices(placed("8,24,8,24", model("13B", gpu_strategy="compact"))) == [[1, 3]]
    assert replica_devices(placed("24,48,24", model("13B", gpu_strategy="compact"))) == [[1]]


def test_a_strategy_on_one_device_is_single_and_says_so():
    plan = placed("24,24", model("7B", gpu_strategy="tensor", gpus=[1]))
    assert (plan.strategy, replica_devices(plan)) == ("single", [[1]])
    assert "The tensor strategy has no effect on one device." in plan.notes


def test_ranks_follow_the_order_of_gpus():
    assert replica_devices(placed("3x24", model("7B", gpu_strategy="layers", gpus=[2, 0, 1]))) == [[2, 0, 1]]


@pytest.mark.parametrize(
    ("cards", "heads"), [(2, [20, 20]), (3, [14, 13, 13]), (5, [8] * 5), (7, [6, 6, 6, 6, 6, 5, 5])]
)
def test_forty_heads_divide_over_any_number_of_cards(cards, heads):
    plan = placed(f"{cards}x24", model("13B", gpu_strategy="tensor"))
    assert sorted(sizes(plan, "heads"), reverse=True) == heads


def test_equal_cards_get_equal_shards():
    plan = placed("4xA10G", model("13B", gpu_strategy="tensor"))
    assert (sizes(plan, "intermediate"), sizes(plan, "vocab")) == ([3456] * 4, [8000] * 4)


def test_more_cards_than_kv_heads_replicate_them():
    tiny = model("tiny", gpu_strategy="tensor")
    mixer = replace(tiny.spec.attention, num_heads=9, num_kv_heads=3)
    three_kv_heads = replace(tiny, spec=tiny.spec.map_layers(lambda layer: replace(layer, mixer=mixer)))
    plan = placed(cpus(1, 1, 1, 1), three_kv_heads)
    assert sizes(plan, "heads") == [2, 1, 3, 3]
    assert [mixer.kv_heads(shard.shard).start for shard in plan.replicas[0].shards] == [0, 0, 1, 2]
    assert any("hold the same cache" in note for note in plan.notes)


@pytest.mark.parametrize(("strategy", "span"), [("tensor", "heads"), ("layers", "layers")])
def test_shards_follow_each_cards_budget(strategy, span):
    large, small = sizes(placed("24,11", model("13B", gpu_strategy=strategy)), span)
    assert 27 <= large <= 29
    assert large + small == 40


@pytest.mark.parametrize(
    ("machine", "shape"), [("24,11", "13B"), ("24,8", "13B"), ("3x10", "8B"), ("16,6,5", "8B")]
)
def test_an_uneven_tensor_split_leaves_little_memory_unused(machine, shape):
    """Heads alone cannot do this: 8 KV heads on three like cards would leave a third of one card's cache."""
    plan = plan_on(machine, model(shape, gpu_strategy="tensor"))
    assert all(device.planned_bytes for device in plan.devices)
    assert max(device.budget_bytes - device.planned_bytes for device in plan.devices) < 0.4 * GIB


def test_shards_stay_in_proportion_once_the_cache_is_ample():
    channels = sizes(placed("3xH100", model("8B", gpu_strategy="tensor")), "intermediate")
    assert max(channels) - min(channels) <= 64


def test_the_ends_of_a_pipeline_take_fewer_layers_for_embedding_and_lm_head():
    first, *middle, last = sizes(placed("4x8", model("8B", gpu_strategy="layers")), "layers")
    assert max(first, last) < min(middle)


def test_a_card_too_small_for_the_lm_head_goes_to_the_middle_of_a_pipeline():
    """The last card has room for a layer, but not for a layer and the LM head."""
    assert replica_devices(placed(cpus(24, 23, 2), model("8B", pipeline_parallel_size=3))) == [[0, 2, 1]]


@pytest.mark.parametrize(
    ("machine", "shape", "quantization", "experts", "channels"),
    [
        ("2xH100", "8x7B", "none", [8] * 2, [7168] * 2),
        ("2xH100", "qwen-35B-A3B", "int4", [256] * 2, [256] * 2),
        ("8xH100", "qwen-35B-A3B", "none", [32] * 8, [512] * 8),  # 64 channels would not fill a tile
        ("4xH100", "gemma-26B-A4B", "none", [128] * 4, [192, 192, 192, 128]),
        ("4xH100", "gemma-26B-A4B", "int4", [32] * 4, [704] * 4),  # 192 channels would be padded to 256
    ],
)
def test_experts_are_split_by_channel_unless_that_wastes_tiles(
    machine, shape, quantization, experts, channels
):
    plan = placed(machine, model(shape, gpu_strategy="tensor", quantization=quantization))
    assert (sizes(plan, "experts"), sizes(plan, "expert_intermediate")) == (experts, channels)


def test_each_kind_of_head_is_split_on_its_own():
    plan = placed("8xH100", model("qwen-27B", gpu_strategy="tensor"))
    assert (sizes(plan, "heads"), sizes(plan, "linear_heads")) == ([3] * 8, [2] * 8)
    problem = plan_on("20xH100", model("qwen-27B", tensor_parallel_size=20)).problems[0]
    assert "its 16 heads make at most 16 shards" in problem


def test_stages_are_balanced_by_their_layers_bytes():
    main = model("8B", gpu_strategy="layers")
    wide = replace(main.spec.layers[0], ffn=MLP(4 * 14336))
    spec = replace(main.spec, layers=(wide,) * 8 + main.spec.layers[8:])
    plan = plan_on("2x24", replace(main, spec=spec))
    assert sizes(plan.models[0], "layers") == [12, 20]
    assert max(device.budget_bytes - device.planned_bytes for device in plan.devices) < 1.5 * GIB


def test_layers_that_share_a_kv_cache_stay_in_one_stage():
    main = model("8B", gpu_strategy="layers")
    reader = replace(main.spec.layers[0], mixer=replace(main.spec.attention, kv_source_layer=2))
    sharing = replace(main, spec=replace(main.spec, layers=main.spec.layers[:3] + (reader,) * 29))
    plan = placed("4x24", sharing)
    assert sizes(plan, "layers") == [1, 1, 30]
    assert "idle, as layers that share a KV cache" in plan.reason
    four_stages = replace(sharing, settings=sharing.settings.model_copy(update={"pipeline_parallel_size": 4}))
    assert "which allows 3 stages" in plan_on("4x24", four_stages).problems[0]
