"""A block-diagonal preconditioner for `[[K, Bᴴ], [B, -C]]`, in any order of the unknowns.

With `K` and the Schur complement themselves, MINRES would take three steps (M. F. Murphy, G. H.
Golub and A. J. Wathen, SIAM J. Sci. Comput. 21 (2000), 1969-1972). Here each gets a multigrid
cycle, and the complement is `C + B D⁻¹ Bᴴ`, for the diagonal `D` of `K`. That is close if `K` is
like a mass matrix, as in Darcy flow. If `K` is elliptic, as in Stokes flow, the true complement is
itself like a mass matrix, and only the diagonal of that approximation is close.
"""

from functools import cached_property, partial
from typing import Any, Final, NamedTuple, Self

import numpy as np

from sparsekit._core.dense import cast
from sparsekit.kernels.algebra import CsrArrays, SparseAlgebra, algebra_of
from sparsekit.kernels.arrays import Array, Vectors, dtype_of
from sparsekit.kernels.interface import Backend, Packed

from .. import _arguments
from .._rows import namespace
from .._systems.base import Action
from .._systems.block import BlockSystem
from .._systems.sample import Profile
from ._base import Placed, Preconditioner
from .multigrid import Multigrid
from .multigrid._prolongation import membership

# A typical row of `K` that sums to this part of its diagonal entry makes it like a mass matrix.
_MASS_LIKE: Final = 0.02


class _Block(NamedTuple):
    """`selection` picks its unknowns, and `sign` makes the inverse positive."""

    selection: CsrArrays
    inverse: Multigrid
    sign: int


class SaddlePoint(Preconditioner):
    """For Stokes flow, mixed formulations and constraints, where complete factors are too large.

    The constraints are the rows whose diagonal entry is zero, or has the rarer sign. For a
    Hermitian `A` the preconditioner is positive definite, and suits MINRES. Any device runs it.

    Parameters
    ----------
    A : matrix or Operator
        With each constraint coupled to some other unknown.
    single : bool
        As for `Multigrid`.

    Examples
    --------
    >>> import numpy as np, sparsekit as sk
    >>> A = sk.from_dense([[2.0, 0.0, 1.0], [0.0, 4.0, 2.0], [1.0, 2.0, 0.0]])
    >>> sk.solve(A, np.ones(3), method="minres", preconditioner="saddle_point").iterations
    3
    """

    name = "saddle_point"

    def __init__(self, A: Any, *, single: bool = False) -> None:
        self._single = bool(single)
        super().__init__(A)

    def _build(self) -> None:
        self._require_entries()
        system, algebra = self._system, algebra_of(self._system.home)
        A = system.entries_on(system.home)
        diagonal = algebra.diagonal(A)
        sign = 1 if (diagonal.real > 0).sum() >= (diagonal.real < 0).sum() else -1
        is_primal = sign * diagonal.real > 0
        if not is_primal.any():
            raise ValueError(
                "'saddle_point' needs a block of A with no zero on its diagonal; use 'ilu'"
            )
        primal = _selection(is_primal, A)
        rows = algebra.multiply(primal, A)
        K = BlockSystem(system, algebra.multiply(rows, algebra.transpose(primal)))
        self._blocks = [_Block(primal, Multigrid(K, single=self._single), sign)]
        if is_primal.all():
            return
        dual = _selection(~is_primal, A)
        S = _schur_complement(algebra, A, rows, diagonal[is_primal], primal, dual)
        if not (sizes := algebra.diagonal(S)).all():
            raise ValueError(
                "'saddle_point' needs each row with a zero on the diagonal to be coupled to one "
                "without, both ways; use 'ilu'"
            )
        if Profile.of(system.home, K.entries_on(system.home)).row_sum < _MASS_LIKE:
            S = _selection(sizes != 0, A)._replace(data=sizes)
        inverse = Multigrid(BlockSystem(system, S), blocksize=1, single=self._single)
        self._blocks.append(_Block(dual, inverse, sign))

    @cached_property
    def _conjugate_transpose(self) -> Self:
        other = self._twin(_arguments.as_system("A", self._system.entries().T.conj().tocsr()))
        other._blocks = [block._replace(inverse=block.inverse.H) for block in self._blocks]
        return other

    def _place(self, backend: Backend, dtype: np.dtype) -> Placed:
        home, parts = self._system.home, []
        algebra, power = algebra_of(home), self._blocks[0].inverse._on(backend, dtype).power

        def pack(A: CsrArrays, factor: float) -> Packed:
            data = cast(A.data.real * factor, dtype)
            if backend is home:
                return algebra.pack(A._replace(data=data))
            return backend.pack(algebra.get(A._replace(data=data)), dtype, "auto")

        for selection, inverse, sign in self._blocks:
            placed = inverse._on(backend, dtype)
            scatter = pack(algebra.transpose(selection), sign * 2.0 ** (placed.power - power))
            parts.append((pack(selection, 1), placed, scatter))
        return Placed(partial(_BlockDiagonal, backend, parts, dtype), power)


def _selection(is_chosen: Array, A: CsrArrays) -> CsrArrays:
    """The rows of the identity that are chosen, in the types of `A`."""
    xp = namespace(is_chosen)
    numbers = xp.arange(len(is_chosen), dtype=A.indices.dtype, device=is_chosen.device)
    return membership(numbers[is_chosen], len(is_chosen), A.data)


def _schur_complement(
    algebra: SparseAlgebra,
    A: CsrArrays,
    primal_rows: CsrArrays,
    D: Array,
    primal: CsrArrays,
    dual: CsrArrays,
) -> CsrArrays:
    """`[B, -C] [D⁻¹ Bᴴ; -I]`, as one product, which spares a sum of sparse matrices."""
    xp, count = namespace(D), dual.shape[0]
    gradient = algebra.multiply(primal_rows, algebra.transpose(dual))
    gradient = algebra.scale(gradient, 1 / D, dual.data, dtype_of(D))
    indices = xp.concatenate([gradient.indices, dual.indptr[:-1]])
    indptr = xp.concatenate([gradient.indptr, dual.indptr[1:] + len(gradient.data)])
    stacked = CsrArrays(
        xp.concatenate([gradient.data, -dual.data]), indices, indptr, (A.shape[0], count)
    )
    order = membership(xp.concatenate([primal.indices, dual.indices]), A.shape[0], stacked.data)
    return algebra.multiply(
        algebra.multiply(dual, A), algebra.multiply(algebra.transpose(order), stacked)
    )


class _BlockDiagonal:
    """Each part gathers its unknowns, applies its cycle, and scatters the result."""

    def __init__(
        self,
        backend: Backend,
        parts: list[tuple[Packed, Placed, Packed]],
        dtype: np.dtype,
        k: int,
    ) -> None:
        self._backend, self._spare = backend, backend.zeros(k, parts[0][0].shape[1], dtype)
        self._parts: list[tuple[Packed, Action, Packed, Vectors]] = [
            (gather, placed.for_columns(k), scatter, backend.zeros(k, gather.shape[0], dtype))
            for gather, placed, scatter in parts
        ]

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        for (gather, cycle, scatter, part), target in zip(
            self._parts, (out, self._spare), strict=False
        ):
            gather.apply(x, part)
            cycle.apply(part, part)
            scatter.apply(part, target)
        self._backend.axpby(out, (1, out), (1, self._spare))
        return None if against is None else self._backend.dot(against, out)
