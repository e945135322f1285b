"""How a device holds a matrix of one of GGUF's block types, and the bytes that it takes."""

import math
from typing import NamedTuple

from loaders.models.ggml_types import GGML_TYPES, GgmlType
from loaders.models.shard import Span

UNIT_COLUMNS = 32  # the smallest block, and the part of a row that kernels decode at one time
GRID_COLUMNS = 8  # columns that one code of a grid type stands for


class Plane(NamedTuple):
    """Some bits of all the numbers in one field of a row."""

    field: str  # "codes", "scales" with their mins, or "factors", which are `d` with `dmin`
    first_bit: int
    bits: int  # a power of two, so that no number crosses a word
    columns: int  # that share a number
    length: int  # the numbers in a row

    @property
    def run_words(self) -> int:
        """The 32-bit words that a kernel loads together."""
        return 4 if self.columns == 1 else 1

    @property
    def run_units(self) -> int:
        """The units that share those words."""
        return self.columns * self.run_words // self.bits

    @property
    def words(self) -> int:
        return math.ceil(self.length * self.bits / (32 * self.run_words)) * self.run_words


class GgmlPacking(NamedTuple):
    """The file's blocks are taken apart into three fields, and each field into planes of bits.

    Every type then has the same few kinds of aligned arrays, in the file's own number of bits. A plane lists
    its numbers in order, from the lowest bits of a word up.

    Planes with a number for each column are interleaved instead. Of 16 columns, column 8p + 2w + e is in byte
    2e + p of word w, and the next 16 columns take the next bits of the same bytes. A shift and a mask then
    give the four weights that a thread passes to a tensor core.
    """

    kind: str
    columns: int
    block_columns: int  # that share a `d`. A shard that begins within a block repeats its `d` more often.

    @classmethod
    def of(cls, kind: str, columns: Span) -> "GgmlPacking":
        return cls(kind, columns.size, math.gcd(GGML_TYPES[kind].block_columns, columns.start))

    @property
    def type(self) -> GgmlType:
        return GGML_TYPES[self.kind]

    @property
    def width(self) -> int:
        """As in `Packing`, the columns of a dequantized row."""
        return self.columns

    @property
    def planes(self) -> tuple[Plane, ...]:
        own, copies = self.type, 1 + self.type.has_min
        fields = {  # Each has its bits, the most of them in one plane, and the columns that share a number.
            "codes": (own.code_bits, 8, GRID_COLUMNS) if own.index_bits else (own.code_bits, 4, 1),
            "scales": (own.scale_bits * copies, 16, own.group_columns),
            "factors": (0 if own.exponent_scale else 16 * copies, 32, self.block_columns),
        }
        planes = []
        for field, (field_bits, max_bits, columns) in fields.items():
            first_bit = 0
            while first_bit < field_bits:
                bits = min(max_bits, 1 << (field_bits - first_bit).bit_length() - 1)
                planes.append(Plane(field, first_bit, bits, columns, math.ceil(self.columns / columns)))
                first_bit += bits
        return tuple(planes)

    @property
    def row_bytes(self) -> int:
        return 4 * sum(plane.words for plane in self.planes)

    @property
    def grid_bytes(self) -> int:
        """The size of a grid type's points, which have 16 bits for each magnitude."""
        own = self.type
        return own.index_bits and (2 * own.point_columns << own.index_bits)


def can_pack(columns: Span) -> bool:
    """A shard that cuts a unit, as heads of 80 columns may, holds its part of the matrix as floats."""
    return columns.start % UNIT_COLUMNS == columns.stop % UNIT_COLUMNS == 0
