"""The options that the eigensolvers, `svds` and `lstsq` share, and their count of steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _arguments
from ._driver.progress import progress_bar


@dataclass
class Monitor:
    """The tolerance and the count of steps, which all the methods of one call share."""

    rtol: float
    maxiter: int
    show: Callable[[int, float], None] | None
    steps: int = 0

    def step(self, residual: float, count: int = 1) -> None:
        """Count steps, after which the worst relative residual is about this."""
        self.steps += count
        if self.show:
            self.show(self.steps, residual)

    @property
    def is_spent(self) -> bool:
        """Whether no step is left."""
        return self.steps >= self.maxiter


@contextmanager
def monitored(
    rtol: Any, maxiter: Any, progress: bool, dtype: np.dtype, steps: int
) -> Iterator[Monitor]:
    """Check a caller's options, for a problem of this type that may need so many `steps`."""
    rtol = _arguments.default_rtol(dtype) if rtol is None else _arguments.tolerance("rtol", rtol)
    maxiter = max(10_000, steps) if maxiter is None else _arguments.count("maxiter", maxiter, 1)
    with progress_bar(rtol) if progress else nullcontext() as show, np.errstate(all="ignore"):
        yield Monitor(rtol, maxiter, show)
