"""Sampled products: `left @ right.T` at the stored positions of a valid CSR or BSR matrix."""

from ...runtime.jit import Buffer
from ...runtime.pool import parallel
from ...runtime.ranges import first_row
from ...runtime.simd import fma, lanes_in, load, prefetch, raw, total, zeros
from ...runtime.team import Work, fork


@parallel
def sample(
    work: Work,
    indices: Buffer,
    indptr: Buffer,
    height: int,
    width: int,
    left: Buffer,
    right: Buffer,
    out: Buffer,
) -> None:
    """Each entry is one inner product of two rows, summed in vector registers in their own type."""
    task, tasks = fork(work)
    m, k, blocks = len(indptr) - 1, left.shape[1], len(indices)
    columns, starts, lefts, rights, target = raw((indices, indptr, left, right, out))
    lanes = lanes_in(target, 2)
    for row in range(first_row(task, tasks, starts, m), first_row(task + 1, tasks, starts, m)):
        for block in range(starts[row], starts[row + 1]):
            prefetch(rights, columns[min(block + 8, blocks - 1)] * width * k, lanes_in(target, 4))
            for i in range(height):
                for j in range(width):
                    first, second = (row * height + i) * k, (columns[block] * width + j) * k
                    sums = zeros(target, lanes)
                    for at in range(0, k, lanes):
                        factor = load(lefts, first + at, sums, k - at)
                        sums = fma(factor, load(rights, second + at, sums, k - at), sums)
                    target[(block * height + i) * width + j] = total(sums)
