"""A sparse matrix or an Operator as a `System`: packed on the device, and judged as stored."""

import copy
import math
from contextlib import suppress
from typing import Any, Final

import numpy as np

from sparsekit._core.dense import cast
from sparsekit._core.multiply import host_product
from sparsekit._core.operator import Operator
from sparsekit._core.validation import check_lengths, check_on_all_threads
from sparsekit.kernels import host
from sparsekit.kernels.arrays import HostMatrix, dtype_of, pattern_arrays, with_data
from sparsekit.kernels.host import plain, survey
from sparsekit.kernels.interface import Backend, Packed
from sparsekit.kernels.runtime.operands import KERNEL_DTYPES

from .._rows import Rows, double_of, is_on_host
from .._scaling import is_safe_norm, scale_by, taming_exponent
from .base import ScaledAction, System, check_finite, stack

# With fewer entries, a copy of their sizes costs too little to compile a kernel for.
_WORTH_A_KERNEL: Final = 100_000


class SparseSystem(System):
    """A SciPy matrix. If it is an Operator's, that Operator's packing is used where it fits.

    The caller can edit the matrix at any time, so whatever reads its pattern checks that first.
    """

    def __init__(self, name: str, matrix: Any, operator: Operator | None = None) -> None:
        super().__init__(name, matrix.shape, matrix.dtype)
        check_lengths(matrix)
        self.matrix, self._operator = matrix, operator
        self.largest_entry = check_finite(f"{name}.data", matrix.data)
        self._entries: HostMatrix | None = None

    def with_values(self, values: np.ndarray) -> Any:
        """The caller's matrix or Operator with a copy of other values."""
        if self._operator:
            return self._operator.with_values(values)
        if values.shape != self.matrix.data.shape:
            raise ValueError(
                f"the new values have shape {values.shape}; expected that of A.data, "
                f"{self.matrix.data.shape}, or else a matrix"
            )
        # With indices of its own, since SciPy sorts the caller's in place, in calls such as `sum`.
        return with_data(self.matrix, values.copy(), copy=True)

    def reuse_packing(self, earlier: System) -> None:
        """Put these values into the layouts that were made for `earlier`, of the same pattern."""
        if self._operator or self.matrix.format not in ("csr", "bsr"):
            return
        for (backend, dtype), placed in earlier._placed.copy().items():
            # The earlier matrix may have been pruned in place before it was packed.
            if not isinstance(placed, ScaledMatrix) or placed.size != self.matrix.data.size:
                continue
            if np.can_cast(self.dtype, dtype, "same_kind"):
                power = taming_exponent(self.largest_entry, dtype)
                values = plain(self.matrix).data.astype(np.result_type(self.dtype, dtype)).ravel()
                packed = placed.packed.with_values(cast(scale_by(values, power), dtype))
                self._placed[backend, dtype] = ScaledMatrix(packed, power, values.size)

    def fingerprint(self) -> object:
        matrix = self.matrix
        check_on_all_threads(matrix)
        return matrix.format, matrix.data.shape, checksums(*pattern_arrays(matrix))

    def entries(self) -> HostMatrix:
        if self._entries is None:
            check_on_all_threads(self.matrix)
            self._entries = host.canonical(self.matrix, double_of(self.dtype))
        return self._entries

    def product(self, rows: np.ndarray) -> np.ndarray:
        # Near the rounding level the order of a sum decides the verdict, so the order is SciPy's,
        # which is how the caller will check. Our CSR kernel keeps it.
        if self.matrix.format == "csr":
            return stack([host_product(self.matrix, row) for row in rows])
        check_on_all_threads(self.matrix)
        return stack([np.atleast_1d(plain(self.matrix) @ row) for row in rows])

    def is_judged_on(self, backend: Backend) -> bool:
        return (
            backend.has_true_residuals
            and self._operator is not None
            and self._operator._backend is backend
        )

    def residual(self, b: Rows, x: Rows) -> Rows:
        if is_on_host(x) or self._operator is None:
            return super().residual(b, x)
        return packed_residual(self._operator._packed, b, x)

    def image(self, x: Rows) -> Rows:
        if is_on_host(x) or self._operator is None:
            return super().image(x)
        return self._operator._packed.multiply(cast(x, double_of(dtype_of(x))))

    def magnitudes(self, x: Rows) -> Rows:
        # A few products on the device cost less than one visit to the host.
        return absolute_product(self.matrix, x) if is_on_host(x) else super().magnitudes(x)

    def _find_diagonal(self) -> Rows | None:
        if survey.is_large_csr(self.matrix):
            check_lengths(self.matrix)
            with suppress(IndexError):
                return survey.diagonal(self.matrix)
        check_on_all_threads(self.matrix)
        return np.asarray(self.matrix.diagonal())

    def _asymmetry(self, is_weighted: bool) -> tuple[float, float]:
        if survey.is_large_csr(self.matrix):
            check_lengths(self.matrix)
            with suppress(IndexError):
                gap, squares = survey.asymmetry(self.matrix, np.asarray(self.diagonal), is_weighted)
                if is_safe_norm(size := math.sqrt(squares)):
                    return gap, size
        return super()._asymmetry(is_weighted)

    def _place(self, backend: Backend, dtype: np.dtype) -> ScaledAction:
        power, op = taming_exponent(self.largest_entry, dtype), self._operator
        if op is not None and (op.device, op.dtype, power) == (backend.name, dtype, 0):
            return ScaledMatrix(op._packed, 0, self.matrix.data.size)
        matrix = self.matrix
        check_on_all_threads(matrix)
        if matrix.format not in ("csr", "bsr"):
            # Converting sums duplicates, which must not happen in a narrower type.
            wide = matrix.data.astype(np.result_type(matrix.dtype, dtype), copy=False)
            matrix = with_data(matrix, wide).tocsr()
        if power:
            data = scale_by(matrix.data.astype(np.result_type(matrix.dtype, dtype)), power)
            matrix = with_data(matrix, data)
        return ScaledMatrix(self.pack(backend, matrix, dtype), power, matrix.data.size)

    def pack(self, backend: Backend, matrix: HostMatrix, dtype: np.dtype) -> Packed:
        op = self._operator
        pack = op._placement.pack if op is not None and op.device == backend.name else backend.pack
        return pack(matrix, dtype, "auto")


class ScaledMatrix:
    """`2**power` times a matrix, `packed` on a device. With a `size`, so many values refill it."""

    def __init__(self, packed: Packed, power: int, size: int | None = None) -> None:
        self.packed, self.power, self.size = packed, power, size
        self.apply = packed.apply


def packed_residual(A: Packed, b: Rows, x: Rows) -> Rows:
    """`System.residual` on the device that holds all three."""
    x = cast(x, double_of(dtype_of(x)))
    residual = cast(b, dtype_of(x), copy=True)
    for source, target in zip(x, residual, strict=True):
        A.multiply(source, target, -1, 1)
    return residual


def absolute_product(matrix: Any, x: np.ndarray) -> np.ndarray:
    """`|A||x|` in double precision."""
    if matrix.format == "csr" and matrix.dtype in KERNEL_DTYPES and matrix.nnz > _WORTH_A_KERNEL:
        check_lengths(matrix)
        return host.magnitudes(matrix, x)
    values = matrix.data if matrix.dtype.kind in "fc" else matrix.data.astype(float)
    return host_product(sharing_indices(matrix, np.abs(values)), np.abs(x).astype(float))


def checksums(*arrays: np.ndarray) -> list[int]:
    """A number for each array, which an edit changes."""
    return [survey.checksum(array) for array in arrays]


def sharing_indices(matrix: Any, data: np.ndarray) -> Any:
    """`matrix` with other `data` on the same index arrays, without SciPy's slow constructor."""
    other = copy.copy(matrix)
    other.data = data
    return other
