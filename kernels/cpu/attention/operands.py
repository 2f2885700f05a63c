"""How the attention kernels read their operands: the mask's tiles, and keys where they lie."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from ...runtime.emit import I32, Emitter, Kind, Typed, operation
from ...runtime.jit import Pointer, inlined
from ...runtime.simd import lanes_in, load, prefetch, raw, shift, store, zeros


class Tiles(NamedTuple):
    """A `TiledMask` whose rows are the units' own tokens.

    A row of `bits[kind]` has a bit for each lane of the scores: the tile is transposed for panels,
    and as it was for `decode`. `bits` is flat, and ends in four spare bytes.
    """

    size: int
    planes: int
    indptr: NDArray[np.int64]
    columns: NDArray[np.int32]
    kinds: NDArray[np.int32]
    bits: NDArray[np.uint8]


Strided: TypeAlias = tuple[int, ...]
"""A tensor where it lies: its shape, (batch, heads, tokens, dim), its strides, of which the last is
1, its address, and its item size. That is 2 for bfloat16, and otherwise that of the arithmetic.
Numba unpacks a flat tuple several times as fast as a named one."""


@inlined
def read_tokens(
    tensor: Any, head: int, first: int, count: int, spare: Pointer, copies: bool
) -> Any:
    """`count` tokens of a `Strided`, contiguous and in the type of `spare`.

    They are copied to `spare` if they do not lie so, or if it `copies` in any case.
    """
    _, heads, _, dim, by_item, by_head, by_token, _, address, itemsize = tensor
    address += (head // heads * by_item + head % heads * by_head + first * by_token) * itemsize
    is_bfloat16 = itemsize == 2
    like, lanes = zeros(spare, lanes_in(spare, 1)), lanes_in(spare, 1)
    if not (copies or is_bfloat16) and by_token == dim:
        return pointer_at(address, spare)
    for i in range(count):
        source, target = address + i * by_token * itemsize, shift(spare, i * dim)
        # The hardware does not foresee tokens that lie a page apart.
        ahead = pointer_at(source + 8 * by_token * itemsize, spare)
        for at in range(0, dim >> is_bfloat16, lanes):
            prefetch(ahead, at, lanes)
        if is_bfloat16:
            for j in range(dim):
                target[j] = _bfloat16(source, j)
        else:
            for at in range(0, dim, lanes):
                store(target, at, load(pointer_at(source, spare), at, like, dim - at), dim - at)
    return spare


@inlined
def clear_unkept(tiles: Tiles, kind: int, values: Pointer, count: int, dim: int) -> None:
    """Zero the values of the keys that no query of a tile keeps, since 0 × NaN is NaN."""
    row_bytes = (tiles.size + 7) >> 3
    for key in range(count):
        row, kept = shift(raw(tiles.bits), (kind * tiles.size + key) * row_bytes), 0
        for at in range(row_bytes):
            kept |= row[at]
        if not kept:
            for j in range(dim):
                values[key * dim + j] = 0


@inlined
def plane_of(tiles: Tiles, head: int, heads: int) -> Any:
    """The plane of a query head, which is counted through the whole batch."""
    return head % heads * tiles.planes // heads


@inlined
def kept_span(tiles: Tiles, kind: int, own: int, count: int, others: int) -> tuple[int, int]:
    """The range of a tile's other tokens outside which `count` own ones keep nothing."""
    start, stop, wanted = 0, min(tiles.size, others), (1 << count) - 1
    if kind >= 0:
        while start < stop and not kept_bits(tiles, kind, own, start) & wanted:
            start += 1
        while start < stop and not kept_bits(tiles, kind, own, stop - 1) & wanted:
            stop -= 1
    return start, stop


@inlined
def kept_bits(tiles: Tiles, kind: int, first: int, row: int) -> Any:
    """A row of a partial tile's bits, from the `first` on: one for each lane."""
    start = (kind * tiles.size + row) * ((tiles.size + 7) >> 3)
    return _word(raw(tiles.bits), start + (first >> 3)) >> (first & 7)


@operation(lambda address, like: like)
def pointer_at(e: Emitter, kind: Kind, address: Typed, like: Typed) -> Any:
    """An address as a pointer of the same type as `like`."""
    return e.builder.inttoptr(e.index(address), like[1].type)


@operation(lambda address, at: types.float32)
def _bfloat16(e: Emitter, kind: Kind, address: Typed, at: Typed) -> Any:
    """Element `at` of an array of bfloat16, which is the upper half of a float32."""
    halves = e.builder.inttoptr(e.index(address), ir.IntType(16).as_pointer())
    half = e.builder.load(e.builder.gep(halves, [e.index(at)]))
    return e.builder.bitcast(e.builder.shl(e.builder.zext(half, I32), I32(16)), ir.FloatType())


@operation(lambda pointer, at: types.int64)
def _word(e: Emitter, kind: Kind, pointer: Typed, at: Typed) -> Any:
    """Four bytes, the first of them lowest."""
    address = e.builder.bitcast(e.address(pointer, at), I32.as_pointer())
    return e.index((types.uint32, e.builder.load(address, align=1)))
