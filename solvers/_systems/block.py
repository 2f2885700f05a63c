"""A matrix that a preconditioner has derived on a device, as a `System` to precondition in turn."""

import numpy as np

from sparsekit.kernels.algebra import CsrArrays, algebra_of
from sparsekit.kernels.arrays import HostMatrix, dtype_of
from sparsekit.kernels.interface import Backend

from .._rows import Rows, double_of, single_of
from .base import ScaledAction, System


class BlockSystem(System):
    """It lies on the home of the `whole`, whose precision and symmetry it has."""

    def __init__(self, whole: System, arrays: CsrArrays) -> None:
        precision = single_of if whole.dtype.char in "efF" else double_of
        super().__init__("a block of A", arrays.shape, precision(dtype_of(arrays.data)))
        self.home, self._arrays, self._hermitian = whole.home, arrays, whole.is_hermitian()

    def entries(self) -> HostMatrix:
        return algebra_of(self.home).get(self._arrays).sorted_indices()

    def entries_on(self, backend: Backend) -> CsrArrays:
        return self._arrays if backend is self.home else super().entries_on(backend)

    def product(self, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(rows @ self.entries().T)

    def _find_diagonal(self) -> Rows:
        return algebra_of(self.home).diagonal(self._arrays)

    def _place(self, backend: Backend, dtype: np.dtype) -> ScaledAction:
        raise TypeError("a block is preconditioned, and never solved with")
