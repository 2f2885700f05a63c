"""What every preconditioner is: built once on the host, then placed on any device that it suits."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.sparse.linalg import LinearOperator

from sparsekit._core.dense import as_array
from sparsekit._core.operator import Operator
from sparsekit.kernels import get_backend
from sparsekit.kernels.arrays import HostMatrix, Vectors
from sparsekit.kernels.interface import Backend

from .._arguments import as_system
from .._rows import Rows
from .._scaling import largest, scale_by, taming_exponent
from .._systems.base import Action, System
from .._systems.sparse import sharing_indices


class Placed(NamedTuple):
    """A preconditioner on a device, approximating the inverse of `2**power` times the matrix."""

    for_columns: Callable[[int], Action]
    """Makes an action for k right-hand sides, with work vectors of its own. It must not refer to
    the preconditioner, or that cycle would hold their memory until the garbage collector runs."""
    power: int


class Preconditioner(LinearOperator, ABC):  # type: ignore[misc]
    """An approximation to the inverse of a matrix, as a SciPy `LinearOperator`.

    Pass one to `sparsekit.solve` as `preconditioner`, where it runs on the solve's device, or to
    SciPy's solvers as `M`.

    Examples
    --------
    >>> import sparsekit as sk
    >>> M = sk.solvers.Jacobi(sk.from_dense([[2.0, 1.0], [1.0, 4.0]]))
    >>> isinstance(M, sk.solvers.Preconditioner), M @ [1.0, 1.0]
    (True, array([0.5 , 0.25]))
    """

    name: ClassVar[str]
    host_only: ClassVar[bool] = False
    keeps_symmetry: ClassVar[bool] = True
    _xp = Operator._xp  # SciPy 1.18 keeps this module in each instance, which no pickle can hold.

    def __init__(self, A: Any) -> None:
        self._system = as_system("A", A)
        super().__init__(self._system.inverse_dtype, (self._system.n, self._system.n))
        if not self._system.n:
            raise ValueError("A has no rows, so there is nothing to precondition")
        self._start()
        if self._system is not A:
            self._system.trim()

    def __getstate__(self) -> dict[str, Any]:
        # What lies on a device is put there again at first use.
        state = {**vars(self), "_placed": {}}
        return {key: state[key] for key in state.keys() - {"_conjugate_transpose", "_xp"}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    @abstractmethod
    def _build(self) -> None:
        """Do the set-up that is the same for every device, from `self._system`."""

    @abstractmethod
    def _place(self, backend: Backend, dtype: np.dtype) -> Placed:
        """Move the result of `_build` to a device."""

    def _start(self) -> None:
        self._placed: dict[tuple[Backend, np.dtype], Placed] = {}
        with np.errstate(all="ignore"):
            self._build()

    def _on(self, backend: Backend, dtype: np.dtype) -> Placed:
        if (backend, dtype) not in self._placed:
            self._check_device(backend)
            self._placed[backend, dtype] = self._place(backend, dtype)
        return self._placed[backend, dtype]

    @classmethod
    def _check_device(cls, backend: Backend) -> None:
        if cls.host_only and backend is not get_backend("cpu"):
            raise ValueError(
                f"{cls.name!r} solves with triangular factors, which runs only on the host, not on "
                f"{backend.name!r}; use device='cpu', or one of the preconditioners 'jacobi', "
                "'block_jacobi', 'chebyshev' and 'amg'"
            )

    def _for(self, system: System) -> Self:
        """The same kind and options for other values, reusing what depends on the pattern alone."""
        other = self._twin(system)
        other._start()
        return other

    def _twin(self, system: System) -> Self:
        """A copy that stands for `system`, and still has this one's set-up."""
        other = object.__new__(type(self))  # copy() would go through __setstate__, and factor.
        for name, value in self.__getstate__().items():
            setattr(other, name, value)
        other._system, other.dtype = system, system.inverse_dtype
        return other

    def _require_entries(self) -> None:
        if not self._system.has_entries:
            raise ValueError(
                f"{self.name!r} needs the entries of A, and a linear operator does not show them; "
                "pass the matrix, or use 'chebyshev' or a preconditioner of your own"
            )

    def _entries(self) -> tuple[HostMatrix, int]:
        """`2**power` times the matrix, which is safe in single precision, and `power`."""
        self._require_entries()
        matrix = self._system.entries()
        power = taming_exponent(largest(matrix.data), np.dtype(np.float32))
        if power:
            matrix = sharing_indices(matrix, scale_by(matrix.data.copy(), power))
        return matrix, power

    def _diagonal(self, diagonal: Rows | None) -> Rows:
        """`diagonal`, checked for division."""
        if diagonal is None:
            raise ValueError(
                f"{self.name!r} needs the diagonal of A, and this operator has no diagonal() "
                "method; pass a preconditioner of your own, or None"
            )
        if not diagonal.all():
            raise ValueError(
                f"{self.name!r} divides by the diagonal of A, which is zero in row "
                f"{int(abs(diagonal).argmin())}; use 'ilu', which moves large entries onto it"
            )
        return diagonal

    # SciPy's side.

    def _matmat(self, X: Any) -> np.ndarray:
        columns, backend = as_array("x", X), get_backend("cpu")
        dtype = np.promote_types(self.dtype, columns.dtype)
        if dtype.char not in "fdFD":
            raise TypeError(f"A and x together are {dtype}; convert them to double precision")
        rows = np.array(columns.T, dtype, order="C")
        placed, out = self._on(backend, dtype), np.empty_like(rows)
        if len(rows):
            placed.for_columns(len(rows)).apply(rows, out)
        return scale_by(out, placed.power).T

    def _matvec(self, x: Any) -> np.ndarray:
        return self._matmat(np.reshape(x, (-1, 1)))

    def _adjoint(self) -> Any:
        is_own_adjoint = self.keeps_symmetry and self._system.is_hermitian()
        return self if is_own_adjoint else self._conjugate_transpose

    @cached_property
    def _conjugate_transpose(self) -> Any:
        matrix, power = self._entries()
        return self._for(as_system("A", matrix.T.conj().tocsr())) * 2.0**power


class HostAction:
    """An action on the CPU, from a function that fills one (k, n) array from another."""

    def __init__(self, solve: Callable[[Any, Any], None]) -> None:
        self._solve, self._backend = solve, get_backend("cpu")

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        self._solve(x, out)
        return None if against is None else self._backend.dot(against, out)
