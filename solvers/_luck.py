"""Telling a residual that meets the tolerance from one that rounding errors happen to cancel.

Far along a null vector, `A x` is all rounding error, and in a small system that can equal `b`.
"""

import math
import sys
from typing import Final

import numpy as np

from sparsekit.solvers._rows import Rows, beside, cast, dtype_of, is_double, to_host
from sparsekit.solvers._system import System

_EPS: Final = sys.float_info.epsilon
# Below this part of `b`, the plain residual stands, since that is the one which a caller checks.
_NEGLIGIBLE: Final = 1e-6
# Scaling `x` and `b` by this changes every rounding error, and takes `b` off the grid of `A x`.
_FACTOR: Final = math.sqrt(0.5)


def hidden_residual(
    system: System, b: Rows, x: Rows, largest_of_x: float, b_norm: float, target: float
) -> float | None:
    """For a vector `x` that seems to meet the `target`, its truer residual if that was luck."""
    doubt = max(2 * target, _NEGLIGIBLE * b_norm)
    blur = _EPS * system.largest_entry * largest_of_x * math.sqrt(system.n)
    if not (is_double(x) and system.anywhere(blur > doubt)):
        return None
    # That bound is far too high where a few rows are huge.
    if system.has_entries and _EPS * system.norm(system.magnitudes(to_host(x))) <= doubt:
        return None
    size = system.norm(careful_residual(system, b, x))
    return size if size > doubt else None


def careful_residual(system: System, b: Rows, x: Rows) -> Rows:
    """The residual of a vector, rescaled, and in extended precision where that can be had."""
    if (matrix := system.entries()) is None:
        scaled = _FACTOR * cast(b, dtype_of(x))[None], _FACTOR * x[None]
        return system.residual(*scaled)[0] / _FACTOR
    factor = np.full(1, _FACTOR, np.longdouble)
    residual = (factor * to_host(b) - matrix @ (factor * to_host(x))) / factor
    return beside(x, residual.astype(dtype_of(x)))
