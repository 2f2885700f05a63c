"""Reading a whole matrix or right-hand sides, and listing what a file holds."""

import os
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import scipy.sparse

from .._core.memory import require_memory
from ._assemble import Array
from ._container import Container, MatrixInfo, ReadOptions
from ._detect import choose, open_container
from ._errors import reading

if TYPE_CHECKING:
    import h5py

Source: TypeAlias = "str | os.PathLike[str] | h5py.Group"


def load(
    path: Source,
    name: str | None = None,
    *,
    orientation: Literal["csr", "csc"] | None = None,
    shape: tuple[int, int] | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    index: bool | None = None,
    follow_external: bool = False,
) -> Any:
    """Read a matrix or a vector from a file, which is known by its content.

    Reads Binsparse, AnnData, Loom, Cell Ranger, BIOM, MATLAB, plain HDF5, Matrix Market,
    Harwell-Boeing, PETSc, ``.npz``, ``.npy`` and tables of numbers. Nothing is ever unpickled.

    Parameters
    ----------
    path : path or h5py.Group
    name : str, optional
        Which matrix or vector to read. Needed only if the file has several and no main one, such
        as AnnData's ``X``. Vectors beside a sparse matrix do not count; a nameless one is ``"/"``.
    orientation : {"csr", "csc"}, optional
        For a square matrix kept as bare ``data``, ``indices`` and ``indptr``, which do not tell.
    shape : (int, int), optional
        For such arrays, if the file does not record it.
    decimal : {".", ","}, optional
        The decimal mark, for a table in which ``1,234`` could mean several things.
    header : bool, optional
        Whether a table starts with a heading, if its first line could be either that or values.
    index : bool, optional
        Whether a table has a column of row numbers, if one could be either that or values. The
        rows are then put in their order, and the column is left out.
    follow_external : bool
        Follow HDF5 links and storage that lead to other files.

    Returns
    -------
    CSRMatrix, CSCMatrix, COOMatrix, BSRMatrix or numpy.ndarray
        The matrix in the format and type in which it is stored, validated.

    Raises
    ------
    FileFormatError
        If the file is damaged, ambiguous or of an unknown kind.
    ValueError
        If `name` is wrong, or is needed. The message lists the names.
    MemoryError
        If the matrix would not fit. `open` streams it instead.

    Examples
    --------
    >>> import tempfile, scipy.sparse as sp, sparsekit as sk
    >>> path = tempfile.mkdtemp() + "/system.h5"
    >>> sk.save(path, sp.eye_array(2, format="csr"))
    >>> sk.save(path, [3.0, 4.0], "b")
    >>> sk.load(path) @ sk.load(path, "b")
    array([3., 4.])
    """
    options = ReadOptions(orientation, shape, decimal, follow_external, header, index)
    with closing(open_container(path, options)) as container:
        return container.read(choose(container, name))


def list_matrices(
    path: Source,
    *,
    dense: bool = False,
    orientation: Literal["csr", "csc"] | None = None,
    shape: tuple[int, int] | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    index: bool | None = None,
    follow_external: bool = False,
) -> dict[str, MatrixInfo]:
    """Describe the sparse matrices in a file, from their headers.

    Parameters
    ----------
    path : path or h5py.Group
    dense : bool
        List dense matrices and vectors too.
    orientation, shape, decimal, header, index, follow_external
        As for `load`.

    Returns
    -------
    dict of str to MatrixInfo
        Keyed by the names that `load` and `open` take. A matrix without a name is ``"/"``.

    Raises
    ------
    FileFormatError
        If the file is of an unknown kind, or a header is damaged or ambiguous.

    Examples
    --------
    >>> import tempfile, scipy.sparse as sp, sparsekit as sk
    >>> path = tempfile.mkdtemp() + "/model.h5"
    >>> sk.save(path, sp.eye_array(2, format="csr"), "mass")
    >>> sk.save(path, sp.eye_array(2, format="csc"), "stiffness")
    >>> {name: info.format for name, info in sk.list_matrices(path).items()}
    {'mass': 'csr', 'stiffness': 'csc'}
    """
    options = ReadOptions(orientation, shape, decimal, follow_external, header, index)
    with closing(open_container(path, options)) as container:
        contents = container.contents()
        return {name: container.describe(name) for name in contents if dense or contents[name]}


def read_rhs(container: Container, name: str, n: int, rows: slice) -> Array:
    """Some `rows` of right-hand sides for `n` unknowns. A single row or column gives a vector."""
    label, info = container.label_of(name), container.describe(name)
    if info.shape[:1] != (n,) and info.shape != (1, n):
        raise ValueError(
            f"{label} has shape {info.shape}; expected {n:,} values, or {n:,} rows with a column "
            "for each right-hand side"
        )
    with reading(label):
        is_upright = info.shape[0] == n
        columns = info.shape[1] if is_upright and len(info.shape) == 2 else 1
        require_memory((rows.stop - rows.start) * columns * info.dtype.itemsize, "its dense form")
        if is_upright and info.format == "dense" and (stored := container.streamable(name)):
            part = stored.read(rows)
        else:
            whole = container.read(name) if is_upright else container.read(name).T
            part = whole.tocsr()[rows].toarray() if scipy.sparse.issparse(whole) else whole[rows]
    return np.array(part[:, 0] if part.shape[1:] == (1,) else part)
