"""How a device holds an EXL3 matrix, and the bytes that it and its products take.

EXL3 quantizes a rotated matrix. Its product scales the inputs and applies a Hadamard transform to each block
of 128, multiplies by the decoded weights, and then transforms and scales the outputs likewise. A block cannot
be cut, so a shard holds every block that it has a part of. It takes the inputs that it lacks as zeros, and
drops the outputs that are not its own. Both are exact.
"""

from collections.abc import Iterator
from typing import NamedTuple

from loaders.models.shard import Span
from loaders.models.weight_format import EXL3_BLOCK, Codebook, WeightFormat
from loaders.models.weights import Linear

REFERENCE_CHUNK_ELEMENTS = 2**21  # weights that the reference decodes at one time
_REFERENCE_BYTES_PER_WEIGHT = 16


class Run(NamedTuple):
    """Adjacent rows of one module's matrix."""

    module: int  # an index into `Exl3Packing.modules`
    rows: Span

    @property
    def blocks(self) -> Span:
        return self.rows.in_blocks(EXL3_BLOCK)[0]


class Exl3Packing(NamedTuple):
    bits: int
    codebook: Codebook
    columns: Span  # of the checkpoint's matrix
    modules: tuple[str, ...]  # Each has its own input scales.
    runs: tuple[Run, ...]

    @classmethod
    def of(cls, linear: Linear, weight_format: WeightFormat) -> "Exl3Packing":
        modules = tuple(dict.fromkeys(part.module for part in linear.parts))
        runs = (
            Run(modules.index(part.module), rows) for part in linear.parts for rows in part.rows if rows.size
        )
        return cls(weight_format.trellis_bits, weight_format.codebook, linear.columns, modules, tuple(runs))

    @property
    def width(self) -> int:
        """The columns of whole blocks."""
        return self.columns.in_blocks(EXL3_BLOCK)[0].size * EXL3_BLOCK

    @property
    def height(self) -> int:
        """The rows of whole blocks."""
        return sum(run.blocks.size for run in self.runs) * EXL3_BLOCK

    @property
    def nbytes(self) -> int:
        scales = len(self.modules) * self.width + self.height
        return self.height * self.width * self.bits // 8 + 2 * scales + 16 * self.height // EXL3_BLOCK

    def chunks(self, max_blocks: int) -> Iterator[tuple[Run, Span, Span]]:
        """Yields ranges of each run's blocks, as the checkpoint numbers them and as the device does."""
        held = 0
        for run in self.runs:
            for start in range(run.blocks.start, run.blocks.stop, max_blocks):
                size = min(max_blocks, run.blocks.stop - start)
                yield run, Span(start, start + size), Span(held, held + size)
                held += size

    def blocks_within(self, elements: int) -> int:
        """Returns the blocks of rows in the largest chunk that has at most this many weights, or else one."""
        return min(max(1, elements // (EXL3_BLOCK * self.width)), max(run.blocks.size for run in self.runs))

    def reference_scratch_bytes(self, tokens: int) -> int:
        rows = EXL3_BLOCK * self.blocks_within(REFERENCE_CHUNK_ELEMENTS)
        return rows * self.width * _REFERENCE_BYTES_PER_WEIGHT + 8 * tokens * (self.width + rows)
