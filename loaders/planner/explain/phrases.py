"""Numbers and lists as the planner's sentences write them."""

from collections.abc import Iterable

from loaders.devices.device import GIB, MIB


def format_bytes(byte_count: int) -> str:
    if byte_count >= GIB:
        return f"{byte_count / GIB:.2f} GiB"
    if 0 < byte_count < 10 * MIB:
        return f"{-(-byte_count // 1024)} KiB"
    return f"{byte_count / MIB:.0f} MiB"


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
