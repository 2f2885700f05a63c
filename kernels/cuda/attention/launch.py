"""Attention on a GPU: a mask's schedules, and the launches."""

import math
import warnings
from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Size, Tensor

from ...masks import FULL, TiledMask
from ...optional import Attention
from ...runtime.torch_internals import allocator
from .. import tiles
from ..interpreter import INTERPRETED
from ..launching import Launch, ceil_div, power_of_two, stream_state
from ..tiles import AttentionTile
from . import kernels as attention
from . import self_test
from .self_test import Variant

_LEAST_BLOCK, _MOST_BLOCK = 16, 128
_MOST_ORDER_BYTES = 64 << 20
_MOST_FORMS = 16


class Schedule:
    """A mask's lines on the device.

    Line `i` has its full tiles in `bounds[2i] : bounds[2i + 1]` and its partial ones from there to
    `bounds[2i + 2]`. `columns` has a spare entry, since kernels read one ahead. `words` holds the
    partial tiles as (kind, word, row), with 32 columns to a word, so that a warp's rows adjoin.
    """

    def __init__(self, mask: TiledMask, device: torch.device) -> None:
        self.mask, self._device, self._orders = mask, device, dict[Any, Tensor]()
        self._recorded_orders: dict[Any, Tensor] = {}
        plane, row, _ = mask.coordinates()
        parts = 2 * (plane * mask.grid[0] + row) + (mask.kinds != FULL)
        bounds = np.append(0, np.bincount(parts, minlength=2 * (len(mask.indptr) - 1)).cumsum())
        by_part = parts.argsort(kind="stable")
        bits = np.pad(mask.bits, ((0, not len(mask.bits)), (0, 0), (0, -mask.bits.shape[2] % 4)))
        columns, kinds = np.append(mask.columns[by_part], 0), mask.kinds[by_part]
        self.tables = tuple(map(self._upload, (bounds, columns, kinds, bits.view(np.int32).mT)))

    def order(self, batch: int, heads: int) -> Tensor:
        """Every (item, head, block row), flat, in the order in which they should start.

        Long rows go first, so that none is left to run alone at the end. Rows within a factor of
        two of each other go head by head, which keeps a head's operands in the cache. The order
        and the tables are then safe to use on the current stream.
        """
        shape, is_gpu = (batch, heads), self._device.type == "cuda"
        is_recording = is_gpu and torch.cuda.is_current_stream_capturing()
        if (order := self._orders.get(shape, self._recorded_orders.get(shape))) is None:
            if is_recording:
                raise RuntimeError(
                    "attention cannot be recorded in a CUDA graph before it has run with this mask "
                    "and these shapes; make the same call once, just before recording"
                )
            order = self._upload(self._sorted_rows(batch, heads))
            self._keep(shape, order)
        if is_recording:
            self._recorded_orders[shape] = order  # For good, since a graph will point at it.
        elif is_gpu:  # They may be dropped while this stream has still to read them.
            stream = torch.cuda.current_stream(self._device)
            for table in order, *self.tables:
                table.record_stream(stream)
        return order

    def _sorted_rows(self, batch: int, heads: int) -> np.ndarray:
        common = math.lcm(heads, self.mask.planes)
        work = self.mask.kept_per_row.repeat(common // self.mask.planes, 0)
        work = np.tile(work.reshape(heads, common // heads, -1).sum(1), (batch, 1))
        sequences = np.arange(batch * heads).repeat(work.shape[1])
        classes = np.log2(work.max() / np.maximum(work, 1)).astype(int)
        return np.asarray(np.lexsort((-work.ravel(), sequences, classes.ravel())))

    def _keep(self, shape: tuple[int, int], order: Tensor) -> None:
        """Keep a new order, and as many of the latest as fit. Other threads see a whole table."""
        earlier = list(self._orders.copy().items())
        excess = order.nbytes + sum(each.nbytes for _, each in earlier) - _MOST_ORDER_BYTES
        while earlier and excess > 0:
            excess -= earlier.pop(0)[1].nbytes
        self._orders = dict(earlier) | {shape: order}

    def _upload(self, table: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(table, np.int32)).to(self._device)


class _Step(NamedTuple):
    """A kernel, with all its arguments but the operands. A call returns its results."""

    launch: Launch
    tile: AttentionTile
    tables: tuple[Tensor, ...]
    boxes: list[list[int]]
    """The shapes in which the copy engine fetches `q`, `k`, `v` and the output's gradient."""
    allocators: list[Callable[[], Tensor]]

    def __call__(self, operands: tuple[Tensor, ...], *others: Tensor | None) -> list[Tensor]:
        pairs = zip(operands, self.boxes, strict=False)
        described = [(operand, operand.shape, operand.stride(), box) for operand, box in pairs]
        results = [allocate() for allocate in self.allocators]
        self.launch((*self.tables, *described, *others, *results))
        return results


class CudaAttention(Attention):
    """Tensors in host memory are copied to the GPU, and their results back."""

    dtypes = "float32", "bfloat16", "float16"
    max_head_dim = 256
    is_self_contained = True

    def __init__(
        self, mask: TiledMask, device: torch.device, fixed_tiles: tuple[AttentionTile, ...] = ()
    ) -> None:
        # The largest power of two that divides the blocks skips exactly what they skip.
        size = mask.block_size & -mask.block_size
        if size < _LEAST_BLOCK:
            size = power_of_two(mask.block_size // 2, _LEAST_BLOCK, _MOST_BLOCK)
        self.mask, self._device = mask.retiled(min(size, _MOST_BLOCK)), device
        self._fixed_tiles = fixed_tiles
        self._steps: dict[tuple[Any, ...], tuple[_Step, ...]] = {}

    @cached_property
    def _rows(self) -> Schedule:
        return Schedule(self.mask, self._device)

    @cached_property
    def _columns(self) -> Schedule:
        return Schedule(self.mask.T, self._device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        home = q.device
        if scale < 1e-30:  # The kernel finds a row's largest score first, so order must survive.
            q, scale = (q * -1, -scale) if scale < -1e-30 else (q * scale, 1.0)
        (step,) = self._prepared(q, v, scale, 0)
        out, lse = step((self._readable(q), self._readable(k), self._readable(v)))
        return (out, lse) if home == self._device else (out.to(home), lse.to(home))

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        home = q.device
        operands = tuple(map(self._readable, (q, k, v, grad_out)))
        out, lse = self._contiguous(out), self._contiguous(lse)
        grad_lse = None if grad_lse is None else self._contiguous(grad_lse)
        by_row, by_column = self._prepared(q, v, scale, 1 if grad_lse is None else 2)
        statistics, dq = by_row(operands, out, lse, grad_lse)
        dk, dv = by_column(operands, statistics)
        return (dq, dk, dv) if home == self._device else (dq.to(home), dk.to(home), dv.to(home))

    def _prepared(self, q: Tensor, v: Tensor, scale: float, gradients: int) -> tuple[_Step, ...]:
        """A pass's launches, planned once for each form of call, as Python outlasts a kernel."""
        form = q.shape, v.shape, q.dtype, tiles.precision(q.dtype), scale, gradients
        key = form if INTERPRETED else (*form, *stream_state(self._device))
        if (steps := self._steps.get(key)) is None:
            if len(self._steps) >= _MOST_FORMS:
                self._steps = {}
            steps = self._steps[key] = self._plan(*form)
        return steps

    def _plan(
        self, q: Size, v: Size, dtype: torch.dtype, precision: str, scale: float, gradients: int
    ) -> tuple[_Step, ...]:
        (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = q, v
        size, is_masked = self.mask.block_size, len(self.mask.bits) > 0
        variant = Variant(
            self._device, dtype, precision, dim, value_dim, size, is_masked, gradients
        )
        for_results, for_queries, for_keys = self._fixed_tiles or _tried_tiles(variant)
        # Three TF32 products are about as exact as one in float32, and run on the tensor cores.
        products = tiles.dot_options(dtype)[0], "tf32" if precision == "tf32" else "tf32x3"

        def step(kernel: object, tile: AttentionTile, *results: tuple[Any, torch.dtype]) -> _Step:
            """A program for every `tile.own` queries, or keys."""
            by_keys = kernel is attention.key_gradients
            schedule = self._columns if by_keys else self._rows
            mask, order = schedule.mask, schedule.order(batch, key_heads if by_keys else heads)
            numbers = (mask.grid[1], scale) if by_keys else (scale,)
            sizes = mask.shape[0], mask.grid[0], heads, heads // key_heads, heads // mask.planes
            layout = dim, value_dim, size, tile.own, tile.step, tile.held, is_masked
            constants = *numbers, *sizes, *layout, *products
            launch = _launch(kernel, len(order) * size // tile.own, variant, tile, constants)
            down, across = (tile.step, tile.own) if by_keys else (tile.own, tile.step)
            fetched = (down, dim), (across, dim), (across, value_dim), (down, value_dim)
            boxes = [[1, 1, tokens, power_of_two(width, 16, 256)] for tokens, width in fetched]
            allocators = [allocator(*result, self._device) for result in results]
            return _Step(launch, tile, (order, *schedule.tables), boxes, allocators)

        if not gradients:
            out, lse = (batch, heads, queries, value_dim), (batch, heads, queries)
            return (step(attention.forward, for_results, (out, dtype), (lse, torch.float32)),)
        statistics, k = (batch, heads, 2, self.mask.grid[0] * size), (batch, key_heads, keys, dim)
        return (
            step(attention.query_gradients, for_queries, (statistics, torch.float32), (q, dtype)),
            step(attention.key_gradients, for_keys, (k, dtype), (v, dtype)),
        )

    def _contiguous(self, tensor: Tensor) -> Tensor:
        """The tensor on the GPU, and aligned as a `Launch` needs."""
        if tensor.device == self._device and tensor.is_contiguous() and not tensor.data_ptr() % 16:
            return tensor
        return tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)

    def _readable(self, tensor: Tensor) -> Tensor:
        """The tensor where the copy engine can read it: adjacent features, and aligned tokens."""
        if tensor.device != self._device:
            tensor = tensor.to(self._device)
        unit = 16 // tensor.itemsize
        items, heads, tokens, features = tensor.stride()
        is_aligned = not ((items | heads | tokens) % unit or tensor.data_ptr() % 16)
        if is_aligned and features == 1 and items and heads and tokens:
            return tensor
        *leading, dim = tensor.shape
        return tensor.new_empty((*leading, ceil_div(dim, unit) * unit))[..., :dim].copy_(tensor)


@cache
def _tried_tiles(variant: Variant) -> tuple[AttentionTile, ...]:
    """The fastest tiles, if they pass their trial, and otherwise those that need least of ptxas."""
    device, size, dims = variant.device, variant.block_size, (variant.dim, variant.value_dim)
    is_hopper = INTERPRETED or torch.cuda.get_device_capability(device)[0] == 9
    fastest = tiles.attention_tiles(size, *dims, variant.dtype.itemsize, is_hopper)
    if not self_test.IS_NEEDED:
        return fastest
    mask = self_test.mask_for(variant)
    if self_test.passes(CudaAttention(mask, device, fastest), variant):
        return fastest
    fault = (
        f"Triton {triton.__version__} compiles attention wrongly for {variant.dtype}, head sizes "
        f"{dims} and blocks of {size}"
    )
    if not self_test.passes(CudaAttention(mask, device, tiles.PLAIN_ATTENTION), variant):
        raise RuntimeError(f"{fault}; use another version of Triton, or another head size")
    warnings.warn(f"{fault}, so much slower kernels run instead", RuntimeWarning, stacklevel=2)
    return tiles.PLAIN_ATTENTION


@lru_cache(1024)
def _launch(
    kernel: object, programs: int, variant: Variant, tile: AttentionTile, constants: tuple[Any, ...]
) -> Launch:
    """Shared by all masks, so that a new one does not go through Triton's dispatch again."""
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}
    return Launch(kernel, programs, variant.device, constants, **options)
