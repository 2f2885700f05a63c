"""Knowing a file by its content, and choosing a matrix in it."""

import errno
import os
import re
from pathlib import Path
from typing import Any

from ._container import Container, ReadOptions, normal_name
from ._errors import FileFormatError, reading
from ._exchange import harwell_boeing, matlab, petsc
from ._exchange.cell_ranger import CellRangerFolder
from ._exchange.numpy import NpyFile, NpzFile
from ._matrix_market.header import BANNER
from ._matrix_market.reader import MatrixMarketFile
from ._tables.reader import TableFile
from ._text import open_bytes, open_text

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")  # a first member, or the end of an empty archive
_KNOWN = "HDF5, MATLAB, Matrix Market, Harwell-Boeing, PETSc, .npz, .npy or a table of numbers"
_ZARR = "this is a Zarr store; convert it with anndata.read_zarr(path).write_h5ad('new.h5ad')"
# Text that may have rows of numbers, and is no table.
_OTHER_TEXT = {
    r"(?m)^[#%] name: .*\n[#%] type: ": "Octave's text; in Octave, write it with save('-v7', ...)",
    r"\Aversion https://git-lfs": "a Git LFS pointer, not the data; run 'git lfs pull'",
    r"\A\s*+\{": f"JSON; expected {_KNOWN}. For BIOM 1, run 'biom convert --to-hdf5'",
    r"(?m)^%? ?Mat Object:": "PETSc's text; write it with a binary viewer",
    r"[\0-\x06]": f"of no known kind, or is damaged; expected {_KNOWN}",
}
_MOST_NAMES_SHOWN = 40


def open_container(source: Any, options: ReadOptions) -> Container:
    """The reader for a path or an open h5py group."""
    if not isinstance(source, str | os.PathLike):
        from ._hdf5.reader import Hdf5File

        return Hdf5File(source, options)
    path = Path(source).expanduser()
    if path.is_fifo():
        raise FileFormatError(f"{path} is a pipe; expected a file, which can be read twice")
    with reading(str(path)):
        return _open_folder(path, options) if path.is_dir() else _open_file(path, options)


def is_hdf5(path: Path) -> bool:
    """The signature follows a user block, if any, of 512 bytes times a power of two."""
    with path.open("rb") as file:
        offset, size = 0, path.stat().st_size
        while offset < size:
            file.seek(offset)
            if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
                return True
            offset = max(512, 2 * offset)
    return False


def _open_folder(path: Path, options: ReadOptions) -> Container:
    """Cell Ranger's files, whose names may have a sample's in front."""
    if any((path / name).exists() for name in ("zarr.json", ".zgroup", ".zarray")):
        raise ValueError(_ZARR)
    found = sorted([*path.glob("*matrix.mtx"), *path.glob("*matrix.mtx.gz")])
    found = [file for file in found if not file.name.startswith(".")]  # such as macOS adds
    if len(found) != 1:
        reason = f"A folder with {len(found)} of Cell Ranger's matrix.mtx; expected one, or a file"
        raise IsADirectoryError(errno.EISDIR, reason, str(path))
    file = _open_file(found[0], options)
    return CellRangerFolder(found[0], options) if isinstance(file, MatrixMarketFile) else file


def _open_file(path: Path, options: ReadOptions) -> Container:
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise ValueError(f"the file is empty; expected {_KNOWN}")
    if start.startswith(_ZIP_SIGNATURES):
        if re.search(rb"zarr\.json|\.z(group|array|attrs)", start):
            raise ValueError(_ZARR)
        return NpzFile(path, options)
    if start.startswith(b"\x93NUMPY"):
        return NpyFile(path, options)
    if matlab.is_version_5(start):
        return matlab.Matlab5File(path, options)
    if is_hdf5(path):
        from ._hdf5.reader import Hdf5File

        return Hdf5File(path, options)
    if matlab.is_version_4(start):
        return matlab.Matlab4File(path, options)
    with open_bytes(path) as stream:
        start = stream.read(512)
    if petsc.integer_type(start):
        return petsc.PetscFile(path, options)
    if start[257:262] == b"ustar" or start.startswith(_HDF5_SIGNATURE):
        raise ValueError("this is a tar archive or a compressed HDF5 file; unpack it first")
    with open_text(path) as lines:
        text = lines.read(1 << 12)
    if BANNER.search(text):
        return MatrixMarketFile(path, options)
    if harwell_boeing.HEADER.match(text):
        return harwell_boeing.HarwellBoeingFile(path, options)
    for sign, description in _OTHER_TEXT.items():
        if re.search(sign, text):
            raise ValueError(f"this is {description}")
    if ".mtx" in map(str.lower, path.suffixes):
        raise ValueError(
            "there is no banner; expected a first line such as "
            "'%%MatrixMarket matrix coordinate real general'"
        )
    return TableFile(path, options)


def choose(container: Container, name: str | None, *, dense_first: bool = False) -> str:
    """The name to read: the one that was given, or the only one that can be meant."""
    wanted = None if name is None else normal_name(name)
    with reading(container.label):
        if wanted is not None and container.holds(wanted):
            return wanted
        if wanted is None and not dense_first and (main := container.main()):
            return main
        names = container.candidates() if wanted is None else list(container.contents())
        if wanted is None and dense_first:
            names = [key for key, sparse in container.contents().items() if not sparse] or names
        reasons = container.unreadable()
        if (meant := wanted or (names[0] if len(names) == 1 else None)) in reasons:
            raise ValueError(f"{meant!r}: {reasons[meant]}")
        if not names:
            raise ValueError("there is no matrix in any layout that sparsekit knows")
    if wanted is None and meant is not None:
        return meant
    listing = ", ".join(map(repr, names[:_MOST_NAMES_SHOWN]))
    listing += ", ..." * (len(names) > _MOST_NAMES_SHOWN)
    listing += next((f". For {key!r}, {reasons[key]}" for key in names if key in reasons), "")
    several = f"holds {len(names)} matrices; choose one by name:"
    problem = several if wanted is None else f"has no matrix named {name!r}; it holds"
    raise ValueError(f"{container.label} {problem} {listing}")
