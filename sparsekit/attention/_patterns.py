"""Masks built tile by tile. Elements are drawn only for partial tiles, and once for each kind."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparsekit.kernels.masks import (
    EMPTY,
    FULL,
    Bits,
    Coordinates,
    Integers,
    TiledMask,
    assemble,
    grid_of,
    in_batches,
    pack,
    unique_rows,
)

from .._core.memory import require_memory

Shape = tuple[int, int]


def dilated(shape: Shape, size: int, stride: int, span: int, offset: int) -> TiledMask:
    """Of the runs of `span` tokens, each keeps every `stride`-th, counting from its own."""
    height, width = grid_of(shape, size)
    query_runs, query_phases = np.divmod(np.arange(height * size) + offset, span)
    key_runs, key_phases = np.divmod(np.arange(width * size), span)
    # A tile is fixed by where its runs break on each axis, and by the lag at its corner.
    down, across = (
        np.minimum(span - phases[::size], size) - 1 for phases in (query_phases, key_phases)
    )
    query_runs, key_runs = query_runs.reshape(height, size), key_runs.reshape(width, size)
    least, most = query_runs[:, :1] - key_runs[:, -1], query_runs[:, -1:] - key_runs[:, 0]
    rows, columns = np.nonzero(most // stride * stride >= least)
    lags = (query_runs[rows, 0] - key_runs[columns, 0]) % stride
    signatures = (lags * size + down[rows]) * size + across[columns]
    query_classes, key_classes = (
        (runs % stride).astype(np.min_scalar_type(stride)) for runs in (query_runs, key_runs)
    )
    # The queries of one run keep the same keys, so a tile's rows are drawn once for each run.
    run_of_row = query_runs - query_runs[:, :1]
    classes_of_runs = np.zeros((height, run_of_row.max(initial=0) + 1), key_classes.dtype)
    np.put_along_axis(classes_of_runs, run_of_row, query_classes, 1)

    def rasterise(rows: Integers, columns: Integers) -> Bits:
        by_run = pack(classes_of_runs[rows, :, None] == key_classes[columns, None, :])
        wanted = np.arange(len(rows))[:, None] * by_run.shape[1] + run_of_row[rows]
        return np.asarray(by_run.reshape(-1, by_run.shape[2]).take(wanted, 0))

    return _by_signature(shape, size, rows, columns, signatures, rasterise)


def rows_and_columns(shape: Shape, size: int, queries: Integers, keys: Integers) -> TiledMask:
    """The whole rows of `queries`, and the whole columns of `keys`."""
    down, across = (
        np.isin(np.arange(count * size), chosen).reshape(count, size)
        for count, chosen in zip(grid_of(shape, size), (queries, keys), strict=True)
    )
    rows, columns = np.nonzero(np.logical_or.outer(down.any(1), across.any(1)))
    signatures = unique_rows(down)[1][rows] * len(across) + unique_rows(across)[1][columns]
    whole_rows, whole_columns = pack(np.ones(size, bool)) * down[:, :, None], pack(across)

    def rasterise(rows: Integers, columns: Integers) -> Bits:
        return np.bitwise_or(whole_rows[rows], whole_columns[columns, None])

    return _by_signature(shape, size, rows, columns, signatures, rasterise)


def blocks(shape: Shape, size: int, planes: int, where: Any) -> TiledMask:
    """Whole tiles, at distinct (plane, block row, block column)."""
    no_bits = pack(np.zeros((0, size, size), bool))
    return assemble(shape, size, planes, where, np.full(len(where[0]), FULL), no_bits)


def entries(shape: Shape, size: int, queries: Integers, keys: Integers) -> TiledMask:
    """Single elements."""
    (rows, i), (columns, j) = np.divmod(queries, size), np.divmod(keys, size)
    width = max(grid_of(shape, size)[1], 1)
    tiles, which = np.unique(rows.astype(np.int64) * width + columns, return_inverse=True)
    bits = np.zeros((len(tiles), size, -(-size // 8)), np.uint8)
    np.bitwise_or.at(bits, (which, i, j >> 3), (1 << (j & 7)).astype(np.uint8))
    return _plane(shape, size, tiles // width, tiles % width, np.arange(len(tiles)), bits)


def combined(first: TiledMask, second: TiledMask, operation: np.ufunc) -> TiledMask:
    """The bitwise and, or the bitwise or, of two masks, in the smaller of their tiles."""
    first, second = sorted((first, second), key=lambda mask: mask.block_size)
    if operation is np.bitwise_and and first.block_size < second.block_size:
        second = _overlapping(second, first)
    second = second.retiled(first.block_size)
    fewer, more = sorted((first, second), key=lambda mask: len(mask.kinds))
    where = fewer.coordinates() if operation is np.bitwise_and else _union(fewer, more)
    left, right = first.table(), second.table()
    pairs = first.kinds_at(*where) % len(left) * np.int64(len(right))
    pairs, kinds = np.unique(pairs + second.kinds_at(*where) % len(right), return_inverse=True)

    def rasterise(batch: Integers) -> Bits:
        return np.asarray(operation(left[batch // len(right)], right[batch % len(right)]))

    bits = in_batches(pairs, rasterise, first.block_size, left[0].nbytes)
    return assemble(first.shape, first.block_size, first.planes, where, kinds, bits)


def stacked(masks: list[TiledMask]) -> TiledMask:
    """The planes of several masks, one mask after another, in the smallest of their tiles."""
    size = min(mask.block_size for mask in masks)
    masks = [mask.retiled(size) for mask in masks]
    parts, planes, count = [], 0, 0
    for mask in masks:
        plane, row, column = mask.coordinates()
        kinds = np.where(mask.kinds == FULL, FULL, mask.kinds + count)
        parts.append(np.stack([plane + planes, row, column, kinds]))
        planes, count = planes + mask.planes, count + len(mask.bits)
    plane, row, column, kinds = np.concatenate(parts, 1)
    bits = np.concatenate([mask.bits for mask in masks])
    return assemble(masks[0].shape, size, planes, (plane, row, column), kinds, bits)


def _union(fewer: TiledMask, more: TiledMask) -> Coordinates:
    """Where either of two masks lists a tile."""
    own = fewer.coordinates()
    is_new = more.kinds_at(*own) == EMPTY
    planes, rows, columns = (
        np.append(listed, extra[is_new])
        for listed, extra in zip(more.coordinates(), own, strict=True)
    )
    return planes, rows, columns


def _overlapping(coarse: TiledMask, fine: TiledMask) -> TiledMask:
    """Those tiles of `coarse` in which `fine` keeps anything. The rest need not be retiled."""
    where = fine.retiled(coarse.block_size).coordinates()
    kinds = coarse.kinds_at(*where)
    return assemble(coarse.shape, coarse.block_size, coarse.planes, where, kinds, coarse.bits)


def _by_signature(
    shape: Shape,
    size: int,
    rows: Integers,
    columns: Integers,
    signatures: Integers,
    rasterise: Callable[[Integers, Integers], Bits],
) -> TiledMask:
    """Tiles with one signature are alike, so `rasterise` is asked only for the first."""
    _, first, kinds = np.unique(signatures, return_index=True, return_inverse=True)
    needed = 2 * len(first) * size * -(-size // 8)  # `assemble` holds a sorted copy too.
    require_memory(needed, "the mask", "let block_size and any span share a large factor")
    bits = in_batches(first, lambda at: rasterise(rows[at], columns[at]), size, size * size)
    return _plane(shape, size, rows, columns, kinds, bits)


def _plane(
    shape: Shape, size: int, rows: Integers, columns: Integers, kinds: Integers, bits: Bits
) -> TiledMask:
    return assemble(shape, size, 1, (np.zeros_like(rows), rows, columns), kinds, bits)
