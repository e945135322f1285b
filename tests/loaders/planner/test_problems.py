"""What the planner says when a model does not fit."""

import re

import pytest
from msgspec.structs import replace

from loaders.devices.description import describe_machine
from loaders.devices.device import GIB
from tests.support.planning import cpus, model, plan_on, remedy_steps


def problems(machine, *models):
    plan = plan_on(machine, *models)
    assert not plan.fits
    return plan.problems


def test_the_shortfall_is_what_would_make_it_fit():
    shortage, *_ = problems("20", model("13B", max_seq_len=4096))
    missing_gib = float(re.match(r"13B is ([\d.]+) GiB short", shortage)[1])
    assert "24.24 GiB of weights" in shortage
    assert "of cache for 4,096 tokens" in shortage
    assert plan_on(f"{20 + missing_gib + 0.01:.2f}", model("13B", max_seq_len=4096)).fits
    assert not plan_on(f"{20 + missing_gib - 0.01:.2f}", model("13B", max_seq_len=4096)).fits


def test_each_card_counts_for_itself_and_not_toward_a_sum():
    shortage, *_ = problems("24,8", model("7B", replicas=2))
    assert "with too little of it on device 1" in shortage


def test_the_suggested_context_is_the_longest_that_fits():
    text = " ".join(problems("A10G", model("8B", max_seq_len=131072)))
    tokens = int(re.search(r"It fits if you set max_seq_len: (\d+)\.", text)[1])
    assert plan_on("A10G", model("8B", max_seq_len=tokens)).fits
    assert not plan_on("A10G", model("8B", max_seq_len=tokens + 256)).fits


def test_a_gpu_split_of_device_numbers_points_to_gpus():
    shortage, *remedies = problems("3x24", model("7B", gpu_split=[0, 1, 2]))
    assert "gpu_split is in GiB, not device numbers: to choose devices, write gpus: [0, 1, 2]." in shortage
    assert remedy_steps(remedies) == ["remove gpu_split and set gpus: [0, 1, 2]"]
    assert "device numbers" not in problems("2x24", model("7B", gpu_split=[4, 6]))[0]


@pytest.mark.parametrize(
    ("machine", "shape", "settings", "remedy"),
    [
        ("A10G", "13B", {}, "add 1 device like device 0 (A10G)"),
        ("H100", "104B", {}, "add 2 devices like device 0 (H100)"),
        ("2x24", "13B", {"gpus": [0]}, "remove gpus"),
        ("2x24", "13B", {"gpu_strategy": "replicas"}, "set gpu_strategy: auto"),
        ("2x24", "13B", {"replicas": 2}, "remove replicas"),
        ("24", "7B", {"gpu_memory_utilization": 0.5}, "remove gpu_memory_utilization"),
        ("24", "7B", {"autosplit_reserve": [12000]}, "remove autosplit_reserve"),
        ("24", "7B", {"dtype": "float32"}, "set dtype: auto"),
        ("24", "7B", {"chunk_size": 2**20}, "set chunk_size: 512 and max_batch_size: 16"),
        ("24", "8B", {"dtype": "float32", "max_seq_len": 131072}, "set dtype: auto and remove max_seq_len"),
        ("24", "13B", {"gpus": [0]}, "add 1 device like device 0 (24 GiB card) and remove gpus"),
    ],
)
def test_the_remedy_that_fits_is_listed(machine, shape, settings, remedy):
    assert remedy in remedy_steps(problems(machine, model(shape, **settings)))


def test_a_cpu_needs_bfloat16_only_for_a_checkpoint_that_is_wider():
    machine, narrow = cpus(10, virtual=False), model("3B")
    assert plan_on(machine, narrow).fits
    wide = replace(narrow, spec=replace(narrow.spec, checkpoint_dtype="float32"))
    assert "set dtype: bfloat16" in remedy_steps(problems(machine, wide))


def test_a_change_that_would_not_be_enough_is_not_listed():
    _, *remedies = problems("A10G", model("13B", max_seq_len=4096, gpu_memory_utilization=0.9))
    assert remedies == [
        "It fits if you add 1 device like device 0 (A10G). That gives a context of 4,096 tokens.",
        "It fits if you set quantization: int8. That gives a context of 4,096 tokens.",
    ]


def test_memory_that_other_programs_hold_is_named():
    busy = replace(describe_machine("24")[0], free_bytes=10 * GIB)
    shortage, *remedies = problems([busy], model("7B"))
    assert "14.00 GiB of device 0 (24 GiB card) is already in use." in shortage
    assert "stop what else runs on device 0" in remedy_steps(remedies)


@pytest.mark.parametrize(
    ("machine", "settings", "obstacle"),
    [
        ("2x24", {"tensor_parallel_size": 2, "replicas": 2}, "it needs 4 devices, and it may use 2"),
        ("8x24", {"tensor_parallel_size": 5}, "its 4 heads make at most 4 shards"),
        ("8x24", {"pipeline_parallel_size": 3}, "it has 2 layers"),
        ("24", {"gpu_split": [0, 20]}, "leave it no device. gpu_split has 2 entries for 1 device"),
    ],
)
def test_settings_that_no_memory_could_satisfy(machine, settings, obstacle):
    assert obstacle in problems(machine, model("tiny", **settings))[0]


def test_the_models_that_fit_are_still_shown():
    plan = plan_on("24", model("3B"), model("104B"))
    assert [planned.id for planned in plan.models] == ["3B"]
    assert plan.problems[0].startswith("104B is ")
    assert remedy_steps(plan.problems)[-1] == "leave out 104B"


def test_the_remedy_may_lie_with_the_other_model():
    shortage, *remedies = problems("32", model("7B", cache_size=32768), model("3B"))
    assert "Other models leave it" in shortage
    assert any(re.fullmatch(r"set cache_size: \d+ for 7B", step) for step in remedy_steps(remedies))
