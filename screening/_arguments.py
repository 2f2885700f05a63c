"""Checks of the arguments that several of the public functions take."""

import math
import numbers

import numpy as np
from numpy.typing import NDArray

from sparsekit._core.dense import as_array
from sparsekit.kernels.indexing import offsets_of


def non_negative(name: str, value: object, expected: str = "a number >= 0, such as 1e-10") -> float:
    """`value` as a finite float that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected {expected}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} is {value}; expected {expected}")
    return float(value)


def count(name: str, value: object) -> int:
    """`value` as an integer of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected a positive integer")
    if int(value) < 1:
        raise ValueError(f"{name} is {value}; expected a positive integer")
    return int(value)


def budget_in_bytes(max_memory: object) -> float:
    """A `max_memory` in MB as bytes. None sets no limit."""
    if max_memory is None or (isinstance(max_memory, float) and max_memory == math.inf):
        return math.inf
    return 1e6 * non_negative("max_memory", max_memory, "a number of MB >= 0, or None")


def finite(name: str, value: object) -> np.ndarray:
    """`value` as an array without NaN or infinity, which would defeat every comparison."""
    array = as_array(name, value)
    if not np.isfinite(array).all():
        at = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        raise ValueError(f"{name}{list(at)} is {array[at]}; expected finite numbers")
    return array


def real(name: str, value: object) -> NDArray[np.float64]:
    """A finite float64 copy of `value`."""
    array = finite(name, value)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} is {array.dtype}; expected real numbers")
    return array.astype(np.float64)


def bounds_array(name: str, value: object) -> NDArray[np.float64]:
    """A float64 copy of bounds on magnitudes."""
    array = real(name, value)
    if (array < 0).any():
        raise ValueError(f"{name} holds {array.min()}; expected bounds on magnitudes, so >= 0")
    return array


def density_stack(name: str, value: object, n: int) -> np.ndarray:
    """One density of `n` basis functions or an array of them, in its own shape and type."""
    array = finite(name, value)
    if array.shape[-2:] != (n, n):
        raise ValueError(
            f"{name} has shape {array.shape}; expected ({n}, {n}) or (..., {n}, {n}), since the "
            f"basis has {n} functions"
        )
    return array


def shell_starts(shell_sizes: object) -> NDArray[np.int64]:
    """The number of each shell's first function, and then the total."""
    sizes = as_array("shell_sizes", shell_sizes)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or (sizes < 1).any():
        raise ValueError(
            f"shell_sizes is {np.array2string(sizes, threshold=8)}; expected one positive integer "
            "for each shell, its number of functions"
        )
    return offsets_of(sizes)
