"""The features of GPU generations that the kernels and their launchers depend on."""

DATACENTER_SHARED_MEMORY_BYTES = 160 * 1024  # consumer GPUs and the A10 have about 100 KB
LARGEST_SHARED_MEMORY_BYTES = 227 * 1024  # as the H100 has


def next_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
