"""Attention on a logical core: lays operands out for `kernels`, launches it, and undoes the layout.

The layouts are made by torch, wherever the operands lie. Only the kernels' arguments cross over.
"""

from functools import cached_property
from itertools import chain
from math import gcd
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array
from ...interface import Backend
from ...masks import TiledMask
from ...optional import Attention
from ..bsr.layout import BLOCK
from ..device import LogicalCore
from ..hardware import MAX_TENSOR_BYTES, PARTITIONS
from .layout import Schedule, jobs_of, schedules

# A tile of dk and dv against one of dq. In float32 the Tensor engine sets the pace, and narrow
# matmuls wait for their stationary tiles; in bfloat16 it is the Vector engine, and what differs
# is mostly that there are two gradients to scale and store.
_KEY_WEIGHTS: Final = {torch.float32: 4 / 3, torch.bfloat16: 1.15}


class NeuronAttention(Attention):
    """The mask in tiles of 128, whatever size it came in."""

    dtypes = ("float32", "bfloat16")
    max_head_dim = PARTITIONS

    def __init__(self, backend: Backend[Array, Any], core: LogicalCore, mask: TiledMask) -> None:
        self._backend, self._core = backend, core
        self.mask = mask.retiled(BLOCK)
        self._backward_schedules: dict[torch.dtype, list[Schedule]] = {}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        launches, layout = self._forward_schedules, _Layout(self.mask, q, v)
        self._check_size(layout, launches, q.itemsize)
        operands = (
            self._features_first(layout.of_queries(q)),
            self._features_first(layout.of_keys(k)),
            self._tokens_first(layout.of_keys(v)),
        )
        results = self._launch(self._core.kernels.attention.attend, launches, operands, scale)
        out, statistics = (
            layout.restore(self._joined(q, parts), self._slots(launches, False), q.shape[2])
            for parts in zip(*results, strict=True)
        )
        offset, total = statistics.unbind(3)
        # The chip's logarithm is not specified at 0.
        return out[..., : v.shape[3]], torch.where(total == 0, -torch.inf, total.log() - offset)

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
        if q.dtype not in self._backward_schedules:
            pool = jobs_of(self.mask, False) + jobs_of(self.mask, True)
            self._backward_schedules[q.dtype] = schedules(pool, _KEY_WEIGHTS[q.dtype])
        launches, layout = self._backward_schedules[q.dtype], _Layout(self.mask, q, v)
        self._check_size(layout, launches, 4)

        delta = (grad_out.float() * out.float()).sum(3) - (0 if grad_lse is None else grad_lse)
        statistics = torch.stack([torch.where(lse == -torch.inf, 0, -lse), delta], 3)
        queries, grads, keys = layout.of_queries(q), layout.of_queries(grad_out), layout.of_keys(k)
        operands = (
            *map(self._features_first, (queries, grads)),
            *map(self._tokens_first, (layout.of_queries(statistics, 2), queries, grads)),
            *map(self._features_first, (keys, layout.of_keys(v))),
            self._tokens_first(keys),
        )
        kernel = self._core.kernels.attention.differentiate
        results = self._joined(q, self._launch(kernel, launches, operands, scale))

        dq = layout.restore(results, self._slots(launches, False), q.shape[2])[..., : q.shape[3]]
        dk, dv = (
            layout.restore(results, self._slots(launches, True, offset), k.shape[2])
            .unflatten(1, (k.shape[1], -1))
            .sum(2)[..., :dim]
            for offset, dim in enumerate((k.shape[3], v.shape[3]))
        )
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)

    @cached_property
    def _forward_schedules(self) -> list[Schedule]:
        return schedules(jobs_of(self.mask, False))

    @cached_property
    def _dropped(self) -> Array | None:
        if not len(self.mask.bits):
            return None
        return self._core.upload((~self.mask.partial_tiles()).view(np.uint8).swapaxes(0, 1)[None])

    def _launch(
        self, kernel: Any, launches: list[Schedule], operands: tuple[Array, ...], scale: float
    ) -> list[Any]:
        common = *operands, self._dropped, self._core.constant(scale, 1, "float32")
        return [self._core.launch(kernel, *common, launch.key) for launch in launches]

    def _features_first(self, blocks: Tensor) -> Array:
        return self._backend.to_device(blocks.permute(0, 3, 1, 2).contiguous())

    def _tokens_first(self, blocks: Tensor) -> Array:
        return self._backend.to_device(blocks.permute(0, 2, 1, 3).contiguous())

    def _joined(self, q: Tensor, parts: Any) -> Tensor:
        """The launches' slots, where `q` lies, after a slot of zeros."""
        tensors = [self._backend.like(q, part) for part in parts]
        return torch.cat([torch.zeros_like(tensors[0][:, :, :1]), *tensors], 2)

    def _slots(self, launches: list[Schedule], by_keys: bool, offset: int = 0) -> Tensor:
        """Where `_joined` has each block of an axis. Those that meet nothing get the zeros."""
        slots, first = np.zeros(self.mask.planes * self.mask.grid[by_keys], np.int32), 1 + offset
        for launch in launches:
            for job in chain(*launch.shares):
                if job.by_keys == by_keys:
                    slots[job.block] = first + job.slot
            first += launch.slots
        return torch.from_numpy(slots)

    def _check_size(self, layout: "_Layout", launches: list[Schedule], itemsize: int) -> None:
        slots = 1 + sum(launch.slots for launch in launches)
        if (size := layout.largest(slots) * itemsize) > MAX_TENSOR_BYTES:
            raise ValueError(
                f"attention on these tensors needs an array of {size / 2**30:.1f} GiB on "
                f"{self._core.name}; the chip addresses less than 4 GiB in one. Pass fewer batch "
                "items or heads at a time"
            )


class _Layout:
    """Between (batch, heads, tokens, dim) and the kernels' (heads, blocks, 128, dim).

    The heads of different planes follow each other along the blocks, and the batch joins the heads.
    Tokens are padded to whole blocks, and `q`, `k` and `v` to one `dim`, with zeros.
    """

    def __init__(self, mask: TiledMask, q: Tensor, v: Tensor) -> None:
        self._planes, self._grid = mask.planes, mask.grid
        (self._batch, heads), self._dim = q.shape[:2], max(q.shape[3], v.shape[3])
        self._heads, group = heads // mask.planes, heads // v.shape[1]
        # A key head whose query heads lie in several planes is repeated for each.
        self._group = gcd(self._heads, group)
        self._copies = group // self._group

    def largest(self, slots: int) -> int:
        """The elements of the largest operand, or of results in so many slots."""
        rows, columns = (self._planes * blocks for blocks in self._grid)
        blocks = max(self._heads * max(rows, slots), self._heads // self._group * columns)
        return self._batch * blocks * BLOCK * max(self._dim, 4)

    def of_queries(self, tensor: Tensor, dim: int | None = None) -> Tensor:
        batch, _, tokens, width = tensor.shape
        padded = torch.nn.functional.pad(
            tensor, (0, (dim or self._dim) - width, 0, -tokens % BLOCK)
        )
        by_plane: Tensor = padded.unflatten(1, (self._planes, -1)).transpose(1, 2)
        return by_plane.reshape(batch * by_plane.shape[1], -1, BLOCK, padded.shape[3])

    def of_keys(self, tensor: Tensor) -> Tensor:
        return self.of_queries(
            tensor[:, :, None].expand(-1, -1, self._copies, -1, -1).flatten(1, 2)
        )

    def restore(self, results: Tensor, slots: Tensor, tokens: int) -> Tensor:
        """(batch, query heads, tokens, width), from the `slots` of (heads, 128, slots, width)."""
        blocks, width = results.index_select(2, slots.to(results.device)), results.shape[3]
        by_plane = blocks.view(self._batch, self._heads, BLOCK, self._planes, -1, width)
        return by_plane.permute(0, 3, 1, 4, 2, 5).flatten(3, 4).flatten(1, 2)[:, :, :tokens]
