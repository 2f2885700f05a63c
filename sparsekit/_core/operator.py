"""`Operator`: an immutable matrix, packed once for the device on which it multiplies."""

from functools import partial
from math import prod
from numbers import Number
from operator import methodcaller
from typing import Any, Self

import numpy as np
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from sparsekit.kernels import get_backend
from sparsekit.kernels.algebra import StoredMatrix
from sparsekit.kernels.arrays import DType, HostMatrix
from sparsekit.kernels.interface import Backend, Packed
from sparsekit.kernels.optional import TensorBackend

from .arguments import checked_matrix, host_matrix, value_type
from .arrangement import arrange, is_kept_as_stored
from .dense import as_array, check_dense, is_bfloat16_tensor, needs_torch, refuse_gradients
from .extras import is_tensor, require
from .multiply import native_array, number, packed_multiply, product_dtype
from .resident import ResidentStorage, can_admit
from .spgemm import device_spgemm
from .storage import MappedValues, Placement, Storage, Values


class Operator(LinearOperator):  # type: ignore[misc]
    """An immutable snapshot of a sparse matrix, in the layout that is fastest on its device.

    Make one with ``A.to(device)``, which describes the arguments. Later edits to ``A`` do not reach
    it. It can be shared between threads, and is one of SciPy's linear operators. The product of
    two Operators is another, formed on their device.

    Products with tensors are differentiable and may have batch dimensions. For gradients with
    respect to the stored values, see `with_values`. Under ``torch.compile``, which traces ``@``
    only between tensors, write `spmv`, `spmm` or `matvec`.

    Examples
    --------
    >>> import sparsekit as sk
    >>> op = sk.from_dense([[2.0, 0.0], [1.0, 3.0]]).to("cpu")
    >>> op.T @ [1.0, 1.0]
    array([3., 3.])
    >>> op.with_values([1.0, 1.0, 1.0]) @ [1.0, 1.0]
    array([1., 2.])
    >>> (-2 * op).diagonal()
    array([-4., -6.])
    """

    ndim = 2
    # SciPy's constructor would store the shape and type. From 1.18 on it also sets this.
    _xp = getattr(aslinearoperator(np.eye(1)), "_xp", np)
    # The values are those of the untransposed matrix, before any conjugation.
    _values: Values
    _transposed = _conjugated = False

    def __init__(
        self,
        A: object,
        device: object = "cpu",
        *,
        dtype: DType = None,
        layout: str = "auto",
        blocksize: int | tuple[int, int] | None = None,
    ) -> None:
        placement = device if isinstance(device, Placement) else Placement(get_backend(device))
        if can_admit(placement) and is_kept_as_stored(matrix := host_matrix(A), layout, blocksize):
            dtype = value_type(dtype, matrix.dtype) or matrix.dtype
            self._values = Values(ResidentStorage.admit(placement, StoredMatrix.of(matrix), dtype))
            return
        matrix = checked_matrix(A)
        arrangement = arrange(matrix, layout, blocksize)
        dtype, layout = value_type(dtype, matrix.dtype), layout if blocksize is None else "bsr"
        storage = Storage.arranged(placement, arrangement, dtype, layout, matrix.data.shape)
        if arrangement.slots is not None and arrangement.matrix.format == "bsr":
            storage.unmerged = matrix.data.astype(storage.dtype)
        self._values = Values(storage)

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        rows, columns = self._values.storage.shape
        return (columns, rows) if self._transposed else (rows, columns)

    @property
    def dtype(self) -> Any:
        """The type of the stored values: a NumPy type, or torch's if they are a tensor."""
        tensor = self._values.tensor()
        return self._values.storage.dtype if tensor is None else tensor.dtype

    @property
    def device(self) -> str:
        """The name of the device that holds it."""
        return self._backend.name

    @property
    def layout(self) -> str:
        """The name of the layout that it is packed in."""
        return (self._packed if self._values.is_packed else self._values.storage.packed).layout

    @property
    def nbytes(self) -> int:
        """The bytes that the packed matrix takes on its device."""
        if (tensor := self._values.tensor()) is None:
            return self._packed.nbytes
        return self._values.storage.packed.nbytes + tensor.nbytes

    @property
    def nnz(self) -> int:
        """How many values the source matrix stores."""
        return prod(self._values.storage.values_shape)

    @property
    def values(self) -> Any:
        """The stored values, in the order and shape of the source's `data`.

        They are a read-only copy, or the tensor that `with_values` was given.
        """
        if (tensor := self._values.tensor()) is not None:
            return tensor.conj() if self._conjugated else tensor
        values = self._values.storage.values()
        values = values.conj() if self._conjugated and values.dtype.kind == "c" else values
        values.flags.writeable = False
        return values

    @property
    def T(self) -> Self:
        """The transpose, packed at first use and then kept. Its `values` are in the same order."""
        return self._of(self._values, not self._transposed, self._conjugated)

    @property
    def H(self) -> Self:
        """The conjugate transpose, packed at first use and then kept."""
        return self._of(self._values, not self._transposed, not self._conjugated)

    def with_values(self, data: Any) -> Self:
        """Return an operator with the same pattern and other values, without inspecting it again.

        Parameters
        ----------
        data : array_like or tensor
            Values in the order and shape of the source matrix's ``data``.

            An array is copied. If its type is wider, it widens the operator, which is then packed
            anew.

            A tensor is shared: products read it as it then stands, in its own type, and are
            differentiable with respect to it. Leading dimensions make a batch of matrices.

        Returns
        -------
        Operator
        """
        shape = self._values.storage.values_shape
        if is_tensor(data):
            check_dense("data", data)
            if tuple(data.shape[-len(shape) :]) != shape:
                raise ValueError(
                    f"data has shape {tuple(data.shape)}; expected {shape}, like A.data, after any "
                    "batch dimensions"
                )
            return self._of(Values(self._values.storage, data), self._transposed)
        if self._backend.is_native(data):
            values = self._backend.to_host(native_array(self._backend, "data", data))
        else:
            values = as_array("data", data)
        if values.shape != shape:
            raise ValueError(f"data has shape {values.shape}; expected {shape}, like A.data")
        own = self._values.storage.dtype
        dtype = own if values.dtype == own else product_dtype(own, values.dtype)
        return self._of(Values(self._oriented().with_values(values.astype(dtype, copy=False))))

    def to(self, device: object, *, dtype: Any = None) -> "Operator":
        """Return this matrix, whole, on `device`. Its `values` keep their order.

        Parameters
        ----------
        device : str
            As for ``A.to(device)``.
        dtype : dtype, optional
            The type of the values, by default their own. A tensor of values stays shared and
            differentiable, so it is converted, and copied to the device, at each use.

        Returns
        -------
        Operator
        """
        placement, storage = Placement(get_backend(device)), self._values.storage
        if (tensor := self._values.tensor()) is None:
            values = _widened(self.values)
            if dtype is None and values.dtype != storage.dtype:
                dtype = storage.dtype
            moved = self._oriented().repacked(placement, values, value_type(dtype, values.dtype))
            return Operator._of(Values(moved))
        if dtype is not None and not isinstance(dtype, type(tensor.dtype)):
            name = dtype if dtype == "bfloat16" else np.dtype(dtype).name
            dtype = getattr(require("torch"), name)
        if dtype is not None and not require("torch").can_cast(tensor.dtype, dtype):
            raise TypeError(f"dtype is {dtype}, which cannot represent {tensor.dtype} values")
        moved = storage.repacked(placement, np.zeros(storage.values_shape, np.float32), None)
        move = methodcaller("to", placement.backend.require(TensorBackend).tensor_device, dtype)
        source = MappedValues(moved, self._values, move)
        return Operator._of(source, self._transposed, self._conjugated)

    def to_scipy(self) -> HostMatrix:
        """Return the stored matrix as a new SciPy CSR or BSR array."""
        source = self if self._values.is_packed else self.with_values(self.values.detach())
        return source._packed.unpack()

    def diagonal(self) -> Any:
        """Return the main diagonal: an array, or a differentiable tensor if the values are one."""
        storage = self._values.storage
        if self._values.is_packed:
            diagonal = storage.diagonal()
            return diagonal.conj() if self._conjugated and diagonal.dtype.kind == "c" else diagonal
        from .._torch.products import diagonal_of

        return diagonal_of(storage, self.values)

    def __add__(self, x: object) -> Any:
        """SciPy's lazy sum, which also serves its subtraction."""
        _refuse_tensors("a sum", self, x)
        return super().__add__(x)

    def __pow__(self, p: object) -> Any:
        _refuse_tensors("a power", self)
        return super().__pow__(p)

    def __mul__(self, x: object) -> Any:
        """A multiple or else, as for SciPy's other linear operators, the matrix product."""
        return self._scaled(x) if _is_scalar(x) else self @ x

    def __rmul__(self, x: object) -> Any:
        return self._scaled(x) if _is_scalar(x) else self.__rmatmul__(x)

    def __truediv__(self, x: object) -> Self:
        return self._scaled(1 / number("the divisor", x))

    def __neg__(self) -> Self:
        return self._scaled(-1)

    def __matmul__(self, x: object) -> Any:
        if type(x) is not np.ndarray and isinstance(x, LinearOperator):
            if isinstance(x, Operator):
                return Operator._of(Values(device_spgemm(self._current(), x._current())))
            _refuse_tensors("a product with a LinearOperator", self)
            return super().dot(x)
        return self._product("x", x, 1, 0, None)

    def __rmatmul__(self, x: Any) -> Any:
        dense = x if is_tensor(x) or self._backend.is_native(x) else as_array("x", x)
        if not dense.ndim or dense.shape[-1] != self.shape[0]:
            raise ValueError(
                f"dimension mismatch: x has shape {tuple(dense.shape)} and A has shape "
                f"{self.shape}; expected x of shape ({self.shape[0]},) or (k, {self.shape[0]})"
            )
        if dense.ndim == 1:
            return self.T @ dense
        return (self.T @ dense.swapaxes(-1, -2)).swapaxes(-1, -2)

    def matvec(self, x: object) -> Any:
        """Return ``self @ x``."""
        return self._product("x", x, 1, 0, None)

    def rmatvec(self, x: object) -> Any:
        """Return ``self.H @ x``."""
        return self.H.matvec(x)

    # The rest of SciPy's interface, and the hooks through which its wrappers call.
    matmat = _matvec = _matmat = matvec
    rmatmat = _rmatvec = _rmatmat = rmatvec
    dot, __call__ = __mul__, __matmul__

    def _transpose(self) -> Self:
        return self.T

    def _adjoint(self) -> Self:
        return self.H

    def __repr__(self) -> str:
        return (
            f"<Operator of shape {self.shape} and dtype {self.dtype} on {self.device!r}: "
            f"{self.nnz} values in {self.nbytes} bytes, layout {self.layout!r}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (self._values, self._transposed, self._conjugated)

    @classmethod
    def _of(cls, values: Values, transposed: bool = False, conjugated: bool = False) -> Self:
        op = object.__new__(cls)
        op._values, op._transposed, op._conjugated = values, transposed, conjugated
        return op

    def _product(self, name: str, operand: Any, alpha: Any, beta: Any, out: Any) -> Any:
        """`alpha self operand + beta out`. Arrays that are on the device stay there."""
        if type(operand) is not np.ndarray and self._goes_through_torch(operand, out):
            from .._torch.products import TensorProduct

            product = TensorProduct(self._values, self._transposed, self._conjugated)
            return product(name, operand, alpha, beta, out)
        storage = self._current()
        return packed_multiply(storage.backend, storage.packed, name, operand, alpha, beta, out)

    def _goes_through_torch(self, operand: object, out: Any) -> bool:
        return is_tensor(operand) and (
            not self._values.is_packed
            or needs_torch(operand, out)
            or (is_bfloat16_tensor(operand) and not self._backend.is_native(operand))
        )

    def _scaled(self, factor: object) -> Self:
        factor, storage = number("the factor", factor), self._values.storage
        if not self._values.is_packed:
            scale = partial(_tensor_multiple, factor.conjugate() if self._conjugated else factor)
            source = MappedValues(storage, self._values, scale)
            return self._of(source, self._transposed, self._conjugated)
        values = _multiple(factor, _widened(self.values))
        if _is_16_bit(storage.dtype) and not isinstance(factor, complex):
            # Packing, unlike a cast, refuses a value that overflows.
            storage = self._oriented()
            return self._of(Values(storage.repacked(storage.placement, values, storage.dtype)))
        return self._of(Values(self._oriented().with_values(values)))

    @property
    def _backend(self) -> Backend:
        return self._values.storage.backend

    @property
    def _placement(self) -> Placement:
        placement = self._values.storage.placement
        return placement.T if self._transposed else placement

    @property
    def _packed(self) -> Packed:
        return self._current().packed

    def _oriented(self) -> Storage:
        """The storage that has this matrix's pattern, whatever its values."""
        return self._values.storage.T if self._transposed else self._values.storage

    def _current(self) -> Storage:
        """This matrix with its present values, packed."""
        storage = self._oriented()
        if self._values.is_packed:
            return storage.conjugate if self._conjugated and storage.dtype.kind == "c" else storage
        refuse_gradients("A.values", tensor := self.values)
        if tensor.shape != storage.values_shape:
            raise ValueError(
                f"A is a batch, with values of shape {tuple(tensor.shape)}; expected one "
                "matrix. Pick an item with A.with_values(A.values[i])"
            )
        torch = require("torch")
        wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
        return storage.with_tensor(wide)

    def _snapshot(self) -> Self:
        """This matrix, parted from any tensor of values."""
        return self if self._values.is_packed else self._of(Values(self._current()))

    def _shared_values(self) -> Any:
        """The caller's tensor of values, if there is one."""
        return None if self._values.is_packed else self.values


def _refuse_tensors(use: str, *operands: object) -> None:
    """SciPy's lazy operators know nothing of tensors."""
    if any(isinstance(op, Operator) and not op._values.is_packed for op in operands):
        raise TypeError(
            f"an Operator whose values are a tensor cannot be part of {use}; apply each operator "
            "by itself, or compute new values, as in A.with_values(A.values + B.values)"
        )


def _is_scalar(x: object) -> bool:
    return isinstance(x, Number) or getattr(x, "ndim", None) == 0


def _multiple(factor: complex, values: np.ndarray) -> np.ndarray:
    """Whole numbers are widened where they would wrap around. The factor is never narrowed."""
    if values.dtype.kind in "biu" and isinstance(factor, int):
        ends = [factor * int(end) for end in (1, values.min(initial=0), values.max(initial=0))]
        for dtype in np.result_type(values, 0), np.dtype(np.int64):
            if np.iinfo(dtype).min <= min(ends) and max(ends) <= np.iinfo(dtype).max:
                return factor * values.astype(dtype, copy=False)
    multiple = np.empty(values.shape, np.result_type(values, 1.0 * factor))
    np.multiply(np.asarray(1.0 * factor), values, out=multiple)
    return multiple


def _tensor_multiple(factor: complex, values: Any) -> Any:
    """Whole numbers are always widened, since looking at them would wait for their device."""
    return factor * (values if values.is_floating_point() or values.is_complex() else values.long())


def _is_16_bit(dtype: np.dtype) -> bool:
    return dtype.name in ("float16", "bfloat16")


def _widened(values: np.ndarray) -> np.ndarray:
    """SciPy has no 16-bit floats."""
    return values.astype(np.float32) if _is_16_bit(values.dtype) else values
