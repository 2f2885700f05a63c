"""Attention on the CPU: brings operands into the form that its kernels take, and cuts the work."""

import math
import sys
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...masks import BandMask, Bits, TiledMask, transposed
from ...optional import Attention
from ...runtime.pool import get_num_threads, task_count
from ...runtime.simd import REGISTER_BYTES
from ...runtime.torch_internals import allocator
from . import decoding
from . import kernels as attention
from .operands import Strided, Tiles

# The keys and values of a tile of this size stay in L2 while a unit's panels pass over them.
_BEST_TILE: Final = 128
# Each task has its own scratch memory, so there are only enough for threads to even out.
_TASKS_PER_THREAD: Final = 16
# Decoding cuts its work into about so many units, as long as each is left with so many keys.
_DECODING_UNITS: Final = 64
_LEAST_KEYS: Final = 1024


class CpuAttention(Attention):
    """Tiles of any size are skipped as they are. bfloat16 is computed in float32."""

    dtypes = ("float32", "float64", "bfloat16")
    max_head_dim = sys.maxsize
    forward_ignores_padding = is_self_contained = True

    def __init__(self, mask: TiledMask) -> None:
        self.mask = mask if mask.block_size % _BEST_TILE else mask.retiled(_BEST_TILE)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        if self._is_decoding(q):
            out, lse = self._decode(q, k, v, float(scale))
        else:
            out, lse = self._by_panels(q, _readable(k), _readable(v), float(scale))
        return out.bfloat16() if q.dtype is torch.bfloat16 else out, lse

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
        if self._is_decoding(q):
            # The probabilities need an `lse` from scores that are rounded as theirs will be.
            k, v = _readable(k), _readable(v)
            _, lse = self._by_panels(q, k, v, float(scale))
        queries, keys = (_as_array(q), _as_array(grad_out)), (_as_array(k), _as_array(v))
        with np.errstate(all="ignore"):
            delta = np.einsum("hid,hid->hi", queries[1], _as_array(out))
            if grad_lse is not None:
                delta -= _as_array(grad_lse)
        dq, dk, dv = (_empty(each, *each.shape) for each in (q, k, v))
        for by_keys, mask, tiles, mine, theirs, grads in (
            (False, self.mask, self._by_queries, queries, keys, (dq, dq)),
            (True, self.mask.T, self._by_keys, keys, queries, (dk, dv)),
        ):
            cuts, scratch = _share(mask, grads[0], q, v)
            attention.backward(
                *(len(scratch), cuts, scratch, tiles, q.shape[1], float(scale), by_keys),
                *(mine, theirs, _as_array(lse), delta, tuple(map(_as_array, grads))),
            )
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)

    def _is_decoding(self, q: Tensor) -> bool:
        """Whether the queries are one block row, and would fill at most half of a panel."""
        return (queries := q.shape[2]) == 1 or queries <= min(
            self.mask.block_size, _panel_lanes(q) // 2
        )

    def _by_panels(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = _empty(q, *q.shape[:3], v.shape[3]), _empty(q, *q.shape[:3])
        cuts, scratch = _share(self.mask, q, q, v)
        attention.forward(
            *(len(scratch), cuts, scratch, self._by_queries, q.shape[1], scale),
            *(_as_array(q), _strided(k), _strided(v), _as_array(out), _as_array(lse)),
        )
        return out, lse

    def _decode(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """A short step is mostly Python, so each operand is asked for its layout just once."""
        own, keys, values, mask = _strided(q), _strided(k), _strided(v), self.mask
        if not (own[7] == keys[7] == values[7] == 1 and own[8] and keys[8] and values[8]):
            return self._decode(_readable(q), _readable(k), _readable(v), scale)
        if isinstance(mask, BandMask):
            tiles, band = None, (mask.start, mask.stop)
            kept = min(mask.stop + own[2] - 1, keys[2]) - max(mask.start, 0)
        else:
            tiles, band, kept = self._for_decoding, (0, 0), self._longest_row
        cut = _cut(own[:4], own[9], keys[1], values[3], mask.planes, -(-kept // _BEST_TILE))
        tasks, members, parts, new_scratch, new_out, new_lse = cut
        scratch, out, lse = new_scratch(), new_out(), new_lse()
        numbers = *band, members, parts, out.data_ptr(), lse.data_ptr(), *own, *keys, *values
        decoding.decode(tasks, scratch, tiles, scale, numbers)
        if parts > 1:
            decoding.merge(scratch, members, parts, out.numpy(), lse.numpy())
        return out, lse

    @cached_property
    def _longest_row(self) -> int:
        return int(self.mask.kept_per_row.max()) * self.mask.block_size

    @cached_property
    def _by_queries(self) -> Tiles:
        return _tiles(self.mask, transposed(self.mask.bits))

    @cached_property
    def _by_keys(self) -> Tiles:
        return _tiles(self.mask.T, self.mask.bits)

    @cached_property
    def _for_decoding(self) -> Tiles:
        return _tiles(self.mask, self.mask.bits)


def _share(
    mask: TiledMask, own: Tensor, q: Tensor, v: Tensor
) -> tuple[NDArray[np.int64], np.ndarray]:
    """Cut the blocks of `own` into tasks with equally many tiles, and give each its scratch.

    No sum crosses a cut, so the result does not depend on how many there are. For each token of a
    block, the scratch has two numbers, and two rows each like `q`'s, `v`'s and a panel's scores.
    """
    (batch, heads), size, dims = q.shape[:2], mask.block_size, q.shape[3] + v.shape[3]
    tiles = mask.kept_per_row.repeat(heads // mask.planes, axis=0)
    tiles = tiles.reshape(own.shape[1], -1, mask.grid[0]).sum(1)
    work = np.tile(4 * tiles.ravel() + 1, batch).cumsum()  # An empty block is still written.
    # A product's multiply-adds are some 16 times as quick as a sparse matrix's.
    tasks = task_count(int(work[-1]) * size * size * dims // 64)
    tasks = min(tasks, len(work), _TASKS_PER_THREAD * get_num_threads())
    cuts = np.searchsorted(work, np.arange(tasks + 1) * work[-1] // tasks, "right")

    lanes = _panel_lanes(q)
    width = -(-size // lanes) * lanes
    return cuts, _empty(q, tasks, 2 * width * (1 + dims + lanes)).numpy()


@lru_cache(256)
def _cut(
    q: tuple[int, ...], itemsize: int, kv_heads: int, value_dim: int, planes: int, tiles: int
) -> tuple[int, int, int, Callable[[], np.ndarray], Callable[[], Tensor], Callable[[], Tensor]]:
    """For `decoding.decode`: tasks, members, parts, and what makes the scratch, `out` and `lse`.

    Threads share a long row of keys in parts, whose number depends on the problem alone.
    """
    (batch, heads, queries, dim), keys = q, tiles * _BEST_TILE
    members = math.gcd(heads // planes, heads // kv_heads)
    groups, rows = batch * heads // members, members * queries
    parts = max(min(_DECODING_UNITS // groups, keys // _LEAST_KEYS), 1)
    # These multiply-adds are some 8 times as quick as a sparse matrix's, whose entries take 3 times
    # as long to read.
    tasks = min(task_count(groups * keys * (dim + value_dim) * (rows + 3) // 8), groups * parts)
    for_a_task = decoding.DECODING_KEYS * (1 + dim + value_dim) + rows * dim
    size = groups * parts * rows * (value_dim + 2) + tasks * for_a_task
    dtype, cpu = torch.float64 if itemsize == 8 else torch.float32, torch.device("cpu")
    new_out, new_lse = allocator((*q[:3], value_dim), dtype, cpu), allocator(q[:3], dtype, cpu)
    return tasks, members, parts, partial(np.empty, size, f"f{dtype.itemsize}"), new_out, new_lse


def _panel_lanes(q: Tensor) -> int:
    return attention.PANEL_REGISTERS * REGISTER_BYTES // max(q.itemsize, 4)


def _tiles(mask: TiledMask, bits: Bits) -> Tiles:
    padded = np.append(bits, np.zeros(4, np.uint8))
    return Tiles(
        int(mask.block_size), int(mask.planes), mask.indptr, mask.columns, mask.kinds, padded
    )


def _readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy, that `_strided` can describe."""
    is_readable = tensor.stride()[3] == 1 and tensor.data_ptr()  # Lazy zeros have no memory.
    return tensor if is_readable else tensor.new_empty(tensor.shape).copy_(tensor)


def _strided(tensor: Tensor) -> Strided:
    """The caller must keep the tensor for as long as this is used."""
    return (*tensor.shape, *tensor.stride(), tensor.data_ptr(), tensor.itemsize)


def _empty(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _as_array(tensor: Tensor) -> np.ndarray:
    """Contiguous and at least float32, with the batch folded into the heads. Shared if it is so."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    wide = tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()
    return wide.flatten(0, 1).numpy(force=True)
