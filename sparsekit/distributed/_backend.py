"""A back end whose vectors span the ranks, so that the Krylov methods run on it unchanged.

Each vector step runs on this rank's device. Its sums are not reduced at once: they wait until one
of them is needed, and then all that are waiting travel in one message. That leaves a step of CG,
MINRES or GMRES two reductions and one of BiCGSTAB three, and a preconditioner adds one to MINRES.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sparsekit.kernels.arrays import Array, HostMatrix, Vectors
from sparsekit.kernels.interface import Backend, IfAsked, Packed, Scalars, Term

from ._communicators import Communicator


def _arithmetic(operation: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: operation(*map(_reduced, operands))


def _both_ways(operation: Callable[..., Array]) -> tuple[Callable[..., Array], ...]:
    """An operator, and its reflection."""
    return _arithmetic(operation), _arithmetic(lambda right, left: operation(left, right))


class _DeferredSum:
    """A sum over the ranks that `find` gives. Arithmetic on it calls for the reduction."""

    __array_ufunc__ = None  # Makes NumPy leave its side of an operator to the reflected one here.

    def __init__(self, find: Callable[[], Array]) -> None:
        self.find = find

    @property
    def real(self) -> "_DeferredSum":
        return _DeferredSum(lambda: self.find().real)

    def conj(self) -> "_DeferredSum":
        return _DeferredSum(lambda: self.find().conj())

    __abs__, __neg__ = _arithmetic(operator.abs), _arithmetic(operator.neg)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)


def _reduced(value: Any) -> Any:
    return value.find() if isinstance(value, _DeferredSum) else value


class DistributedBackend(Backend):
    """The devices of all ranks as one, for vectors of length `n`. Shapes given to it are local."""

    def __init__(self, communicator: Communicator, n: int) -> None:
        self._communicator, self._local, self._n = communicator, communicator.backend, n
        self.name, self.steps_per_read = communicator.backend.name, communicator.steps_per_read
        self._waiting: list[Array] = []
        self._totals: list[Array] = []

    def sum(self, part: IfAsked) -> IfAsked:
        """The sum of every rank's `part`, to be reduced when it is first needed."""
        if part is None:
            return None
        totals, at = self._totals, len(self._waiting)
        self._waiting.append(part)

        def find() -> Array:
            if not totals:
                parts, self._waiting, self._totals = self._waiting, [], []
                totals.extend(self._communicator.all_reduce(parts))
            return totals[at]

        return _DeferredSum(find)

    def whole_length(self, n: int) -> int:
        return self._n

    # Steps that make sums, or use them

    def dot(self, x: Vectors, y: Vectors) -> Scalars:
        return self.sum(self._local.dot(x, y))

    def axpby(self, out: Vectors, *terms: Term, norm: bool = False) -> Scalars:
        known = [(_reduced(coefficient), vectors) for coefficient, vectors in terms]
        return self.sum(self._local.axpby(out, *known, norm=norm))

    def scale_rows(
        self, diagonal: Vectors, x: Vectors, out: Vectors, against: Vectors | None = None
    ) -> Scalars | None:
        return self.sum(self._local.scale_rows(diagonal, x, out, against))

    def cg_residual(
        self, r: Vectors, q: Vectors, alpha: Scalars, diagonal: Vectors | None
    ) -> tuple[Scalars, Scalars]:
        squares, rho = self._local.cg_residual(r, q, alpha, diagonal)
        return self.sum(squares), self.sum(rho)

    def project(self, basis: Sequence[Vectors], count: int) -> Array:
        return self.sum(self._local.project(basis, count))

    def accumulate(self, out: Vectors, basis: Sequence[Vectors], weights: Array) -> Scalars:
        return self.sum(self._local.accumulate(out, basis, weights))

    def substitute(self, inverse: Array, products: Array) -> Array:
        return self._local.substitute(inverse, _reduced(products))

    def ratio(self, numerator: Scalars | float, denominator: Scalars) -> Scalars:
        return self._local.ratio(_reduced(numerator), _reduced(denominator))

    def to_host(self, array: Array) -> np.ndarray:
        return self._local.to_host(_reduced(array))

    def run(self, steps: Iterator[Sequence[Array]], count: int) -> list[list[Any]]:
        return self._local.run((tuple(map(_reduced, step)) for step in steps), count)

    # What concerns this rank alone

    def cg_direction(self, *arguments: Any, **named: Any) -> None:
        self._local.cg_direction(*arguments, **named)

    def working_dtype(self, dtype: np.dtype) -> np.dtype:
        return self._local.working_dtype(dtype)

    def pack(self, matrix: HostMatrix, dtype: np.dtype | None, layout: str) -> Packed:
        return self._local.pack(matrix, dtype, layout)

    def to_device(self, array: Any) -> Array:
        return self._local.to_device(array)

    def adopt(self, rows: Array) -> Vectors:
        return self._local.adopt(rows)

    def fetch(self, vectors: Vectors) -> np.ndarray:
        return self._local.fetch(vectors)

    def zeros(self, k: int, n: int, dtype: np.dtype) -> Vectors:
        return self._local.zeros(k, n, dtype)

    def basis(self, size: int, k: int, n: int, dtype: np.dtype) -> Sequence[Vectors]:
        return self._local.basis(size, k, n, dtype)

    def clear(self, vectors: Vectors, index: int) -> None:
        self._local.clear(vectors, index)
