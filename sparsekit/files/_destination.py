"""Where and how a matrix is to be written, checked before any work is done."""

import errno
import json
import os
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from ._atomic import check_writable
from ._container import ROOT, normal_name
from ._detect import is_hdf5
from ._errors import reading
from ._labels import Labels

FileFormat: TypeAlias = Literal["binsparse", "anndata", "matrix-market", "npz", "npy", "text"]
Compression: TypeAlias = Literal["gzip", "lzf"]

FILE_FORMATS: tuple[str, ...] = get_args(FileFormat)
COMPRESSIONS: tuple[str, ...] = get_args(Compression)
STREAM_SUFFIXES = (".gz", ".bz2", ".xz")

_BY_SUFFIX = {".h5ad": "anndata", ".mtx": "matrix-market", ".mm": "matrix-market"}
_BY_SUFFIX |= {".npz": "npz", ".npy": "npy"}
_BY_SUFFIX |= dict.fromkeys((".txt", ".dat", ".csv", ".tsv"), "text")
_LONGEST_FRAME = 250_000_000  # whose names take 10 GB
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".bsp")
# Binsparse under one of these names would mislead the program that the name is meant for.
_FOREIGN_SUFFIXES = {".mat", ".biom", ".loom", ".zarr", ".xlsx", ".xls", ".json", ".parquet"}
_FOREIGN_SUFFIXES |= {".pkl", ".pickle", ".pt", ".pth", ".safetensors", ".rds", ".petsc"}
# Harwell-Boeing and Rutherford-Boeing files are also named for their field, symmetry and assembly.
_FOREIGN_SUFFIXES |= {".hb", ".rb", *map("".join, product(".", "rcipq", "suhzr", "ae"))}


class Destination:
    def __init__(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        format: str | None = None,
        compression: str | None = None,
        checksum: bool | None = None,
        metadata: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        fallback: str = "binsparse",
    ) -> None:
        """The options of `save`. `fallback` is the format for a path that suggests none."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"path is {type(path).__name__}; expected a path, since only a whole file can be "
                "replaced safely"
            )
        path = Path(path).expanduser()
        check_writable(path)
        format = _infer_format(path, fallback) if format is None else format
        if format not in FILE_FORMATS:
            raise ValueError(f"format is {format!r}; expected one of {', '.join(FILE_FORMATS)}")
        if compression not in (None, *COMPRESSIONS):
            raise ValueError(f"compression is {compression!r}; expected 'gzip', 'lzf' or None")
        name = ROOT if name is None else normal_name(name)
        self.name = "X" if format == "anndata" and name == ROOT else name
        self.path, self.format, self.is_hdf5 = path, format, format in ("binsparse", "anndata")
        self.compression, self.checksum = compression, checksum
        self.metadata, self.overwrite = _as_json(metadata), overwrite
        self.labels: tuple[Labels, ...] = ()
        self.companions: dict[str, Any] = {}
        """Arrays, data frames or h5py's objects for other places in an AnnData file."""
        self.left_out: list[str] = []
        """What came with the matrix, and the file has had no place for."""
        self._check_options()

    def leave_out(self, labels: Labels) -> None:
        if labels.are_named or (table := labels.read_table()).columns or table.left_out:
            self.left_out += ["the labels"]

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if (self.format, self.name) == ("anndata", "X") and max(shape) > _LONGEST_FRAME:
            raise ValueError(
                f"the matrix has {max(shape):,} rows or columns; expected at most "
                f"{_LONGEST_FRAME:,} for AnnData, which names each. Write Binsparse (.h5) instead"
            )

    def is_in(self, source: Path) -> bool:
        """Whether the matrix is to be written to the file `source`, under any of its names."""
        source = source.expanduser()
        return self.path.exists() and source.exists() and self.path.samefile(source)

    def replaces_whole_file(self) -> bool:
        """Whether nothing of the existing file would stay. Only HDF5 can be added to."""
        return not (self.is_hdf5 and is_hdf5(self.path))

    def keeps_earlier_file(self) -> bool:
        """Whether the matrix joins an existing HDF5 file. Raises if one would be lost unasked."""
        if not self.path.exists() or not self.path.stat().st_size:
            return False
        if is_hdf5(self.path):
            if self.is_hdf5:
                return True
            raise ValueError(
                f"{self.path} is an HDF5 file, which may hold other data; expected a new name for "
                f"a {self.format} file"
            )
        if not self.overwrite:
            raise self.exists_error("The file exists")
        return False

    def exists_error(self, what: str) -> FileExistsError:
        reason = f"{what}; pass overwrite=True (--overwrite) to replace it"
        return FileExistsError(errno.EEXIST, reason, str(self.path))

    def _check_options(self) -> None:
        is_text = self.format in ("matrix-market", "text")
        if self.path.suffix.lower() in STREAM_SUFFIXES and not is_text:
            raise ValueError(
                f"path ends in {self.path.suffix}, which only a text format can; for "
                f"{self.format}, leave that off and pass compression='gzip'"
            )
        if self.is_hdf5:
            return
        given = {"name": self.name != ROOT, "checksum": self.checksum, "metadata": self.metadata}
        for option in filter(given.get, given):
            raise ValueError(f"a {self.format} file takes no {option}; write HDF5 (.h5) instead")
        if self.compression and (self.format, self.compression) != ("npz", "gzip"):
            raise ValueError(
                f"compression is {self.compression!r}, which a {self.format} file does not take; "
                "use .npz with 'gzip', HDF5, or a text file whose name ends in .gz"
            )


def format_suffix(path: Path) -> str:
    """The suffix under any that means compression."""
    return (Path(path.stem) if path.suffix.lower() in STREAM_SUFFIXES else path).suffix.lower()


def _infer_format(path: Path, fallback: str) -> str:
    if (suffix := format_suffix(path)) in _FOREIGN_SUFFIXES:
        raise ValueError(
            f"path ends in {suffix}, which sparsekit does not write; use .h5, .h5ad, .mtx, .npz, "
            ".npy or .csv, or pass format="
        )
    if suffix not in _BY_SUFFIX and path.exists() and is_hdf5(path):
        import h5py

        from ._hdf5.node import is_anndata

        with reading(str(path)), h5py.File(path, "r") as file:
            return "anndata" if is_anndata(file) else "binsparse"
    return "binsparse" if suffix in _HDF5_SUFFIXES else _BY_SUFFIX.get(suffix, fallback)


def _as_json(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of `metadata` as it will be read back."""

    def plain(value: object) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        return dict(json.loads(json.dumps(dict(metadata or {}), default=plain, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"metadata cannot be written as JSON ({error}); expected a mapping of strings, finite "
            "numbers, lists and dicts"
        ) from None
