import random
from functools import partial
from itertools import combinations

import pynvml
import pytest

from loaders.devices.device import GIB, MIB, TYPICAL_LINK_BYTES_PER_S, DeviceError
from loaders.devices.host_memory import HostMemory
from loaders.devices.inventory import read_inventory
from loaders.settings.hardware import HardwareSettings
from tests.support.nvml import FakeCard, install_fake_nvml

THREE_CARDS = [FakeCard("GPU-aa11"), FakeCard("GPU-aa22", free_mib=12000), FakeCard("GPU-bb33")]
MIG_CARD = FakeCard(
    "GPU-cc44",
    capability=(8, 0),
    mig_slots=[
        FakeCard("MIG-1111", total_mib=20000, free_mib=19000, instance_ids=(1, 0)),
        None,
        FakeCard("MIG-2222", total_mib=10000, free_mib=9000, instance_ids=(2, 0)),
        FakeCard("MIG-3333", total_mib=10000, free_mib=9000, instance_ids=(2, 1)),
    ],
)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    return partial(install_fake_nvml, monkeypatch, tmp_path)


def inventory(visible=None, virtual=()):
    hardware = HardwareSettings(virtual_gpus=[{"device": name, "memory_gib": gib} for name, gib in virtual])
    devices = read_inventory(hardware, {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert [device.index for device in devices] == list(range(len(devices)))
    return devices


def uuids(visible=None):
    return [device.uuid for device in inventory(visible)]


def test_each_card_has_its_own_free_memory(driver):
    record = driver(THREE_CARDS)
    first, second, _ = inventory()
    assert (first.name, first.kind, first.compute_capability) == ("RTX 3090", "cuda", (8, 6))
    assert (first.total_bytes, first.free_bytes, second.free_bytes) == (24 * GIB, 24250 * MIB, 12000 * MIB)
    assert first.memory_bytes_per_s == pytest.approx(936e9, rel=0.001)  # the 3090's data sheet
    assert record.open == 0


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("1,0", ["GPU-aa22", "GPU-aa11"]),
        (" 2 , 0 ,", ["GPU-bb33", "GPU-aa11"]),
        ('"2,1"', ["GPU-bb33", "GPU-aa22"]),
        ("GPU-bb33,GPU-aa11", ["GPU-bb33", "GPU-aa11"]),
        ("GPU-AA2,gpu-b,0", ["GPU-aa22", "GPU-bb33", "GPU-aa11"]),
        ("0,2,-1,1", ["GPU-aa11", "GPU-bb33"]),
    ],
)
def test_the_variable_chooses_and_orders_the_cards(driver, visible, expected):
    driver(THREE_CARDS)
    assert uuids(visible) == expected


@pytest.mark.parametrize(
    ("visible", "message"),
    [
        ("3", "'3', which is no device here"),
        ("0,x,1", "'x', which is no device here"),
        ("0 1", "'0 1', which is no device here"),
        ("all", "unset the variable to use them all"),
        ("GPU-dd", r"is no device here.* 2 \(GPU-bb33\)"),
        ("GPU-aa", "fits several devices"),
        ("0,GPU-aa11", "names GPU-aa11 twice"),
    ],
)
def test_an_entry_that_names_no_single_card_is_refused(driver, visible, message):
    record = driver(THREE_CARDS)
    with pytest.raises(DeviceError, match=message):
        inventory(visible)
    assert record.open == 0


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ["GPU-aa11", "MIG-1111", "MIG-2222", "MIG-3333"]),
        ("1", ["MIG-1111", "MIG-2222", "MIG-3333"]),
        ("GPU-cc", ["MIG-1111", "MIG-2222", "MIG-3333"]),
        ("MIG-2222,MIG-1", ["MIG-2222", "MIG-1111"]),
        ("MIG-GPU-cc44/2/1", ["MIG-3333"]),
    ],
)
def test_a_card_in_mig_mode_is_its_instances(driver, visible, expected):
    driver([THREE_CARDS[0], MIG_CARD])
    assert uuids(visible) == expected


def test_compute_instances_divide_the_memory_that_they_share(driver):
    driver([MIG_CARD])
    devices = inventory()
    assert [device.free_bytes // MIB for device in devices] == [19000, 4500, 4500]
    assert {device.compute_capability for device in devices} == {(8, 0)}


def test_links(driver):
    driver(
        [
            FakeCard("GPU-0", nvlink_peers=("GPU-2",)),
            FakeCard("GPU-1", pcie_lanes=4),
            FakeCard("GPU-2", nvlink_peers=("GPU-0",)),
            FakeCard("GPU-3", pcie_lanes=None),
        ]
    )
    bridged, narrow, partner, silent = inventory()
    assert bridged.nvlink_group == partner.nvlink_group is not None
    assert bridged.nvlink_bytes_per_s > bridged.link_bytes_per_s == 4 * narrow.link_bytes_per_s
    assert (narrow.nvlink_group, silent.link_bytes_per_s) == (None, TYPICAL_LINK_BYTES_PER_S)
    assert inventory("0,1")[0].nvlink_group is None


def cards_joined_by(pairs, count):
    def peers(number):
        return tuple(f"GPU-{sum(pair) - number}" for pair in pairs if number in pair)

    return [FakeCard(f"GPU-{n}", capability=(7, 0), nvlink_peers=peers(n)) for n in range(count)]


def nvlink_groups(devices):
    groups = {device.nvlink_group for device in devices} - {None}
    return sorted([device.index for device in devices if device.nvlink_group == group] for group in groups)


def test_the_cube_mesh_of_eight_v100s_is_two_groups_of_four(driver):
    quads = [*combinations(range(4), 2), *combinations(range(4, 8), 2)]
    driver(cards_joined_by([*quads, *((n, n + 4) for n in range(4))], 8))
    assert nvlink_groups(inventory()) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert {device.nvlink_bytes_per_s for device in inventory()} == {3 * 25e9}  # of the stand-in's 4 links
    assert nvlink_groups(inventory("0,4,1,5,2,6,3,7")) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    driver(cards_joined_by(list(combinations(range(8), 2)), 8))
    assert nvlink_groups(inventory()) == [list(range(8))]
    assert {device.nvlink_bytes_per_s for device in inventory()} == {4 * 25e9}


def test_in_any_mesh_nvlink_joins_each_pair_of_a_group_and_no_two_cards_that_have_none(driver):
    rng = random.Random(0)
    for _ in range(100):
        pairs = rng.sample(list(combinations(range(8), 2)), rng.randrange(28))
        driver(cards_joined_by(pairs, 8))
        devices = inventory()
        for group in nvlink_groups(devices):
            assert len(group) > 1 and set(combinations(group, 2)) <= set(pairs)
        alone = [device.index for device in devices if device.nvlink_group is None]
        assert set(combinations(alone, 2)).isdisjoint(pairs)


@pytest.mark.parametrize(
    ("capability", "host_gib", "expected_gib"),
    [((12, 1), (120, 110), (112.5, 102.5)), ((8, 7), (8, 6), (6, 4)), ((8, 7), (8, 1), (6, 0))],
)
def test_an_integrated_gpu_gets_most_of_the_host_s_memory(
    driver, monkeypatch, capability, host_gib, expected_gib
):
    host = HostMemory(*(size * GIB for size in host_gib))
    monkeypatch.setattr("loaders.devices.host_memory.read_host_memory", lambda: host)
    driver([FakeCard("GPU-a", "NVIDIA GB10", total_mib=None, capability=capability, pcie_lanes=None)])
    (device,) = inventory()
    assert (device.kind, device.total_bytes / GIB, device.free_bytes / GIB) == ("cuda", *expected_gib)


@pytest.mark.parametrize(("capability", "link_gb_per_s"), [((8, 6), 14.0625), ((9, 0), 25), ((10, 0), 50)])
def test_an_nvlink_s_speed_goes_by_the_chip(driver, capability, link_gb_per_s):
    driver([FakeCard(f"GPU-{n}", capability=capability, nvlink_peers=(f"GPU-{1 - n}",)) for n in (0, 1)])
    assert inventory()[0].nvlink_bytes_per_s == 4 * link_gb_per_s * 1e9


@pytest.mark.parametrize("visible", ["", " ", "-1", "NoDevFiles"])
def test_hiding_every_card_gives_the_cpu_even_under_a_broken_driver(driver, visible):
    driver(THREE_CARDS, init_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    (cpu,) = inventory(visible)
    assert (cpu.kind, cpu.virtual) == ("cpu", False)
    assert 0 < cpu.free_bytes <= cpu.total_bytes


@pytest.mark.parametrize(
    "error", [None, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED]
)
def test_a_machine_without_cards_gives_the_cpu(driver, error):
    driver([], init_error=error)
    assert [device.kind for device in inventory()] == ["cpu"]


def test_a_container_that_was_given_gpus_and_sees_none_is_an_error(driver):
    def kinds(given, **environment):
        devices = read_inventory(HardwareSettings(), {"NVIDIA_VISIBLE_DEVICES": given, **environment})
        return [device.kind for device in devices]

    driver([], init_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    with pytest.raises(DeviceError, match="runtimeClassName: nvidia"):
        kinds("GPU-aa11")
    assert kinds("all") == kinds("void") == kinds("GPU-aa11", CUDA_VISIBLE_DEVICES="") == ["cpu"]


@pytest.mark.parametrize(
    ("error", "has_device_file", "remedy"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True, "libnvidia-ml.so.1"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, True, "modprobe nvidia"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, False, "reboot"),
        (pynvml.NVML_ERROR_NO_PERMISSION, False, "access to /dev/nvidia"),
        (pynvml.NVML_ERROR_UNKNOWN, False, "nvidia-smi"),
    ],
)
def test_a_broken_driver_is_an_error_and_never_a_run_on_the_cpu(
    driver, tmp_path, error, has_device_file, remedy
):
    driver(THREE_CARDS, init_error=error)
    if has_device_file:
        (tmp_path / "nvidiactl").touch()
    with pytest.raises(DeviceError, match=remedy):
        inventory()


@pytest.mark.parametrize(
    ("card", "message"),
    [
        (FakeCard("GPU-dead", error=pynvml.NVML_ERROR_GPU_IS_LOST), "Card 0 does not answer: GPU is lost"),
        (FakeCard("GPU-dead", mig_slots=[None]), "Card 0 is in MIG mode and has no instance"),
        (FakeCard("GPU-dead", total_mib=None), "cannot describe the cards: Not Supported"),
    ],
)
def test_an_unusable_card_is_an_error_unless_it_is_left_out(driver, card, message):
    driver([card, THREE_CARDS[0]])
    with pytest.raises(DeviceError, match=message):
        inventory()
    assert uuids("1") == uuids("GPU-aa") == ["GPU-aa11"]


def test_virtual_cpus_need_no_driver(driver):
    driver([], init_error=pynvml.NVML_ERROR_UNKNOWN)
    devices = inventory(virtual=[("cpu", 1), ("cpu", 0.5)])
    assert [(each.kind, each.virtual, each.free_bytes) for each in devices] == [
        ("cpu", True, GIB),
        ("cpu", True, GIB // 2),
    ]


def test_virtual_gpus_are_slices_of_the_visible_card_of_their_number(driver):
    driver(THREE_CARDS)
    devices = inventory("2,1", virtual=[("cuda:0", 10), ("cuda:0", 12), ("cuda:1", 6)])
    assert [(each.uuid, each.total_bytes // GIB) for each in devices] == [
        ("GPU-bb33", 10),
        ("GPU-bb33", 12),
        ("GPU-aa22", 6),
    ]
    assert all(each.virtual and each.runs_triton and each.free_bytes == each.total_bytes for each in devices)


@pytest.mark.parametrize(
    ("virtual", "message"),
    [
        ([("cuda:1", 6), ("cuda:1", 6)], "takes 12.00 GiB of cuda:1 .* 11.72 GiB free"),
        ([("cuda:3", 1)], "cuda:3, which is not there. Write one of: cuda:0, cuda:1, cuda:2, cpu"),
        ([("cuda:0", 1), ("cpu", 1)], "mixes cpu and cuda"),
    ],
)
def test_virtual_gpus_that_the_machine_cannot_give_are_refused(driver, virtual, message):
    driver(THREE_CARDS)
    with pytest.raises(DeviceError, match=message):
        inventory(virtual=virtual)
