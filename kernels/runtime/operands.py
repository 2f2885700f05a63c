"""Host arrays as compiled kernels take them: their types, their alignment, and panels."""

from collections.abc import Callable
from math import prod

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .jit import Buffer
from .pool import parallel, task_count
from .simd import lanes_in, load, raw, store, zeros
from .team import Work, fork

KERNEL_DTYPES = frozenset(map(np.dtype, "fdFD"))


def for_kernels(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """`array` as kernels need it, C-ordered and aligned, copied only if it is not."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


def split_panels(dense: np.ndarray, rows: NDArray[np.int64], width: int) -> np.ndarray:
    """`panels[p, i] = dense[rows[i], p * width : (p + 1) * width]`, filled up with zeros.

    For kernels that read each row many times. `dense` is C-ordered, and `width` is a whole number
    of registers.
    """
    panels = cache_aligned((-(-dense.shape[1] // width), len(rows), width), dense.dtype, np.empty)
    _split(task_count(panels.size), dense, rows, panels)
    return panels


def cache_aligned(
    shape: tuple[int, ...], dtype: DTypeLike, allocate: Callable[..., np.ndarray] = np.zeros
) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    room = allocate(prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % 64)


@parallel
def _split(work: Work, dense: Buffer, rows: Buffer, panels: Buffer) -> None:
    """Sixteen rows at a time, which stay in the cache while each panel takes its part."""
    task, tasks = fork(work)
    k, (count, n, width) = dense.shape[1], panels.shape
    source, target = raw((dense, panels))
    lanes = lanes_in(target, 1)
    first, last = n * task // tasks, n * (task + 1) // tasks
    for top in range(first, last, 16):
        for p in range(count):
            for i in range(top, min(top + 16, last)):
                for j in range(p * width, (p + 1) * width, lanes):
                    part = load(source, rows[i] * k + min(j, k), zeros(target, lanes), k - j)
                    store(target, (p * n + i - p) * width + j, part, lanes)
