"""Linear operators and dense matrices as `System`s. They multiply on the host, for any device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from sparsekit.kernels.arrays import Array, HostMatrix, Vectors
from sparsekit.kernels.host import canonical
from sparsekit.kernels.interface import Backend

from .._rows import double_of
from .._scaling import largest, scale_by, taming_exponent
from .base import ScaledAction, System, check_finite, stack


class MatrixFreeSystem(System):
    """An object with `matvec`, and perhaps `matmat` and `diagonal`, that works on NumPy arrays."""

    has_entries = False

    def __init__(self, name: str, operator: Any) -> None:
        super().__init__(name, operator.shape, getattr(operator, "dtype", None) or np.float64)
        self._operator = operator
        self._product = checked_products(name, operator)

    def product(self, rows: np.ndarray) -> np.ndarray:
        return self._product(rows)

    def residual(self, b: Array, x: Array) -> Array:
        try:
            return super().residual(b, x)
        except (TypeError, ValueError, RuntimeError):
            if x.dtype.char not in "fF":
                raise
        # An operator that takes single precision alone is judged by that product.
        product: Array = self.product(np.asarray(x)).astype(double_of(x.dtype))
        return b - product

    def _find_diagonal(self) -> np.ndarray | None:
        diagonal = getattr(self._operator, "diagonal", None)
        return np.asarray(diagonal()) if callable(diagonal) else None

    def _place(self, backend: Backend, dtype: np.dtype) -> ScaledAction:
        return _ThroughHost(self._product, backend, dtype)


class DenseSystem(System):
    """A NumPy matrix, multiplied on the host."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        super().__init__(name, array.shape, array.dtype)
        self._array, self.largest_entry = array, check_finite(name, array)

    def product(self, rows: np.ndarray) -> np.ndarray:
        return _dense_product(self._array, rows)

    def magnitudes(self, x: Array) -> Array:
        return np.asarray(abs(self._array.astype(double_of(self.dtype), copy=False)) @ np.abs(x))

    def entries(self) -> HostMatrix:
        double = double_of(self.dtype)
        return canonical(scipy.sparse.csr_array(self._array.astype(double)), double)

    def _find_diagonal(self) -> np.ndarray:
        return self._array.diagonal()

    def _place(self, backend: Backend, dtype: np.dtype) -> ScaledAction:
        return _ThroughHost(partial(_dense_product, self._array), backend, dtype)


def checked_products(name: str, operator: Any, prefix: str = "") -> Callable[[Any], np.ndarray]:
    """`System.product` by a caller's operator, or with the `prefix` "r" by its adjoint."""
    return partial(_checked_product, name, operator, prefix, takes_blocks(operator, prefix))


def _checked_product(
    name: str, operator: Any, prefix: str, has_matmat: bool, rows: np.ndarray
) -> np.ndarray:
    rows = rows.copy()  # The operator may work in place, say to zero a boundary.
    if len(rows) > 1 and has_matmat:
        products = np.array(np.transpose(getattr(operator, f"{prefix}matmat")(rows.T)), order="C")
    else:  # Each is copied at once, since the operator may return the same buffer again.
        matvec = getattr(operator, f"{prefix}matvec")
        products = stack([np.array(matvec(row)).ravel() for row in rows])
    if products.shape != (len(rows), n := operator.shape[1 if prefix else 0]):
        raise ValueError(f"{name} returned vectors of length {products.shape[-1]}; expected {n}")
    if products.dtype.kind == "c" and rows.dtype.kind != "c":
        declared = getattr(operator, "dtype", None)
        raise TypeError(f"{name} returned complex values, but its dtype is {declared}")
    return products.astype(np.promote_types(products.dtype, rows.dtype), copy=False)


def _dense_product(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray((array @ rows.T).T)


class _ThroughHost:
    """Fetches the vectors, multiplies on the host, and sends them back.

    The scale is learnt from the first product, so that none is spent on finding it. The system
    keeps this object, so `product` must not lead back to it: a cycle would hold on to the matrix.
    """

    def __init__(
        self, product: Callable[[Any], np.ndarray], backend: Backend, dtype: np.dtype
    ) -> None:
        self._product, self._backend, self._dtype = product, backend, dtype
        self.power, self._calibrated = 0, False

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        backend = self._backend
        products = self._product(backend.fetch(x))
        if not self._calibrated:
            self.power, self._calibrated = taming_exponent(largest(products), self._dtype), True
        products = scale_by(products, self.power).astype(self._dtype, copy=False)
        backend.axpby(out, (1, backend.adopt(products)))
        return None if against is None else backend.dot(against, out)


def takes_blocks(operator: Any, prefix: str = "") -> bool:
    """Whether `operator` has a `matmat` of its own, or with the `prefix` "r" an `rmatmat`.

    SciPy's stand-in hands `matvec` columns of shape (n, 1), on which a function written for vectors
    fails or, if it works along the last axis, computes something else.
    """
    if not isinstance(operator, LinearOperator):
        return hasattr(operator, f"{prefix}matmat")
    kind, names = type(operator), ("_rmatmat", "_adjoint") if prefix else ("_matmat",)
    if all(getattr(kind, name) is getattr(LinearOperator, name) for name in names):
        return False
    if getattr(operator, f"_CustomLinearOperator__{prefix}matmat_impl", True) is None:
        return False
    parts = getattr(operator, "args", ())  # Those of a sum, a product or a power.
    return all(takes_blocks(part, prefix) for part in parts if isinstance(part, LinearOperator))
