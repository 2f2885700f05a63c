"""A sparse matrix that is examined, and its solves judged, on the device that holds it."""

from functools import cached_property
from math import isfinite
from typing import Any

import numpy as np

from sparsekit._core.dense import cast
from sparsekit._core.operator import Operator
from sparsekit._core.validation import admitted
from sparsekit.kernels.algebra import CsrArrays, ResidentAlgebra, StoredMatrix, algebra_of
from sparsekit.kernels.arrays import HostMatrix, dtype_of
from sparsekit.kernels.host import plain
from sparsekit.kernels.interface import Backend, Packed
from sparsekit.kernels.optional import TensorBackend

from .._rows import Rows, beside, double_of, is_on_host, namespace
from .._scaling import largest, scale_by, taming_exponent
from .base import ScaledAction, System
from .sparse import ScaledMatrix, SparseSystem, packed_residual


class ResidentSystem(System):
    """A matrix `packed` on its `home`, from a `source` that is an Operator or a host matrix.

    Only what runs on the host anyway, such as a factorisation, reads the source.
    """

    def __init__(self, name: str, source: Any, home: Backend, packed: Packed) -> None:
        is_16_bit = "float16" in source.dtype.name
        super().__init__(name, source.shape, np.float32 if is_16_bit else source.dtype)
        self.source, self.home, self.packed = source, home, packed
        size = largest(self._arrays.data)
        # The host names the culprit, unless it is only a sum of repeated entries that overflows.
        self.largest_entry = size if isfinite(size) else self._on_host.largest_entry

    @classmethod
    def uploaded(cls, name: str, source: Any, home: Backend) -> "ResidentSystem":
        """From a host matrix, or from an Operator of another device."""
        matrix = source.to_scipy() if isinstance(source, Operator) else source
        dtype = matrix.dtype if matrix.dtype.kind in "fc" else np.dtype(np.float64)
        packed, _ = admitted(home, StoredMatrix.of(matrix), dtype.newbyteorder("="))
        return cls(name, source, home, packed)

    @property
    def matrix(self) -> Any:
        """The source as a SciPy matrix."""
        return self._on_host.matrix

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_arrays"}

    def is_judged_on(self, backend: Backend) -> bool:
        return backend is self.home

    def fingerprint(self) -> object:
        return _Pattern(self.home, self.packed)

    def entries(self) -> HostMatrix:
        return self._on_host.entries()

    def entries_on(self, backend: Backend) -> CsrArrays:
        return self._arrays if backend is self.home else super().entries_on(backend)

    def trim(self) -> None:
        super().trim()
        vars(self).pop("_arrays", None)
        self._algebra.publish()  # This ends a set-up, whose results other threads may use.

    def product(self, rows: Rows) -> Rows:
        here = cast(self._here(rows), np.promote_types(dtype_of(rows), self.dtype))
        images = namespace(here).empty_like(here)
        for source, target in zip(here, images, strict=True):
            self.packed.multiply(source, target)
        return beside(rows, images)

    def residual(self, b: Rows, x: Rows) -> Rows:
        return beside(x, packed_residual(self.packed, self._here(b), self._here(x)))

    def image(self, x: Rows) -> Rows:
        return self.product(cast(x, double_of(dtype_of(x)))[None])[0]

    def magnitudes(self, x: Rows) -> Rows:
        return beside(x, self._algebra.magnitudes(self.packed, self._here(x)))

    @property
    def _algebra(self) -> ResidentAlgebra:
        assert isinstance(self.home.algebra, ResidentAlgebra)
        return self.home.algebra

    @cached_property
    def _arrays(self) -> CsrArrays:
        return self._algebra.unpack(self.packed, double_of(self.dtype))

    @cached_property
    def _on_host(self) -> SparseSystem:
        if isinstance(self.source, Operator):
            return SparseSystem(self.name, self.source.to_scipy(), self.source)
        return SparseSystem(self.name, self.source)

    def _here(self, rows: Rows) -> Rows:
        return self.home.to_device(rows) if is_on_host(rows) else rows

    def _find_diagonal(self) -> Rows:
        return self._algebra.diagonal(self._arrays)

    def _find_row_sizes(self) -> Rows:
        zeros = self.home.columns(self.home.zeros(1, self.n, np.dtype(float)))[:, 0]
        return self.magnitudes(zeros + 1)

    def _place(self, backend: Backend, dtype: np.dtype) -> ScaledAction:
        if backend is not self.home:
            return self._on_host.on(backend, dtype)
        packed, power = self.packed, taming_exponent(self.largest_entry, dtype)
        if power or packed.dtype != dtype:
            A = self._arrays
            data = cast(scale_by(cast(A.data, dtype_of(A.data), copy=bool(power)), power), dtype)
            packed = self._algebra.pack(A._replace(data=data))
        return ScaledMatrix(packed, power)


class MirroredSystem(SparseSystem):
    """A host matrix that is judged as it stands, and set up from a copy on `home`."""

    def __init__(self, name: str, matrix: Any, home: Backend) -> None:
        super().__init__(name, matrix)
        self.home, self._mirrored_size = home, -1

    @cached_property
    def _mirror(self) -> ResidentSystem:
        mirror = ResidentSystem.uploaded(self.name, self.matrix, self.home)
        self._mirrored_size = plain(self.matrix).data.size
        return mirror

    def reuse_packing(self, earlier: System) -> None:
        if not isinstance(earlier, MirroredSystem) or self.matrix.format not in ("csr", "bsr"):
            return
        data = plain(self.matrix).data
        # The earlier matrix may have been pruned in place before it was packed.
        if (earlier._mirrored_size, earlier.dtype) == (data.size, self.dtype):
            packed = earlier._mirror.packed.with_values(data.ravel())
            self._mirror = ResidentSystem(self.name, self.matrix, self.home, packed)
            self._mirrored_size = data.size

    def unplaced(self) -> System:
        other = super().unplaced()
        vars(other).pop("_mirror", None)
        return other

    def entries_on(self, backend: Backend) -> CsrArrays:
        if backend is self.home:
            return self._mirror.entries_on(backend)
        return super().entries_on(backend)

    def magnitudes(self, x: Rows) -> Rows:
        return super().magnitudes(x) if is_on_host(x) else self._mirror.magnitudes(x)

    def trim(self) -> None:
        super().trim()
        if "_mirror" in vars(self):
            self._mirror.trim()

    def _find_diagonal(self) -> Rows | None:
        return self._mirror.diagonal

    def _find_row_sizes(self) -> Rows:
        return self._mirror.row_sizes

    def _probe_symmetry(self) -> bool:
        return self._mirror.is_hermitian()

    def _place(self, backend: Backend, dtype: np.dtype) -> ScaledAction:
        if backend is self.home:
            return self._mirror.on(backend, dtype)
        return super()._place(backend, dtype)


class _Pattern:
    """Equal to another whose matrix has entries in the same positions."""

    def __init__(self, home: Backend, packed: Packed) -> None:
        self._home, self._packed = home, packed

    def __eq__(self, other: object) -> bool:
        home = self._home.require(TensorBackend)
        if not isinstance(other, _Pattern) or other._home is not home:
            return False
        if home.pattern(self._packed) is home.pattern(other._packed):
            return True
        return all(a.equal(b) for a, b in zip(self._tables(), other._tables(), strict=True))

    def _tables(self) -> tuple[Any, ...]:
        return algebra_of(self._home).unpack(self._packed, self._packed.dtype)[1:3]
