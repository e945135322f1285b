"""A device that one worker can run on: a GPU, a MIG instance, a virtual GPU or the CPU."""

from typing import Literal

import msgspec

from loaders.devices.cards import Generation, generation_of
from loaders.errors import GpuloomError

MIB = 2**20
GIB = 2**30

# The cost model treats an unknown card as a 24 GiB Ampere card in a PCIe 4 slot.
TYPICAL_MEMORY_BYTES_PER_S = 600e9
TYPICAL_LINK_BYTES_PER_S = 8e9
PCIE_LATENCY_S = 6e-6
NVLINK_LATENCY_S = 0.6e-6

# Jetson's Xavier, Orin and Thor (which CUDA 13 renumbered), and DGX Spark's GB10.
_INTEGRATED_CAPABILITIES = ((7, 2), (8, 7), (10, 1), (11, 0), (12, 1))


class DeviceError(GpuloomError):
    """The machine's devices cannot be read, or a setting names one that is not there."""


class Device(msgspec.Struct, frozen=True, kw_only=True):
    index: int  # its number in `gpus`, `gpu_split` and the plan
    kind: Literal["cuda", "cpu"]
    name: str
    total_bytes: int
    free_bytes: int
    uuid: str | None = None  # as CUDA_VISIBLE_DEVICES takes it; virtual GPUs on one card share it
    compute_capability: tuple[int, int] = (0, 0)
    virtual: bool = False
    # Only the cost model reads the remaining fields. Link figures are for one direction and one hop.
    memory_bytes_per_s: float = TYPICAL_MEMORY_BYTES_PER_S
    link_bytes_per_s: float = TYPICAL_LINK_BYTES_PER_S  # to any other device
    link_latency_s: float = PCIE_LATENCY_S
    nvlink_group: int | None = None  # NVLink joins every pair of the devices that have the same number
    nvlink_bytes_per_s: float = 0.0

    @property
    def generation(self) -> Generation:
        return generation_of(self.compute_capability)

    @property
    def lacks_bfloat16(self) -> bool:
        return self.kind == "cuda" and not self.generation.has_bfloat16

    @property
    def runs_triton(self) -> bool:
        """The Triton kernels need Ampere's bfloat16 and async copies; older cards run the reference ones."""
        return self.kind == "cuda" and self.generation.has_bfloat16

    @property
    def is_integrated(self) -> bool:
        """An integrated GPU has no memory of its own, and uses the host's."""
        return self.compute_capability in _INTEGRATED_CAPABILITIES

    @property
    def is_host(self) -> bool:
        """Whether it is the real CPU. A virtual GPU on the CPU is planned as a card would be."""
        return self.kind == "cpu" and not self.virtual

    @property
    def host_link_bytes_per_s(self) -> float:
        """Pinned memory crosses the bus once, at about 80% of the wire rate."""
        return self.memory_bytes_per_s if self.kind == "cpu" else 0.8 * 2 * self.link_bytes_per_s

    @property
    def label(self) -> str:
        return f"device {self.index} ({self.name})"


def pcie_bytes_per_s(generation: int, lanes: int) -> float:
    """Returns half the wire rate: most cards exchange data through host memory, crossing the bus twice."""
    return lanes * 0.985e9 * 2.0 ** (generation - 3) / 2
