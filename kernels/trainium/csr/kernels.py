"""The NKI kernel for CSR products, on the sliced rows that `layout` lays out."""

from functools import partial

import nki
import nki.isa as nisa
import nki.language as nl
from numpy.typing import DTypeLike

from ..hardware import PARTITIONS, UNROLL
from ..lnc import barrier
from ..tiles import (
    Index,
    Tensor,
    clear_padding,
    copy_elements,
    from_row,
    in_groups,
    in_parts,
    listed_rows,
    load,
    multiply_add,
    product,
    sbuf,
    shared,
    store_rows,
    store_zeros,
    this_core,
)
from .layout import Bucket, Plan, rows_in, slots_in

# An instruction takes at least 64 cycles, so narrower rows are scaled a whole batch at a time.
_WIDE_ROW = 64


@nki.jit
def csr_product(
    indices: Tensor, values: Tensor | None, x: Tensor, key: str, dtype: str, revision: str
) -> Tensor:
    """`A @ x`, where `key` names the `layout.Plan` of `A`.

    Shapes
        With blocks of b×b, which may be 1×1: indices (slots of all passes, 1) int32; values (slots
        of the first pass, b²), or None for all ones; x (n or more, columns). The result is
        (plan.rows, b * columns), which is `A @ x` and then zeros when read as rows of `columns`.
    Layout
        A slot is a block, and gathers b rows of `x` as one. All columns share each gather. The
        cores split each bucket's batches, take 8 in each trip of a device loop, and meet at a
        barrier after each pass.
    Limits
        `plan.max_columns`.
    Precision
        float32 or bfloat16 operands. Sums are float32, and are rounded once to `dtype`.
    """
    plan, columns = Plan.find(key), x.shape[1]
    out = shared(plan.rows, plan.block * columns, dtype=getattr(nl, dtype))
    CsrProduct(plan, indices, values, columns, x.dtype)(out, x)
    return out


class CsrProduct:
    """`csr_product` for other kernels, which make it outside their device loops."""

    def __init__(
        self, plan: Plan, indices: Tensor, values: Tensor | None, columns: int, dtype: DTypeLike
    ) -> None:
        self._plan, self._indices, self._values = plan, indices, values
        width = plan.block * columns
        # Padding gathers a last row of zeros. A zero weight on a real row would not do: it turns
        # that row's Inf into a NaN elsewhere.
        self._operand = shared(plan.columns + 1, width, dtype=dtype)
        self._size = plan.columns * width
        store_zeros(self._operand, self._size, self._size + width)
        # A single pass leaves no partial sums.
        self._parts = shared(plan.part_rows, width) if plan.part_rows else self._operand

    def __call__(self, out: Tensor, x: Tensor) -> None:
        copy_elements(self._operand, 0, x, self._size)
        source, values, slot, row = self._operand, self._values, 0, 0
        for number, buckets in enumerate(self._plan.passes, start=1):
            is_last = number == len(self._plan.passes)
            target, row = (out, 0) if is_last else (self._parts, row)
            barrier(source)
            for bucket in buckets:
                body = partial(self._sum_batches, target, row, source, values, slot, bucket)
                in_groups(bucket.batches // this_core()[1], UNROLL, body)
                row, slot = row + rows_in([bucket]), slot + slots_in([bucket])
            source, values = self._parts, None

    def _sum_batches(
        self,
        target: Tensor,
        first_row: int,
        source: Tensor,
        values: Tensor | None,
        first_slot: int,
        bucket: Bucket,
        first: Index,
        count: int,
    ) -> None:
        """Sum `count` of this core's batches of a bucket, from its batch `first`."""
        (width, depth, batches), (core, cores) = bucket, this_core()
        row = (first + core * batches // cores) * (PARTITIONS * depth)
        load_batches = partial(_load_batches, row * width + first_slot, count, depth * width)
        indices_sbuf = load_batches(self._indices, nl.int32)
        values_sbuf = None if values is None else load_batches(values, nl.float32)
        for at in range(count):
            terms_sbuf = gather(source, indices_sbuf[:, at, :], self._plan.batched)
            if values_sbuf is None:
                sums_sbuf = _add_slots(terms_sbuf, width)
            elif self._plan.block == 1:
                sums_sbuf = _scale_and_add(terms_sbuf, values_sbuf[:, at, :], width)
            else:
                sums_sbuf = _multiply_blocks(terms_sbuf, values_sbuf[:, at, :], width, self._plan)
            store_rows(target, row + (first_row + at * PARTITIONS * depth), sums_sbuf)


def gather(x: Tensor, indices_sbuf: Tensor, batched: bool) -> Tensor:
    """The rows of `x` that a (128, slots) tile lists, as a (128, slots, columns) tile.

    If `batched`, that takes one DMA, and the indices must be in `layout.gather_order`.
    """
    slots, columns = indices_sbuf.shape[1], x.shape[1]
    new, step = (sbuf, slots) if batched else (in_parts, 1)
    terms_sbuf = new(slots * columns, dtype=x.dtype)
    for slot in range(0, slots, step):
        listed = listed_rows(x, indices_sbuf[:, slot : slot + step])
        nisa.dma_copy(dst=terms_sbuf[:, slot * columns : (slot + step) * columns], src=listed)
    return terms_sbuf.reshape(shape=(PARTITIONS, slots, columns))


def _load_batches(slot: Index, count: int, slots: int, table: Tensor, dtype: DTypeLike) -> Tensor:
    """The table's rows for `count` batches, in one DMA, as a (128, count, elements) tile."""
    run = slots * table.shape[1]
    pattern = [[run, PARTITIONS], [run * PARTITIONS, count], [1, run]]
    return load(from_row(table, slot, pattern), count, run, dtype=dtype)


def _add_slots(terms_sbuf: Tensor, width: int) -> Tensor:
    """The sums of each `width` consecutive slots."""
    if width == 1:
        return terms_sbuf
    _, slots, columns = terms_sbuf.shape
    sums_sbuf = sbuf(slots // width, columns)
    _reduce(sums_sbuf, terms_sbuf)
    return sums_sbuf


def _reduce(sums_sbuf: Tensor, terms_sbuf: Tensor) -> None:
    _, depth, columns = sums_sbuf.shape
    width = terms_sbuf.size // sums_sbuf.size
    by_row_sbuf = terms_sbuf.reshape(shape=(PARTITIONS, depth, width, columns))
    nisa.tensor_reduce(
        dst=sums_sbuf, op=nl.add, data=by_row_sbuf.permute(dims=(0, 1, 3, 2)), axis=(3,)
    )


def _scale_and_add(terms_sbuf: Tensor, values_sbuf: Tensor, width: int) -> Tensor:
    """`_add_slots`, with each slot multiplied by its value."""
    _, slots, columns = terms_sbuf.shape
    if columns < _WIDE_ROW:
        spread_sbuf = values_sbuf.expand_dim(dim=2).broadcast(dim=2, size=columns)
        return _add_slots(product(terms_sbuf, spread_sbuf), width)

    sums_sbuf = in_parts(slots // width, columns)
    for slot in range(slots):
        sum_sbuf = sums_sbuf[:, slot // width, :]
        term_sbuf, value_sbuf = terms_sbuf[:, slot, :], values_sbuf[:, slot : slot + 1]
        if slot % width == 0:
            nisa.tensor_scalar(dst=sum_sbuf, data=term_sbuf, op0=nl.multiply, operand0=value_sbuf)
        else:
            multiply_add(sum_sbuf, value_sbuf, term_sbuf, sum_sbuf)
    return sums_sbuf


def _multiply_blocks(terms_sbuf: Tensor, values_sbuf: Tensor, width: int, plan: Plan) -> Tensor:
    """`_scale_and_add` where each value is a block, one row of the blocks at a time."""
    slots, size = terms_sbuf.shape[1], plan.block
    depth, columns = slots // width, terms_sbuf.shape[2] // size
    terms_sbuf = terms_sbuf.reshape(shape=(PARTITIONS, slots, size, columns))
    blocks_sbuf = values_sbuf.reshape(shape=(PARTITIONS, slots, size, size))
    sums_sbuf = in_parts(depth, size * columns)
    for row in range(size):
        spread_sbuf = blocks_sbuf[:, :, row, :].expand_dim(dim=3).broadcast(dim=3, size=columns)
        products_sbuf = product(terms_sbuf, spread_sbuf)
        if plan.has_gaps:
            clear_padding(products_sbuf, spread_sbuf)
        _reduce(sums_sbuf[:, :, row * columns : (row + 1) * columns], products_sbuf)
    return sums_sbuf
