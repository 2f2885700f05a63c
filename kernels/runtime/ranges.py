"""Which part of a vector or a matrix a task takes, and the inner product over that part."""

from typing import Any

from .jit import Pointer, inlined
from .simd import conj, fma, lanes_in, load, total, zeros


@inlined
def elements_of(task: int, tasks: int, n: int) -> tuple[int, int]:
    """An even share of `n` elements, cut at multiples of 64 so that vectors stay whole."""
    stop = n if task + 1 == tasks else n * (task + 1) // tasks & -64
    return n * task // tasks & -64, stop


@inlined
def first_row(task: int, tasks: int, indptr: Pointer, rows: int) -> int:
    """Where a task starts when tasks have equal shares of the stored entries.

    A row counts as one entry more, so that empty rows are shared out too.
    """
    if task == 0 or task == tasks:
        return rows if task else 0
    wanted = (indptr[rows] + rows) * task // tasks
    low, high = 0, rows
    while low < high:
        middle = (low + high) >> 1
        if indptr[middle] + middle < wanted:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def inner(x: Pointer, y: Pointer, start: int, stop: int) -> Any:
    """`x[start:stop]ᴴ y[start:stop]`."""
    lanes = lanes_in(x, 4)
    sums = zeros(x, lanes)
    while start < stop:
        left = stop - start
        sums = fma(conj(load(x, start, sums, left)), load(y, start, sums, left), sums)
        start += lanes
    return total(sums)
