"""A back end whose vectors span the ranks, so that the Krylov methods run on it unchanged.

Each vector step runs on this rank's device. Its sums are not reduced at once: they wait until one
of them is needed, and then all that are waiting travel in one message. That leaves a step of CG,
MINRES or GMRES two reductions and one of BiCGSTAB three, and a preconditioner adds one to MINRES.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from sparsekit.kernels.arrays import Array, HostMatrix, Vectors, as_tensor
from sparsekit.kernels.interface import Backend, IfAsked, Packed, Scalars, Term
from sparsekit.kernels.optional import RankBackend

from ._ranks import Counts, Ranks


def _arithmetic(operation: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: operation(*map(_reduced, operands))


def _both_ways(operation: Callable[..., Array]) -> tuple[Callable[..., Array], ...]:
    """An operator, and its reflection."""
    return _arithmetic(operation), _arithmetic(lambda right, left: operation(left, right))


class _DeferredSum:
    """A sum over the ranks that `find` gives. Arithmetic on it calls for the reduction."""

    __array_ufunc__ = None  # Makes NumPy leave its side of an operator to the reflected one here.

    def __init__(self, find: Callable[[], Array]) -> None:
        self.find = find

    @property
    def real(self) -> "_DeferredSum":
        return _DeferredSum(lambda: self.find().real)

    def conj(self) -> "_DeferredSum":
        return _DeferredSum(lambda: self.find().conj())

    __abs__, __neg__ = _arithmetic(operator.abs), _arithmetic(operator.neg)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)


def _reduced(value: Any) -> Any:
    return value.find() if isinstance(value, _DeferredSum) else value


def distributed_backend(ranks: Ranks, device: Backend) -> "DistributedBackend":
    """`device` together with its like on the other ranks, talking in the quickest way there is."""
    is_direct = ranks.device_group is not None and device is ranks.backend
    is_direct &= device.require(RankBackend).has_all_to_all(ranks.size)
    return (_DeviceDirect if is_direct else DistributedBackend)(ranks, device)


class DistributedBackend(Backend):
    """The devices of all ranks as one, talking through the hosts. Shapes given to it are local."""

    def __init__(self, ranks: Ranks, local: Backend) -> None:
        self.ranks, self.local, self.name = ranks, local, local.name
        self._waiting: list[Array] = []
        self._totals: list[Array] = []

    def exchange(self, outgoing: Array, sends: Counts, receives: Counts) -> Callable[[], Array]:
        """`Ranks.exchange` for arrays of the device."""
        wait = self.ranks.exchange(self.local.to_host(outgoing), sends, receives)
        return lambda: self.local.to_device(wait())

    def sum(self, part: IfAsked) -> IfAsked:
        """The sum of every rank's `part`, to be reduced when it is first needed."""
        if part is None:
            return None
        totals, at = self._totals, len(self._waiting)
        self._waiting.append(part)

        def find() -> Array:
            if not totals:
                parts, self._waiting, self._totals = self._waiting, [], []
                joined, end = self._all_reduce(parts), 0
                for each in parts:
                    total = joined[end : (end := end + prod(each.shape))].reshape(each.shape)[()]
                    totals.append(total if total.dtype == each.dtype else total.real)
            return totals[at]

        return _DeferredSum(find)

    def _all_reduce(self, parts: Sequence[Array]) -> Array:
        """The sums of some small arrays over the ranks, flat and end to end."""
        joined = np.concatenate([self.local.to_host(part) for part in parts], axis=None)
        return self.local.to_device(self.ranks.total(joined))

    def whole_length(self, n: int) -> int:
        return int(self.ranks.total(n))

    # Steps that make sums, or use them

    def dot(self, x: Vectors, y: Vectors) -> Scalars:
        return self.sum(self.local.dot(x, y))

    def axpby(self, out: Vectors, *terms: Term, norm: bool = False) -> Scalars:
        known = [(_reduced(coefficient), vectors) for coefficient, vectors in terms]
        return self.sum(self.local.axpby(out, *known, norm=norm))

    def scale_rows(
        self, diagonal: Vectors, x: Vectors, out: Vectors, against: Vectors | None = None
    ) -> Scalars | None:
        return self.sum(self.local.scale_rows(diagonal, x, out, against))

    def cg_residual(
        self, r: Vectors, q: Vectors, alpha: Scalars, diagonal: Vectors | None
    ) -> tuple[Scalars, Scalars]:
        squares, rho = self.local.cg_residual(r, q, alpha, diagonal)
        return self.sum(squares), self.sum(rho)

    def project(self, basis: Sequence[Vectors], count: int) -> Array:
        return self.sum(self.local.project(basis, count))

    def accumulate(self, out: Vectors, basis: Sequence[Vectors], weights: Array) -> Scalars:
        return self.sum(self.local.accumulate(out, basis, weights))

    def substitute(self, inverse: Array, products: Array) -> Array:
        return self.local.substitute(inverse, _reduced(products))

    def ratio(self, numerator: Scalars | float, denominator: Scalars) -> Scalars:
        return self.local.ratio(_reduced(numerator), _reduced(denominator))

    def to_host(self, array: Array) -> np.ndarray:
        return self.local.to_host(_reduced(array))

    def run(self, steps: Iterator[Sequence[Array]], count: int) -> list[list[Any]]:
        return self.local.run((tuple(map(_reduced, step)) for step in steps), count)

    # What concerns this rank alone

    def cg_direction(self, *arguments: Any, **named: Any) -> None:
        self.local.cg_direction(*arguments, **named)

    def working_dtype(self, dtype: np.dtype) -> np.dtype:
        return self.local.working_dtype(dtype)

    def pack(self, matrix: HostMatrix, dtype: np.dtype | None, layout: str) -> Packed:
        return self.local.pack(matrix, dtype, layout)

    def to_device(self, array: Any) -> Array:
        return self.local.to_device(array)

    def adopt(self, rows: Array) -> Vectors:
        return self.local.adopt(rows)

    def fetch(self, vectors: Vectors) -> np.ndarray:
        return self.local.fetch(vectors)

    def zeros(self, k: int, n: int, dtype: np.dtype) -> Vectors:
        return self.local.zeros(k, n, dtype)

    def basis(self, size: int, k: int, n: int, dtype: np.dtype) -> Sequence[Vectors]:
        return self.local.basis(size, k, n, dtype)

    def clear(self, vectors: Vectors, index: int) -> None:
        self.local.clear(vectors, index)


class _DeviceDirect(DistributedBackend):
    """Talks by the device's own collectives, which it queues like kernels, so the host runs ahead.

    Halos go by all-to-all, since Neuron has no point-to-point calls. NCCL skips the empty pairs.
    """

    def __init__(self, ranks: Ranks, local: Backend) -> None:
        super().__init__(ranks, local)
        self.steps_per_read = local.steps_per_read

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

    def _all_reduce(self, parts: Sequence[Array]) -> Array:
        joined = torch.cat([as_tensor(part).reshape(-1) for part in parts])
        (ranks := self.ranks).bytes_sent += joined.nbytes
        return ranks.post([lambda: dist.all_reduce(joined, group=ranks.device_group)], joined)()
