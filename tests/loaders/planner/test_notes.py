"""What a plan or an error says about settings from other servers, and about the cards."""

import re

import pytest
from pydantic import ValidationError

from loaders.devices.description import describe_machine
from loaders.devices.device import DeviceError
from loaders.planner.explain.phrases import format_bytes
from tests.support.planning import model, placed, plan_on


@pytest.mark.parametrize(
    ("key", "value", "usual"), [("chunk_size", 262144, 2048), ("max_batch_size", 65536, 128)]
)
def test_a_huge_step_says_what_it_costs_and_what_to_set(key, value, usual):
    huge, default = (
        placed("8xH100", model("104B", gpu_strategy="tensor", **{key: n})) for n in (value, usual)
    )
    (note,) = huge.notes
    (large,), (small,) = huge.replicas, default.replicas
    pairs = zip(large.shards, small.shards, strict=True)
    extra_bytes = max(own.overhead_bytes - other.overhead_bytes for own, other in pairs)
    assert note.startswith(f"{key}: {value} takes {format_bytes(extra_bytes)} more of a device")
    assert f"room for {small.cache_tokens - large.cache_tokens:,} tokens of cache" in note
    assert note.endswith(f"so {key}: {usual} is usually enough.")


def test_a_step_that_costs_little_gets_no_note():
    assert placed("8xH100", model("104B", chunk_size=8192, max_batch_size=1024)).notes == ()


def test_a_count_in_gpus_is_answered_with_the_list():
    advice = "for a count of 4, write gpus: [0, 1, 2, 3]."
    with pytest.raises(DeviceError, match=re.escape(advice)):
        plan_on("4x24", model("7B", gpus=4))
    assert advice in plan_on("8x24", model("13B", gpus=4)).problems[0]
    with pytest.raises(DeviceError) as refusal:
        plan_on("4x24", model("7B", gpus=9))
    assert "count" not in str(refusal.value)


def test_one_limit_in_gpu_split_is_answered_with_a_limit_for_each_card():
    advice = "To allow 6 GiB on each device, write gpu_split: [6, 6, 6, 6]."
    assert advice in plan_on("4x24", model("7B", gpu_split="6GiB")).problems[0]
    assert advice in placed("4x24", model("tiny", gpu_split="6GiB")).notes
    assert plan_on("4x24", model("7B", gpu_split=[6, 6, 6, 6])).fits


def test_the_rope_type_of_an_old_workaround_says_what_to_do():
    with pytest.raises(ValidationError, match="Remove rope_scaling"):
        model("8B", rope_scaling={"type": "extended", "factor": 8.0})


@pytest.mark.parametrize(
    ("card", "is_old"),
    [("Tesla P40", True), ("T4", True), ("V100", True), ("5060 Ti", False), ("4060ti", False)],
)
def test_a_card_without_the_fast_kernels_is_noted(card, is_old):
    notes = placed(card, model("3B")).notes
    assert any("fast kernels and CUDA graphs need Ampere" in note for note in notes) == is_old


@pytest.mark.parametrize(
    ("card", "settings", "reason"),
    [
        ("4090", {"quantization": "fp8", "fp8_activations": True}, None),
        ("3090", {"quantization": "fp8"}, None),
        ("3090", {"quantization": "fp8", "fp8_activations": False}, None),
        ("3090", {"quantization": "fp8", "fp8_activations": True}, "needs Ada"),
        ("4090", {"quantization": "int8", "fp8_activations": True}, "no FP8 weights"),
    ],
)
def test_fp8_activations_that_cannot_apply_are_noted(card, settings, reason):
    notes = [note for note in placed(card, model("3B", **settings)).notes if "fp8_activations" in note]
    assert [reason in note for note in notes] == ([True] if reason else [])


def test_eight_v100s_are_two_nvlink_groups():
    assert [card.nvlink_group for card in describe_machine("6xV100,T4,2xV100")] == [0] * 4 + [
        4,
        4,
        None,
        4,
        4,
    ]
    assert {card.nvlink_group for card in describe_machine("8xH100")} == {0}
    (replica,) = placed("8xV100", model("70B-AWQ", replicas=1)).replicas
    assert replica.tp_size <= 4
