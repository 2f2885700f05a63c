"""What the NKI kernels share: who runs them, new tiles, loops, rows on partitions, and division.

Every kernel ends with a `revision` argument that it does not use. The SDK keeps traces on disk,
keyed on a kernel's arguments, and this keeps it from running code traced from an older source.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import nki.isa as nisa
import nki.language as nl
from numpy.typing import DTypeLike

from .hardware import PARTITIONS, UNROLL

if TYPE_CHECKING:  # The SDK ships no types, and the emulator's are a model of its own.
    from .emulator._scalar import NkiScalar
    from .emulator._tensor import NkiTensor
else:
    NkiScalar = NkiTensor = object

Tensor: TypeAlias = NkiTensor
"""An NKI tensor. Those in HBM have plain names, and tiles end in `_sbuf` or `_psum`."""

Index: TypeAlias = int | NkiScalar
"""An int, or a device scalar such as the counter of `nl.fori_loop`."""

_SMALLEST_NORMAL = 2.0**-126
_ZEROS_DEPTH = 2048


def this_core() -> tuple[int, int]:
    """Which physical core is being traced, and how many there are."""
    cores = nl.num_programs(axes=0)
    return (nl.program_id(axis=0) if cores > 1 else 0), cores


def sbuf(*free_shape: int, dtype: DTypeLike = nl.float32, partitions: int = PARTITIONS) -> Tensor:
    """A new tile."""
    return nl.ndarray(shape=(partitions, *free_shape), dtype=dtype, buffer=nl.sbuf)


def psum(width: int, dtype: DTypeLike = nl.float32) -> Tensor:
    """A new tile of PSUM on all the partitions."""
    return nl.ndarray(shape=(PARTITIONS, width), dtype=dtype, buffer=nl.psum)


def filled(value: float, *free_shape: int, dtype: DTypeLike = nl.float32) -> Tensor:
    """`sbuf`, with `value` in every element."""
    filled_sbuf = sbuf(*free_shape, dtype=dtype)
    nisa.memset(dst=filled_sbuf, value=value)
    return filled_sbuf


def in_parts(
    *free_shape: int, dtype: DTypeLike = nl.float32, partitions: int = PARTITIONS
) -> Tensor:
    """A new tile that will be written a part at a time, perhaps in a device loop.

    There the compiler takes a tile whose first write is partial for a loop-carried value, and
    fails with NCC_IGCA108. So the idlest engine first writes all of it.
    """
    tile_sbuf = sbuf(*free_shape, dtype=dtype, partitions=partitions)
    nisa.memset(dst=tile_sbuf, value=0, engine=nisa.engine.gpsimd)
    return tile_sbuf


def load(
    source: Tensor, *free_shape: int, dtype: DTypeLike = nl.float32, partitions: int = PARTITIONS
) -> Tensor:
    """`sbuf`, filled from HBM."""
    tile_sbuf = sbuf(*free_shape, dtype=dtype, partitions=partitions)
    nisa.dma_copy(dst=tile_sbuf, src=source)
    return tile_sbuf


def shared(*shape: int, dtype: DTypeLike = nl.float32) -> Tensor:
    """A new tensor in the HBM of both cores. It cannot be made in a device loop."""
    return nl.ndarray(shape=shape, dtype=dtype, buffer=nl.shared_hbm)


def output_like(tensor: Tensor) -> Tensor:
    return shared(*tensor.shape, dtype=tensor.dtype)


def in_groups(count: int, size: int, body: Callable[[Index, int], None]) -> None:
    """Call `body(first, length)` on `count` items, `size` at a time.

    Each trip of a device loop is a fence of some 7 µs, so one is used only to save code.
    """
    groups, rest = divmod(count, size)
    if groups > 1:
        nl.fori_loop(lower=0, upper=groups, body_fun=lambda group: body(group * size, size))
    elif groups:
        body(0, size)
    if rest:
        body(groups * size, rest)


def repeat(count: int, body: Callable[[Index], None], unroll: int = 1) -> None:
    """Call `body(i)` for each `i` below `count`, `unroll` times in each trip of a device loop."""

    def trip(first: Index, length: int) -> None:
        for at in range(length):
            body(first + at)

    in_groups(count, unroll, trip)


def for_each_tile(rows: int, depth: int, body: Callable[[Index, int], None]) -> None:
    """Call `body(first row, depth)` for the tiles of this core's share of `rows`."""
    core, cores = this_core()
    first = core * rows // cores
    tiles, rest = divmod(rows // cores // PARTITIONS, depth)
    height = PARTITIONS * depth
    repeat(tiles, lambda tile: body(tile * height + first, depth), UNROLL)
    if rest:
        body(tiles * height + first, rest)


def copy_elements(out: Tensor, start: int, tensor: Tensor, count: int) -> None:
    """Copy this core's share of the first `count` elements of `tensor` to `out`, from `start`."""
    core, cores = this_core()
    low, high = (count * edge // cores for edge in (core, core + 1))
    if high > low:
        run = [[high - low, 1], [1, high - low]]
        nisa.dma_copy(dst=from_element(out, start + low, run), src=from_element(tensor, low, run))


def store_zeros(out: Tensor, start: int, stop: int) -> None:
    """Clear a range of the elements of an HBM tensor. Core 0 does it all."""
    if this_core()[0] or start >= stop:
        return
    width = min(stop - start, _ZEROS_DEPTH)
    zeros_sbuf = filled(0.0, width, dtype=out.dtype)
    while start < stop:
        width = min(width, stop - start)
        partitions = min(PARTITIONS, (stop - start) // width)
        target = out.ap(pattern=[[width, partitions], [1, width]], offset=start)
        nisa.dma_copy(dst=target, src=zeros_sbuf[0:partitions, 0:width])
        start += partitions * width


def load_count(count: Tensor) -> Index:
    """A (1, 1) int32 tensor as a device scalar, which can be loaded only from SBUF."""
    return nisa.scalar_load(src=load(count, 1, dtype=nl.int32, partitions=1))


def rows_of(tensor: Tensor, first: Index, depth: int) -> Tensor:
    """`128 * depth` rows of a 2-D HBM tensor, with `depth` consecutive ones to each partition."""
    run = depth * tensor.shape[1]
    return from_row(tensor, first, [[run, PARTITIONS], [1, run]])


def load_rows(tensor: Tensor, first: Index, depth: int, dtype: DTypeLike = nl.float32) -> Tensor:
    """`rows_of(tensor, first, depth)` as a new tile of shape (128, depth, columns)."""
    rows_sbuf = load(rows_of(tensor, first, depth), depth * tensor.shape[1], dtype=dtype)
    return rows_sbuf.reshape(shape=(PARTITIONS, depth, tensor.shape[1]))


def store_rows(tensor: Tensor, first: Index, rows_sbuf: Tensor) -> None:
    """The inverse of `load_rows`."""
    _, depth, columns = rows_sbuf.shape
    flat_sbuf = rows_sbuf.reshape(shape=(PARTITIONS, depth * columns))
    nisa.dma_copy(dst=rows_of(tensor, first, depth), src=flat_sbuf)


def load_everywhere(tensor: Tensor, row: Index = 0) -> Tensor:
    """One row of a 2-D HBM tensor, on every partition, since no engine broadcasts across them."""
    columns = tensor.shape[1]
    return load(from_row(tensor, row, [[0, PARTITIONS], [1, columns]]), columns)


def listed_rows(tensor: Tensor, indices_sbuf: Tensor) -> Tensor:
    """The rows of a 2-D HBM tensor that a tile lists, for a DMA to gather or to scatter."""
    pattern = [[tensor.shape[1], indices_sbuf.size], [1, tensor.shape[1]]]
    return tensor.ap(pattern=pattern, offset=0, vector_offset=indices_sbuf, indirect_dim=0)


def product(x_sbuf: Tensor, y_sbuf: Tensor, out_sbuf: Tensor | None = None) -> Tensor:
    """The element-wise products, in `out` or else in a new float32 tile."""
    out_sbuf = sbuf(*x_sbuf.shape[1:]) if out_sbuf is None else out_sbuf
    nisa.tensor_tensor(dst=out_sbuf, data1=x_sbuf, data2=y_sbuf, op=nl.multiply)
    return out_sbuf


def multiply_add(out_sbuf: Tensor, a_sbuf: Tensor, x_sbuf: Tensor, y_sbuf: Tensor) -> None:
    """`out = a x + y`, with one `a` for each partition."""
    nisa.scalar_tensor_tensor(
        dst=out_sbuf, data=x_sbuf, op0=nl.multiply, operand0=a_sbuf, op1=nl.add, operand1=y_sbuf
    )


def clear_padding(products_sbuf: Tensor, values_sbuf: Tensor) -> None:
    """Zero the products of padding, which would turn an Inf in the operand into a NaN.

    Padding is +0, whose bits are all clear. A zero that the matrix stores is held as -0.
    """
    nisa.tensor_copy_predicated(
        dst=products_sbuf, src=0.0, predicate=values_sbuf.view(dtype=nl.uint32), reverse_pred=True
    )


def quotient(numerator_sbuf: Tensor, denominator_sbuf: Tensor) -> Tensor:
    """A new tile of quotients, with 0 where the denominator is too small to have a reciprocal."""
    safe_sbuf, vanishing_sbuf = _nonzero(denominator_sbuf, magnitude(denominator_sbuf))
    # Only the Vector engine's reciprocal is right over the range that a residual crosses.
    nisa.reciprocal(dst=safe_sbuf, data=safe_sbuf)
    result_sbuf = product(numerator_sbuf, safe_sbuf)
    nisa.tensor_copy_predicated(dst=result_sbuf, src=0.0, predicate=vanishing_sbuf)
    return result_sbuf


def inverse_root(squares_sbuf: Tensor) -> Tensor:
    """A new tile of `1 / sqrt(squares)`, with 0 where they vanish."""
    safe_sbuf, vanishing_sbuf = _nonzero(squares_sbuf, squares_sbuf)
    # The Scalar engine's roots lose digits, and are wrong outside a narrow range.
    nisa.tensor_scalar(
        dst=safe_sbuf, data=safe_sbuf, op0=nl.rsqrt, operand0=0.0, engine=nisa.engine.gpsimd
    )
    nisa.tensor_copy_predicated(dst=safe_sbuf, src=0.0, predicate=vanishing_sbuf)
    return safe_sbuf


def magnitude(x_sbuf: Tensor) -> Tensor:
    size_sbuf = sbuf(x_sbuf.shape[1])
    nisa.scalar_tensor_tensor(
        dst=size_sbuf, data=x_sbuf, op0=nl.multiply, operand0=-1.0, op1=nl.maximum, operand1=x_sbuf
    )
    return size_sbuf


def _nonzero(x_sbuf: Tensor, size_sbuf: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with 1 where its size vanishes, and where that is.

    To mask only the result would not do: NEURON_FAIL_ON_NAN=1 aborts on a NaN made on the way.
    """
    k = x_sbuf.shape[1]
    safe_sbuf, vanishing_sbuf = sbuf(k), sbuf(k, dtype=nl.uint8)
    nisa.tensor_scalar(dst=vanishing_sbuf, data=size_sbuf, op0=nl.less, operand0=_SMALLEST_NORMAL)
    nisa.tensor_tensor(dst=safe_sbuf, data1=x_sbuf, data2=vanishing_sbuf, op=nl.add)
    return safe_sbuf, vanishing_sbuf


def from_row(tensor: Tensor, row: Index, pattern: list[list[int]]) -> Tensor:
    """An access pattern on a 2-D HBM tensor, which starts at the first element of `row`."""
    if isinstance(row, int):
        return tensor.ap(pattern=pattern, offset=row * tensor.shape[1])
    return tensor.ap(pattern=pattern, offset=0, scalar_offset=row, indirect_dim=0)


def from_element(tensor: Tensor, element: Index, pattern: list[list[int]]) -> Tensor:
    """`from_row`, which starts at any element."""
    if isinstance(element, int):
        return tensor.ap(pattern=pattern, offset=element)
    return tensor.ap(pattern=pattern, offset=0, scalar_offset=element, indirect_dim=1)
