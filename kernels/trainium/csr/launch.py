"""A CSR matrix on a logical core, and the launches of its products."""

import numpy as np
from numpy.typing import NDArray

from ...arrays import Array, HostMatrix
from ...interchange import FLOAT32
from ..device import LogicalCore
from ..krylov.layout import Operands
from ..matrix import Fallback, NeuronMatrix, padded_table
from .layout import Integers, numbered_blocks, plan_of, slice_rows
from .self_test import gathers_in_batches


class Gathers:
    """The passes of `layout` for one pattern, on a core."""

    def __init__(
        self,
        core: LogicalCore,
        indptr: Integers,
        indices: Integers,
        columns: int,
        block: int = 1,
        has_gaps: bool = False,
    ) -> None:
        # A column too large for the int32 table would also make the operand too large.
        core.check_size((columns + 1, block), FLOAT32)
        passes, self.slots = slice_rows(indptr, indices, columns)
        self.first_slots = len(passes[0].indices)
        self.plan, table = plan_of(passes, columns, gathers_in_batches(core), block, has_gaps)
        self._core, self.indices = core, core.upload(table)

    @classmethod
    def permuting(cls, core: LogicalCore, order: Integers) -> "Gathers":
        """Those whose product with no values is `x[order]`."""
        return cls(core, np.arange(len(order) + 1), order, len(order))

    def product(self, values: Array | None, x: Array, dtype: np.dtype) -> Array:
        width = self.plan.max_columns
        if x.shape[1] <= width:
            return self._panel_product(values, x, dtype)
        result = self._core.zeros(self.plan.rows * self.plan.block, x.shape[1], dtype=dtype)
        for start in range(0, x.shape[1], width):
            panel = slice(start, start + width)
            result[:, panel] = self._panel_product(values, x[:, panel], dtype)
        return result

    def check_size(self, columns: int) -> None:
        plan = self.plan
        tallest = max(plan.columns + 1, plan.part_rows, plan.rows) * plan.block
        self._core.check_size((tallest, columns), FLOAT32)

    def _panel_product(self, values: Array | None, x: Array, dtype: np.dtype) -> Array:
        core, columns = self._core, x.shape[1]
        self.check_size(columns)
        kernel = core.kernels.csr.csr_product
        result = core.launch(kernel, self.indices, values, x, self.plan.key, dtype.name)
        return result.reshape(-1, columns)


class SlicedMatrix(NeuronMatrix):
    """CSR, whose entries or small blocks are gathered."""

    layout = "csr"

    def __init__(
        self,
        core: LogicalCore,
        matrix: HostMatrix,
        dtype: np.dtype,
        block: int = 1,
        fallback: Fallback | None = None,
    ) -> None:
        pattern = numbered_blocks(matrix, block)
        places = pattern.data.reshape(-1, block**2)
        has_gaps = places.size > matrix.data.size
        columns = matrix.shape[1] // block
        self.gathers = Gathers(core, pattern.indptr, pattern.indices, columns, block, has_gaps)
        # Gaps land on a spare first element.
        self._slots = np.empty(matrix.data.size + 1, np.int64)
        self._slots[places] = self.gathers.slots[:, None] * block**2 + np.arange(block**2)
        super().__init__(core, matrix, dtype, fallback)

    def _own_bytes(self) -> int:
        return int(self.gathers.indices.nbytes + self.values.nbytes)

    def _operands(self) -> Operands:
        return Operands(self.gathers.plan, indices=self.gathers.indices, values=self.values)

    def _upload_values(self, values: NDArray[np.float32]) -> None:
        shape = self.gathers.first_slots, self.gathers.plan.block**2
        self.values = self._core.upload(padded_table(shape, self._slots[1:], values, self.dtype))

    def _product(self, x: Array, dtype: np.dtype) -> Array:
        return self.gathers.product(self.values, x, dtype)
