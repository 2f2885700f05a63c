"""Which method and preconditioner `"auto"` takes: the cheapest row of a table, by estimated cost.

A stage is left once its rate of convergence says that another would finish sooner. The next starts
from its iterate.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Final

from sparsekit.kernels import get_backend
from sparsekit.kernels.interface import Backend

from .._driver.run import LONGEST_TRIAL, Patience, within
from .._methods import CG, GMRES, MINRES, BiCGSTAB, Direct, Krylov
from .._result import Status
from . import costs
from .costs import Cost
from .equilibration import ALIKE, EQUILIBRATION
from .survey import Survey

# A stage shows its rate for at least one part in so many of what its rival would cost.
_TRIAL: Final = 12
# What is set up and known to work gives way only to what promises to take half as long.
_LOYALTY: Final = 0.5
# A caller who names a device means it. The host is only for what proves this much quicker there,
# and is never cheaper than so many steps.
_LEAVING_FACTOR, _LEAVING_STEPS = 10, 3000

_FINE_ILU: Final = (("drop_tol", 1e-7), ("fill_factor", 30))
_ABSOLUTE: Final = (("absolute", True),)
_SINGLE: Final = (("single", True),)


@dataclass(frozen=True)
class Stage:
    """A method and a preconditioner, with the options that build the latter."""

    method: type[Krylov]
    preconditioner: str | None
    reason: str = field(compare=False)
    patience: Patience | None = field(default=None, compare=False)
    options: tuple[tuple[str, Any], ...] = ()


_FACTORS: Final = Stage(Direct, None, "the factors cost least", within(30))
_SHIFTED_FACTORS: Final = replace(
    _FACTORS, reason="A may be singular, so with a slight shift", options=(("singular", True),)
)


@dataclass
class Experience:
    """What a Solver's successful solves have shown."""

    steps: dict[Stage, float] = field(default_factory=dict)
    """How many a stage took or would have taken; infinity if it failed."""
    is_indefinite: bool = False
    columns: int = 0
    """The right-hand sides solved for with today's set-up. As many more are expected."""
    ready: Stage | None = None
    """The last to succeed, if it is still set up."""

    def for_values(self, keeps_preconditioner: bool) -> "Experience":
        """What still holds for other values on the same pattern. Only factors wait to be made."""
        steps = {stage: steps for stage, steps in self.steps.items() if steps < math.inf}
        if keeps_preconditioner:
            return replace(self, steps=steps)
        ready = self.ready if self.ready and not self.ready.method.factors else None
        return Experience(steps, self.is_indefinite, ready=ready)


class Strategy:
    """The stages of one solve. `record` each one's outcome before asking for the next."""

    def __init__(
        self,
        survey: Survey,
        backend: Backend,
        maxiter: int,
        columns: int,
        experience: Experience,
    ) -> None:
        self._survey, self._backend = survey, backend
        self._give_up, self._on_host = within(max(maxiter, 5000)), backend is get_backend("cpu")
        self.experience = replace(
            experience, steps=dict(experience.steps), columns=experience.columns + columns
        )
        self._failed = {stage for stage, steps in experience.steps.items() if steps == math.inf}
        self._slow: set[Stage] = set()
        self._no_room = False
        self._gave_up = False
        """Whether the last run was left for its own rate, and not for a rival that may yet fail."""

    def record(self, stage: Stage, status: Status | None, steps: float, too_slow: bool) -> None:
        """`steps` are those that it took, and those that it had to go if it was `too_slow`."""
        stage = replace(stage, patience=None)  # It refers to this strategy, which must not be kept.
        self.experience.is_indefinite |= status is Status.INDEFINITE
        succeeded = status in (Status.CONVERGED, Status.PRECISION_LIMIT)
        may_return = (
            too_slow and not stage.method.factors and not (self._gave_up and stage in self._slow)
        )
        (self._slow if may_return else self._failed).add(stage)
        self.experience.ready = stage if succeeded else None
        self.experience.steps[stage] = steps if succeeded or may_return else math.inf

    def record_no_set_up(self, stage: Stage, for_lack_of_memory: bool) -> None:
        self._failed.add(stage)
        self._no_room |= for_lack_of_memory and stage.method.factors

    def stages(
        self, method: type[Krylov] | None, preconditioner: str | None, symmetric: Callable[[], bool]
    ) -> Iterator[Stage]:
        """No `method` means any. `symmetric` tells whether the caller's preconditioner suits CG."""
        survey, scaled = self._survey, []
        if method and method.factors:
            fixed = [replace(_FACTORS, reason="asked for"), _SHIFTED_FACTORS]
        elif preconditioner != "auto":
            fixed = self._methods(method, preconditioner, symmetric)
        elif not self._has_choice(method):
            fixed = self._methods(method, survey.diagonal_scaling, lambda: True)
            if survey.diagonal_scaling is None:  # Scales from products are rough: a last resort.
                fixed += (scaled := self._methods(method, EQUILIBRATION, lambda: True))
        else:
            yield from self._by_cost(method)
            return
        # What failed in an earlier solve comes last.
        for stage in sorted(fixed, key=lambda stage: self.experience.steps.get(stage) == math.inf):
            if not self._no_room and (stage not in scaled or survey.system.contrast > ALIKE):
                yield stage

    def _has_choice(self, method: type[Krylov] | None) -> bool:
        survey = self._survey
        if not (survey.system.has_entries and survey.n):
            return False
        return method is None or not (
            method.stays_with_jacobi or (method.needs_hermitian and not survey.may_be_definite)
        )

    def _methods(
        self, method: type[Krylov] | None, preconditioner: str | None, symmetric: Callable[[], bool]
    ) -> list[Stage]:
        survey = self._survey
        if method:
            reasons = {method: "asked for"}
        elif survey.hermitian and symmetric():
            reasons = (
                {CG: "Hermitian, and the diagonal has one sign"} if survey.may_be_definite else {}
            )
            reasons |= {MINRES: "Hermitian", GMRES: "it takes any matrix"}
        else:
            reasons = {
                GMRES: "A or the preconditioner is not Hermitian",
                BiCGSTAB: "it does not restart",
            }
        return [_stage(method, preconditioner, reason) for method, reason in reasons.items()]

    # The choice by cost

    @property
    def _may_be_singular(self) -> bool:
        return _FACTORS in self._failed and not self._no_room

    def _table(self, method: type[Krylov] | None) -> Iterator[tuple[Stage, Cost]]:
        """The iterative stages that suit the matrix, as far as it is known by now."""
        survey, profile = self._survey, self._survey.profile
        speeds, home, host = map(
            survey.speeds, (self._backend, survey.system.home, get_backend("cpu"))
        )
        definite = survey.may_be_definite and not self.experience.is_indefinite
        if method and method.needs_hermitian and not definite:
            return
        plain = method or (CG if definite else MINRES if survey.hermitian else BiCGSTAB)
        general, symmetric = method or GMRES, method or CG
        has_diagonal = survey.diagonal_scaling == "jacobi"
        scaled = _stage(plain, survey.diagonal_scaling, "it needs no set-up")
        jacobi = costs.jacobi(profile, speeds, survey.has_one_sign)
        yield scaled, jacobi
        if self._may_be_singular:  # No preconditioner mends singularity.
            return

        def incomplete(fill: int) -> Cost:
            steps = self.experience.steps.get(scaled, jacobi.steps)
            indefinite = survey.hermitian and not definite
            return self._from_host(costs.incomplete(profile, host, fill, steps, indefinite))

        if definite or (has_diagonal and not survey.hermitian):
            stage = _stage(symmetric if definite else general, "amg", "a few steps for any mesh")
            yield stage, costs.multigrid(profile, speeds, home, definite)
        if survey.may_be_saddle_point:
            outer = method or (MINRES if survey.hermitian else GMRES)
            stage = _stage(outer, "saddle_point", "the diagonal shows constraints")
            yield stage, costs.saddle_point(profile, speeds, home, survey.hermitian)
        if definite and symmetric.needs_hermitian:
            yield _stage(symmetric, "ic", "definite"), incomplete(1)
            return
        if has_diagonal:
            yield _stage(general, "ilu0", "the diagonal has no zero"), incomplete(1)
        for fill, options in (10, ()), (30, _FINE_ILU):
            nbytes = 1.5 * fill * profile.share * profile.entries * profile.value_bytes
            if survey.has_room_for(nbytes):
                reason = "it pivots, and keeps the large fill"
                yield Stage(general, "ilu", reason, options=options), incomplete(fill)

    def _by_cost(self, method: type[Krylov] | None) -> Iterator[Stage]:
        if method is None and self._needs_no_table():
            yield _FACTORS
        while True:
            options = self._options(method)
            if self._may_be_singular and _SHIFTED_FACTORS not in self._failed:
                yield _SHIFTED_FACTORS
                continue
            likely = {stage: self._seconds(cost) for stage, cost in options.items()}
            low = {stage: likely[stage] * cost.low for stage, cost in options.items()}
            # Factors cannot be left halfway, so what may yet beat them has its trial first.
            is_beaten = not method and self._factors_cost_under(_least(likely), analyse=False)
            stage = min(options, key=(low if is_beaten else likely).__getitem__, default=None)
            if is_beaten and self._factors_cost_under(_least(low), analyse=True):
                yield _FACTORS
            elif stage is None:
                if self._may_be_singular:
                    yield Stage(GMRES, None, "it takes a singular matrix", within(1000))
                return
            else:
                step = options.pop(stage).step
                if stage in self._slow:  # The quickest of the slow ones takes the others' place.
                    self._failed |= self._slow - {stage}
                    options = {s: cost for s, cost in options.items() if s not in self._slow}
                # A plateau must not lead to a stage that only a hopeful guess speaks for.
                rival = _least({s: likely[s] * cost.high for s, cost in options.items()})
                patience = partial(self._is_too_slow, step, rival, method is None)
                yield replace(stage, patience=patience)

    def _needs_no_table(self) -> bool:
        """Whether factors cost less than any iteration can, so that pricing those is a waste."""
        is_open = self._on_host and self.experience.steps.keys() <= {_FACTORS} - self._failed
        return is_open and self._survey.is_factored_within(costs.OVERHEAD_SECONDS)

    def _options(self, method: type[Krylov] | None) -> dict[Stage, Cost]:
        """The table, less what has failed, and corrected by experience."""
        options, experience = {}, self.experience
        for stage, cost in self._table(method):
            if stage == experience.ready:
                cost = cost._replace(set_up=0.0, step=_LOYALTY * cost.step)
            if stage in experience.steps or experience.ready:
                cost = cost._replace(steps=experience.steps.get(stage, cost.steps), low=1)
            if stage not in self._failed:
                options[stage] = cost
        return options

    def _seconds(self, cost: Cost) -> float:
        return cost.seconds(self.experience.columns)

    def _is_too_slow(
        self, step: float, rival: float, may_factor: bool, taken: int, to_come: float
    ) -> bool:
        seconds = step * min(to_come, _TRIAL * taken)
        self._gave_up = False
        if rival < seconds or (may_factor and self._factors_cost_under(seconds, analyse=False)):
            return True
        give_up = within(LONGEST_TRIAL) if self._may_be_singular else self._give_up
        self._gave_up = give_up(taken, to_come)
        return self._gave_up

    def _factors_cost_under(self, seconds: float, analyse: bool) -> bool:
        """By ever sharper and dearer estimates, each made only if the last one leaves hope."""
        survey = self._survey
        if _FACTORS in self._failed or not survey.may_factor:
            return False
        if self.experience.ready == _FACTORS:
            return True
        steps = self.experience.steps.get(_FACTORS, 1.5)

        def is_under(set_up: float, solve: float = 0.0) -> bool:
            cost = self._from_host(Cost(set_up, solve, steps))
            return seconds == math.inf or self._seconds(cost) < seconds

        if not (survey.analysis or is_under(costs.least_factor_seconds(survey.profile))):
            return False
        for is_sharp in False, True:
            if is_sharp and analyse and not survey.analyse():
                self.record_no_set_up(_FACTORS, for_lack_of_memory=True)
                return False
            cost = survey.factor_cost
            fits = survey.has_room_for(cost.bytes / (1 if survey.analysis else 3))
            if not (fits and is_under(cost.seconds - cost.solve_seconds, cost.solve_seconds)):
                return False
        return True

    def _from_host(self, cost: Cost) -> Cost:
        """What a stage on the host counts as."""
        if self._on_host:
            return cost
        set_up = _LEAVING_FACTOR * cost.set_up + self._leaving_seconds * self.experience.columns
        return cost._replace(set_up=set_up, step=_LEAVING_FACTOR * cost.step)

    @cached_property
    def _leaving_seconds(self) -> float:
        speeds = self._survey.speeds(self._backend)
        jacobi = costs.jacobi(self._survey.profile, speeds, one_sign=True)
        return jacobi.set_up + max(jacobi.steps, _LEAVING_STEPS) * jacobi.step


def _least(seconds: dict[Stage, float]) -> float:
    return min(seconds.values(), default=math.inf)


def _stage(method: type[Krylov], preconditioner: str | None, reason: str) -> Stage:
    if preconditioner == "jacobi" and method.needs_positive_preconditioner:
        return Stage(method, preconditioner, reason, options=_ABSOLUTE)
    is_single = preconditioner in ("amg", "saddle_point")
    return Stage(method, preconditioner, reason, options=_SINGLE if is_single else ())
