"""The four host formats: SciPy's sparse arrays, validated, with products on our kernels."""

from typing import Any, Self

import numpy as np
import scipy.sparse

from sparsekit.kernels.arrays import DType, HostMatrix
from sparsekit.kernels.host import matvec, plain
from sparsekit.kernels.runtime.operands import KERNEL_DTYPES

from ._core.extras import is_tensor
from ._core.multiply import host_product, product_dtype
from ._core.operator import Operator
from ._core.products import product
from ._core.spgemm import host_spgemm, is_worth_threads
from ._core.validation import check_structure, check_whole_numbers
from ._torch import conversion as _torch


class _Format:
    """What the formats add to SciPy's classes. Nothing is cached, so edits cannot go stale."""

    format: str
    shape: tuple[int, ...]
    dtype: np.dtype
    ndim: int
    T: Any

    def __init__(self, arg1: Any, *args: Any, **kwargs: Any) -> None:
        # SciPy converts before it looks, and its converters trust the indices.
        if scipy.sparse.issparse(arg1) and arg1.format != self.format:
            check_structure(arg1)
        elif isinstance(arg1, tuple) and len(arg1) in (2, 3) and np.ndim(arg1[0]):
            for indices in arg1[1:] if len(arg1) == 3 else arg1[1]:
                check_whole_numbers("an index array", indices)
        super().__init__(arg1, *args, **kwargs)  # type: ignore[call-arg]
        check_structure(self)

    @classmethod
    def _unchecked(cls, *args: Any, **kwargs: Any) -> Self:
        """Construct from the arrays of a matrix that was checked, in constant time."""
        matrix = cls.__new__(cls)
        super(_Format, matrix).__init__(*args, **kwargs)
        return matrix

    def to(
        self,
        device: object,
        *,
        dtype: DType = None,
        layout: str = "auto",
        blocksize: int | tuple[int, int] | None = None,
    ) -> Operator:
        """Take an immutable snapshot, packed for the fastest products on `device`.

        Parameters
        ----------
        device : str
            ``"cpu"``, ``"cuda"``, ``"neuron"`` or ``"neuron-emu"``, with ``":k"`` for the k-th of
            its kind. `sparsekit.devices` lists those that are present.
        dtype : dtype, optional
            The type of the stored values, by default this matrix's own.
        layout : {"auto", "csr", "bsr"}
            ``"auto"`` inspects the matrix and chooses.
        blocksize : int or (int, int), optional
            Store dense blocks of this shape, filled up with zeros. Implies ``layout="bsr"``.

        Returns
        -------
        Operator

        Examples
        --------
        >>> import sparsekit as sk
        >>> op = sk.from_dense([[2.0, 0.0], [1.0, 3.0]]).to("cpu")
        >>> op @ [1.0, 1.0]
        array([2., 4.])
        """
        return Operator(self, device, dtype=dtype, layout=layout, blocksize=blocksize)

    def to_scipy(self, copy: bool = False) -> Any:
        """Return SciPy's own sparse array of this format, on the same memory unless `copy`."""
        return plain(self, copy)  # type: ignore[arg-type]

    def to_torch(self) -> Any:
        """Return a copy as a torch sparse tensor of this format, sorted and without duplicates."""
        return _torch.to_tensor(self)

    def __matmul__(self, other: Any) -> Any:
        # SciPy's way to the kernel takes as long as a product with a thousand entries.
        fits = type(other) is np.ndarray and other.ndim < 3 and other.shape[:1] == self.shape[1:]
        if fits and other.ndim and other.dtype is self.dtype and other.dtype in KERNEL_DTYPES:
            return host_product(self, other)
        if is_tensor(other):
            return product(self, "x", other, 1, 0, None)
        return super().__matmul__(other)  # type: ignore[misc]

    def __rmatmul__(self, other: Any) -> Any:
        if is_tensor(other):
            return self.T @ other if other.ndim < 2 else (self.T @ other.mT).mT
        return super().__rmatmul__(other)  # type: ignore[misc]

    def _matmul_vector(self, other: np.ndarray) -> Any:
        if self.ndim == 2 and other.ndim < 3 and other.dtype.kind in "biufc":
            return host_product(self, np.asarray(other, product_dtype(self.dtype, other.dtype)))
        check_structure(self)
        scipys: Any = super()
        return (scipys._matmul_vector if other.ndim == 1 else scipys._matmul_multivector)(other)

    # SciPy sends every product with a dense operand through these two.
    _matmul_multivector = _matmul_vector

    def _matmul_sparse(self, other: Any) -> Any:
        if self.format in ("csr", "csc") and is_worth_threads(self, other):
            alike = other if other.format == self.format else type(self)(other)
            product = host_spgemm(self, alike)
            return self._unchecked((product.data, product.indices, product.indptr), product.shape)
        for factor in self, other:  # SciPy trusts the indices.
            check_structure(factor)
        return super()._matmul_sparse(other)  # type: ignore[misc]

    # SciPy builds its results through these four, which keeps them in the family.
    _csr_container = property(lambda _: CSRMatrix)
    _csc_container = property(lambda _: CSCMatrix)
    _coo_container = property(lambda _: COOMatrix)
    _bsr_container = property(lambda _: BSRMatrix)


class CSRMatrix(_Format, scipy.sparse.csr_array):  # type: ignore[misc]
    """Compressed sparse rows: a `scipy.sparse.csr_array` with threaded products.

    It takes the same arguments, and raises `ValueError` if an index or a pointer is out of range.

    Examples
    --------
    >>> import sparsekit as sk
    >>> A = sk.CSRMatrix(([1.0, 2.0], [0, 2], [0, 1, 2]), shape=(2, 3))
    >>> A @ [1.0, 1.0, 1.0]
    array([1., 2.])
    """

    def __matmul__(self, other: Any) -> Any:
        product = matvec(self, other) if type(other) is np.ndarray else None
        return super().__matmul__(other) if product is None else product

    def transpose(self, axes: Any = None, copy: bool = False) -> Any:
        """Return the transpose: a `CSCMatrix` on the same arrays, unless `copy`."""
        if axes is not None or self.ndim != 2:
            return super().transpose(axes, copy)
        return _reinterpreted(self, self._csc_container, copy)


class CSCMatrix(_Format, scipy.sparse.csc_array):  # type: ignore[misc]
    """Compressed sparse columns: a `scipy.sparse.csc_array`, as `CSRMatrix` is a `csr_array`.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.CSCMatrix([[1.0, 0.0], [2.0, 3.0]]).indptr.tolist()
    [0, 2, 3]
    """

    def transpose(self, axes: Any = None, copy: bool = False) -> Any:
        """Return the transpose: a `CSRMatrix` on the same arrays, unless `copy`."""
        if axes is not None:
            return super().transpose(axes, copy)
        return _reinterpreted(self, self._csr_container, copy)


class COOMatrix(_Format, scipy.sparse.coo_array):  # type: ignore[misc]
    """Coordinates and values: a `scipy.sparse.coo_array`, as `CSRMatrix` is a `csr_array`.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.COOMatrix(([1.0, 2.0], ([0, 0], [1, 1])), shape=(2, 2)).toarray()
    array([[0., 3.],
           [0., 0.]])
    """


class BSRMatrix(_Format, scipy.sparse.bsr_array):  # type: ignore[misc]
    """Rows of dense blocks: a `scipy.sparse.bsr_array`, as `CSRMatrix` is a `csr_array`.

    Examples
    --------
    >>> import numpy as np, sparsekit as sk
    >>> sk.BSRMatrix(np.eye(4), blocksize=(2, 2)).data.shape
    (2, 2, 2)
    """

    def transpose(self, axes: Any = None, copy: bool = False) -> Any:
        """Return the transpose, which for blocks is always a copy."""
        check_structure(self)  # `x @ A` comes through here, and SciPy trusts the indices.
        return super().transpose(axes, copy)


def _reinterpreted(matrix: HostMatrix, other: type[_Format], copy: bool) -> Any:
    arrays = matrix.data, matrix.indices, matrix.indptr
    return other._unchecked(arrays, shape=matrix.shape[::-1], copy=copy)


FORMATS: dict[str, Any] = {"csr": CSRMatrix, "csc": CSCMatrix, "coo": COOMatrix, "bsr": BSRMatrix}
