"""Runs of steps and cycles of GMRES, each in one launch and one read."""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np

from ...arrays import Array
from ...interface import FusedCycles, FusedSteps, Packed
from ..device import LogicalCore
from ..hardware import PARTITIONS
from ..vector.layout import PaddedVectors
from .layout import (
    MAX_ARNOLDI_STEPS,
    MAX_STEPS,
    SQUARES,
    STEP_LENGTH,
    TRIPS_PER_ROUND,
    WORKSPACES,
    Basis,
    Plan,
)

# The chip skips steps past the goal, so a long launch only delays the host's other verdicts.
_LONGEST_LAUNCH_SECONDS: Final = 1.0


class Problem(NamedTuple):
    """A matrix as the kernels take it, and a rough time for one product with one vector."""

    core: LogicalCore
    plan: Plan
    arrays: tuple[Array | None, ...]
    product_seconds: float

    def steps_per_launch(self, k: int, most: int) -> int:
        return int(np.clip(_LONGEST_LAUNCH_SECONDS / (k * self.product_seconds), 1, most))

    def controls(self, *values: float | np.floating) -> Array:
        return self.core.upload(np.array([values], np.float32))


class Run(FusedSteps):
    """CG, BiCGSTAB or MINRES, by `krylov_steps`."""

    def __init__(
        self,
        problem: Problem,
        method: str,
        x: PaddedVectors,
        r: PaddedVectors,
        diagonal: PaddedVectors | None,
        goal: float,
    ) -> None:
        self._problem, self._method, self._x = problem, method, x
        self._inputs = *problem.arrays, diagonal and diagonal.array, r.array
        self.steps_per_read = problem.steps_per_launch(r.k, MAX_STEPS)
        partitions = problem.core.lnc * PARTITIONS
        width = WORKSPACES[method].state_width(len(r.array) // partitions)
        self._state, self._has_started = problem.core.zeros(r.k * partitions, width), False
        # A little under the goal, so that rounding cannot stop the chip before the host agrees.
        self._goal = np.float32(0.99 * goal * goal)

    def run(self, count: int) -> list[list[Any]]:
        problem, core = self._problem, self._problem.core
        trips, singles = divmod(count, problem.plan.unroll)
        rounds = -(-trips // TRIPS_PER_ROUND)
        controls = problem.controls(self._goal, not self._has_started, rounds, trips, singles)
        x, self._state, history = core.launch(
            core.kernels.krylov.krylov_steps,
            *(*self._inputs, self._state, controls, problem.plan.key, self._method),
        )
        self._x.set(x)
        self._has_started = True
        reports = core.download(history).reshape(self._x.k, MAX_STEPS, -1)[:, :count]
        goes_on = (reports[:, :, SQUARES] > self._goal) & (reports[:, :, STEP_LENGTH] != 0)
        going = np.logical_and.accumulate(goes_on, axis=1)
        taken, fields = going.sum(axis=1).max() + 1, WORKSPACES[self._method].reported
        steps: list[list[Any]] = reports[:, :taken, :fields].transpose(1, 2, 0).tolist()
        return steps


class Cycles(FusedCycles[PaddedVectors]):
    """GMRES, by `gmres_cycle`."""

    def __init__(
        self, problem: Problem, b: PaddedVectors, diagonal: PaddedVectors | None, restart: int
    ) -> None:
        self._problem, self._restart, self._b = problem, restart, b
        self._inputs = *problem.arrays, diagonal and diagonal.array, b.array
        self.steps_per_read = problem.steps_per_launch(b.k, MAX_ARNOLDI_STEPS)
        partitions = problem.core.lnc * PARTITIONS
        depth = len(b.array) // partitions
        self._size = Basis.of(restart, depth).size
        self._state = problem.core.zeros(b.k * partitions, (self._size + 1) * depth)
        self._weights: np.ndarray = np.zeros((b.k, 0))
        self._begun: Callable[[list[float]], None] | None = None
        self._taken = 0

    def restart(self, weights: np.ndarray, begun: Callable[[list[float]], None]) -> None:
        self._weights, self._begun, self._taken = weights, begun, 0

    def run(self, count: int) -> list[list[Any]]:
        first, begun = self._taken, self._begun
        _, self._state, history = self._launch(self._weights, begun is not None, count)
        self._weights, self._begun, self._taken = self._weights[:, :0], None, first + count
        rows = self._problem.core.download(history).reshape(self._b.k, MAX_ARNOLDI_STEPS + 1, -1)
        if begun:
            begun(rows[:, 0, -1].tolist())
        return [
            [rows[:, at, : first + at].tolist(), rows[:, at, -1].tolist()]
            for at in range(1, count + 1)
        ]

    def solution(self, weights: np.ndarray) -> PaddedVectors:
        return PaddedVectors(self._b.n, self._launch(weights, False, 0)[0])

    def _launch(self, weights: np.ndarray, restarts: bool, count: int) -> Any:
        problem, core = self._problem, self._problem.core
        padded = np.zeros((self._b.k, self._size), np.float32)
        padded[:, : weights.shape[1]] = weights
        controls = problem.controls(restarts, self._taken, count)
        return core.launch(
            core.kernels.krylov.gmres_cycle,
            *(*self._inputs, self._state, core.upload(padded), controls),
            *(problem.plan.key, self._restart),
        )


class StreamedCG(FusedSteps):
    """For vectors too long for SBUF: a step is a product and one launch of `cg_step`."""

    steps_per_read = 8

    def __init__(
        self,
        core: LogicalCore,
        matrix: Packed[Array, PaddedVectors],
        x: PaddedVectors,
        r: PaddedVectors,
        diagonal: PaddedVectors | None,
    ) -> None:
        self._core, self._matrix, self._x, self._r = core, matrix, x, r
        self._diagonal = diagonal and diagonal.array
        self._p, self._q = (PaddedVectors(x.n, core.zeros(*x.array.shape)) for _ in range(2))
        self._scalars = core.zeros(1, 4)
        self._finish_step()  # With p = 0, this only sets the first direction.

    def run(self, count: int) -> list[list[Any]]:
        launched = []
        for _ in range(count):
            self._matrix.apply(self._p, self._q)
            self._finish_step()
            launched.append(self._scalars)
        return [self._core.download(scalars).T[:3].tolist() for scalars in launched]

    def _finish_step(self) -> None:
        vectors = self._x, self._r, self._p
        *arrays, self._scalars = self._core.launch(
            self._core.kernels.vector.cg_step,
            *(self._q.array, self._diagonal, *(each.array for each in vectors), self._scalars),
        )
        for each, array in zip(vectors, arrays, strict=True):
            each.set(array)
