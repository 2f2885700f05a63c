"""A view as CSR: whole in memory, or in blocks of consecutive rows."""

import tempfile
from collections.abc import Generator
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.sparse

from sparsekit.kernels.host import streaming as kernels
from sparsekit.kernels.indexing import index_dtype

from ..._core.memory import require_memory
from ..._core.progress import progress_bar
from .._assemble import Array
from .._threads import map_ahead
from .lines import Block, as_bits, cuts_within
from .passes import accumulate, pieces
from .view import Piece, View, listed

# A bucket is sorted in the cache if it is no longer, unless that would make too many of them.
_SHORT_BUCKET, _MANY_BUCKETS = 1 << 19, 1 << 10
_LEAST_DEPTH = 64  # of the entries that gather for a bucket before they are written


def load(view: View) -> Any:
    """In one pass, holding no more than a block besides the result and its parts."""
    require_memory(16 * view.shape[0], "the selection", "take less")
    index, held = index_dtype(*view.shape), 0
    parts = [(np.empty(0, view.dtype), np.empty(0, index), np.empty(0, index))]

    def kept(piece: Piece) -> tuple[Array, Array, Array]:
        values, indices, pointers = piece.block
        if is_in_order:
            return values.copy(), indices.astype(index), np.diff(pointers)
        values, rows, columns = _entries(piece)
        return values.copy(), rows.astype(index), columns.astype(index)

    is_in_order = view.is_in_order
    with closing(pieces(view, kept)) as results:
        for part in results:
            parts.append(part)
            held += sum(array.nbytes for array in part)
            require_memory(held, "putting the selection together", "take less")
    values, *pattern = map(np.concatenate, zip(*parts, strict=True))
    parts.clear()
    if not is_in_order:
        return scipy.sparse.csr_array((values, tuple(pattern)), shape=view.shape)
    pointers = np.zeros(view.shape[0] + 1, index_dtype(len(values), *view.shape))
    np.cumsum(pattern[1], out=pointers[1:])
    return Block(values, pattern[0], pointers).matrix(view.shape[1])


def row_blocks(view: View, folder: Path | None = None) -> Generator[tuple[int, Any], None, None]:
    """The first row and the canonical matrix of each block, which lasts until the next.

    If the files have another order, the entries go through a nameless file in `folder`.
    """
    if not view.is_in_order:
        return _by_buckets(view, folder)

    def matrix(piece: Piece) -> tuple[int, Any]:
        assert isinstance(piece.at, slice)
        block = piece.block.canonical(view.shape[1]).matrix(view.shape[1])
        block.has_canonical_format = True
        return piece.at.start, block

    return pieces(view, matrix)


def count_entries(view: View) -> int:
    """With duplicates summed, in one pass."""
    return sum(pieces(view, lambda piece: len(piece.block.values)))


def diagonal(view: View) -> Array:
    """In one pass."""

    def found(piece: Piece) -> tuple[Array, Array]:
        values, rows, columns = _entries(piece)
        at = np.flatnonzero(rows == columns)
        return rows[at], values[at]

    out = np.zeros(n := min(view.shape), view.dtype)
    for at, values in pieces(view.select(0, slice(0, n)).select(1, slice(0, n)), found):
        out[at] = values
    return out


def _row_lengths(view: View) -> Array:
    """How many entries each row has, in one pass."""

    def add(lengths: Array, piece: Piece) -> None:
        if piece.axis:
            kernels.count_columns(piece.block.indices, lengths)
        else:
            lengths[piece.at] += np.diff(piece.block.pointers)

    require_memory(32 * view.shape[0], "a count of the entries in each row")
    lengths = np.zeros(view.shape[0], np.int64)
    for other in accumulate(view, 0, lengths, add):
        lengths += other
    return lengths


def _by_buckets(view: View, folder: Path | None) -> Generator[tuple[int, Any], None, None]:
    """One pass counts the rows, which makes buckets of them. A second fills those on disk."""
    index, bits = index_dtype(*view.shape), as_bits(np.empty(0, view.dtype)).dtype
    record = np.dtype([("value", bits), ("row", index), ("column", index)])
    pointers = np.concatenate([[0], np.cumsum(_row_lengths(view))])
    # A bucket is held as records, as arrays and as CSR, while the last one is in use.
    size = max(_SHORT_BUCKET, int(pointers[-1]) // _MANY_BUCKETS)
    cuts = cuts_within(pointers, max(1, min(size, view.budget // (5 * record.itemsize))))
    starts = pointers[cuts]
    del pointers

    def sort(bucket: int) -> tuple[int, Any]:
        records = np.empty(starts[bucket + 1] - starts[bucket], record)
        file.seek(starts[bucket] * record.itemsize)
        file.readinto(records.view(np.uint8).data)
        values, top = records["value"].copy().view(view.dtype), cuts[bucket]
        entries = values, (records["row"] - top, records["column"].copy())
        return top, scipy.sparse.csr_array(entries, shape=(cuts[bucket + 1] - top, view.shape[1]))

    with tempfile.TemporaryFile(dir=folder) as file:
        _distribute(view.within(view.budget // 2), file, record, cuts, starts)
        with (
            progress_bar("sorting", len(cuts) - 1, "blocks", view.progress, leave=False) as advance,
            closing(map_ahead(sort, range(len(cuts) - 1), threads=1, ahead=1)) as blocks,
        ):
            for block in blocks:
                yield block
                advance(1)


def _distribute(
    view: View, file: IO[bytes], record: np.dtype, cuts: list[int], starts: Array
) -> None:
    """Write the entries of rows `cuts[k]` to `cuts[k + 1]` as records from `starts[k]` on."""
    count, ends = len(cuts) - 1, starts[:-1].copy()
    depth = min(view.budget // record.itemsize, starts[-1], 16 * _SHORT_BUCKET) // max(1, count)
    buckets, filled = np.empty((count, max(_LEAST_DEPTH, depth)), record), np.zeros(count, np.int64)
    bucket_of = np.repeat(np.arange(count, dtype=np.int32), [b - a for a, b in pairwise(cuts)])

    def empty(bucket: int) -> None:
        file.seek(ends[bucket] * record.itemsize)
        file.write(buckets[bucket, : filled[bucket]].view(np.uint8).data)
        ends[bucket], filled[bucket] = ends[bucket] + filled[bucket], 0

    with closing(pieces(view, _entries)) as results:
        for values, rows, columns in results:
            entries, at = (as_bits(values), rows, columns), 0
            while (at := kernels.distribute(entries, at, bucket_of, filled, buckets)) < len(rows):
                empty(bucket_of[rows[at]])
    for bucket in range(count):
        empty(bucket)
    if (ends != starts[1:]).any():
        raise ValueError(f"{view.tiles[0].lines.label} changed while it was read; open it again")


def _entries(piece: Piece) -> tuple[Array, Array, Array]:
    """The values, rows and columns."""
    values, minors, pointers = piece.block
    lines = listed(piece.at)
    index = np.promote_types(minors.dtype, index_dtype(int(lines.max())))
    majors = np.repeat(lines.astype(index), np.diff(pointers))
    return (values, minors, majors) if piece.axis else (values, majors, minors)
