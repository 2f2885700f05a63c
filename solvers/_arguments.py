"""What a caller hands to a solver or a preconditioner: checked, and put into the form it uses."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from sparsekit._core.arguments import host_matrix
from sparsekit._core.dense import as_array, cast, like
from sparsekit._core.extras import is_sparse_tensor, is_tensor
from sparsekit._core.multiply import native_array
from sparsekit._core.operator import Operator
from sparsekit._core.products import as_operator_if_needed
from sparsekit.kernels.algebra import ResidentAlgebra
from sparsekit.kernels.arrays import dtype_of
from sparsekit.kernels.interface import Backend
from sparsekit.sharding import ShardedOperator

from ._rows import Rows, is_on_host, zeros_like
from ._systems.base import System, check_finite
from ._systems.matrix_free import DenseSystem, MatrixFreeSystem
from ._systems.resident import MirroredSystem, ResidentSystem
from ._systems.sparse import SparseSystem


def as_system(
    name: str, A: Any, backend: Backend | None = None, may_be_edited: bool = False
) -> System:
    """Wrap a sparse or dense matrix, an Operator, or anything with `shape` and `matvec`.

    `backend` is the one that will iterate, by default an Operator's own.
    """
    if isinstance(A, System):
        return A
    if isinstance(A, type):
        raise TypeError(f"{name} is a class; expected an instance, such as {A.__name__}(A)")
    if type(A).__name__ == "DistributedMatrix":  # Importing it would need torch.
        raise TypeError(f"{name} is spread over ranks; use sparsekit.distributed.solve or Solver")
    A = as_operator_if_needed(A)
    if isinstance(A, Operator):
        return _of_operator(name, A._snapshot(), backend)
    if scipy.sparse.issparse(A) or is_sparse_tensor(A):
        matrix = host_matrix(A)
        if backend is None or not _can_reside(matrix, backend):
            return SparseSystem(name, matrix)
        return (MirroredSystem if may_be_edited else ResidentSystem.uploaded)(name, matrix, backend)
    if hasattr(A, "matvec") and hasattr(A, "shape"):
        return MatrixFreeSystem(name, A)
    if isinstance(A, np.ndarray | list) or is_tensor(A):
        return DenseSystem(name, as_array(name, A))
    raise TypeError(
        f"{name} is a {type(A).__name__}; expected a sparse or dense matrix, an Operator, or a "
        "scipy.sparse.linalg.LinearOperator, which can wrap a function"
    )


def _of_operator(name: str, op: Operator, backend: Backend | None) -> System:
    backend = backend or op._backend
    if not _can_reside(op, backend) or isinstance(op, ShardedOperator):
        return SparseSystem(name, op.to_scipy(), op)
    if backend is op._backend:
        return ResidentSystem(name, op, backend, op._packed)
    return ResidentSystem.uploaded(name, op, backend)


def _can_reside(A: Any, backend: Backend) -> bool:
    """Extended precision is left to the host, which refuses it."""
    return isinstance(backend.algebra, ResidentAlgebra) and A.dtype.char not in "gG"


def as_preconditioner(name: str, M: Any, A: System) -> System:
    """Wrap a caller's preconditioner for `A`."""
    shape, n = () if isinstance(M, type) else tuple(np.shape(M)), len(A.rows)
    if shape and shape != (n, n):
        whose = "A" if n == A.n else "this rank's block of A"
        hint = ". For a diagonal, use scipy.sparse.diags_array" if shape == (n,) else ""
        raise ValueError(f"{name} has shape {shape}; expected that of {whose}, {(n, n)}{hint}")
    return as_system(name, M)


def device_for(A: Any, device: object = None) -> object:
    """Where to iterate: on the `device` that is given, or an Operator's own, or else the CPU."""
    if device is not None:
        return device
    return A.device if isinstance(A, Operator) else "cpu"


def bring(name: str, value: Any, A: System, backend: Backend) -> Rows:
    """A caller's vectors where the solve is judged, detached, in a type that it takes."""
    value = value.detach() if is_tensor(value) else value
    is_judged_there = A.is_judged_on(backend)
    if not (is_judged_there or backend.is_native(value)):
        return as_array(name, value)
    rows = native_array(backend, name, value)
    rows = rows if is_judged_there else backend.to_host(rows)
    if "float16" in str(rows.dtype):  # Also bfloat16, for which NumPy has no type.
        return cast(rows, np.dtype(np.float32))
    return rows if dtype_of(rows).kind in "fc" else cast(rows, np.dtype(np.float64))


def hand_back(given: Any, rows: Rows, backend: Backend) -> Any:
    """The inverse of `bring`: `rows` as the kind of array that `given` is, and where that lies."""
    if is_on_host(rows) and not backend.is_native(given):
        return like(given, rows)
    return backend.like(given, backend.to_device(rows))


def right_hand_sides(name: str, value: Any, n: int) -> np.ndarray:
    """`value` as a finite array of shape (n,) or (n, k)."""
    return np.asarray(checked(name, as_array(name, value), n))


def checked(name: str, array: Rows, n: int) -> Rows:
    """`array`, once it is known to be finite and of shape (n,) or (n, k)."""
    if array.ndim not in (1, 2) or len(array) != n:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, but A has shape {(n, n)}; "
            f"expected ({n},) or ({n}, k)"
        )
    check_finite(name, array)
    return array


def solution_dtype(A: System, M: Any, b: Rows) -> np.dtype:
    """The type of `x`: that of `A` and `b` together, with integers in `b` counting as doubles."""
    given = dtype_of(b)
    dtype = np.result_type(A.dtype, given if given.kind in "fc" else np.float64, np.float32)
    if M is not None and M.dtype.kind == "c":
        dtype = np.promote_types(dtype, np.complex64)
    if dtype.char not in "fdFD":
        raise TypeError(f"A and b together are {dtype}; convert them to double precision")
    return dtype


def as_rows(array: Rows) -> Rows:
    """A view of (n,) or (n, k) vectors as the rows of a (k, n) array."""
    return array[None] if array.ndim == 1 else array.T


def first_guess(x0: Rows | None, b: Rows, dtype: np.dtype) -> Rows:
    """New rows for the solution, holding `x0` or zeros."""
    if x0 is None:
        return zeros_like(as_rows(b), dtype)
    guess = checked("x0", x0, len(b))
    if as_rows(guess).shape != as_rows(b).shape:
        raise ValueError(f"x0 has shape {tuple(guess.shape)}; expected that of b, {tuple(b.shape)}")
    if dtype_of(guess).kind == "c" and dtype.kind != "c":
        raise TypeError("x0 is complex, but A and b are real; pass x0.real")
    return cast(as_rows(guess), dtype, copy=True)


def default_rtol(dtype: np.dtype) -> float:
    """The tolerance of a solve in `dtype` whose caller gave none."""
    return 1e-5 if dtype.char in "fF" else 1e-8


def tolerance(name: str, value: Any) -> float:
    """`value` as a number that is not negative."""
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ValueError(f"{name} is {value!r}; expected a real number, zero or more")
    return float(value)


def callback(value: Any) -> Callable[[Any], object] | None:
    """`value` as a function that counts as true, which a recorder that is still empty does not."""
    if value is not None and not callable(value):
        raise TypeError(f"callback is a {type(value).__name__}; expected a function, or None")
    return None if value is None else partial(value)


def count(name: str, value: Any, least: int) -> int:
    """`value` as a whole number of at least `least`."""
    if not isinstance(value, numbers.Real) or not float(value).is_integer() or value < least:
        raise ValueError(f"{name} is {value!r}; expected a whole number, {least} or more")
    return int(float(value))
