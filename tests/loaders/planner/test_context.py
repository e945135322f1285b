"""A default context comes before replicas, and the plan says how to get a longer one."""

import random
import re
from collections import Counter

import pytest
from msgspec.structs import replace

from loaders.devices.description import describe_machine
from loaders.devices.device import GIB, MIB
from loaders.planner.request import derive_demand
from loaders.planner.solve import solve
from tests.support.planning import SHAPES, model, placed, plan_on, replica_devices, request_for

LONG = 65536
CARDS = ("T4", "3060", "5060 Ti", "A10G", "3090", "5090", "A6000", "V100", "A100-40GB", "H100")


@pytest.mark.parametrize("objective", ["throughput", "latency"])
@pytest.mark.parametrize(("shape", "context"), [("qwen-32B-AWQ", 40960), ("70B-AWQ", 131072)])
def test_four_a10gs_give_the_whole_context(shape, context, objective):
    plan = placed("4xA10G", model(shape, optimize_for=objective))
    assert (plan.limits.max_seq_len, plan.notes) == (context, ())


@pytest.mark.parametrize(("shape", "by_default", "when_short"), [("qwen-32B-AWQ", 2, 4), ("70B-AWQ", 1, 2)])
def test_only_the_replicas_that_are_in_the_way_are_given_up(shape, by_default, when_short):
    plan = placed("4xA10G", model(shape))
    assert len(plan.replicas) == by_default
    assert "no room for one more copy with a context of" in plan.reason
    assert len(placed("4xA10G", model(shape, max_seq_len=8192)).replicas) == when_short


@pytest.mark.parametrize(
    ("shape", "billions"), [("qwen-32B-AWQ", 32.8), ("70B-AWQ", 70.6), ("qwen-30B-A3B", 30.5)]
)
def test_the_shapes_have_the_published_numbers_of_parameters(shape, billions):
    resolved = model(shape)
    floats = replace(resolved.spec.map_layers(lambda layer: replace(layer, formats=())), formats=())
    weights_bytes = placed("B200", replace(resolved, spec=floats)).replicas[0].shards[0].weights_bytes
    assert round(weights_bytes / 2e9, 1) == billions


def test_a_spare_card_lengthens_a_context_before_it_holds_another_replica():
    large, small = plan_on("4xA10G", model("70B-AWQ"), model("7B")).models
    assert large.limits.max_seq_len >= LONG
    assert len(small.replicas) == 1


def advice_of(plan):
    (note,) = (note for note in plan.notes if note.startswith("For a longer context"))
    step, tokens, price = re.fullmatch(r"For .*?, (.*)\. That gives ([\d,]+) tokens(.*)\.", note).groups()
    return step, int(tokens.replace(",", "")), price


@pytest.mark.parametrize(
    ("machine", "shape", "settings", "step", "changed", "price"),
    [
        ("A10G", "8B", {}, "set cache_mode: Q8", {"cache_mode": "Q8"}, ""),
        ("A10G", "8B", {"cache_size": 4096}, "remove cache_size", {"cache_size": None}, ""),
        ("A10G", "8B", {"chunk_size": 32768}, "set chunk_size: 2048", {"chunk_size": 2048}, ""),
        ("2xA10G", "8B", {"gpus": [0]}, "remove gpus", {"gpus": None}, ""),
        ("18", "8B", {"cache_mode": "Q8"}, "set quantization: int8", {"quantization": "int8"}, ""),
        (
            "2x28",
            "8B",
            {},
            "set max_seq_len: 131072",
            {"max_seq_len": 131072},
            ", with 1 replica instead of 2",
        ),
        (
            "2xA10G",
            "8B",
            {"gpu_strategy": "replicas"},
            "set gpu_strategy: auto",
            {"gpu_strategy": "auto"},
            ", with 1 replica instead of 2",
        ),
        (
            "2x3090",
            "gemma-31B",
            {"quantization": "int4"},
            "set max_seq_len: 262144",
            {"max_seq_len": 262144},
            ", with fewer sequences at once",
        ),
    ],
)
def test_a_lowered_context_names_a_change_and_what_it_gives(machine, shape, settings, step, changed, price):
    before, after = (placed(machine, model(shape, **own)) for own in (settings, settings | changed))
    assert after.limits.max_seq_len > before.limits.max_seq_len
    assert advice_of(before) == (step, after.limits.max_seq_len, price)


def test_another_card_is_named_when_no_setting_helps():
    resolved = model("70B-AWQ", cache_mode="Q8")
    longer = placed("3xA10G", resolved).limits.max_seq_len
    assert advice_of(placed("2xA10G", resolved)) == ("add 1 device like device 0 (A10G)", longer, "")


def test_the_change_is_not_one_that_takes_another_models_context():
    first, _ = plan_on("24", model("3B", id="a"), model("3B", id="b")).models
    assert not advice_of(first)[0].startswith("set max_seq_len")


def test_a_running_model_is_told_when_loading_it_again_would_lengthen_it():
    together = plan_on("24", model("3B", id="a"), model("3B", id="b"))
    (alone,) = plan_on("24", model("3B", id="a"), running=together).models
    assert advice_of(alone) == ("unload the model and load it again", 131072, "")


def test_each_remedy_gives_the_context_that_results():
    def context(machine, **settings):
        return placed(machine, model("8B", **settings)).limits.max_seq_len

    assert plan_on("3060", model("8B")).problems[1:] == (
        f"It fits if you add 1 device like device 0 (RTX 3060). That gives a context of "
        f"{context('2x3060'):,} tokens.",
        f"It fits if you set quantization: int8. That gives a context of "
        f"{context('3060', quantization='int8'):,} tokens.",
    )


def test_a_mixture_of_experts_is_not_split_over_pcie_for_latency():
    """A token reads 8 of 128 experts, so the all-reduces would take longer than the split saves."""
    sparse = model("qwen-30B-A3B", quantization="int4", optimize_for="latency")
    assert replica_devices(placed("4x3090", sparse)) == [[0], [1], [2], [3]]
    assert placed("4x3090", model("qwen-32B-AWQ", optimize_for="latency")).strategy == "tensor"


def test_a_much_slower_card_joins_a_replica_only_for_its_memory():
    plan = placed("2x3090,3060", model("qwen-30B-A3B", quantization="int4"))
    assert replica_devices(plan) == [[0], [1]]
    assert "a split would run at the pace of its slowest card" in plan.reason
    assert replica_devices(placed("3090,3060", model("qwen-32B-AWQ"))) == [[0, 1]]


@pytest.mark.parametrize("settings", [{}, {"max_seq_len": 8192}])
def test_a_small_model_takes_the_small_card(settings):
    models = model("qwen-30B-A3B", quantization="int4"), model("8B", quantization="int4", **settings)
    assert list(map(replica_devices, plan_on("2x3090,3060", *models).models)) == [[[0], [1]], [[2]]]


def test_a_small_model_keeps_its_card_if_the_idle_one_would_cost_most_of_its_context():
    models = model("qwen-30B-A3B", quantization="int4"), model("8B", quantization="int4")
    assert plan_on("2x3090,3070", *models).models[1].limits.max_seq_len >= LONG


def tight_case(rng):
    """Returns a model, cards that hold its weights and about a long context or less, and a further card."""
    resolved = model(rng.choice([shape for shape in SHAPES if shape != "tiny"]))
    if not resolved.spec.layers[0].formats and rng.random() < 0.5:
        resolved = replace(resolved, settings=resolved.settings.model_copy(update={"quantization": "int4"}))
    kinds = rng.sample(CARDS, rng.choice([1, 1, 2, 3]))
    cards = describe_machine(",".join([*rng.choices(kinds, k=rng.randint(1, 5)), rng.choice(CARDS)]))
    demand = derive_demand(resolved, request_for(cards)).with_context(LONG)
    cache_bytes = demand.cache_cost.bytes_for(demand.limits, demand.context_tokens)
    needed_bytes = demand.weights_bytes + rng.uniform(0, 1.5) * cache_bytes
    scale = needed_bytes / sum(card.free_bytes for card in cards[:-1])
    *devices, extra = (with_memory(card, int(scale * card.free_bytes + 1.5 * GIB)) for card in cards)
    return resolved, devices, extra


def with_memory(device, num_bytes):
    return replace(device, total_bytes=num_bytes, free_bytes=num_bytes)


def contexts_after_upgrades(seed):
    """Returns the default context, and what it is with one more card and with more memory on one card."""
    rng = random.Random(seed)
    resolved, devices, extra = tight_case(rng)
    larger, index = list(devices), rng.randrange(len(devices))
    larger[index] = with_memory(
        larger[index], larger[index].free_bytes + rng.choice([32, 256, 1024, 8192]) * MIB
    )
    machines = devices, [*devices, extra], larger
    return [solve(request_for(own, resolved)).contexts.get(resolved.id, 0) for own in machines]


def test_a_further_card_or_more_memory_never_shortens_a_default_context():
    seen = Counter()
    for seed in (*range(50), 611, 1075, 1177, 1190):  # The last four have tensor splits that barely fit.
        before, *upgraded = contexts_after_upgrades(seed)
        assert min(upgraded) >= min(before, LONG), seed
        seen.update(lengthened=0 < before < min(max(upgraded), LONG), long=before >= LONG)
    assert seen["lengthened"] >= 15 and seen["long"] >= 5
