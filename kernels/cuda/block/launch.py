"""The products of blocks, by cuBLAS."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...optional import BlockBackend

_PIECE: Final = 2048


class CudaBlocks(BlockBackend[Tensor]):
    """The part of the back end that eigensolvers iterate with."""

    def gram(self, x: Tensor, y: Tensor) -> NDArray[Any]:
        # The result is one tile, so the sums are cut into a batch that fills the GPU.
        whole = x.shape[1] // _PIECE * _PIECE
        sums = x[:, whole:] @ y[:, whole:].mH
        if whole:
            left, right = (v[:, :whole].unflatten(1, (-1, _PIECE)).transpose(0, 1) for v in (x, y))
            sums += (left @ right.mH).sum(0)
        return self.to_host(sums).conj()

    def combine(self, out: Tensor, x: Tensor, weights: NDArray[Any]) -> None:
        out.copy_(self.to_device(np.ascontiguousarray(weights.T)).to(x.dtype) @ x)
