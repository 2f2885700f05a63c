"""Instructions of the Tensor engine."""

import numpy as np

from ...hardware import BANK_COLUMNS, COLUMN_TILES, PARTITIONS, engine_seconds, matmul_seconds
from .._errors import refuse_options, require
from .._operands import FLOATS, check_in, check_tiles, flat, free_size, single
from .._program import Instruction, current
from .._tensor import MemoryRegion, NkiTensor
from . import _enums as enums

_VECTOR_TRANSPOSE_LIMIT = 32


def nc_matmul(
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: tuple[int, ...] = (),
    tile_size: tuple[int, ...] = (),
    perf_mode: enums.matmul_perf_mode = enums.matmul_perf_mode.none,
    name: str | None = None,
) -> None:
    """`dst[M, N] = stationary[K, M].T @ moving[K, N]`, or `+=`, in float32."""
    check_tiles("nc_matmul", dst=dst, stationary=stationary, moving=moving)
    refuse_options(
        "nc_matmul",
        dst=dst.is_indirect(),
        is_transpose=is_transpose,
        perf_mode=perf_mode is not enums.matmul_perf_mode.none,
    )
    check_in(MemoryRegion.sbuf, "nc_matmul", stationary=stationary, moving=moving)
    check_in(MemoryRegion.psum, "nc_matmul", dst=dst)
    require(dst.dtype == np.float32, f"dst of nc_matmul is {dst.dtype}, not float32")
    require(
        stationary.dtype in FLOATS
        and moving.dtype in FLOATS
        and stationary.dtype.itemsize == moving.dtype.itemsize,
        f"nc_matmul takes two float32 or two 16-bit float tiles, not {stationary.dtype} and "
        f"{moving.dtype}",
    )
    m, n = free_size(stationary), free_size(moving)
    require(m <= PARTITIONS, f"stationary of nc_matmul has {m} columns, over {PARTITIONS}")
    require(n <= BANK_COLUMNS, f"moving of nc_matmul has {n} columns, over {BANK_COLUMNS}")
    require(
        stationary.shape[0] == moving.shape[0] and (dst.shape[0], free_size(dst)) == (m, n),
        f"nc_matmul cannot put {stationary.shape}.T @ {moving.shape} into {dst.shape}",
    )
    require(accumulate is None or isinstance(accumulate, bool), "accumulate must be a Python bool")

    def compute(left: np.ndarray, right: np.ndarray, *before: np.ndarray) -> np.ndarray:
        for promised, tile in ((is_stationary_onezero, left), (is_moving_onezero, right)):
            if promised:
                require(((tile == 0) | (tile == 1)).all(), "a onezero tile holds other values")
        product: np.ndarray = single(flat(left)).T @ single(flat(right))
        if before:
            product += flat(before[0])
        return product

    program, tiles = current(), _column_tiles(dst, tile_position, tile_size)
    adds = program.join_group(dst, accumulate, tiles.start if tiles else 0)
    inputs = [stationary, moving, *[dst] * adds]
    seconds = matmul_seconds(m, n, moving.dtype.itemsize)
    program.emit(Instruction("nc_matmul", "tensor", seconds, [dst], inputs, compute, tiles))


def _column_tiles(dst: NkiTensor, position: tuple[int, ...], size: tuple[int, ...]) -> range | None:
    """The strips of 32 columns that a matmul is confined to."""
    if not position and not size:
        return None
    require(len(position) == len(size) == 2, "tile_position and tile_size come as two pairs")
    refuse_options("nc_matmul", tile_size=size[0] != PARTITIONS, tile_position=position[0])
    first, width = position[1], size[1]
    require(
        width in (32, 64, 128) and first % width == 0 and 0 <= first < PARTITIONS,
        f"a column tile has 32, 64 or 128 columns and starts at a multiple, not {position}, {size}",
    )
    require(
        dst.offset // dst.storage.row_size == first and dst.shape[0] <= width,
        f"the column tile at {first} writes only the {width} partitions of PSUM from {first}",
    )
    strip = PARTITIONS // COLUMN_TILES
    return range(first // strip, (first + width) // strip)


def nc_transpose(
    dst: NkiTensor,
    data: NkiTensor,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """Swap the partition axis with the free axes."""
    check_tiles("nc_transpose", dst=dst, data=data)
    rows, columns = data.shape[0], free_size(data)
    require(dst.dtype == data.dtype, "nc_transpose cannot convert types")
    require(
        (dst.shape[0], free_size(dst)) == (columns, rows),
        f"nc_transpose cannot put {data.shape} into {dst.shape}",
    )
    engines = [enums.engine.tensor, enums.engine.vector]
    order = 1 if dst.buffer is MemoryRegion.psum else -1
    unit = enums.chosen_engine("nc_transpose", engine, *engines[::order])
    if unit == "tensor":
        check_in(MemoryRegion.sbuf, "nc_transpose", data=data)
        check_in(MemoryRegion.psum, "nc_transpose", dst=dst)
        require(dst.offset * dst.dtype.itemsize % 4 == 0, "dst must start on a 4-byte boundary")
        seconds = matmul_seconds(columns, rows, data.dtype.itemsize)
        current().identities.add(data.dtype)
    else:
        require(
            max(rows, columns) <= _VECTOR_TRANSPOSE_LIMIT,
            f"the Vector engine transposes at most 32 by 32, not {data.shape}",
        )
        seconds = engine_seconds(unit, columns)
    current().emit(
        Instruction("nc_transpose", unit, seconds, [dst], [data], lambda values: flat(values).T)
    )
