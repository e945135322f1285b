"""Several models on one machine."""

import pytest

from loaders.devices.device import GIB
from tests.support.planning import model, plan_on, replica_devices


def devices_by_model(machine, *models):
    plan = plan_on(machine, *models)
    assert plan.fits, plan.problems
    return [replica_devices(planned) for planned in plan.models]


@pytest.mark.parametrize(
    ("machine", "shapes", "expected"),
    [
        ("2x24", ["3B", "3B"], [[[0]], [[1]]]),
        ("80,24", ["7B", "7B"], [[[0]], [[1]]]),
        ("4x24", ["7B", "3B"], [[[0], [2]], [[1], [3]]]),
        ("3x24", ["3B", "13B"], [[[2]], [[0, 1]]]),
        ("24,8", ["tiny", "7B"], [[[1]], [[0]]]),
        ("2x24", ["tiny", "tiny", "tiny"], [[[0]], [[1]], [[0]]]),
    ],
)
def test_unpinned_models_get_cards_of_their_own_while_there_are_any(machine, shapes, expected):
    assert (
        devices_by_model(machine, *(model(shape, id=f"m{n}") for n, shape in enumerate(shapes))) == expected
    )


def test_an_unpinned_model_makes_way_for_a_pinned_one():
    assert devices_by_model("2x24", model("8B"), model("7B", gpus=[0])) == [[[1]], [[0]]]


def test_a_model_that_needs_a_whole_card_gets_it_from_one_that_can_be_split():
    assert devices_by_model("2x24", model("13B"), model("7B", gpu_strategy="replicas")) == [[[0, 1]], [[0]]]


def test_a_card_that_one_model_cannot_use_goes_to_another():
    plan = plan_on("24,24,3", model("7B", optimize_for="latency", tensor_parallel_size=1), model("tiny"))
    assert [replica_devices(planned) for planned in plan.models] == [[[0]], [[1], [2]]]
    assert "devices 1 and 2 are left to other models" in plan.models[0].reason


def test_two_tensor_splits_share_both_cards_evenly():
    plan = plan_on("2x24", *(model("7B", id=name, gpu_strategy="tensor") for name in "ab"))
    shards = [shard.shard for planned in plan.models for shard in planned.replicas[0].shards]
    assert [plan.models[0].spec.attention.heads(shard).size for shard in shards] == [16] * 4


def test_the_remaining_memory_is_divided_among_the_caches_whose_size_is_not_set():
    plan = plan_on(
        "48",
        model("3B", id="fixed", max_seq_len=4096, cache_size=8192),
        model("3B", id="capped", max_seq_len=4096, max_batch_size=2),
        model("3B", id="first", max_seq_len=4096),
        model("3B", id="second", max_seq_len=4096),
    )
    fixed, capped, first, second = (planned.replicas[0].cache_tokens for planned in plan.models)
    assert (fixed, capped) == (8192, 8192)
    assert first == second > 8192
    assert plan.devices[0].budget_bytes - plan.devices[0].planned_bytes < 0.01 * GIB


def test_a_ceiling_on_one_model_leaves_the_rest_to_the_other():
    plan = plan_on("48", model("3B", id="a", gpu_split=[10]), model("7B"))
    small, large = (planned.replicas[0].shards[0].planned_bytes for planned in plan.models)
    assert 9.9 * GIB < small <= 10 * GIB
    assert large > 37.8 * GIB


def test_unset_contexts_on_one_card_are_lowered_alike_and_others_are_not():
    plan = plan_on(
        "24,24", *(model("3B", id=name, gpus=[card]) for name, card in zip("abc", (0, 0, 1), strict=True))
    )
    first, second, alone = (planned.limits.max_seq_len for planned in plan.models)
    assert 8192 < first == second < alone == 131072


def test_the_largest_reserve_on_a_card_binds_every_model():
    plan = plan_on("48", model("7B"), model("3B", autosplit_reserve=[4096]))
    assert 43.9 * GIB < plan.devices[0].planned_bytes <= 44 * GIB
