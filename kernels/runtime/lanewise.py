"""Comparisons and the exponential on real SIMD vectors, which a softmax needs beyond `simd`."""

import math
from typing import Any

import numpy as np
from llvmlite import ir

from .emit import Emitter, Kind, Typed, Vector, operation


@operation(lambda bits, vector, other: vector)
def select(e: Emitter, kind: Vector, bits: Typed, vector: Typed, other: Typed) -> Any:
    """Lane `i` of `vector` if bit `i` is set, and else the number `other`."""
    flags = e.builder.trunc(e.index(bits), ir.IntType(kind.lanes))
    chosen = e.builder.bitcast(flags, ir.VectorType(ir.IntType(1), kind.lanes))
    return e.builder.select(chosen, vector[1], e.fit(other, kind))


@operation(lambda a, b: b)
def maximum(e: Emitter, kind: Vector, a: Typed, b: Typed) -> Any:
    """The greater in each lane, or `b` if either is NaN."""
    return e.builder.select(e.builder.fcmp_ordered(">", a[1], b[1]), a[1], b[1])


@operation(lambda vector: vector.dtype)
def largest_lane(e: Emitter, kind: Kind, vector: Typed) -> Any:
    """The greatest of the lanes."""
    name = f"llvm.vector.reduce.fmax.v{vector[0].size}f{kind.bitwidth}"
    return e.call(name, vector[0].llvm.element, vector[1])


@operation(lambda number, like: like)
def broadcast(e: Emitter, kind: Vector, number: Typed, like: Typed) -> Any:
    """`number` in every lane."""
    return e.fit(number, kind)


@operation(lambda like: like)
def lowest_finite(e: Emitter, kind: Vector, like: Typed) -> Any:
    """The most negative finite number, in every lane."""
    return kind.llvm(float(np.finfo(kind.real.name).min))


@operation(lambda x: x)
def exp(e: Emitter, kind: Vector, x: Typed) -> Any:
    """`exp(x)` for `x <= 0`, within two roundings. It is 0 where it would be subnormal.

    With `x = n ln 2 + r`, Taylor's series gives `exp(r)`, and `2ⁿ` is built from its bits.
    """
    builder, number, info = e.builder, kind.llvm, np.finfo(kind.real.name)
    integer = ir.VectorType(ir.IntType(info.bits), kind.lanes)
    # Adding this rounds to an integer, and leaves the biased exponent of 2ⁿ in the lowest bits.
    rounder = number(1.5 * 2.0**info.nmant + info.maxexp - 1)
    biased = e.fma(x[1], number(1 / math.log(2)), rounder, kind)
    n, r = builder.fsub(biased, rounder), x[1]
    for part in 355 / 512, -2.1219444005469058e-4:  # ln 2, with a first part that n times is exact.
        r = e.fma(n, number(-part), r, kind)
    degree = 7 if info.bits == 32 else 13
    series = number(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = e.fma(series, r, number(1 / math.factorial(power)), kind)
    exponent = builder.shl(builder.bitcast(biased, integer), integer(info.nmant))
    result = builder.fmul(series, builder.bitcast(exponent, number))
    vanishes = builder.fcmp_ordered("<", x[1], number(float(math.ceil(math.log(info.tiny)))))
    return builder.select(vanishes, number(None), result)
