"""NumPy's `.npy`, and `.npz` archives with or without a sparse matrix inside."""

import io
import math
import struct
import zipfile
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import scipy.sparse
from numpy.lib import format as npy

from ..._core.convert import from_scipy
from ..._core.memory import require_memory
from .._assemble import Array, as_shape, completed, compressed, coordinates, value_dtype
from .._container import ROOT, Container, MatrixInfo, ReadOptions
from .._record import MOST_ITEMS, Record

_SPARSE_MEMBERS = {"format", "shape", "_is_array", "fill_value", "compressed_axes", "data"}
_SPARSE_MEMBERS |= {"indices", "indptr", "row", "col", "coords", "offsets"}
_SIGNS_OF_SPARSE = ("format shape", "indptr", "row col data", "coords data shape")
_Header = tuple[tuple[int, ...], np.dtype]
_END_RECORD = struct.Struct("<4s6xH10x")
_PICKLED = (
    "the array holds pickled objects, which could run code and are never loaded; save a sparse "
    "matrix with sparsekit.save or scipy.sparse.save_npz"
)


class NpyFile(Container):
    def _describe(self, name: str) -> MatrixInfo:
        with self.path.open("rb") as file:
            return _dense_info("npy", *_read_header(file, self.path.stat().st_size))

    def holds_only(self, name: str) -> bool:
        return True

    def _read(self, name: str) -> Any:
        info = self.describe(name)
        require_memory(info.stored * info.dtype.itemsize, f"an array of shape {info.shape}")
        return np.load(self.path).astype(info.dtype, copy=False)


class NpzFile(Container):
    """SciPy's and pydata/sparse's archives, bare arrays, and dense arrays beside them."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self._zip = zipfile.ZipFile(path)
        self._names = [name[:-4] for name in self._zip.namelist() if name.endswith(".npy")]
        self._record = Record(self._names, self._small)

    def close(self) -> None:
        self._zip.close()

    def _survey(self) -> dict[str, bool | str]:
        # Never offer the parts of a sparse matrix as if one of them were the matrix.
        sparse = any(self._headers.keys() >= {*signs.split()} for signs in _SIGNS_OF_SPARSE)
        found: dict[str, bool | str] = {ROOT: True} if sparse else {}
        for name, (shape, dtype) in self._headers.items():
            is_part = sparse and name in _SPARSE_MEMBERS
            if dtype.hasobject and not shape:  # `np.savez(path, A=A, b=b)` pickles a sparse A
                found[name] = _PICKLED
            elif len(shape) in (1, 2) and dtype.kind in "biufc" and not is_part:
                found[name] = False
        return found

    def holds_only(self, name: str) -> bool:
        return name == ROOT and {f"{key}.npy" for key in _SPARSE_MEMBERS} >= {*self._zip.namelist()}

    def _describe(self, name: str) -> MatrixInfo:
        if name != ROOT:
            return _dense_info("npz", *self._headers[name])
        stored, dtype = self._header("data")
        self._record.check_neutral()
        shape = self._record.shape(self.options, ranks=(1, 2))
        if len(shape) == 1 or "indptr" not in self._headers:
            format = (self._record.format() or "coo") if len(shape) == 2 else "coo"
        else:
            pointers = math.prod(self._header("indptr")[0])
            format = self._record.orientation(self.options, shape, pointers)
        if format not in ("csr", "csc", "bsr", "coo", "dia"):
            raise ValueError(f"the format is {format!r}; expected csr, csc, bsr, coo or dia")
        return MatrixInfo("npz", format, (*shape, 1)[:2], value_dtype(dtype), math.prod(stored))

    def _read(self, name: str) -> Any:
        info = self.describe(name)
        values = self._array("data" if name == ROOT else name).astype(info.dtype, copy=False)
        if name != ROOT:
            return values
        if info.format == "dia":
            matrix = _from_diagonals(values, self._array("offsets"), info.shape)
        elif info.format != "coo":
            indices, pointers = self._array("indices"), self._array("indptr")
            if len(values) == len(indices) and pointers.dtype.kind in "iu" and pointers.size:
                values, indices = values[: pointers[-1]], indices[: pointers[-1]]  # without spares
            matrix = compressed(info.format, values, indices, pointers, info.shape)
        elif len(self._record.shape(self.options, ranks=(1, 2))) == 1:  # which becomes one column
            key = next(filter(self._headers.get, ("coords", "indices")), "col")
            rows = self._array(key).ravel()
            matrix = coordinates(values, rows, np.zeros_like(rows), info.shape)
        else:
            stacked = "coords" in self._headers
            rows, columns = self._array("coords") if stacked else map(self._array, ("row", "col"))
            matrix = coordinates(values, rows, columns, info.shape)
        return completed(matrix, self._record.symmetry())

    @cached_property
    def _headers(self) -> dict[str, _Header]:
        with self.path.open("rb") as file:  # `zipfile` does not hold its directory to this count
            file.seek(-_END_RECORD.size, io.SEEK_END)
            signature, count = _END_RECORD.unpack(file.read())
        if signature == b"PK\5\6" and count not in (0xFFFF, len(self._zip.infolist())):
            raise zipfile.BadZipFile("its directory has lost some members")
        if not self._names:
            raise ValueError("this zip has no arrays; unpack it, or save a spreadsheet as CSV")
        headers = {}
        for name in self._names:
            with self._zip.open(member := self._zip.getinfo(f"{name}.npy")) as file:
                headers[name] = _read_header(file, member.file_size, exact=True)
        return headers

    def _header(self, name: str) -> _Header:
        if name not in self._headers:
            raise ValueError(f"there is no {name!r}; expected the arrays of scipy.sparse.save_npz")
        if self._headers[name][1].hasobject:
            raise ValueError(_PICKLED)
        return self._headers[name]

    def _array(self, name: str) -> Any:
        shape, dtype = self._header(name)
        require_memory(math.prod(shape) * dtype.itemsize, f"an array of shape {shape}")
        with self._zip.open(f"{name}.npy") as file:
            return npy.read_array(file, allow_pickle=False)

    def _small(self, name: str) -> Array | None:
        shape, dtype = self._headers[name]
        return None if dtype.hasobject or math.prod(shape) > MOST_ITEMS else self._array(name)


def _dense_info(layout: str, shape: tuple[int, ...], dtype: np.dtype) -> MatrixInfo:
    if dtype.hasobject:
        raise ValueError(_PICKLED)
    shape = as_shape(shape, (1, 2))
    return MatrixInfo(layout, "dense", shape, value_dtype(dtype), math.prod(shape))


def _read_header(file: IO[bytes], size: int, *, exact: bool = False) -> _Header:
    """An archive's member must be `exact`, since its checksum is tested only at its end."""
    old = npy.read_magic(file) == (1, 0)
    try:
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    except (SyntaxError, TokenError) as error:
        raise ValueError("an array's header is damaged; write the file again") from error
    claimed, held = math.prod(shape) * dtype.itemsize, size - file.tell()
    if (claimed != held if exact else claimed > held) and not dtype.hasobject:
        raise ValueError(
            f"an array of shape {shape} needs {claimed:,} bytes and the file holds {held:,}; "
            "it is truncated, or its header is wrong"
        )
    return shape, dtype


def _from_diagonals(values: Array, offsets: Array, shape: tuple[int, ...]) -> Any:
    require_memory(8 * shape[0] + 3 * values.nbytes, f"a CSR matrix of shape {shape}")
    if offsets.dtype.kind != "i" or (np.abs(offsets.astype(float)) > max(shape)).any():
        raise ValueError(f"offsets holds {offsets[:8]}; expected diagonals of a {shape} matrix")
    return from_scipy(scipy.sparse.dia_array((values, offsets), shape=shape))
