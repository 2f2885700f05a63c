"""Multiplication by a diagonal on a device, which CG, GMRES and Chebyshev fold into their steps."""

from typing import Any

import numpy as np

from sparsekit.kernels.arrays import Vectors
from sparsekit.kernels.interface import Backend

from .._rows import Rows, adopted


class Diagonal:
    """`diagonal` holds the entries, as `Vectors` with k = 1."""

    def __init__(self, backend: Backend, entries: Rows, dtype: np.dtype) -> None:
        self._backend = backend
        self.diagonal = adopted(backend, entries[None], dtype)

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        return self._backend.scale_rows(self.diagonal, x, out, against)
