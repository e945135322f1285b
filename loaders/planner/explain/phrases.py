"""Formats sizes, counts and lists for the sentences that an operator reads."""

from collections.abc import Iterable

from loaders.devices.device import GIB, MIB


def format_bytes(num_bytes: int) -> str:
    if num_bytes >= GIB:
        return f"{num_bytes / GIB:.2f} GiB"
    if 0 < num_bytes < 10 * MIB:
        return f"{-(-num_bytes // 1024)} KiB"
    return f"{num_bytes / MIB:.0f} MiB"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(words: Iterable[object]) -> str:
    *rest, last = map(str, words)
    return f"{', '.join(rest)} and {last}" if rest else last


def format_devices(indices: Iterable[int]) -> str:
    numbers = list(indices)
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"devices {numbers[0]} to {numbers[-1]}"
    return f"device{'' if len(numbers) == 1 else 's'} {format_list(numbers)}"
