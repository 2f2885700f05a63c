"""Singular triplets, as the largest eigenvectors of `Tᴴ T`, judged as singular vectors of `T`.

`T` is the taller of `A` and its adjoint, so only the shorter side has a Krylov basis. Squaring
would hide singular values far below the largest, but the driver finds those in a later run, and the
values come from an SVD of `T V`.
"""

import math
from contextlib import closing
from typing import Final

import numpy as np

from sparsekit._core.dense import cast
from sparsekit._core.memory import require_memory
from sparsekit.kernels import host
from sparsekit.kernels.arrays import Array
from sparsekit.kernels.optional import BlockBackend

from .._result import Status
from .._rows import namespace
from .._scaling import norm
from .._systems.rectangular import Rectangular, StreamedRectangular
from .dense import Dense
from .driver import AIM, Method, Pairs, Problem
from .lanczos import Lanczos, Transform, has_room
from .space import EPS, SearchError, Space
from .wanted import Wanted

# Eight doubles fill a cache line, so a product with them costs little more than with one.
_WIDTH: Final = 8
# Wider blocks take more products, but fewer passes over a file.
_STREAMED_WIDTH: Final = 32
# The elements of a block on the long side, unless it has no more than `_WIDTH` vectors.
_MOST_ELEMENTS: Final = 1 << 25


class Triplets(Problem, Transform):
    """The `k` largest of `A`, less any `means` of its columns, which come off each product."""

    def __init__(self, A: Rectangular, backend: BlockBackend, means: Array | None, k: int) -> None:
        Problem.__init__(self, Space(backend, min(A.shape), A.dtype), A.asymmetry)
        Transform.__init__(self, self, Wanted(k, "LA"), 2 * A.work / _WIDTH)
        self._A, self._means, self._long = A, means, Space(backend, max(A.shape), A.dtype)
        self._at_once = max(_WIDTH, _MOST_ELEMENTS // self._long.n)
        self._size = 0.0 if means is None else A.shape[0] ** 0.5 * norm(means)
        """The most that `‖A‖` is known to be, with the means."""

    def method(self) -> Method:
        """Lanczos, unless its basis would fill the space."""
        k, is_streamed = self.wanted.k, isinstance(self._A, StreamedRectangular)
        # Columns beyond k save few steps. One value needs no second column to show its copies.
        widths = [_WIDTH if is_streamed or k > _WIDTH else _WIDTH // 2 if k > 1 else 1]
        if is_streamed and self._at_once >= _STREAMED_WIDTH:
            widths.insert(0, _STREAMED_WIDTH)
        for width in widths:
            if has_room(self.space.n, k, width):
                return Lanczos(self, width)
        return Dense(self.space, self.apply, self.wanted)

    def apply(self, x: Array, out: Array) -> None:
        for start in range(0, len(x), self._at_once):
            some = slice(start, start + self._at_once)
            out[some] = self._squared(cast(x[some].T, self._A.dtype)).T

    def theta(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values**2)

    def tolerances(self, theta: np.ndarray, rtol: float) -> np.ndarray:
        # The residual of θ is s times that of s.
        noise = AIM * self._size
        return np.asarray(np.maximum(rtol * abs(theta), noise * (abs(theta) ** 0.5 + noise)))

    def extract(self, vectors: Array, wanted: Wanted) -> Pairs:
        space, long, backend = self.space, self._long, self.space.backend
        space.orthonormalise(vectors, 0)
        images = self._images(vectors, self._A.is_wide)
        U = long.join(images)
        left, s, right = np.linalg.svd(long.orthonormalise(U, 0))
        left, s, right = left[:, : wanted.k], s[: wanted.k], right[: wanted.k].conj().T
        backend.combine(U[: len(s)], U, left)
        backend.combine(images[: len(s)], images, right)
        U, V = U[: len(s)], space.combined(vectors, right)
        residuals = long.misses(images[: len(s)], s, U)
        del images
        residuals = residuals.clip(space.misses(self._images(U, not self._A.is_wide), s, V))
        self._size = max(self._size, s[0])
        return Pairs(s, V, residuals, np.full(len(s), self._size), backend.fetch(U))

    def _squared(self, dense: Array) -> Array:
        return self._product(self._product(dense, self._A.is_wide), not self._A.is_wide)

    def _images(self, vectors: Array, adjoint: bool) -> Array:
        return cast(self._product(cast(vectors.T, self._A.dtype), adjoint).T, self._A.dtype)

    def _product(self, dense: Array, adjoint: bool) -> Array:
        product = (self._A.multiply_adjoint if adjoint else self._A.multiply)(dense)
        if self._means is not None and adjoint:
            product -= self._means.conj()[:, None] * _sums(dense)
        elif self._means is not None:
            product -= self._means @ dense
        return product


class SquaredTriplets(Triplets):
    """Those of a file, in fewer passes by `squared` products, if their rounding is within `rtol`.

    The only long block is `U`, in the caller's type. It is `T V / s`, so `T v − s u` is rounding.
    """

    _A: StreamedRectangular

    def __init__(
        self, A: Rectangular, backend: BlockBackend, means: Array | None, k: int, rtol: float
    ) -> None:
        super().__init__(A, backend, means, k)
        self._rtol, self._at_once = rtol, max(self.space.n, _STREAMED_WIDTH)

    def floor(self, theta: np.ndarray) -> float:
        return max(super().floor(theta), self._squaring_error())

    def extract(self, vectors: Array, wanted: Wanted) -> Pairs:
        space = self.space
        space.orthonormalise(vectors, 0)
        self.apply(vectors, images := space.empty(len(vectors)))
        squares, axes = np.linalg.eigh(space.gram(vectors, images))
        best = wanted.best(squares)
        s, V = squares[best].clip(0) ** 0.5, space.combined(vectors, axes[:, best])
        self._size = max(self._size, s[0])
        # Residuals cannot show that a vector is missing, for which rounding has put in another.
        if not self._squaring_error() < self._rtol * s[-1] ** 2:
            raise SearchError(Status.STAGNATED)
        U, backs = self._in_one_pass(cast(space.backend.fetch(V).T / s, space.dtype))
        residuals = space.misses(space.backend.adopt(cast(backs.T, space.dtype)), s, V)
        return Pairs(s, V, residuals, np.full(len(s), self._size), U)

    def _in_one_pass(self, dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`T dense` as rows of the caller's type, and `Tᴴ T dense` from before their rounding."""
        A, (m, n), k = self._A, self._A.shape, dense.shape[1]
        require_memory(k * max(m, n) * A.given.itemsize, f"{k} vectors", "ask for a smaller k")
        U, backs = np.empty((k, max(m, n)), A.given), np.zeros_like(dense)
        # T is the file's matrix less p qᴴ.
        means = np.zeros(n) if self._means is None else A.backend.to_host(self._means)
        p, q = (np.broadcast_to(1.0, m), means.conj())[:: -1 if A.is_wide else 1]
        offsets, sums = q.conj() @ dense, np.zeros(k, dense.dtype)
        with closing(A.tall_blocks(k)) as blocks:
            for rows, block in blocks:
                image = host.multiply(block, dense)
                image -= np.outer(p[rows], offsets)
                U[:, rows] = image.T
                host.add_csc_product((block.data.conj(), block.indices, block.indptr), image, backs)
                sums += p[rows].conj() @ image
        return U, backs - np.outer(q, sums)

    def _squaring_error(self) -> float:
        """What rounding may add to `s²`, beyond that of true products."""
        return (AIM + EPS * math.sqrt(self._long.n)) * self._size**2

    def _squared(self, dense: Array) -> Array:
        A, means = self._A, self._means
        if means is None:
            return A.squared(dense)
        if A.is_wide:  # Centring is a projection.
            return _less_means(A.squared(_less_means(dense)))
        return A.squared(dense) - A.shape[0] * means.conj()[:, None] * (means @ dense)


def _sums(dense: Array) -> Array:
    sums: Array = namespace(dense).einsum("ij->j", dense)
    return sums


def _less_means(dense: Array) -> Array:
    return dense - _sums(dense) / len(dense)
