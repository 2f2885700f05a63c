"""Real and complex arithmetic for kernels, so that each is written once for both.

Triton has no complex type. Here a number is a tuple of tiles, `(real,)` or `(real, imaginary)`, and
an array is such a tuple of pointers. Lengths are known when compiling, so real code pays nothing.
"""

import triton
import triton.language as tl


@triton.jit
def fetch(array: tl.tuple, at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """`array[at]` in its own type, with zeros where `mask` is false."""
    return [tl.load(part + len(array) * at, mask, 0.0) for part in array]


@triton.jit
def load(array: tl.tuple, at: tl.tensor, mask: tl.tensor, ONCE: tl.constexpr = False) -> tl.tuple:
    """`fetch`, with 16-bit types widened to float32. What is read `ONCE` leaves the cache first."""
    wide: tl.constexpr = tl.float64 if array[0].dtype.element_ty == tl.float64 else tl.float32
    policy: tl.constexpr = "evict_first" if ONCE else ""
    at = at * len(array)
    return [tl.load(part + at, mask, 0.0, eviction_policy=policy).to(wide) for part in array]


@triton.jit
def store(
    array: tl.tuple, at: tl.tensor, number: tl.tuple, mask: tl.tensor, ONCE: tl.constexpr = False
) -> None:
    policy: tl.constexpr = "evict_first" if ONCE else ""
    for i in tl.static_range(len(array)):
        tl.store(array[i] + len(array) * at, number[i], mask, eviction_policy=policy)


@triton.jit
def zeros(array: tl.tuple, shape: tl.constexpr) -> tl.tuple:
    """A tile in which to sum what goes into `array`."""
    wide: tl.constexpr = tl.float64 if array[0].dtype.element_ty == tl.float64 else tl.float32
    return [tl.full(shape, 0.0, wide) for _ in array]


@triton.jit
def times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """`a * b`, where `a` may be real although `b` is complex."""
    if len(a) == 2:
        product = [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]
    else:
        product = [a[0] * part for part in b]
    return product


@triton.jit
def plus(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return [a[0] + b[0], a[1] + b[1]] if len(a) == 2 else [a[0] + b[0]]


@triton.jit
def quotient(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """A real `top / bottom`, or 0 where `bottom` is. Triton's float32 division is not exact."""
    return tl.where(bottom == 0, 0.0, top / bottom.to(tl.float64)).to(bottom.dtype)


@triton.jit
def total(number: tl.tuple, axis: tl.constexpr) -> tl.tuple:
    return [tl.sum(part, axis, keep_dims=True) for part in number]


@triton.jit
def inner(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """`aᴴ b`, over the whole of two tiles."""
    if len(a) == 2:
        sums = [tl.sum(a[0] * b[0] + a[1] * b[1]), tl.sum(a[0] * b[1] - a[1] * b[0])]
    else:
        sums = [tl.sum(a[0] * b[0])]
    return sums


@triton.jit
def squares(a: tl.tuple) -> tl.tensor:
    """`|a|²`, element by element."""
    return a[0] * a[0] + a[1] * a[1] if len(a) == 2 else a[0] * a[0]


@triton.jit
def matmul(a: tl.tuple, b: tl.tuple, sums: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """`sums + a @ b` for factors of one type, on the tensor cores where they take it."""
    wide: tl.constexpr = sums[0].dtype
    real = tl.dot(a[0], b[0], sums[0], PRECISION, out_dtype=wide)
    if len(a) == 2:
        imaginary = tl.dot(a[0], b[1], sums[1], PRECISION, out_dtype=wide)
        result = [
            tl.dot(-a[1], b[1], real, PRECISION, out_dtype=wide),
            tl.dot(a[1], b[0], imaginary, PRECISION, out_dtype=wide),
        ]
    else:
        result = [real]
    return result


@triton.jit
def blend(
    out: tl.tuple,
    at: tl.tensor,
    number: tl.tuple,
    mask: tl.tensor,
    alpha: tl.tuple,
    beta: tl.tuple,
    ONCE: tl.constexpr = False,
) -> None:
    """`out[at] = alpha * number + beta * out[at]`. No `alpha` is 1; no `beta` reads nothing."""
    if alpha is not None:
        number = times([tl.load(part) for part in alpha], number)
    if beta is not None:
        number = plus(number, times([tl.load(part) for part in beta], load(out, at, mask)))
    store(out, at, number, mask, ONCE)
