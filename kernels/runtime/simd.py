"""Raw pointers and explicit SIMD vectors for Numba kernels.

Numba offers neither, and its loop vectoriser cannot keep a tile of sums in registers or cope with
operands that alias. Wherever a factor is expected, a scalar is broadcast and a narrower type is
widened. A tile is a tuple of vectors.
"""

import operator
from contextlib import suppress
from typing import Any

from llvmlite import binding, ir
from numba import config, types

from .emit import I32, I64, Emitter, Kind, Typed, Vector, constant, operation

_FEATURES = config.CPU_FEATURES or ""
if config.CPU_FEATURES is None and config.ENABLE_AVX:
    with suppress(RuntimeError):  # LLVM cannot tell on every platform.
        _FEATURES = binding.get_host_cpu_features().flatten()
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16


def _pointer_to(array: types.Type) -> Any:
    if isinstance(array, types.BaseTuple):
        return types.BaseTuple.from_types([_pointer_to(item) for item in array])
    if array.layout != "C":
        raise TypeError(f"kernels take C-contiguous arrays, not {array}")
    return types.CPointer(array.dtype)


@operation(_pointer_to)
def raw(e: Emitter, kind: Kind, array: Typed) -> Any:
    """The data of an array, or of each in a tuple: flat, and indexed with no wrap-around."""

    def data(array_type: types.Type, value: ir.Value) -> Any:
        return e.context.make_array(array_type)(e.context, e.builder, value).data

    if isinstance(kind, types.CPointer):
        return data(*array)
    items = zip(array[0], e.members(array[1]), strict=True)
    return e.context.make_tuple(e.builder, kind, [data(*item) for item in items])


@operation(lambda numbers, j: getattr(numbers, "dtype", numbers))
def item(e: Emitter, kind: Kind, numbers: Typed, j: Typed) -> Any:
    """`numbers[j]` of a contiguous array, or a plain number itself."""
    if not isinstance(numbers[0], types.Array):
        return numbers[1]
    data = e.context.make_array(numbers[0])(e.context, e.builder, numbers[1]).data
    return e.builder.load(e.builder.gep(data, [e.index(j)]))


@operation(lambda pointer, by: pointer)
def shift(e: Emitter, kind: Kind, pointer: Typed, by: Typed) -> Any:
    """A pointer `by` elements further on."""
    return e.address(pointer, by)


@operation(lambda counter: types.int64)
def claim(e: Emitter, kind: Kind, counter: Typed) -> Any:
    """`counter[0]`, which is raised by one atomically."""
    return e.builder.atomic_rmw("add", counter[1], I64(1), "monotonic")


@operation(lambda index, extent: types.boolean)
def outside(e: Emitter, kind: Kind, index: Typed, extent: Typed) -> Any:
    """`not 0 <= index < extent`, in one comparison."""
    return e.builder.icmp_unsigned(">=", e.index(index), e.index(extent))


@operation(lambda pointer, at, count: types.void)
def prefetch(e: Emitter, kind: Kind, pointer: Typed, at: Typed, count: Typed) -> None:
    """Start to bring `pointer[at : at + count]`, for a constant count, into the cache.

    Any address is harmless. NumPy's arrays do not start on a cache line, so the last element may
    lie in one line more than the count suggests.
    """
    first = e.builder.bitcast(e.builder.gep(pointer[1], [e.index(at)]), ir.IntType(8).as_pointer())
    last = (constant(count[0]) - 1) * pointer[0].dtype.bitwidth // 8
    for byte in *range(0, last, 64), last:
        address = e.builder.gep(first, [I64(byte)])
        e.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@operation(
    lambda pointer, n: types.literal(constant(n) * REGISTER_BYTES * 8 // pointer.dtype.bitwidth)
)
def lanes_in(e: Emitter, kind: Kind, pointer: Typed, registers: Typed) -> Any:
    """How many of `pointer`'s elements fill so many registers, as a constant."""
    return I64(kind.literal_value)


@operation(lambda pointer, lanes: Vector(pointer.dtype, constant(lanes)))
def zeros(e: Emitter, kind: Vector, pointer: Typed, lanes: Typed) -> Any:
    """A vector of `pointer`'s element type. `lanes` is a constant."""
    return kind.llvm(None)


@operation(lambda pointer, at, like, count: like)
def load(e: Emitter, kind: Vector, pointer: Typed, at: Typed, like: Typed, count: Typed) -> Any:
    """`pointer[at:]` as a vector like `like`. Lanes from `count` on are zero, and are not read."""
    stored = Vector(pointer[0].dtype, kind.lanes)
    return e.fit((stored, e.access(e.address(pointer, at), stored, e.index(count))), kind)


@operation(lambda pointer, at, vector, count: types.void)
def store(e: Emitter, kind: Kind, pointer: Typed, at: Typed, vector: Typed, count: Typed) -> None:
    """Write the first `count` lanes to `pointer[at:]`, whose type is the vector's."""
    e.access(e.address(pointer, at), vector[0], e.index(count), vector[1])


@operation(lambda pointer, indices, at, like: like)
def gather(e: Emitter, kind: Vector, pointer: Typed, indices: Typed, at: Typed, like: Typed) -> Any:
    """`pointer[indices[at:]]`, by scalar loads: gather instructions are slow on most CPUs."""
    first = e.address(indices, at)
    wanted = [e.builder.load(e.builder.gep(first, [I64(i)])) for i in range(kind.lanes)]
    found = [e.builder.load(e.address(pointer, (indices[0].dtype, i))) for i in wanted]
    return e.from_scalars(found, kind)


@operation(lambda vector, lengths, at, position: vector)
def keep(
    e: Emitter, kind: Vector, vector: Typed, lengths: Typed, at: Typed, position: Typed
) -> Any:
    """The vector, with zero in each lane `i` where `position >= lengths[at + i]` (unsigned)."""
    stored = ir.VectorType(e.context.get_value_type(lengths[0].dtype), kind.lanes)
    narrow = e.builder.load(e.builder.bitcast(e.address(lengths, at), stored.as_pointer()), align=1)
    limits = e.builder.zext(narrow, ir.VectorType(I32, kind.lanes))
    live = e.below(e.repeat(e.index(position), kind.lanes), limits, kind)
    return e.builder.select(live, vector[1], kind.llvm(None))


@operation(lambda a, b, c: c)
def fma(e: Emitter, kind: Vector, a: Typed, b: Typed, c: Typed) -> Any:
    """`a * b + c`."""
    return e.fma(e.fit(a, kind), e.fit(b, kind), c[1], kind)


@operation(lambda a, vector: vector)
def times(e: Emitter, kind: Vector, a: Typed, vector: Typed) -> Any:
    """`a * vector`."""
    return e.fma(e.fit(a, kind), vector[1], e.neg(kind.llvm(None)), kind)


@operation(lambda vector: vector)
def conj(e: Emitter, kind: Vector, vector: Typed) -> Any:
    """The complex conjugate."""
    if not kind.is_complex:
        return vector[1]
    return e.pick(vector[1], [i + i % 2 * kind.size for i in range(kind.size)], e.neg(vector[1]))


@operation(lambda pointer: pointer.dtype)
def zero(e: Emitter, kind: Kind, pointer: Typed) -> Any:
    """The scalar 0 of `pointer`'s element type."""
    return e.context.get_constant_null(kind)


@operation(lambda vector, i: vector.dtype)
def lane(e: Emitter, kind: Kind, vector: Typed, i: Typed) -> Any:
    """`vector[i]`."""
    if not vector[0].is_complex:
        return e.builder.extract_element(vector[1], e.index(i))
    first = e.builder.shl(e.index(i), I64(1))
    parts = [e.builder.extract_element(vector[1], e.builder.add(first, I64(j))) for j in (0, 1)]
    return e.struct(parts)


@operation(lambda vector: vector.dtype)
def total(e: Emitter, kind: Kind, vector: Typed) -> Any:
    """The sum of the lanes, whose number is a power of two, by halving."""
    source, sums = vector
    size, parts = source.size, source.size // source.lanes
    while size > parts:
        size //= 2
        sums = e.builder.fadd(e.pick(sums, range(size)), e.pick(sums, range(size, 2 * size)))
    scalars = [e.builder.extract_element(sums, I32(i)) for i in range(parts)]
    return e.struct(scalars) if source.is_complex else scalars[0]


@operation(lambda item, rows: types.UniTuple(item, constant(rows)))
def tile(e: Emitter, kind: Kind, item: Typed, rows: Typed) -> Any:
    """A tuple of `rows` copies of a vector. `rows` is a constant."""
    return e.context.make_tuple(e.builder, kind, [item[1]] * kind.count)


@operation(lambda pointer, at, step, vector, sums: sums)
def outer_fma(
    e: Emitter, kind: Kind, pointer: Typed, at: Typed, step: Typed, vector: Typed, sums: Typed
) -> Any:
    """The tile whose row `i` is `pointer[at + i * step] * vector + sums[i]`."""
    rows, first = [], e.address(pointer, at)
    for i, row in enumerate(e.members(sums[1])):
        factor = e.builder.load(e.builder.gep(first, [e.builder.mul(e.index(step), I64(i))]))
        factors = e.fit((pointer[0].dtype, factor), kind.dtype)
        rows.append(e.fma(factors, vector[1], row, kind.dtype))
    return e.context.make_tuple(e.builder, kind, rows)


@operation(lambda pointer, at, step, count, vector, sums: sums)
def rows_fma(
    e: Emitter,
    kind: Kind,
    pointer: Typed,
    at: Typed,
    step: Typed,
    count: Typed,
    vector: Typed,
    sums: Typed,
) -> Any:
    """The tile whose row `i` is `load(pointer, at + i * step, count) * vector + sums[i]`."""
    rows, first = [], e.address(pointer, at)
    stored = Vector(pointer[0].dtype, kind.dtype.lanes)
    for i, row in enumerate(e.members(sums[1])):
        address = e.builder.gep(first, [e.builder.mul(e.index(step), I64(i))])
        factors = e.fit((stored, e.access(address, stored, e.index(count))), kind.dtype)
        rows.append(e.fma(factors, vector[1], row, kind.dtype))
    return e.context.make_tuple(e.builder, kind, rows)


@operation(lambda out, at, value, alpha, beta, count: types.void)
def blend(
    e: Emitter,
    _: Kind,
    out: Typed,
    at: Typed,
    value: Typed,
    alpha: Typed,
    beta: Typed,
    count: Typed,
) -> None:
    """`out[at:] = alpha * value + beta * out[at:]` on `count` lanes, for a vector or a scalar.

    Factors of 1 and 0 are skipped: `beta = 0` must not read `out`, and a complex 1 times an
    infinity would make a NaN.
    """
    kind = value[0] if isinstance(value[0], Vector) else Vector(out[0].dtype, 1)
    builder, address, lanes = e.builder, e.address(out, at), e.index(count)

    def differs(factor: Typed, number: int) -> Any:
        given = e.context.cast(builder, I64(number), types.int64, factor[0])
        return e.context.generic_compare(builder, operator.ne, [factor[0]] * 2, [factor[1], given])

    result = e.variable(e.fit(value, kind))
    scales, adds = differs(alpha, 1), differs(beta, 0)
    with builder.if_then(builder.or_(scales, adds), likely=False):
        plain = builder.load(result)
        scaled = e.fma(e.fit(alpha, kind), plain, e.neg(kind.llvm(None)), kind)
        builder.store(builder.select(scales, scaled, plain), result)
        with builder.if_then(adds):
            earlier = e.access(address, kind, lanes)
            builder.store(e.fma(e.fit(beta, kind), earlier, builder.load(result), kind), result)
    e.access(address, kind, lanes, builder.load(result))


@operation(lambda pointer, starts, rows: types.void)
def subtract_rows(e: Emitter, _: Kind, pointer: Typed, starts: Typed, rows: Typed) -> None:
    """Subtract row `i` of a tile from `pointer[starts[i]:]`."""
    kind = rows[0].dtype
    for i, row in enumerate(e.members(rows[1])):
        start = starts[0].dtype, e.builder.load(e.builder.gep(starts[1], [I64(i)]))
        address = e.builder.bitcast(e.address(pointer, start), kind.llvm.as_pointer())
        difference = e.builder.fsub(e.builder.load(address, align=1), row)
        e.builder.store(difference, address, align=1)


@operation(lambda pointer, step, rows: types.void)
def store_rows(e: Emitter, _: Kind, pointer: Typed, step: Typed, rows: Typed) -> None:
    """Write row `i` of a tile to `pointer[i * step :]`."""
    for i, row in enumerate(e.members(rows[1])):
        address = e.builder.gep(pointer[1], [e.builder.mul(e.index(step), I64(i))])
        e.builder.store(row, e.builder.bitcast(address, row.type.as_pointer()), align=1)
