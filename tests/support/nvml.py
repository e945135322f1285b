"""A fake NVIDIA driver behind the real pynvml module, which keeps its own constants and errors."""

from dataclasses import dataclass
from types import SimpleNamespace

import pynvml

from loaders.devices import nvml
from loaders.devices.device import MIB


@dataclass
class FakeCard:
    """By default an idle RTX 3090. A MIG instance is one too, with `instance_ids`."""

    uuid: str
    name: str = "NVIDIA GeForce RTX 3090"
    total_mib: int = 24576
    free_mib: int = 24250
    reserved_mib: int | None = None  # the driver's part of what is not free; old drivers do not tell
    capability: tuple = (8, 6)
    pcie_lanes: int | None = 16
    nvlink_peers: tuple = ()
    mig_slots: list | None = None  # None outside MIG mode; an empty slot is None
    instance_ids: tuple = (0, 0)
    error: int | None = None
    busy_percent: int | None = 0
    sm_mhz: int = 2100
    throttle_bits: int = 0
    power_limit_w: int | None = 350


def _or_error(value, code=pynvml.NVML_ERROR_NOT_SUPPORTED):
    if value is None:
        raise pynvml.NVMLError(code)
    return value


def install_fake_nvml(monkeypatch, device_files, cards, init_error=None):
    """Returns a record whose `open` counts the sessions that were not shut down."""
    driver = SimpleNamespace(open=0)

    def init():
        if init_error:
            raise pynvml.NVMLError(init_error)
        driver.open += 1

    def shutdown():
        driver.open -= 1

    def memory_info(card, version=None):
        memory = SimpleNamespace(total=_or_error(card.total_mib) * MIB, free=card.free_mib * MIB)
        if version == pynvml.nvmlMemory_v2:
            memory.reserved = _or_error(card.reserved_mib, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND) * MIB
        return memory

    def p2p_status(one, other, capability):
        assert capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        joined = other.uuid in one.nvlink_peers
        return pynvml.NVML_P2P_STATUS_OK if joined else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    functions = {
        "nvmlInit": init,
        "nvmlShutdown": shutdown,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda n: _or_error(
            None if cards[n].error else cards[n], cards[n].error
        ),
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetMemoryInfo": memory_info,
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMaxClockInfo": lambda card, clock: {
            pynvml.NVML_CLOCK_MEM: 9751,
            pynvml.NVML_CLOCK_SM: 2100,
        }[clock],
        "nvmlDeviceGetClockInfo": lambda card, clock: {pynvml.NVML_CLOCK_SM: card.sm_mhz}[clock],
        "nvmlDeviceGetHandleByUUID": lambda uuid: _or_error(
            next((card for card in cards if card.uuid == uuid and not card.error), None),
            pynvml.NVML_ERROR_NOT_FOUND,
        ),
        "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=_or_error(card.busy_percent)),
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda card: card.throttle_bits,
        "nvmlDeviceGetEnforcedPowerLimit": lambda card: 1000 * _or_error(card.power_limit_w),
        "nvmlDeviceGetPowerManagementDefaultLimit": lambda card: 350_000,
        "nvmlDeviceGetMemoryBusWidth": lambda card: 384,
        "nvmlDeviceGetMaxPcieLinkGeneration": lambda card: 4,
        "nvmlDeviceGetCurrPcieLinkWidth": lambda card: _or_error(card.pcie_lanes),
        "nvmlDeviceGetP2PStatus": p2p_status,
        "nvmlDeviceGetNvLinkState": lambda card, link: _or_error(
            1 if card.nvlink_peers and link < 4 else None
        ),
        "nvmlDeviceGetMigMode": lambda card: _or_error(None if card.mig_slots is None else [1, 1]),
        "nvmlDeviceGetMaxMigDeviceCount": lambda card: len(card.mig_slots),
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, slot: _or_error(
            card.mig_slots[slot], pynvml.NVML_ERROR_NOT_FOUND
        ),
        "nvmlDeviceGetGpuInstanceId": lambda instance: instance.instance_ids[0],
        "nvmlDeviceGetComputeInstanceId": lambda instance: instance.instance_ids[1],
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(nvml, "DEVICE_FILES", device_files)
    return driver
