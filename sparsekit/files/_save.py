"""Writing a whole matrix."""

import bz2
import gzip
import lzma
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, BinaryIO, Literal

import numpy as np
import scipy.sparse

from sparsekit.kernels.host import without_duplicates

from .._core.convert import from_scipy
from .._core.dense import as_array
from .._core.extras import is_sparse_tensor, is_tensor
from .._core.memory import require_memory
from .._core.operator import Operator
from .._torch.conversion import from_tensor
from ._assemble import Array, value_dtype
from ._atomic import replacing
from ._container import normal_name
from ._destination import Compression, Destination, FileFormat, format_suffix
from ._errors import reading
from ._labels import is_frame
from ._matrix_market import writer as matrix_market
from ._streaming import rows
from ._streaming.matrix import StreamedMatrix
from ._tables.writer import write_table

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def save(
    path: str | os.PathLike[str],
    A: Any,
    name: str | None = None,
    *,
    format: FileFormat | None = None,
    sparse_format: Literal["csr", "csc", "coo"] | None = None,
    compression: Compression | None = None,
    checksum: bool | None = None,
    metadata: Mapping[str, Any] | None = None,
    obsm: Mapping[str, Any] | None = None,
    varm: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a matrix or a vector to a file, or add it to an HDF5 file.

    The file changes all at once or not at all: a save that fails, or is killed, leaves the earlier
    file whole. To that end, adding to a file copies it first.

    Parameters
    ----------
    path : path
    A : sparse matrix, streamed matrix, Operator, tensor or array_like
        Any sparse matrix, or a dense array of one or two dimensions, on any device. In HDF5,
        entries are sorted and duplicates are summed; `A` itself is never changed. A streamed
        matrix goes to HDF5 or Matrix Market in blocks, and to AnnData with its labels and the
        rest of its file; a warning names whatever cannot follow. An Operator is written as its
        ``to_scipy()``, so one packed in blocks has their zeros.
    name : str, optional
        The place in an HDF5 file. By default the root, or ``"X"`` for AnnData.
    format : {"binsparse", "anndata", "matrix-market", "npz", "npy", "text"}, optional
        By default from the suffix: ``.h5ad``, ``.mtx``, ``.npz``, ``.npy``, ``.txt`` or ``.csv``,
        and otherwise Binsparse. Text whose name ends in ``.gz``, ``.bz2`` or ``.xz`` is compressed.
    sparse_format : {"csr", "csc", "coo"}, optional
        The order of the entries, if it is to change.
    compression : {"gzip", "lzf"}, optional
        For HDF5. A ``.npz`` file takes ``"gzip"``.
    checksum : bool, optional
        HDF5 has them unless this is False. They let every later read detect a changed byte.
    metadata : mapping, optional
        For HDF5: anything that JSON can hold. `list_matrices` gives it back.
    obsm, varm : mapping of str to array_like or DataFrame, optional
        For AnnData's ``X``: each has a row for each row of `A`, or for each of its columns.
    overwrite : bool
        Replace a matrix of the same name. The rest of an HDF5 file is kept either way.

    Raises
    ------
    FileExistsError
        If a matrix would be replaced without `overwrite`.
    ValueError, TypeError
        If the format cannot hold `A`, or does not take one of the options.

    Examples
    --------
    >>> import tempfile, scipy.sparse as sp, sparsekit as sk
    >>> path = tempfile.mkdtemp() + "/model.h5"
    >>> sk.save(path, sp.eye_array(4, format="csr"), "K", compression="gzip")
    >>> sk.save(path, 2 * sp.eye_array(4, format="csr"), "K", overwrite=True)
    >>> sk.load(path).diagonal()
    array([2., 2., 2., 2.])
    """
    destination = Destination(path, name, format, compression, checksum, metadata, overwrite)
    if isinstance(A, StreamedMatrix):
        destination.labels = A._labels
    for axis, (place, arrays) in enumerate({"obsm": obsm, "varm": varm}.items()):
        for key, array in (arrays or {}).items():
            where = normal_name(f"{place}/{key}")
            if destination.labels:
                destination.labels[axis].check_order(where, array)
            if not (is_frame(array) and any(isinstance(title, str) for title in array)):
                array = as_dense(where, on_host(where, array))
            destination.companions[where] = array
    if isinstance(A, StreamedMatrix):
        _take_along(destination, A)
    write(destination, A, sparse_format)
    if destination.left_out:
        left_out = ", ".join(dict.fromkeys(destination.left_out))
        warnings.warn(f"{destination.path} was written without {left_out}", stacklevel=2)


def _take_along(destination: Destination, A: StreamedMatrix) -> None:
    """Give a new AnnData file what `A`'s own has around `X`, and list what cannot follow."""
    A._view.check_open()
    is_new = (destination.format, destination.name) == ("anndata", "X")
    is_new = is_new and not destination.keeps_earlier_file()
    for tile in (tiles := A._view.tiles):
        source, name = tile.lines.file, tile.lines.name
        if name != "X" or source.main() != "X" or destination.is_in(source.path):
            continue
        with reading(source.label):
            if is_new and len(tiles) == 1 and tile.axis == tile.lines.by_columns:
                found = source.companions(name, *tile.selection())
                destination.companions = found | destination.companions
            destination.left_out += source.besides(name, ["obs", "var", *destination.companions])


def write(destination: Destination, A: Any, sparse_format: str | None = None) -> None:
    if not isinstance(A, StreamedMatrix):
        A = on_host("A", A)
        A = as_sparse("A", A) if scipy.sparse.issparse(A) else as_dense("A", A)
    check_request(destination, A.shape, sparse_format)
    if destination.format != "anndata":
        for labels in destination.labels:
            destination.leave_out(labels)
    if isinstance(A, StreamedMatrix):
        storable_dtype("A", A.dtype)
        if can_take_blocks(destination, sparse_format):
            _write_streamed(destination, A, (sparse_format or A.format).replace("coo", "csr"))
            return
        A = A[:]
    A = A if sparse_format is None else as_format(A, sparse_format)
    _write_whole(destination, A)


def check_request(destination: Destination, shape: Any, sparse_format: str | None) -> None:
    """Refuse what the destination's format cannot hold, or would misrepresent."""
    destination.check_shape(shape)
    if sparse_format not in (None, "csr", "csc", "coo"):
        raise ValueError(f"sparse_format is {sparse_format!r}; expected 'csr', 'csc' or 'coo'")
    if (sparse_format, destination.format) == ("coo", "anndata"):
        raise ValueError("the sparse format is coo, which AnnData cannot hold; expected csr or csc")
    if destination.format == "anndata" and any(x.are_samples for x in destination.labels[1:]):
        raise ValueError(
            "A has its cells or samples in columns, and AnnData keeps them in rows; save A.T"
        )
    for name, array in destination.companions.items():
        if (destination.format, destination.name) != ("anndata", "X"):
            raise ValueError(f"{name} goes only with AnnData's X; write a .h5ad file, with no name")
        extent = shape[-1] if name.startswith("varm") else shape[0]
        if (isinstance(array, np.ndarray) or is_frame(array)) and len(array) != extent:
            raise ValueError(f"{name} has shape {array.shape}; expected {extent:,} rows")


def can_take_blocks(destination: Destination, sparse_format: str | None) -> bool:
    return destination.format == "matrix-market" or (destination.is_hdf5 and sparse_format != "coo")


def as_format(matrix: Any, format: str) -> Any:
    """A sparse or dense `matrix` as "csr", "csc" or "coo", if the pointers would fit in memory."""
    if not scipy.sparse.issparse(matrix):
        matrix = scipy.sparse.coo_array(matrix[:, None] if matrix.ndim == 1 else matrix)
    if format not in ("coo", matrix.format):
        nbytes = 8 * matrix.shape[format == "csc"] + matrix.nnz * (matrix.dtype.itemsize + 4)
        require_memory(nbytes, f"a {format.upper()} matrix of shape {matrix.shape}")
    return from_scipy(matrix.asformat(format))


def check_room(destination: Destination) -> None:
    """Raise what `write` would raise about an existing file, before a long computation."""
    if destination.keeps_earlier_file():
        from ._hdf5.editing import vacant

        with vacant(destination):
            pass


def storable_dtype(argument: str, dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise TypeError(
            f"{argument} has type {dtype}; expected booleans, integers, or floating-point numbers "
            "of at most double precision"
        )
    return value_dtype(dtype)


def on_host(argument: str, given: Any) -> Any:
    """The present values of a tensor or an Operator, in SciPy or NumPy. Anything else as it is."""
    if isinstance(given, Operator):
        return given.to_scipy()
    if is_sparse_tensor(given):
        return from_tensor(given)
    return as_array(argument, given.detach().cpu()) if is_tensor(given) else given


def as_sparse(argument: str, matrix: Any) -> Any:
    """A new, validated object on the same arrays, so without any flag that an edit made stale."""
    if matrix.ndim != 2:
        raise ValueError(f"{argument} has shape {matrix.shape}; expected two dimensions")
    storable_dtype(argument, matrix.dtype)
    if (checked := from_scipy(matrix)).format == "coo":  # the one format that takes its flag along
        checked.has_canonical_format = False
    return checked


def as_dense(argument: str, given: Any) -> Array:
    if isinstance(given, StreamedMatrix):
        raise TypeError(f"{argument} is a matrix on disk; pass its row_blocks(), or save it whole")
    if np.ma.is_masked(given):
        raise ValueError(f"{argument} has masked entries, which no file marks; fill them first")
    array = np.asarray(given)
    if array.ndim not in (1, 2):
        raise TypeError(
            f"{argument} is {type(given).__name__} of shape {array.shape}; expected a sparse "
            "matrix, or an array of one or two dimensions"
        )
    return array.astype(storable_dtype(argument, array.dtype), copy=False)


@contextmanager
def whole_file(destination: Destination) -> Iterator[BinaryIO]:
    """Yield the stream of a file that holds one matrix, and then publish it."""
    with replacing(destination.path) as draft, ExitStack() as stack:
        destination.keeps_earlier_file()
        stream: Any = stack.enter_context(draft.open("wb"))
        if (suffix := destination.path.suffix.lower()) == ".gz":
            # Named, or the header would record the draft's name.
            stream = gzip.GzipFile(destination.path.name, "wb", 6, stream, mtime=0)
        elif suffix in (".bz2", ".xz"):
            stream = (bz2.open if suffix == ".bz2" else lzma.open)(stream, "wb")
        yield stack.enter_context(stream)


def _write_streamed(destination: Destination, A: StreamedMatrix, format: str) -> None:
    view = A._view if format == "csr" else A._view.T
    # The rest of the budget is for what becomes of a block: its chunks, or its text.
    room, share = view.budget // 4, view.budget // (2 if destination.is_hdf5 else 4)
    with closing(rows.row_blocks(view.within(share), destination.path.parent)) as blocks:
        if destination.is_hdf5:
            from ._hdf5.writer import write_lines

            known = A.nnz if A._is_whole else 0
            with write_lines(destination, format, view.shape[1], A.dtype, known, room) as sink:
                for _, block in blocks:
                    sink.append(block)
            return
        with whole_file(destination) as file:
            count, entries = rows.count_entries(view), (_entries(*each, format) for each in blocks)
            matrix_market.write_blocks(file, A, count, entries)


def _entries(start: int, lines: Any, format: str) -> tuple[Any, ...]:
    major, minor = lines.tocoo(copy=False).coords
    return lines.data, *(major.astype(np.int64) + start, minor)[:: 1 if format == "csr" else -1]


def _write_whole(destination: Destination, A: Any) -> None:
    format, is_sparse = destination.format, scipy.sparse.issparse(A)
    if is_sparse and format in ("npy", "text"):
        raise ValueError(
            f"A is sparse and a {format} file is dense; write .h5, .mtx or .npz, or "
            "save A.toarray()"
        )
    if destination.is_hdf5:
        from ._hdf5.writer import write_dense, write_sparse

        if is_sparse and format == "anndata" and A.format not in ("csr", "csc"):
            A = as_format(A, "csr")
        if is_sparse:
            write_sparse(destination, without_duplicates(A))
        else:
            write_dense(destination, A)
        return
    with whole_file(destination) as file:
        if format == "matrix-market":
            matrix_market.write_whole(file, A)
        elif format == "text":
            write_table(file, A, _SEPARATORS.get(format_suffix(destination.path), " "))
        elif format == "npy":
            np.save(file, A)
        elif is_sparse:
            scipy.sparse.save_npz(file, A, compressed=destination.compression is not None)
        else:
            (np.savez_compressed if destination.compression else np.savez)(file, A)
