"""Writing a matrix in Binsparse's layout or AnnData's, whole or a block at a time."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from sparsekit.kernels.indexing import index_dtype

from .._assemble import Array
from .._destination import Destination
from . import anndata, binsparse
from .chunks import CHUNK_BYTES, ChunkWriter
from .draft import Draft
from .editing import editing, make_room
from .layouts import METADATA_ATTRIBUTE
from .node import set_text

_GROWING_CHUNK_BYTES = CHUNK_BYTES // 2  # the last one takes its full room
# The names of the values, the indices and the pointers.
_ARRAY_NAMES = {
    "binsparse": ("values", "indices_1", "pointers_to_1"),
    "anndata": ("data", "indices", "indptr"),
}


def write_sparse(destination: Destination, matrix: Any) -> None:
    """Write a matrix that is sorted, has no duplicates, and is in a format that the layout has."""
    values, indices, pointers = _ARRAY_NAMES[destination.format]
    with editing(destination) as draft, draft.change() as file:
        arrays = {values: _encode(draft, matrix.data)}
        if matrix.format == "coo":
            arrays |= {"indices_0": matrix.row, indices: matrix.col}
        else:
            arrays |= {indices: matrix.indices, pointers: matrix.indptr}
        for key, array in arrays.items():
            _write(draft, file.require_group(destination.name), key, array)
        blocksize = getattr(matrix, "blocksize", ())
        _describe(draft, matrix.format, matrix.shape, matrix.dtype, *blocksize)


def write_dense(destination: Destination, array: Array) -> None:
    with editing(destination) as draft, draft.change() as file:
        if destination.format == "anndata":
            _write(draft, file, destination.name, array)
        else:
            _write(draft, file.require_group(destination.name), "values", _encode(draft, array))
        _describe(draft, ("dvec", "dmatr")[array.ndim - 1], array.shape, array.dtype)


class LineSink:
    """The growing arrays of a CSR matrix, or those of a CSC matrix, which are its transpose's.

    Indices and pointers share one type, as SciPy's and scikit-learn's compiled code requires.
    """

    def __init__(self, draft: Draft, dtype: np.dtype, largest: int, chunk_bytes: int) -> None:
        self._draft, self._chunk_bytes, self._index = draft, chunk_bytes, index_dtype(largest)
        self.lines = self.entries = 0
        self.interrupted = False
        dtypes = _encode(draft, np.empty(0, dtype)).dtype, self._index, self._index
        with draft.change() as file:
            self._group = file.require_group(draft.destination.name)
            self._arrays = [*map(self._new, dtypes)]
            self._arrays[2].append(np.zeros(1, self._index))

    def append(self, block: Any) -> None:
        """Add the rows of a CSR matrix that is sorted and has no duplicates."""
        lines, entries = self.lines + block.shape[0], self.entries + block.nnz
        self._draft.destination.check_shape((lines, block.shape[1]))
        pointers = block.indptr[1:].astype(np.int64) + self.entries
        parts = _encode(self._draft, block.data), block.indices, pointers
        # A caller who swallows an error from the middle of this must not get a file.
        earlier, self.interrupted = self.interrupted, True
        with self._draft.change():
            if index_dtype(entries).itemsize > self._index.itemsize:
                self._widen()
            for array, part in zip(self._arrays, parts, strict=True):
                array.append(part)
        self.lines, self.entries, self.interrupted = lines, entries, earlier

    def finish(self) -> None:
        names = _ARRAY_NAMES[self._draft.destination.format]
        for key, array in zip(names, self._arrays, strict=True):
            array.flush()
            self._group[key] = array.dataset

    def _new(self, dtype: np.dtype) -> ChunkWriter:
        options = {"chunks": (self._chunk_bytes // dtype.itemsize,), **_filters(self._draft)}
        dataset = self._group.create_dataset(None, (0,), dtype, maxshape=(None,), **options)
        return ChunkWriter(dataset, self._draft.poll)

    def _widen(self) -> None:
        """Copy the indices and pointers to int64. HDF5 frees the nameless originals."""
        self._index = np.dtype(np.int64)
        for key in 1, 2:
            narrow, self._arrays[key] = self._arrays[key], self._new(self._index)
            narrow.flush()
            for start in range(0, len(narrow.dataset), CHUNK_BYTES):
                self._arrays[key].append(narrow.dataset[start : start + CHUNK_BYTES])


@contextmanager
def write_lines(
    destination: Destination, format: str, width: int, dtype: Any, entries: int = 0, room: int = 0
) -> Iterator[LineSink]:
    """Yield a sink for the rows of "csr" or the columns of "csc", of `entries` or more.

    With `room`, the three chunks in hand take about that many bytes at most.
    """
    chunk_bytes = min(_GROWING_CHUNK_BYTES, 1 << max(12, (room or sys.maxsize).bit_length() - 3))
    with editing(destination) as draft:
        sink = LineSink(draft, dtype, max(width, entries), chunk_bytes)
        yield sink
        if sink.interrupted:
            raise RuntimeError(f"an append failed part of the way; {destination.path} is unchanged")
        shape = (sink.lines, width) if format == "csr" else (width, sink.lines)
        with draft.change():
            sink.finish()
            _describe(draft, format, shape, dtype)


def _encode(draft: Draft, values: Array) -> Array:
    flat = np.ascontiguousarray(values).reshape(-1)
    return binsparse.encode_values(flat) if draft.destination.format == "binsparse" else flat


def _filters(draft: Draft) -> dict[str, Any]:
    compression, checksum = draft.destination.compression, draft.destination.checksum is not False
    return {"compression": compression, "shuffle": bool(compression), "fletcher32": checksum}


def _write(draft: Draft, group: Any, key: str, array: Array) -> None:
    if not (array.size and any((options := _filters(draft)).values())):
        group[key] = array
        return
    # Chunks of equal length, since the last takes its full room, and of whole words if they can.
    rows = -(-len(array) // -(-array.nbytes // CHUNK_BYTES))
    chunks = (min(rows + -rows % 4 * (rows > 4), len(array)), *array.shape[1:])
    dataset = group.create_dataset(key, array.shape, array.dtype, chunks=chunks, **options)
    writer = ChunkWriter(dataset, draft.poll)
    writer.append(array)
    writer.flush()


def _describe(draft: Draft, format: str, shape: tuple[int, ...], dtype: Any, *block: int) -> None:
    element, metadata = draft.file[draft.destination.name], draft.destination.metadata
    if draft.destination.format == "binsparse":
        format = "COOR" if format == "coo" else format.upper()
        binsparse.describe(element, format, shape, dtype, metadata, block)
        return
    if format in ("csr", "csc"):
        element.attrs["shape"] = np.array(shape, np.int64)
        anndata.encode(element, f"{format}_matrix")
    else:
        anndata.encode(element, "array", "0.2.0")
    if metadata:
        set_text(element, METADATA_ATTRIBUTE, json.dumps(metadata))
    anndata.complete(draft, draft.destination.name, shape)
    for name, companion in draft.destination.companions.items():
        draft.poll()
        if isinstance(companion, h5py.HLObject):
            draft.file.copy(companion, name)
            continue
        make_room(draft, name)
        if isinstance(companion, np.ndarray):
            _write(draft, draft.file, name, companion)
            anndata.encode(draft.file[name], "array", "0.2.0")
        else:
            anndata.write_aligned_frame(draft, name, companion)
