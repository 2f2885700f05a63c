"""A BSR pattern on the device, and the launches that make up its products."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from ...indexing import rows_of
from .. import tiles
from ..csr.indexing import expanded
from ..interpreter import INTERPRETED
from ..launching import Launch, ceil_div, launch, scaling
from ..pattern import CudaPattern, extents, strides
from ..sddmm import kernels as sddmm
from . import kernels as bsr
from .layout import Blocks

_STACK_HEIGHT: Final = 128
# By height: the time that a block takes alone, over the time of a tall block of its width.
_COST_ALONE: Final = {16: 0.53, 32: 0.64, 64: 0.78}
# Forming a tall block takes as long as multiplying it with this many columns.
_STACKING_COLUMNS: Final = 400
# Values that take no more than this stay in L2 while each panel of the operand passes by.
_CACHED_BYTES: Final = 16 << 20
# Describing the factors to the copy engine takes host time, which so many multiplications hide.
_BULK_WORK: Final = 3 << 32


class BlockPattern(CudaPattern):
    """Blocks as they came. With `places`, block i is the caller's `places[i]`, transposed."""

    layout = "bsr"

    def __init__(
        self, blocks: Blocks, device: torch.device, places: np.ndarray | None = None
    ) -> None:
        self.shape, self.device, self._blocks = blocks.shape, device, blocks
        self._schedule = self.upload(blocks.schedule())
        self._rows = self.upload(rows_of(blocks.indptr))
        # The kernel reads one index ahead.
        self._columns = self.upload(np.append(blocks.indices, 0))
        self._places = None if places is None else self.upload(np.append(places, 0))
        self._is_hopper = INTERPRETED or torch.cuda.get_device_capability(device)[0] == 9

    @cached_property
    def T(self) -> "BlockPattern":
        blocks, places = self._blocks.transposed()
        return BlockPattern(blocks, self.device, places)

    def entries(self, arranged: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert self._places is None  # No matrix is made on a transposed pattern.
        blocks = self._blocks
        tables = self._columns[:-1], self.upload(blocks.indptr)
        places, indices, indptr = expanded(*tables, blocks.blocksize, self.shape[1])
        return arranged[places], indices, indptr

    def new_result(self, dense: Tensor) -> Tensor:
        if dense.ndim > 1 and _is_column_major(dense):
            return dense.new_empty((*dense.shape[:-2], dense.shape[-1], self.shape[0])).mT
        return super().new_result(dense)

    def apply(
        self, values: Tensor, x: Tensor, out: Tensor, against: Tensor | None
    ) -> Tensor | None:
        self.product(values, x.T, out.T, 1, 0)
        # Not `vecdot`, which autocast would narrow.
        return None if against is None else (against.conj() * out).sum(1)[None]

    def product(
        self, values: Tensor, dense: Tensor, out: Tensor, alpha: complex, beta: complex
    ) -> None:
        (batch, _, k), factors = extents(out), scaling(alpha, beta, out)
        if k <= tiles.most_vectors(out.element_size()):
            variant = factors[0] is None, factors[1] is None
            product = self.planned(self._plan_vectors, values, dense, out, variant)
            product((self._schedule, self._columns, self._places), (values, dense, out, *factors))
            return
        if values.dtype != dense.dtype:  # The tensor cores take factors of one type.
            values = values.to(dense.dtype)
        if not self._stacking_pays(out):
            self._launch(values, dense, out, factors)
            return
        tall, stacked = self._stack(values, batch)
        panel = tall._tile(out).panel
        marks = batch * tall._schedule.shape[0] * ceil_div(k, panel)
        spoilt = out.new_empty(marks, dtype=torch.int32)
        tall._launch(stacked, dense, out, factors, spoilt)
        # A gap's zero times an infinity is a NaN that the true product need not have.
        self._launch(values, dense, out, factors, spoilt, repaired_panel=panel)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        (batch, _, k), (height, width) = left.shape, self._blocks.blocksize
        count = len(self._blocks.indices)
        out = left.new_empty((batch, count * height * width))
        tile = tiles.sampling_block_tile(height, width, k, out.dtype)
        programs = batch * count * ceil_div(height, tile.rows) * ceil_div(width, tile.panel)
        sizes = left.stride(), right.stride(), k, count, height, width
        launch(
            sddmm.sample_blocks,
            programs,
            self.device,
            (self._rows, self._columns),
            (left, right, out),
            (*sizes, tile.rows, tile.depth, tile.panel, *tiles.dot_options(out.dtype)),
            tile.warps,
            tile.stages,
        )
        return out

    def _tile(self, out: Tensor) -> tiles.BlockTile:
        k = extents(out)[2]
        return tiles.block_tile(*self._blocks.blocksize, k, out.dtype, self._is_hopper)

    def _launch(
        self,
        values: Tensor,
        dense: Tensor,
        out: Tensor,
        factors: tuple[Tensor | None, Tensor | None],
        spoilt: Tensor | None = None,
        repaired_panel: int = 0,
    ) -> None:
        alpha, beta = factors
        variant = alpha is None, beta is None, spoilt is None, tiles.precision(out.dtype)
        product, tilings = self.planned(self._plan, values, dense, out, repaired_panel, variant)
        tables = self._schedule, self._columns, self._places, spoilt
        descriptors = ((values, *tilings[0]), (dense, *tilings[1])) if tilings else (None, None)
        product((*tables, *descriptors), (values, dense, out, alpha, beta))

    def _plan(
        self, values: Tensor, dense: Tensor, out: Tensor, repaired_panel: int, variant: object
    ) -> tuple[Launch, tuple[Any, Any] | None]:
        (batch, m, k), (height, width) = extents(out), self._blocks.blocksize
        tile, repairs, block_rows = self._tile(out), 0, self._schedule.shape[0]
        if repaired_panel:
            tile, repairs = replace(tile, panel=repaired_panel, bulk=False), _STACK_HEIGHT // height
        row_tiles = block_rows * ceil_div(height, tile.rows)
        is_cached = tile.rows < 128 or values.shape[-1] * values.element_size() <= _CACHED_BYTES
        group = row_tiles if is_cached else 16
        steps = values.stride(0) if values.ndim == 2 else 0, strides(dense), strides(out)
        sizes = m, k, block_rows, group, height, width, tile.rows, tile.depth, tile.panel
        modes = tile.flip, _is_column_major(dense), repairs, *tiles.dot_options(out.dtype)
        product = Launch(
            bsr.product,
            batch * row_tiles * ceil_div(k, tile.panel),
            self.device,
            (*steps, *sizes, *modes),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return product, self._tilings(values, dense, tile)

    def _plan_vectors(self, values: Tensor, dense: Tensor, out: Tensor, variant: object) -> Launch:
        (batch, _, k), (height, width) = extents(out), self._blocks.blocksize
        block_rows = self._schedule.shape[0]
        length = len(self._blocks.indices) * width // max(block_rows, 1)
        tile = tiles.strip_tile(height, length, values.element_size(), self._places is not None)
        steps = values.stride(0) if values.ndim == 2 else 0, strides(dense), strides(out)
        constants = *steps, k, block_rows, height, width, tile.rows, tile.depth
        programs = batch * block_rows * ceil_div(height, tile.rows) * k
        return Launch(bsr.vector_product, programs, self.device, constants, num_warps=tile.warps)

    def _tilings(
        self, values: Tensor, dense: Tensor, tile: tiles.BlockTile
    ) -> tuple[Any, Any] | None:
        """Each factor's shape, strides and box for the copy engine, if it can and should fetch."""
        (batch, n, k), (height, width) = extents(dense), self._blocks.blocksize
        count, (_, down, across) = len(self._blocks.indices), strides(dense)
        is_worth_it = tile.bulk and k >= 128 and count * height * width * k >= _BULK_WORK
        if not is_worth_it or batch > 1 or height % tile.rows or width % tile.depth:
            return None
        value_shape, value_box = (count * height, width), [tile.rows, tile.depth]
        if self._places is not None:
            value_shape, value_box = (count * width, height), [tile.depth, tile.rows]
        shape, steps, box = (n, k), (down, across), [tile.depth, tile.panel]
        if _is_column_major(dense):
            shape, steps, box = shape[::-1], steps[::-1], box[::-1]
        misaligned = (values.data_ptr() | dense.data_ptr() | steps[0] * dense.element_size()) % 16
        in_range = max(value_shape[0], n, k) < 1 << 31
        if misaligned or not in_range or steps[1] != 1 or steps[0] < shape[1]:
            return None
        return (value_shape, (value_shape[1], 1), value_box), (shape, steps, box)

    def _stacking_pays(self, out: Tensor) -> bool:
        height, width = self._blocks.blocksize
        if height not in _COST_ALONE or width not in (16, 32, 64, 128) or out.element_size() > 2:
            return False
        k = extents(out)[2]
        if k < _STACKING_COLUMNS // 2 or self._stacks is None:
            return False
        stacked = self._stacks[1].shape[0] * (k + _STACKING_COLUMNS)
        return stacked < len(self._blocks.indices) * k * _COST_ALONE[height]

    @cached_property
    def _stacks(self) -> tuple["BlockPattern", Tensor] | None:
        found = self._blocks.stacked(_STACK_HEIGHT // self._blocks.blocksize[0])
        if found is None:
            return None
        blocks, sources = found
        if self._places is not None:
            sources = np.where(sources < 0, -1, self._places.cpu().numpy()[sources])
        return BlockPattern(blocks, self.device), self.upload(sources)

    def _stack(self, values: Tensor, batch: int) -> tuple["BlockPattern", Tensor]:
        """The pattern of tall blocks and their values, which last for one product."""
        assert self._stacks is not None
        (tall, sources), (height, width) = self._stacks, self._blocks.blocksize
        count, levels = sources.shape
        stride = values.stride(0) if values.ndim == 2 else 0
        items = batch if stride else 1
        stacked = values.new_empty((items, count * _STACK_HEIGHT * width))
        constants = stride, count, height, width, levels, self._places is not None
        launch(bsr.stack, items * count, self.device, (sources, values, stacked), (), constants)
        return tall, stacked.expand(batch, -1)


def _is_column_major(dense: Tensor) -> bool:
    _, down, across = strides(dense)
    return down == 1 and across != 1
