"""What `lstsq` and `svds` ask of an m × n matrix: products with it and with its adjoint."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from functools import cached_property
from typing import Any, Final

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator

from sparsekit._core.arguments import host_matrix
from sparsekit._core.dense import as_array, cast
from sparsekit._core.extras import is_sparse_tensor, is_tensor
from sparsekit._core.operator import Operator
from sparsekit._core.products import as_operator_if_needed
from sparsekit._core.validation import admitted, check_on_all_threads
from sparsekit.files._streaming import products
from sparsekit.files._streaming.matrix import StreamedMatrix
from sparsekit.files._streaming.rows import row_blocks
from sparsekit.files._streaming.view import View
from sparsekit.kernels import host
from sparsekit.kernels.algebra import CsrArrays, ResidentAlgebra, StoredMatrix, algebra_of
from sparsekit.kernels.arrays import Array, HostMatrix
from sparsekit.kernels.interface import Backend, Packed
from sparsekit.sharding import ShardedOperator

from .._rows import copy_of, double_of
from .._scaling import largest, norm, scale_by, taming_exponent
from .base import check_finite
from .matrix_free import checked_products

# Random vectors whose images give the columns' norms to within about a third.
_PROBES: Final = 32
# A Gram matrix may take this share of a file's budget, and have so many elements for each entry.
_GRAM_SHARE, _GRAM_ELEMENTS = 0.8, 100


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
        if isinstance(A, np.ndarray):
            check_finite("A", A)
            A = aslinearoperator(A.astype(self.dtype, copy=False))
        self._products = checked_products("A", A), checked_products("A", A, "r")
        self._try_out()

    def multiply(self, dense: Array) -> Array:
        return self.backend.to_device(self._product(0, self.backend.to_host(dense)))

    def multiply_adjoint(self, dense: Array) -> Array:
        return self.backend.to_device(self._product(1, self.backend.to_host(dense)))

    def _product(self, side: int, dense: np.ndarray) -> Array:
        if dense.dtype != self.dtype:  # A real operator need not take complex vectors.
            return self._product(side, dense.real) + 1j * self._product(side, dense.imag)
        rows = self._products[side](np.atleast_2d(dense.T))
        product: np.ndarray = cast(rows.T if dense.ndim > 1 else rows[0], self.dtype)
        return scale_by(product, self.power)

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
    """A matrix on disk. One pass at the start finds its scale, and its Gram matrix if that fits."""

    def __init__(self, backend: Backend[Array, Any], A: StreamedMatrix) -> None:
        super().__init__(backend, A.shape, A.dtype)
        self._A, self._view, self._tall = A, A._view, A._view.T if self.is_wide else A._view
        size, budget = min(A.shape) ** 2, self._view.budget
        entries = sum(tile.lines.entries for tile in self._view.tiles)
        if 0 < size <= min(_GRAM_SHARE * budget / self.dtype.itemsize, _GRAM_ELEMENTS * entries):
            upper, self._sums = products.gram(self._tall)
            self.gram = upper.T if self.is_wide else np.conjugate(upper, out=upper).T
        self.can_square = self.gram is not None or self._tall.has_whole_rows
        """Whether `squared` saves passes over the file."""
        squares = self.column_norms() ** 2 if self.gram is None else self.gram.diagonal().real
        size = squares.max(initial=0) ** 0.5
        self.is_tame = 0 < size < np.inf and not taming_exponent(size, self.dtype)

    def multiply(self, dense: Array) -> Array:
        return self.backend.to_device(self._product(self._view, self.backend.to_host(dense)))

    def multiply_adjoint(self, dense: Array) -> Array:
        product = self._product(self._view.T, self.backend.to_host(dense).conj())
        return self.backend.to_device(product.conj())

    def squared(self, dense: Array) -> Array:
        """`Aᴴ A dense`, or `A Aᴴ dense` if `is_wide`, with rounding errors like those of `‖A‖²`."""
        x = self.backend.to_host(dense)
        if self.gram is not None:
            name = "hemm" if self.dtype.kind == "c" else "symm"
            y = scipy.linalg.get_blas_funcs(name, (self.gram,))(1, self.gram, x, lower=True)
        elif self.is_wide:  # A Aᴴ is the conjugate of the transpose's Aᴴ A.
            y = products.multiply_gram(self._tall, x.conj()).conj()
        else:
            y = products.multiply_gram(self._tall, x)
        return self.backend.to_device(y)

    def tall_blocks(self, k: int) -> Generator[tuple[slice, HostMatrix], None, None]:
        """One pass over the rows of `A`, or of `Aᴴ` if `is_wide`, as CSR.

        A block is so short that a few of its products with `k` vectors fit in the budget.
        """
        self.gram, most = None, int(self._view.budget // (8 * k * self.dtype.itemsize)) + 1
        with closing(row_blocks(self._tall)) as blocks:
            for start, block in blocks:
                for first in range(0, block.shape[0], most):
                    part = block if block.shape[0] <= most else block[first : first + most]
                    rows = slice(start + first, start + first + part.shape[0])
                    yield rows, part.conj(copy=False) if self.is_wide else part

    def _product(self, view: View, dense: np.ndarray) -> np.ndarray:
        self.gram = None  # It has served, and the pass needs the budget.
        return products.multiply(view, dense)

    def column_means(self) -> Array:
        is_known = self.gram is not None and not self.is_wide
        return self.backend.to_device((self._sums if is_known else self._A.sum(0)) / self.shape[0])

    def column_norms(self) -> np.ndarray:
        if self.gram is not None and not self.is_wide:
            return np.asarray(np.sqrt(self.gram.diagonal().real))
        _, sums, squares = self._A._moments(0)
        return np.asarray(np.sqrt(squares + abs(sums) ** 2 / max(1, self.shape[0])))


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
