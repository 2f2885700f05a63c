"""A matrix of diagonals on a logical core, and the launch of its products."""

import numpy as np
from numpy.typing import NDArray

from ...arrays import Array, HostMatrix
from ...interchange import FLOAT32
from ..csr.launch import Gathers
from ..device import LogicalCore
from ..krylov.layout import Operands
from ..matrix import Fallback, NeuronMatrix, padded_table
from ..vector.layout import ROW_MULTIPLE, padded_length
from .layout import Diagonals, Plan, Split


class DiagonalMatrix(NeuronMatrix):
    """Whole diagonals, and any entries off them in CSR."""

    layout = "dia"

    def __init__(
        self,
        core: LogicalCore,
        matrix: HostMatrix,
        dtype: np.dtype,
        diagonals: Diagonals,
        fallback: Fallback,
    ) -> None:
        self._split = split = Split(matrix, diagonals.offsets)
        self._remainder = self._targets = None
        if len(split.off):
            self._remainder = Gathers(core, split.indptr, split.indices, matrix.shape[1])
            self._targets = core.upload(split.targets)
        (m, n), rest = matrix.shape, self._remainder.plan if self._remainder else None
        self._plan = Plan(padded_length(m), n, diagonals.offsets, split.has_gaps, rest).registered()
        super().__init__(core, matrix, dtype, fallback)

    def _own_bytes(self) -> int:
        return sum(int(each.nbytes) for each in self._operands().arrays if each is not None)

    def _operands(self) -> Operands:
        indices = self._remainder.indices if self._remainder else None
        return Operands(self._plan, self._diagonals, indices, self._values, self._targets)

    def _upload_values(self, values: NDArray[np.float32]) -> None:
        split, shape = self._split, (len(self._plan.offsets), self._plan.rows)
        upload = self._core.upload
        self._diagonals = upload(padded_table(shape, split.slots, values[split.on], self.dtype))
        self._values = None
        if rest := self._remainder:
            shape = rest.first_slots, 1
            self._values = upload(padded_table(shape, rest.slots, values[split.off], self.dtype))

    def _product(self, x: Array, dtype: np.dtype) -> Array:
        core, columns = self._core, x.shape[1]
        core.check_size((max(self._plan.operand_rows, len(x)) + ROW_MULTIPLE, columns), FLOAT32)
        if self._remainder:
            self._remainder.check_size(columns)
        arrays = self._operands().arrays
        return core.launch(core.kernels.dia.dia_product, *arrays, x, self._plan.key, dtype.name)
