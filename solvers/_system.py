"""What the solvers ask of the caller's `A`: to go onto a device, and to judge the answer."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.interface import Backend, HostMatrix
from sparsekit.solvers._krylov import Action
from sparsekit.solvers._rows import Rows, double_of, to_host
from sparsekit.solvers._scaling import largest, norm


class ScaledAction(Action, Protocol):
    """An action that stands for `2**power` times the caller's operator."""

    power: int


class System(ABC):
    """A square linear map as the host sees it. Vectors are the rows of (k, n) arrays."""

    has_entries = True
    largest_entry = math.inf
    """A bound on the real and imaginary parts of the entries."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(
                f"{name} has shape {tuple(shape)}; expected 2-D and square. For least squares, "
                "use scipy.sparse.linalg.lsqr, which takes sparsekit's matrices"
            )
        self.name, self.n, self.dtype = name, int(shape[0]), np.dtype(dtype)
        self.rows = range(self.n)
        """The rows that this process holds, of the matrix and of every vector."""
        self._placed: dict[tuple[Backend, np.dtype[Any]], ScaledAction] = {}
        self._hermitian: bool | None = None

    # Other processes may hold the other rows, and all must decide alike. So whatever a solve
    # branches on comes from these three, and never from this process's part of a vector.

    def norm(self, vector: Rows) -> float:
        """The 2-norm of a whole vector."""
        return norm(vector)

    def total(self, part: complex) -> complex:
        """A sum over all the rows, from its `part` over this process's."""
        return part

    def anywhere(self, is_so_here: Any) -> bool:
        """Whether something is so in any process."""
        return bool(self.total(int(bool(is_so_here))))

    @abstractmethod
    def product(self, rows: NDArray[Any]) -> NDArray[Any]:
        """A new C-ordered array of the products with `rows`, in their precision or better."""

    @abstractmethod
    def magnitudes(self, x: NDArray[Any]) -> NDArray[Any]:
        """`|A| |x|` for one vector, or an estimate of it."""

    @abstractmethod
    def diagonal(self) -> NDArray[Any] | None:
        """The diagonal, if it can be had."""

    @abstractmethod
    def _place(self, backend: Backend, dtype: np.dtype[Any]) -> ScaledAction:
        """This map on a device, scaled where need be so that nothing overflows in `dtype`."""

    @abstractmethod
    def entries(self) -> HostMatrix:
        """Sorted CSR in double precision with no duplicates, not to be changed; or None."""

    def on(self, backend: Backend, dtype: np.dtype[Any]) -> ScaledAction:
        """What `_place` makes, once for each device and type."""
        if (backend, dtype) not in self._placed:
            self._placed[backend, dtype] = self._place(backend, dtype)
        return self._placed[backend, dtype]

    def unplaced(self) -> "System":
        """A copy that keeps alive nothing which this one puts on a device."""
        other = copy.copy(self)
        other._placed = {}
        return other

    def residual(self, b: NDArray[Any], x: NDArray[Any]) -> NDArray[Any]:
        """`b − A x` in double precision."""
        double = double_of(x.dtype)
        product = self.product(x.astype(double, copy=False)).astype(double, copy=False)
        np.subtract(b, product, out=product)
        return product

    def is_judged_on(self, backend: Backend) -> bool:
        """Whether `residual` also takes that back end's `Vectors`, and keeps them on the device."""
        return False

    def fingerprint(self) -> object:
        """Tells patterns apart, even when one has been edited into the other in place."""
        return type(self)

    def is_hermitian(self) -> bool:
        """Whether `uᴴ A v = (A u)ᴴ v` to within rounding, for two fixed random vectors."""
        if self._hermitian is None:
            self._hermitian = self._probe_symmetry()
        return self._hermitian

    def require_hermitian(self, needer: str) -> None:
        """Refuse a matrix that the method or preconditioner `needer` would get wrong."""
        if not self.is_hermitian():
            raise ValueError(
                f"{needer!r} needs a Hermitian matrix, and {self.name} is not one; use "
                "method='gmres' with the preconditioner 'ilu0' or 'ilu'"
            )

    def _probe_symmetry(self) -> bool:
        probes = np.random.default_rng(self.rows.start).random((2, len(self.rows))) - 0.5
        # Weighing by the diagonal keeps a few huge rows from hiding the asymmetry of the others.
        diagonal, weights = self.diagonal(), np.ones(1)
        if diagonal is not None and not self.anywhere(not diagonal.all()):
            weights = np.abs(diagonal).astype(float) ** -0.5
        single = self.dtype.char in "efF"
        dtype = np.promote_types(self.dtype, np.float32 if single else np.float64)
        images = self.product((probes * weights).astype(dtype)) * weights
        gap = abs(self.total((probes[0] * images[1] - images[0].conj() * probes[1]).sum()))
        return bool(gap <= (1e-5 if single else 1e-12) * self.norm(images[0]))


def check_finite(name: str, array: Rows) -> float:
    """Refuse infinities and NaN before any work is done. Returns the `largest` entry."""
    size = largest(array)
    if not math.isfinite(size):
        array = to_host(array)
        at = np.unravel_index(np.isfinite(array).argmin(), array.shape)
        raise ValueError(
            f"{name}[{', '.join(map(str, at))}] is {array[at]}; expected finite numbers only"
        )
    return size


def stack(vectors: list[NDArray[Any]]) -> NDArray[Any]:
    """`np.stack`, without the copy if there is only one."""
    return vectors[0][None] if len(vectors) == 1 else np.stack(vectors)
