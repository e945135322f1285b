"""Everything that gpuloom knows about NVIDIA's cards and their generations."""

import re
from functools import cache
from typing import NamedTuple


class Generation(NamedTuple):
    """What follows from a compute capability. A row holds from its capability up to the next row's."""

    compute_capability: tuple[int, int]
    context_mib: int  # the CUDA context with cuBLAS, which grows with the threads that a chip can hold
    nvlink_gb_per_s: float  # for one link in one direction
    has_bfloat16: bool = True  # asynchronous copies and FlashAttention came with it
    has_fp8: bool = True  # tensor cores that multiply FP8, at twice the 16-bit rate
    has_hopper_features: bool = False  # TMA and programmatic dependent launch
    nccl_channels: int = 24  # the most rings that NCCL runs over NVLink
    nvls_channels: int = 0  # for multicast through an NVSwitch


GENERATIONS = (
    Generation((0, 0), 512, 25, has_bfloat16=False, has_fp8=False),  # Turing and older
    Generation((8, 0), 784, 25, has_fp8=False),  # Ampere: A100 and A30
    Generation((8, 6), 512, 14.0625, has_fp8=False),  # smaller Ampere chips, whose NVLink joins two cards
    Generation((8, 7), 512, 25, has_fp8=False),  # Orin
    Generation((8, 9), 512, 25),  # Ada
    Generation((9, 0), 784, 25, has_hopper_features=True, nvls_channels=16),  # Hopper
    Generation((10, 0), 784, 50, has_hopper_features=True, nccl_channels=32, nvls_channels=24),  # Blackwell
)


class Card(NamedTuple):
    name: str
    total_mib: int  # as nvidia-smi shows it, with ECC as the card is shipped
    compute_capability: tuple[int, int]
    memory_gb_per_s: int
    pcie_generation: int
    tflops: int = 0  # NVIDIA's rating for dense 16-bit matmuls that accumulate in float32; 0 if unknown
    nvlink_gb_per_s: int = 0  # in one direction; 0 unless every machine with the card has NVLink
    nvlink_group_size: int | None = None  # cards that are all joined directly; None behind an NVSwitch
    pcie_lanes: int = 16
    aliases: tuple[str, ...] = ()


CARDS = (
    Card("P4", 7680, (6, 1), 192, 3),
    Card("P40", 23040, (6, 1), 346, 3),
    Card("P100", 16384, (6, 0), 732, 3),
    Card("T4", 15360, (7, 5), 320, 3, 65),
    # Eight V100s form a cube mesh, in which only groups of four are all joined directly.
    Card("V100-16GB", 16384, (7, 0), 900, 3, 0, 150, nvlink_group_size=4, aliases=("V100",)),
    Card("V100-32GB", 32768, (7, 0), 900, 3, 0, 150, nvlink_group_size=4),
    Card("A2", 15356, (8, 6), 200, 4, pcie_lanes=8),
    Card("A10", 23028, (8, 6), 600, 4, 125),
    Card("A10G", 23028, (8, 6), 600, 4),
    Card("A30", 24576, (8, 0), 933, 4),
    Card("A40", 46068, (8, 6), 696, 4),
    Card("A100-40GB", 40960, (8, 0), 1555, 4, 312, 300, aliases=("A100-SXM4-40GB",)),
    Card("A100-80GB", 81920, (8, 0), 2039, 4, 312, 300, aliases=("A100", "A100-SXM4-80GB")),
    Card("A100-PCIe-40GB", 40960, (8, 0), 1555, 4, 312),
    Card("A100-PCIe-80GB", 81920, (8, 0), 1935, 4, 312, aliases=("A100-PCIe", "A100 80GB PCIe")),
    Card("L4", 23034, (8, 9), 300, 4, 121),
    Card("L20", 46068, (8, 9), 864, 4),
    Card("L40", 46068, (8, 9), 864, 4),
    Card("L40S", 46068, (8, 9), 864, 4, 362),
    Card("H100", 81559, (9, 0), 3350, 5, 989, 450, aliases=("H100-SXM", "H100-80GB", "H100 80GB HBM3")),
    Card("H100-PCIe", 81559, (9, 0), 2000, 5, 756),
    Card("H100-NVL", 95830, (9, 0), 3900, 5, 835),
    Card("H20", 97871, (9, 0), 4000, 5, 0, 450),
    Card("H200", 143771, (9, 0), 4800, 5, 989, 450),
    Card("H200-NVL", 143771, (9, 0), 4800, 5, 835),
    Card("B200", 183359, (10, 0), 8000, 5, 0, 900),
    Card("RTX 8000", 49152, (7, 5), 672, 3),
    Card("RTX A4000", 16376, (8, 6), 448, 4),
    Card("RTX A4500", 20470, (8, 6), 640, 4),
    Card("RTX A5000", 24564, (8, 6), 768, 4),
    Card("RTX A6000", 49140, (8, 6), 768, 4),
    Card("RTX 2000 Ada", 16380, (8, 9), 224, 4, pcie_lanes=8),
    Card("RTX 4000 Ada", 20475, (8, 9), 360, 4),
    Card("RTX 5000 Ada", 32760, (8, 9), 576, 4),
    Card("RTX 6000 Ada", 49140, (8, 9), 960, 4),
    Card("RTX PRO 6000", 97887, (12, 0), 1792, 5),
    Card("GTX 1080 Ti", 11264, (6, 1), 484, 3),
    Card("Titan RTX", 24576, (7, 5), 672, 3),
    Card("RTX 2080 Ti", 11264, (7, 5), 616, 3),
    Card("RTX 3060", 12288, (8, 6), 360, 4, aliases=("RTX 3060 12GB",)),
    Card("RTX 3060 Ti", 8192, (8, 6), 448, 4),
    Card("RTX 3070", 8192, (8, 6), 448, 4),
    Card("RTX 3070 Ti", 8192, (8, 6), 608, 4),
    Card("RTX 3080", 10240, (8, 6), 760, 4),
    Card("RTX 3080 Ti", 12288, (8, 6), 912, 4),
    Card("RTX 3090", 24576, (8, 6), 936, 4, 71),
    Card("RTX 3090 Ti", 24564, (8, 6), 1008, 4),
    Card("RTX 4060", 8188, (8, 9), 272, 4, pcie_lanes=8),
    Card("RTX 4060 Ti 8GB", 8188, (8, 9), 288, 4, pcie_lanes=8),
    Card("RTX 4060 Ti 16GB", 16380, (8, 9), 288, 4, pcie_lanes=8, aliases=("RTX 4060 Ti",)),
    Card("RTX 4070", 12282, (8, 9), 504, 4),
    Card("RTX 4070 Super", 12282, (8, 9), 504, 4),
    Card("RTX 4070 Ti", 12282, (8, 9), 504, 4),
    Card("RTX 4070 Ti Super", 16376, (8, 9), 672, 4),
    Card("RTX 4080", 16376, (8, 9), 717, 4),
    Card("RTX 4080 Super", 16376, (8, 9), 736, 4),
    Card("RTX 4090", 24564, (8, 9), 1008, 4, 165),
    Card("RTX 5060", 8151, (12, 0), 448, 5, pcie_lanes=8),
    Card("RTX 5060 Ti 8GB", 8151, (12, 0), 448, 5, pcie_lanes=8),
    Card("RTX 5060 Ti 16GB", 16311, (12, 0), 448, 5, pcie_lanes=8, aliases=("RTX 5060 Ti",)),
    Card("RTX 5070", 12227, (12, 0), 672, 5),
    Card("RTX 5070 Ti", 16303, (12, 0), 896, 5),
    Card("RTX 5080", 16303, (12, 0), 960, 5),
    Card("RTX 5090", 32607, (12, 0), 1792, 5),
)


# After a card's name, these mark another chip or a vGPU's slice of this one.
_OTHER_CHIP = r" Ti| D\b| Laptop|-\d+[A-Z]\b"


@cache
def generation_of(compute_capability: tuple[int, int]) -> Generation:
    return next(row for row in reversed(GENERATIONS) if row.compute_capability <= compute_capability)


def identify_card(driver_name: str) -> Card | None:
    """Finds the card with the longest name or alias that occurs in the name that the driver reports."""
    cards = {name: card for card in CARDS for name in (card.name, *card.aliases)}
    for name in sorted(cards, key=len, reverse=True):
        if re.search(rf"\b{name.replace('-', '[- ]')}\b(?!{_OTHER_CHIP})", driver_name):
            return cards[name]
    return None
