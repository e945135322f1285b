"""Which devices a model may use, and how many bytes of each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from loaders.devices.device import GIB, MIB, Device, DeviceError
from loaders.devices.host_memory import HostMemory
from loaders.planner.plan import HOST_INDEX, EncoderPlan
from loaders.settings.model import ModelSettings
from loaders.sources.encoder import EncoderSpec

_DEFAULT_RESERVE_BYTES = 96 * MIB
_HOST_RESERVE_FRACTION = 1 / 16  # for the system, the API process and the page cache
WORKER_HOST_BYTES = 5 * GIB // 2  # an allowance for torch, CUDA and Triton's compiler in a GPU's worker
# An encoder that runs beside GPUs counts against the host's budget, but is never refused for it.
_HOST = Device(index=HOST_INDEX, kind="cpu", name="CPU", total_bytes=0, free_bytes=0)


class DeviceBudget(msgspec.Struct, frozen=True):
    """The bytes that one model may take on one device."""

    device: Device
    bytes: int


class EncoderShortage(NamedTuple):
    spec: EncoderSpec
    nearest_miss: DeviceBudget | None  # None if it may use no device


class Reservation(NamedTuple):
    """The memory that is set aside for the encoders before any language model is placed."""

    plans: tuple[EncoderPlan, ...] = ()
    new_devices: frozenset[int] = frozenset()  # the models that run on them have yet to give up this memory
    shortages: tuple[EncoderShortage, ...] = ()

    def bytes_on(self, device: Device) -> int:
        return sum(plan.planned_bytes for plan in self.plans if plan.device.index == device.index)

    @property
    def host_bytes(self) -> int:
        """The encoders that run on the real CPU, whether or not that is one of the plan's devices."""
        return sum(plan.planned_bytes for plan in self.plans if plan.device.is_host)


NO_RESERVATION = Reservation()


def device_budgets(settings: ModelSettings, devices: Sequence[Device]) -> tuple[DeviceBudget, ...]:
    """The model's budget on each device that it may use, as if it were alone, in the order of `gpus`."""
    allowed = [device for device in named_devices(settings, devices) if not excluding_key(settings, device)]
    # A model has one dtype and one transport, so it stays off the CPU if it has a GPU.
    gpus = [device for device in allowed if device.kind == "cuda"]
    return tuple(DeviceBudget(device, _budget_bytes(settings, device)) for device in gpus or allowed)


def encoder_budgets(settings: ModelSettings, devices: Sequence[Device]) -> list[DeviceBudget]:
    """An encoder's budget on each device that it may use, as if it were alone."""
    gpus = [device for device in devices if device.kind == "cuda" or device.virtual]
    if settings.encoder_device == "cpu" or (settings.encoder_device == "auto" and not gpus):
        allowed = [device for device in devices if device not in gpus]
        if not allowed:
            return [DeviceBudget(_HOST, 0)]
        return [DeviceBudget(device, usable_bytes(device)) for device in allowed]
    allowed = [
        own for own in named_devices(settings, devices) if own in gpus and not excluding_key(settings, own)
    ]
    return [DeviceBudget(device, _budget_bytes(settings, device)) for device in allowed]


def host_budget_bytes(host: HostMemory | None, devices: Sequence[Device]) -> float:
    """What all models together may keep in host memory, without making the machine swap."""
    if host is None:
        return math.inf
    return max(0, host.free_bytes - int(_HOST_RESERVE_FRACTION * host.total_bytes) - _workers_bytes(devices))


def required_host_bytes(planned_bytes: int, devices: Sequence[Device]) -> int:
    """The RAM of an idle machine whose budget is `planned_bytes`, in whole GiB."""
    return math.ceil((planned_bytes + _workers_bytes(devices)) / (1 - _HOST_RESERVE_FRACTION) / GIB) * GIB


def _workers_bytes(devices: Sequence[Device]) -> int:
    return WORKER_HOST_BYTES * sum(device.kind == "cuda" for device in devices)


def usable_bytes(device: Device, autosplit_reserve: Sequence[float] = ()) -> int:
    """The device's free memory, less the reserve that must stay free."""
    if 0 <= device.index < len(autosplit_reserve):  # the host has a negative index
        reserve_bytes = int(autosplit_reserve[device.index] * MIB)
    else:
        reserve_bytes = _DEFAULT_RESERVE_BYTES if device.kind == "cuda" and not device.virtual else 0
    return max(0, device.free_bytes - reserve_bytes)


def excluding_key(settings: ModelSettings, device: Device) -> str | None:
    """The config key that keeps the model off this device, if there is one."""
    split, reserve = settings.gpu_split, settings.autosplit_reserve
    if split and (device.index >= len(split) or split[device.index] == 0):
        return "gpu_split"
    if device.index < len(reserve) and reserve[device.index] < 0:
        return "autosplit_reserve"
    return None


def named_devices(settings: ModelSettings, devices: Sequence[Device]) -> list[Device]:
    if settings.gpus is None:
        return list(devices)
    named = (device for entry in settings.gpus for device in _match_devices(entry, settings, devices))
    return list(dict.fromkeys(named))


def gpus_as_count(settings: ModelSettings, devices: Sequence[Device]) -> str:
    """Returns advice if `gpus` is a lone number that may have been meant as a count, like `--num-gpus`."""
    match settings.gpus:
        case [int(count)] if 0 < count <= len(devices) and (count > 1 or len(devices) == 1):
            return f"gpus lists device numbers: for a count of {count}, write gpus: {list(range(count))}."
    return ""


def _budget_bytes(settings: ModelSettings, device: Device) -> int:
    ceilings = [usable_bytes(device, settings.autosplit_reserve)]
    if settings.gpu_split:
        ceilings.append(int(settings.gpu_split[device.index] * GIB))
    if settings.gpu_memory_utilization is not None:
        ceilings.append(int(settings.gpu_memory_utilization * device.total_bytes))
    return min(ceilings)


def _match_devices(entry: int | str, settings: ModelSettings, devices: Sequence[Device]) -> list[Device]:
    """An entry of `gpus` matches one device, except that a card's UUID matches all its virtual GPUs."""
    if isinstance(entry, int):
        found = [device for device in devices if device.index == entry]
    else:
        found = [device for device in devices if (device.uuid or "").lower().startswith(entry.lower())]
    if len({device.uuid for device in found}) == 1:
        return found
    listing = "; ".join(
        f"{device.index} ({', '.join(filter(None, (device.name, device.uuid)))})" for device in devices
    )
    fault = "fits several devices" if found else "is not a device here"
    message = f"gpus of {settings.served_id} names {entry}, which {fault}. The devices are: {listing}."
    raise DeviceError(f"{message} {gpus_as_count(settings, devices)}".rstrip())
