"""The one path from a user's product to a kernel: shapes, types and `out` are settled here."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from sparsekit.kernels import host
from sparsekit.kernels.arrays import Array
from sparsekit.kernels.interface import Backend, Packed
from sparsekit.kernels.runtime.copying import flat_copy
from sparsekit.kernels.runtime.operands import KERNEL_DTYPES

from .dense import as_array, check_dense, is_compiling, like, refuse_gradients
from .extras import is_tensor, require
from .validation import check_lengths, check_on_all_threads, check_structure

Kernel: TypeAlias = Callable[[Any, np.ndarray, np.ndarray | None, Any, Any], np.ndarray]
"""`(A, dense, out, alpha, beta)` to `alpha A dense + beta out`, on NumPy arrays of one type."""


def multiply(
    kernel: Kernel,
    A: Any,
    name: str,
    operand: object,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
) -> Any:
    """`alpha A operand + beta out` by `kernel`, as the kind of array that `operand` is."""
    dense = as_array(name, operand)
    shape = result_shape(A, name, dense)
    dtype = product_dtype(A.dtype, dense.dtype)
    if type(alpha) is not int or type(beta) is not int or (alpha, beta) != (1, 0):
        alpha, beta = number("alpha", alpha), number("beta", beta)
        dtype = np.result_type(dtype, alpha, beta)
    if out is None:
        check_nothing_to_scale(beta)
        return like(operand, kernel(A, dense.astype(dtype, copy=False), None, alpha, beta))
    target = _output(out, shape, dtype)
    kernel(A, dense.astype(target.dtype, copy=False), target, alpha, beta)
    if is_tensor(out):
        require("torch").autograd.graph.increment_version(out)
    return out


def packed_multiply(
    backend: Backend, A: Packed, name: str, operand: Any, alpha: complex, beta: complex, out: Any
) -> Any:
    """`multiply` on a device. The types of arrays that skip NumPy are the back end's to settle."""
    is_plain = out is None and type(alpha) is type(beta) is int and (alpha, beta) == (1, 0)
    is_ready = type(operand) is np.ndarray and operand.dtype is A.dtype and A.dtype in KERNEL_DTYPES
    if is_plain and is_ready and operand.shape == A.shape[1:]:  # Nothing is left to settle.
        return backend.to_host(A.multiply(backend.to_device(operand)))
    if not (backend.is_native(operand) or (out is not None and backend.is_native(out))):
        return multiply(partial(_through_host, backend), A, name, operand, alpha, beta, out)
    if out is not None:
        refuse_gradients("out", out)
    dense = native_array(backend, name, operand)
    shape = result_shape(A, name, dense)
    alpha, beta = number("alpha", alpha), number("beta", beta)
    if out is None:
        check_nothing_to_scale(beta)
        return backend.like(operand, A.multiply(dense, None, alpha, beta))
    check_output(out, shape, backend.is_native(out))
    result = A.multiply(dense, native_array(backend, "out", out), alpha, beta)
    if result is not out:
        out[...] = backend.like(out, result)
    elif is_tensor(out):
        require("torch").autograd.graph.increment_version(out)
    return out


def native_array(backend: Backend, name: str, value: Any) -> Array:
    """A caller's dense argument, which is not `is_tracked`, as an array of the device."""
    if not backend.is_native(value):
        value = as_array(name, value)
    elif is_tensor(value):
        check_dense(name, value)
    return backend.to_device(value)


def product_dtype(first: np.dtype, second: np.dtype) -> np.dtype:
    """NumPy's promotion, except that, as in SciPy, there is no half precision."""
    dtype = np.promote_types(first, second)
    return np.dtype(np.float32) if dtype.char == "e" else dtype


def host_product(
    A: Any, dense: np.ndarray, out: np.ndarray | None = None, alpha: complex = 1, beta: complex = 0
) -> np.ndarray:
    """The `Kernel` for a CSR, CSC, COO or BSR matrix, whose arrays may have been edited."""
    is_plain = out is None and alpha == 1 and A.format == "csr"
    if is_plain and (product := host.matvec(A, dense)) is not None:
        return product
    # Our kernels meet a bad index with `out` half written. So either that is saved or the indices
    # are checked first, whichever reads less.
    saved = flat_copy(out) if out is not None and 2 * out.size < A.data.size else None
    if dense.dtype not in KERNEL_DTYPES:  # SciPy's kernels check nothing.
        check_structure(A)
    elif out is None or saved is not None:
        check_lengths(A)
    else:
        check_on_all_threads(A)
    if out is not None and np.may_share_memory(out, A.data):
        A = A.copy()
    try:
        return host.multiply(A, dense, out, alpha, beta)
    except IndexError:
        if out is not None and saved is not None:
            out[...] = saved.reshape(out.shape)
    check_structure(A)
    raise ValueError("the index arrays of A changed during the product")


def number(name: str, value: object) -> Any:
    """A Python number, which unlike a NumPy scalar does not widen float32 operands."""
    if type(value) in (int, float, complex):
        return value
    array = as_array(name, value)
    if array.ndim:
        raise ValueError(f"{name} has shape {array.shape}; expected a single number")
    return array.item()


def result_shape(A: Any, name: str, dense: Any) -> tuple[int, ...]:
    """The shape of `A dense`, once the two are known to fit."""
    if dense.ndim not in (1, 2) or dense.shape[0] != A.shape[1]:
        raise ValueError(
            f"dimension mismatch: A has shape {A.shape} and {name} has shape "
            f"{tuple(dense.shape)}; expected {name} of shape ({A.shape[1]},) or ({A.shape[1]}, k)"
        )
    return A.shape[0], *dense.shape[1:]


def check_nothing_to_scale(beta: complex) -> None:
    """Refuse a `beta` that comes without `out`."""
    if beta != 0:
        raise ValueError(f"beta is {beta}, but there is no out for it to scale; pass out=")


def check_output(out: Any, shape: tuple[int, ...], is_native: bool = False) -> None:
    """Refuse an `out` that cannot take a result of this shape."""
    if not (is_native or isinstance(out, np.ndarray) or is_tensor(out)):
        raise TypeError(f"out is a {type(out).__name__}; expected a NumPy array or a tensor")
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; expected {shape}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array, or leave out unset")
    if is_compiling():  # Strides may be symbols, which cannot be sorted.
        return
    if _overlaps_itself(shape, out.stride() if is_tensor(out) else out.strides):
        raise ValueError("the elements of out share memory, as after expand; pass a copy of it")


def _through_host(
    backend: Backend, A: Packed, dense: np.ndarray, out: np.ndarray | None, *scalars: complex
) -> np.ndarray:
    """The `Kernel` for a packed matrix."""
    target = None if out is None else backend.to_device(out)
    result = backend.to_host(A.multiply(backend.to_device(dense), target, *scalars))
    if out is not None and result is not out:
        out[...] = result
    return result


def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether some axis fails to step clear of all that the finer ones reach."""
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False


def _output(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    check_output(out, shape)
    if is_tensor(out) and (out.is_conj() or out.is_neg()):
        raise ValueError("out is a lazily conjugated view; pass out.resolve_conj().resolve_neg()")
    target = as_array("out", out)
    if not np.can_cast(dtype, target.dtype):
        raise TypeError(f"out has dtype {target.dtype}, which cannot hold the {dtype} result")
    return target
