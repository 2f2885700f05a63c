"""Arguments: the checks on what a mask is built from, and the casting of operands."""

import operator
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray

from sparsekit.kernels.masks import Integers

from .._core.arguments import checked_matrix
from .._core.dense import check_dense
from .._core.operator import Operator

_MOST_BLOCK_SIZE = 4096
# Beyond any length, yet small enough that sums of positions stay within 64 bits.
_FAR = 1 << 40


def integer(name: str, value: Any, least: int | None = None) -> int:
    """`value` as a Python integer, which must not be below `least`. One beyond `_FAR` is that."""
    if type(value) is int and (least or 0) <= value <= _FAR:  # Each step of decoding comes here.
        return value
    if not is_integer(value):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if least is not None and value < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    return max(-_FAR, min(operator.index(value), _FAR))


def is_integer(value: Any) -> bool:
    """Whether `value` is one integer, be it Python's, NumPy's or torch's."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return not value.ndim and _on_host(value).dtype.kind in "iu"
    return hasattr(value, "__index__") and not isinstance(value, bool)


def integers(name: str, values: Any, stop: int | None = None) -> Integers:
    """A list of integers from 0 up to `stop`. A slice is one, if there is a `stop`."""
    if isinstance(values, slice) and stop is not None:
        return np.arange(stop)[values]
    array = _on_host(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} has shape {array.shape} and dtype {array.dtype}; expected a list of integers, "
            "such as [0]"
        )
    if (outside := (array < 0) | (array >= (_FAR if stop is None else stop))).any():
        expected = "no negative number" if stop is None else f"numbers from 0 to {stop - 1}"
        raise ValueError(f"{name} holds {array[outside][0]}; expected {expected}")
    return array.astype(np.int64)


def lengths(name: str, value: Any) -> tuple[int, int]:
    """The numbers of queries and of keys, from a pair or from one number for both."""
    pair = value if isinstance(value, (tuple, list)) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} is {value}; expected one length, or (queries, keys)")
    return integer(name, pair[0], 0), integer(name, pair[1], 0)


def offset(value: Any) -> int:
    # Within this, a window or a stride that `integer` has cut to `_FAR` keeps what it would have.
    if abs(position := integer("offset", value)) > _FAR // 4:
        raise ValueError(f"offset is {value}; expected a position within ±{_FAR // 4:,}")
    return position


def block_size(value: Any) -> int:
    if (size := integer("block_size", value, 1)) > _MOST_BLOCK_SIZE:
        raise ValueError(f"block_size is {value}; expected at most {_MOST_BLOCK_SIZE}, such as 128")
    return size


def flags(name: str, value: Any, floats: bool) -> NDArray[np.bool_]:
    """An array of truth values, or of ones and zeros, as (batch, heads, rows, columns)."""
    if is_sparse(value):
        raise TypeError(f"{name} is sparse; expected a dense array. Use BlockMask.from_sparse")
    array = _on_host(value)
    if not 2 <= array.ndim <= 4 or 0 in array.shape[:-2]:
        raise ValueError(
            f"{name} has shape {array.shape}; expected (queries, keys), with heads or "
            "(batch, heads) before them if it differs by those"
        )
    is_float = array.dtype.kind == "f"
    if array.dtype.kind not in "biuf" or (is_float and not floats) or not _is_binary(array):
        raise TypeError(
            f"{name} has dtype {array.dtype}; expected booleans, with True for what is kept. Pass "
            f"{name} != 0 if nonzero means kept, or {name} == 0 if it is added to the scores"
        )
    return array.astype(bool, copy=False)[(None,) * (4 - array.ndim)]


def is_sparse(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout != torch.strided
    return isinstance(value, Operator) or bool(scipy.sparse.issparse(value))


def nonzeros(name: str, matrix: Any) -> tuple[tuple[int, int], Integers, Integers]:
    """The shape of a sparse matrix, and the distinct positions at which it is not zero."""
    if not is_sparse(matrix):
        raise TypeError(
            f"{name} is a {type(matrix).__name__}; expected a sparse matrix. "
            "Use BlockMask.from_dense"
        )
    if isinstance(matrix, torch.Tensor):
        matrix = matrix.detach().cpu()
        matrix = matrix.float() if matrix.dtype in (torch.float16, torch.bfloat16) else matrix
    matrix = matrix.to_scipy() if isinstance(matrix, Operator) else checked_matrix(matrix)
    summed = matrix.copy().tocsr()
    summed.sum_duplicates()
    return summed.shape, *summed.nonzero()


def check_tensors(**named: object) -> None:
    for name, tensor in named.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"{name} is a {type(tensor).__name__}; expected a tensor. "
                f"Use torch.as_tensor({name})"
            )
        check_dense(name, tensor)


def autocast(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The tensors, which lie on one device, as `torch.autocast` would give them to a product."""
    kind = "cuda" if tensors[0].is_cuda else "cpu" if tensors[0].is_cpu else None
    if kind is None or not torch.is_autocast_enabled(kind):
        return tensors
    narrow = torch.get_autocast_dtype(kind)
    return tuple(
        x.to(narrow) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    )


def _is_binary(array: np.ndarray) -> bool:
    return array.dtype == bool or bool(((array == 0) | (array == 1)).all())


def _on_host(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)
