"""The datasets of a matrix: checked first, and then read in any range."""

import importlib
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from ..._core.memory import require_memory
from .._assemble import Array, value_dtype
from .chunks import ChunkReader, bytes_per_chunk, chunk_reader, filters

_COMPLEX_FIELDS = {("real", "imag"), ("r", "i"), ("re", "im")}
_PLUGIN_NAMES = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32015: "Zstandard", 32026: "Blosc2"}


def is_external(dataset: Any) -> bool:
    return bool(dataset.is_virtual or dataset.external)


def logical_dtype(stored: np.dtype) -> np.dtype:
    """The NumPy type of a dataset's numbers; a pair of real and imaginary parts is complex."""
    if stored.names in _COMPLEX_FIELDS:
        return np.result_type(value_dtype(stored[0]), np.complex64)
    return value_dtype(stored)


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
    """The values or indices of a dataset, in its own order, of which a range can be read.

    `missing` are numbers that stand for no value. If it `is_padded`, what was not written is zero.
    """

    def __init__(
        self, dataset: Any, dtype: np.dtype, missing: Sequence[Any] = (), is_padded: bool = False
    ) -> None:
        self.dataset, self.dtype = dataset, dtype
        self._missing, self._is_padded = missing, is_padded
        self._row = math.prod(dataset.shape[1:])
        # Binsparse and PETSc alternate the real and imaginary parts in a real dataset.
        self._width = 2 if dtype.kind == "c" and dataset.dtype.kind == "f" else 1
        self.size: int = math.prod(dataset.shape) // self._width
        if math.prod(dataset.shape) % self._width:
            raise ValueError(f"{dataset.name!r} has an odd length; expected pairs of numbers")

    @property
    def chunk_bytes(self) -> int:
        """The least that is decoded to read a row, or 0 if entries can be read directly."""
        rows = self.dataset.chunks[0] if filters(self.dataset) else 0
        return int(rows * self._row * self.dataset.dtype.itemsize)

    def check(self) -> None:
        """Fail unless the file really holds every entry, since HDF5 would supply zeros."""
        dataset, shape = self.dataset, self.dataset.shape
        if is_external(dataset) or not self.size:
            return
        check_filters(dataset)
        if filters(dataset):
            require_memory(2 * bytes_per_chunk(dataset), f"one chunk of {dataset.name!r}")
        if dataset.chunks:
            counts = (-(-n // chunk) for n, chunk in zip(shape, dataset.chunks, strict=True))
            complete = dataset.id.get_num_chunks() >= math.prod(counts)
        else:
            needed = math.prod(shape) * dataset.id.get_type().get_size()
            complete = needed <= dataset.id.get_storage_size() <= dataset.file.id.get_filesize()
        if not (complete or self._is_padded):
            raise ValueError(
                f"{dataset.name!r} declares {self.size:,} entries, more than the file holds; parts "
                "were never written. Only a dense dataset with fillvalue=0 may leave out zeros"
            )

    def read(self, start: int = 0, stop: int | None = None, buffer: Array | None = None) -> Array:
        """Whole rows, or a part of one, in the front of `buffer` if one is given."""
        count = (self.size if stop is None else stop) - start
        out = np.empty(count, self.dtype) if buffer is None else buffer[:count]
        if count and not (self._chunks and self._chunks(out.view(np.uint8), start * out.itemsize)):
            self._read_by_hdf5(_as_stored(out, self.dataset.dtype), start * self._width)
        if out.dtype.kind == "b":  # arithmetic on any byte but 0 or 1 is undefined
            np.minimum(out.view(np.uint8), 1, out=out.view(np.uint8))
        for marker in filter(None, self._missing):
            if (out == marker).any():
                raise ValueError(f"it has its fill value, {marker}; expected no missing values")
        return out

    def _read_by_hdf5(self, out: Array, start: int) -> None:
        dataset = self.dataset
        out = out.reshape((1, -1) if len(out) < self._row else (-1, *dataset.shape[1:]))
        selection = dataset.id.get_space()  # h5py's slicing takes as long as a megabyte does
        selection.select_hyperslab((*divmod(start, self._row), 0)[: out.ndim], out.shape)
        dataset.id.read(h5py.h5s.create_simple(out.shape), selection, out)
        file = h5py.h5i.get_file_id(dataset.id)
        on_disk = file.get_access_plist().get_driver() == h5py.h5fd.SEC2 and os.name == "posix"
        descriptor = file.get_vfd_handle() if on_disk and not file.get_intent() else None
        if descriptor is not None and os.fstat(descriptor).st_size < file.get_filesize():
            raise EOFError("the file ends inside a dataset")  # for which HDF5 has supplied zeros

    @cached_property
    def _chunks(self) -> ChunkReader | None:
        raw = _as_stored(np.empty(0, self.dtype), self.dataset.dtype)
        return chunk_reader(self.dataset, raw.dtype)


@dataclass
class Computed:
    """An array that the file does not hold as such. `compute` gives a range of it."""

    dtype: np.dtype
    size: int
    compute: Callable[[int, int], Any] = lambda start, stop: 0
    chunk_bytes = 0

    def check(self) -> None:
        """There is nothing in the file to check."""

    def read(self, start: int = 0, stop: int | None = None, buffer: Array | None = None) -> Array:
        stop = self.size if stop is None else stop
        out = np.empty(stop - start, self.dtype) if buffer is None else buffer[: stop - start]
        out[:] = self.compute(start, stop)
        return out


AnyArray = StoredArray | Computed
