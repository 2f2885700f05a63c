"""Matrices that a device checks, rearranges and refills by itself, wherever they came from."""

import sys
from math import prod

import numpy as np

from sparsekit.kernels import get_backend
from sparsekit.kernels.algebra import ResidentAlgebra, StoredMatrix
from sparsekit.kernels.arrays import Array, HostMatrix, as_tensor

from .storage import Placement, Storage
from .validation import admitted


class ResidentStorage(Storage):
    """Its `slots` lie on the device too, and never repeat."""

    has_blocks = False

    @classmethod
    def admit(cls, placement: Placement, matrix: StoredMatrix, dtype: np.dtype) -> Storage:
        """A caller's matrix, as it is stored."""
        packed, slots = admitted(placement.backend, matrix, dtype)
        count = len(matrix.data) if matrix.format == "coo" else int(matrix.tables[1][-1])
        shape = count, *matrix.data.shape[1:]
        storage = cls(placement, packed, slots, prod(shape), "auto", shape)
        storage.has_blocks = matrix.format == "bsr"
        return storage

    def with_values(self, values: np.ndarray) -> Storage:
        if values.dtype != self.dtype:
            return super().with_values(values)
        return self.with_tensor(values)

    def with_tensor(self, values: Array) -> Storage:
        flat = as_tensor(self.backend.to_device(values)).reshape(-1)
        if self.slots is not None:
            flat = flat.new_empty(self.stored).index_put_((as_tensor(self.slots),), flat)
        return self._refilled(self._algebra.refill(self.packed, flat))

    def diagonal(self) -> np.ndarray:
        if self.shape[0] != self.shape[1] or self.dtype.itemsize < 4:
            return super().diagonal()
        algebra = self._algebra
        return self.backend.to_host(algebra.diagonal(algebra.unpack(self.packed, self.dtype)))

    def _transposed(self) -> Storage:
        if self.has_blocks:
            return super()._transposed()
        columns = self._algebra.stored(self.packed)._replace(format="csc", shape=self.shape[::-1])
        packed, slots = self._algebra.admit(columns, self.dtype)
        assert slots is not None
        slots = slots if self.slots is None else slots[self.slots]
        self._algebra.publish()
        layout, shape = self._layout, self.values_shape
        return ResidentStorage(self.placement, packed, slots, self.stored, layout, shape)

    def _conjugated(self) -> Storage:
        if self.has_blocks:
            return super()._conjugated()
        values = as_tensor(self._algebra.stored(self.packed).data).conj_physical()
        return self._refilled(self._algebra.refill(self.packed, values))

    @property
    def _algebra(self) -> ResidentAlgebra:
        assert isinstance(self.backend.algebra, ResidentAlgebra)
        return self.backend.algebra


def can_admit(placement: Placement) -> bool:
    """Whether matrices placed so can have a `ResidentStorage`."""
    return type(placement) is Placement and isinstance(placement.backend.algebra, ResidentAlgebra)


def is_cupy_matrix(value: object) -> bool:
    """Whether `value` is of `cupyx.scipy.sparse`, which must then have been imported."""
    module = sys.modules.get("cupyx.scipy.sparse")
    return module is not None and bool(module.issparse(value))


def admit_from_cupy(matrix: HostMatrix) -> Storage:
    """A snapshot of a CuPy matrix, on the GPU that it is on."""
    if matrix.ndim != 2:
        raise ValueError(f"A has shape {matrix.shape}; expected a 2-D matrix")
    stored = StoredMatrix.of(matrix if matrix.format in ("csr", "csc", "coo") else matrix.tocsr())
    backend = get_backend(f"cuda:{stored.data.device.id}")
    data, first, second = map(backend.to_device, (stored.data, *stored.tables))
    stored = stored._replace(data=data, tables=(first, second))
    return ResidentStorage.admit(Placement(backend), stored, matrix.dtype)
