"""Attention on the CPU: brings operands into the form that `softmax` takes, and cuts the work."""

import sys
from functools import cached_property
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsekit.kernels.cpu import softmax
from sparsekit.kernels.cpu.pool import get_num_threads, task_count
from sparsekit.kernels.cpu.simd import REGISTER_BYTES
from sparsekit.kernels.interface import Attention
from sparsekit.kernels.masks import TiledMask

# The keys and values of a tile of this size stay in L2 while a unit's panels pass over them.
_BEST_TILE: Final = 128
# Each task has its own scratch memory, so there are only enough for threads to even out.
_TASKS_PER_THREAD: Final = 16


class CpuAttention(Attention):
    """Tiles of any size are skipped as they are. bfloat16 is computed in float32."""

    dtypes = ("float32", "float64", "bfloat16")
    max_head_dim = sys.maxsize

    def __init__(self, mask: TiledMask) -> None:
        self.mask = mask if mask.block_size % _BEST_TILE else mask.retiled(_BEST_TILE)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        operands = [_as_array(each) for each in (q, k, v)]
        out, lse = _empty(q, *q.shape[:3], v.shape[3]), _empty(q, *q.shape[:3])
        cuts, scratch = self._share(self.mask, q, q, v, copies=1)
        softmax.forward(
            *(len(scratch), cuts, scratch, self._by_queries, q.shape[1], float(scale)),
            *(*operands, _as_array(out), _as_array(lse)),
        )
        return out.to(q.dtype), lse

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
            cuts, scratch = self._share(mask, grads[0], q, v, copies=2)
            softmax.backward(
                *(len(scratch), cuts, scratch, tiles, q.shape[1], float(scale), by_keys),
                *(mine, theirs, _as_array(lse), delta, tuple(map(_as_array, grads))),
            )
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)

    @cached_property
    def _by_queries(self) -> softmax.Tiles:
        return _tiles(self.mask, self.mask.T)

    @cached_property
    def _by_keys(self) -> softmax.Tiles:
        return _tiles(self.mask.T, self.mask)

    @staticmethod
    def _share(
        mask: TiledMask, own: Tensor, q: Tensor, v: Tensor, copies: int
    ) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """Cut the blocks of `own` into tasks with equally many tiles, and give each its scratch.

        No sum crosses a cut, so the result does not depend on how many there are. The scratch has
        `copies` of a unit's panels for `q` and for `v`, and of one panel's scores.
        """
        (batch, heads), size, dims = q.shape[:2], mask.block_size, q.shape[3] + v.shape[3]
        tiles = mask.kept_per_row.repeat(heads // mask.planes, axis=0)
        tiles = tiles.reshape(own.shape[1], -1, mask.grid[0]).sum(1)
        work = np.tile(4 * tiles.ravel() + 1, batch).cumsum()  # An empty block is still written.
        # A product's multiply-adds are some 16 times as quick as a sparse matrix's.
        worthwhile = task_count(int(work[-1]) * size * size * dims // 64)
        tasks = min(worthwhile, len(work), _TASKS_PER_THREAD * get_num_threads())
        cuts = np.searchsorted(work, np.arange(tasks + 1) * work[-1] // tasks, "right")

        lanes = softmax.PANEL_REGISTERS * REGISTER_BYTES // max(q.itemsize, 4)
        width = -(-size // lanes) * lanes
        return cuts, _empty(q, tasks, width * (copies * (dims + lanes) + 2)).numpy()


def _tiles(mask: TiledMask, transpose: TiledMask) -> softmax.Tiles:
    bits = np.append(transpose.bits, np.zeros(4, np.uint8))
    return softmax.Tiles(
        int(mask.block_size), int(mask.planes), mask.indptr, mask.columns, mask.kinds, bits
    )


def _empty(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _as_array(tensor: Tensor) -> NDArray[Any]:
    """Contiguous and at least float32, with the batch folded into the heads. Shared if it is so."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    wide = tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()
    return wide.flatten(0, 1).numpy(force=True)
