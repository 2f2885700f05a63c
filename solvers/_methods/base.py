"""What the Krylov methods have in common: their operators, their workspace and their shape."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from sparsekit.kernels.arrays import Array, Vectors
from sparsekit.kernels.interface import Backend, FusedSteps, Packed

from .._result import Status
from .._systems.base import Action, System
from .diagonal import Diagonal

Step: TypeAlias = Sequence[Sequence[Any]]
"""The arrays that one step yielded, on the host, each with an item for every right-hand side."""


class Context(NamedTuple):
    """What a method may look at as it is set up: the system on a device, and the options."""

    system: System
    backend: Backend
    A: Action
    M: Callable[[int], Action] | None
    dtype: np.dtype
    restart: int


class Krylov(ABC):
    """One run of a method on `A x = r` from `x = 0`, for k right-hand sides of norm near 1.

    A method has two halves. `steps` only launches work, and passes the scalars that outlive a step
    through `carry`, so that a device can run ahead or replay it. `read` makes sense of each step on
    the host, possibly some steps later. Steps beyond the answer do no harm, so none needs a
    stopping test.
    """

    name: ClassVar[str]
    needs_hermitian: ClassVar[bool] = False
    needs_positive_preconditioner: ClassVar[bool] = False
    stays_with_jacobi: ClassVar[bool] = False
    """Whether `"auto"` has no stronger preconditioner for it."""
    restarts: ClassVar[bool] = False
    """Whether it works in cycles, so that progress which has long stopped will not resume."""
    factors: ClassVar[bool] = False
    """Whether it takes a complete factorisation, and so no other preconditioner."""

    period = 2
    """After how many steps the launches repeat exactly, down to the vectors that they name."""

    def __init__(
        self,
        backend: Backend,
        A: Action,
        M: Action | None,
        r: Vectors,
        shape: tuple[int, int],
        dtype: np.dtype,
    ) -> None:
        self.backend, self.A, self.M, self.r = backend, A, M, r
        self.shape, self.dtype, self.eps = shape, dtype, float(np.finfo(dtype).eps)
        self.n = backend.whole_length(shape[1])
        self._workspace = [r]
        self.x = self.vectors()

    @classmethod
    def options(cls, context: Context) -> dict[str, Any]:
        """The keywords that each run is made with, found once. Raises if `A` does not suit."""
        return {}

    @abstractmethod
    def steps(self) -> Iterator[tuple[Array, ...]]:
        """Take one step after another, yielding new small arrays, each with k items."""

    def fuse(self, goal: float) -> FusedSteps | None:
        """The same steps, down to a residual of `goal`, if the device has a quicker form."""
        if not self.fusable:
            return None
        packed, diagonal = self.fusable
        return packed.fuse(self.name, self.x, self.r, diagonal, goal)

    @abstractmethod
    def read(self, step: Step, column: int) -> tuple[float, Status | None]:
        """A column's residual norm after `step`, and any reason to stop."""

    @property
    def patience(self) -> int:
        """How many steps without progress count as stagnation.

        In exact arithmetic all the progress can come at step n, and rounding delays it.
        """
        return 4 * self.n + 100

    def prepare(self, taken: int) -> int | None:
        """Do the host's part once `taken` steps are read; return how many may follow if limited."""
        return None

    def solution(self) -> Vectors:
        """The current iterate."""
        return self.x

    def retire(self, column: int) -> None:
        """Zero a finished column, which would otherwise decay into slow subnormal numbers."""
        for vectors in self._workspace:
            self.backend.clear(vectors, column)

    @property
    def fusable(self) -> tuple[Packed, Vectors | None] | None:
        """The packed matrix and the preconditioner's diagonal, if that is all there is to them."""
        packed: Packed | None = getattr(self.A, "packed", None)
        if packed is None or not isinstance(self.M, Diagonal | None):
            return None
        return packed, None if self.M is None else self.M.diagonal

    def vectors(self) -> Vectors:
        """New work vectors, all zero."""
        self._workspace.append(self.backend.zeros(*self.shape, self.dtype))
        return self._workspace[-1]

    def precondition(self, x: Vectors, out: Vectors) -> Vectors:
        """`M x`, in `out`, or just `x` if there is no preconditioner."""
        if self.M is None:
            return x
        self.M.apply(x, out)
        return out
