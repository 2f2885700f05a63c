"""What the solvers ask of the caller's `A`: to go onto a device, and to judge the answer."""

import copy
import math
from abc import ABC, abstractmethod
from functools import cached_property, partial, reduce
from typing import Any, Protocol

import numpy as np

from sparsekit._core.dense import cast
from sparsekit.kernels import get_backend
from sparsekit.kernels.algebra import CsrArrays, algebra_of
from sparsekit.kernels.arrays import HostMatrix, Vectors, dtype_of
from sparsekit.kernels.interface import Backend, Packed

from .._rows import Rows, double_of, namespace, sizes_of, to_host, uniform_beside
from .._scaling import largest, norm
from .sample import Sample

# Without the entries, `|A||x|` takes so many products, whose weights are shifts of one vector.
_PROBES, _STRIDE = 4, 997


class Action(Protocol):
    """A linear map on a device: a packed matrix, a preconditioner, or a caller's operator."""

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        """`out = A x`, returning the scalars `againstᴴ out` when `against` is given."""


class ScaledAction(Action, Protocol):
    """An action that stands for `2**power` times the caller's operator."""

    @property
    def power(self) -> int: ...


class System(ABC):
    """A square linear map. Vectors are the rows of (k, n) arrays.

    Its `diagonal` and `row_sizes` lie on its `home`, so they may be tensors.
    """

    has_entries = True
    largest_entry = math.inf
    """A bound on the real and imaginary parts of the entries."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        if len(shape) != 2 or shape[0] != shape[1]:
            hint = (
                "For a diagonal, use scipy.sparse.diags_array"
                if len(shape) == 1
                else "For least squares, use sparsekit.lstsq"
            )
            raise ValueError(f"{name} has shape {tuple(shape)}; expected 2-D and square. {hint}")
        self.name, self.n, self.dtype = name, int(shape[0]), np.dtype(dtype)
        self.rows = range(self.n)
        """The rows that this process holds, of the matrix and of every vector."""
        self.home = get_backend("cpu")
        """Where set-up runs. It has an `algebra`."""
        self._placed: dict[tuple[Backend, np.dtype], ScaledAction] = {}
        self._hermitian: bool | None = None

    # Other processes may hold the other rows, and all must decide alike. So whatever a solve
    # branches on comes from these five, and never from this process's part of a vector.

    def norm(self, vector: Rows) -> float:
        """The 2-norm of a whole vector."""
        return norm(vector)

    def total(self, part: complex) -> complex:
        """A sum over all the rows, from its `part` over this process's."""
        return part

    def maximum(self, sizes: Rows) -> float:
        """The largest element of a whole vector of `sizes`, none of them negative."""
        return float(sizes.max()) if len(sizes) else 0.0

    def anywhere(self, is_so_here: Any) -> bool:
        """Whether something is so in any process."""
        return bool(self.total(int(bool(is_so_here))))

    def everywhere(self, is_so_here: Any) -> bool:
        """Whether something is so in every process."""
        return not self.anywhere(not is_so_here)

    @property
    def inverse_dtype(self) -> np.dtype:
        """The type of an inverse or a preconditioner."""
        return np.promote_types(self.dtype, np.float32 if self.dtype.kind in "fc" else np.float64)

    @abstractmethod
    def product(self, rows: Any) -> Any:
        """A new C-ordered array of the products with `rows`, in their precision or better.

        They are NumPy's, or tensors if the `home` is a device.
        """

    def magnitudes(self, x: Rows) -> Rows:
        """`|A||x|` for one vector, where it lies, in double precision.

        Random weights on `x` defeat the cancellation in `A x`, so products alone estimate it.
        """
        draws = uniform_beside(x, (len(x) + _PROBES * _STRIDE,), 0)
        weights = cast(draws + 1.5 * (draws > 0) - 0.75, dtype_of(x))
        probes = (weights[i * _STRIDE :][: len(x)] * x for i in range(_PROBES))
        return reduce(namespace(x).maximum, (abs(self.image(probe)) for probe in probes))

    @cached_property
    def row_sizes(self) -> Rows:
        """The `magnitudes` of a vector of ones."""
        return self._find_row_sizes()

    def _find_row_sizes(self) -> Rows:
        return self.magnitudes(np.ones(len(self.rows), np.result_type(self.dtype, np.float32)))

    @cached_property
    def contrast(self) -> float:
        """The size of the largest row over that of the smallest that is not empty."""
        sizes = self.row_sizes
        self.trim()
        return self.maximum(self.maximum(sizes) / sizes[sizes > 0])

    @cached_property
    def inverse_bound(self) -> float:
        """Varah's bound on `‖A⁻¹ r‖₂ / ‖r‖∞` (Linear Algebra Appl. 11 (1975), 3-5), or infinity."""
        if not self.has_entries or self.diagonal is None:
            return math.inf
        margins = 2 * sizes_of(self.diagonal) - (1 + 1e-14) * self.row_sizes
        self.trim()
        return self.maximum(math.sqrt(self.n) / margins.clip(0))

    @cached_property
    def diagonal(self) -> Rows | None:
        """The diagonal, not to be changed, if it can be had."""
        return self._find_diagonal()

    def trim(self) -> None:
        """Let go of the vectors that were kept for a set-up. They are found again if need be."""
        for name in "diagonal", "row_sizes":
            vars(self).pop(name, None)

    @abstractmethod
    def _find_diagonal(self) -> Rows | None: ...

    @abstractmethod
    def _place(self, backend: Backend, dtype: np.dtype) -> ScaledAction:
        """This map on a device, scaled where need be so that nothing overflows in `dtype`."""

    def entries(self) -> HostMatrix:
        """Sorted CSR in double precision with no duplicates, not to be changed."""
        raise NotImplementedError(f"this process does not have the entries of {self.name}")

    def entries_on(self, backend: Backend) -> CsrArrays:
        """The `entries`, on a device that has an `algebra`."""
        return algebra_of(backend).put(self.entries())

    @property
    def sample(self) -> Sample:
        """Of the `entries`, and the same in every process."""
        return Sample.of(self.home, self.entries_on(self.home))

    def pack(self, backend: Backend, matrix: HostMatrix, dtype: np.dtype) -> Packed:
        """A matrix of this one's shape on a device, sharded if this one is."""
        return backend.pack(matrix, dtype, "auto")

    def on(self, backend: Backend, dtype: np.dtype) -> ScaledAction:
        """What `_place` makes, once for each device and type."""
        if (backend, dtype) not in self._placed:
            self._placed[backend, dtype] = self._place(backend, dtype)
        return self._placed[backend, dtype]

    def unplaced(self) -> "System":
        """A copy that keeps alive nothing which this one puts on a device."""
        other = copy.copy(self)
        other._placed = {}
        return other

    def residual(self, b: Rows, x: Rows) -> Rows:
        """`b − A x` in double precision."""
        double = double_of(x.dtype)
        product: np.ndarray = self.product(cast(x, double)).astype(double, copy=False)
        np.subtract(b, product, out=product)
        return product

    def image(self, x: Rows) -> Rows:
        """`A x` for one vector, where it lies, in double precision."""
        return -self.residual(np.zeros(1), x[None])[0]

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
        # Weighting by the diagonal keeps a few huge rows from hiding the asymmetry of the others.
        is_weighted = self.diagonal is not None and self.everywhere(self.diagonal.all())
        gap, size = self._asymmetry(is_weighted)
        return bool(gap <= (1e-5 if self.dtype.char in "efF" else 1e-12) * size)

    def _asymmetry(self, is_weighted: bool) -> tuple[float, float]:
        """`|uᴴ S v − (S u)ᴴ v|` and `‖S u‖`, where `S` is `A` or has a diagonal of size 1."""
        diagonal = np.empty(0) if self.diagonal is None else self.diagonal
        probes = uniform_beside(diagonal, (2, len(self.rows)), self.rows.start)
        weights = sizes_of(diagonal) ** -0.5 if is_weighted else 1
        dtype = np.promote_types(self.dtype, np.float32 if self.dtype.char in "efF" else np.float64)
        images = self.product(cast(probes * weights, dtype)) * weights
        gap = self.total((probes[0] * images[1] - images[0].conj() * probes[1]).sum().item())
        return abs(gap), self.norm(images[0])


class OnDemand:
    """`system.on(backend, dtype)`, placed only when it is first used."""

    def __init__(self, system: System, backend: Backend, dtype: np.dtype) -> None:
        self._place = partial(system.on, backend, dtype)

    @property
    def power(self) -> int:
        return self._place().power

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        return self._place().apply(x, out, against)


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


def stack(vectors: list[np.ndarray]) -> np.ndarray:
    """`np.stack`, without the copy if there is only one."""
    return vectors[0][None] if len(vectors) == 1 else np.stack(vectors)
