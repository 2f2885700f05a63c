"""The caller's matrix or linear operator: checked, put on a device, and judge of the answer."""

import math
from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator

from sparsekit._dense import as_array
from sparsekit._extras import is_tensor, require
from sparsekit._multiply import host_product
from sparsekit._operator import Operator, host_matrix
from sparsekit._products import as_operator_if_needed
from sparsekit._validation import check_structure
from sparsekit.kernels.host import plain
from sparsekit.kernels.interface import Backend, HostMatrix, Packed, Vectors
from sparsekit.solvers._krylov import Action
from sparsekit.solvers._rows import Rows, cast, dtype_of, is_on_host, to_host
from sparsekit.solvers._scaling import largest, norm, scale_by, taming_exponent


class ScaledAction(Action, Protocol):
    """An action that stands for `2**power` times the caller's operator."""

    power: int


class System(ABC):
    """A square linear map as the host sees it. Vectors are the rows of (k, n) arrays."""

    has_entries = True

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

    def residual(self, b: NDArray[Any], x: NDArray[Any]) -> NDArray[Any]:
        """`b − A x` in double precision."""
        double = np.promote_types(x.dtype, np.float64)
        product = self.product(x.astype(double, copy=False)).astype(double, copy=False)
        np.subtract(b, product, out=product)
        return product

    def is_judged_on(self, backend: Backend) -> bool:
        """Whether `residual` also takes that back end's `Vectors`, and keeps them on the device."""
        return False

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


def as_system(name: str, A: Any) -> System:
    """Wrap a sparse or dense matrix, an Operator, or anything with `shape` and `matvec`."""
    if isinstance(A, System):
        return A
    A = as_operator_if_needed(A)
    if isinstance(A, Operator):
        A = A._snapshot()
        return SparseSystem(name, A.to_scipy(), A)
    if scipy.sparse.issparse(A) or (is_tensor(A) and A.layout != require("torch").strided):
        return SparseSystem(name, host_matrix(A))
    if hasattr(A, "matvec") and hasattr(A, "shape"):
        return MatrixFreeSystem(name, A)
    if isinstance(A, np.ndarray | list) or is_tensor(A):
        return DenseSystem(name, as_array(name, A))
    raise TypeError(
        f"{name} is a {type(A).__name__}; expected a sparse or dense matrix, an Operator, or a "
        "scipy.sparse.linalg.LinearOperator, which can wrap a function"
    )


def as_preconditioner(name: str, M: Any, A: System) -> System:
    """Wrap a caller's preconditioner for `A`."""
    shape, n = tuple(np.shape(M)), len(A.rows)
    if shape and shape != (n, n):
        whose = "A" if n == A.n else "this rank's block of A"
        hint = ". For a diagonal, use scipy.sparse.diags_array" if shape == (n,) else ""
        raise ValueError(f"{name} has shape {shape}; expected that of {whose}, {(n, n)}{hint}")
    return as_system(name, M)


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


class SparseSystem(System):
    """A SciPy matrix. If it is an Operator's, that Operator's packing is used where it fits."""

    def __init__(self, name: str, matrix: Any, operator: Operator | None = None) -> None:
        super().__init__(name, matrix.shape, matrix.dtype)
        check_structure(matrix)
        self.matrix, self._operator = matrix, operator
        self._largest = check_finite(f"{name}.data", matrix.data)
        self._entries = None

    def with_values(self, values: NDArray[Any]) -> Any:
        """The caller's matrix or Operator with a copy of other values."""
        if self._operator:
            return self._operator.with_values(values)
        if values.shape != self.matrix.data.shape:
            raise ValueError(
                f"the new values have shape {values.shape}; expected that of A.data, "
                f"{self.matrix.data.shape}, or else a matrix"
            )
        return self.matrix._with_data(values.copy(), copy=False)

    def reuse_packing(self, earlier: System) -> None:
        """Put these values into the layouts that were made for `earlier`, of the same pattern."""
        if self._operator or self.matrix.format not in ("csr", "bsr"):
            return
        for (backend, dtype), placed in earlier._placed.copy().items():
            # The earlier matrix may have been pruned in place before it was packed.
            if not isinstance(placed, _Scaled) or placed.size != self.matrix.data.size:
                continue
            if np.can_cast(self.dtype, dtype, "same_kind"):
                power = taming_exponent(self._largest, dtype)
                values = plain(self.matrix).data.astype(np.result_type(self.dtype, dtype)).ravel()
                packed = placed.packed.with_values(
                    scale_by(values, power).astype(dtype, copy=False)
                )
                self._placed[backend, dtype] = _Scaled(packed, power, values.size)

    def entries(self) -> HostMatrix:
        if self._entries is None:
            check_structure(self.matrix)
            self._entries = _canonical(self.matrix)
        return self._entries

    def product(self, rows: NDArray[Any]) -> NDArray[Any]:
        # Near the rounding level the order of a sum decides the verdict, so the order is SciPy's,
        # which is how the caller will check. Our CSR kernel keeps it.
        if self.matrix.format == "csr":
            return _stack([host_product(self.matrix, row) for row in rows])
        check_structure(self.matrix)
        return _stack([np.atleast_1d(plain(self.matrix) @ row) for row in rows])

    def is_judged_on(self, backend: Backend) -> bool:
        return backend.judges and self._operator is not None and self._operator._backend is backend

    def residual(self, b: Rows, x: Rows) -> Rows:
        if is_on_host(x) or self._operator is None:
            return super().residual(b, x)
        x = cast(x, np.promote_types(dtype_of(x), np.float64))
        residual = cast(b, dtype_of(x), copy=True)
        for source, target in zip(x, residual, strict=True):
            self._operator._packed.multiply(source, target, -1, 1)
        return residual

    def magnitudes(self, x: NDArray[Any]) -> NDArray[Any]:
        sizes = np.abs(self.matrix.data.astype(x.dtype, copy=False))
        return host_product(self.matrix._with_data(sizes, copy=False), np.abs(x).astype(float))

    def diagonal(self) -> NDArray[Any]:
        check_structure(self.matrix)
        return np.asarray(self.matrix.diagonal())

    def _place(self, backend: Backend, dtype: np.dtype[Any]) -> ScaledAction:
        power, op = taming_exponent(self._largest, dtype), self._operator
        if op is not None and (op.device, op.dtype, power) == (backend.name, dtype, 0):
            return _Scaled(op._packed, 0, self.matrix.data.size)
        matrix = self.matrix
        check_structure(matrix)
        if matrix.format not in ("csr", "bsr"):
            # Converting sums duplicates, which must not happen in a narrower type.
            wide = matrix.data.astype(np.result_type(matrix.dtype, dtype), copy=False)
            matrix = matrix._with_data(wide, copy=False).tocsr()
        if power:
            data = scale_by(matrix.data.astype(np.result_type(matrix.dtype, dtype)), power)
            matrix = matrix._with_data(data, copy=False)
        # A sharded Operator stays sharded in another type or scale.
        pack = op._pack_matrix if op is not None and op.device == backend.name else backend.pack
        return _Scaled(pack(matrix, dtype, "auto"), power, matrix.data.size)


class MatrixFreeSystem(System):
    """An object with `matvec`, and perhaps `matmat` and `diagonal`, that works on NumPy arrays."""

    has_entries = False

    def __init__(self, name: str, operator: Any) -> None:
        super().__init__(name, operator.shape, getattr(operator, "dtype", None) or np.float64)
        self._operator, self._takes_blocks = operator, _takes_blocks(operator)

    def product(self, rows: NDArray[Any]) -> NDArray[Any]:
        rows = rows.copy()  # The operator may work in place, say to zero a boundary.
        if len(rows) > 1 and self._takes_blocks:
            products = np.array(np.transpose(self._operator.matmat(rows.T)), order="C")
        else:  # Each is copied at once, since the operator may return the same buffer again.
            products = _stack([np.array(self._operator.matvec(row)).ravel() for row in rows])
        if products.shape != rows.shape:
            raise ValueError(
                f"{self.name} returned vectors of length {products.shape[-1]}; expected {self.n}"
            )
        if products.dtype.kind == "c" and rows.dtype.kind != "c":
            raise TypeError(f"{self.name} returned complex values, but its dtype is {self.dtype}")
        return products.astype(np.promote_types(products.dtype, rows.dtype), copy=False)

    def residual(self, b: NDArray[Any], x: NDArray[Any]) -> NDArray[Any]:
        try:
            return super().residual(b, x)
        except (TypeError, ValueError, RuntimeError):
            if x.dtype.char not in "fF":
                raise
        # An operator that takes single precision alone is judged by that product.
        return np.asarray(b - self.product(x).astype(np.promote_types(x.dtype, np.float64)))

    def magnitudes(self, x: NDArray[Any]) -> NDArray[Any]:
        # Random signs defeat the cancellation in A x. The estimate errs on the small side.
        flipped = np.where(np.random.default_rng(0).random(self.n) < 0.5, -x, x)
        return np.asarray(abs(self.product(flipped[None])[0]), float)

    def entries(self) -> None:
        return None

    def diagonal(self) -> NDArray[Any] | None:
        diagonal = getattr(self._operator, "diagonal", None)
        return np.asarray(diagonal()) if callable(diagonal) else None

    def _place(self, backend: Backend, dtype: np.dtype[Any]) -> ScaledAction:
        return _ThroughHost(self, backend, dtype)


class DenseSystem(System):
    """A NumPy matrix, multiplied on the host."""

    def __init__(self, name: str, array: NDArray[Any]) -> None:
        super().__init__(name, array.shape, array.dtype)
        check_finite(name, array)
        self._array = array

    def product(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray((self._array @ rows.T).T)

    def magnitudes(self, x: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.abs(self._array) @ np.abs(x).astype(float))

    def entries(self) -> HostMatrix:
        return _canonical(scipy.sparse.csr_array(self._array.astype(_double(self.dtype))))

    def diagonal(self) -> NDArray[Any]:
        return self._array.diagonal()

    def _place(self, backend: Backend, dtype: np.dtype[Any]) -> ScaledAction:
        return _ThroughHost(self, backend, dtype)


class _Scaled:
    def __init__(self, packed: Packed, power: int, size: int) -> None:
        self.packed, self.power, self.size = packed, power, size

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        return self.packed.apply(x, out, against)


class _ThroughHost:
    """Fetches the vectors, multiplies on the host, and sends them back.

    The scale is learnt from the first product, so that none is spent on finding it.
    """

    def __init__(self, system: System, backend: Backend, dtype: np.dtype[Any]) -> None:
        self._system, self._backend, self._dtype = system, backend, dtype
        self.power, self._calibrated = 0, False

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        backend = self._backend
        products = self._system.product(backend.fetch(x))
        if not self._calibrated:
            self.power, self._calibrated = taming_exponent(largest(products), self._dtype), True
        products = scale_by(products, self.power).astype(self._dtype, copy=False)
        backend.combine(out, (1, backend.adopt(products)))
        return None if against is None else backend.dot(against, out)


def _takes_blocks(operator: Any) -> bool:
    """Whether `operator` has a `matmat` of its own.

    SciPy's stand-in hands `matvec` columns of shape (n, 1), on which a function written for vectors
    fails or, if it works along the last axis, computes something else.
    """
    if not isinstance(operator, LinearOperator):
        return hasattr(operator, "matmat")
    if type(operator)._matmat is LinearOperator._matmat:
        return False
    if getattr(operator, "_CustomLinearOperator__matmat_impl", True) is None:
        return False
    parts = getattr(operator, "args", ())  # Those of a sum, a product or a power.
    return all(_takes_blocks(part) for part in parts if isinstance(part, LinearOperator))


def _double(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def _canonical(matrix: HostMatrix) -> HostMatrix:
    """What `System.entries` promises, with 32-bit indices if they fit, copied only as needed."""
    source = plain(matrix)
    source.data = source.data.astype(_double(source.dtype), copy=False)
    rows = source.tocsr()
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    index_dtype = np.int32 if max(rows.nnz, *rows.shape) < 1 << 31 else np.int64
    pattern = (np.ascontiguousarray(a, index_dtype) for a in (rows.indices, rows.indptr))
    return scipy.sparse.csr_array((np.ascontiguousarray(rows.data), *pattern), rows.shape)


def _stack(vectors: list[NDArray[Any]]) -> NDArray[Any]:
    return vectors[0][None] if len(vectors) == 1 else np.stack(vectors)
