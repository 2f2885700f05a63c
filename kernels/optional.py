"""What a back end may add for eigensolvers, torch, attention, shards or ranks, but not solves.

A back end inherits from those that it has, and a client asks with `Backend.require`.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from .arrays import Array, ArrayT, HostMatrix, VectorsT
from .interface import Backend, Packed
from .masks import TiledMask

if TYPE_CHECKING:
    from torch import Tensor

Result = TypeVar("Result")


class Pattern(ABC, Generic[ArrayT]):
    """Where a matrix's values lie, for products whose values change from call to call.

    Every array has a leading batch axis of one length, whose stride may be 0. Values are flat and
    in the order of the host matrix's. The arrays of one call have one floating-point type.
    """

    @property
    @abstractmethod
    def T(self) -> Pattern[ArrayT]:
        """The transpose, which takes its values in the same order. Made once, at first use."""

    @abstractmethod
    def multiply(self, values: ArrayT, dense: ArrayT) -> ArrayT:
        """`A dense`, from `values` (batch, stored) and `dense` (batch, n, k)."""

    @abstractmethod
    def sample(self, left: ArrayT, right: ArrayT) -> ArrayT:
        """`left rightᵀ` at the stored positions, from (batch, m, k) and (batch, n, k)."""


class BlockBackend(Backend[ArrayT, Any]):
    """Dense products of `Vectors` in double precision, which here are (k, n) arrays.

    A slice of their rows is `Vectors` too.
    """

    feature = "eigsh, svds and lstsq"

    @abstractmethod
    def gram(self, x: ArrayT, y: ArrayT) -> np.ndarray:
        """The host matrix of every `x[i]ᴴ y[j]`."""

    @abstractmethod
    def combine(self, out: ArrayT, x: ArrayT, weights: np.ndarray) -> None:
        """`out[j] = Σ weights[i, j] x[i]`, for host weights. `out` may be a slice of `x`."""


class TensorBackend(Backend[ArrayT, VectorsT]):
    """Products whose values change from call to call, as in training."""

    feature = "sampled or differentiable products"

    tensor_device = "cpu"
    """Where torch keeps this device's tensors."""

    @abstractmethod
    def pattern(self, packed: Packed[ArrayT, VectorsT]) -> Pattern[ArrayT]:
        """The pattern of a matrix that this back end packed."""

    def pattern_of(self, matrix: HostMatrix) -> Pattern[ArrayT]:
        """The pattern of a host matrix that the caller gives up, in the layout of its format."""
        return self.pattern(self.pack(matrix, np.dtype(np.float32), matrix.format))

    def compare(self, tables: Sequence[Tensor], copies: Sequence[Tensor]) -> Callable[[], bool]:
        """Start to compare two tables of indices with contiguous copies of the same shapes.

        The function returned says whether they are equal, and waits for nothing queued later. It
        serves until this thread next compares.
        """
        return lambda: all(table.equal(copy) for table, copy in zip(tables, copies, strict=True))


class Attention(ABC):
    """Attention under one mask, scheduled for one device.

    `q` is (batch, heads, queries, dim), `k` is (batch, kv_heads, keys, dim) and `v` is (batch,
    kv_heads, keys, value_dim), all of one type and in one place, with no empty axis. Query head `h`
    reads key head `h * kv_heads // heads`. The mask keeps at least one tile. Results are new
    tensors, where `q` is. Nothing in a tile that is not listed may reach them, not even a NaN.
    Tensors have any strides, are outside autograd, and lie on the device or in host memory.
    """

    dtypes: tuple[str, ...]
    """Torch's names for the types that the kernels take, such as "bfloat16"."""

    max_head_dim: int

    forward_ignores_padding = False
    """Whether no token that the mask has no use for can reach `forward`'s results, even from inside
    a listed tile. Otherwise the caller clears such tokens first."""

    is_self_contained = False
    """Whether results are contiguous, no views, and beyond the reach of `torch.autocast`."""

    mask: TiledMask
    """The mask in the tiles that the kernels skip, which may not be those that it came in."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """`softmax(scale q kᵀ) v` over the kept keys, and `lse`, (batch, heads, queries).

        `lse` is the natural logarithm of the softmax's denominator, in float32, or in float64 for
        operands of that type. A query that keeps no key gives zeros, and an `lse` of -inf.
        """

    @abstractmethod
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
        """The gradients of `q`, `k` and `v`, in their shapes and type, and the same on every run.

        With `P = exp(scale q kᵀ - lse)` at the kept elements and 0 elsewhere, the scores' gradient
        is `P (grad_out vᵀ - delta)`, where `delta = Σ grad_out · out - grad_lse` for each query.
        """


class AttentionBackend(TensorBackend[ArrayT, VectorsT]):
    """Block-sparse attention."""

    feature = "attention"

    has_graphs = False
    """Whether a caller can record launches and replay them, so that their arrays must stay put."""

    @abstractmethod
    def attention(self, mask: TiledMask) -> Attention:
        """Schedule attention under `mask`. The caller keeps the result for as long as the mask."""


class Costs(NamedTuple):
    """Estimates from which to decide whether a product should be shared between devices."""

    product: float
    """The seconds that one device works on it."""
    launch: float
    """The seconds that each device adds, however little it has to do."""
    bytes_per_second: float
    """The rate at which operands reach another device."""
    worth_sharing: float
    """The fewest seconds of work for which sharing is known, or expected, to pay."""


class ShardBackend(TensorBackend[ArrayT, VectorsT]):
    """A device that can hold one shard of a matrix or a mask."""

    feature = "sharding"

    copies_to_siblings = False
    """Whether arrays pass between devices of this kind without visiting the host."""

    def costs(self, matrix: HostMatrix, itemsize: int, columns: int) -> Costs | None:
        """Those of a product with so many `columns`, or None if sharing one never pays."""
        return None

    def timed(self, launch: Callable[[], Result]) -> tuple[Result, Callable[[], float]]:
        """What `launch` returns, and a function that waits for its work and gives its seconds."""
        start = time.perf_counter()
        result = launch()
        seconds = time.perf_counter() - start
        return result, lambda: seconds

    def receive(self, array: Array) -> ArrayT:
        """`to_device`, also for an array of a sibling if this device `copies_to_siblings`."""
        return self.to_device(array)


class RankBackend(Backend[ArrayT, VectorsT]):
    """A device on which one rank of a distributed solve can run."""

    feature = "ranks"

    collectives: str | None = None
    """The `torch.distributed` back end that moves this device's arrays without the host."""

    uuid: str | None = None
    """What tells this device from all others, if several processes can open it."""

    def has_all_to_all(self, ranks: int) -> bool:
        """Whether `collectives` can exchange parts of uneven sizes among so many ranks."""
        return True

    def make_current(self) -> None:
        """Make this the device that torch, and so its collectives, use by default."""
