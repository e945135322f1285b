import pynvml
import pytest

from loaders.devices.device import GIB, MIB
from loaders.devices.inventory import read_inventory
from loaders.devices.readings import CardReading, take_readings
from loaders.settings.hardware import HardwareSettings
from tests.support.nvml import FakeCard, install_fake_nvml


def inventory(**hardware):
    return read_inventory(HardwareSettings(**hardware), {})


def test_each_card_tells_what_it_can(monkeypatch, tmp_path):
    cards = [
        FakeCard("GPU-a", free_mib=4576, busy_percent=85, sm_mhz=1050),
        FakeCard("GPU-b", free_mib=24576, busy_percent=None),
        FakeCard("GPU-c"),
    ]
    install_fake_nvml(monkeypatch, tmp_path, cards)
    devices = inventory()
    cards[2].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert take_readings(devices) == {
        0: CardReading(20000 * MIB, 0.85, (), 0.5),
        1: CardReading(0, None, (), 1.0),
        2: CardReading(),
    }


@pytest.mark.parametrize(("free_mib", "used_mib"), [(314, 80_765), (81_079, 0)])
def test_what_the_driver_reserves_is_not_in_use(monkeypatch, tmp_path, free_mib, used_mib):
    card = FakeCard("GPU-a", total_mib=81_559, free_mib=free_mib, reserved_mib=480)
    install_fake_nvml(monkeypatch, tmp_path, [card])
    assert take_readings(inventory())[0].used_bytes == used_mib * MIB


def test_an_integrated_gpu_is_as_full_as_the_host(monkeypatch, tmp_path):
    install_fake_nvml(monkeypatch, tmp_path, [FakeCard("GPU-a", total_mib=None, capability=(12, 1))])
    for module in ("host_memory", "readings"):
        monkeypatch.setattr(f"loaders.devices.{module}.read_host_memory", lambda: (120 * GIB, 100 * GIB))
    assert take_readings(inventory())[0].used_bytes == 20 * GIB


def test_the_driver_stays_open_between_readings(monkeypatch, tmp_path):
    driver = install_fake_nvml(monkeypatch, tmp_path, [FakeCard("GPU-a")])
    take_readings(inventory())
    inventory()
    assert driver.open > 0


@pytest.mark.parametrize(
    ("bits", "limit_w", "reasons"),
    [
        (0x1, 200, ()),
        (0x4, 200, ("power",)),
        (0x4, None, ("power",)),
        (0x4, 350, ()),
        (0x24, 350, ("thermal",)),
        (0x48, 350, ("thermal", "hardware")),
        (0x88, 200, ("hardware",)),
    ],
)
def test_throttling(monkeypatch, tmp_path, bits, limit_w, reasons):
    install_fake_nvml(monkeypatch, tmp_path, [FakeCard("GPU-a", throttle_bits=bits, power_limit_w=limit_w)])
    assert take_readings(inventory())[0].throttle_reasons == reasons


def test_virtual_gpus_share_their_card_s_load_but_not_its_memory(monkeypatch, tmp_path):
    install_fake_nvml(monkeypatch, tmp_path, [FakeCard("GPU-a", busy_percent=40)])
    readings = take_readings(inventory(virtual_gpus=[{"device": "cuda:0", "memory_gib": 4}] * 2))
    assert readings == dict.fromkeys([0, 1], CardReading(None, 0.4, (), 1.0))


def test_a_driver_that_has_stopped_answering(monkeypatch, tmp_path):
    install_fake_nvml(monkeypatch, tmp_path, [FakeCard("GPU-a")])
    devices = inventory()
    install_fake_nvml(monkeypatch, tmp_path, [], init_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    assert take_readings(devices) == {0: CardReading()}
