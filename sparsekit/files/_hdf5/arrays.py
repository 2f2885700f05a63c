"""The datasets of a matrix: checked first, and then read in any range."""

import importlib
import math
import os
from contextlib import suppress
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from ..._core.memory import require_memory
from .._assemble import Array, value_dtype
from .chunks import ChunkReader, chunk_reader, filters

_COMPLEX_FIELDS = {("real", "imag"), ("r", "i"), ("re", "im")}
_PLUGIN_NAMES = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32015: "Zstandard", 32026: "Blosc2"}


def is_external(dataset: Any) -> bool:
    return bool(dataset.is_virtual or dataset.external)


def logical_dtype(stored: np.dtype) -> np.dtype:
    """The NumPy type of a dataset's numbers; a pair of real and imaginary parts is complex."""
    if stored.names in _COMPLEX_FIELDS:
        return np.result_type(value_dtype(stored[0]), np.complex64)
    return value_dtype(stored)


def is_complete(dataset: Any) -> bool:
    """Whether all of `dataset` has been written. For the rest, HDF5 supplies a fill value."""
    if is_external(dataset) or not dataset.size:
        return True
    if dataset.chunks:
        counts = (-(-n // chunk) for n, chunk in zip(dataset.shape, dataset.chunks, strict=True))
        return bool(dataset.id.get_num_chunks() >= math.prod(counts))
    needed = math.prod(dataset.shape) * dataset.id.get_type().get_size()
    return bool(needed <= dataset.id.get_storage_size() <= dataset.file.id.get_filesize())


def read_dense(dataset: Any, out: Array, corner: tuple[int, int]) -> None:
    """Fill `out` from a row and a column of `dataset` on."""
    check_filters(dataset)
    raw = _as_stored(out, dataset.dtype)
    whole_rows = out.shape[1:] == dataset.shape[1 : out.ndim]
    _read(dataset, chunk_reader(dataset, raw.dtype) if whole_rows else None, out, corner)


def _read(dataset: Any, chunks: ChunkReader | None, out: Array, corner: tuple[int, ...]) -> None:
    """Fill `out`, however the file spells complex numbers or booleans."""
    raw = _as_stored(out, dataset.dtype)
    raw = raw.reshape(*out.shape, *dataset.shape[out.ndim :]) if dataset.ndim > out.ndim else raw
    if raw.size and not (chunks and chunks(raw.reshape(-1).view(np.uint8), corner[0])):
        selection = dataset.id.get_space()  # h5py's slicing takes as long as a megabyte does
        selection.select_hyperslab((*corner, 0)[: raw.ndim], raw.shape)
        dataset.id.read(h5py.h5s.create_simple(raw.shape), selection, raw)
        file = h5py.h5i.get_file_id(dataset.id)
        on_disk = file.get_access_plist().get_driver() == h5py.h5fd.SEC2 and os.name == "posix"
        descriptor = file.get_vfd_handle() if on_disk and not file.get_intent() else None
        if descriptor is not None and os.fstat(descriptor).st_size < file.get_filesize():
            raise EOFError("the file ends inside a dataset")  # for which HDF5 has supplied zeros
    if out.dtype.kind == "b":  # arithmetic on any byte but 0 or 1 is undefined
        np.minimum(out.view(np.uint8), 1, out=out.view(np.uint8))


def _as_stored(out: Array, stored: np.dtype) -> Array:
    """A view of `out` whose type HDF5 can convert `stored` to."""
    if stored.names:
        return out.view([(name, out.real.dtype) for name in stored.names])
    if out.dtype.kind == "c" and stored.kind != "c":
        return out.view(out.real.dtype)
    return out.view(np.uint8) if out.dtype.kind == "b" and stored.kind != "b" else out


def check_filters(dataset: Any) -> None:
    for code, name in filters(dataset).items():
        if not h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")  # registers its filters
        if not h5py.h5z.filter_avail(code):
            plugin = _PLUGIN_NAMES.get(code) or name or "a plugin"
            raise ValueError(
                f"{dataset.name!r} is compressed with {plugin} (HDF5 filter {code}), which is not "
                "installed; run 'pip install hdf5plugin', or point HDF5_PLUGIN_PATH at the filter"
            )


class StoredArray:
    """A sequence of values or indices, of which any range can be read."""

    def __init__(self, dataset: Any, dtype: np.dtype | None = None) -> None:
        if dataset.shape is None or len(dataset.shape) != 1:
            raise ValueError(f"{dataset.name!r} has shape {dataset.shape}; expected one dimension")
        self.dataset, self._chunk = dataset, int((dataset.chunks or (0,))[0])
        self.dtype = logical_dtype(dataset.dtype) if dtype is None else dtype
        # Binsparse alternates the real and imaginary parts in a real dataset.
        self._width = 2 if self.dtype.kind == "c" and dataset.dtype.kind == "f" else 1
        self.size: int = dataset.shape[0] // self._width
        if dataset.shape[0] % self._width:
            raise ValueError(f"{dataset.name!r} has an odd length; expected pairs of numbers")

    @property
    def chunk_bytes(self) -> int:
        """The least that is decoded to read anything, or 0 if entries can be read directly."""
        return self._chunk * self.dataset.dtype.itemsize if filters(self.dataset) else 0

    def check(self) -> None:
        """Fail unless the file really holds every entry, since HDF5 would supply zeros."""
        dataset = self.dataset
        if is_external(dataset) or not self.size:
            return
        check_filters(dataset)
        require_memory(2 * self.chunk_bytes, f"one chunk of {dataset.name!r}")
        if not is_complete(dataset):
            raise ValueError(
                f"{dataset.name!r} declares {self.size:,} entries, more than the file holds; "
                "its writer did not finish, or the file is damaged"
            )

    def read(self, start: int = 0, stop: int | None = None, buffer: Array | None = None) -> Array:
        """Entries `start` to `stop`, in the front of `buffer` if one is given."""
        count = (self.size if stop is None else stop) - start
        out = np.empty(count, self.dtype) if buffer is None else buffer[:count]
        _read(self.dataset, self._chunks, out, (start * self._width,))
        return out

    @cached_property
    def _chunks(self) -> ChunkReader | None:
        raw = _as_stored(np.empty(0, self.dtype), self.dataset.dtype)
        return chunk_reader(self.dataset, raw.dtype)


class Repeated:
    """An array whose entries are all the same, and are stored once or not at all."""

    chunk_bytes = 0

    def __init__(self, value: Array, size: int) -> None:
        self._value, self.dtype, self.size = value, value.dtype, size

    def check(self) -> None:
        """There is nothing in the file to check."""

    def read(self, start: int = 0, stop: int | None = None, buffer: Array | None = None) -> Array:
        count = (self.size if stop is None else stop) - start
        out = np.empty(count, self.dtype) if buffer is None else buffer[:count]
        out[:] = self._value
        return out


AnyArray = StoredArray | Repeated
