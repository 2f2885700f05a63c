"""Sparse matrices as operands: what a device supplies so that set-up can run on it."""

from abc import ABC, abstractmethod
from typing import Any, Final, Generic, NamedTuple, TypeAlias

import numpy as np
from typing_extensions import TypeVar

from .arrays import Array, ArrayT, HostMatrix
from .interface import Backend, Packed

# The grades of an entry: see `Aggregator`.
WEAK: Final = 0
STRONG: Final = 1
"""The row depends on the column, or the entry is on the diagonal."""
MUTUAL: Final = 2
"""The entry is `threshold` times the geometric mean of both rows' largest entries of that sign.
Otherwise an unknown in a poor conductor could tie two good ones into one aggregate."""

DOMINANT: Final = 0.1
"""A row whose couplings sum to less needs no coarse level: all of them count as `WEAK`. So does one
with a zero on the diagonal."""

JOINING_ROUNDS: Final = 8

_Number = TypeVar("_Number", int, float)
_Array_co = TypeVar("_Array_co", bound=Array, default=Array, covariant=True)


class CsrArrays(NamedTuple, Generic[_Array_co]):
    """A valid CSR matrix in a device's own arrays, none of which is ever written again.

    No row repeats a column. `indices` and `indptr` have one type, of 32 bits where that suffices.
    """

    data: _Array_co
    indices: _Array_co
    indptr: _Array_co
    shape: tuple[int, int]


HostCsr: TypeAlias = CsrArrays[np.ndarray]


class StoredMatrix(NamedTuple):
    """A caller's matrix in one of SciPy's formats, whose arrays are on the host or the device.

    Nothing is known of them. `tables` is `(indices, indptr)`, or for COO the rows and the columns.
    """

    format: str
    data: Array
    tables: tuple[Array, Array]
    shape: tuple[int, int]

    @classmethod
    def of(cls, matrix: HostMatrix) -> "StoredMatrix":
        """A CSR, CSC, COO or BSR matrix with SciPy's attributes, on its own arrays."""
        is_coo = matrix.format == "coo"
        tables = (matrix.row, matrix.col) if is_coo else (matrix.indices, matrix.indptr)
        return cls(matrix.format, matrix.data, tables, matrix.shape)


class Strength(NamedTuple, Generic[ArrayT]):
    """A grade for each entry, in 8 bits, and the diagonal of the matrix without the `WEAK` ones.

    Those move onto it, so that a constant stays a constant, but never so far that a row is no
    longer dominant. A row with no strong coupling gets a zero.
    """

    grades: ArrayT
    diagonal: ArrayT


class Aggregator(ABC, Generic[ArrayT]):
    """The steps of smoothed aggregation that walk a square matrix in double precision.

    The *coupling* of row i to column j is `-Re(a_ij / d_i)`: positive where `a_ij` has the opposite
    sign to the diagonal, as in diffusion. A row depends on the columns whose coupling is at least a
    `threshold` times its largest (J. W. Ruge and K. Stüben, in *Multigrid Methods*, SIAM, 1987).
    """

    @abstractmethod
    def strength(
        self, A: CsrArrays[ArrayT], diagonal: ArrayT, threshold: float
    ) -> Strength[ArrayT]:
        """Grade the entries of `A` against `diagonal`, which has their type."""

    @abstractmethod
    def aggregate(self, A: CsrArrays[ArrayT], grades: ArrayT) -> tuple[ArrayT, ArrayT]:
        """Each row's aggregate, or -1 for none, and the root of each aggregate, in rising order.

        A root takes its `MUTUAL` neighbours. Then the other rows follow their largest entry that is
        not `WEAK` and leads to an aggregate, for up to `JOINING_ROUNDS` rounds.
        """

    @abstractmethod
    def jacobi(
        self, A: CsrArrays[ArrayT], grades: ArrayT, diagonal: ArrayT, weight: float
    ) -> CsrArrays[ArrayT]:
        """`I − weight D⁻¹ A`, for `A` with this `diagonal` and no `WEAK` entry. `1 / 0` is 0."""


class SparseAlgebra(ABC, Generic[ArrayT]):
    """Operations on `CsrArrays` of real or complex floats. Each gives the same result every time.

    A device that needs sorted rows gives sorted rows, so any result can be an operand.
    """

    aggregator: Aggregator[ArrayT]

    # Other processes may hold the other rows, and all must decide alike. So whatever a set-up
    # branches on comes from these four, and never from this process's part of an array.

    def own_rows(self, n: int) -> range:
        """The place in a whole vector of the `n` elements that this process holds."""
        return range(n)

    def total(self, part: _Number) -> _Number:
        """A sum over all the rows, from its `part` over this process's."""
        return part

    def maximum(self, sizes: ArrayT) -> float:
        """The largest element of a whole vector of `sizes`, none of them negative."""
        return float(sizes.max())

    def everywhere(self, is_so_here: object) -> bool:
        """Whether something is so in every process."""
        return not self.total(int(not is_so_here))

    @abstractmethod
    def put(self, matrix: HostMatrix) -> CsrArrays[ArrayT]:
        """A host CSR matrix with sorted rows, on its own memory where possible."""

    @abstractmethod
    def get(self, A: CsrArrays[ArrayT]) -> HostMatrix:
        """`A` as a SciPy CSR array, on the same memory where possible."""

    @abstractmethod
    def pack(self, A: CsrArrays[ArrayT]) -> Packed[ArrayT, Any]:
        """`A` in the layout that is fastest for products with dense operands."""

    @abstractmethod
    def unpack(self, packed: Packed[ArrayT, Any], dtype: np.dtype) -> CsrArrays[ArrayT]:
        """A matrix that this device packed, with sorted rows. Repeats are summed in `dtype`."""

    @abstractmethod
    def multiply(
        self, A: CsrArrays[ArrayT], B: CsrArrays[ArrayT], pattern: CsrArrays[ArrayT] | None = None
    ) -> CsrArrays[ArrayT]:
        """`A B`, for values of one type. Sums that cancel stay, so the pattern is symbolic.

        `pattern` is an earlier product with the same indices in the same order, which saves a pass.
        """

    def galerkin(
        self, R: CsrArrays[ArrayT], A: CsrArrays[ArrayT], P: CsrArrays[ArrayT], most: int
    ) -> CsrArrays[ArrayT] | None:
        """`R A P`, or None if it has more than about `most` entries, or is on its way there."""
        AP = self.multiply(A, P)
        if len(AP.data) > 2 * most:
            return None
        coarse = self.multiply(R, AP)
        return coarse if len(coarse.data) <= most else None

    @abstractmethod
    def transpose(self, A: CsrArrays[ArrayT]) -> CsrArrays[ArrayT]:
        """`Aᵀ`, with sorted rows."""

    @abstractmethod
    def diagonal(self, A: CsrArrays[ArrayT]) -> ArrayT:
        """The diagonal of a square matrix."""

    @abstractmethod
    def scale(
        self, A: CsrArrays[ArrayT], rows: ArrayT, columns: ArrayT, dtype: np.dtype
    ) -> CsrArrays[ArrayT]:
        """`diag(rows) A diag(columns)`, rounded once to `dtype`. The factors have `A`'s type."""


class ResidentAlgebra(SparseAlgebra[ArrayT]):
    """What a device with memory of its own adds, so that the host need never read a matrix."""

    @abstractmethod
    def admit(
        self, matrix: StoredMatrix, dtype: np.dtype
    ) -> tuple[Packed[ArrayT, Any], ArrayT | None]:
        """A packed copy of `matrix` as `dtype`. A fault in its structure raises `IndexError`.

        CSC and COO become CSR. Then the place of each of their values in that is returned too.
        """

    @abstractmethod
    def stored(self, packed: Packed[ArrayT, Any]) -> StoredMatrix:
        """A new copy of the CSR matrix that was packed, entry for entry, on the device."""

    @abstractmethod
    def refill(self, packed: Packed[ArrayT, Any], values: ArrayT) -> Packed[ArrayT, Any]:
        """`Packed.with_values` for an array of the device, which keeps its own type."""

    @abstractmethod
    def publish(self) -> None:
        """Wait for the work that has built something lasting, since any stream may use it next."""

    @abstractmethod
    def magnitudes(self, packed: Packed[ArrayT, Any], x: ArrayT) -> ArrayT:
        """`|A||x|` in double precision, for one vector."""


def algebra_of(backend: Backend) -> SparseAlgebra:
    """That of a device which is known to have one."""
    assert backend.algebra is not None
    return backend.algebra
