"""Narrow floats, converted by their bits, so that GPUs without FP8 instructions can read them too."""

import triton
import triton.language as tl


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Its bits are those of a float16 that is 2 ** 8 times smaller, subnormals included."""
    bits = codes.to(tl.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def from_e2m1(codes: tl.tensor) -> tl.tensor:
    """Likewise, by 2 ** 14."""
    bits = codes.to(tl.uint16)
    return ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def from_e8m0(codes: tl.tensor) -> tl.tensor:
    return (codes.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Saturating, to the nearest, and ties to even."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # Beside 2 ** 14, a float32's last bit is worth a subnormal's, so the addition does the rounding.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (sign | tl.where(size < 0.015625, subnormal, normal)).to(tl.uint8)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Still float32, but with the error that the reference has from keeping it in `dtype`."""
    return x.to(dtype).to(tl.float32)
