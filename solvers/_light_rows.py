"""Solving for the rows that the norm of the residual does not see.

A boundary condition imposed by a penalty makes a few entries of `b` so large that an `x` which fits
only those rows already meets the tolerance. So the residual is looked at again with each row
divided by its size, and what is left of it is solved for as a right-hand side of its own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from sparsekit.solvers._engine import Engine
from sparsekit.solvers._refinement import Refinement
from sparsekit.solvers._result import Attempt
from sparsekit.solvers._rows import Rows, beside, copy_of, dtype_of, to_host, zeros_like
from sparsekit.solvers._status import Status

# The first takes the heavy rows to their rounding level, where they drop out; one is to spare.
_ROUNDS: Final = 4
_REASON: Final = "for the rows that far larger ones had hidden"


def solve_light_rows(engine: Engine, work: Refinement) -> list[Attempt]:
    """Go on with each converged column whose scaled residual is above the root of `rtol`."""
    if not engine.survey.spread > work.rtol**-0.5:
        return []
    sizes = work.system.magnitudes(np.ones(len(work.system.rows), dtype_of(work.x)))
    weights = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    return [
        replace(attempt, reason=_REASON)
        for j, column in enumerate(work.columns)
        if column.status is Status.CONVERGED and column.b_norm
        for attempt in _solve_column(engine, work, j, weights)
    ]


def _solve_column(engine: Engine, work: Refinement, j: int, weights: NDArray[Any]) -> list[Attempt]:
    system, column, b = work.system, work.columns[j], to_host(work.b[j])
    norm = system.norm
    scale, attempts = norm(weights * b), []

    def judge(x: Rows) -> tuple[float, NDArray[Any], float]:
        """The norm of the residual, its part above the rounding level, and that part scaled."""
        size = norm(system.residual(work.b[j : j + 1], x[None])[0])
        x = to_host(x)
        rest = system.residual(b[None], x[None])
        rest[0, np.abs(rest[0]) <= 4 * np.finfo(x.dtype).eps * (system.magnitudes(x) + abs(b))] = 0
        return size, rest, norm(weights * rest[0]) / (scale or 1)

    def watch(callback: Callable[[Rows], object]) -> Callable[[Rows], object]:
        def show(change: Rows) -> object:
            x = copy_of(work.x)
            x[j] += change[0]
            return callback(x)

        return show

    _, rest, scaled = judge(work.x[j])
    for _ in range(_ROUNDS):
        if not scaled > work.rtol**0.5 or column.iterations >= work.maxiter:
            break
        inner = replace(
            work,
            b=beside(work.x, rest),
            x=zeros_like(work.x[j : j + 1], dtype_of(work.x)),
            rtol=work.rtol / min(scaled, 1),
            maxiter=work.maxiter - column.iterations,
            callback=work.callback and watch(work.callback),
            progress=None,
        )
        attempts += engine.solve(inner)
        inner.finish()
        candidate = work.x[j] + inner.x[0]
        size, rest, after = judge(candidate)
        if size <= column.target and after < np.inf:
            work.x[j], column.residual, scaled = candidate, size, after
        if inner.columns[0].iterations:
            column.history += [*inner.columns[0].history[1:-1], column.residual]
        if inner.columns[0].status is not Status.CONVERGED or scaled != after:
            break
    column.lopsided = scaled > work.rtol**0.5
    return attempts
