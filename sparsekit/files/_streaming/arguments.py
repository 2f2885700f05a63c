"""What callers give to a streamed matrix for one of its axes."""

import operator
from typing import Any

import numpy as np

from ..._core.dense import as_array
from ..._core.memory import require_memory
from .._assemble import Array, Positions
from .._labels import Labels, as_text
from .view import compact

AXES = "row", "column"


def as_positions(key: Any, labels: Labels, axis: str) -> Positions:
    """Those that a slice, a mask, integers or labels pick."""
    extent = labels.size
    if key is Ellipsis or isinstance(key, slice):
        picked = range(extent)[slice(None) if key is Ellipsis else key]
        if picked.step == 1:
            return slice(picked.start, picked.start + len(picked))
        require_memory(32 * len(picked), "the selection", "take less")
        return compact(np.arange(picked.start, picked.stop, picked.step))
    given = np.atleast_1d(key)
    if given.dtype.kind == "b" and given.shape == (extent,):
        labels.check_order(f"{axis}s", key)
        return compact(np.flatnonzero(given))
    if given.ndim == 1 and given.size and all(isinstance(item, str) for item in given):
        return compact(labels.find(as_text(given), axis))
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise IndexError(
            f"the {axis}s are {given.dtype} of shape {np.shape(key)}; expected a slice, integers, "
            f"labels, or a mask of length {extent}"
        )
    for extreme in map(operator.index, (given.min(), given.max()) if given.size else ()):
        if not -extent <= extreme < extent:
            raise IndexError(f"{axis} {extreme} is out of range for {extent} {axis}s")
    positions = given.astype(np.int64)
    return compact(np.where(positions < 0, positions + extent, positions))


def as_factors(given: Any, labels: Labels, axis: str, dtype: np.dtype) -> Array:
    """A copy with one for each row or column, in the type of their products with `dtype`."""
    factors, extent = as_array(f"{axis}s", given), labels.size
    labels.check_order(f"{axis}s", given)
    if factors.shape not in ((), (extent,)):
        raise ValueError(f"{axis}s has shape {factors.shape}; expected a number, or {extent:,}")
    dtype = floating(np.result_type(dtype, given if np.isscalar(given) else factors))
    return np.array(np.broadcast_to(factors, extent), dtype)


def floating(dtype: np.dtype) -> np.dtype:
    """The type in which steps are computed."""
    if (result := np.promote_types(dtype, np.float32)).char not in "fdFD":
        raise TypeError(f"the values would be {result}; call astype('float64') first")
    return result
