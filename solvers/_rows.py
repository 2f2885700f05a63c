"""The few things that the outer loop does with vectors and that NumPy and torch spell differently.

Its vectors are the rows of NumPy arrays, or of tensors where the device itself judges the solve.
"""

import sys
from typing import Any, TypeAlias

import numpy as np
from typing_extensions import TypeIs

from sparsekit._core.dense import cast
from sparsekit.kernels.arrays import Array, Vectors, as_tensor, dtype_of
from sparsekit.kernels.host import survey
from sparsekit.kernels.interface import Backend
from sparsekit.kernels.optional import TensorBackend
from sparsekit.kernels.runtime.copying import flat_copy

Rows: TypeAlias = Array


def is_on_host(rows: Rows) -> TypeIs[np.ndarray]:
    """Whether `rows` is a NumPy array."""
    return isinstance(rows, np.ndarray)


def namespace(rows: Rows) -> Any:
    """`numpy` or `torch`, for the functions that both spell alike."""
    return np if is_on_host(rows) else sys.modules["torch"]


def reciprocal(rows: Rows) -> Rows:
    """`1 / rows`, with zeros where `rows` has them."""
    quotients = 1 / rows
    quotients[rows == 0] = 0
    return quotients


def square_roots(vector: Rows, is_inverse: bool = False) -> Rows:
    """Those of the sizes, or their `reciprocal`, in the vector's own type."""
    if is_on_host(vector):
        return survey.square_roots(vector, is_inverse)
    roots = cast(abs(vector) ** 0.5, dtype_of(vector))
    return reciprocal(roots) if is_inverse else roots


def to_host(rows: Rows) -> np.ndarray:
    """`rows` as a NumPy array."""
    return np.asarray(rows if is_on_host(rows) else as_tensor(rows).numpy(force=True))


def beside(rows: Rows, array: Rows) -> Rows:
    """`array` as the kind of array that `rows` is, on the same device."""
    if is_on_host(rows):
        return to_host(array)
    import torch

    return torch.as_tensor(array, device=rows.device)


def adopted(backend: Backend, rows: Rows, dtype: np.dtype) -> Vectors:
    """`Backend.adopt` for (k, n) `rows` of any type, wherever they lie."""
    stays = backend.has_true_residuals and not is_on_host(rows)
    stays = stays and str(rows.device) == backend.require(TensorBackend).tensor_device
    return backend.adopt(cast(rows if stays else to_host(rows), dtype))


def uniform_beside(rows: Rows, shape: tuple[int, ...], seed: int) -> Rows:
    """Random doubles between -0.5 and 0.5, which are the same every time."""
    if is_on_host(rows):
        return np.random.default_rng(seed).random(shape) - 0.5
    import torch

    generator = torch.Generator(rows.device).manual_seed(seed)
    draws = torch.empty(shape, dtype=torch.float64, device=rows.device)
    return draws.uniform_(-0.5, 0.5, generator=generator)


def sizes_of(rows: Rows) -> Rows:
    """The absolute values, in double precision."""
    return abs(cast(rows, double_of(dtype_of(rows))))


def is_double(rows: Rows) -> bool:
    """Whether the elements are in double precision."""
    return dtype_of(rows).char in "dD"


def double_of(dtype: np.dtype) -> np.dtype:
    """Double precision, complex if `dtype` is."""
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def single_of(dtype: np.dtype) -> np.dtype:
    """Single precision, complex if `dtype` is."""
    return np.dtype(np.complex64 if dtype.kind == "c" else np.float32)


def copy_of(rows: Rows) -> Rows:
    """A copy, on the same device."""
    return flat_copy(rows).reshape(rows.shape) if is_on_host(rows) else as_tensor(rows).clone()


def zeros_like(rows: Rows, dtype: np.dtype) -> Rows:
    """Zeros in C order and of type `dtype`, on the device of `rows`."""
    if is_on_host(rows):
        return np.zeros(rows.shape, dtype)
    return as_tensor(rows).new_zeros(rows.shape, dtype=getattr(sys.modules["torch"], dtype.name))
