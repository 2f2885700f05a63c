"""The vectors that every level must be able to represent."""

from typing import Any

import numpy as np

from sparsekit._core.dense import as_array, cast
from sparsekit.kernels.arrays import Array
from sparsekit.kernels.interface import Packed

from ... import _arguments
from ..._scaling import exponent, scale_by
from ..._systems.base import System, check_finite
from ..._systems.sample import Sample

# A constant will do if few rows sum to less than minus this part of their diagonal entry.
DEFICIT, _FEW_ROWS = 0.02, 0.1


def suits_a_constant(sample: Sample) -> bool:
    """It fails where the unknowns have units of their own, as after equilibration."""
    rows, matrix = sample
    row_sums = matrix.sum(1) / matrix[np.arange(len(rows)), rows]
    return bool(np.mean(row_sums.real < -DEFICIT) <= _FEW_ROWS)


def relaxed_vector(scaled: Packed, start: Array, radius: float, steps: int = 12) -> Array:
    """Jacobi's iteration towards what `scaled`, with its unit diagonal, nearly annihilates."""
    vector: Array = cast(start, scaled.dtype, copy=True)
    for _ in range(steps):
        vector -= 4 / (3 * radius) * scaled.multiply(vector)
    return vector


def given_vectors(near_null_space: Any, A: System, dtype: np.dtype) -> np.ndarray:
    """The caller's vectors, checked, as the rows of a new array, and of a size to be squared."""
    given = _arguments.right_hand_sides("near_null_space", near_null_space, len(A.rows))
    if not A.anywhere(given.any()) or not np.can_cast(given.dtype, dtype, "same_kind"):
        raise ValueError("near_null_space is zero, or is complex although A is real")
    vectors = np.array(given.T, dtype, ndmin=2, order="C")
    for vector in vectors:
        scale_by(vector, -exponent(A.maximum(abs(vector))))
    return vectors


def rigid_body_modes(coordinates: Any, A: System) -> np.ndarray:
    """A translation along each axis and a rotation in each plane, as rows."""
    points, n = as_array("coordinates", coordinates), len(A.rows)
    if n and points.shape[:1] == (n,):
        raise ValueError(
            f"coordinates has a row for each of the {n} rows of A, and expected one for each node "
            "of 2 or 3 displacements. They serve only elasticity: for a scalar problem, such as "
            "diffusion, leave them out"
        )
    if points.shape not in ((n / 2, 2), (n / 3, 3)) or points.dtype.kind == "c":
        raise ValueError(
            f"coordinates is {points.dtype} of shape {points.shape}, and A has {n} rows; expected "
            "a real row for each node, (n / 2, 2) or (n / 3, 3), with none for the fixed nodes. "
            "For other numberings, pass near_null_space"
        )
    check_finite("coordinates", points)
    axes = points.shape[1]
    points = points - np.array([A.total(part) for part in points.sum(0, float)]) / (A.n // axes)
    planes = np.transpose(np.triu_indices(axes, 1))
    modes = np.zeros((axes + len(planes), *points.shape))
    modes[:axes] = np.eye(axes)[:, None]
    for rotation, (i, j) in zip(modes[axes:], planes, strict=True):
        rotation[:, i], rotation[:, j] = -points[:, j], points[:, i]
    return modes.reshape(len(modes), n)
