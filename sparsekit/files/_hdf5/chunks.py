"""Chunks that are read, checksummed and inflated here, on several threads.

HDF5's own filters run one at a time under its global lock, and its Fletcher-32 is slower than the
rest of a read. The files are the same either way. Chunks are runs of whole rows.
"""

import math
import os
import threading
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import h5py
import numpy as np

from sparsekit.kernels.runtime.fletcher import fletcher32, read_checked, read_plain
from sparsekit.kernels.runtime.pool import get_num_threads

from .._assemble import Array
from .._threads import for_each

CHUNK_BYTES = 1 << 20  # longer ones leave the cache before their checksum; shorter write slower

_DEFLATE, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE
_FLETCHER = h5py.h5z.FILTER_FLETCHER32
_LEAST_BYTES = 1 << 18  # with fewer, HDF5 is done before threads start or a kernel loads
_LEAST_PLAIN_CHUNK = 1 << 12  # the offsets of shorter ones would be a large part of the file
_BYTES_PER_TASK = 1 << 23  # of chunks that need only be checked

ChunkReader = Callable[[Array, int], bool]
"""Fills some bytes from an offset on. False if a chunk is unusual, and so for HDF5 to judge."""


def filters(dataset: Any) -> dict[int, str]:
    """The code and name of each filter, in the order of writing."""
    properties = dataset.id.get_create_plist()
    found = map(properties.get_filter, range(properties.get_nfilters()))
    return {code: name.decode(errors="replace") for code, _, _, name in found}


def bytes_per_chunk(dataset: Any) -> int:
    return int(math.prod(dataset.chunks) * dataset.dtype.itemsize)


def _is_checksummed(dataset: Any) -> bool:
    """Whether a chunk is its items' bytes and their checksum, and worth checking here."""
    size = bytes_per_chunk(dataset)
    return [*filters(dataset)] == [_FLETCHER] and size >= _LEAST_BYTES // 4 and not size % 4


def chunk_reader(dataset: Any, dtype: np.dtype) -> ChunkReader | None:
    """None if reading `dataset` as `dtype` is better left to HDF5."""
    if dataset.nbytes < _LEAST_BYTES or dataset.id.get_type() != h5py.h5t.py_create(dtype):
        return None
    file = dataset.file
    by_offset = (file.driver, file.mode) == ("sec2", "r") and hasattr(os, "preadv")
    if not dataset.chunks:
        offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
        return _OffsetReader(dataset, np.array([offset])) if by_offset and offset else None
    rows, codes = dataset.chunks[0], [*filters(dataset)]
    if dataset.chunks[1:] != dataset.shape[1:] or dataset.id.get_num_chunks() * rows < len(dataset):
        return None
    if codes[codes[:1] == [_SHUFFLE] :] in ([_DEFLATE], [_DEFLATE, _FLETCHER]):
        return partial(_inflate, dataset, _SHUFFLE in codes)
    # HDF5's versions disagree on whether a chunk's address counts the user block.
    if not by_offset or file.userblock_size or not hasattr(dataset.id, "chunk_iter"):  # HDF5 1.12.3
        return None
    if not (_is_checksummed(dataset) if codes else bytes_per_chunk(dataset) >= _LEAST_PLAIN_CHUNK):
        return None
    offsets = np.full(-(-len(dataset) // rows), -1)
    dataset.id.chunk_iter(lambda at: offsets.put(at.chunk_offset[0] // rows, at.byte_offset))
    return _OffsetReader(dataset, offsets)


class _OffsetReader:
    """Of the chunks at `offsets` in the file. A contiguous dataset is one chunk."""

    def __init__(self, dataset: Any, offsets: Array) -> None:
        self._handle, self._descriptor = dataset.id, dataset.file.id.get_vfd_handle()
        self._size = bytes_per_chunk(dataset) if dataset.chunks else int(dataset.nbytes)
        self._offsets, self._is_checked = offsets, bool(filters(dataset))
        self._local = threading.local()

    def __call__(self, out: Array, start: int) -> bool:
        tasks = 1 if start else max(1, len(out) // _BYTES_PER_TASK)
        if not 0 <= start <= len(self._offsets) * self._size - len(out) or not self._handle.valid:
            return False
        chunks = tasks, self._descriptor, self._offsets
        try:
            if not self._is_checked:
                read_plain(*chunks, self._size, start, out)
                return True
            # Taken away meanwhile, so that a chunk which fails is not kept.
            edge = vars(self._local).pop("edge", None)
            chunk, held = edge = edge or (np.empty(self._size, "u1"), np.full(1, -1))
            read_checked(*chunks, start, out, chunk, held, np.empty((tasks, 5), "i8"))
        except IndexError:
            return False
        self._local.edge = edge
        return True


def _inflate(dataset: Any, shuffled: bool, out: Array, start: int) -> bool:
    """zlib has a checksum of its own, so HDF5's, which follows, adds nothing."""
    size, rows, ndim = bytes_per_chunk(dataset), dataset.chunks[0], dataset.ndim
    planes, failed = dataset.dtype.itemsize if shuffled else 1, threading.Event()

    def fill(number: int) -> None:
        skipped, stored = dataset.id.read_direct_chunk((number * rows, 0, 0)[:ndim])
        inflater, low = zlib.decompressobj(), max(0, start - number * size)
        chunk = np.frombuffer(b"" if skipped else inflater.decompress(stored, size + 1), np.uint8)
        if len(chunk) != size or not inflater.eof:
            failed.set()
            return
        part = out[number * size + low - start : (number + 1) * size - start]
        for byte, plane in enumerate(chunk.reshape(planes, -1)):  # all first bytes, and so on
            part[byte::planes] = plane[low // planes : (low + len(part)) // planes]

    numbers = range(start // size, -(-(start + len(out)) // size))
    for_each(fill, numbers, min(get_num_threads(), len(out) // _LEAST_BYTES))
    return not failed.is_set()


class ChunkWriter:
    """Fills a chunked dataset from its start, growing it if need be. `poll` may raise to stop."""

    def __init__(self, dataset: Any, poll: Callable[[], None]) -> None:
        self.dataset, self._poll, self._direct = dataset, poll, _is_checksummed(dataset)
        size = bytes_per_chunk(dataset)
        self._words = np.empty(size // 4 + 1, "<u4")
        self._chunk = self._words.view(np.uint8)[:size].view(dataset.dtype).reshape(dataset.chunks)
        self._start = self._filled = 0

    def append(self, rows: Array) -> None:
        while len(rows):
            part = self._chunk[self._filled : self._filled + len(rows)]
            part[:], rows = rows[: len(part)], rows[len(part) :]
            self._filled += len(part)
            if self._filled == len(self._chunk):
                self.flush()

    def flush(self) -> None:
        """Write the rows in hand. Unless they make a whole chunk, they must be the last."""
        self._poll()
        start, stop = self._start, self._start + self._filled
        if stop > self.dataset.id.shape[0]:
            self.dataset.resize(stop, 0)
        if self._direct and self._filled == len(self._chunk):
            self._words[-1] = fletcher32(self._words[:-1])
            self.dataset.id.write_direct_chunk((start, 0)[: self._chunk.ndim], self._words)
        elif self._filled:
            self.dataset[start:stop] = self._chunk[: self._filled]
        self._start, self._filled = stop, 0
