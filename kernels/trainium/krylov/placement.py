"""Decides where a solve's matrix lies: in SBUF if it fits there beside the vectors, else in HBM."""

from collections.abc import Iterator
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
from .layout import Needs, Operands, ProductPlan, order_table, plan_of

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
        self._problems: dict[str, Problem] = {}

    def problem(self, vectors: Needs, k: int) -> Problem | None:
        """The quickest that fits beside `vectors`, unless k columns are better served together."""
        problem = next(self._candidates(vectors), None)
        if problem and (k - 1) * problem.product_seconds < _UNFUSED_LAUNCHES * LAUNCH_SECONDS:
            return problem
        return None

    def _candidates(self, vectors: Needs) -> Iterator[Problem]:
        packed = self._packed
        if packed and self._diagonals_fit(packed.plan, vectors):
            yield self._problem("diagonals", packed, True)

        # Bounds come first, so that a large matrix is not inspected again.
        fewest = max(self._host.data.size // BLOCK**2 // self._core.lnc, self.depth)
        if self._blocks_fit(fewest, vectors):
            blocking, reordering = self._fewest_blocks
            if self._blocks_fit(blocking.most_in_a_share(self._core.lnc), vectors):
                yield self._in_blocks(blocking, reordering)

        if packed and vectors.fits_with(Needs.of_streaming()):
            yield self._problem("streamed", packed, False)

    def _diagonals_fit(self, plan: ProductPlan, vectors: Needs) -> bool:
        if not isinstance(plan, dia.Plan) or plan.remainder:
            return False
        return vectors.fits_with(Needs.of_diagonals(len(plan.offsets), self.depth))

    def _blocks_fit(self, blocks: int, vectors: Needs) -> bool:
        return vectors.fits_with(Needs.of_blocks(blocks, self._rows // BLOCK))

    @cached_property
    def _fewest_blocks(self) -> tuple[Blocking, Reordering | None]:
        """Vectors are permuted as they are loaded in any case, so another order costs nothing."""
        given, cores = Blocking(self._host), self._core.lnc
        if given.adds_zeros:
            reordering = Reordering.of(self._host)
            if reordering.blocking.most_in_a_share(cores) < given.most_in_a_share(cores):
                return reordering.blocking, reordering
        return given, None

    def _in_blocks(self, blocking: Blocking, reordering: Reordering | None) -> Problem:
        """The matrix as float32 blocks, whatever the layout of its products."""
        if "blocks" in self._problems:
            return self._problems["blocks"]
        values = self._host.data.ravel()
        (blocks,) = blocking.fill(values[reordering.places] if reordering else values, FLOAT32)
        order = reordering.order if reordering else None
        operands = Operands(blocking.parts[0].structure, self._core.upload(blocks), order=order)
        return self._problem("blocks", operands, True)

    def _problem(self, name: str, operands: Operands, is_resident: bool) -> Problem:
        if name not in self._problems:
            core, order, batched = self._core, None, False
            by_blocks = is_resident and isinstance(operands.plan, Structure)
            if by_blocks or operands.order is not None:
                batched = gathers_in_batches(core)
                table = order_table(operands.order, self._rows, core.lnc, by_blocks, batched)
                order = core.upload(table)
            plan = plan_of(operands.plan, is_resident, batched)
            seconds = self._product_seconds(operands, is_resident) + _LEAST_STEP_SECONDS
            self._problems[name] = Problem(core, plan, (*operands.arrays, order), seconds)
        return self._problems[name]

    def _product_seconds(self, operands: Operands, is_resident: bool) -> float:
        if isinstance(operands.plan, Structure):
            assert operands.dense is not None
            return 0 if is_resident else block_seconds(operands.dense.shape[1] / BLOCK, 4, 1)
        slots = 0 if operands.indices is None else len(operands.indices)
        diagonals = 0 if operands.dense is None else len(operands.dense)
        return gather_seconds(slots, 1) + dia.diagonal_seconds(diagonals * self.depth)
