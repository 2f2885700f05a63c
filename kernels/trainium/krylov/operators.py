"""`out = A x` inside a solver's kernel, between vectors that lie in SBUF."""

from collections.abc import Callable
from functools import partial
from itertools import chain, groupby, zip_longest
from typing import Any, TypeAlias

import nki.isa as nisa
import nki.language as nl

from ..bsr.kernels import multiply_blocks
from ..bsr.layout import BLOCK, Structure
from ..csr import layout as csr
from ..csr.kernels import CsrProduct
from ..dia import layout as dia
from ..dia.kernels import DiaProduct, Operand, load_diagonals
from ..hardware import COLUMN_TILES, PARTITIONS
from ..lnc import barrier, swap
from ..tiles import Tensor, filled, from_element, product, psum, rows_of, sbuf, shared, this_core
from .layout import SPREAD, WINDOW_DEPTH, Plan

Multiply: TypeAlias = Callable[[Tensor, Tensor], None]

_TILE_COLUMNS = PARTITIONS // COLUMN_TILES


def operator(plan: Plan, arrays: tuple[Any, ...], rows: int) -> Multiply:
    """The product with a matrix of `layout.Operands`, for vectors of so many padded rows."""
    inner, (dense, indices, values, _) = plan.product, arrays
    if isinstance(inner, csr.Plan):
        multiply = CsrProduct(inner, indices, values, 1, nl.float32)
        return _Streamed(multiply, rows, (inner.rows, inner.block))
    if isinstance(inner, dia.Plan):
        if plan.is_resident:
            return _ResidentDiagonals(inner, dense)
        return _Streamed(DiaProduct(inner, arrays, 1, nl.float32), rows, (rows, 1))
    if plan.is_resident:
        return _ResidentBlocks(inner, dense)
    return _Streamed(partial(multiply_blocks, inner, dense), rows, (rows, 1))


def share_of(tensor: Tensor, depth: int) -> Tensor:
    """This core's part of a vector that fills the start of an HBM tensor."""
    first = this_core()[0] * PARTITIONS * depth
    return from_element(tensor, first, [[depth, PARTITIONS], [1, depth]])


class _Streamed:
    """A product kernel's own code, with its operand and its result in HBM."""

    def __init__(self, multiply: Multiply, rows: int, result_shape: tuple[int, int]) -> None:
        self._multiply, self._x, self._out = multiply, shared(rows, 1), shared(*result_shape)

    def __call__(self, out_sbuf: Tensor, x_sbuf: Tensor) -> None:
        depth = x_sbuf.shape[1]
        nisa.dma_copy(dst=share_of(self._x, depth), src=x_sbuf)
        barrier(self._x)
        self._multiply(self._out, self._x)
        barrier(self._out)
        nisa.dma_copy(dst=out_sbuf, src=share_of(self._out, depth))


class _ResidentDiagonals:
    """The diagonals stay in SBUF. The operand passes through HBM, to reach its neighbours' windows.

    That costs a few transfers beside 4 cycles an entry, and serves any offset on either core.
    """

    def __init__(self, plan: dia.Plan, diagonals: Tensor) -> None:
        core, cores = this_core()
        self._first, self._margin = core * plan.rows // cores, plan.margin
        self._values_sbuf = load_diagonals(diagonals, self._first, plan.rows // cores // PARTITIONS)
        self._operand = Operand(plan, plan.rows, 1, nl.float32)

    def __call__(self, out_sbuf: Tensor, x_sbuf: Tensor) -> None:
        depth, operand = x_sbuf.shape[1], self._operand
        nisa.dma_copy(dst=rows_of(operand.tensor, self._margin + self._first, depth), src=x_sbuf)
        barrier(operand.tensor)
        for start in range(0, depth, WINDOW_DEPTH):
            stop = min(start + WINDOW_DEPTH, depth)
            sum_sbuf = out_sbuf[:, start:stop]
            windows = operand.windows(self._first + start, depth, stop - start)
            for at, window_sbuf in enumerate(windows):
                factors = self._values_sbuf[:, at, start:stop], window_sbuf[:, :, 0]
                term_sbuf = product(*factors, None if at else sum_sbuf)
                if at:
                    nisa.tensor_tensor(dst=sum_sbuf, data1=sum_sbuf, data2=term_sbuf, op=nl.add)


class _ResidentBlocks:
    """Each core keeps the blocks of its own rows in SBUF. A vector has a column for each block row.

    The vector is the stationary operand, which is 8 times as quick: it loads at once, and is narrow
    enough for the four column tiles to work on different block rows side by side. Each result is a
    row of PSUM. The vector's columns are spread out between zeros, so that a window of 8 with the
    wanted one in place c adds to row c alone. One transpose then turns 32 rows into columns.
    """

    def __init__(self, structure: Structure, blocks: Tensor) -> None:
        core, cores = this_core()
        depth = structure.block_rows // cores
        mine = [each for each in structure.stored() if each[1] // depth == core]
        self._rows: list[list[tuple[Tensor, int]]] = [[] for _ in range(depth)]
        for _, group in groupby(enumerate(mine), lambda item: item[1][0] - item[0]):
            run = [each for _, each in group]
            run_sbuf = sbuf(len(run) * BLOCK)
            source = blocks[:, nl.ds(start=run[0][0] * BLOCK, size=len(run) * BLOCK)]
            nisa.dma_copy(dst=run_sbuf, src=source)
            for at, (_, row, column) in enumerate(run):
                self._rows[row % depth].append((run_sbuf[:, at * BLOCK : (at + 1) * BLOCK], column))
        self._spread_sbuf = filled(0.0, SPREAD * (structure.block_rows + 1))

    def __call__(self, out_sbuf: Tensor, x_sbuf: Tensor) -> None:
        (core, cores), depth = this_core(), x_sbuf.shape[1]
        self._spread(x_sbuf, core)
        if cores > 1:
            mine_sbuf = sbuf(depth)  # Both tiles of an exchange must have one layout.
            nisa.tensor_copy(dst=mine_sbuf, src=x_sbuf)
            self._spread(swap(mine_sbuf), 1 - core)
        for start in range(0, depth, SPREAD * COLUMN_TILES):
            stop = min(start + SPREAD * COLUMN_TILES, depth)
            nisa.tensor_copy(dst=out_sbuf[:, start:stop], src=self._sums(start, stop))

    def _spread(self, x_sbuf: Tensor, core: int) -> None:
        length = SPREAD * x_sbuf.shape[1]
        places = slice(core * length + SPREAD - 1, (core + 1) * length, SPREAD)
        nisa.tensor_copy(dst=self._spread_sbuf[:, places], src=x_sbuf)

    def _sums(self, start: int, stop: int) -> Tensor:
        """The products of up to 32 block rows, as the columns of a tile."""
        rows_psum, rows_sbuf, columns_psum = psum(BLOCK), sbuf(BLOCK), psum(BLOCK)
        nisa.memset(dst=rows_psum, value=0.0)  # For the rows that no matmul writes.
        queues: list[list[tuple[int, int, Tensor, int]]] = [[] for _ in range(COLUMN_TILES)]
        for at, blocks in enumerate(self._rows[start:stop]):
            place, tile = divmod(at, COLUMN_TILES)
            queues[tile] += [(tile, place, *block) for block in blocks]
        opened = set()
        for tile, place, block_sbuf, column in filter(None, chain(*zip_longest(*queues))):
            window = nl.ds(start=SPREAD * column + SPREAD - 1 - place, size=SPREAD)
            nisa.nc_matmul(
                dst=rows_psum[nl.ds(start=tile * _TILE_COLUMNS, size=SPREAD), :],
                stationary=self._spread_sbuf[:, window],
                moving=block_sbuf,
                accumulate=tile in opened,
                tile_position=(0, tile * _TILE_COLUMNS),
                tile_size=(PARTITIONS, _TILE_COLUMNS),
            )
            opened.add(tile)
        nisa.tensor_copy(dst=rows_sbuf, src=rows_psum)
        nisa.nc_transpose(dst=columns_psum, data=rows_sbuf, engine=nisa.engine.tensor)
        by_tile_psum = columns_psum.reshape(shape=(PARTITIONS, COLUMN_TILES, _TILE_COLUMNS))
        sums_sbuf = sbuf(SPREAD * COLUMN_TILES)
        nisa.tensor_copy(dst=sums_sbuf, src=by_tile_psum[:, :, 0:SPREAD].permute(dims=(0, 2, 1)))
        return sums_sbuf[:, 0 : stop - start]
