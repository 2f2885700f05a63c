"""Norms that cannot overflow, and scaling by powers of two, which changes no digit."""

import math
import sys
from typing import Any, TypeVar

import numpy as np
from scipy.linalg.blas import dnrm2, dznrm2

from sparsekit.solvers._rows import Rows, dtype_of, is_on_host, to_host

_Kind = TypeVar("_Kind", bound=Rows)


def norm(vector: Rows) -> float:
    """The 2-norm, in double precision. Unlike NumPy's, it wakes no BLAS threads to spin."""
    if not is_on_host(vector):
        torch = sys.modules["torch"]
        double = torch.promote_types(vector.dtype, torch.float64)
        size = float(torch.linalg.vector_norm(vector, dtype=double))
        # Torch squares without scaling, which is safe only in this range.
        return size if 1e-140 < size < math.inf else norm(to_host(vector))
    if not vector.size:
        return 0.0
    return float((dznrm2 if vector.dtype.kind == "c" else dnrm2)(vector))


def largest(array: Rows) -> float:
    """The largest real or imaginary part by size, or NaN if there is one, with no temporary."""
    parts = (array.real, array.imag) if dtype_of(array).kind == "c" else (array,)
    if 0 in array.shape:
        return 0.0
    extremes = [float(pick()) for part in parts for pick in (part.min, part.max)]
    return math.nan if any(map(math.isnan, extremes)) else max(map(abs, extremes))


def exponent(size: float) -> int:
    """The `e` for which `size / 2**e` lies in [0.5, 1), or 0 if there is none."""
    return math.frexp(size)[1]


def taming_exponent(size: float, dtype: np.dtype[Any]) -> int:
    """The power of two that brings `size` near 1, or 0 if its square is already safe in `dtype`."""
    return -exponent(size) if abs(exponent(size)) > np.finfo(dtype).maxexp // 8 else 0


def scale_by(array: _Kind, power: int) -> _Kind:
    """Multiply a floating-point array by `2**power` in place, and return it."""
    # In steps, since 2**power itself need not fit the type.
    most = np.finfo(dtype_of(array)).maxexp - 2
    while power:
        step = max(-most, min(power, most))
        array *= 2.0**step
        power -= step
    return array
