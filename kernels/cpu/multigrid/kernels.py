"""The kernels of `CpuAggregator`. A matrix is its `(data, indices, indptr)`."""

import numpy as np

from ...algebra import DOMINANT, MUTUAL, STRONG, WEAK
from ...runtime.jit import Arrays, Buffer
from ...runtime.pool import parallel
from ...runtime.ranges import elements_of, first_row
from ...runtime.simd import raw
from ...runtime.team import Work, fork

# What is known of a row while roots are chosen.
OPEN, NO_ROOT, ROOT = range(3)


@parallel
def find_largest(work: Work, A: Arrays, diagonal: Buffer, roots: Buffer) -> None:
    """The square root of each row's largest coupling times `|d|`, or infinity if it is dominant."""
    task, tasks = fork(work)
    (values, columns, starts), n = raw(A), len(roots)
    for row in range(first_row(task, tasks, starts, n), first_row(task + 1, tasks, starts, n)):
        size = abs(raw(diagonal)[row])
        sign, largest, total = -size / raw(diagonal)[row] if size else 0.0, 0.0, 0.0
        for entry in range(starts[row], starts[row + 1]):
            coupling = (sign * values[entry]).real
            coupling = coupling if (coupling > 0) & (columns[entry] != row) else 0.0
            largest = coupling if coupling > largest else largest
            total += coupling
        raw(roots)[row] = np.sqrt(largest) if total > DOMINANT * size else np.inf


@parallel
def grade(
    work: Work,
    A: Arrays,
    diagonal: Buffer,
    roots: Buffer,
    threshold: float,
    grades: Buffer,
    lumped: Buffer,
) -> None:
    task, tasks = fork(work)
    (values, columns, starts), n = raw(A), len(diagonal)
    for row in range(first_row(task, tasks, starts, n), first_row(task + 1, tasks, starts, n)):
        size, root = abs(raw(diagonal)[row]), raw(roots)[row]
        inverse = -1 / raw(diagonal)[row] if size else 0.0
        least, weak, strong = threshold * root / size, 0.0, 0.0
        for entry in range(starts[row], starts[row + 1]):
            column = columns[entry]
            coupling = (inverse * values[entry]).real if column != row else 0.0
            is_mutual = coupling > least * raw(roots)[column]
            is_strong = is_mutual | (coupling > least * root)
            raw(grades)[entry] = (is_strong | (column == row)) + is_mutual
            strong += coupling if is_strong else 0.0
            weak += 0.0 if is_strong else coupling
        raw(lumped)[row] = max(1 - weak, strong) * raw(diagonal)[row] if strong > 0 else 0.0


@parallel
def choose_roots(work: Work, A: Arrays, grades: Buffer, owners: Buffer, states: Buffer) -> None:
    """In order, make a root of each row that is free with all its neighbours, and give it those.

    An owner is a root's row plus one. A task keeps within its own rows. It leaves those that reach
    beyond them `OPEN`, for a second call with one task.
    """
    task, tasks = fork(work)
    (_, columns, starts), n = raw(A), len(owners)
    kinds, owner, state = raw((grades, owners, states))
    first, last = first_row(task, tasks, starts, n), first_row(task + 1, tasks, starts, n)
    for row in range(first, last):
        if state[row] != OPEN:
            continue
        state[row] = NO_ROOT
        if owner[row]:
            continue
        neighbours = taken = beyond = 0
        for entry in range(starts[row], starts[row + 1]):
            is_mutual, is_near = kinds[entry] == MUTUAL, first <= columns[entry] < last
            neighbours += is_mutual
            beyond += is_mutual & (not is_near)
            taken += is_mutual & (owner[columns[entry] if is_near else row] != 0)
        if beyond and not taken:
            state[row] = OPEN
        elif neighbours and not taken:
            owner[row], state[row] = row + 1, ROOT
            for entry in range(starts[row], starts[row + 1]):
                owner[columns[entry] if kinds[entry] == MUTUAL else row] = row + 1


@parallel
def join(
    work: Work, A: Arrays, grades: Buffer, owners: Buffer, chosen: Buffer, left_free: Buffer
) -> None:
    """Each row's owner, or else that at the end of its largest strong entry that has one."""
    task, tasks = fork(work)
    (values, columns, starts), free = raw(A), 0
    first, last = elements_of(task, tasks, len(owners))
    for row in range(first, last):
        largest, best = 0.0, raw(owners)[row]
        for entry in range(starts[row], starts[row if best else row + 1]):
            owner, size = raw(owners)[columns[entry]], abs(values[entry])
            size *= (raw(grades)[entry] != WEAK) & (owner != 0)
            largest, best = max(size, largest), owner if size > largest else best
        raw(chosen)[row] = best
        free += best == 0
    raw(left_free)[task] = free


@parallel
def renumber(work: Work, owners: Buffer, numbers: Buffer) -> None:
    task, tasks = fork(work)
    first, last = elements_of(task, tasks, len(owners))
    for row in range(first, last):
        raw(owners)[row] = raw(numbers)[raw(owners)[row] - 1] if raw(owners)[row] else -1


@parallel
def count_strong(work: Work, indptr: Buffer, grades: Buffer, lengths: Buffer) -> None:
    task, tasks = fork(work)
    starts, n = raw(indptr), len(indptr) - 1
    for row in range(first_row(task, tasks, starts, n), first_row(task + 1, tasks, starts, n)):
        length = 0
        for entry in range(starts[row], starts[row + 1]):
            length += raw(grades)[entry] >= STRONG
        raw(lengths)[row] = length


@parallel
def fill_jacobi(
    work: Work, A: Arrays, grades: Buffer, diagonal: Buffer, weight: float, S: Arrays
) -> None:
    task, tasks = fork(work)
    (values, columns, starts), (new_values, new_columns, new_starts) = raw(A), raw(S)
    n = len(diagonal)
    for row in range(first_row(task, tasks, starts, n), first_row(task + 1, tasks, starts, n)):
        entry, at, stop = np.int64(starts[row]), np.int64(new_starts[row]), new_starts[row + 1]
        factor = -weight / raw(diagonal)[row] if raw(diagonal)[row] != 0 else 0.0
        # A weak entry is written too, and then over, which is quicker than a branch.
        while at < stop:
            new_columns[at] = columns[entry]
            new_values[at] = 1 - weight if columns[entry] == row else factor * values[entry]
            at += raw(grades)[entry] >= STRONG
            entry += 1
