"""The block types of GGUF files, each as a case of one formula.

    weight = d * (scale - scale_zero) * (value - zero) - dmin * min

A block of 32 or 256 columns has a float16 `d`, and perhaps a `dmin`. A group of 16 or 32 columns has an
integer `scale`, and perhaps a `min`. Where a type lacks one of these factors, it is 1. A value is a byte: the
code itself, or what the code selects from a table.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

GgmlKind = Literal[
    "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS",
    "MXFP4", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S",
]  # fmt: skip


class GgmlType(NamedTuple):
    block_columns: int
    block_bytes: int  # in the file
    code_bits: int
    zero: int = 0
    group_columns: int = 32
    scale_bits: int = 0
    scale_zero: float = 0.0
    has_min: bool = False  # A min has as many bits as a scale.
    exponent_scale: bool = False  # There is no `d`, and the scale stands for 2 ** (scale - 128).
    table: tuple[int, ...] = ()  # the number for each code, to which `zero` is added to make its value
    # In a grid type, a code stands for 8 columns. Its lowest bits are their signs. The rest are one index of
    # a point with 8 magnitudes, or two indices of points with 4.
    sign_bits: int = 0  # With 7, the eighth sign makes the number of negative signs even.
    index_bits: int = 0
    scale_step: float = 1.0  # a constant factor of every weight

    @property
    def point_columns(self) -> int:
        return 8 * self.index_bits // (self.code_bits - self.sign_bits)


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _grid_type(
    block_bytes: int, signs: int, indices: int, index_bits: int, group_columns: int, scale_step: float
) -> GgmlType:
    return GgmlType(
        256, block_bytes, signs + indices * index_bits, 64, group_columns, scale_bits=4, scale_zero=-0.5,
        sign_bits=signs, index_bits=index_bits, scale_step=scale_step,
    )  # fmt: skip


# The 6-bit scales of Q4_K, Q5_K and IQ4_XS are held as bytes. That takes under 3% more memory than the file,
# and far fewer instructions.
GGML_TYPES: Mapping[str, GgmlType] = {
    "Q8_0": GgmlType(32, 34, 8, zero=128),
    "Q4_0": GgmlType(32, 18, 4, zero=8),
    "Q4_1": GgmlType(32, 20, 4, has_min=True),
    "Q5_0": GgmlType(32, 22, 5, zero=16),
    "Q5_1": GgmlType(32, 24, 5, has_min=True),
    "Q2_K": GgmlType(256, 84, 2, group_columns=16, scale_bits=4, has_min=True),
    "Q3_K": GgmlType(256, 110, 3, zero=4, group_columns=16, scale_bits=6, scale_zero=32.0),
    "Q4_K": GgmlType(256, 144, 4, scale_bits=8, has_min=True),
    "Q5_K": GgmlType(256, 176, 5, scale_bits=8, has_min=True),
    "Q6_K": GgmlType(256, 210, 6, zero=32, group_columns=16, scale_bits=8, scale_zero=128.0),
    "IQ4_NL": GgmlType(32, 18, 4, zero=128, table=_NON_LINEAR),
    "IQ4_XS": GgmlType(256, 136, 4, zero=128, scale_bits=8, scale_zero=32.0, table=_NON_LINEAR),
    "MXFP4": GgmlType(32, 17, 4, zero=16, scale_bits=8, exponent_scale=True, table=_TWICE_E2M1),
    "IQ2_XXS": _grid_type(66, signs=7, indices=1, index_bits=8, group_columns=32, scale_step=0.25),
    "IQ2_XS": _grid_type(74, signs=7, indices=1, index_bits=9, group_columns=16, scale_step=0.25),
    "IQ2_S": _grid_type(82, signs=8, indices=1, index_bits=10, group_columns=16, scale_step=0.25),
    "IQ3_XXS": _grid_type(98, signs=7, indices=2, index_bits=8, group_columns=32, scale_step=0.5),
    "IQ3_S": _grid_type(110, signs=8, indices=2, index_bits=9, group_columns=32, scale_step=2.0),
}
