"""Attention over several devices, which to the front end looks like one device's.

Every device is sent its operands before any is launched, and all are launched before any result is
fetched. No shard needs another's scores, so only the gradients of shared keys are summed, in order.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Final, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsekit.kernels.masks import TiledMask
from sparsekit.kernels.optional import Attention, AttentionBackend, ShardBackend

from ..attention._plan import new_results
from ._balance import Lines, balance, count, heaviest, listed, widened
from ._report import Shard

_ALL: Final = slice(None)
# Query heads stay with the others of their key head unless that costs this much in balance.
_WORTH_COPYING_KEYS: Final = 1.1
# A partition by heads is kept for so many different numbers of heads.
_MOST_PARTITIONS: Final = 16


class _Job(NamedTuple):
    """A shard that keeps some tile, and where its queries and keys lie in the whole tensors."""

    shard: Shard
    backend: ShardBackend
    kernels: Attention
    queries: tuple[Any, ...]
    keys: tuple[Any, ...]
    key_gradients: tuple[Any, ...]
    """Where its gradients are added, among `copies` of each key head."""


class _Partition(NamedTuple):
    """How the work is dealt out to the devices."""

    shards: list[Shard]
    jobs: list[_Job]
    copies: int = 1
    """Into how many groups the query heads of one key head are split, each with a copy of it."""


class ShardedAttention(Attention):
    """Runs the `_Partition` for a call's numbers of heads. `shards` are those of the latest."""

    def __init__(self, backends: Sequence[ShardBackend], mask: TiledMask, policy: str) -> None:
        root = backends[0].require(AttentionBackend)
        whole = root.attention(mask)
        self.dtypes, self.max_head_dim, self.mask = whole.dtypes, whole.max_head_dim, whole.mask
        self.backends = backends
        self.shards: list[Shard] = []
        self._partition: Callable[[int, int], _Partition]
        # The caller's blocks are dealt out, unless they would cut through the kernels' tiles.
        blocks = self.mask if mask.block_size % self.mask.block_size else mask
        if policy == "row_wise":
            by_rows = _partition_rows(backends, blocks, mask.shape[0])
            self.shards, self._partition = by_rows.shards, lambda heads, kv_heads: by_rows
        else:
            # A caller's graph may point at a partition's tables for as long as the mask lives.
            most = None if root.has_graphs else _MOST_PARTITIONS
            self._partition = lru_cache(most)(partial(_partition_heads, backends, blocks))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        partition = self._partition(q.shape[1], k.shape[1])
        results = self._run(partition, "forward", scale, q, k, v)
        out, lse = new_results(q, v)
        out, lse = out.zero_(), lse.fill_(-torch.inf)
        for job, (own_out, own_lse) in zip(partition.jobs, results, strict=True):
            out[job.queries], lse[job.queries] = own_out, own_lse
        return out, lse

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
        partition = self._partition(q.shape[1], k.shape[1])
        results = self._run(partition, "backward", scale, q, k, v, out, lse, grad_out, grad_lse)
        dq, heads = q.new_zeros(q.shape), k.shape[1] * partition.copies
        dk, dv = (x.new_zeros((len(x), heads, *x.shape[2:]), dtype=lse.dtype) for x in (k, v))
        for job, (own_dq, own_dk, own_dv) in zip(partition.jobs, results, strict=True):
            dq[job.queries] = own_dq
            dk[job.key_gradients] += own_dk
            dv[job.key_gradients] += own_dv
        if partition.copies > 1:
            dk, dv = (x.unflatten(1, (-1, partition.copies)).sum(2) for x in (dk, dv))
        return dq, dk.to(q.dtype), dv.to(q.dtype)

    def _run(
        self,
        partition: _Partition,
        step: Literal["forward", "backward"],
        scale: float,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *by_query: Tensor | None,
    ) -> list[list[Tensor]]:
        """Each job's results, brought to where `q` lies."""
        self.shards, here = partition.shards, q.device
        if not self.backends[0].copies_to_siblings:
            q, k, v = q.cpu(), k.cpu(), v.cpu()
            by_query = tuple(None if x is None else x.cpu() for x in by_query)
        operands = []
        for job in partition.jobs:
            own = q[job.queries], k[job.keys], v[job.keys]
            others = (None if x is None else x[job.queries] for x in by_query)
            there = job.backend.tensor_device
            operands.append([None if x is None else x.to(there) for x in (*own, *others)])
        results = []
        for job, own_operands in zip(partition.jobs, operands, strict=True):
            launch = partial(getattr(job.kernels, step), *own_operands, scale=scale)
            result, job.shard._stopwatch = job.backend.timed(launch)
            results.append(result)
        if not self.backends[0].copies_to_siblings:
            for job in partition.jobs:
                job.shard._wait()
            results = [tuple(x.cpu() for x in result) for result in results]
        return [[x.to(here) for x in result] for result in results]


def _partition_rows(backends: Sequence[ShardBackend], blocks: TiledMask, length: int) -> _Partition:
    """Each device has some block rows of the `length` queries in every head, and all the keys."""
    partition, parts = _Partition([], []), balance(blocks.kept_per_row.sum(0), len(backends))
    for backend, rows in zip(backends, parts, strict=True):
        own, queries = blocks.select(rows=listed(rows)), widened(rows, blocks.block_size, length)
        partition.shards.append(shard := Shard(backend.name, own.shape, len(own.kinds), queries))
        if shard.nnz:
            kernels = backend.require(AttentionBackend).attention(own)
            where = (_ALL, _ALL, _index(queries)), (_ALL,), (_ALL,)
            partition.jobs.append(_Job(shard, backend, kernels, *where))
    return partition


def _partition_heads(
    backends: Sequence[ShardBackend], blocks: TiledMask, heads: int, kv_heads: int
) -> _Partition:
    """Each device has some groups: runs of query heads that read one key head."""
    planes = np.arange(heads) * blocks.planes // heads
    weights = blocks.kept_per_row.sum(1)[planes]
    size, parts = _groups(weights, heads // kv_heads, len(backends))
    partition = _Partition([], [], heads // kv_heads // size)
    for backend, groups in zip(backends, parts, strict=True):
        own = widened(groups, size, heads)
        shard = Shard(backend.name, (count(own), *blocks.shape), int(weights[own].sum()), own)
        partition.shards.append(shard)
        if shard.nnz:
            mask = blocks if blocks.planes == 1 else blocks.select(planes=planes[own])
            keys = groups if partition.copies == 1 else listed(groups) // partition.copies
            where = ((_ALL, _index(lines)) for lines in (own, keys, groups))
            kernels = backend.require(AttentionBackend).attention(mask)
            partition.jobs.append(_Job(shard, backend, kernels, *where))
    return partition


def _groups(weights: np.ndarray, most: int, parts: int) -> tuple[int, list[Lines]]:
    """The largest group, of a divisor of `most` heads, that balances well, and its partition."""
    finest = balance(weights, parts)
    for size in (size for size in range(most, 1, -1) if most % size == 0):
        totals = weights.reshape(-1, size).sum(1)
        partition = balance(totals, parts)
        if heaviest(totals, partition) <= _WORTH_COPYING_KEYS * heaviest(weights, finest):
            return size, partition
    return 1, finest


def _index(lines: Lines) -> Any:
    return lines if isinstance(lines, slice) else torch.from_numpy(lines)
