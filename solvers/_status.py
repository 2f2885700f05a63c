"""The ways in which a solve can end, and what to do about each."""

from enum import StrEnum
from typing import Final


class Status(StrEnum):
    """How a solve ended. Each member equals its name in lower case.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.Status.CONVERGED == "converged"
    True
    """

    CONVERGED = "converged"
    PRECISION_LIMIT = "precision_limit"
    ITERATION_LIMIT = "iteration_limit"
    STAGNATED = "stagnated"
    BREAKDOWN = "breakdown"
    INDEFINITE = "indefinite"
    NON_FINITE = "non_finite"

    @property
    def advice(self) -> str:
        """What this outcome means, and what to try next."""
        return _ADVICE[self]


SEVERITY: Final = {status: rank for rank, status in enumerate(Status)}
"""For picking the worst of several outcomes."""

_ADVICE: Final = {
    Status.CONVERGED: "The true residual meets the tolerance.",
    Status.PRECISION_LIMIT: (
        "Rounding alone puts the tolerance out of reach, and x is as good as its type allows. "
        "Loosen rtol, or solve in double precision if this was single."
    ),
    Status.ITERATION_LIMIT: (
        "Raise maxiter, carry on with x0=result.x, or use a stronger preconditioner."
    ),
    Status.STAGNATED: (
        "The residual has stopped falling. Use a stronger preconditioner, or a larger restart for "
        "GMRES. CG and MINRES need a Hermitian A; if A is singular, b may lie outside its range."
    ),
    Status.BREAKDOWN: (
        "The method met a zero divisor. Try another method or preconditioner; if A is singular, "
        "b may lie outside its range."
    ),
    Status.INDEFINITE: (
        "A or the preconditioner is indefinite or singular. Use method='minres' with a positive "
        "definite preconditioner if A is Hermitian, and method='gmres' if not."
    ),
    Status.NON_FINITE: (
        "An infinity or NaN appeared. Check what the operator and the preconditioner return, and "
        "that the solution fits its type."
    ),
}
