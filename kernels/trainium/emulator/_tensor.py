"""Tensors as a kernel sees them while it is traced: strided views of storage, with no contents."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ._errors import RuleError, refuse_options, require, require_ints
from ._scalar import NkiScalar


class MemoryRegion(Enum):
    sbuf = "sbuf"
    psum = "psum"
    shared_hbm = "shared_hbm"
    private_hbm = "private_hbm"


@dataclass(frozen=True, eq=False)
class Storage:
    """One allocation. `argument` names the kernel's parameter if it came from the caller."""

    shape: tuple[int, ...]
    dtype: np.dtype
    buffer: MemoryRegion
    argument: str | None = None

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def row_size(self) -> int:
        """Elements in a partition, or in a row of an HBM tensor."""
        return prod(self.shape[1:])

    @property
    def on_chip(self) -> bool:
        return self.buffer in (MemoryRegion.sbuf, MemoryRegion.psum)

    def __str__(self) -> str:
        # Most checks build their message beforehand, and NumPy is slow to print a dtype.
        return f"{self.argument or self.buffer.value} {self.dtype.type.__name__}{list(self.shape)}"


class Axis(NamedTuple):
    stride: int
    length: int
    indirect: bool = False


class Shift(NamedTuple):
    """A run-time index, from 0 to `limit`, each unit of which moves a view by `stride`."""

    position: "NkiScalar | NkiTensor"
    stride: int
    limit: int


class DynamicSlice(NamedTuple):
    start: "int | NkiScalar | NkiTensor"
    size: int


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order."""
    runs: list[Axis] = []
    for stride, length, _ in axes:
        if runs and runs[-1].stride == stride * length:
            runs[-1] = Axis(stride, runs[-1].length * length)
        elif length > 1:
            runs.append(Axis(stride, length))
    return runs


@dataclass(frozen=True, eq=False)
class NkiTensor:
    """A view. With `row_indices`, its first axis visits the rows that this tile lists."""

    storage: Storage
    axes: tuple[Axis, ...]
    offset: int = 0
    shift: Shift | None = None
    row_indices: "NkiTensor | None" = None
    reinterpreted: np.dtype | None = None

    def __post_init__(self) -> None:
        require(min(self.shape, default=0) > 0, f"a view of {self.storage} is empty: {self.shape}")
        if self.storage.on_chip:
            require(
                self.axes[0].stride == self.storage.row_size,
                f"the first axis of a view of {self.storage} must step through consecutive "
                "partitions; it cannot be strided, broadcast or moved",
            )

    @classmethod
    def of(cls, storage: Storage) -> "NkiTensor":
        shape = storage.shape
        return cls(storage, tuple(Axis(prod(shape[d + 1 :]), n) for d, n in enumerate(shape)))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.axes)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return tuple(axis.stride for axis in self.axes)

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> np.dtype:
        return self.storage.dtype if self.reinterpreted is None else self.reinterpreted

    @property
    def buffer(self) -> MemoryRegion:
        return self.storage.buffer

    @cached_property
    def is_whole(self) -> bool:
        """Whether the view is all of its storage, in order."""
        return self.size == self.storage.size and self.is_contiguous() and not self.is_indirect()

    def is_contiguous(self) -> bool:
        return [axis.stride for axis in merged(self.axes)] in ([], [1])

    def is_indirect(self) -> bool:
        return self.shift is not None or self.row_indices is not None

    def repeats_elements(self) -> bool:
        """Whether the view visits some element twice."""
        axes, span = sorted(merged(self.axes)), 1
        for stride, length, _ in axes:
            if stride < span:  # Axes that interleave may still miss each other.
                places = sum(np.ix_(*(axis.stride * np.arange(axis.length) for axis in axes)))
                return np.unique(places).size < self.size
            span += stride * (length - 1)
        return False

    def __bool__(self) -> bool:
        raise RuleError(
            "a tensor has no contents while the kernel is traced; Python cannot test it"
        )

    def __eq__(self, other: object) -> bool:
        # Left to Python, `if tile == 0` would quietly be false.
        return bool(self) if isinstance(other, int | float) else self is other

    __hash__ = object.__hash__

    def __getitem__(self, key: object) -> "NkiTensor":
        keys = list(key) if type(key) is tuple else [key]
        gap = next((at for at, each in enumerate(keys) if each is Ellipsis), len(keys))
        given = keys[:gap] + keys[gap + 1 :]
        require(len(given) <= self.ndim, f"{len(given)} indices for a view of shape {self.shape}")
        keys[gap : gap + 1] = [slice(None)] * (self.ndim - len(given))

        view, kept = self, []
        for dim, each in enumerate(keys):
            if isinstance(each, slice):
                view = view._slice(dim, each)
            elif isinstance(each, DynamicSlice):
                view = view._window(dim, each.start, each.size)
            else:
                view = view._window(dim, _from_end(each, self.shape[dim]), 1)
            if isinstance(each, slice | DynamicSlice) or (dim == 0 and self.storage.on_chip):
                kept.append(view.axes[dim])
        kept += [Axis(1, 1)] * (1 + self.storage.on_chip - len(kept))
        return replace(view, axes=tuple(kept))

    def reshape(self, shape: Sequence[int]) -> "NkiTensor":
        require(prod(shape) == self.size, f"cannot reshape {self.shape} to {tuple(shape)}")
        if self.is_indirect():
            raise NotImplementedError("the emulator cannot reshape a view with a run-time index")
        fixed = self.axes[: int(self.storage.on_chip)]
        require(
            not fixed or (len(shape) > 1 and shape[0] == self.shape[0]),
            f"reshaping {self.shape} to {tuple(shape)} would change the partition axis",
        )
        runs = merged(self.axes[len(fixed) :])
        axes: list[Axis] = []
        stride = left = 1
        for length in reversed(shape[len(fixed) :]):
            if left == 1 and length > 1:
                stride, left, _ = runs.pop()
            require(left % length == 0, f"reshaping this view to {tuple(shape)} would need a copy")
            axes.insert(0, Axis(stride, length))
            stride, left = stride * length, left // length
        return replace(self, axes=(*fixed, *axes))

    def permute(self, dims: Sequence[int]) -> "NkiTensor":
        require(sorted(dims) == list(range(self.ndim)), f"{dims} does not permute {self.shape}")
        require(dims[0] == 0 or not self._has_partitions, "the partition axis must stay first")
        return replace(self, axes=tuple(self.axes[dim] for dim in dims))

    def expand_dim(self, dim: int) -> "NkiTensor":
        _check_dim("expand_dim", dim, self.ndim + 1)
        require(dim or not self._has_partitions, "the partition axis must stay first")
        return replace(self, axes=(*self.axes[:dim], Axis(0, 1), *self.axes[dim:]))

    def broadcast(self, dim: int, size: int) -> "NkiTensor":
        _check_dim("broadcast", dim, self.ndim)
        require(self.shape[dim] == 1, f"axis {dim} of {self.shape} must be 1 to be broadcast")
        return self._with_axis(dim, Axis(0, size))

    def view(self, dtype: DTypeLike) -> "NkiTensor":
        """The same bits as another type."""
        refuse_options("view", dtype=np.dtype(dtype).itemsize != self.dtype.itemsize)
        return replace(self, reinterpreted=np.dtype(dtype))

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: "NkiScalar | NkiTensor | None" = None,
        vector_offset: "NkiTensor | None" = None,
        indirect_dim: int = 0,
        dtype: np.dtype | None = None,
    ) -> "NkiTensor":
        refuse_options("ap", dtype=dtype is not None and dtype != self.dtype)
        storage = self.storage
        require_ints("ap()", offset or 0, *(number for pair in pattern for number in pair))
        _check_dim("ap", indirect_dim, self.ndim)
        require(
            self.is_whole and self.shape == storage.shape,
            "ap() on a view is documented in two conflicting ways; call it on the whole tensor",
        )
        view = replace(self, axes=tuple(Axis(step, n) for step, n in pattern), offset=offset or 0)
        require(view.offset >= 0 and min(view.strides) >= 0, "ap() takes no negative steps")
        across_row = view.offset % storage.row_size + reach(view.axes[1:])
        if storage.on_chip or vector_offset is not None:
            require(across_row < storage.row_size, f"{pattern} runs past a row of {storage}")
        if vector_offset is not None:
            require(scalar_offset is None, "ap() takes scalar_offset or vector_offset, not both")
            require(indirect_dim == 0, "vector_offset needs indirect_dim=0")
            return view._listing(vector_offset)
        room = storage.size - 1 - view.offset - reach(view.axes)
        require(room >= 0, f"{pattern} at offset {view.offset} runs past the end of {storage}")
        if scalar_offset is None:
            return view
        if storage.on_chip:
            room = storage.row_size - 1 - across_row
        stride = prod(storage.shape[indirect_dim + 1 :])
        return view._shifted(indirect_dim, Shift(scalar_offset, stride, room // stride))

    @property
    def _has_partitions(self) -> bool:
        """A gather or scatter gives each row of HBM to a partition too."""
        return self.storage.on_chip or self.row_indices is not None

    def _slice(self, dim: int, part: slice) -> "NkiTensor":
        if part == slice(None):
            return self
        stride, length, _ = self.axes[dim]
        start = 0 if part.start is None else _from_end(operator.index(part.start), length)
        stop = length if part.stop is None else _from_end(operator.index(part.stop), length)
        step = 1 if part.step is None else part.step
        require(step > 0, f"a slice needs a positive step, not {step}")
        view = self._window(dim, start, stop - start)
        return view._with_axis(dim, Axis(stride * step, len(range(start, stop, step))))

    def _window(self, dim: int, start: Any, size: int) -> "NkiTensor":
        stride, length, indirect = self.axes[dim]
        require(not indirect, f"axis {dim} has a run-time index and cannot be sliced again")
        if isinstance(start, NkiScalar | NkiTensor):
            view = self._shifted(dim, Shift(start, stride, length - size))
            return view._with_axis(dim, Axis(stride, size, indirect=True))
        require(isinstance(start, int | np.integer), f"cannot index with {type(start).__name__}")
        require(
            0 <= start <= length - size,
            f"{start}:{start + size} is out of range on axis {dim} of {self.shape}",
        )
        return self._with_axis(dim, Axis(stride, size), offset=self.offset + int(start) * stride)

    def _with_axis(self, dim: int, axis: Axis, **changes: Any) -> "NkiTensor":
        return replace(self, axes=(*self.axes[:dim], axis, *self.axes[dim + 1 :]), **changes)

    def _shifted(self, dim: int, shift: Shift) -> "NkiTensor":
        require(not self.is_indirect(), "a view takes one run-time index")
        require(dim or not self.storage.on_chip, "a run-time index cannot choose a partition")
        if isinstance(shift.position, NkiTensor):
            check_index_tile(shift.position, single=True)
        else:
            require(isinstance(shift.position, NkiScalar), "scalar_offset takes a device scalar")
        return replace(self, shift=shift)

    def _listing(self, indices: "NkiTensor") -> "NkiTensor":
        check_index_tile(indices, single=False)
        require(not self.storage.on_chip, f"vector_offset needs an HBM tensor, not {self.storage}")
        first = Axis(self.storage.row_size, indices.size, indirect=True)
        require(
            self.axes[0][:2] == first[:2],
            f"with this vector_offset the pattern must start with {list(first[:2])}",
        )
        return self._with_axis(0, first, row_indices=indices)


def _from_end(index: Any, length: int) -> Any:
    return index + length if isinstance(index, int | np.integer) and index < 0 else index


def _check_dim(method: str, dim: int, count: int) -> None:
    require(0 <= dim < count, f"{method}() was given axis {dim}; expected 0 to {count - 1}")


def check_tensors(instruction: str, **operands: object) -> None:
    for role, operand in operands.items():
        require(
            isinstance(operand, NkiTensor),
            f"{role} of {instruction} is {type(operand).__name__}, not an NKI tensor",
        )


def check_index_tile(tile: NkiTensor, single: bool) -> None:
    check_tensors("a run-time index", source=tile)
    require(
        tile.buffer is MemoryRegion.sbuf and tile.dtype in (np.int32, np.uint32) and tile.ndim == 2,
        f"run-time indices must be a 2-D int32 or uint32 tile in SBUF, not {tile.storage}",
    )
    require(not single or tile.size == 1, f"a run-time index is a (1, 1) tile, not {tile.shape}")


def reach(axes: Iterable[Axis]) -> int:
    """How far a pattern's last element lies from its first."""
    return sum(axis.stride * (axis.length - 1) for axis in axes)
