"""The products of blocks, by cuBLAS."""

from typing import Final

import numpy as np
from torch import Tensor

from ...optional import BlockBackend

_PIECE: Final = 2048


class CudaBlocks(BlockBackend[Tensor]):
    """The part of the back end that eigensolvers iterate with."""

    def gram(self, x: Tensor, y: Tensor) -> np.ndarray:
        # The result is one tile, so the sums are cut into a batch that fills the GPU.
        whole = x.shape[1] // _PIECE * _PIECE
        sums = x[:, whole:] @ y[:, whole:].mH
        if whole:
            left, right = (v[:, :whole].unflatten(1, (-1, _PIECE)).transpose(0, 1) for v in (x, y))
            sums += (left @ right.mH).sum(0)
        return self.to_host(sums).conj()

    def combine(self, out: Tensor, x: Tensor, weights: np.ndarray) -> None:
        out.copy_(self.to_device(np.ascontiguousarray(weights.T)).to(x.dtype) @ x)
