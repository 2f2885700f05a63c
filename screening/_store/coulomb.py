"""The Coulomb matrix as one block-sparse product, on any device."""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, DTypeLike

from sparsekit._core.memory import require_memory
from sparsekit._core.operator import Operator
from sparsekit.kernels import get_backend
from sparsekit.kernels.indexing import offsets_of

from .._arguments import count, density_stack, finite
from .._kernels.integrals import LANES
from .._kernels.staircase import Panels
from .._staircase import Pairs

# The host matrix, a device's arrangement of it, and the packed result can exist at once, and each
# holds both triangles.
_TRIANGLES = 6


class Coulomb:
    """J as ``unpack(operator @ pack(dm))``. Make one with `Store.coulomb`.

    In float32, each element of J is off by up to about 1e-6 of ``Σ |(ij|kl) dm[j, i]|``,
    which is far more than the threshold allows the store itself. With more than three densities
    at once on a GPU, it can be ten times that.

    Attributes
    ----------
    operator : Operator
        The symmetric matrix of the integrals between products of two basis functions.

    Examples
    --------
    >>> import numpy as np
    >>> from pyscf import gto
    >>> from sparsekit import screening
    >>> mol = gto.M(atom="H 0 0 0; H 0 0 0.74", basis="sto-3g")
    >>> screening.plan(mol).build().coulomb("cpu").get_j(np.eye(2)).round(3)
    array([[1.345, 0.889],
           [0.889, 1.345]])
    """

    def __init__(
        self, pairs: Pairs, panels: Panels, device: object, dtype: DTypeLike, blocksize: int
    ) -> None:
        backend, blocksize = get_backend(device), count("blocksize", blocksize)
        self._pairs, self._dtype = pairs, np.dtype(np.float64 if dtype is None else dtype)
        if self._dtype not in (np.float32, np.float64):
            raise TypeError(f"dtype is {self._dtype}; expected float64 or float32")
        if (held := backend.working_dtype(self._dtype)) != self._dtype:
            raise TypeError(
                f"{backend.name} does not hold {self._dtype}; pass dtype={str(held)!r}, which "
                "gives J to six or seven digits"
            )
        if blocksize % LANES:
            raise ValueError(f"blocksize is {blocksize}; expected a multiple of {LANES}")
        matrix = _as_blocks(panels, blocksize, self._dtype)
        self.operator = Operator(matrix, device, layout="bsr")

    def pack(self, dm: ArrayLike) -> np.ndarray:
        """Return real densities, (nao, nao) or (count, nao, nao), as a vector or as columns."""
        dm = density_stack("dm", dm, self._pairs.starts[-1])
        if dm.ndim > 3 or dm.dtype.kind == "c":
            raise ValueError(
                f"dm is {dm.dtype} of shape {dm.shape}; expected one real matrix or a list of "
                "them. get_j takes any"
            )
        packed = self._pairs.pack(dm.astype(np.float64, copy=False)).T
        vectors = np.zeros((self.operator.shape[1], *dm.shape[:-2]), self._dtype)
        vectors[: len(packed)] = packed
        return vectors

    def unpack(self, product: ArrayLike) -> np.ndarray:
        """Return J from ``operator @ pack(dm)``, in the shape of `dm` and the operator's type."""
        sums = finite("product", product)
        if sums.ndim not in (1, 2) or len(sums) != self.operator.shape[0]:
            raise ValueError(
                f"product has shape {sums.shape}; expected {self.operator.shape[0]} rows, as from "
                "operator @ pack(dm)"
            )
        return self._pairs.unpack(sums.T)

    def get_j(self, dm: ArrayLike) -> np.ndarray:
        """Return J for a density or a stack of them, real or complex, in one product each way."""
        dm = density_stack("dm", dm, self._pairs.starts[-1])
        stack = dm.reshape(-1, *dm.shape[-2:])
        if dm.dtype.kind == "c":
            real, imaginary = self.get_j(np.stack([stack.real, stack.imag]))
            return np.reshape(real + 1j * imaginary, dm.shape)
        return self.unpack(self.operator @ self.pack(stack)).reshape(dm.shape)


def _as_blocks(panels: Panels, size: int, dtype: np.dtype) -> Any:
    """A complete store's triangle plus its transpose, as a SciPy BSR array."""
    widths = (np.diff(panels.double_starts) + np.diff(panels.single_starts)) // LANES
    per_block = size // LANES
    # The last rows of a shell pair can reach a little beyond the diagonal, and so can a block.
    reach = np.zeros(max(-(-len(widths) // per_block), 1), np.int64)
    np.maximum.at(reach, np.arange(len(widths)) // per_block, -(-widths // size))
    indptr = offsets_of(reach)
    remedy = "use float32 or a larger threshold, or get_jk, which needs no copy"
    require_memory(_TRIANGLES * int(indptr[-1]) * size**2 * dtype.itemsize, "the Operator", remedy)
    data = np.zeros((indptr[-1], size, size), dtype)
    for row, blocks in enumerate(reach):
        strip = np.zeros((blocks * size, size))
        for at, panel in enumerate(range(len(widths))[row * per_block : (row + 1) * per_block]):
            columns = np.concatenate(panels.columns(panel))
            strip[: len(columns), at * LANES : (at + 1) * LANES] = columns
        data[indptr[row] : indptr[row + 1]] = strip.reshape(blocks, size, size).mT
    indices = np.arange(indptr[-1]) - np.repeat(indptr[:-1], reach)
    lower = scipy.sparse.bsr_array((data, indices, indptr), shape=(len(reach) * size,) * 2)
    return lower + lower.T
