"""Arithmetic on pairs of 16-bit floats, each pair held in one int32, as the GPU's registers hold them.

Each instruction also has a plain form, which Triton's interpreter runs.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

SIGNS = tl.constexpr(0x80008000 - 2**32)


@triton.constexpr_function
def power_of_two(exponent, dtype):
    return (exponent + dtype.exponent_bias << dtype.fp_mantissa_width) * 0x10001


@triton.jit
def unpair(pairs, DTYPE: tl.constexpr):
    """Adds a last dimension with the low half and the high half."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def both_halves(values, DTYPE: tl.constexpr):
    return values.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def fma(a, b, c, DTYPE: tl.constexpr):
    b, c = tl.cast(b, tl.int32), tl.cast(c, tl.int32)
    if cuda_capability_geq(8):
        NAME: tl.constexpr = "fma.rn.bf16x2" if DTYPE.is_bf16() else "fma.rn.f16x2"
        result = tl.inline_asm_elementwise(
            NAME + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
        )
    else:
        exact = unpair(a, DTYPE).to(tl.float32) * unpair(b, DTYPE).to(tl.float32) + unpair(c, DTYPE)
        low, high = tl.split(exact.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32))
        result = low | high << 16
    return result


@triton.jit
def multiply(a, b, DTYPE: tl.constexpr):
    """Before Hopper, bfloat16 has no multiplication of its own. Adding -0 changes no product."""
    return fma(a, b, SIGNS, DTYPE)


@triton.jit
def spread_bytes(words, HALF: tl.constexpr):
    """Sign-extends the two bytes in one half of each word to 16 bits each."""
    if cuda_capability_geq(8):
        ASM: tl.constexpr = "prmt.b32 $0, $1, 0, 0xB3A2;" if HALF else "prmt.b32 $0, $1, 0, 0x9180;"
        result = tl.inline_asm_elementwise(ASM, "=r,r", [words], tl.int32, True, 1)
    else:
        result = words << 24 - 16 * HALF >> 24 & 0xFFFF | words << 16 - 16 * HALF >> 24 << 16
    return result


@triton.jit
def mma(a, b, c, DTYPE: tl.constexpr):
    """Returns `a @ b + c` for each warp, where `a` is 16 x 16, `b` is 16 x 8, and `c` is in float32.

    Each operand is a tuple of registers, and a register is a flat tensor with one element for each thread.
    Lane 4i + j of a warp has these elements, where a colon stands for 2j and 2j + 1:

        a: [i, :], [i + 8, :], [i, 8 + :], [i + 8, 8 + :]
        b: [:, i], [8 + :, i]
        c: [i, 2j], [i, 2j + 1], [i + 8, 2j], [i + 8, 2j + 1]
    """
    if cuda_capability_geq(8):
        TYPES: tl.constexpr = "bf16.bf16" if DTYPE.is_bf16() else "f16.f16"
        result = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.f32." + TYPES
            + ".f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]],
            (tl.float32, tl.float32, tl.float32, tl.float32), False, 1,
        )  # fmt: skip
    else:
        columns = tl.permute(_lanes_to_rows(b[0], b[1], DTYPE), (0, 2, 1))
        result = ()
        for half in tl.static_range(2):
            product = tl.dot(_lanes_to_rows(a[half], a[half + 2], DTYPE), columns)
            even, odd = tl.split(tl.reshape(product, (c[0].shape[0], 2)))
            result += (c[2 * half] + even, c[2 * half + 1] + odd)
    return result


@triton.jit
def _lanes_to_rows(first, second, DTYPE: tl.constexpr):
    return tl.reshape(unpair(tl.join(first, second), DTYPE), (first.shape[0] // 32, 8, 16))


@triton.jit
def split_four(values):
    """Splits [n, 4] into its four columns."""
    even, odd = tl.split(tl.reshape(values, (values.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def sum_warps(values):
    """Sums [n, warps] by halves. Between warps, `tl.sum` would put all lanes on one bank of shared memory."""
    if values.shape[1] == 1:
        return tl.reshape(values, (values.shape[0],))
    else:  # noqa: RET505 (Triton compiles what follows a return)
        even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        return sum_warps(even + odd)
