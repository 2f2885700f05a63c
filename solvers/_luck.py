"""Telling a residual that meets the tolerance from one that rounding errors happen to cancel.

Far along a null vector, `A x` is all rounding error, and in a small system that can equal `b`.
"""

import math
import sys
from typing import Final

from sparsekit.solvers._rows import Rows, cast, dtype_of, is_double
from sparsekit.solvers._system import System

# It was luck if other rounding errors give a residual this many times the tolerance.
_LUCK: Final = 100
# For that purpose, no tolerance is finer than this part of `b`.
_FINEST: Final = 1e-8


def hidden_residual(
    system: System, b: Rows, x: Rows, largest_of_x: float, b_norm: float, target: float
) -> float | None:
    """For a vector `x` that seems to meet the `target`, its truer residual if that was luck."""
    doubt = _LUCK * max(target, _FINEST * b_norm)
    blur = sys.float_info.epsilon * system.largest_entry * largest_of_x * math.sqrt(system.n)
    if not (is_double(x) and system.anywhere(blur > doubt)):
        return None
    size = system.norm(rescaled_residual(system, b, x))
    return size if size > doubt else None


def rescaled_residual(system: System, b: Rows, x: Rows) -> Rows:
    """The residual of a vector in double precision, with other rounding errors than usual."""
    factor = math.sqrt(0.5)
    return system.residual(factor * cast(b, dtype_of(x))[None], factor * x[None])[0] / factor
