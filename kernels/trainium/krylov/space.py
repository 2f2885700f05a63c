"""Scalars and vectors in SBUF, in the terms in which a recurrence is written."""

from typing import Any

import nki.isa as nisa
import nki.language as nl

from ..csr.kernels import gather
from ..csr.layout import MAX_SLOTS
from ..hardware import PARTITIONS
from ..lnc import all_reduce, barrier
from ..tiles import (
    Index,
    Tensor,
    filled,
    from_element,
    in_parts,
    inverse_root,
    load,
    magnitude,
    multiply_add,
    product,
    quotient,
    sbuf,
    shared,
    this_core,
)
from .layout import Plan
from .operators import operator, share_of


class Scalar:
    """A float32 that lies on every partition of both cores. Each operation is a new tile."""

    def __init__(self, tile_sbuf: Tensor) -> None:
        self.sbuf = tile_sbuf

    def set(self, value: "Scalar | float") -> None:
        if isinstance(value, Scalar):
            nisa.tensor_copy(dst=self.sbuf, src=value.sbuf)
        else:
            nisa.memset(dst=self.sbuf, value=value)

    def __add__(self, other: "Scalar | float") -> "Scalar":
        return self.apply(nl.add, other)

    def __sub__(self, other: "Scalar | float") -> "Scalar":
        return self.apply(nl.subtract, other)

    def __mul__(self, other: "Scalar | float") -> "Scalar":
        return self.apply(nl.multiply, other)

    def __neg__(self) -> "Scalar":
        return self * -1.0

    def __abs__(self) -> "Scalar":
        return Scalar(magnitude(self.sbuf))

    def __truediv__(self, other: "Scalar") -> "Scalar":
        """The quotient, or 0 if `other` vanishes, so that steps past the answer change nothing."""
        return Scalar(quotient(self.sbuf, other.sbuf))

    def inverse_root(self) -> "Scalar":
        return Scalar(inverse_root(self.sbuf))

    def apply(self, op: Any, other: "Scalar | float") -> "Scalar":
        result_sbuf, operand = sbuf(1), other.sbuf if isinstance(other, Scalar) else other
        nisa.tensor_scalar(dst=result_sbuf, data=self.sbuf, op0=op, operand0=operand)
        return Scalar(result_sbuf)

    def rounded(self) -> Index:
        """The nearest integer, as a bound for a device loop."""
        count_sbuf = sbuf(1, dtype=nl.int32, partitions=1)
        nisa.tensor_copy(dst=count_sbuf, src=self.sbuf[0:1, :])
        return nisa.scalar_load(src=count_sbuf)


def scalars_in(tile_sbuf: Tensor) -> list[Scalar]:
    return [Scalar(tile_sbuf[:, at : at + 1]) for at in range(tile_sbuf.shape[1])]


def copy(out_sbuf: Tensor, x_sbuf: Tensor) -> None:
    nisa.tensor_copy(dst=out_sbuf, src=x_sbuf)


def scale(out_sbuf: Tensor, a: Scalar, x_sbuf: Tensor) -> None:
    """`out = a x`."""
    nisa.tensor_scalar(dst=out_sbuf, data=x_sbuf, op0=nl.multiply, operand0=a.sbuf)


def axpy(out_sbuf: Tensor, a: Scalar, x_sbuf: Tensor, y_sbuf: Tensor) -> None:
    """`out = a x + y`."""
    multiply_add(out_sbuf, a.sbuf, x_sbuf, y_sbuf)


class Space:
    """A matrix, its diagonal preconditioner, and the layout of the vectors that they act on.

    A vector is a (128, depth) tile with this core's share of the rows. If there is an `order`, the
    `layout.order_table`, vectors are permuted as they are loaded and stored. All of this is made
    outside the device loops.
    """

    def __init__(
        self,
        plan: Plan,
        arrays: tuple[Tensor | None, ...],
        order: Tensor | None,
        diagonal: Tensor | None,
        rows: int,
    ) -> None:
        self.depth = rows // this_core()[1] // PARTITIONS
        self.multiply = operator(plan, arrays, rows)
        self._order, self._batched = order, plan.batched
        self._staged = None if order is None else shared(rows, 1)
        self._ones_sbuf = filled(1.0, PARTITIONS)
        self._diagonal_sbuf = None
        if diagonal is not None:
            self._diagonal_sbuf = self.vector()
            self.load(self._diagonal_sbuf, diagonal, 0)

    def vector(self) -> Tensor:
        return sbuf(self.depth)

    def precondition(self, out_sbuf: Tensor, x_sbuf: Tensor) -> None:
        if self._diagonal_sbuf is None:
            copy(out_sbuf, x_sbuf)
        else:
            product(self._diagonal_sbuf, x_sbuf, out_sbuf)

    def dots(self, *pairs: tuple[Tensor, Tensor]) -> list[Scalar]:
        """The inner product of each pair, in one exchange between the cores."""
        parts_sbuf = in_parts(len(pairs))
        for part, (x_sbuf, y_sbuf) in zip(scalars_in(parts_sbuf), pairs, strict=True):
            nisa.tensor_reduce(dst=part.sbuf, op=nl.add, data=product(x_sbuf, y_sbuf), axis=(1,))
        return scalars_in(self.total(parts_sbuf))

    def dot(self, x_sbuf: Tensor, y_sbuf: Tensor) -> Scalar:
        return self.dots((x_sbuf, y_sbuf))[0]

    def total(self, parts_sbuf: Tensor) -> Tensor:
        return all_reduce(parts_sbuf, self._ones_sbuf)

    def load(self, out_sbuf: Tensor, vectors: Tensor, column: Index) -> None:
        """One column of an (n, k) tensor."""
        nisa.dma_copy(dst=out_sbuf, src=self._column(vectors, column))
        if self._order is not None:
            self._permute(out_sbuf, out_sbuf, back=False)

    def store(self, vectors: Tensor, column: Index, x_sbuf: Tensor) -> None:
        if self._order is not None:
            restored_sbuf = in_parts(self.depth)
            self._permute(restored_sbuf, x_sbuf, back=True)
            x_sbuf = restored_sbuf
        nisa.dma_copy(dst=self._column(vectors, column), src=x_sbuf)

    def _column(self, vectors: Tensor, column: Index) -> Tensor:
        k = vectors.shape[1]
        first = this_core()[0] * PARTITIONS * self.depth * k
        return from_element(
            vectors, column + first, [[self.depth * k, PARTITIONS], [k, self.depth]]
        )

    def _permute(self, out_sbuf: Tensor, x_sbuf: Tensor, back: bool) -> None:
        assert self._order is not None
        assert self._staged is not None
        core, cores = this_core()
        tile = nl.ds(start=(back * cores + core) * PARTITIONS, size=PARTITIONS)
        nisa.dma_copy(dst=share_of(self._staged, self.depth), src=x_sbuf)
        barrier(self._staged)
        for start in range(0, self.depth, MAX_SLOTS):
            stop = min(start + MAX_SLOTS, self.depth)
            indices_sbuf = load(self._order[tile, start:stop], stop - start, dtype=nl.int32)
            copy(out_sbuf[:, start:stop], gather(self._staged, indices_sbuf, self._batched))
        barrier(self._staged)  # So that neither core stages the next vector too soon.
