"""Lazy steps: what is to become of each block of some files, as it is read.

A view is made of *tiles*, one for each file, which cover it without overlap. Whatever the order in
which steps were asked for, a tile selects first, and so computes only on the entries that stay.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from sparsekit.kernels.host import streaming as kernels
from sparsekit.kernels.indexing import index_dtype

from .._assemble import Array, Positions
from .lines import Block, Lines, as_bits


class Axis(NamedTuple):
    """Item `source[k]` of a file is item `target[k]` of the view. The sources never fall."""

    source: Positions
    target: Positions


class Step(NamedTuple):
    """A `function` of each value, or `factors` for the items of an `Axis`, giving `dtype`."""

    dtype: np.dtype
    function: np.ufunc | None = None
    factors: Array | None = None
    by_line: bool = False


class Piece(NamedTuple):
    """A block in the view's coordinates: of its rows `at` if `axis` is 0, or else of columns."""

    block: Block
    axis: int
    at: Positions


@dataclass(frozen=True, eq=False)
class Tile:
    """The part of a view that comes from `lines`, which are its rows if `axis` is 0."""

    lines: Lines
    axis: int
    major: Axis
    minor: Axis
    steps: tuple[Step, ...] = ()

    def select(self, axis: int, positions: Positions, extent: int) -> "Tile":
        by_line = axis == self.axis
        old = self.major if by_line else self.minor
        kept, target = _find(old.target, positions, extent)
        new = Axis(compact(take(old.source, kept)), target)
        steps = tuple(
            step._replace(factors=step.factors[kept])
            if step.factors is not None and step.by_line == by_line
            else step
            for step in self.steps
        )
        return replace(self._with(axis, new), steps=steps)

    def shifted(self, rows: int) -> "Tile":
        source, target = self.minor if self.axis else self.major
        return self._with(0, Axis(source, take(slice(rows, None), target)))

    def then(self, step: Step, axis: int) -> "Tile":
        if step.factors is not None:
            at = (self.major if axis == self.axis else self.minor).target
            step = step._replace(factors=step.factors[at], by_line=axis == self.axis)
        return replace(self, steps=(*self.steps, step))

    def selection(self) -> list[Array | None]:
        """The file's rows and columns in the view's order, or None where nothing has changed."""
        axes = [(self.major, self.lines.count), (self.minor, self.lines.width)]
        return [
            None
            if is_all(source, n) and is_all(target, n)
            else listed(source)[listed(target).argsort()]
            for (source, target), n in axes[:: -1 if self.lines.by_columns else 1]
        ]

    @cached_property
    def parts(self) -> list[slice]:
        """Runs of the `major` axis, each of which lies in one block of the file."""
        source, edges = self.major.source, np.array(self.lines.edges)
        if isinstance(source, slice):
            cuts = edges.clip(source.start, source.stop) - source.start
        else:
            cuts = np.searchsorted(source, edges)
        return [slice(a, b) for a, b in pairwise(cuts.tolist()) if a < b]

    def read(self, part: slice, buffers: list[Array], width: int, check: bool = True) -> Piece:
        """One of the `parts`, in a view whose lines have this `width`. It has no duplicates.

        A caller that checks each index, and may meet duplicates, can do without the `check`.
        """
        wanted, copies = _distinct(take(self.major.source, part))
        block = self.lines.read(wanted, buffers)
        is_in_place = is_all(self.minor.target, width)
        is_whole = is_all(self.minor.source, self.lines.width)
        if check or self.steps or copies is not None or not (is_in_place and is_whole):
            block = self.lines.checked(block)
        if not is_whole:
            block = self._keep_minors(block)
        if copies is not None:
            block = Block.of(block.matrix(size(self.minor.source))[copies])
        values, indices, pointers = block
        for dtype, function, factors, by_line in self.steps:
            values = values.astype(dtype, copy=False)
            if factors is not None:
                factors = factors[part] if by_line else factors
                kernels.scale(values, indices, pointers, factors, by_line)
            elif function:
                function(values, out=values)
        if not is_in_place:
            index = np.promote_types(indices.dtype, index_dtype(width))
            indices = take(self.minor.target, indices.astype(index, copy=False))
            indices, pointers = indices.astype(index, copy=False), pointers.astype(index)
        return Piece(Block(values, indices, pointers), self.axis, take(self.major.target, part))

    def _with(self, axis: int, new: Axis) -> "Tile":
        return replace(self, major=new) if axis == self.axis else replace(self, minor=new)

    def _keep_minors(self, block: Block) -> Block:
        places, first, count, copies = self._places
        values, indices, pointers = block
        kernels.keep_columns(as_bits(values), indices, pointers, places, first)
        block = Block(values[: pointers[-1]], indices[: pointers[-1]], pointers)
        return block if copies is None else Block.of(block.matrix(count)[:, copies])

    @cached_property
    def _places(self) -> tuple[Array, int, int, Array | None]:
        wanted, copies = _distinct(self.minor.source)
        wanted = listed(wanted)
        first, last = (int(wanted[0]), int(wanted[-1])) if len(wanted) else (0, -1)
        places = np.full(last - first + 2, -1, index_dtype(len(wanted)))
        places[wanted - first] = np.arange(len(wanted))
        return places, first, len(wanted), copies


@dataclass(frozen=True, eq=False)
class View:
    """`progress` is as for `sparsekit.open`."""

    shape: tuple[int, int]
    dtype: np.dtype
    tiles: tuple[Tile, ...]
    progress: bool | None

    @classmethod
    def of(cls, lines: Lines, progress: bool | None) -> "View":
        major, minor = (Axis(slice(0, n), slice(0, n)) for n in (lines.count, lines.width))
        tile = Tile(lines, 0, major, minor)
        return cls((lines.count, lines.width), lines.dtype, (tile,), progress)

    @classmethod
    def stack(cls, views: Sequence["View"]) -> "View":
        dtype = np.result_type(*(view.dtype for view in views))
        starts = [0, *accumulate(view.shape[0] for view in views)]
        views = [view if view.dtype == dtype else view.then(Step(dtype)) for view in views]
        tiles = (t.shifted(at) for view, at in zip(views, starts, strict=False) for t in view.tiles)
        return cls((starts[-1], views[0].shape[1]), dtype, tuple(tiles), views[0].progress)

    @property
    def T(self) -> "View":
        tiles = tuple(replace(tile, axis=1 - tile.axis) for tile in self.tiles)
        return replace(self, shape=self.shape[::-1], tiles=tiles)

    def select(self, axis: int, positions: Positions) -> "View":
        if is_all(positions, self.shape[axis]):
            return self
        tiles = tuple(tile.select(axis, positions, self.shape[axis]) for tile in self.tiles)
        shape = (self.shape[0], size(positions)) if axis else (size(positions), self.shape[1])
        return replace(self, shape=shape, tiles=tiles)

    def then(self, step: Step, axis: int = 0) -> "View":
        """With one more step, whose factors, if it has any, are for the whole of an `axis`."""
        return replace(self, dtype=step.dtype, tiles=tuple(t.then(step, axis) for t in self.tiles))

    def check_open(self) -> None:
        for tile in self.tiles:
            tile.lines.check_open()

    @property
    def budget(self) -> int:
        return min(tile.lines.budget for tile in self.tiles)

    def within(self, budget: int) -> "View":
        tiles = tuple(replace(tile, lines=tile.lines.within(budget)) for tile in self.tiles)
        return replace(self, tiles=tiles)

    @property
    def has_whole_rows(self) -> bool:
        """Whether each row is one line of one file."""
        rows = sum(size(tile.major.target) for tile in self.tiles)
        return rows == self.shape[0] and not any(tile.axis for tile in self.tiles)

    @property
    def is_in_order(self) -> bool:
        """Whether a pass meets whole rows, from the first to the last."""
        targets = [tile.major.target for tile in self.tiles if size(tile.major.target)]
        starts = [target.start for target in targets if isinstance(target, slice)]
        return self.has_whole_rows and len(starts) == len(targets) and starts == sorted(starts)


def size(positions: Positions) -> int:
    return int(positions.stop - positions.start) if isinstance(positions, slice) else len(positions)


def is_all(positions: Positions, extent: int) -> bool:
    return isinstance(positions, slice) and positions == slice(0, extent)


def listed(positions: Positions) -> Array:
    return np.arange(positions.start, positions.stop) if isinstance(positions, slice) else positions


def compact(positions: Positions) -> Positions:
    """As a slice, if they are consecutive."""
    if isinstance(positions, slice) or not (np.diff(positions) == 1).all():
        return positions
    return slice(int(positions[0]), int(positions[-1]) + 1) if len(positions) else slice(0, 0)


def take(positions: Positions, which: Any) -> Any:
    """`positions[which]`."""
    if not isinstance(positions, slice):
        return positions[which]
    if isinstance(which, slice):
        return slice(positions.start + which.start, positions.start + which.stop)
    return which + positions.start


def _find(targets: Positions, wanted: Positions, extent: int) -> tuple[Positions, Positions]:
    """The `k`, in order, and the `j` for which `targets[k]` is `wanted[j]`."""
    if isinstance(targets, slice) and isinstance(wanted, slice):
        low, high = max(targets.start, wanted.start), min(targets.stop, wanted.stop)
        if low >= high:
            return slice(0, 0), slice(0, 0)
        here, there = (slice(low - at.start, high - at.start) for at in (targets, wanted))
        return here, there
    if isinstance(targets, slice):
        k = listed(wanted) - targets.start
    else:
        inverse = np.full(extent, -1)
        inverse[targets] = np.arange(len(targets))
        k = inverse[wanted]
    j = np.flatnonzero((k >= 0) & (k < size(targets)))
    j = j[np.argsort(k[j], kind="stable")]
    return compact(k[j]), compact(j)


def _distinct(positions: Positions) -> tuple[Positions, Array | None]:
    """Sorted positions without their repeats, and if there are any, where each has gone."""
    if isinstance(positions, slice) or (positions[1:] > positions[:-1]).all():
        return compact(positions), None
    distinct, copies = np.unique(positions, return_inverse=True)
    return distinct, copies
