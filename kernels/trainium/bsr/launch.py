"""A matrix of blocks on a logical core, and the launches of its products."""

from copy import copy
from functools import cached_property
from math import isfinite

import numpy as np
from numpy.typing import NDArray

from ...arrays import Array, HostMatrix, dtype_of
from ...interchange import FLOAT32
from ..csr.launch import Gathers, SlicedMatrix
from ..device import LogicalCore
from ..krylov.layout import Operands
from ..matrix import NeuronMatrix
from ..vector.layout import padded_length
from .layout import BLOCK, Blocking, Reordering


class BlockMatrix(NeuronMatrix):
    """BSR, as the parts of `layout`. Its blocks may have been filled up with zeros."""

    layout = "bsr"

    def __init__(
        self, core: LogicalCore, matrix: HostMatrix, dtype: np.dtype, blocking: Blocking
    ) -> None:
        self._blocking = blocking
        super().__init__(core, matrix, dtype)

    def _suited_to(self, x: Array) -> NeuronMatrix:
        # An added zero times an Inf or NaN would put NaN in rows that do not refer to it. The
        # solvers need no such care, since they give up on a vector that is not finite.
        if not self._blocking.adds_zeros:
            return self
        with np.errstate(all="ignore"):
            total = self._core.download(x.sum())
        # If the sum merely overflows, the other layout is right too.
        return self if isfinite(float(total)) else self._gathered

    @cached_property
    def _gathered(self) -> SlicedMatrix:
        return SlicedMatrix(self._core, copy(self._host), self.dtype)

    def _own_bytes(self) -> int:
        return sum(blocks.nbytes for blocks in self._blocks)

    def _operands(self) -> Operands | None:
        if not self._blocking.fits_one_launch:
            return None
        structure = self._blocking.parts[0].structure
        return Operands(structure, self._blocks[0], order=self._blocking.order)

    def _upload_values(self, values: NDArray[np.float32]) -> None:
        self._blocks = list(map(self._core.upload, self._blocking.fill(values, self.dtype)))

    def _product(self, x: Array, dtype: np.dtype) -> Array:
        core, kernel = self._core, self._core.kernels.bsr.bsr_product
        parts, height = self._blocking.parts, padded_length(self.shape[0])
        core.check_size(x.shape, dtype_of(x))
        core.check_size((height, x.shape[1]), FLOAT32)
        if self._blocking.fits_one_launch:
            return core.launch(kernel, self._blocks[0], x, parts[0].structure.key, dtype.name)
        result = core.zeros(height, x.shape[1])
        for part, blocks in zip(parts, self._blocks, strict=True):
            rows = core.launch(kernel, blocks, x, part.structure.key, "float32")
            top = part.first_row * BLOCK
            result[top : top + len(rows)] += rows[: height - top]
        return self._as(result, dtype)


class ReorderedMatrix(BlockMatrix):
    """Blocks of `A[order][:, order]`. A gather before a product and one after hide the order."""

    def __init__(
        self, core: LogicalCore, matrix: HostMatrix, dtype: np.dtype, reordering: Reordering
    ) -> None:
        self._before = Gathers.permuting(core, reordering.order)
        self._after = Gathers.permuting(core, np.argsort(reordering.order))
        super().__init__(core, matrix, dtype, reordering)

    def _own_bytes(self) -> int:
        return super()._own_bytes() + int(self._before.indices.nbytes + self._after.indices.nbytes)

    def _product(self, x: Array, dtype: np.dtype) -> Array:
        permuted = self._before.product(None, x, dtype_of(x))
        return self._after.product(None, super()._product(permuted, dtype), dtype)
