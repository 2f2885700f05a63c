"""Reading a rank's own rows from a file, and writing what the ranks hold together."""

import hashlib
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Final, Literal
from zlib import crc32

import numpy as np

from sparsekit.kernels.indexing import index_dtype

from .._core.memory import require_memory
from .._formats import CSRMatrix
from ..files._assemble import as_indices, check_entry_count
from ..files._container import Container, ReadOptions
from ..files._destination import Destination
from ..files._detect import choose, open_container
from ..files._errors import reading
from ..files._hdf5.arrays import StoredArray
from ..files._hdf5.stored import StoredSparse
from ..files._load import Source, read_rhs
from ..files._save import write
from ..files._streaming.matrix import DEFAULT_MAX_MEMORY, stream
from ._matrix import DistributedMatrix, check_matrix, gather
from ._startup import init

# Cuts at multiples of this keep whole any node of up to six unknowns, which preconditioners want.
_NODES: Final = 60
# Besides its entries, a row costs a solver about as much as this many more, for its vectors.
_ROW_COST: Final = 4


def load(
    path: Source,
    name: str | None = None,
    *,
    orientation: Literal["csr", "csc"] | None = None,
    shape: tuple[int, int] | None = None,
    follow_external: bool = False,
) -> DistributedMatrix:
    """Read a square CSR or CSC matrix from HDF5, each rank taking rows of about equal cost.

    From CSR a rank reads its own rows and nothing else. From CSC it keeps only those, but has to
    stream the whole file.

    Parameters
    ----------
    path, name, orientation, shape, follow_external
        As for `sparsekit.load`.

    Returns
    -------
    DistributedMatrix

    Raises
    ------
    ValueError
        On every rank, if the matrix is not square, or is in a form that cannot be read in parts,
        or if the ranks name different files that are not copies of one.

    Examples
    --------
    >>> import tempfile, scipy.sparse, sparsekit as sk
    >>> from sparsekit import distributed
    >>> path = tempfile.mkdtemp() + "/A.h5"
    >>> sk.save(path, scipy.sparse.eye_array(4, format="csr"))
    >>> distributed.load(path).shape
    (4, 4)
    """
    ranks, options = init(), ReadOptions(orientation, shape, None, follow_external)
    with _opened(path, name, options) as (container, name):
        rows = _read_share(container, name, ranks.rank, ranks.size)
    return DistributedMatrix(rows)


def load_vector(path: Source, A: DistributedMatrix, name: str | None = None) -> np.ndarray:
    """Read this rank's rows of a vector, or of several columns, that goes with `A`.

    From a dense array in HDF5 nothing else is read. Any other file is read whole by every rank.

    Parameters
    ----------
    path, name
        As for `sparsekit.load`.
    A : DistributedMatrix
        It says which rows are this rank's.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> import tempfile, scipy.sparse, sparsekit as sk
    >>> from sparsekit import distributed
    >>> path = tempfile.mkdtemp() + "/system.h5"
    >>> sk.save(path, scipy.sparse.eye_array(2, format="csr"), "A")
    >>> sk.save(path, [3.0, 4.0], "b")
    >>> distributed.load_vector(path, distributed.load(path), "b")
    array([3., 4.])
    """
    with init().together():
        check_matrix(A)
    with _opened(path, name, ReadOptions(), dense_first=True) as (container, name):
        return read_rhs(container, name, A.shape[0], A.rows)


def save_vector(
    path: str | os.PathLike[str],
    A: DistributedMatrix,
    x: Any,
    name: str | None = None,
    **options: Any,
) -> None:
    """Write a vector, or several columns, of which each rank has the rows that it has of `A`.

    Rank 0 gathers it and replaces the file all at once, so no failure leaves a part of it.

    Parameters
    ----------
    path, name, **options
        As for `sparsekit.save`.
    A : DistributedMatrix
        It says which rows are this rank's.
    x : array_like or tensor
        Those rows.

    Raises
    ------
    ValueError
        On every rank, if any passes another number of rows, such as the whole vector.

    Examples
    --------
    >>> import tempfile, scipy.sparse, sparsekit as sk
    >>> from sparsekit import distributed
    >>> path = tempfile.mkdtemp() + "/x.h5"
    >>> A = distributed.DistributedMatrix(scipy.sparse.eye_array(2))
    >>> distributed.save_vector(path, A, [1.0, 2.0])
    >>> sk.load(path)
    array([1., 2.])
    """
    with init().together():
        check_matrix(A)
    whole = gather(x, A)
    with init().together():
        if whole is not None:
            write(Destination(path, name, **options), whole)


@contextmanager
def _opened(
    path: Source, name: str | None, options: ReadOptions, dense_first: bool = False
) -> Iterator[tuple[Container, str]]:
    """A file and a name in it, the same on all ranks: parts of several would make a blend."""
    ranks = init()
    with ranks.together() as agree, closing(open_container(path, options)) as container:
        name, file = choose(container, name, dense_first=dense_first), container.path.resolve()
        info = container.describe(name)
        agree(the_matrix_in_the_file=f"{name!r} of shape {info.shape} with {info.stored} entries")
        # Copies may lie anywhere. Only then is a whole file read, to see that it is one.
        if np.ptp(ranks.all_gather(crc32(bytes(file)))) and file.is_file():
            with file.open("rb") as contents:
                agree(the_checksum_of_the_file=hashlib.file_digest(contents, "sha256").hexdigest())
        yield container, name


def _read_share(container: Container, name: str, rank: int, size: int) -> Any:
    label = container.label_of(name)
    if not isinstance(stored := container.streamable(name), StoredSparse):
        raise ValueError(
            f"{label} cannot be read in parts; expected a whole CSR matrix in HDF5. Make one with "
            "'sparsekit convert FILE NEW.h5 --sparse-format csr'"
        )
    assert stored.pointers is not None
    if (shape := stored.info.shape)[0] != shape[1]:
        raise ValueError(f"{label} has shape {shape}; expected a square matrix")
    with reading(label):
        for array in stored.arrays:
            array.check()
        # The lengths of a CSC file's columns stand in for those of its rows.
        start, stop = (_cut(stored.pointers, share, size) for share in (rank, rank + 1))
        if not stored.by_columns:
            return _read_csr(stored, stored.pointers, start, stop)
    return stream(container, name, DEFAULT_MAX_MEMORY)[start:stop]


def _cut(pointers: StoredArray, shares: int, size: int) -> int:
    """The row before which lie so many `shares` of the cost, by bisection on the disk."""

    def cost(row: int) -> int:
        return int(pointers.read(row, row + 1)[0]) + _ROW_COST * row

    n = pointers.size - 1
    if shares in (0, size):
        return n * shares // size
    step = _NODES if n >= 50 * _NODES * size else 1
    return step * bisect_left(range(0, n - step, step), cost(n) * shares / size, key=cost)


def _read_csr(stored: StoredSparse, pointers: StoredArray, start: int, stop: int) -> Any:
    n, entries = stored.info.shape[0], stored.values.size
    ends = as_indices("indptr", pointers.read(start, stop + 1), np.dtype(np.int64))
    first, last = int(ends[0]), int(ends[-1])
    if stop == n:
        check_entry_count(last, entries)
    if not 0 <= first <= last <= entries or (first and not start):
        raise ValueError(
            f"rows {start:,} to {stop:,} point to entries {first:,} to {last:,}; expected pointers "
            f"that rise from 0 to {entries:,}"
        )
    dtype = index_dtype(n, last - first)
    nbytes = (last - first) * (stored.values.dtype.itemsize + dtype.itemsize)
    require_memory(2 * nbytes, "this rank's rows", "use more machines")
    indices = as_indices("indices", stored.minors.read(first, last), dtype)
    arrays = stored.values.read(first, last), indices, as_indices("indptr", ends - first, dtype)
    return CSRMatrix(arrays, shape=(stop - start, n))
