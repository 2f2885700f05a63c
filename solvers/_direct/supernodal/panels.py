"""Where the factors lie, and the order in which threads work on them.

Supernodes are cut into *panels* of at most `WIDTH` columns. A panel is stored by rows: its diagonal
block, then the rows below that it has entries in. It is a *source* of each later panel that owns
some of those rows, and is computed from its own sources alone, so only one thread ever writes it.
"""

from typing import Final, NamedTuple

import numpy as np

from sparsekit.kernels.indexing import offsets_of
from sparsekit.kernels.runtime.jit import Arrays, Buffer, compiled
from sparsekit.kernels.runtime.simd import raw

from ..cost import Size
from .tree import Supernodes, inverse

WIDTH: Final = 64

# What an entry and a panel cost beside their arithmetic, and the least worth a task, in flops.
_ENTRY, _PANEL, _SMALLEST_TASK = 100, 3e4, 1e6
# A subtree with at most this share of the work is one task. The thread count plays no part, since
# the schedule fixes the order of every sum.
_SUBTREE_SHARE: Final = 1 / 128


class Panels(NamedTuple):
    """The arrays that the kernels read. Those named `first_` have one more item, for the end."""

    first_column: np.ndarray
    first_value: np.ndarray
    first_row: np.ndarray
    height: np.ndarray
    rows: np.ndarray
    """Ascending, `height` of them from each panel's `first_row`."""
    owner: np.ndarray
    """The panel of each column."""
    first_source: np.ndarray
    sources: np.ndarray
    skipped: np.ndarray
    """How many of each source's rows lie above the panel that it updates."""
    first_turn: np.ndarray
    sequence: np.ndarray
    """The panels of each task from its `first_turn`, every one after all its sources."""
    subtree_end: np.ndarray
    """For a panel in a subtree that one task has whole, the column after it. For any other, 0."""


def stored_size(supernodes: Supernodes) -> Size:
    """What the panels will take, with the zeros and the square diagonal blocks that they store."""
    w, h = supernodes.widths.astype(float), supernodes.heights.astype(float)
    block = np.minimum(w, WIDTH)
    entries = w * (h + (w + block) / 2) + 16 * np.ceil(w / WIDTH)
    flops = w * (h * (h + w) + w * w / 3 + block * block / 3)
    return Size(float(flops.sum()), float(entries.sum()), float((h * h).sum()))


def lay_out(graph: tuple[np.ndarray, ...], supernodes: Supernodes) -> Panels:
    """Cut the supernodes of a symmetric `(indices, indptr)` into panels, and find their rows."""
    order, widths, heights, parents, spans = supernodes
    ends, pieces = np.cumsum(widths), -(-widths // WIDTH)
    first_piece = offsets_of(pieces)
    whole, count = np.repeat(np.arange(len(widths)), pieces), first_piece[-1]
    starts = (ends - widths)[whole] + WIDTH * (np.arange(count) - first_piece[whole])
    first_column = np.append(starts, len(order))
    width, above = np.diff(first_column), np.arange(1, count + 1)
    above[first_piece[1:] - 1] = np.where(parents < 0, -1, first_piece[parents])
    owner = np.repeat(np.arange(count, dtype=np.int32), width)

    most_rows = (heights + ends)[whole] - first_column[1:]
    first_row, height, source_counts = offsets_of(most_rows), *np.zeros((2, count), np.int64)
    rows, latest = np.empty(first_row[-1], np.int32), np.full(count, -1)
    lists = first_row, height, rows, owner
    _find_rows(graph, order, owner[inverse(order)], above, lists, latest, source_counts)

    work = width * (height + width) * (height + width + float(_ENTRY)) + _PANEL
    first_turn, sequence, ends = _schedule(work, above, owner[(ends - spans)[whole]])
    first_source = offsets_of(source_counts)
    sources, skipped = np.empty((2, first_source[-1]), np.int32)
    _list_sources(sequence, lists, first_source.copy(), sources, skipped)
    # A row's last vector may overhang its panel. Whole cache lines also keep the threads apart.
    first_value = offsets_of((width * (width + height) + 15) & -8)
    updates, schedule = (first_source, sources, skipped), (first_turn, sequence, first_column[ends])
    return Panels(first_column, first_value, *lists, *updates, *schedule)


def _schedule(
    work: np.ndarray, parents: np.ndarray, first_descendants: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Small subtrees whole, then the panels above them singly, lightest subtree first.

    That interleaves the branches. Threads also share a chain, since a panel's earlier sources can
    be applied while its latest is still being made. Returns `first_turn`, `sequence`, and the panel
    after each one's small subtree.
    """
    total = np.cumsum(work)
    beneath, limit = total - (total - work)[first_descendants], _SUBTREE_SHARE * total[-1]
    is_high = beneath > limit
    high = np.flatnonzero(is_high)
    sequence = np.append(np.flatnonzero(~is_high), high[np.argsort(beneath[high], kind="stable")])
    grains = np.where(is_high, _SMALLEST_TASK, max(limit / 4, _SMALLEST_TASK))
    progress = np.floor(np.cumsum((work / grains)[sequence]))
    is_last = (parents < 0) | is_high[parents]
    ends = np.minimum.accumulate(np.where(is_last, np.arange(len(work)), len(work))[::-1])[::-1] + 1
    breaks = np.flatnonzero(is_last[sequence])
    breaks = breaks[np.diff(progress[breaks], prepend=0) > 0]
    return np.union1d(breaks + 1, [0, len(work)]), sequence, np.where(is_high, 0, ends)


@compiled
def _find_rows(
    graph: Arrays,
    order: Buffer,
    panels: Buffer,
    parents: Buffer,
    lists: Arrays,
    latest: Buffer,
    counts: Buffer,
) -> None:
    """Row `i` is in every panel on the way up from its entries to its own. Count sources too."""
    columns, starts = raw(graph)
    unknown, panel_of, parent, last_row, count = raw((order, panels, parents, latest, counts))
    first_row, height, rows, owner = raw(lists)
    begin = 0
    for i in range(len(order)):
        target = owner[i]
        if owner[begin] != target:
            begin = i
        for entry in range(starts[unknown[i]], starts[unknown[i] + 1]):
            panel = panel_of[columns[entry]]
            while panel < target and last_row[panel] != i:
                count[target] += last_row[panel] < begin
                rows[first_row[panel] + height[panel]] = last_row[panel] = i
                height[panel] += 1
                panel = parent[panel]


@compiled
def _list_sources(
    sequence: Buffer, lists: Arrays, slots: Buffer, sources: Buffer, skips: Buffer
) -> None:
    """Each panel's sources, in the order in which they will be ready."""
    first_row, height, rows, owner = raw(lists)
    panels, slot, source, skipped = raw((sequence, slots, sources, skips))
    for turn in range(len(sequence)):
        panel, previous = panels[turn], -1
        for k in range(height[panel]):
            target = owner[rows[first_row[panel] + k]]
            if target != previous:
                source[slot[target]], skipped[slot[target]], previous = panel, k, target
                slot[target] += 1
