"""The elimination tree of an order, the size of its factor, and its supernodes."""

from typing import Final, NamedTuple

import numpy as np

from sparsekit.kernels.arrays import HostMatrix
from sparsekit.kernels.runtime.jit import Arrays, Buffer, compiled
from sparsekit.kernels.runtime.simd import raw

from ..cost import Size

# The zeros that a supernode may store to spare the overheads of a smaller one: so many, so many
# more for each of its rows, and this share of its entries.
_ZEROS, _ZEROS_PER_ROW, _ZERO_SHARE = 24, 1.5, 0.04
_NONE: Final = -1


class Supernodes(NamedTuple):
    """Runs of columns that are stored with one pattern, children before parents."""

    order: np.ndarray
    widths: np.ndarray
    heights: np.ndarray
    """How many rows each has below its own columns."""
    parents: np.ndarray
    spans: np.ndarray
    """How many columns each subtree has."""


class Tree:
    """The elimination tree of a symmetric pattern, numbered in postorder."""

    def __init__(self, pattern: HostMatrix, order: np.ndarray) -> None:
        n, self._graph = len(order), (pattern.indices, pattern.indptr)
        parents, ancestors, ranks = np.full((3, n), _NONE, np.int32)
        spans = np.ones(n, np.int32)
        _grow(self._graph, order, inverse(order), parents, ancestors, spans, ranks)
        postorder = inverse(ranks)
        self._order, self._spans = order[postorder], spans[postorder]
        self._parents = np.append(ranks, np.int32(_NONE))[parents[postorder]]
        self._positions, self._counts = inverse(self._order), (self._spans == 1).astype(np.int32)
        tree = self._order, self._positions, self._parents, self._spans
        _count(self._graph, tree, tuple(np.full((3, n), _NONE, np.int32)), self._counts)
        lengths = self._counts.astype(float)
        self.size = Size(float((lengths**2).sum()), float(lengths.sum()))

    def supernodes(self, weak: np.ndarray, pairs: np.ndarray) -> Supernodes:
        """Within each, the `pairs` of unknowns come first and the other `weak` ones last."""
        n, parents = len(self._order), self._parents
        tops, widths = np.arange(n, dtype=np.int32), np.ones(n, np.int32)
        children = self._positions[pairs].min(axis=1)
        tops[children] = parents[children]
        _amalgamate(parents, self._counts, widths, np.zeros(n), tops)
        is_top = tops == np.arange(n)
        numbers, roots = (np.cumsum(is_top, dtype=np.int32) - 1)[tops], np.flatnonzero(is_top)
        widths, owners, order = widths[roots], numbers[self._positions], np.empty(n, np.int32)
        _gather(self._graph, self._order, owners.copy(), np.cumsum(widths) - widths, order)
        if len(weak):
            ranks = np.full(n, n)
            ranks[weak], ranks[pairs] = n + 1, np.arange(len(pairs))[:, None]
            order = order[np.argsort((owners * np.int64(n + 2) + ranks)[order], kind="stable")]
        above = np.append(numbers, np.int32(_NONE))[parents[roots]]
        return Supernodes(order, widths, self._counts[roots] - 1, above, self._spans[roots])


def inverse(order: np.ndarray) -> np.ndarray:
    """The position of each item in a permutation."""
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order), dtype=order.dtype)
    return positions


@compiled
def _grow(
    graph: Arrays,
    order: Buffer,
    positions: Buffer,
    parents: Buffer,
    ancestors: Buffer,
    spans: Buffer,
    ranks: Buffer,
) -> None:
    """Find each column's parent, the size of its subtree, and its rank in a postorder.

    J. Liu, SIAM J. Matrix Anal. Appl. 11 (1990), 134-172.
    """
    columns, starts = raw(graph)
    unknown, position, parent, ancestor = raw((order, positions, parents, ancestors))
    span, rank = raw((spans, ranks))
    for i in range(len(order)):
        for entry in range(starts[unknown[i]], starts[unknown[i] + 1]):
            j = position[columns[entry]]
            while j < i:
                above, ancestor[j] = ancestor[j], i
                if above == _NONE:
                    parent[j] = i
                    span[i] += span[j]
                    break
                j = above
    # From the roots down, `ancestor` now holds the last rank that is free for a child.
    free = len(order) - 1
    for j in range(len(order) - 1, -1, -1):
        if parent[j] == _NONE:
            rank[j] = free
            free -= span[j]
        else:
            rank[j] = ancestor[parent[j]]
            ancestor[parent[j]] -= span[j]
        ancestor[j] = rank[j] - 1


@compiled
def _count(graph: Arrays, tree: Arrays, scratch: Arrays, counts: Buffer) -> None:
    """Turn `counts` from 1 at each leaf into the length of each column of the factor.

    J. Gilbert, E. Ng and B. Peyton, SIAM J. Matrix Anal. Appl. 15 (1994), 1075-1091. A row is in
    the columns of a subtree: add 1 at its leaves, take 1 off where their paths meet, and sum up.
    """
    columns, starts = raw(graph)
    unknown, position, parent, span = raw(tree)
    last_leaf, last_entry, joined = raw(scratch)
    count = raw(counts)
    for j in range(len(counts)):
        for entry in range(starts[unknown[j]], starts[unknown[j] + 1]):
            i = position[columns[entry]]
            if i > j:
                if last_entry[i] <= j - span[j]:
                    count[j] += 1
                    meeting = node = last_leaf[i]
                    if node != _NONE:
                        while joined[meeting] != _NONE:
                            meeting = joined[meeting]
                        while node != meeting:
                            joined[node], node = meeting, joined[node]
                        count[meeting] -= 1
                    last_leaf[i] = j
                last_entry[i] = j
        joined[j] = parent[j]
    for j in range(len(counts)):
        if parent[j] != _NONE:
            count[parent[j]] += count[j] - 1


@compiled
def _amalgamate(
    parents: Buffer, counts: Buffer, widths: Buffer, padding: Buffer, tops: Buffer
) -> None:
    """Merge columns into their parents' supernodes, as those must whose `tops` already say so.

    `tops` ends as the last column of each one's supernode, where `widths` holds its width.
    """
    parent, count, width, zeros, top = raw((parents, counts, widths, padding, tops))
    for j in range(len(parents)):
        above = parent[j]
        if above != _NONE:
            both, height = width[j] + width[above], count[above] - 1
            added = width[j] * (width[above] + count[above] - count[j])
            total = zeros[j] + zeros[above] + added
            allowed = _ZEROS + _ZEROS_PER_ROW * height + _ZERO_SHARE * both * (height + both / 2)
            if not added or total <= allowed or top[j] == above:
                top[j], width[above], zeros[above] = above, both, total
    for j in range(len(parents) - 1, -1, -1):
        top[j] = top[top[j]]


@compiled
def _gather(graph: Arrays, order: Buffer, owners: Buffer, slots: Buffer, gathered: Buffer) -> None:
    """List each supernode's unknowns from its slot on, in the order that elimination reaches them.

    Those that one subtree updates then lie together, and fill whole SIMD vectors.
    """
    columns, starts = raw(graph)
    unknown, owner, slot, result = raw((order, owners, slots, gathered))
    for j in range(len(order)):
        stop = starts[unknown[j] + 1]
        for entry in range(starts[unknown[j]], stop + 1):
            i = columns[entry] if entry < stop else unknown[j]
            if owner[i] != _NONE:
                result[slot[owner[i]]] = i
                slot[owner[i]] += 1
                owner[i] = _NONE
