"""The five situations of examples/, and the same on virtual GPUs of one H100."""

import pytest
from msgspec.structs import replace

from daemon.config.load import load_config
from daemon.reconciler.resolve import resolve_model
from loaders.devices.device import GIB
from loaders.devices.inventory import read_inventory
from loaders.settings.hardware import HardwareSettings
from tests.support.nvml import FakeCard, install_fake_nvml
from tests.support.planning import EXAMPLES, model, placed, plan_on, replica_devices


def example(name):
    served = load_config(EXAMPLES / f"{name}.yml", environment={}).config.served_models
    return [resolve_model(settings, "config") for settings in served]


@pytest.mark.parametrize(
    ("name", "machine", "strategy", "replicas", "context"),
    [
        ("one-card-busy", "4xA10G", "replicas", [[0], [1], [2], [3]], 4096),
        ("load-hangs", "2xA10G", "tensor", [[0, 1]], 4096),
        ("load-hangs", "4xA10G", "tensor", [[0, 1, 2, 3]], 4096),
        ("idle-h100s", "8xH100", "tensor", [list(range(8))], 32768),
        ("first-prompt-crashes", "4xA10G", "tensor", [[0, 1, 2, 3]], 4096),
        ("first-prompt-crashes", "4x3090", "tensor", [[0, 1, 2, 3]], 4096),
    ],
)
def test_placement(name, machine, strategy, replicas, context):
    plan = placed(machine, *example(name))
    assert (plan.strategy, replica_devices(plan), plan.limits.max_seq_len) == (strategy, replicas, context)
    assert all(replica.pp_size == 1 for replica in plan.replicas)


def test_pins_hold_and_the_third_card_is_untouched():
    plan = plan_on("3x24", *example("pinned-models"))
    assert [(planned.id, replica_devices(planned)) for planned in plan.models] == [
        ("first", [[0]]),
        ("second", [[1]]),
    ]
    assert [round(device.planned_bytes / GIB, 1) for device in plan.devices] == [16.8, 16.8, 0]


@pytest.mark.parametrize(
    ("shape", "parameters", "weights_gib"),
    [
        ("3B", 3_212_749_824, 5.98),
        ("7B", 6_738_415_616, 12.55),
        ("8B", 8_030_261_248, 14.96),
        ("13B", 13_015_864_320, 24.24),
    ],
)
def test_weights_are_two_bytes_for_each_published_parameter(shape, parameters, weights_gib):
    plan = placed("H100", model(shape))
    weights_bytes = plan.replicas[0].shards[0].weights_bytes
    in_float32 = (2 * plan.spec.num_layers + 1) * plan.spec.hidden_size  # the norms
    assert weights_bytes == 2 * (parameters + in_float32)
    assert round(weights_bytes / GIB, 2) == weights_gib


def test_the_shards_of_the_104b_model_add_up_to_its_weights():
    shards = placed("8xH100", *example("idle-h100s")).replicas[0].shards
    assert sum(shard.weights_bytes for shard in shards) / GIB == pytest.approx(193.36, abs=0.05)


@pytest.fixture
def split_h100(monkeypatch, tmp_path):
    install_fake_nvml(
        monkeypatch, tmp_path, [FakeCard("GPU-1", total_mib=81559, free_mib=80995, capability=(9, 0))]
    )

    def split(count, memory_gib):
        hardware = HardwareSettings(virtual_gpus=[{"device": "cuda:0", "memory_gib": memory_gib}] * count)
        return read_inventory(hardware, {})

    return split


@pytest.mark.parametrize(
    ("shape", "count", "memory_gib", "settings", "strategy", "replicas"),
    [
        ("13B", 2, 22.5, {"gpu_strategy": "tensor"}, "tensor", [[0, 1]]),
        ("13B", 2, 22.5, {"gpu_strategy": "layers"}, "layers", [[0, 1]]),
        ("7B", 4, 6, {"gpu_strategy": "tensor"}, "tensor", [[0, 1, 2, 3]]),
        ("7B", 4, 6, {"gpu_strategy": "layers"}, "layers", [[0, 1, 2, 3]]),
        ("7B", 4, 6, {"optimize_for": "latency"}, "tensor", [[0, 1, 2, 3]]),
        ("7B", 3, 22.5, {}, "replicas", [[0], [1], [2]]),
    ],
)
def test_virtual_gpu_plans_fit_on_one_h100(
    split_h100, shape, count, memory_gib, settings, strategy, replicas
):
    plan = placed(split_h100(count, memory_gib), model(shape, **settings))
    assert (plan.strategy, replica_devices(plan), plan.limits.max_seq_len) == (strategy, replicas, 4096)


@pytest.mark.parametrize("pins", [True, False])
def test_two_3b_models_fit_side_by_side_on_one_h100(split_h100, pins):
    models = example("pinned-models")
    if not pins:
        models = [replace(own, settings=own.settings.model_copy(update={"gpus": None})) for own in models]
    assert [replica_devices(planned) for planned in plan_on(split_h100(2, 22.5), *models).models] == [
        [[0]],
        [[1]],
    ]
