"""The two ways in which a device's arrays travel between ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from sparsekit.kernels.arrays import Array, as_tensor
from sparsekit.kernels.interface import Backend
from sparsekit.kernels.optional import RankBackend

from ._ranks import Counts, Ranks


class Communicator(ABC):
    """Between `backend` here and the like device of every other rank."""

    steps_per_read = 1

    def __init__(self, ranks: Ranks, backend: RankBackend) -> None:
        self.ranks, self.backend = ranks, backend

    def all_reduce(self, parts: Sequence[Array]) -> list[Array]:
        """The sum of each of some small arrays over the ranks, by one reduction."""
        joined, start, totals = self._all_reduce_flat(parts), 0, []
        for part in parts:
            total = joined[start : (start := start + prod(part.shape))].reshape(part.shape)[()]
            totals.append(total if total.dtype == part.dtype else total.real)
        return totals

    @abstractmethod
    def exchange(self, outgoing: Array, sends: Counts, receives: Counts) -> Callable[[], Array]:
        """`Ranks.exchange` for arrays of the device."""

    @abstractmethod
    def _all_reduce_flat(self, parts: Sequence[Array]) -> Array: ...


def communicator_for(ranks: Ranks, device: Backend) -> Communicator:
    """The quickest communicator that there is."""
    backend = device.require(RankBackend)
    is_direct = ranks.device_group is not None and backend is ranks.backend
    is_direct &= backend.has_all_to_all(ranks.size)
    return (_DeviceDirect if is_direct else _HostStaged)(ranks, backend)


class _HostStaged(Communicator):
    """Through host memory. The host waits for each sum."""

    def exchange(self, outgoing: Array, sends: Counts, receives: Counts) -> Callable[[], Array]:
        wait = self.ranks.exchange(self.backend.to_host(outgoing), sends, receives)
        return lambda: self.backend.to_device(wait())

    def _all_reduce_flat(self, parts: Sequence[Array]) -> Array:
        joined = np.concatenate([self.backend.to_host(part) for part in parts], axis=None)
        return self.backend.to_device(self.ranks.total(joined))


class _DeviceDirect(Communicator):
    """By the device's own collectives, which it queues like kernels, so the host runs ahead.

    Halos go by all-to-all, since Neuron has no point-to-point calls. NCCL skips the empty pairs.
    """

    def __init__(self, ranks: Ranks, backend: RankBackend) -> None:
        super().__init__(ranks, backend)
        self.steps_per_read = backend.steps_per_read

    def exchange(self, outgoing: Array, sends: Counts, receives: Counts) -> Callable[[], Array]:
        ranks, outgoing = self.ranks, as_tensor(outgoing).contiguous()
        incoming = outgoing.new_empty((sum(receives.values()), *outgoing.shape[1:]))
        come, go = ([side.get(rank, 0) for rank in range(ranks.size)] for side in (receives, sends))
        ranks.bytes_sent += outgoing.nbytes

        def requests() -> Iterator[Any]:
            yield dist.all_to_all_single(
                incoming, outgoing, come, go, ranks.device_group, async_op=True
            ).wait

        return ranks.post(requests(), incoming)

    def _all_reduce_flat(self, parts: Sequence[Array]) -> Array:
        joined = torch.cat([as_tensor(part).reshape(-1) for part in parts])
        (ranks := self.ranks).bytes_sent += joined.nbytes
        return ranks.post([lambda: dist.all_reduce(joined, group=ranks.device_group)], joined)()
