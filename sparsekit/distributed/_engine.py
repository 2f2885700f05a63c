"""The solvers' engine on a distributed system.

Multigrid spans the ranks. Each rank applies any other preconditioner to its own block.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Final

import numpy as np

from sparsekit.kernels.arrays import Vectors
from sparsekit.kernels.interface import Backend
from sparsekit.solvers._auto.engine import Engine
from sparsekit.solvers._auto.policy import Stage, Strategy
from sparsekit.solvers._driver.run import Setup, within
from sparsekit.solvers._methods import GMRES, BiCGSTAB
from sparsekit.solvers._methods.diagonal import Diagonal
from sparsekit.solvers._scaling import scale_by
from sparsekit.solvers._systems.base import Action, System
from sparsekit.solvers.preconditioners import BY_NAME, Preconditioner

from ._backend import DistributedBackend
from ._multigrid import Multigrid
from ._system import DistributedSurvey, DistributedSystem

# The steps that a method without a preconditioner gets, once all the preconditioners have failed.
_LAST_HORIZON: Final = 3000


class DistributedEngine(Engine):
    """Every rank runs one, and all take the same turns, since all see the same sums."""

    system: DistributedSystem
    survey_type = DistributedSurvey
    can_leave_a_run = False  # The other ranks would not know of it, and would fall out of step.

    def for_values(self, system: Any, same_pattern: bool, keep_preconditioner: bool) -> Any:
        """`same_pattern` is about this rank's block, and need not hold on the others."""
        other = super().for_values(system, False, keep_preconditioner)
        other._is_stale = system.anywhere(other._is_stale)  # A rank with no rows has built none.
        if keep_preconditioner or system.dtype != self.system.dtype:
            return other
        same_everywhere = system.everywhere(same_pattern)
        for key, built in self._built.items():
            spans = isinstance(built, Multigrid)
            if same_everywhere if spans else same_pattern:
                with suppress(ValueError):  # It no longer suits; a solve that needs it will say so.
                    other._built[key] = built._for(system if spans else system.block)
        return other

    def _stages(self, strategy: Strategy) -> Iterator[Stage]:
        yield from super()._stages(strategy)
        # One process would have ended on factors of the whole.
        if (self.method, self.preconditioner) == ("auto", "auto"):
            reason = "a block may be singular where the whole is not"
            yield Stage(GMRES, None, reason, within(_LAST_HORIZON))
            yield Stage(BiCGSTAB, None, "it does not restart", within(_LAST_HORIZON))

    def _setup(self, stage: Stage, backend: Backend, dtype: np.dtype) -> Setup:
        """If any rank cannot set the stage up, all leave it."""
        if (stage, dtype) not in self._setups:
            try:
                with self.system.ranks.together(self.system.where):
                    super()._setup(stage, backend, dtype)
            except Exception:
                self._setups.pop((stage, dtype), None)
                raise
        return self._setups[stage, dtype]

    def _vectors_on(self, backend: Backend) -> Backend:
        return self.system.distributed_backend(backend)

    def _place(
        self, stage: Stage, backend: Backend, dtype: np.dtype
    ) -> Callable[[int], Action] | None:
        """Each block's preconditioner has its own scale, and is brought to that of the matrix."""
        if stage.preconditioner is None:
            return None
        system, vectors = self.system, self.system.distributed_backend(backend)
        power = system.on(backend, dtype).power
        if (hierarchy := self._hierarchy(stage)) is not None:
            cycle = hierarchy._on(backend, dtype).for_columns
            return lambda k: _BlockAction(vectors, cycle(k), lambda: 0)
        if isinstance(self.given, System):
            action = self.given.on(backend, dtype)
            # It learns its scale from its first product.
            return lambda _: _BlockAction(vectors, action, lambda: -action.power - power)
        for_columns, own_power = self._on_block(stage, backend, dtype)
        if stage.preconditioner != "jacobi":
            return lambda k: _BlockAction(vectors, for_columns(k), lambda: own_power - power)
        # As a Diagonal, it is folded into the methods' steps.
        entries = backend.fetch(for_columns(1).diagonal)[0].copy()
        diagonal = Diagonal(vectors, scale_by(entries, own_power - power), dtype)
        return lambda _: diagonal

    def _hierarchy(self, stage: Stage) -> Preconditioner | None:
        """The stage's preconditioner, if it spans the ranks. A single rank's block is the whole."""
        # A rank with no rows has only the name of what the others were given for their blocks.
        if self.system.anywhere(self.given is not None):
            return self.given if isinstance(self.given, Multigrid) else None
        if stage.preconditioner != Multigrid.name or self.system.ranks.size == 1:
            return None
        if (key := (stage.preconditioner, stage.options)) not in self._built:
            self._built[key] = Multigrid(self.system, **dict(stage.options))
        return self._built[key]

    def _on_block(
        self, stage: Stage, backend: Backend, dtype: np.dtype
    ) -> tuple[Callable[[int], Any], int]:
        if not self.system.rows:
            return lambda _: Diagonal(backend, np.zeros(0), dtype), 0
        key = stage.preconditioner, stage.options
        if self.given is None and key not in self._built:
            kind = BY_NAME[str(stage.preconditioner)]
            self._built[key] = kind(self.system.block, **dict(stage.options))
        built: Any = self._built[key] if self.given is None else self.given
        return built._on(backend, dtype)  # type: ignore[no-any-return]

    def _keeps_symmetry(self) -> bool:
        return self.system.everywhere(super()._keeps_symmetry())


class _BlockAction:
    """An action on each rank's own rows, times a power of two."""

    def __init__(
        self, backend: DistributedBackend, action: Action, power: Callable[[], int]
    ) -> None:
        self._backend, self._action, self._power = backend, action, power

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Any:
        part = self._action.apply(x, out, against)
        if power := self._power():
            self._backend.axpby(out, (2.0**power, out))
            part = None if part is None else part * 2.0**power
        return self._backend.sum(part)
