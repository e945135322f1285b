"""EXL3 matrices, and their decoding in torch. `Exl3Packing` explains their product.

The rotated matrix is stored in tiles of 16 x 16 weights. A tile is a circular stream of bits, highest first,
to which each weight adds `bits`. The 16 bits that end with a weight's own are its state, and the codebook
hashes a state to a float16. Weights follow each other as a tensor core's lanes hold them: lane 4i + j has
columns 2j, 2j + 1, 2j + 8 and 2j + 9 of row i, and then those of row i + 8.
"""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from loaders.models.shard import Span
from loaders.models.weight_format import EXL3_BLOCK, EXL3_TILE, Codebook
from loaders.planner.exl3_packing import REFERENCE_CHUNK_ELEMENTS, Exl3Packing

# Every codebook begins with state * multiplier + increment, in 32 bits. These are signed.
MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED - 2**32, "mul1": 0x83DCD12D - 2**32}
INCREMENTS = {"3inst": 64248484, "mcg": 0, "mul1": 0}
# 3inst and mcg then make each half a float16 of moderate size, and add the two.
HALVES_MASK, HALVES_FLIP = 0x8FFF8FFF - 2**32, 0x3B603B60
# mul1 adds the four bytes to 1024, and applies this factor and offset, which are the bits of float16s.
SUM_FACTOR, SUM_OFFSET = 0x1EEE, 0xC931 - 2**16

JOINED_TILES = 4
_LANES = 32


@dataclass(frozen=True)
class Exl3Matrix:
    """For stacked experts, each tensor has a leading expert dimension.

    A lane has `bits` bytes of each tile. `words` joins those of 4 adjacent tiles into `bits` words, so that
    every lane of a kernel finds its states with the same shifts.
    """

    packing: Exl3Packing
    words: Tensor  # int32 [height / 16, width / 64, bits, lanes]
    input_scales: Tensor  # float16 [modules, width]
    output_scales: Tensor  # float16 [height]
    # int32 [height / 128, 4]: for each block, its module, the output column of its first row, and the range
    # of output columns that its run has
    blocks: Tensor

    @classmethod
    def empty(cls, packing: Exl3Packing, experts: int, device: torch.device) -> "Exl3Matrix":
        blocks, start = [], 0
        for run in packing.runs:
            first = start - run.rows.start % EXL3_BLOCK
            stop = start + run.rows.size
            blocks += [(run.module, column, start, stop) for column in range(first, stop, EXL3_BLOCK)]
            start = stop
        tiles = packing.height // EXL3_TILE, packing.width // (JOINED_TILES * EXL3_TILE)
        return cls(
            packing,
            torch.empty(experts, *tiles, packing.bits, _LANES, dtype=torch.int32, device=device),
            torch.empty(experts, len(packing.modules), packing.width, dtype=torch.float16, device=device),
            torch.empty(experts, packing.height, dtype=torch.float16, device=device),
            torch.tensor(blocks, dtype=torch.int32, device=device).repeat(experts, 1, 1),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dequantized matrix."""
        rows = sum(run.rows.size for run in self.packing.runs)
        return (*self.output_scales.shape[:-1], rows, self.packing.columns.size)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.input_scales.nbytes + self.output_scales.nbytes + self.blocks.nbytes

    def __getitem__(self, expert: int) -> "Exl3Matrix":
        return replace(self, **{each.name: getattr(self, each.name)[expert] for each in fields(self)[1:]})

    def part(self, blocks: Span) -> tuple[Tensor, Tensor]:
        """Returns views of the words and the output scales of some blocks of rows."""
        tiles, rows = blocks.times(EXL3_BLOCK // EXL3_TILE), blocks.times(EXL3_BLOCK)
        return self.words[tiles.start : tiles.stop], self.output_scales[rows.start : rows.stop]


def pack_trellis(trellis: Tensor) -> Tensor:
    """Turns a checkpoint's int16 [columns / 16, rows / 16, 16 * bits] into `Exl3Matrix.words`."""
    column_tiles, row_tiles, bits = *trellis.shape[:2], trellis.shape[2] // EXL3_TILE
    streams = _reverse_bytes(trellis).view(
        column_tiles // JOINED_TILES, JOINED_TILES, row_tiles, _LANES, bits
    )
    return _reverse_bytes(streams.permute(2, 0, 3, 1, 4).flatten(3)).view(torch.int32).transpose(2, 3)


def decode(words: Tensor, codebook: Codebook) -> Tensor:
    """Returns the rotated matrix, as float16 [rows, columns]."""
    row_tiles, _, bits, _ = words.shape
    streams = _reverse_bytes(words.transpose(2, 3)).view(row_tiles, -1, _LANES, JOINED_TILES, bits)
    streams = streams.transpose(2, 3).reshape(row_tiles, -1, _LANES * bits).int()
    windows = streams.roll(2, -1) << 16 | streams.roll(1, -1) << 8 | streams
    del streams
    ends = bits * torch.arange(1, EXL3_TILE**2 + 1, dtype=torch.int32, device=words.device)
    states = windows.index_select(2, (ends - 1) // 8).bitwise_right_shift_(-ends % 8).bitwise_and_(0xFFFF)
    del windows
    values = _look_up(states, codebook).view(row_tiles, -1, 8, 4, 2, 2, 2)
    return values.permute(0, 4, 2, 1, 5, 3, 6).reshape(row_tiles * EXL3_TILE, -1)


def _look_up(states: Tensor, codebook: Codebook) -> Tensor:
    """Overwrites `states`. The arithmetic is exact in float32, so it rounds once, as in float16."""
    hashes = states.mul_(MULTIPLIERS[codebook]).add_(INCREMENTS[codebook]).unsqueeze(-1)
    if codebook != "mul1":
        low, high = hashes.bitwise_and_(HALVES_MASK).bitwise_xor_(HALVES_FLIP).view(torch.float16).unbind(-1)
        return low + high
    factor, offset = torch.tensor([SUM_FACTOR, SUM_OFFSET], dtype=torch.int16).view(torch.float16).tolist()
    sums = torch.full_like(states, 1024, dtype=torch.float32)
    for byte in hashes.view(torch.uint8).unbind(-1):
        sums += byte
    return sums.mul_(factor).add_(offset).half()


def _reverse_bytes(values: Tensor) -> Tensor:
    """Reverses each 4 bytes along the last dimension, and returns them as uint8."""
    return (
        values.contiguous().flatten().view(torch.uint8).view(*values.shape[:-1], -1, 4).flip(-1).flatten(-2)
    )


def unpack_scales(stored: Tensor) -> Tensor:
    """Old files have only signs, 16 to an int16, with the first in its lowest bit."""
    if stored.dtype == torch.float16:
        return stored
    return (1 - 2 * (stored[:, None] >> torch.arange(16, device=stored.device) & 1)).flatten().half()


def hadamard(values: Tensor) -> Tensor:
    """Applies Sylvester's orthonormal transform, its own inverse, to each block of the last dimension."""
    matrix, signs = values.new_full((1, 1), EXL3_BLOCK**-0.5), values.new_tensor([[1, 1], [1, -1]])
    while len(matrix) < EXL3_BLOCK:
        matrix = torch.kron(signs, matrix)
    return (values.reshape(-1, EXL3_BLOCK) @ matrix).view(values.shape)


def reconstruct(words: Tensor, input_scales: Tensor, output_scales: Tensor, codebook: Codebook) -> Tensor:
    """Returns whole blocks of one module's matrix in float32, with the rotation undone."""
    return hadamard((hadamard(decode(words, codebook).float()) * input_scales).T).T * output_scales[:, None]


def exl3_matmul(inputs: Tensor, matrix: Exl3Matrix, output: Tensor) -> None:
    """The reference product, in float32. It decodes a bounded chunk of rows at a time."""
    packing, filled = matrix.packing, 0
    skipped = packing.columns.start % EXL3_BLOCK
    padding = skipped, packing.width - skipped - packing.columns.size
    for run, stored, held in packing.chunks(packing.blocks_within(REFERENCE_CHUNK_ELEMENTS)):
        rotated = hadamard(pad(inputs.float(), padding).mul_(matrix.input_scales[run.module]))
        words, scales = matrix.part(held)
        results = hadamard(rotated @ decode(words, packing.codebook).float().T).mul_(scales)
        first = stored.start * EXL3_BLOCK
        results = results[:, max(0, run.rows.start - first) : run.rows.stop - first]
        output[:, filled : filled + results.shape[1]] = results
        filled += results.shape[1]
        del rotated, results
