"""Parses the description of a machine that `--gpus` takes: `24,24,8`, `4xA10G`, `2x3090,1x4090`."""

import difflib
import re
from collections.abc import Sequence

from loaders.devices.cards import CARDS, Card
from loaders.devices.device import GIB, MIB, Device, DeviceError, pcie_bytes_per_s
from loaders.devices.host_memory import HostMemory

_MAX_DEVICES = 64
_MAX_GIB = 1024  # a larger number is a card's name, such as 3090

_ENTRY = re.compile(r"(?:(\d{1,6})\s*[x*\u00d7]\s*)?(.+)", re.IGNORECASE | re.DOTALL)
_GIBIBYTES = re.compile(r"(\d{1,6}(?:\.\d+)?)\s*(?:gi?b?)?", re.IGNORECASE)
_BRAND_WORDS = re.compile(r"nvidia|geforce|tesla|quadro|rtx|gtx|generation|[^a-z0-9]")


def describe_machine(description: str) -> tuple[Device, ...]:
    devices: list[Device] = []
    for entry in description.strip().strip("[]").removesuffix(",").split(","):
        match = _ENTRY.fullmatch(entry.strip())
        count = int(match[1] or 1) if match else 0
        if not match or count == 0:
            raise DeviceError(
                f"--gpus has an entry with no card in it: {entry!r}. Write GiB per card, such as 24,24,8, "
                "or names, such as 4xA10G."
            )
        if len(devices) + count > _MAX_DEVICES:
            raise DeviceError(f"--gpus describes more than {_MAX_DEVICES} cards, the limit for one machine.")
        for _ in range(count):
            devices.append(_device(match[2], devices))
    return tuple(devices)


def describe_host(size: str) -> HostMemory:
    """The machine is taken to be idle."""
    amount = _GIBIBYTES.fullmatch(size.strip())
    if not (amount and float(amount[1])):
        raise DeviceError(f"--host-ram is {size!r}. Write the machine's RAM in GiB, such as 64.")
    total_bytes = int(float(amount[1]) * GIB)
    return HostMemory(total_bytes, total_bytes)


def _device(word: str, earlier: Sequence[Device]) -> Device:
    index, amount = len(earlier), _GIBIBYTES.fullmatch(word)
    if amount and 0 < float(amount[1]) <= _MAX_GIB:
        total_bytes = int(float(amount[1]) * GIB)
        return Device(
            index=index,
            kind="cuda",
            name=f"{float(amount[1]):g} GiB card",
            total_bytes=total_bytes,
            free_bytes=total_bytes,
            compute_capability=(8, 6),
        )
    card = _find_card(word)
    driver_mib = min(card.total_mib // 50, 768)  # an allowance for what the driver keeps of an idle card
    return Device(
        index=index,
        kind="cuda",
        name=card.name,
        total_bytes=card.total_mib * MIB,
        free_bytes=(card.total_mib - driver_mib) * MIB,
        compute_capability=card.compute_capability,
        memory_bytes_per_s=card.memory_gb_per_s * 1e9,
        link_bytes_per_s=pcie_bytes_per_s(card.pcie_generation, card.pcie_lanes),
        nvlink_group=_nvlink_group(card, earlier) if card.nvlink_gb_per_s else None,
        nvlink_bytes_per_s=card.nvlink_gb_per_s * 1e9,
    )


def _nvlink_group(card: Card, earlier: Sequence[Device]) -> int:
    """Cards of one kind fill one group after another. A group is numbered by its first device."""
    indices = [*(device.index for device in earlier if device.name == card.name), len(earlier)]
    size = card.nvlink_group_size or _MAX_DEVICES
    return indices[(len(indices) - 1) // size * size]


def _find_card(word: str) -> Card:
    cards = {_normalize(name): card for card in CARDS for name in (card.name, *card.aliases)}
    if card := cards.get(_normalize(word)):
        return card
    nearest = difflib.get_close_matches(_normalize(word), cards, n=1)
    hint = f" Did you mean {cards[nearest[0]].name}?" if nearest else ""
    raise DeviceError(
        f"--gpus holds {word!r}, which is neither a known card nor a size (above 0, up to {_MAX_GIB} "
        f"GiB).{hint} Give any other card by its GiB. Known cards: {', '.join(card.name for card in CARDS)}."
    )


def _normalize(name: str) -> str:
    """`NVIDIA GeForce RTX 3090` and `3090` become the same name, as do `A100-40GB` and `a100 40`."""
    return re.sub(r"(?<=\d{3})g$|(?<=\d)gi?b$", "", _BRAND_WORDS.sub("", name.lower()))
