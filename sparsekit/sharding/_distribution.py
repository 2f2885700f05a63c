"""Scattering operands to the shards, and gathering their results.

The root is the first device. Unless devices of its kind can copy to each other, the host stands in.
An operand that is in host memory anyway goes straight to each device, and its result straight back.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from typing_extensions import TypeIs

from sparsekit.kernels.arrays import Array, as_tensor, type_name
from sparsekit.kernels.optional import ShardBackend

from .._core.dense import cast
from ._balance import Lines, count, listed


class Distribution:
    """The `lines` that each of the `backends` has of an axis, and moving arrays accordingly."""

    def __init__(
        self, backends: Sequence[ShardBackend], lines: Sequence[Lines], root: ShardBackend
    ) -> None:
        self.backends, self.lines, self.root = backends, lines, root
        self._lines_at_root = [self._at_root(each) for each in lines]

    def is_like(self, other: "Distribution", lines: bool) -> bool:
        """Whether the devices are the same, and if `lines` matter, those too."""
        pairs = zip(self.lines, other.lines, strict=False) if lines else ()
        return self is other or (
            [each.name for each in self.backends] == [each.name for each in other.backends]
            and all(np.array_equal(listed(ours), listed(theirs)) for ours, theirs in pairs)
        )

    def scatter(self, whole: Array, axis: int = 0) -> list[Array]:
        """On each device, its lines of a host array or of one of the first device."""
        whole = self._staged(whole)
        return [
            backend.receive(whole[index])
            for backend, index in zip(self.backends, self._indices(whole, axis), strict=True)
        ]

    def broadcast(self, whole: Array) -> list[Array]:
        """On each device, all of such an array. Shards on one device share it."""
        whole = self._staged(whole)
        copies = {backend: backend.receive(whole) for backend in dict.fromkeys(self.backends)}
        return [copies[backend] for backend in self.backends]

    def gather(self, pieces: Sequence[Array], axis: int = 0, to_host: bool = False) -> Array:
        """The inverse of `scatter`, on the host or else wherever is nearer to the first device."""
        pieces = self._collected(pieces, to_host)
        first, shape = pieces[0], list(pieces[0].shape)
        shape[axis] = sum(map(count, self.lines))
        whole: Array = (
            np.empty(shape, first.dtype) if _is_numpy(first) else as_tensor(first).new_empty(shape)
        )
        for index, piece in zip(self._indices(whole, axis), pieces, strict=True):
            whole[index] = piece
        return whole

    def reduce(self, pieces: Sequence[Array], to_host: bool = False) -> Array:
        """A new sum, taken in order, where `gather` would put it."""
        first, *others = self._collected(pieces, to_host)
        total: Array = first.copy() if _is_numpy(first) else as_tensor(first).clone()
        with np.errstate(all="ignore"):
            for term in others:
                total += term
        return total

    def _staged(self, array: Array) -> Array:
        return array if self.root.copies_to_siblings else self.root.to_host(array)

    def _collected(self, pieces: Sequence[Array], to_host: bool) -> list[Array]:
        if self.root.copies_to_siblings and not to_host:
            return [self.root.receive(piece) for piece in pieces]
        pairs = zip(self.backends, pieces, strict=False)
        return [backend.to_host(piece) for backend, piece in pairs]

    def _indices(self, array: Array, axis: int) -> list[tuple[Any, ...]]:
        lines = self.lines if _is_numpy(array) else self._lines_at_root
        return [(*[slice(None)] * axis, each) for each in lines]

    def _at_root(self, lines: Lines) -> Any:
        is_moved = self.root.copies_to_siblings and isinstance(lines, np.ndarray)
        return self.root.positions(listed(lines)) if is_moved else lines


def rounded(array: Array, name: str) -> Array:
    """`array` in the type of that `name`, overflowing as quietly as a device does."""
    with np.errstate(all="ignore"):
        return array if type_name(array.dtype) == name else cast(array, name)


def new_sums(beside: Array, shape: tuple[int, ...]) -> Array:
    """Room in float32, on the device of `beside`."""
    if _is_numpy(beside):
        return np.empty_like(beside, np.float32, "C", shape=shape)
    return as_tensor(beside).new_empty(shape, dtype=sys.modules["torch"].float32)


def _is_numpy(array: Array) -> TypeIs[np.ndarray]:
    return isinstance(array, np.ndarray)
