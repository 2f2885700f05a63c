"""Aggregation on a GPU, about the roots of a maximal independent set at distance two.

N. Bell, S. Dalton and L. N. Olson, SIAM J. Sci. Comput. 34 (2012), C123-C152.
"""

from typing import Final

import torch
from torch import Tensor

from ...algebra import (
    DOMINANT,
    JOINING_ROUNDS,
    MUTUAL,
    STRONG,
    WEAK,
    Aggregator,
    CsrArrays,
    Strength,
)
from ..csr.indexing import offsets_of, rows_of
from ..launching import ceil_div, launch
from . import kernels

# A row's key is one of these two once it is settled, and its priority until then.
_OUT, _ROOT = -1, (1 << 31) - 1
_PRIORITIES: Final = (1 << 30) - 1
_SHORT_ROW: Final = 16
_TILE: Final = 512


class CudaAggregator(Aggregator[Tensor]):
    def strength(
        self, A: CsrArrays[Tensor], diagonal: Tensor, threshold: float
    ) -> Strength[Tensor]:
        rows, sizes = rows_of(A.indptr, len(A.data)), diagonal.abs()
        on_diagonal, inverse = A.indices == rows, torch.where(sizes > 0, -1 / diagonal, 0)
        couplings = inverse[rows].mul_(A.data).real.masked_fill(on_diagonal, 0)
        total, largest = _sum_and_max(A, couplings.clamp(min=0))
        roots = torch.where(total > DOMINANT, (largest * sizes).sqrt(), torch.inf)
        least = threshold * roots / sizes
        is_mutual = couplings > least[rows].mul_(roots[A.indices])
        is_strong = is_mutual | (couplings > (least * roots)[rows])
        grades = (is_strong | on_diagonal).to(torch.int8).add_(is_mutual)
        strong = _sum_and_max(A, couplings * is_strong)[0]
        weak = _sum_and_max(A, couplings)[0] - strong
        return Strength(grades, torch.maximum(1 - weak, strong) * (strong > 0) * diagonal)

    def aggregate(self, A: CsrArrays[Tensor], grades: Tensor) -> tuple[Tensor, Tensor]:
        keys = _priorities(A.shape[0], grades.device)
        keys.masked_fill_(_sum_and_max(A, (grades == MUTUAL).double())[0] == 0, _OUT)
        while (is_open := (keys != _OUT) & (keys != _ROOT)).any():
            best = _spread(A, grades, MUTUAL, _spread(A, grades, MUTUAL, keys))
            keys.masked_fill_(is_open & (best == keys), _ROOT)
            keys.masked_fill_(is_open & (best == _ROOT), _OUT)
        is_root, weights = keys == _ROOT, A.data.abs()
        owners = is_root.cumsum(0, dtype=torch.int32).mul_(is_root).sub_(1)
        for least in MUTUAL, *[STRONG] * JOINING_ROUNDS:
            owners = _spread(A, grades, least, owners, weights)
        return owners.to(A.indices.dtype), is_root.nonzero().ravel()

    def jacobi(
        self, A: CsrArrays[Tensor], grades: Tensor, diagonal: Tensor, weight: float
    ) -> CsrArrays[Tensor]:
        is_kept = grades != WEAK
        kept = is_kept.nonzero().ravel()
        indices, indptr = A.indices[kept], offsets_of(is_kept, A.indptr.dtype)[A.indptr]
        rows = rows_of(indptr, len(kept))
        factors = torch.where(diagonal != 0, -weight / diagonal, 0)
        data = factors[rows].mul_(A.data[kept]).masked_fill_(indices == rows, 1 - weight)
        return CsrArrays(data, indices, indptr, A.shape)


def _priorities(n: int, device: torch.device) -> Tensor:
    """Numbers that look random and all differ, since each step here can be undone."""
    if n > _PRIORITIES:
        raise ValueError(f"A has {n} rows; multigrid on a GPU takes fewer than 2³⁰")
    keys = torch.arange(n, device=device).mul_(0x1E3779B1) & _PRIORITIES
    return ((keys ^ keys >> 15).mul_(0x2C1B3C6D) & _PRIORITIES).int()


def _sum_and_max(A: CsrArrays[Tensor], values: Tensor) -> tuple[Tensor, Tensor]:
    results = values.new_empty(A.shape[0]), values.new_empty(A.shape[0])
    _by_rows(kernels.sum_and_max, A, (A.indptr, values, *results))
    return results


def _spread(
    A: CsrArrays[Tensor], grades: Tensor, least: int, labels: Tensor, weights: Tensor | None = None
) -> Tensor:
    out = torch.empty_like(labels)
    _by_rows(kernels.spread, A, (A.indptr, A.indices, grades, weights, labels, out), least)
    return out


def _by_rows(
    kernel: object, A: CsrArrays[Tensor], pointers: tuple[Tensor | None, ...], *more: int
) -> None:
    n = A.shape[0]
    width = 8 if len(A.data) <= _SHORT_ROW * n else 32
    rows = _TILE // width
    launch(kernel, ceil_div(n, rows), A.data.device, pointers, (), (*more, n, rows, width))
