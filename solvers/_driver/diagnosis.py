"""What to tell the caller: the result of a solve, with the cause of a failure if it is known."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsekit.kernels import get_backend
from sparsekit.kernels.arrays import dtype_of

from .._methods import BY_NAME
from .._result import NOT_SET_UP, Attempt, SolveResult, Status
from .column import Column
from .refinement import Refinement

_STUCK = Status.STAGNATED, Status.BREAKDOWN, Status.INDEFINITE, Status.OUT_OF_MEMORY
_STALE = "A.data has changed since the set-up, so first call update(A). If that does not help:"


def report(
    work: Refinement,
    x: Any,
    attempts: Sequence[Attempt],
    single: bool,
    is_stale: Callable[[], bool],
) -> SolveResult:
    """The result of a finished solve. A `single` vector gets plain numbers, and columns arrays."""
    statuses = [column.status for column in work.columns]
    steps = [column.iterations for column in work.columns]
    residuals = [column.residual / (column.b_norm or 1) for column in work.columns]
    errors = [column.test.error for column in work.columns]
    histories = [np.array(column.history) / (column.b_norm or 1) for column in work.columns]
    last = next((attempt for attempt in reversed(attempts) if attempt.iterations), attempts[-1])
    advice = [_advice(column, work, attempts) for column in work.columns]
    if any(status is not Status.CONVERGED for status in statuses) and is_stale():
        advice = [f"{_STALE} {text}" for text in advice]
    return SolveResult(
        x=x,
        status=statuses[0] if single else np.array(statuses, object),
        iterations=steps[0] if single else np.array(steps, int),
        residual=residuals[0] if single else np.array(residuals),
        error=errors[0] if single else errors,
        history=histories[0] if single else histories,
        attempts=tuple(attempts),
        method=last.method,
        preconditioner=last.preconditioner,
        _advice=tuple(advice),
    )


def _advice(column: Column, work: Refinement, attempts: Sequence[Attempt]) -> str:
    """The next step for one column of a finished solve."""
    cause = _cause(column, work, attempts)
    if column.correction is None or column.residual > column.target:
        return cause
    return (
        "The residual meets the tolerance, but A is so badly scaled or conditioned that x may be "
        f"far off all the same. {cause}"
    )


def _cause(column: Column, work: Refinement, attempts: Sequence[Attempt]) -> str:
    usual = column.outcome.advice
    if column.status not in _STUCK:
        return usual
    if column.is_inconsistent():
        return (
            "The system is inconsistent. A has a row of zeros, or columns that sum to zero to "
            "within rounding, and b does not, which leaves a relative residual of at least "
            f"{column.least / column.b_norm:.1e}. A boundary condition may be missing. Correct "
            "that row, fix an unknown, or subtract its mean from b in each connected part of A. "
            "For the x with the least residual, use sparsekit.lstsq."
        )
    dtype = dtype_of(work.x)
    if any(BY_NAME[attempt.method].factors and attempt.iterations for attempt in attempts):
        remedy = "Solve in double precision" if dtype.char in "fF" else "Check how A is built"
        return (
            f"Even a complete factorisation fails, so A is singular, or too near it for {dtype}, "
            f"or x does not fit that type. {remedy}; for least squares, use sparsekit.lstsq."
        )
    last = attempts[-1]
    if last.outcome.startswith(NOT_SET_UP):
        return f"The last choice {last.outcome}, and there is no other to try."
    needs_symmetry = BY_NAME[last.method].needs_hermitian and work.system.has_entries
    if needs_symmetry and not work.system.is_hermitian():
        return f"A is not Hermitian, as {last.method!r} needs. Use method='auto' or 'gmres'."
    working = get_backend(last.device).working_dtype(dtype)
    if working != dtype:
        return (
            f"{usual} A may also be too ill-conditioned to refine from {working}, in which "
            f"{last.device} iterates; device='cpu' iterates in {dtype}."
        )
    return usual
