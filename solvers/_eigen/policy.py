"""Which methods `eigsh` tries, by estimated cost. Each takes over if the one before it fails."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Final

import numpy as np

from sparsekit.kernels import get_backend

from .. import _arguments
from .._auto import costs
from .._auto.survey import Survey
from .._monitor import Monitor
from .._result import Status
from .._systems.base import Action, System
from ..preconditioners import Multigrid, Preconditioner
from .dense import Dense
from .driver import Method, Pairs, search
from .lanczos import Lanczos, basis_size, has_room
from .lobpcg import Lobpcg, block_size
from .pencil import Pencil
from .transforms import NUDGE, Regular, ShiftInvert, Shifts
from .wanted import Wanted

# Two vectors to a block are the fewest that show whether an eigenvalue is repeated.
_WIDTH: Final = 2
# A solve reads the factors once for a whole block.
_SOLVE_WIDTH: Final = 4
# LAPACK is quicker up to so many unknowns: than any iteration, and than one with inner solves.
_SMALL, _SMALL_WITHOUT_ENTRIES = 100, 3000
# Of the largest row to the slightest, up to which LAPACK resolves the small eigenvalues.
_MOST_CONTRAST: Final = 1e8
# A caller who names a device means it, so factors on the host must be this much quicker.
_LEAVING_FACTOR: Final = 10


class Policy:
    """The search for the `wanted` eigenpairs, with the caller's `preconditioner` if any."""

    def __init__(self, pencil: Pencil, wanted: Wanted, preconditioner: Any) -> None:
        self._pencil, self._wanted, self._space = pencil, wanted, pencil.space
        self._survey, self._preconditioner = Survey(pencil.system, None), preconditioner
        self._values = np.empty(0)
        """Those that the last method reached."""
        most = _SMALL_WITHOUT_ENTRIES if wanted.inverted and not pencil.has_entries else _SMALL
        n = len(pencil.with_mass)
        self.is_dense = n <= most or not has_room(n, wanted.k, _SOLVE_WIDTH)

    def solve(self, monitor: Monitor) -> tuple[Pairs, Status, str]:
        """The pairs, status and name of the first method whose outcome is final, or of the last."""
        pencil, wanted = self._pencil, self._wanted
        for method in self._dense_methods() if self.is_dense else self._methods():
            pairs, status = search(pencil, method, monitor)
            self._values = pairs.values
            if status is Status.CONVERGED and wanted.inverted and not method.wanted.inverted:
                # An end of the spectrum is nearest to sigma only if it stops short of that.
                beyond = pencil.sign * (wanted.sigma - pairs.values) > pencil.rounding * pairs.sizes
                status = Status.STAGNATED if beyond.any() else status
            if status is not Status.STAGNATED or monitor.is_spent:
                break
        return pairs, status, method.name

    def _dense_methods(self) -> Iterator[Method]:
        pencil = self._pencil
        # LAPACK's errors are in proportion to the largest eigenvalue, which may be a penalty's.
        # They could push a wanted value out of sight, while the others pass.
        may_hide = pencil.contrast > _MOST_CONTRAST and self._wanted.k < self._space.n
        for is_inverse in may_hide, not may_hide:
            if not is_inverse:
                yield Dense(self._space, pencil.A.apply, self._wanted)
            elif pencil.has_entries and (inverse := self._inverse()):
                yield Dense(self._space, inverse.apply, inverse.wanted, inverse, pencil.with_mass)

    def _methods(self) -> Iterator[Method]:
        pencil, wanted, sign = self._pencil, self._wanted, self._pencil.sign
        is_end = bool(sign) and wanted.is_end(sign)
        if is_end and (self._preconditioner is not None or pencil.has_entries):
            if lobpcg := self._lobpcg():
                yield lobpcg
        elif is_end and wanted.inverted:
            yield self._lanczos(Wanted(wanted.k, "SA" if sign > 0 else "LA"), np.inf)
        elif not wanted.inverted:
            patience = np.inf if wanted.which == "BE" else self._factor_seconds / self._step_seconds
            yield self._lanczos(wanted, max(patience, 100))
            if patience == np.inf:
                return
        if inverse := self._inverse():
            yield Lanczos(inverse, _SOLVE_WIDTH)
        if not wanted.inverted:
            yield self._lanczos(wanted, np.inf)

    def _lanczos(self, wanted: Wanted, patience: float) -> Lanczos:
        has_entries = self._pencil.has_entries and not self._pencil.mass
        work = self._survey.profile.entries if has_entries else np.inf
        return Lanczos(Regular(self._pencil, wanted, work), _WIDTH, patience)

    def _lobpcg(self) -> Lobpcg | None:
        """Unless shift-invert is cheaper."""
        pencil, k, patience = self._pencil, self._wanted.k, np.inf
        if self._preconditioner is None:
            profile, speeds = self._survey.profile, self._space.backend.speeds
            set_up, cycle, steps, *_ = costs.multigrid(
                profile, speeds, pencil.system.home.speeds, True
            )
            # About 40 passes over each vector of the block, and a cycle for those still active.
            vectors = 40 * profile.n * profile.value_bytes / speeds.bytes_per_second
            step = block_size(k) * (vectors + 0.6 * cycle)
            if self._factor_seconds < set_up + 2.5 * steps * step:
                return None
            patience = max(self._factor_seconds / step, 5 * steps)
        precondition = _Preconditioning(pencil, self._preconditioner)
        return Lobpcg(pencil, k, pencil.sign, precondition, patience)

    def _inverse(self) -> ShiftInvert | None:
        """About `sigma`, or about a point just beyond the wanted end if there is one such end."""
        pencil, wanted = self._pencil, self._wanted
        shifts = Shifts(pencil, self._factor_seconds < np.inf)
        if wanted.inverted:
            try:
                shifts.settle_near(wanted.sigma)
            except MemoryError:
                (shifts := Shifts(pencil, may_factor=False)).settle_near(wanted.sigma)
            return ShiftInvert(shifts, wanted._replace(sigma=shifts.shift), wanted.which)
        if self._factor_seconds == np.inf or not (start := self._edge()):
            return None
        with suppress(MemoryError):
            if shifts.settle_beyond(*start):
                return ShiftInvert(shifts, wanted, "LA" if start[1] < 0 else "SA")
        return None

    def _edge(self) -> tuple[float, float] | None:
        """A guess at the wanted end of the spectrum, and a step outwards from it."""
        pencil, wanted, values = self._pencil, self._wanted, self._values
        if pencil.sign and wanted.is_end(pencil.sign):
            return 0.0, -pencil.sign * NUDGE * pencil.least
        sides = np.unique(np.sign(values - wanted.sigma))
        if wanted.which == "BE" or not len(sides) or (wanted.which == "LM" and len(sides) > 1):
            return None
        is_high = wanted.which == "LA" or (wanted.which == "LM" and sides[0] > 0)
        step = 1e-6 * max(abs(values[0]), pencil.least)
        return values[0], step if is_high else -step

    @cached_property
    def _factor_seconds(self) -> float:
        """What shift-invert would take, with a second factorisation to count by."""
        if not self._pencil.has_entries:
            return np.inf
        cost, k = self._survey.factor_cost, self._wanted.k
        if not self._survey.has_room_for(cost.bytes):
            return np.inf
        steps = (3 * k + 10 * _SOLVE_WIDTH) / _SOLVE_WIDTH
        seconds = cost.seconds + cost.factor_seconds + 2 * steps * cost.solve_seconds
        leaving = 1 if self._space.backend is get_backend("cpu") else _LEAVING_FACTOR
        return leaving * (seconds + 2 * steps * self._step_seconds)

    @cached_property
    def _step_seconds(self) -> float:
        """One of Lanczos's: a product, and four passes over most of the basis."""
        if not self._pencil.has_entries:
            return 1.0
        profile, speeds = self._survey.profile, self._space.backend.speeds
        values = profile.entries + 3 * basis_size(self._wanted.k, _WIDTH) * profile.n
        return 50 * speeds.call_seconds + values * profile.value_bytes / speeds.bytes_per_second


class _Preconditioning:
    """The caller's preconditioner, or multigrid for a shift that leaves the pencil definite."""

    def __init__(self, pencil: Pencil, given: Preconditioner | System | None) -> None:
        self._pencil, self._is_given, self._shift = pencil, given is not None, 0.0
        self._use(self._multigrid() if given is None else given)

    def __call__(self, count: int, lowest: float) -> Action:
        if lowest < self._shift and not self._is_given:
            self._shift = 2 * lowest
            self._use(self._multigrid())
        return self._for_columns(count)

    def _use(self, M: Preconditioner | System) -> None:
        backend, dtype = self._pencil.space.backend, self._pencil.space.dtype
        if isinstance(M, System):
            self._for_columns = lru_cache(1)(lambda _: M.on(backend, dtype))
        else:
            self._for_columns = lru_cache(1)(M._on(backend, dtype).for_columns)

    def _multigrid(self) -> Multigrid:
        pencil, system = self._pencil, self._pencil.system
        if self._shift or system.diagonal is None or not system.diagonal.all():
            shift = pencil.sign * (self._shift or -(NUDGE**0.5) * pencil.least)
            system = _arguments.as_system("A", pencil.shifted(shift), pencil.space.backend)
        return Multigrid(system, single=True)
