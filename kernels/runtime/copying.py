"""Copying or clearing a large array on all the threads, each of which faults in its own pages."""

from typing import Final

import numpy as np
from numba import types
from numpy.typing import DTypeLike

from .pool import parallel
from .team import Work, fork

_PART_BYTES: Final = 2 << 20  # A huge page.
_FEWEST_PARTS: Final = 4

_memcpy = types.ExternalFunction("memcpy", types.intp(types.intp, types.intp, types.intp))
_memset = types.ExternalFunction("memset", types.intp(types.intp, types.intc, types.intp))


def flat_copy(array: np.ndarray) -> np.ndarray:
    """`array.flatten()`."""
    parts = -(-array.nbytes // _PART_BYTES)
    if parts < _FEWEST_PARTS or not array.flags.c_contiguous:
        return array.flatten()
    copy = np.empty(array.size, array.dtype)
    _copy(parts, copy.ctypes.data, array.ctypes.data, array.nbytes)
    return copy


def cleared(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`np.zeros`, which clears any memory that it reuses on one thread."""
    array = np.empty(shape, dtype)
    if (parts := -(-array.nbytes // _PART_BYTES)) < 2:
        array.fill(0)
    else:
        _copy(parts, array.ctypes.data, 0, array.nbytes)
    return array


@parallel
def _copy(work: Work, target: int, source: int, size: int) -> None:
    """With no `source`, zeros."""
    task, _ = fork(work)
    start = task * _PART_BYTES
    if source:
        _memcpy(target + start, source + start, min(_PART_BYTES, size - start))
    else:
        _memset(target + start, np.int32(0), min(_PART_BYTES, size - start))
