"""What the launchers share in choosing tiles."""

ROOMY_SHARED_MEMORY_BYTES = 160 * 1024  # consumer chips and the A10 have about 100 KB
LARGEST_SHARED_MEMORY_BYTES = 227 * 1024  # as the H100 has


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
