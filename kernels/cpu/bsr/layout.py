"""Finding the blocks that a CSR matrix consists of."""

from typing import Final

import numpy as np

from ...runtime.jit import Buffer
from ...runtime.pool import parallel, task_count
from ...runtime.ranges import elements_of
from ...runtime.simd import raw, shift
from ...runtime.team import Work, fork

# Blocks up to this size are unrolled whole, and are the ones looked for in a CSR matrix.
SMALL: Final = 6


def hidden_blocks(
    shape: tuple[int, int], indices: np.ndarray, indptr: np.ndarray
) -> tuple[int, np.ndarray, np.ndarray] | None:
    """The side, `indices` and `indptr` of small, full, square blocks, if there is nothing else."""
    for size in range(SMALL, 1, -1):
        if shape[0] % size or shape[1] % size or len(indices) % size**2:
            continue
        if (indptr[:: size * (1 + len(indptr) // 4096)] % size**2).any():
            continue
        columns = np.empty(len(indices) // size**2, indices.dtype)
        try:
            _find_blocks(task_count(len(indices)), indices, indptr, size, columns)
        except IndexError:
            continue
        return size, columns, indptr[::size] // size**2
    return None


@parallel
def _find_blocks(
    work: Work, indices: Buffer, indptr: Buffer, size: int, block_columns: Buffer
) -> None:
    """Write the column of each `size` × `size` block, or raise at the first sign of none."""
    task, tasks = fork(work)
    columns, starts = raw((indices, indptr))
    first, last = elements_of(task, tasks, (len(indptr) - 1) // size)
    for top in range(first * size, last * size, size):
        start, length = starts[top], starts[top + 1] - starts[top]
        if length % size or start % (size * size):
            raise IndexError
        for row in range(size + 1):
            if starts[top + row] != start + row * length:
                raise IndexError
        found = shift(raw(block_columns), start // (size * size))
        for block in range(length // size):
            found[block] = columns[start + block * size] // size
            for row in range(size):
                for j in range(size):
                    if columns[start + row * length + block * size + j] != found[block] * size + j:
                        raise IndexError
