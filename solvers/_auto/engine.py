"""Carrying out a strategy: setting up each stage once, running it, and noting how it went."""

import copy
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Final

import numpy as np

from sparsekit.kernels import get_backend
from sparsekit.kernels.arrays import dtype_of
from sparsekit.kernels.interface import Backend

from .. import _methods
from .._arguments import as_preconditioner
from .._driver.refinement import Refinement
from .._driver.run import Setup
from .._methods.base import Context
from .._methods.diagonal import Diagonal
from .._methods.gmres import BasisMemoryError
from .._result import NOT_SET_UP, SEVERITY, Attempt, Status
from .._systems.base import Action, OnDemand, System
from ..preconditioners import BY_NAME, Preconditioner
from ..preconditioners._factored import Factorisation
from .equilibration import EQUILIBRATION, inverse_scales, with_rows_scaled
from .policy import Experience, Stage, Strategy
from .survey import Survey

METHODS: Final = ("auto", *_methods.BY_NAME)
"""The names that `solve` takes as its `method`."""
PRECONDITIONERS: Final = ("auto", *BY_NAME)
"""The names that `solve` takes as its `preconditioner`."""

_KINDS: Final[dict[str, type[Preconditioner]]] = {**BY_NAME, Factorisation.name: Factorisation}
_SUCCESSES: Final = Status.CONVERGED, Status.PRECISION_LIMIT


class Engine:
    """A system with the caller's choices, and whatever has been set up for it so far."""

    survey_type = Survey
    can_leave_a_run = True
    """Whether it can go on to the next stage when a run fails to start."""

    def __init__(
        self,
        system: System,
        backend: Backend,
        method: str,
        preconditioner: Any,
        restart: int,
        max_bytes: float | None,
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"method is {method!r}; expected one of {_listed(METHODS)}")
        self.system, self.backend = system, backend
        self.survey = self.survey_type(system, max_bytes)
        self.method, self.restart = method, restart
        self._named = _methods.BY_NAME.get(method)
        self.given: Preconditioner | System | None = None
        """The caller's own preconditioner, if it is not a name."""
        self.preconditioner = self._take_preconditioner(preconditioner)
        if self._named and self._named.factors:
            if self.preconditioner not in ("auto", None):
                raise ValueError(f"method {method!r} takes no preconditioner; leave that unset")
            Factorisation._check_device(backend)
        self._built: dict[Any, Preconditioner] = {}
        self._setups: dict[tuple[Stage, np.dtype], Setup] = {}
        self._experience, self._is_stale = Experience(), False
        self._locks: dict[int, threading.Lock] = {}

    @property
    def _lock(self) -> threading.Lock:
        """Held to set up. A forked child makes its own, since a lost thread may hold this one."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_setups": {}, "_locks": {}}

    def for_values(self, system: System, same_pattern: bool, keep_preconditioner: bool) -> "Engine":
        """An engine for other values, which starts where this one succeeded if that still suits."""
        other = copy.copy(self)
        other.system, other._built = system, {}
        other.survey = self.survey_type(system, self.survey.max_bytes)
        for key, built in self._built.copy().items():
            if built.dtype.kind == "c" and system.dtype.kind != "c":
                continue
            if keep_preconditioner:
                other._built[key] = built
            # Factors are made only if they are still the cheapest.
            elif same_pattern and key[0] != Factorisation.name:
                with suppress(ValueError):  # It no longer suits; a solve that needs it will say so.
                    other._built[key] = built._for(system)
        other._is_stale = keep_preconditioner and bool(other._built)
        if same_pattern:
            other.survey.analysis = self.survey.analysis
        is_alike = same_pattern or keep_preconditioner
        other._experience = (
            self._experience.for_values(keep_preconditioner) if is_alike else Experience()
        )
        return other

    def borrow_transposed(self, other: "Engine", conjugate: bool) -> None:
        """Start with the factors that `other` has made, of this matrix's (conjugate) transpose."""
        for key, built in other._built.copy().items():
            if isinstance(built, Factorisation):
                self._built[key] = built.for_transpose(self.system, conjugate)
                self._experience, self._is_stale = other._experience, other._is_stale

    def solve(self, work: Refinement) -> list[Attempt]:
        """Give every column a status, and return what was tried."""
        attempts: list[Attempt] = []
        strategy = Strategy(
            self.survey, self.backend, work.limits.maxiter, len(work.columns), self._experience
        )
        for stage in self._stages(strategy):
            if attempts:
                work.reopen(after_factors=_methods.BY_NAME[attempts[-1].method].factors)
            if attempts or stage != self._experience.ready:
                self._forget_all_but(stage)
            start, backend = time.perf_counter(), self._backend_for(stage)
            names = stage.method.name, stage.preconditioner, backend.name, stage.reason
            steps, outcome = self._attempt(stage, backend, work, strategy)
            attempts.append(Attempt(*names, steps, outcome, time.perf_counter() - start))
            if not work.failed:
                if all(column.status in _SUCCESSES for column in work.columns):
                    self._experience = strategy.experience
                break
            if self._is_stale:  # It is the earlier values' preconditioner that has failed.
                with self._lock:
                    self._built, self._setups = {}, {}
                    self._experience, self._is_stale = Experience(), False
                work.reopen(after_factors=False)
                return attempts + self.solve(work)
        return attempts

    def _stages(self, strategy: Strategy) -> Iterator[Stage]:
        return strategy.stages(self._named, self.preconditioner, self._keeps_symmetry)

    def _attempt(
        self, stage: Stage, backend: Backend, work: Refinement, strategy: Strategy
    ) -> tuple[int, str]:
        """Set a stage up and run it. Returns the steps and the outcome of the worst column."""
        if not (columns := work.unsolved):
            return 0, "not needed"
        before = [column.iterations for column in columns]
        try:
            with self._lock:
                setup = self._setup(stage, backend, backend.working_dtype(dtype_of(work.x)))
        except (ValueError, MemoryError) as error:
            is_only_stage = self._named and (self._named.factors or self._named.stays_with_jacobi)
            if self.preconditioner != "auto" or is_only_stage:
                raise
            return 0, _skip(stage, work, strategy, error)
        is_trial = stage.preconditioner == "jacobi" and not any(before)
        try:
            work.improve(setup, stage.patience, trial=is_trial)
        except BasisMemoryError as error:
            if self._named or not self.can_leave_a_run:
                raise
            return 0, _skip(stage, work, strategy, error)
        worst = max(range(len(columns)), key=lambda i: SEVERITY[columns[i].outcome])
        column, steps = columns[worst], columns[worst].iterations - before[worst]
        strategy.record(stage, column.status, steps + column.to_come, column.too_slow)
        return steps, "too slow" if column.too_slow else str(column.status)

    def _backend_for(self, stage: Stage) -> Backend:
        kind = _KINDS.get(_preconditioner_of(stage) or "")
        return get_backend("cpu") if kind and kind.host_only else self.backend

    def _setup(self, stage: Stage, backend: Backend, dtype: np.dtype) -> Setup:
        if (setup := self._setups.get((stage, dtype))) is None:
            system, vectors = self.system, self._vectors_on(backend)
            place = self._place_scaling if stage.preconditioner == EQUILIBRATION else self._place
            M = place(stage, backend, dtype)
            # Factors seldom need a product beyond the true residual's, which takes no packing.
            is_direct = stage.method.factors
            A = OnDemand(system, backend, dtype) if is_direct else system.on(backend, dtype)
            options = stage.method.options(Context(system, vectors, A, M, dtype, self.restart))
            setup = Setup(partial(stage.method, **options), vectors, dtype, A, M)
            if not stage.method.needs_hermitian:
                setup = with_rows_scaled(setup, system)
            built = self._built.get((Factorisation.name, stage.options))
            if is_direct and isinstance(built, Factorisation) and not self._is_stale:
                setup = replace(setup, exact=built.exact_solver())
            self._setups[stage, dtype] = setup
            system.trim()
        return setup

    def _vectors_on(self, backend: Backend) -> Backend:
        """What takes the vector steps, for a matrix on `backend`."""
        return backend

    def _place_scaling(
        self, stage: Stage, backend: Backend, dtype: np.dtype
    ) -> Callable[[int], Action] | None:
        scaling = Diagonal(self._vectors_on(backend), inverse_scales(self.system), dtype)
        return lambda _: scaling

    def _place(
        self, stage: Stage, backend: Backend, dtype: np.dtype
    ) -> Callable[[int], Action] | None:
        """The stage's preconditioner on the device, as `Setup.M`."""
        if isinstance(self.given, System):
            action = self.given.on(backend, dtype)
            return lambda _: action
        if self.given is not None:
            return self.given._on(backend, dtype).for_columns
        if (name := _preconditioner_of(stage)) is None:
            return None
        if (built := self._built.get((name, stage.options))) is None:
            options = dict(stage.options)
            if stage.method.factors and self.system.has_entries:
                self.survey.analyse()
                options |= {"analysis": self.survey.analysis, "max_bytes": self.survey.max_bytes}
            built = self._built[name, stage.options] = _KINDS[name](self.system, **options)
            if isinstance(built, Factorisation):  # New values may have needed a new analysis.
                self.survey.analysis = built.analysis
        return built._on(backend, dtype).for_columns

    def _forget_all_but(self, stage: Stage) -> None:
        """Free what the stages that failed have built, before the next one builds its own."""
        key = _preconditioner_of(stage), stage.options
        with self._lock:
            self._built = {key: self._built[key]} if key in self._built else {}
            self._setups = {key: setup for key, setup in self._setups.items() if key[0] == stage}

    def _take_preconditioner(self, given: Any) -> str | None:
        if isinstance(given, Preconditioner):
            as_preconditioner("preconditioner", given, self.system)
            given._check_device(self.backend)
            self.given = given
            return given.name
        if given is not None and not isinstance(given, str):
            self.given = as_preconditioner("preconditioner", given, self.system)
            return "custom"
        if given is not None and given not in PRECONDITIONERS:
            raise ValueError(
                f"preconditioner is {given!r}; expected one of {_listed(PRECONDITIONERS)}, None, "
                "or a linear operator"
            )
        if given in BY_NAME:
            BY_NAME[given]._check_device(self.backend)
        return None if given is None else str(given)

    def _keeps_symmetry(self) -> bool:
        if isinstance(self.given, System):
            return self.given.is_hermitian()
        return BY_NAME.get(self.preconditioner or "", Preconditioner).keeps_symmetry


def _skip(stage: Stage, work: Refinement, strategy: Strategy, error: Exception) -> str:
    """Leave the unsolved columns to the next stage, and return the outcome of this one."""
    is_short_of_memory = isinstance(error, MemoryError)
    strategy.record_no_set_up(stage, is_short_of_memory)
    for column in work.unsolved:
        column.status = Status.OUT_OF_MEMORY if is_short_of_memory else Status.BREAKDOWN
    return f"{NOT_SET_UP} ({error})"


def _preconditioner_of(stage: Stage) -> str | None:
    return Factorisation.name if stage.method.factors else stage.preconditioner


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names))
