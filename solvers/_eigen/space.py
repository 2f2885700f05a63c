"""Blocks of vectors on a device, and making them orthonormal."""

from typing import Final

import numpy as np

from sparsekit._core.memory import require_memory
from sparsekit.kernels.arrays import Array
from sparsekit.kernels.optional import BlockBackend

from .._result import Status
from .._rows import is_on_host, namespace, uniform_beside
from .._systems.base import Action

EPS: Final = float(np.finfo(float).eps)
INDEFINITE_M: Final = "M is not positive definite; expected that it is, but for any rows of zeros"

# Each pass magnifies what is left of a vector by up to 1 / √_LEAST. After so many, nothing was.
_LEAST, _PASSES = 1e-14, 3


class SearchError(Exception):
    """Ends a method that has nothing to show."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status


class Space:
    """Vectors of length `n` in double precision, with the inner product of `M` if there is one."""

    def __init__(
        self, backend: BlockBackend, n: int, dtype: np.dtype, M: Action | None = None
    ) -> None:
        self.backend, self.n, self.dtype, self.M = backend, n, dtype, M
        self._draws = 0

    def empty(self, k: int) -> Array:
        """Room for k vectors."""
        vectors: Array = self.backend.basis(1, k, self.n, self.dtype)[0]
        if is_on_host(vectors):  # There it takes no memory until it is written.
            require_memory(vectors.nbytes, f"a basis of {k} vectors", "ask for a smaller k")
        return vectors

    def random(self, k: int) -> Array:
        """New ones at each call, and the same ones in each run."""
        self._draws += 1
        vectors = self.empty(k)
        vectors[...] = uniform_beside(vectors, (k, self.n), self._draws)
        return vectors

    def join(self, *blocks: Array) -> Array:
        """A new block of all these vectors."""
        joined: Array = namespace(blocks[0]).concatenate(blocks)
        return joined

    def take(self, vectors: Array, rows: np.ndarray) -> Array:
        """A copy of some of the vectors."""
        return vectors[self.backend.positions(rows)]

    def combined(self, vectors: Array, weights: np.ndarray) -> Array:
        """A new vector for each column of `weights`."""
        out = self.empty(weights.shape[1])
        if len(out):
            self.backend.combine(out, vectors, weights)
        return out

    def image(self, action: Action | None, vectors: Array, out: Array | None = None) -> Array:
        """The products with `action`, or for None the vectors themselves."""
        if action is None:
            return vectors
        out = self.empty(len(vectors)) if out is None else out[: len(vectors)]
        action.apply(vectors, out)
        return out

    def gram(self, x: Array, y: Array) -> np.ndarray:
        """Plain inner products, through which any infinity or NaN must pass."""
        products = self.backend.gram(x, y)
        if not np.isfinite(products).all():
            raise SearchError(Status.NON_FINITE)
        return products

    def norms(self, vectors: Array) -> np.ndarray:
        """Plain 2-norms."""
        return self.backend.to_host(self.backend.dot(vectors, vectors).real ** 0.5)

    def misses(self, images: Array, values: np.ndarray, vectors: Array) -> np.ndarray:
        """Subtract `values` times `vectors` from `images`, and return the norms of what is left."""
        backend = self.backend
        factors = -float(values[0]) if len(values) == 1 else backend.to_device(-values)
        squares = backend.axpby(images, (1, images), (factors, vectors), norm=True)
        return backend.to_host(squares**0.5)

    def orthonormalise(self, basis: Array, start: int, work: Array | None = None) -> np.ndarray:
        """Make `basis[start:]` orthonormal, to the vectors before them too.

        Returns the coordinates of the old vectors in the new basis, as columns. Where they depend
        on the others, random vectors fill the gap. This is SVQB (A. Stathopoulos and K. Wu, SIAM J.
        Sci. Comput. 23, 2002), with the projection taken from the same Gram product. A pass that
        cancels little is accurate, and is the last.
        """
        new, count = basis[start:], len(basis) - start
        coordinates = np.eye(len(basis), count, -start, self.dtype)
        for turn in range(1, 4 * _PASSES):
            products = self.gram(basis, self.image(self.M, new, work))
            along, squares = products[:start], products[start:].diagonal().real
            sizes = np.sqrt(np.where(squares > 0, squares, 1))
            left = (products[start:] - along.conj().T @ along) / sizes / sizes[:, None]
            shares, axes = np.linalg.eigh(left)
            if self.M and (squares.min() < 0 or shares[0] < -1e-3):
                raise ValueError(INDEFINITE_M)
            lengths = np.sqrt(shares.clip(_LEAST))
            weights = axes / lengths / sizes[:, None]
            self.backend.combine(new, basis, np.vstack([-along @ weights, weights]))
            coordinates[:start] += along @ coordinates[start:]
            coordinates[start:] = (axes * lengths).conj().T * sizes @ coordinates[start:]
            if shares[0] > 0.25:
                return coordinates
            if turn % _PASSES == 0 and (lost := int((shares < 1e3 * _LEAST).sum())):
                new[:lost], coordinates[start : start + lost] = self.random(lost), 0
        raise SearchError(Status.STAGNATED)
