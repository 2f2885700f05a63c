"""Which solver takes a matrix: SuperLU if it is small, as that compiles nothing, or else ours."""

from dataclasses import dataclass
from typing import Final

from sparsekit.kernels.arrays import HostMatrix

from . import cost
from .interface import Analysis, Cost, Factors
from .memory import fits
from .superlu import complete_factors, has_dense_row
from .supernodal.solver import SupernodalAnalysis

# SuperLU takes a few hundredths of a second at most.
_SMALL_ROWS: Final = 20_000
_SMALL_FLOPS: Final = 1e8
# A better order sharpens a bound above so many flops, and is quick to find for so many entries.
_BANDING_FLOPS, _BANDING_ENTRIES = 2e7, 100_000


def estimate(matrix: HostMatrix, symmetric: bool = False) -> Cost:
    """The cost of `analyse` and what follows, to a factor of 2 or 3, for that of a few products.

    `symmetric` says that the matrix is known to be Hermitian or symmetric. The estimate is made for
    meshes, and can be far too high for irregular networks.
    """
    small = analyse_if_small(matrix)
    return small.cost if small else cost.predicted(matrix, symmetric)


def analyse(matrix: HostMatrix, needs_inertia: bool = False) -> Analysis:
    """Order a matrix, and find the pattern and the cost of its factors."""
    if not needs_inertia and (small := analyse_if_small(matrix)):
        return small
    return SupernodalAnalysis(matrix)


def analyse_if_small(matrix: HostMatrix) -> Analysis | None:
    """The analysis of a matrix that SuperLU takes, which costs no more than an `estimate`."""
    if matrix.shape[0] > _SMALL_ROWS:
        return None
    size = min(cost.envelope(matrix), cost.worst_case(matrix))
    if size.flops > _BANDING_FLOPS and matrix.nnz <= _BANDING_ENTRIES and not has_dense_row(matrix):
        size = min(size, cost.envelope(matrix, reordered=True))
    return _Small(cost.superlu_cost(matrix, size)) if size.flops <= _SMALL_FLOPS else None


@dataclass(frozen=True)
class _Small(Analysis):
    """Only a bound on the cost, since SuperLU orders a matrix as it factors it."""

    bound: Cost

    @property
    def cost(self) -> Cost:
        return self.bound

    def factor(
        self, matrix: HostMatrix, max_bytes: float | None = None, singular: bool = False
    ) -> Factors:
        if not fits(self.bound.bytes, max_bytes):  # Ours take less, and know how much.
            return SupernodalAnalysis(matrix).factor(matrix, max_bytes, singular)
        return complete_factors(matrix, singular)
