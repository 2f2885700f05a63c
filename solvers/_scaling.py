"""Norms that cannot overflow, and scaling by powers of two, which changes no digit."""

import math
import sys
from typing import Final, TypeVar

import numpy as np
from scipy.linalg.blas import dnrm2, dznrm2

from sparsekit.kernels.arrays import as_tensor, dtype_of
from sparsekit.kernels.host import survey

from ._rows import Rows, is_on_host

_Kind = TypeVar("_Kind", np.ndarray, Rows, float)
# Two to this power, and its reciprocal, are normal numbers even in single precision.
_SAFE_POWER: Final = 126


def norm(vector: Rows) -> float:
    """The 2-norm, in double precision. Unlike NumPy's, it wakes no BLAS threads to spin."""
    if not is_on_host(vector):
        torch = sys.modules["torch"]
        double = torch.promote_types(vector.dtype, torch.float64)
        size = float(torch.linalg.vector_norm(vector, dtype=double))
        if is_safe_norm(size) or not 0 < (most := largest(vector)) < math.inf:
            return size
        power = exponent(most)
        scaled = scale_by(as_tensor(vector).to(double, copy=True), -power)
        return scale_by(float(torch.linalg.vector_norm(scaled)), power)
    if not vector.size:
        return 0.0
    is_large = survey.is_large(vector) and vector.dtype.char in "dD"
    if is_large and is_safe_norm(size := math.sqrt(survey.squared_norm(vector))):
        return size
    return float((dznrm2 if vector.dtype.kind == "c" else dnrm2)(vector))


def is_safe_norm(size: float) -> bool:
    """Whether squaring without scaling can have given this norm right."""
    return 1e-140 < size < math.inf


def largest(array: Rows) -> float:
    """The largest real or imaginary part by size, or NaN if there is one, with no temporary."""
    if 0 in array.shape:
        return 0.0
    if is_on_host(array) and survey.is_large(array):
        return survey.extremes(array)[1]
    if dtype_of(array).kind == "c":
        return float(np.maximum(largest(array.real), largest(array.imag)))
    return max(float(array.max()), -float(array.min()))  # A NaN makes both NaN.


def exponent(size: float) -> int:
    """The `e` for which `size / 2**e` lies in [0.5, 1), or 0 if there is none."""
    return math.frexp(size)[1]


def taming_exponent(size: float, dtype: np.dtype) -> int:
    """The power of two that brings `size` near 1, or 0 if its square is already safe in `dtype`."""
    power = -exponent(size)
    return power if abs(power) > np.finfo(dtype).maxexp // 8 else 0


def rounding_for(asymmetry: float) -> float:
    """The relative error that is fair for a long computation in double precision.

    Entries or products that were rounded to less show by the relative `asymmetry` of `uᴴ A v`.
    """
    return max(1000 * sys.float_info.epsilon, 30 * asymmetry)


def scale_by(array: _Kind, power: int) -> _Kind:
    """Multiply a floating-point array by `2**power` in place, and return it."""
    # In steps, since 2**power itself need not fit the type.
    while power:
        step = max(-_SAFE_POWER, min(power, _SAFE_POWER))
        array *= 2.0**step
        power -= step
    return array
