"""`svds`: the largest eigenvectors of `Aᴴ A`, judged as singular vectors of `A`.

Only the shorter side has a Krylov basis. Squaring would hide singular values far below the largest,
but the driver finds those in a later run, and the values come from an SVD of `A V`.
"""

import math
from contextlib import nullcontext, suppress
from typing import Any, Final

import numpy as np

from sparsekit._core.dense import cast
from sparsekit.kernels import get_backend
from sparsekit.kernels.arrays import Array
from sparsekit.kernels.optional import BlockBackend
from sparsekit.kernels.runtime.blas import serial_blas

from .. import _arguments
from .._monitor import Monitor, monitored
from .._result import Status
from .._scaling import norm, scale_by
from .._systems.rectangular import (
    Adjoint,
    Centred,
    Product,
    Rectangular,
    StreamedRectangular,
    as_rectangular,
)
from .dense import Dense
from .driver import AIM, Outcome, Pairs, Problem, search
from .eigsh import phases
from .lanczos import Lanczos, Transform, has_room
from .result import SvdResult
from .space import EPS, SearchError, Space
from .wanted import Wanted

# Eight doubles fill a cache line, so a product with them costs little more than with one.
_WIDTH: Final = 8
# Wider blocks take more products, but fewer passes over a file.
_STREAMED_WIDTH: Final = 32
# The elements of a block on the long side, unless it has no more than `_WIDTH` vectors.
_MOST_ELEMENTS: Final = 1 << 25


def svds(
    A: Any,
    k: int = 6,
    *,
    center: bool = False,
    rtol: float | None = None,
    maxiter: int | None = None,
    device: object = None,
    check: bool = True,
    progress: bool = False,
) -> SvdResult:
    """Find the `k` largest singular values of `A` and their vectors, and check each of them.

    Parameters
    ----------
    A : sparse matrix, Operator, streamed matrix, array, or linear operator with ``rmatvec``
        Of any shape (m, n).
    k : int
        How many, up to the shorter side.
    center : bool
        Whether to subtract the mean of each column, which leaves `A` sparse. The rows of `Vh` are
        then the principal axes, ``U * s`` the scores, and ``s**2 / (m - 1)`` the variances. New
        rows `X` have the scores ``X @ Vh.T - result.mean @ Vh.T``.
    rtol : float, optional
        The bound on each of the result's ``residuals``, as far as rounding allows. By default 1e-8,
        or 1e-5 for single precision.
    maxiter, device, check, progress
        As for `eigsh`.

    Returns
    -------
    SvdResult
        It unpacks as ``U, s, Vh``, which are NumPy arrays. Unlike SciPy's, `s` falls.

    Raises
    ------
    ConvergenceError
        If the tolerance is missed and `check` is true. Its ``result`` holds how far it got.

    Examples
    --------
    >>> import sparsekit as sk
    >>> U, s, Vh = sk.svds(sk.from_dense([[1.0, 5.0], [7.0, 13.0]]), 1, center=True)
    >>> Vh
    array([[0.6, 0.8]])
    """
    backend = get_backend(_arguments.device_for(A, device)).require(BlockBackend)
    matrix, mean, offset = as_rectangular(A, backend), None, 0.0
    (m, n), is_streamed = matrix.shape, isinstance(matrix, StreamedRectangular)
    if (k := _arguments.count("k", k, 1)) > min(m, n):
        raise ValueError(f"k is {k}; expected at most {min(m, n)}, since A has shape {(m, n)}")
    with (
        monitored(rtol, maxiter, progress, matrix.given, 2 * min(m, n)) as monitor,
        serial_blas() if is_streamed or matrix.work < np.inf else nullcontext(),
    ):
        if center:
            matrix = Centred(matrix)
            mean, offset = backend.to_host(matrix.means).copy(), m**0.5 * norm(matrix.means)
            mean = scale_by(mean, -matrix.power).astype(matrix.given)
        tall = matrix if m >= n else Adjoint(matrix)
        problem = _Triplets(tall, backend, offset, is_streamed, monitor.rtol)
        pairs, status, name = _search(problem, k, monitor)
        residuals = problem.relative_residuals(pairs)
        s = scale_by(pairs.values, -matrix.power).astype(np.finfo(matrix.given).dtype)
    partners = problem.long.empty(0) if pairs.partners is None else pairs.partners
    sides = [*map(backend.fetch, (partners, pairs.vectors)[:: 1 if m >= n else -1])]
    del pairs, partners
    turns = phases(sides[1])[:, None]
    sides[0] *= turns
    sides[1] *= turns
    Vh, U = _rounded(sides.pop(), matrix.given).conj(), _rounded(sides.pop(), matrix.given).T
    return SvdResult(residuals, status, monitor.steps, name, U, s, Vh, mean)._checked(check)


def _rounded(vectors: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`vectors.astype(dtype)` in their own memory, since long ones are the largest thing held."""
    memory, (k, n) = vectors.base, vectors.shape
    fills_it = isinstance(memory, np.ndarray) and memory.nbytes == vectors.nbytes
    if dtype == vectors.dtype or memory is None or not (fills_it and vectors.flags.c_contiguous):
        return vectors.astype(dtype, copy=False)
    for j in range(k):
        memory.ravel("K").view(dtype)[j * n : (j + 1) * n] = vectors[j].astype(dtype)
    del vectors
    with suppress(ValueError):  # NumPy shrinks an array only if nothing else refers to it.
        memory.resize((memory.size + 1) // 2)
    return np.asarray(memory.ravel("K").view(dtype)[: k * n].reshape(k, n))


def _search(problem: "_Triplets", k: int, monitor: Monitor) -> Outcome:
    """By the products that take fewest passes, and again by true ones if those were too rough."""

    def by(multiply: Product) -> Outcome:
        gram = _Gram(problem, Wanted(k, "LA"), multiply)
        fits = problem.is_lean or _STREAMED_WIDTH * problem.long.n <= _MOST_ELEMENTS
        for width in (_STREAMED_WIDTH, _WIDTH) if problem.is_streamed and fits else (_WIDTH,):
            if has_room(problem.space.n, k, width):
                return search(problem, Lanczos(gram, width), monitor)
        return search(problem, Dense(gram.space, gram.apply, gram.wanted), monitor)

    if squared := problem.A.squared(False):
        problem.is_lean = True
        outcome = by(squared)
        if outcome.status is Status.CONVERGED or (monitor.is_spent and len(outcome.pairs.values)):
            return outcome
        del outcome
        problem.is_lean = False
    return by(problem.A.multiply_gram)


class _Triplets(Problem):
    """Those of a tall `A`, from whose products something of size `offset` has been cancelled."""

    def __init__(
        self, A: Rectangular, backend: BlockBackend, offset: float, is_streamed: bool, rtol: float
    ) -> None:
        super().__init__(Space(backend, A.shape[1], A.dtype), A.asymmetry)
        self.A, self.long, self.size = A, Space(backend, A.shape[0], A.dtype), offset
        self._rtol, self.is_streamed, self.is_lean = rtol, is_streamed, False
        """While lean, steps use `A.squared` and hold no long block, and `A V` becomes `U` in place.

        `A v − s u` is then about `EPS * size`. For any `s` that is accepted, that is far within the
        tolerance, so it is not measured.
        """

    @property
    def squaring_error(self) -> float:
        """What the steps' rounding may add to `s²` beyond that of true products."""
        return (AIM + EPS * math.sqrt(self.long.n)) * self.size**2 if self.is_lean else 0

    def extract(self, vectors: Array, wanted: Wanted) -> Pairs:
        space, long = self.space, self.long
        space.orthonormalise(vectors, 0)
        images = self._images(self.A.multiply, vectors, long)
        U = images if self.is_lean else long.join(images)
        left, s, right = np.linalg.svd(long.orthonormalise(U, 0))
        left, s, right = left[:, : wanted.k], s[: wanted.k], right[: wanted.k].conj().T
        self.size = max(self.size, s[0])
        # Residuals cannot show that a vector is missing, for which rounding has put in another.
        if self.squaring_error > self._rtol * s[-1] ** 2:
            raise SearchError(Status.STAGNATED)
        long.backend.combine(U[: len(s)], U, left)
        U, V, residuals = U[: len(s)], space.combined(vectors, right), np.zeros(len(s))
        if not self.is_lean:
            long.backend.combine(images[: len(s)], images, right)
            residuals = long.misses(images[: len(s)], s, U)
        del images
        backs = self._images(self.A.multiply_adjoint, U, space)
        residuals = np.maximum(residuals, space.misses(backs, s, V))
        return Pairs(s, V, residuals, np.full(len(s), self.size), U)

    def _images(self, multiply: Product, vectors: Array, space: Space) -> Array:
        if self.is_streamed:  # in one pass, and with no copy
            return cast(multiply(vectors.T).T, self.A.dtype)
        images = space.empty(len(vectors))
        self.apply(multiply, vectors, images)
        return images

    def apply(self, multiply: Product, x: Array, out: Array) -> None:
        """`out` = what `multiply` makes of the vectors as columns, so many at a time as fit."""
        most = max(_WIDTH, len(x) if self.is_lean else _MOST_ELEMENTS // self.long.n)
        for start in range(0, len(x), most):
            out[start : start + most] = multiply(cast(x[start : start + most].T, self.A.dtype)).T


class _Gram(Transform):
    """`Aᴴ A`."""

    def __init__(self, problem: _Triplets, wanted: Wanted, multiply: Product) -> None:
        super().__init__(problem, wanted, 2 * problem.A.work / _WIDTH)
        self._problem, self._multiply = problem, multiply

    def apply(self, x: Array, out: Array) -> None:
        self._problem.apply(self._multiply, x, out)

    def theta(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values**2)

    def tolerances(self, theta: np.ndarray, rtol: float) -> np.ndarray:
        # The residual of θ is s times that of s.
        noise = AIM * self._problem.size
        return np.asarray(np.maximum(rtol * abs(theta), noise * (abs(theta) ** 0.5 + noise)))

    def floor(self, theta: np.ndarray) -> float:
        return max(super().floor(theta), self._problem.squaring_error)
