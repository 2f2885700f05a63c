"""A CSR pattern on the device, and the launches that make up its products."""

from functools import cached_property
from typing import Final, NamedTuple

import torch
from torch import Tensor

from .. import tiles
from ..launching import Launch, ceil_div, launch, publish, scaling, sum_dtype
from ..pattern import CudaPattern, extents, once_if_shared, strides, with_adjacent_columns
from ..sddmm import kernels as sddmm
from . import kernels as csr
from .indexing import index_dtype, offsets_of, rows_of, transposed
from .layout import HEIGHT, slice_rows

# The most partial sums of cut rows to hold at once. Wider operands are taken in several passes.
_MOST_PARTIAL_SUMS: Final = 1 << 26
_LONGEST_SHORT_ROW: Final = 96


class _Plan(NamedTuple):
    product: Launch
    fold: Launch | None
    dots_shape: tuple[int, ...]
    pieces_shape: tuple[int, ...]


class SlicedPattern(CudaPattern):
    """The sliced layout of a valid CSR pattern that is on the device, of which it keeps no array.

    If `places` is given, entry i has the caller's value `places[i]`.
    """

    layout = "csr"

    def __init__(
        self, indices: Tensor, indptr: Tensor, shape: tuple[int, int], places: Tensor | None = None
    ) -> None:
        self.shape, self.device, self._stored = shape, indptr.device, len(indices)
        self._places = None if places is None else places.to(index_dtype(self._stored))
        slicing = slice_rows(indptr, self._stored)
        self._split, self._lanes, self._size = slicing.split, len(slicing.lengths), slicing.size
        self._starts, self._rows = slicing.starts, slicing.rows
        self._firsts, self._lengths = slicing.firsts, slicing.lengths
        self._cut_rows, self._cut_starts = slicing.cut_rows, slicing.cut_starts
        self._piece_lanes, self._widest = slicing.piece_lanes, slicing.longest_row
        self._columns = self._slice_columns(indices)

    @cached_property
    def T(self) -> "SlicedPattern":
        places, indices, indptr = transposed(*self.structure(), self.shape[1])
        places = places if self._places is None else self._places[places]
        return SlicedPattern(indices, indptr, self.shape[::-1], places)

    def structure(self) -> tuple[Tensor, Tensor]:
        """New copies of the `indices` and `indptr` that this was made from."""
        m, lengths = self.shape[0], self._lengths
        if self._rows is not None:
            lengths = lengths.new_zeros(m + 1).index_add_(0, self._rows, lengths)
        dtype = index_dtype(self._stored, *self.shape)
        indptr, columns = offsets_of(lengths[:m], dtype), self._unsliced(self._columns)
        if columns.dtype is torch.int16:
            return rows_of(indptr, self._stored).to(dtype).add_(columns), indptr
        return columns.to(dtype), indptr

    def entries(self, arranged: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._unsliced(arranged), *self.structure()

    def short_slices(self) -> tuple[Tensor, Tensor | None, Tensor] | None:
        if self._piece_lanes or self._widest > _LONGEST_SHORT_ROW:
            return None
        return self._starts, self._rows, self._columns

    def arrange(self, values: Tensor) -> Tensor:
        sliced = values.new_zeros(self._size)
        self._rearrange(self._in_csr_order(values), sliced, to_slices=True)
        return sliced

    def restore(self, arranged: Tensor) -> Tensor:
        return self._in_callers_order(self._unsliced(arranged))

    def product(
        self, values: Tensor, dense: Tensor, out: Tensor, alpha: complex, beta: complex
    ) -> None:
        if values.ndim == 2:
            values = once_if_shared(self._in_csr_order, values)
        dense, factors = with_adjacent_columns(dense), scaling(alpha, beta, out)
        batch, _, k = extents(out)
        if batch * self._piece_lanes * k <= _MOST_PARTIAL_SUMS or k == 1:
            self._launch(values, dense, out, factors)
            return
        step = ceil_div(_MOST_PARTIAL_SUMS, batch * self._piece_lanes * 64) * 64
        for source, target in zip(dense.split(step, -1), out.split(step, -1), strict=True):
            self._launch(values, source, target, factors)

    def apply(
        self, values: Tensor, x: Tensor, out: Tensor, against: Tensor | None
    ) -> Tensor | None:
        return self._launch(values, x.T, out.T, (None, None), against, as_vectors=True)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        batch, m, k = left.shape
        left, right = with_adjacent_columns(left), with_adjacent_columns(right)
        out = left.new_empty((batch, self._stored))
        tile = tiles.sampling_lane_tile(min(k, 256), out.element_size())
        count = self._lanes // tile.lanes
        pointers = self._starts, self._rows, self._columns, self._firsts
        sizes = left.stride(), right.stride(), m, k, self._stored, count
        constants = *sizes, tile.lanes, tile.panel, tile.ahead, k > tile.panel
        kernel, arrays = sddmm.sample_entries, (left, right, out)
        launch(kernel, batch * count, self.device, pointers, arrays, constants, tile.warps)
        return self._in_callers_order(out)

    def _launch(
        self,
        values: Tensor,
        dense: Tensor,
        out: Tensor,
        factors: tuple[Tensor | None, Tensor | None],
        against: Tensor | None = None,
        as_vectors: bool = False,
    ) -> Tensor | None:
        """Queue a product, and return the shares of `againstᴴ out` if that is given."""
        alpha, beta = factors
        variant = alpha is None, beta is None, None if against is None else against.data_ptr() & 15
        plan = self.planned(self._plan, values, dense, out, as_vectors, variant)
        dots = None if against is None else out.new_empty(plan.dots_shape)
        pieces = out.new_empty(plan.pieces_shape, dtype=sum_dtype(out.dtype)) if plan.fold else None
        firsts = self._firsts if values.ndim == 2 else None
        plan.product(
            (self._starts, self._rows, self._columns, firsts),
            (values, dense, out, alpha, beta, pieces, against, dots),
        )
        if plan.fold:
            plan.fold((self._cut_rows, self._cut_starts), (pieces, out, alpha, beta))
        return dots

    def _plan(
        self, values: Tensor, dense: Tensor, out: Tensor, as_vectors: bool, variant: object
    ) -> _Plan:
        (batch, m, k), piece_lanes, split = extents(out), self._piece_lanes, self._split
        tile = tiles.lane_tile(1 if as_vectors else k, out.element_size(), split, piece_lanes > 0)
        count, panels = self._lanes // tile.lanes, batch * ceil_div(k, tile.panel)
        steps = values.stride(0) if values.ndim == 2 else 0, strides(dense), strides(out)
        sizes = *steps, m, k, count, piece_lanes, tile.lanes, tile.panel
        constants = *sizes, tile.ahead, tile.split
        product = Launch(csr.product, count * panels, self.device, constants, num_warps=tile.warps)
        return _Plan(product, self._plan_fold(out), (count, k), (batch, piece_lanes, k))

    def _plan_fold(self, out: Tensor) -> Launch | None:
        if not (cuts := len(self._cut_rows)):
            return None
        batch, _, k = extents(out)
        tile = tiles.folding_tile(k)
        constants = strides(out), k, cuts, self._piece_lanes, tile.lanes, tile.panel
        programs = batch * cuts * ceil_div(k, tile.panel)
        return Launch(csr.fold, programs, self.device, constants, num_warps=tile.warps)

    def _slice_columns(self, indices: Tensor) -> Tensor:
        """Offsets if they fit, which it is as quick to try as to ask. It waits for the device."""
        overflows = indices.new_zeros(1, dtype=torch.int32)
        lanes = self._starts, self._rows, self._firsts, self._lengths

        def sliced_as(dtype: torch.dtype) -> Tensor:
            sliced = indices.new_empty(self._size, dtype=dtype)
            pointers = *lanes, indices, sliced, overflows
            launch(csr.slice_columns, self._lanes // HEIGHT, self.device, pointers, (), ())
            return sliced

        columns = sliced_as(torch.int16)
        if overflows.item():
            columns = sliced_as(index_dtype(self.shape[1]))
            publish(self.device)
        return columns

    def _unsliced(self, sliced: Tensor) -> Tensor:
        plain = sliced.new_empty(self._stored)
        self._rearrange(plain, sliced, to_slices=False)
        return plain

    def _rearrange(self, plain: Tensor, sliced: Tensor, to_slices: bool) -> None:
        programs, pointers = self._lanes // HEIGHT, (self._starts, self._firsts, self._lengths)
        launch(csr.rearrange, programs, self.device, pointers, (plain, sliced), (to_slices,))

    def _in_csr_order(self, values: Tensor) -> Tensor:
        return values if self._places is None else values.index_select(-1, self._places)

    def _in_callers_order(self, values: Tensor) -> Tensor:
        if self._places is None:
            return values
        moved = torch.empty_like(values)
        moved[..., self._places] = values
        return moved
