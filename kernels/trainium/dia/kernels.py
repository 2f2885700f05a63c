"""The NKI kernel for products by diagonals, each of which meets a shifted window on the operand."""

from collections.abc import Iterator
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl
from numpy.typing import DTypeLike

from ..csr.kernels import CsrProduct
from ..hardware import PARTITIONS, UNROLL
from ..lnc import barrier
from ..tiles import (
    Index,
    Tensor,
    clear_padding,
    copy_elements,
    for_each_tile,
    from_element,
    from_row,
    in_parts,
    listed_rows,
    load,
    load_rows,
    product,
    repeat,
    sbuf,
    shared,
    store_rows,
    store_zeros,
    this_core,
)
from ..vector.layout import ROW_MULTIPLE
from .layout import TILE_ELEMENTS, Plan

_LEAST_WINDOW = 512  # A DMA of fewer elements in a partition takes no less time.


@nki.jit
def dia_product(
    diagonals: Tensor,
    indices: Tensor | None,
    values: Tensor | None,
    targets: Tensor | None,
    x: Tensor,
    key: str,
    dtype: str,
    revision: str,
) -> Tensor:
    """`A @ x`, where `key` names the `layout.Plan` of `A`.

    Shapes
        diagonals (offsets, plan.rows), each indexed by row; x (n or more, columns). If there is a
        remainder, indices and values are as for `csr_product`, and targets (rows, 1) int32 says
        where its rows belong. The result is (plan.rows, columns).
    Layout
        `x` is first copied between margins of zeros. A partition takes consecutive rows, so its
        window on that copy is contiguous, and nearby diagonals share one.
    Limits
        `layout.Diagonals.max_columns`.
    Precision
        float32 or bfloat16 operands. Sums are float32, and are rounded once to `dtype`.
    """
    plan, columns = Plan.find(key), x.shape[1]
    out = shared(plan.rows, columns, dtype=getattr(nl, dtype))
    DiaProduct(plan, (diagonals, indices, values, targets), columns, x.dtype)(out, x)
    return out


class Operand:
    """Room in HBM for `length` rows of an operand, between margins of zeros."""

    def __init__(self, plan: Plan, length: int, columns: int, dtype: DTypeLike) -> None:
        self._plan, self.tensor = plan, shared(plan.operand_rows, columns, dtype=dtype)
        self.length = min(length, plan.operand_rows - plan.margin)
        store_zeros(self.tensor, 0, plan.margin * columns)
        store_zeros(self.tensor, (plan.margin + self.length) * columns, self.tensor.size)

    def windows(self, row: Index, stride: int, depth: int) -> Iterator[Tensor]:
        """For each diagonal, what meets the `depth` rows from `row + stride * partition`."""
        plan, columns = self._plan, self.tensor.shape[1]
        for run in plan.runs(max(depth, _LEAST_WINDOW // columns)):
            first = plan.offsets[run[0]]
            length = depth + plan.offsets[run[-1]] - first
            pattern = [[stride * columns, PARTITIONS], [1, length * columns]]
            source = from_row(self.tensor, row + (plan.margin + first), pattern)
            rows_sbuf = load(source, length * columns).reshape(shape=(PARTITIONS, length, columns))
            for at in run:
                yield rows_sbuf[:, nl.ds(start=plan.offsets[at] - first, size=depth), :]


def load_diagonals(diagonals: Tensor, row: Index, depth: int) -> Tensor:
    """Their values for `128 * depth` rows, as a (128, diagonals, depth) tile."""
    count, rows = diagonals.shape
    pattern = [[depth, PARTITIONS], [rows, count], [1, depth]]
    return load(from_element(diagonals, row, pattern), count, depth)


class DiaProduct:
    """`dia_product` for other kernels, which make it outside their device loops."""

    def __init__(self, plan: Plan, arrays: tuple[Any, ...], columns: int, dtype: DTypeLike) -> None:
        self._plan, (self._diagonals, indices, values, self._targets) = plan, arrays
        self._operand = Operand(plan, plan.columns, columns, dtype)
        if plan.remainder:
            self._remainder = CsrProduct(plan.remainder, indices, values, columns, dtype)
            self._compact = shared(plan.remainder.rows, columns)
            self._scattered = shared(plan.rows + ROW_MULTIPLE, columns)
            store_zeros(self._scattered, 0, plan.rows * columns)
            barrier(self._scattered)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        plan, operand, columns = self._plan, self._operand, x.shape[1]
        copy_elements(operand.tensor, plan.margin * columns, x, operand.length * columns)
        barrier(operand.tensor)
        if plan.remainder:
            self._scatter_remainder(x)
        depth = TILE_ELEMENTS // (len(plan.offsets) * columns)
        for_each_tile(plan.rows, depth, lambda row, depth: self._multiply_tile(out, row, depth))

    def _multiply_tile(self, out: Tensor, row: Index, depth: int) -> None:
        count, columns = len(self._plan.offsets), out.shape[1]
        values_sbuf = load_diagonals(self._diagonals, row, depth)
        spread_sbuf = values_sbuf.expand_dim(dim=3).broadcast(dim=3, size=columns)
        products_sbuf, sums_sbuf = in_parts(count, depth, columns), sbuf(depth, columns)
        for at, window_sbuf in enumerate(self._operand.windows(row, depth, depth)):
            product(spread_sbuf[:, at], window_sbuf, products_sbuf[:, at])
        if self._plan.has_gaps:
            clear_padding(products_sbuf, spread_sbuf)
        by_row_sbuf = products_sbuf.permute(dims=(0, 2, 3, 1))
        nisa.tensor_reduce(dst=sums_sbuf, op=nl.add, data=by_row_sbuf, axis=(3,))
        if self._plan.remainder:
            rest_sbuf = load_rows(self._scattered, row, depth)
            nisa.tensor_tensor(dst=sums_sbuf, data1=sums_sbuf, data2=rest_sbuf, op=nl.add)
        store_rows(out, row, sums_sbuf)

    def _scatter_remainder(self, x: Tensor) -> None:
        """Multiply by the remainder, and put its few rows in their places among zeros."""
        (core, cores), targets = this_core(), self._targets

        def scatter(tile: Index) -> None:
            row = (tile * cores + core) * PARTITIONS
            listed = listed_rows(self._scattered, load_rows(targets, row, 1, nl.int32)[:, 0, :])
            nisa.dma_copy(dst=listed, src=load_rows(self._compact, row, 1)[:, 0, :])

        self._remainder(self._compact, x)
        barrier(self._compact)
        repeat(targets.shape[0] // (PARTITIONS * cores), scatter, UNROLL)
        barrier(self._scattered)
