"""Reads the cards' current memory use, utilization and throttling through NVML."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pynvml

from loaders.devices.device import Device
from loaders.devices.host_memory import read_host_memory
from loaders.devices.nvml import optional

# The driver sets the general hardware bit beside the specific one, if it knows the cause.
_THROTTLE_BITS = {
    "power": pynvml.nvmlClocksThrottleReasonSwPowerCap,
    "thermal": pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown,
    "hardware": pynvml.nvmlClocksThrottleReasonHwSlowdown
    | pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown,
}


@dataclass(frozen=True)
class CardReading:
    """Each figure is None, or empty, where it is unknown."""

    used_bytes: int | None = None  # by every process
    utilization: float | None = None  # the fraction of the time in which a kernel ran
    throttle_reasons: tuple[str, ...] = ()  # of "power" (a lowered limit), "thermal" and "hardware"
    clock_fraction: float | None = None  # the SM clock over its maximum


def take_readings(devices: Sequence[Device]) -> dict[int, CardReading]:
    """Returns a reading for every device, by index. It blocks, and never returns if the driver hangs."""
    readings = {device.index: CardReading() for device in devices}
    cards = [device for device in devices if device.uuid]
    if not cards:
        return readings
    try:
        # NVML is never shut down, since drivers leak descriptors on reopening. Later calls add a reference.
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return readings
    return readings | {device.index: _read_card(device) for device in cards}


def _read_card(device: Device) -> CardReading:
    card = optional(lambda: pynvml.nvmlDeviceGetHandleByUUID(device.uuid))
    if card is None:
        return CardReading()
    bits = optional(lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)) or 0
    if bits & _THROTTLE_BITS["power"] and optional(lambda: _has_rated_power(card)):
        bits &= ~_THROTTLE_BITS["power"]
    return CardReading(
        # The driver cannot tell the virtual GPUs on a card apart.
        used_bytes=None if device.virtual else optional(lambda: _used_bytes(card, device)),
        utilization=optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100),
        throttle_reasons=tuple(reason for reason, mask in _THROTTLE_BITS.items() if bits & mask),
        clock_fraction=optional(lambda: _clock_fraction(card)),
    )


def _used_bytes(card: Any, device: Device) -> int:
    """MIG instances that share memory each get an equal part of it, and so of what is used."""
    if device.is_integrated:
        total_bytes, free_bytes = read_host_memory()
        return min(total_bytes - free_bytes, device.total_bytes)
    memory = pynvml.nvmlDeviceGetMemoryInfo(card)
    # No plan includes the driver's reserve, so counting it would put a full card above its plan.
    reserved_bytes = optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2).reserved)
    used_bytes = max(0, memory.total - memory.free - (reserved_bytes or 0))
    return int(used_bytes * device.total_bytes // max(memory.total, 1))


def _has_rated_power(card: Any) -> bool:
    """At its rated power, a card is capped by design: a T4's or L4's base clock is under 40% of its peak."""
    rated_mw = pynvml.nvmlDeviceGetPowerManagementDefaultLimit(card)
    return bool(pynvml.nvmlDeviceGetEnforcedPowerLimit(card) >= rated_mw)


def _clock_fraction(card: Any) -> float | None:
    highest_mhz = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_SM)
    return pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM) / highest_mhz if highest_mhz else None
