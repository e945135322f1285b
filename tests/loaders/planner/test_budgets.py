"""Budgets, dtypes, contexts and caches of one model."""

import pytest
from msgspec.structs import replace

from loaders.devices.description import describe_machine
from loaders.devices.device import GIB, MIB, DeviceError
from tests.support.planning import cpus, model, placed, plan_on, replica_devices


def with_uuids(machine, *uuids):
    return [replace(device, uuid=uuid) for device, uuid in zip(describe_machine(machine), uuids, strict=True)]


@pytest.mark.parametrize(
    ("settings", "budgets"),
    [
        ({}, [24 * GIB - 96 * MIB, 12 * GIB - 96 * MIB]),
        ({"autosplit_reserve": [1024]}, [23 * GIB, 12 * GIB - 96 * MIB]),
        ({"autosplit_reserve": [0, -1]}, [24 * GIB, 0]),
        ({"gpu_split": [10, 20]}, [10 * GIB, 12 * GIB - 96 * MIB]),
        ({"gpu_split": [10]}, [10 * GIB, 0]),
        ({"gpu_split": [0, 10]}, [0, 10 * GIB]),
        ({"gpu_memory_utilization": 0.75}, [18 * GIB, 12 * GIB - 96 * MIB]),
        ({"gpu_memory_utilization": 0.5, "gpu_split": [20, 9]}, [12 * GIB, 9 * GIB]),
        ({"gpus": [1]}, [0, 12 * GIB - 96 * MIB]),
    ],
)
def test_the_budget_is_the_tightest_bound(settings, budgets):
    empty, other = describe_machine("24,24")
    plan = plan_on([empty, replace(other, free_bytes=12 * GIB)], model("3B", **settings))
    assert plan.fits
    assert [device.budget_bytes for device in plan.devices] == budgets


def test_a_half_taken_card_gets_a_smaller_shard():
    empty, other = describe_machine("24,24")
    plan = placed([empty, replace(other, free_bytes=12 * GIB)], model("13B"))
    first, second = plan.replicas[0].shards
    assert first.weights_bytes > 1.8 * second.weights_bytes


def test_gpus_takes_uuids_and_their_prefixes():
    devices = with_uuids("3x24", "GPU-aa11", "GPU-aa22", "GPU-bb33")
    assert replica_devices(placed(devices, model("7B", gpus=["GPU-BB", "GPU-aa11", 2]))) == [[2], [0]]


@pytest.mark.parametrize(
    ("entry", "message"),
    [(2, "names 2, which is not a device"), ("GPU-cc", "is not a device"), ("GPU-aa", "fits several")],
)
def test_gpus_that_names_no_single_device_is_an_error_that_lists_them(entry, message):
    with pytest.raises(DeviceError, match=message) as error:
        plan_on(with_uuids("2x24", "GPU-aa11", "GPU-aa22"), model("7B", gpus=[entry]))
    assert "1 (24 GiB card, GPU-aa22)" in str(error.value)


def test_a_replica_never_spans_a_card_and_the_cpu():
    plan = placed(
        [*describe_machine("24"), replace(cpus(64)[0], index=1)], model("7B", gpu_strategy="layers")
    )
    assert replica_devices(plan) == [[0]]
    assert any("keeps to the cards" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("machine", "shape", "settings", "dtype"),
    [
        ("A10G", "3B", {}, "bfloat16"),
        ("A10G", "7B", {}, "float16"),
        ("A10G", "tiny", {}, "bfloat16"),
        ("A10G", "3B", {"dtype": "float32"}, "float32"),
        ("T4", "3B", {}, "float16"),
        ("A10G,T4", "3B", {"max_seq_len": 8192}, "float16"),
        ("4090,T4", "8B", {"gpu_strategy": "compact"}, "bfloat16"),
        (cpus(64), "3B", {}, "float32"),
        (cpus(64), "3B", {"dtype": "bfloat16"}, "bfloat16"),
    ],
)
def test_dtype(machine, shape, settings, dtype):
    assert placed(machine, model(shape, **settings)).dtype == dtype


def test_the_cache_stops_at_what_the_batch_can_use():
    plan = placed("H100", model("7B", max_seq_len=1000, max_batch_size=3))
    assert plan.replicas[0].cache_tokens == 3 * 1008


def test_an_unset_context_is_lowered_to_the_last_step_that_fits():
    plan = placed("A10G", model("8B"))
    context = plan.limits.max_seq_len
    assert plan.notes[:1] == (
        f"max_seq_len is lowered from the model's own 131,072 to {context:,}, which is what fits.",
    )
    assert plan_on("A10G", model("8B", max_seq_len=context)).fits
    assert not plan_on("A10G", model("8B", max_seq_len=context + 256)).fits


def test_a_set_context_is_kept_at_the_price_of_replicas():
    plan = placed("4xA10G", model("8B", max_seq_len=131072))
    assert (replica_devices(plan), plan.limits.max_seq_len, plan.notes) == ([[0, 1], [2, 3]], 131072, ())


@pytest.mark.parametrize(
    ("settings", "context", "cache_tokens", "note"),
    [
        ({"cache_size": 1000}, 1008, 1008, "cache_size is rounded up to 1,008"),
        (
            {"cache_size": 2048},
            2048,
            2048,
            "from the model's own 4,096 to 2,048, which is all that cache_size",
        ),
        ({"cache_size": 2048, "max_seq_len": 3000}, 2048, 2048, "lowered from 3,000 to 2,048"),
        ({"cache_size": 8192, "max_seq_len": 8192}, 8192, 8192, "is above the model's own 4,096"),
        (
            {"cache_size": 8192, "max_batch_size": 1, "gpu_split": [22, 22]},
            4096,
            8192,
            "2 entries for 1 device",
        ),
    ],
)
def test_departures_from_the_settings_get_a_note(settings, context, cache_tokens, note):
    plan = placed("24", model("7B", **settings))
    assert (plan.limits.max_seq_len, plan.replicas[0].cache_tokens) == (context, cache_tokens)
    assert any(note in text for text in plan.notes)


def test_the_hosts_memory_gets_a_modest_cache_unless_more_is_asked_for():
    host = cpus(256, virtual=False)
    small = placed(host, model("tiny", max_batch_size=1024))
    assert small.replicas[0].shards[0].cache_bytes == GIB + 4 * small.replicas[0].cache_tokens
    assert "No GPU is visible, so the model runs on the CPU." in small.notes

    large = placed(host, model("3B"))
    assert (large.limits.max_seq_len, large.replicas[0].cache_tokens) == (8192, 8192)
    assert any("to spare the host's memory" in note for note in large.notes)
    assert placed(host, model("3B", max_seq_len=32768)).replicas[0].cache_tokens == 32768
    assert placed(host, model("3B", cache_size=200_000)).limits.max_seq_len == 131072
