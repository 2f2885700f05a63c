"""Decides where a solve's matrix lies: in SBUF if it fits there beside the vectors, else in HBM."""

from functools import cached_property

from ...arrays import HostMatrix
from ...interchange import FLOAT32
from ..bsr.layout import BLOCK, Blocking, Reordering, Structure, block_seconds
from ..csr.layout import gather_seconds
from ..csr.self_test import gathers_in_batches
from ..device import LogicalCore
from ..dia import layout as dia
from ..hardware import LAUNCH_SECONDS, PARTITIONS
from ..vector.layout import padded_length
from .launch import Problem
from .layout import Needs, Operands, Plan, order_table

# A step that is not fused takes this many launches or more, but its columns share each product.
_UNFUSED_LAUNCHES = 8
# A step's exchanges and its chain of scalar operations take about this long with any matrix.
_LEAST_STEP_SECONDS = 20e-6


class Placement:
    """The ways to give the solvers' kernels one matrix, each made when it is first needed.

    `packed` is the layout of its products, if one launch can take that.
    """

    def __init__(self, core: LogicalCore, host: HostMatrix, packed: Operands | None) -> None:
        self._core, self._host, self._packed = core, host, packed
        self._rows = padded_length(host.shape[0])
        self.depth = self._rows // (PARTITIONS * core.lnc)

    def problem(self, vectors: Needs, k: int) -> Problem | None:
        """The quickest that fits beside `vectors`, unless k columns are better served together."""
        problem = self._quickest(vectors)
        if problem and (k - 1) * problem.product_seconds < _UNFUSED_LAUNCHES * LAUNCH_SECONDS:
            return problem
        return None

    def _quickest(self, vectors: Needs) -> Problem | None:
        plan, cores = self._packed and self._packed.plan, self._core.lnc
        if isinstance(plan, dia.Plan) and not plan.remainder:
            diagonals = Needs.of_diagonals(len(plan.offsets), self.depth)
            if vectors.fits_with(diagonals):
                return self._resident_diagonals

        # Bounds come first, so that a large matrix is not inspected again.
        fewest = max(self._host.data.size // BLOCK**2 // cores, self.depth)
        if self._blocks_fit(fewest, vectors):
            blocks = self._fewest_blocks.most_in_a_share(cores)
            if self._blocks_fit(blocks, vectors):
                return self._resident_blocks
        return self._streamed if vectors.fits_with(Needs.of_streaming()) else None

    def _blocks_fit(self, blocks: int, vectors: Needs) -> bool:
        return vectors.fits_with(Needs.of_blocks(blocks, self._rows // BLOCK))

    @cached_property
    def _fewest_blocks(self) -> Blocking:
        """Vectors are permuted as they are loaded in any case, so another order costs nothing."""
        given = Blocking(self._host)
        choices = [given, Reordering(self._host)] if given.adds_zeros else [given]
        return min(choices, key=lambda blocking: blocking.most_in_a_share(self._core.lnc))

    @cached_property
    def _resident_blocks(self) -> Problem:
        """The matrix as float32 blocks, whatever the layout of its products."""
        blocking = self._fewest_blocks
        (blocks,) = map(self._core.upload, blocking.fill(self._host.data.ravel(), FLOAT32))
        operands = Operands(blocking.parts[0].structure, blocks, order=blocking.order)
        return self._problem(operands, is_resident=True)

    @cached_property
    def _resident_diagonals(self) -> Problem | None:
        return self._packed and self._problem(self._packed, is_resident=True)

    @cached_property
    def _streamed(self) -> Problem | None:
        return self._packed and self._problem(self._packed, is_resident=False)

    def _problem(self, operands: Operands, is_resident: bool) -> Problem:
        core, order, batched = self._core, None, False
        by_blocks = is_resident and isinstance(operands.plan, Structure)
        if by_blocks or operands.order is not None:
            batched = gathers_in_batches(core)
            table = order_table(operands.order, self._rows, core.lnc, by_blocks, batched)
            order = core.upload(table)
        plan = Plan(operands.plan, is_resident, batched).registered()
        seconds = self._product_seconds(operands, is_resident) + _LEAST_STEP_SECONDS
        return Problem(core, plan, (*operands.arrays, order), seconds)

    def _product_seconds(self, operands: Operands, is_resident: bool) -> float:
        if isinstance(operands.plan, Structure):
            assert operands.dense is not None
            return 0 if is_resident else block_seconds(operands.dense.shape[1] / BLOCK, 4, 1)
        slots = 0 if operands.indices is None else len(operands.indices)
        diagonals = 0 if operands.dense is None else len(operands.dense)
        return gather_seconds(slots, 1) + dia.diagonal_seconds(diagonals * self.depth)
