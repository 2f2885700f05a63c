"""What a solve returns, or raises."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Final, NoReturn, Self

import numpy as np

from sparsekit._core.dense import as_array
from sparsekit._core.extras import require

NOT_SET_UP: Final = "could not be set up"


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
    OUT_OF_MEMORY = "out_of_memory"

    @property
    def advice(self) -> str:
        """What this outcome means, and what to try next."""
        return _ADVICE[self]


SEVERITY: Final = {status: rank for rank, status in enumerate(Status)}
"""For picking the worst of several outcomes."""

_ADVICE: Final = {
    Status.CONVERGED: "The true residual meets the tolerance, and x has passed its checks.",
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
    Status.OUT_OF_MEMORY: "Free some memory, or name a leaner method or preconditioner.",
}


@dataclass(frozen=True)
class Attempt:
    """One method and preconditioner that a solve tried.

    Attributes
    ----------
    method, preconditioner, device
        What ran, and where.
    reason : str
        Why it was chosen.
    iterations : int
        The steps that it took.
    outcome : str
        A `Status`, or ``"too slow"``, ``"not needed"`` or ``"could not be set up (...)"``.
    seconds : float
        Its time on the clock, set-up included.

    Examples
    --------
    >>> import sparsekit as sk
    >>> print(sk.solve(sk.from_dense([[2.0]]), [1.0]).attempts[0])
    direct on cpu (the factors cost least): converged after 1 iteration
    """

    method: str
    preconditioner: str | None
    device: str
    reason: str
    iterations: int
    outcome: str
    seconds: float = field(compare=False)

    def __str__(self) -> str:
        solver = _describe(self.method, self.preconditioner)
        ending = f"{self.outcome} after {_steps(self.iterations)}"
        return f"{solver} on {self.device} ({self.reason}): {ending}"


class Verdict:
    """What every result has: a `status`, or an array of them. It is true if all have converged."""

    status: Any

    @property
    def converged(self) -> Any:
        """Whether the recomputed residuals meet the tolerance, and the answer passes its checks."""
        return self.status == Status.CONVERGED

    def __bool__(self) -> bool:
        return bool(np.all(self.converged))

    def _checked(self, check: bool) -> Self:
        if check and not self:
            raise ConvergenceError(self)
        return self


class Solution(Verdict):
    """A result that NumPy takes for its `x`."""

    x: Any

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(as_array("x", self.x), dtype, copy=copy)

    def __getitem__(self, index: object) -> NoReturn:
        # Unpacking comes here too, as in SciPy's `x, info = cg(A, b)`.
        raise TypeError(
            f"a {type(self).__name__} cannot be indexed or unpacked; use its .x and .status"
        )


@dataclass(frozen=True, eq=False)
class SolveResult(Solution):
    """The answer to a solve, and the verdict on it.

    For a 2-D `b`, `converged`, `status`, `iterations` and `residual` are arrays with an item for
    each column, and `error` and `history` are lists. The result counts as true if every column has
    converged, and ``np.asarray(result)`` is `x`.

    Attributes
    ----------
    x : array or tensor
        The solution, shaped like `b`. After a failure, the best iterate that was checked; at the
        iteration limit, the latest one.
    converged : bool
        Whether the true residual meets the tolerance, and `x` has passed its checks.
    status : Status
        How the solve ended.
    iterations : int
        Steps of the method, over all restarts.
    residual : float
        ``‖b − A x‖ / ‖b‖``, recomputed in double precision from `x` and the caller's `A`.
    error : float or None
        An estimate of the relative error in `x`, or None where the verdict needed none.
    history : ndarray
        The relative residual before the first step and after each: the method's own estimate,
        except at the start and wherever the true one was computed.
    method : str
        The method that took the last step.
    preconditioner : str or None
        Its preconditioner: a name, ``"custom"`` for the caller's own, or None.
    attempts : tuple of Attempt
        What was tried, in order, and why.
    message : str
        The outcome in words, with the next step to take.

    Examples
    --------
    >>> import sparsekit as sk
    >>> result = sk.solve(sk.from_dense([[2.0, 0.0], [0.0, 4.0]]), [2.0, 2.0], method="cg")
    >>> result.x, result.converged, result.iterations
    (array([1. , 0.5]), True, 1)
    """

    x: Any = field(repr=False)
    status: Any
    iterations: Any
    residual: Any
    error: Any
    history: Any = field(repr=False)
    attempts: tuple[Attempt, ...] = field(repr=False)
    method: str
    preconditioner: str | None
    _advice: tuple[str, ...] = field(repr=False)  # The next step for each column.

    @property
    def message(self) -> str:
        """The outcome in words, with the next step to take. Of several, it tells the worst."""
        statuses = [self.status] if isinstance(self.status, Status) else list(self.status)
        if not statuses:
            return "There were no right-hand sides."
        steps, residuals = np.atleast_1d(self.iterations, self.residual)
        worst = max(range(len(statuses)), key=lambda j: (SEVERITY[statuses[j]], residuals[j]))
        solver = _describe(self.method, self.preconditioner)
        text = (
            f"{solver}: {statuses[worst]} after {_steps(steps[worst])}, relative residual "
            f"{residuals[worst]:.2e}. {self._advice[worst]}"
        )
        if len(self.attempts) > 1:
            text += f" Tried: {'; '.join(map(str, self.attempts))}."
        if len(statuses) == 1:
            return text
        solved = statuses.count(Status.CONVERGED)
        return f"{solved} of {len(statuses)} columns converged. Column {worst}, {text}"

    def __str__(self) -> str:
        return self.message

    def plot(self, ax: Any = None) -> Any:
        """Draw `history` on Matplotlib axes, new ones by default, and return them."""
        if ax is None:
            _, ax = require("matplotlib.pyplot").subplots(layout="constrained")
        histories = self.history if isinstance(self.history, list) else [self.history]
        for column, history in enumerate(histories):
            shown = np.where(history > 0, history, np.nan)
            ax.plot(shown, marker="o", markevery=[-1], label=f"column {column}")
        if any((history > 0).any() for history in histories):
            ax.set_yscale("log")
        title = f"{self.method}, preconditioner: {self.preconditioner or 'none'}"
        ax.set(xlabel="iteration", ylabel="‖b − A x‖ / ‖b‖", title=title)
        ax.grid(visible=True, alpha=0.3)
        if 1 < len(histories) <= 10:
            ax.legend()
        return ax


class ConvergenceError(RuntimeError):
    """A solve did not meet its tolerance. `result` holds how far it got.

    Examples
    --------
    >>> import sparsekit as sk
    >>> try:
    ...     sk.solve(sk.from_dense([[1.0, 1.0], [1.0, 1.0]]), [1.0, 0.0])
    ... except sk.ConvergenceError as error:
    ...     print(error.result.converged)
    False
    """

    def __init__(self, result: Any) -> None:
        super().__init__(result)  # As the sole argument, it survives pickling and gives the text.
        self.result = result


def _describe(method: str, preconditioner: str | None) -> str:
    return f"{method} with {preconditioner}" if preconditioner else method


def _steps(count: int) -> str:
    return "1 iteration" if count == 1 else f"{count} iterations"
