"""A matrix of any shape whose rows, and the elements of whose operands, are spread over ranks."""

from typing import NoReturn

import numpy as np

from sparsekit.kernels.arrays import Array, Vectors
from sparsekit.kernels.interface import Backend, Packed, Scalars
from sparsekit.solvers.preconditioners.multigrid._hierarchy import as_csr

from .._communicators import communicator_for
from .._halo import HaloPlan, HaloProduct, Split
from .._ranks import Ranks


class DistributedPacked(Packed):
    """The blocks of a `Split`, on this rank's `backend`. Its `shape` is that of the first."""

    def __init__(
        self, ranks: Ranks, backend: Backend, dtype: np.dtype, plan: HaloPlan, parts: Split
    ) -> None:
        self._backend, self._plan, self._rest = backend, plan, parts[1:]
        self._block = backend.pack(parts.block, dtype, "auto")
        self.shape, self.dtype, self.layout = parts.block.shape, dtype, self._block.layout
        rest = backend.pack(parts.off_diagonal, dtype, "auto") if len(parts.halo) else None
        self._nbytes = self._block.nbytes + (rest.nbytes if rest else 0)
        self._communicator = communicator_for(ranks, backend)
        self._product = HaloProduct(self._communicator, plan, parts.boundary, self._block, rest)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def on(self, backend: Backend, dtype: np.dtype) -> "DistributedPacked":
        """The same on another of this rank's devices, which takes no message."""
        if backend is self._backend:
            return self
        parts = Split(as_csr(self._block), *self._rest)
        return DistributedPacked(self._communicator.ranks, backend, dtype, self._plan, parts)

    def multiply(
        self, dense: Array, out: Array | None = None, alpha: complex = 1, beta: complex = 0
    ) -> Array:
        product = alpha * self._product.multiply(dense)
        if out is None:
            return product
        out[...] = product + beta * out if beta else product
        return out

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Scalars | None:
        part = self._product.apply(x, out, against)
        return None if part is None else self._communicator.all_reduce([part])[0]

    def with_values(self, values: np.ndarray) -> NoReturn:
        self.unpack()

    def unpack(self) -> NoReturn:
        raise TypeError("no rank holds the entries of a matrix that is packed across ranks")
