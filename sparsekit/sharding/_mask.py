"""`ShardedMask`: a `BlockMask` under which attention runs on several devices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsekit.kernels.masks import TiledMask
from sparsekit.kernels.optional import Attention, ShardBackend

from ..attention import BlockMask
from ..attention._plan import Plan, new_handle
from ._attention import ShardedAttention
from ._report import Shard


class ShardedMask(BlockMask):
    """A mask whose block rows of queries, or whose heads, are dealt out. Make one with `shard`.

    `block_sparse_attention` takes it like any other. Tensors in host memory or on one of the
    devices are sent out, and the results come back to where they lie. ``&`` and ``|`` give a mask
    that is sharded in the same way; `select` and `stack` give one that is not sharded.

    Attributes
    ----------
    policy : {"row_wise", "head_wise"}

    Examples
    --------
    >>> import sparsekit as sk
    >>> from sparsekit.attention import BlockMask
    >>> [shard.nnz for shard in sk.shard(BlockMask.causal(1024), ["cpu", "cpu"]).shards]
    [18, 18]
    """

    def __init__(self, mask: BlockMask, backends: Sequence[ShardBackend], policy: str) -> None:
        super().__init__(mask.tiled, mask.batch)
        self.policy, self._backends = policy, backends
        self._kernels = ShardedAttention(backends, mask.tiled, policy)
        self._handle = new_handle(_ShardedPlan(mask.tiled, mask.batch, self._kernels))

    @property
    def shards(self) -> tuple[Shard, ...]:
        """One for each device. Heads are dealt out at a call, so by heads those of the last."""
        return tuple(self._kernels.shards)

    # Python asks a subclass first, even on the right.
    __rand__, __ror__ = BlockMask.__and__, BlockMask.__or__

    def __repr__(self) -> str:
        devices = ", ".join(backend.name for backend in self._backends)
        return f"<{super().__repr__()}, {self.policy} on {devices}>"

    def _combined(self, other: BlockMask, operation: np.ufunc) -> BlockMask:
        return ShardedMask(super()._combined(other, operation), self._backends, self.policy)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedMask, (BlockMask(self.tiled, self.batch), self._backends, self.policy)


class _ShardedPlan(Plan):
    def __init__(self, mask: TiledMask, batch: int, kernels: ShardedAttention) -> None:
        super().__init__(mask, batch)
        self._sharded = kernels

    def _kernels_on(self, device: str) -> tuple[ShardBackend, Attention]:
        root = self._sharded.backends[0]
        if device != "cpu" and device.partition(":")[0] != root.name.partition(":")[0]:
            raise ValueError(
                f"the mask is sharded over devices such as {root.name}, and attention was asked "
                f"for on {device}; leave device out, and keep the tensors there or on the CPU"
            )
        return root, self._sharded
