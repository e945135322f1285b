"""Which devices a model may use, and how many bytes of each."""

from collections.abc import Iterator, Sequence

import msgspec

from loaders.devices.device import GIB, MIB, Device, DeviceError
from loaders.planner.explain.phrases import format_count, format_devices
from loaders.settings.model import ModelSettings

DEFAULT_RESERVE_BYTES = 96 * MIB


class Room(msgspec.Struct, frozen=True):
    """The bytes that one model may take on one device."""

    device: Device
    bytes: int


def allowed_rooms(settings: ModelSettings, devices: Sequence[Device]) -> tuple[Room, ...]:
    """The model's budget on each device that it may use, as if it were alone, in the order of `gpus`."""
    allowed = [device for device in _named_devices(settings, devices) if not _excluded_by(settings, device)]
    # A model has one dtype and one kind of link, so it stays off the CPU when it has a card.
    cards = [device for device in allowed if device.kind == "cuda"]
    return tuple(Room(device, _budget_bytes(settings, device)) for device in cards or allowed)


def usable_bytes(settings: ModelSettings, device: Device) -> int:
    """Free memory, less what this model wants left free."""
    if device.index < len(settings.autosplit_reserve):
        reserve_bytes = int(settings.autosplit_reserve[device.index] * MIB)
    else:
        reserve_bytes = default_reserve_bytes(device)
    return max(0, device.free_bytes - reserve_bytes)


def default_reserve_bytes(device: Device) -> int:
    return DEFAULT_RESERVE_BYTES if device.kind == "cuda" and not device.virtual else 0


def free_bytes_when_idle(device: Device) -> int:
    """A cautious guess. The driver keeps some of every card, and the system some of the host's memory."""
    kept_bytes = min(device.total_bytes // 16, GIB) if device.kind == "cuda" else device.total_bytes // 8
    return max(device.free_bytes, device.total_bytes - kept_bytes)


def budget_notes(settings: ModelSettings, devices: Sequence[Device]) -> Iterator[str]:
    """Entries that have no effect, and devices that are left out although the user may not expect it."""
    for key, entries in (
        ("gpu_split", settings.gpu_split),
        ("autosplit_reserve", settings.autosplit_reserve),
    ):
        if any(entries[len(devices) :]):
            yield (
                f"{key} has {len(entries)} entries for {format_count(len(devices), 'device')}: "
                "the rest have no effect."
            )
    named = _named_devices(settings, devices)
    for key in ("gpu_split", "autosplit_reserve"):
        if excluded := [device.index for device in named if _excluded_by(settings, device) == key]:
            yield f"{key} excludes {format_devices(excluded)}: its entries go by device number, from 0."
    kinds = {device.kind for device in named if not _excluded_by(settings, device)}
    if len(kinds) > 1:
        yield "A model cannot span cards and the CPU, so this one keeps to the cards."


def _budget_bytes(settings: ModelSettings, device: Device) -> int:
    ceilings = [usable_bytes(settings, device)]
    if settings.gpu_split:
        ceilings.append(int(settings.gpu_split[device.index] * GIB))
    if settings.gpu_memory_utilization is not None:
        ceilings.append(int(settings.gpu_memory_utilization * device.total_bytes))
    return min(ceilings)


def _excluded_by(settings: ModelSettings, device: Device) -> str | None:
    split, reserve = settings.gpu_split, settings.autosplit_reserve
    if split and (device.index >= len(split) or split[device.index] == 0):
        return "gpu_split"
    if device.index < len(reserve) and reserve[device.index] < 0:
        return "autosplit_reserve"
    return None


def _named_devices(settings: ModelSettings, devices: Sequence[Device]) -> list[Device]:
    if settings.gpus is None:
        return list(devices)
    named = (device for entry in settings.gpus for device in _devices_called(entry, settings, devices))
    return list(dict.fromkeys(named))


def _devices_called(entry: int | str, settings: ModelSettings, devices: Sequence[Device]) -> list[Device]:
    """One device, or all the virtual GPUs that were cut from the card with this UUID."""
    if isinstance(entry, int):
        found = [device for device in devices if device.index == entry]
    else:
        found = [device for device in devices if (device.uuid or "").lower().startswith(entry.lower())]
    if len({device.uuid for device in found}) == 1:
        return found
    listing = "; ".join(
        f"{device.index} ({', '.join(filter(None, (device.name, device.uuid)))})" for device in devices
    )
    raise DeviceError(
        f"gpus of {settings.served_id} names {entry}, which "
        f"{'fits several devices' if found else 'is not a device here'}. The devices are: {listing}."
    )
