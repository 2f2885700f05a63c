"""A fitted tensor on a GPU, in float64, where J and K are a few large products in torch."""

from collections.abc import Sequence
from typing import Final

import numpy as np
import torch
from numpy.typing import NDArray

from .._kernels.fitting import WIDTH
from .orbitals import MOST_ORBITALS, Term
from .products import Products

# The most bytes of one temporary: enough for products that fill the device.
_SLAB_NBYTES: Final = 1 << 29


class DeviceBlocks:
    """What `HostBlocks` is, as one matrix (rows + 1, auxiliary functions) whose last row is zero.

    Each function's partners are padded to the longest list with that row, so that the half
    transformation is one batched product.
    """

    resident_nbytes = 0

    def __init__(self, products: Products, count: int, device: str) -> None:
        shape = len(products) + 1, count * WIDTH
        self.nbytes = 8 * shape[0] * shape[1]
        try:
            self._tensor = torch.zeros(shape, dtype=torch.float64, device=device)
        except torch.OutOfMemoryError:
            raise MemoryError(
                f"the fitted tensor needs {self.nbytes / 1e6:,.0f} MB, which {device} does not "
                'have free; use device="cpu", which streams what does not fit'
            ) from None
        is_dropped = products.rows == len(products)
        longest = max(int((~is_dropped).sum(1).max()), 1)
        partners = np.argsort(is_dropped, axis=1, kind="stable")[:, :longest]
        self._partners = self._sent(partners)
        self._rows = self._sent(np.take_along_axis(products.rows, partners, 1).astype(np.int64))

    def write(self, first_row: int, values: NDArray[np.float64]) -> None:
        self._tensor[first_row : first_row + len(values)] = torch.from_numpy(values)

    def read(self, block: int) -> NDArray[np.float64]:
        return self._tensor[:, block * WIDTH : (block + 1) * WIDTH].numpy(force=True)

    def vacate(self) -> None:
        """Nothing is in the host's memory."""

    def contract(
        self, packed: NDArray[np.float64], terms: Sequence[Sequence[Term]], threads: int
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        B, (n, longest) = self._tensor, self._rows.shape
        J = (self._sent(packed) @ B[:-1]) @ B[:-1].T
        K = B.new_zeros((len(terms), n, n))
        sent = [
            (
                total,
                term.sign,
                self._sent(term.left),
                None if term.right is term.left else self._sent(term.right),
            )
            for total, each in zip(K, terms, strict=True)
            for term in each
        ]
        step = max(_SLAB_NBYTES // (8 * n * max(longest, MOST_ORBITALS) * WIDTH), 1) * WIDTH
        for first in range(0, B.shape[1] if sent else 0, step):
            slab = B[:, first : first + step][self._rows]
            for total, sign, left, right in sent:
                half = self._half_transform(slab, left)
                other = half if right is None else self._half_transform(slab, right)
                total.addmm_(half, other.T, alpha=sign)
        return J.numpy(force=True), K.numpy(force=True)

    def _half_transform(self, slab: torch.Tensor, orbitals: torch.Tensor) -> torch.Tensor:
        """`Σ_b B[ab, P] C[b, i]`, as (a, i P)."""
        return torch.bmm(orbitals[self._partners].mT, slab).flatten(1)

    def _sent(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._tensor.device)
