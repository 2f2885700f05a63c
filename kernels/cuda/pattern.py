"""What the two layouts share: the calls that they answer, and how they see an operand."""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Final, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..optional import Pattern

_Plan = TypeVar("_Plan")
_MOST_PLANS: Final = 256


class CudaPattern(Pattern[Tensor]):
    """A pattern on one GPU. Operands are (n,), (n, k) or (batch, n, k), with any strides."""

    layout: str
    shape: tuple[int, int]
    device: torch.device

    @property
    def nbytes(self) -> int:
        """Bytes held on the device."""
        return sum(table.nbytes for table in vars(self).values() if isinstance(table, Tensor))

    @abstractmethod
    def product(
        self, values: Tensor, dense: Tensor, out: Tensor, alpha: complex, beta: complex
    ) -> None:
        """`out = alpha A dense + beta out`, for `values` of shape (batch, stored) or `arrange`d."""

    @abstractmethod
    def apply(
        self, values: Tensor, x: Tensor, out: Tensor, against: Tensor | None
    ) -> Tensor | None:
        """`Packed.apply` for `arrange`d values, but returning (shares, k) parts of the sums."""

    @abstractmethod
    def entries(self, arranged: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """New CSR arrays of the matrix with these `arrange`d values, which may repeat a column."""

    def short_slices(self) -> tuple[Tensor, Tensor | None, Tensor] | None:
        """The starts, rows and columns of a sliced layout, if one thread can take each row."""
        return None

    def arrange(self, values: Tensor) -> Tensor:
        """Flat values in the order in which products read them fastest."""
        return values

    def restore(self, arranged: Tensor) -> Tensor:
        """The inverse of `arrange`."""
        return arranged

    def new_result(self, dense: Tensor) -> Tensor:
        """Room for the product with `dense`."""
        if dense.ndim == 1:
            return dense.new_empty(self.shape[0])
        *batch, _, k = dense.shape
        return dense.new_empty((*batch, self.shape[0], k))

    def multiply(self, values: Tensor, dense: Tensor) -> Tensor:
        out = self.new_result(dense)
        self.product(once_if_shared(Tensor.contiguous, values), dense, out, 1, 0)
        return out

    def planned(
        self,
        plan: Callable[..., _Plan],
        values: Tensor,
        dense: Tensor,
        out: Tensor,
        *more: Hashable,
    ) -> _Plan:
        """`plan(values, dense, out, *more)`, kept for all operands that are laid out as these are.

        Choosing tiles and sizes at every call would take longer than most products run.
        """
        offsets = values.data_ptr() & 15, dense.data_ptr() & 15, out.data_ptr() & 15
        steps = values.stride(), dense.stride(), out.stride()
        form = values.dtype, out.dtype, out.shape, steps, offsets, more
        found: _Plan | None = self._plans.get(form)
        if found is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            found = self._plans[form] = plan(values, dense, out, *more)
        return found

    @cached_property
    def _plans(self) -> dict[Hashable, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def upload(self, indices: np.ndarray) -> Tensor:
        """A table of indices on the device, in 32 bits if they fit."""
        dtype = np.int32 if indices.max(initial=0) < 1 << 31 else np.int64
        return torch.from_numpy(np.array(indices, dtype, order="C")).to(self.device)


def extents(dense: Tensor) -> tuple[int, ...]:
    """An operand's (batch, n, k). Viewing it so would take longer than a small product runs."""
    shape = dense.shape
    return shape if len(shape) == 3 else (1, *shape, 1)[:3]


def strides(dense: Tensor) -> tuple[int, ...]:
    """The strides that go with `extents`."""
    steps = dense.stride()
    return steps if len(steps) == 3 else (0, *steps, 0)[:3]


def with_adjacent_columns(dense: Tensor) -> Tensor:
    """`dense`, copied if its rows would otherwise be gathered an element at a time."""
    if dense.ndim == 1 or dense.shape[-1] == 1 or dense.stride(-1) == 1:
        return dense
    return once_if_shared(Tensor.contiguous, dense) if dense.ndim == 3 else dense.contiguous()


def once_if_shared(convert: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """`convert(batch)`, without a copy for each item where all of them are the same memory."""
    return convert(batch) if batch.stride(0) else convert(batch[:1]).expand(batch.shape)
