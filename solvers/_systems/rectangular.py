"""What `lstsq` and `svds` ask of an m × n matrix: products with it and with its adjoint."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Final

import numpy as np
import scipy.linalg
import scipy.sparse

from sparsekit._core.arguments import host_matrix
from sparsekit._core.dense import as_array
from sparsekit._core.extras import is_sparse_tensor, is_tensor
from sparsekit._core.operator import Operator
from sparsekit._core.products import as_operator_if_needed
from sparsekit._core.validation import admitted, check_on_all_threads
from sparsekit.files._streaming import products
from sparsekit.files._streaming.matrix import StreamedMatrix
from sparsekit.files._streaming.view import View
from sparsekit.kernels import host
from sparsekit.kernels.algebra import CsrArrays, ResidentAlgebra, StoredMatrix, algebra_of
from sparsekit.kernels.arrays import Array
from sparsekit.kernels.interface import Backend, Packed
from sparsekit.sharding import ShardedOperator

from .._rows import copy_of, double_of, namespace
from .._scaling import largest, norm, scale_by, taming_exponent
from .base import check_finite
from .matrix_free import takes_blocks

# Random vectors whose images give the columns' norms to within about a third.
_PROBES: Final = 32
# A Gram matrix may take this share of a file's budget, and have so many elements for each entry.
_GRAM_SHARE, _GRAM_ELEMENTS = 0.8, 100

Product = Callable[[Array], Array]


class Rectangular(ABC):
    """`2**power` times the caller's matrix, whose type is `given`, on a `backend`.

    Operands are the device's arrays of shape (n,) or (n, k), in double precision, and complex if
    the matrix is. Products are new arrays in C order.
    """

    power = 0
    asymmetry = 0.0
    """By how much `uᴴ A v` and `(Aᴴ u)ᴴ v` differ, for their size, where that may not be slight."""
    work: float = np.inf
    """The entries that a product reads, if it is known to cost no more."""
    gram: np.ndarray | None = None
    """The lower triangle of `Aᴴ A`, or of `A Aᴴ` if `is_wide`, in Fortran's order."""

    def __init__(self, backend: Backend[Array, Any], shape: tuple[int, ...], given: Any) -> None:
        if len(shape) != 2:
            raise ValueError(f"A has shape {tuple(shape)}; expected a matrix")
        given = np.dtype(np.float32 if "float16" in str(given) else given)
        self.backend, self.shape = backend, (int(shape[0]), int(shape[1]))
        self.given = given.newbyteorder("=") if given.kind in "fc" else np.dtype(np.float64)
        if self.given.char not in "fdFD":
            raise TypeError(f"A is {given}; convert it to double precision")
        self.dtype, self.is_wide = double_of(self.given), shape[0] < shape[1]

    @abstractmethod
    def multiply(self, dense: Array) -> Array:
        """`A dense`."""

    @abstractmethod
    def multiply_adjoint(self, dense: Array) -> Array:
        """`Aᴴ dense`."""

    def multiply_gram(self, dense: Array) -> Array:
        """`Aᴴ A dense`."""
        return self.multiply_adjoint(self.multiply(dense))

    def squared(self, adjoint: bool) -> Product | None:
        """A way to `Aᴴ A dense`, or to `A Aᴴ dense`, that saves passes over a file.

        Its rounding errors may be those of `‖A‖²`, however small the product is.
        """
        return None

    def column_means(self) -> Array:
        """On the device."""
        ones = self.backend.zeros(1, self.shape[0], self.dtype)[0] + 1
        return self.multiply_adjoint(ones).conj() / self.shape[0]

    def column_norms(self) -> np.ndarray:
        """On the host. They set scales, so estimates will do."""
        m, random, squares = self.shape[0], np.random.default_rng(0), np.zeros(self.shape[1])
        for _ in range(_PROBES // 16):
            signs = (2.0 * random.integers(2, size=(m, 16), dtype=bool) - 1).astype(self.dtype)
            images = self.multiply_adjoint(self.backend.to_device(signs))
            squares += self.backend.to_host((abs(images) ** 2).sum(1))
        return np.sqrt(squares / _PROBES)

    @cached_property
    def noise(self) -> float:
        """The relative error of a product. In a sum of equal terms, all may round one way."""
        roundings = 16 + math.sqrt(sum(self.shape)) + self._longest_sum() / 2
        return max(math.ulp(1) * roundings, 30 * self.asymmetry)

    def _longest_sum(self) -> int:
        return max(self.shape)


class SparseRectangular(Rectangular):
    """A sparse matrix or an Operator. Its `entries` and its adjoint's lie on the device."""

    def __init__(self, backend: Backend, A: Any) -> None:
        super().__init__(backend, A.shape, A.dtype)
        self.algebra, entries = algebra_of(backend), _entries(backend, A, self.dtype)
        self.work = len(entries.data)
        if not np.isfinite(size := largest(entries.data)):
            check_finite("A.data", A.to_scipy().data if isinstance(A, Operator) else A.data)
            raise ValueError("repeated entries of A overflow when they are summed; scale A first")
        self.power = taming_exponent(size, self.dtype)
        if self.power:
            entries = entries._replace(data=scale_by(copy_of(entries.data), self.power))
        self.entries = entries

    @cached_property
    def adjoint_entries(self) -> CsrArrays:
        """With sorted rows."""
        transposed = self.algebra.transpose(self.entries)
        if self.dtype.kind == "c":
            transposed.data.imag[...] *= -1
        return transposed

    def multiply(self, dense: Array) -> Array:
        return self._packed[0].multiply(dense)

    def multiply_adjoint(self, dense: Array) -> Array:
        return self._packed[1].multiply(dense)

    def column_norms(self) -> np.ndarray:
        squares = self.adjoint_entries._replace(data=abs(self.adjoint_entries.data) ** 2)
        ones = self.backend.zeros(1, self.shape[0], np.dtype(np.float64))[0] + 1
        return self.backend.to_host(self.algebra.pack(squares).multiply(ones) ** 0.5)

    def _longest_sum(self) -> int:
        starts = self.entries.indptr, self.adjoint_entries.indptr
        return max(int(np.diff(self.backend.to_host(each)).max(initial=0)) for each in starts)

    @cached_property
    def _packed(self) -> tuple[Packed, Packed]:
        return self.algebra.pack(self.entries), self.algebra.pack(self.adjoint_entries)


class HostRectangular(Rectangular):
    """A dense matrix, a linear operator, or a streamed matrix of extreme values."""

    def __init__(self, backend: Backend, A: Any) -> None:
        super().__init__(backend, A.shape, getattr(A, "dtype", None) or np.float64)
        self._products: tuple[Callable[[Any], Any], Callable[[Any], Any]]
        if isinstance(A, np.ndarray):
            self.power = taming_exponent(check_finite("A", A), self.dtype)
            array = A.astype(self.dtype, copy=False)
            self._products = array.__matmul__, lambda y: (array.T @ y.conj()).conj()
        else:
            self._products = _by_columns(A, ""), _by_columns(A, "r")
            self._try_out()

    def multiply(self, dense: Array) -> Array:
        return self.backend.to_device(self._product(0, self.backend.to_host(dense)))

    def multiply_adjoint(self, dense: Array) -> Array:
        return self.backend.to_device(self._product(1, self.backend.to_host(dense)))

    def _product(self, side: int, dense: np.ndarray) -> Array:
        if dense.dtype != self.dtype:  # A real operator need not take complex vectors.
            return self._product(side, dense.real) + 1j * self._product(side, dense.imag)
        # The operator may work in place, and may return the same buffer again.
        product = np.asarray(self._products[side](dense.copy()))
        if len(product) != self.shape[side]:
            raise ValueError(
                f"A returned vectors of length {len(product)}; expected {self.shape[side]}"
            )
        if product.dtype.kind == "c" and self.dtype.kind != "c":
            raise TypeError(f"A returned complex values, but its dtype is {self.given}")
        own: np.ndarray = np.array(product, self.dtype, order="C")
        return scale_by(own, self.power)

    def _try_out(self) -> None:
        """Learn the scale, and refuse a false adjoint, which would make the verdict false too."""
        random = np.random.default_rng(0)
        u, v = (random.uniform(-1, 1, size).astype(self.dtype) for size in self.shape)
        try:
            image, back = self._product(0, v), self._product(1, u)
        except NotImplementedError as error:
            raise TypeError("A has no adjoint; give the linear operator an rmatvec") from error
        self.power = taming_exponent(check_finite("(A x)", image), self.dtype)
        gap = abs((u * image).sum() - (back.conj() * v).sum())
        self.asymmetry = float(gap) / (norm(image) + norm(back) or 1)
        if not self.asymmetry <= 1e-5:
            raise ValueError("A.rmatvec is not the conjugate transpose of A.matvec; correct it")


class StreamedRectangular(Rectangular):
    """A matrix on disk. One pass at the start finds its scale, and its Gram matrix if that fits.

    Blocks may be in Fortran's order, which is that of a basis, so that long ones need no copy.
    """

    def __init__(self, backend: Backend[Array, Any], A: StreamedMatrix) -> None:
        super().__init__(backend, A.shape, A.dtype)
        self._A, self._view = A, A._view
        size, budget = min(A.shape) ** 2, self._view.budget
        entries = sum(tile.lines.entries for tile in self._view.tiles)
        if 0 < size <= min(_GRAM_SHARE * budget / self.dtype.itemsize, _GRAM_ELEMENTS * entries):
            upper, self._sums = products.gram(self._view.T if self.is_wide else self._view)
            self.gram = upper.T if self.is_wide else np.conjugate(upper, out=upper).T
        squares = self.column_norms() ** 2 if self.gram is None else self.gram.diagonal().real
        largest = squares.max(initial=0) ** 0.5
        self.is_tame = 0 < largest < np.inf and not taming_exponent(largest, self.dtype)

    def multiply(self, dense: Array) -> Array:
        return self.backend.to_device(self._product(self._view, self.backend.to_host(dense)))

    def multiply_adjoint(self, dense: Array) -> Array:
        product = self._product(self._view.T, self.backend.to_host(dense).conj())
        return self.backend.to_device(product.conj())

    def squared(self, adjoint: bool) -> Product | None:
        view = self._view.T if adjoint else self._view

        def product(dense: Array) -> Array:
            x = self.backend.to_host(dense)
            if self.gram is not None:
                name = "hemm" if self.dtype.kind == "c" else "symm"
                y = scipy.linalg.get_blas_funcs(name, (self.gram,))(1, self.gram, x, lower=True)
            else:  # A Aᴴ is the conjugate of the transpose's Aᴴ A.
                y = products.multiply_gram(view, x.conj() if adjoint else x)
                y = y.conj() if adjoint else y
            return self.backend.to_device(y)

        saves = self.gram is not None or view.has_whole_rows
        return product if saves and adjoint == self.is_wide else None

    def _product(self, view: View, dense: np.ndarray) -> np.ndarray:
        self.gram = None  # It has served, and the pass needs the budget.
        return products.multiply(view, dense, order="F")

    def column_means(self) -> Array:
        is_known = self.gram is not None and not self.is_wide
        return self.backend.to_device((self._sums if is_known else self._A.sum(0)) / self.shape[0])

    def column_norms(self) -> np.ndarray:
        if self.gram is not None and not self.is_wide:
            return np.asarray(np.sqrt(self.gram.diagonal().real))
        _, sums, squares = self._A._moments(0)
        return np.asarray(np.sqrt(squares + abs(sums) ** 2 / max(1, self.shape[0])))


class _View(Rectangular):
    """A matrix whose products are made of those of `A`."""

    def __init__(self, A: Rectangular, shape: tuple[int, int]) -> None:
        super().__init__(A.backend, shape, A.given)
        self._A, self.power, self.asymmetry, self.work = A, A.power, A.asymmetry, A.work


class Adjoint(_View):
    """`Aᴴ`."""

    def __init__(self, A: Rectangular) -> None:
        super().__init__(A, A.shape[::-1])

    def multiply(self, dense: Array) -> Array:
        return self._A.multiply_adjoint(dense)

    def multiply_adjoint(self, dense: Array) -> Array:
        return self._A.multiply(dense)

    def squared(self, adjoint: bool) -> Product | None:
        return self._A.squared(not adjoint)


class Centred(_View):
    """`A` less the `means` of its columns, which are subtracted from each product."""

    def __init__(self, A: Rectangular) -> None:
        super().__init__(A, A.shape)
        self.means = A.column_means()

    def multiply(self, dense: Array) -> Array:
        product = self._A.multiply(dense)
        product -= self.means @ dense
        return product

    def multiply_adjoint(self, dense: Array) -> Array:
        product = self._A.multiply_adjoint(dense)
        sums: Array = namespace(dense).einsum("i...->...", dense)
        means = self.means.conj()[:, None] if dense.ndim > 1 else self.means.conj()
        product -= means * sums
        return product

    def squared(self, adjoint: bool) -> Product | None:
        if (whole := self._A.squared(adjoint)) is None:
            return None
        if adjoint:  # Centring is a projection.
            return lambda dense: _less_means(whole(_less_means(dense)))
        sums = self.shape[0] * self.means.conj()[:, None]
        return lambda dense: whole(dense) - sums * (self.means @ dense)


def _less_means(block: Array) -> Array:
    means: Array = block.sum(0) / len(block)
    return block - means


def as_rectangular(A: Any, backend: Backend) -> Rectangular:
    """Wrap a sparse or dense matrix, an Operator, or anything with `matvec` and `rmatvec`."""
    A = as_operator_if_needed(A)
    if isinstance(A, Operator):
        return SparseRectangular(backend, A._snapshot())
    if scipy.sparse.issparse(A) or is_sparse_tensor(A):
        return SparseRectangular(backend, host_matrix(A))
    if isinstance(A, np.ndarray | list) or is_tensor(A):
        return HostRectangular(backend, as_array("A", A))
    if isinstance(A, StreamedMatrix):
        with np.errstate(all="ignore"):
            if (streamed := StreamedRectangular(backend, A)).is_tame:
                return streamed
    if all(hasattr(A, name) for name in ("shape", "matvec", "rmatvec")):
        return HostRectangular(backend, A)
    raise TypeError(
        f"A is a {type(A).__name__}; expected a sparse, streamed or dense matrix, an Operator, or "
        "a scipy.sparse.linalg.LinearOperator with an rmatvec"
    )


def _entries(backend: Backend, A: Any, dtype: np.dtype) -> CsrArrays:
    algebra = algebra_of(backend)
    if isinstance(A, Operator):
        if A._backend is backend and not isinstance(A, ShardedOperator):
            return algebra.unpack(A._packed, dtype)
        A = A.to_scipy()
    if isinstance(algebra, ResidentAlgebra):
        return algebra.unpack(admitted(backend, StoredMatrix.of(A), dtype)[0], dtype)
    check_on_all_threads(A)
    return algebra.put(host.canonical(A, dtype))


def _by_columns(operator: Any, prefix: str) -> Callable[[np.ndarray], Any]:
    """The operator's product, or with the prefix "r" its adjoint's, for a vector or a block."""
    one = getattr(operator, f"{prefix}matvec")
    many = getattr(operator, f"{prefix}matmat") if takes_blocks(operator, prefix) else None

    def product(dense: np.ndarray) -> Any:
        if dense.ndim == 1:
            return np.ravel(one(dense))
        return many(dense) if many else np.column_stack([np.array(one(x)) for x in dense.T.copy()])

    return product
