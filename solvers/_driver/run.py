"""One run of a Krylov method on the device: from a true residual to a correction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Final, TypeAlias

import numpy as np

from sparsekit._core.dense import cast
from sparsekit.kernels.arrays import dtype_of
from sparsekit.kernels.interface import Backend

from .._methods.base import Krylov
from .._result import Status
from .._rows import Rows, beside, copy_of, is_on_host, to_host
from .._scaling import exponent, scale_by
from .._systems.base import Action, ScaledAction, System

LONGEST_TRIAL: Final = 3000
"""The steps in which any run shows its rate."""
# A rate says nothing of more than this many times the steps that it was seen over.
_FORESIGHT: Final = 100
# The rate of convergence is looked at once in so many steps.
_CHECKED_EVERY: Final = 10
# When so many steps gain less than a digit, it pays to ask whether there is a solution at all.
_SUSPICIOUS: Final = 100 * _CHECKED_EVERY
# A run this long may be chasing slow modes, and a copy of its iterate costs little beside it.
_LONG_RUN: Final = 50
# A run's own residual may drift from the true one, or be in another norm, so one may not do.
_MOST_ROUGH_RUNS: Final = 3

FINISHED: Final = Status.CONVERGED, Status.PRECISION_LIMIT
"""The ends of a run that has gone as far as it was asked to, or as its precision allows."""

Patience: TypeAlias = Callable[[int, float], bool]
"""Whether to leave a run, from the steps that it has taken and those that it seems to need."""

Observer: TypeAlias = Callable[[Callable[[], Rows]], None]
"""Called after each step with a function that forms the corrections so far, at some cost."""


@dataclass(frozen=True)
class Setup:
    """A method, with its operator and preconditioner on the device in the working type."""

    method: Callable[..., Krylov]
    backend: Backend
    dtype: np.dtype
    A: ScaledAction
    M: Callable[[int], Action] | None
    """Makes the preconditioner for k right-hand sides. A run has its own, with work vectors."""
    left: Callable[[Rows], Rows] | None = None
    """A preconditioner on the left, which `A` includes, to apply to the residuals before a run."""
    exact: Callable[[np.ndarray], np.ndarray] | None = None
    """Solves for rows on the host by the factors of `A`, which mostly leaves no run to be made."""


@dataclass
class Course:
    """One right-hand side's run: where it starts and should end, then how it went."""

    start: float
    goal: float
    limit: int
    patience: Patience | None = None
    """Tells when to give up, as `too_slow`."""
    is_hopeless: Callable[[], bool] | None = None
    """Tells whether there is no solution to find. It is asked only when progress is very slow."""
    watches_drift: bool = False
    drift: float = 0.0
    """If it is watched, how far the correction moved while a long run gained its last digit."""
    weight: float = 1.0
    """What `Setup.left` has multiplied the residual's norm by. The norms here are without it."""
    estimates: list[float] = field(default_factory=list)
    status: Status | None = None
    too_slow: bool = False
    to_come: float = 0.0
    """The steps that were left if it was `too_slow`, as far as those taken can tell."""


def within(horizon: float) -> Patience:
    """Leaves a run that has more than `horizon` steps to go, once it has had a third of those."""
    return partial(_is_beyond, horizon)


def _is_beyond(horizon: float, taken: int, to_come: float) -> bool:
    return to_come > horizon and taken >= min(horizon / 3, LONGEST_TRIAL)


def substitute(setup: Setup, residuals: Rows, courses: Sequence[Course]) -> Rows:
    """A `run` of one step, by `Setup.exact`, whose residual is left for the caller to find."""
    assert setup.exact is not None
    powers = [exponent(course.start) for course in courses]
    for row, power in zip(residuals, powers, strict=True):
        scale_by(row, -power)
    rows = beside(residuals, setup.exact(to_host(residuals)))
    for row, power, course in zip(rows, powers, courses, strict=True):
        scale_by(row, power)
        course.estimates, course.status = [0.0], Status.CONVERGED
    return rows


def solve_roughly(
    system: System, steps: int, patient: bool, setup: Setup, b: Rows, goal: float
) -> float:
    """The norm of an `x` that leaves of the vector `b` about `goal`. Infinite if none is found."""
    x, r = 0 * b, b
    for _ in range(_MOST_ROUGH_RUNS if goal else 0):
        course = Course(system.norm(r), goal, steps, within(steps))
        x = x + run(setup, system, copy_of(r)[None], [course], patient=patient)[0]
        if system.norm(r := system.residual(b[None], x[None])[0]) <= 2 * goal:
            return system.norm(x)
        if course.status not in FINISHED:
            break
    return math.inf if goal else 0.0


def run(
    setup: Setup,
    system: System,
    residuals: Rows,
    courses: Sequence[Course],
    observe: Observer | None = None,
    patient: bool = False,
) -> Rows:
    """Solve `A d = residuals` by the method's own estimate, and return `d` in the same type.

    `residuals` is used up. Each course gets its estimates and its status, which is not yet a
    verdict. A `patient` run goes on through stagnation and indefiniteness, as SciPy's solvers do.
    """
    if setup.left:
        residuals = setup.left(residuals)
        for course, row in zip(courses, residuals, strict=True):
            weight = system.norm(row) / course.start
            course.weight = weight if 0 < weight < math.inf else 1.0
    backend, outer_dtype = setup.backend, dtype_of(residuals)
    powers = [exponent(course.start * course.weight) for course in courses]
    for row, power in zip(residuals, powers, strict=True):
        scale_by(row, -power)
    stays = backend.has_true_residuals and not is_on_host(residuals)
    r = backend.adopt(cast(residuals if stays else to_host(residuals), setup.dtype))
    M = setup.M(len(courses)) if setup.M else None
    method = setup.method(backend, setup.A, M, r, residuals.shape, setup.dtype)
    watches = {j: _Watch(course, powers[j], method, patient) for j, course in enumerate(courses)}
    finished: dict[int, Rows] = {}
    earlier: dict[int, Rows] = {}

    def corrections(copy: bool = True) -> Rows:
        x = method.solution()
        rows = backend.columns(x).T if stays else beside(residuals, backend.fetch(x))
        rows = cast(rows, outer_dtype, copy)
        for j, row in enumerate(rows):
            scale_by(row, powers[j] + setup.A.power)
            if j in finished:
                row[:] = finished[j]
        return rows

    fused = method.fuse(min(watch.low_enough for watch in watches.values()))
    fused = fused or backend.replay(method.steps(), method.period)
    take, taken = fused.run if fused else partial(backend.run, method.steps()), 0
    pace, prepare, read = fused or backend, method.prepare, method.read
    while True:
        running = list(watches.items())
        nearest_limit = min(watch.course.limit for _, watch in running)
        stopped: list[int] = []
        # On a small system a step takes some 10 µs, so this loop keeps its calls few.
        while not stopped:
            count, most = 1 if observe else pace.steps_per_read, prepare(taken)
            if count > 1:
                count = min(count, nearest_limit - taken, most or count)
            taken += count
            for step in take(count):
                for j, watch in running:
                    if j not in stopped:
                        estimate, trouble = read(step, j)
                        if watch.see(estimate, trouble):
                            stopped.append(j)
            if observe:
                observe(corrections)
            if taken >= _LONG_RUN and (late := [j for j, watch in running if watch.is_late]):
                for j, row in zip(late, corrections()[late], strict=True):
                    earlier[j], courses[j].watches_drift = row, False
        rows = corrections(copy=len(stopped) < len(watches))
        for j in sorted(earlier.keys() & stopped):
            earlier[j] -= rows[j]
            courses[j].drift = system.norm(earlier.pop(j))
        if len(stopped) == len(watches):
            return rows
        for j in stopped:
            finished[j] = copy_of(rows[j])
            method.retire(j)
            del watches[j]


class _Watch:
    """Decides when one right-hand side's run is over."""

    def __init__(self, course: Course, power: int, method: Krylov, patient: bool) -> None:
        self.course, self._patient = course, patient
        self._best = start = math.ldexp(course.start * course.weight, -power)
        self._unit, self._records = course.start / start, [start]
        self._goal = start * course.goal / course.start
        # Outside this range the estimate says nothing about the true residual.
        self._least, self._most = start * method.eps / 2, start / method.eps
        self.low_enough = max(self._goal, self._least)
        is_endless = patient and not method.restarts
        self._patience = self._deadline = math.inf if is_endless else method.patience
        self._headway = 1 - 16 * method.eps if patient else 0.99
        self._milestone = start

    @property
    def is_late(self) -> bool:
        """Whether it is time to keep the correction that `Course.drift` starts from."""
        course = self.course
        return self._best <= 10 * self.low_enough and course.watches_drift and not course.status

    def see(self, estimate: float, trouble: Status | None) -> bool:
        """Record a step, and return whether it was the last."""
        course = self.course
        course.estimates.append(estimate * self._unit)
        steps = len(course.estimates)
        if estimate < self._headway * self._best:
            self._best, self._deadline = estimate, steps + self._patience
        is_plain = self.low_enough < estimate <= self._most and trouble is None
        if is_plain and steps % _CHECKED_EVERY and steps < course.limit and steps < self._deadline:
            return False
        course.status = self._ending(estimate, trouble, steps)
        return course.status is not None

    def _ending(self, estimate: float, trouble: Status | None, steps: int) -> Status | None:
        """Why the run ends here, if it does. Success outranks every other end."""
        course = self.course
        if estimate <= self._goal:
            return Status.CONVERGED
        if not estimate < math.inf:
            return Status.NON_FINITE
        if trouble and not (self._patient and trouble is Status.INDEFINITE):
            return trouble
        if estimate <= self._least:
            return Status.PRECISION_LIMIT
        if steps >= course.limit:
            return Status.ITERATION_LIMIT
        if steps >= self._deadline or estimate > self._most:
            return Status.STAGNATED
        if steps % _SUSPICIOUS == 0 and self._is_hopeless():
            return Status.STAGNATED
        if course.patience and steps % _CHECKED_EVERY == 0:
            to_come = self._steps_to_come(steps)
            if course.patience(steps, to_come):
                course.too_slow, course.to_come = True, min(to_come, _FORESIGHT * steps)
        return Status.STAGNATED if course.too_slow else None

    def _is_hopeless(self) -> bool:
        before, self._milestone, ask = self._milestone, self._best, self.course.is_hopeless
        return self._best > before / 10 and ask is not None and ask()

    def _steps_to_come(self, steps: int) -> float:
        """Judge by the best residual in the second half of the run: the first is often atypical."""
        self._records.append(self._best)
        earlier = self._records[(len(self._records) - 1) // 2]
        gained, wanted = math.log(earlier / self._best), math.log(self._best / self.low_enough)
        return wanted / gained * steps / 2 if gained else math.inf
