"""Writing a matrix that does not fit in memory, some rows at a time."""

import operator
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from sparsekit.kernels.host import without_duplicates

from ._assemble import Array
from ._destination import Compression, Destination
from ._save import as_dense, as_sparse, on_host, storable_dtype


class RowWriter:
    """The rows written so far to a file that `writer` has not yet published.

    Attributes
    ----------
    shape : (int, int)
    nnz : int
    dtype : numpy.dtype

    Examples
    --------
    >>> import tempfile, sparsekit as sk
    >>> with sk.writer(tempfile.mkdtemp() + "/rows.h5", 3, float) as w:
    ...     w.append([[0, 1, 0], [2, 0, 3]])
    >>> w.shape, w.nnz
    ((2, 3), 3)
    """

    def __init__(self, destination: Destination, n_cols: int, dtype: np.dtype) -> None:
        self.shape, self.nnz, self.dtype = (0, n_cols), 0, dtype
        self._destination, self._stack = destination, ExitStack()
        self._sink: Any = None

    def __enter__(self) -> Self:
        from ._hdf5.writer import write_lines

        lines = write_lines(self._destination, "csr", self.shape[1], self.dtype)
        self._sink = self._stack.enter_context(lines)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._sink = None
        self._stack.__exit__(*exception)

    def append(self, rows: Any) -> None:
        """Add rows below the earlier ones.

        Parameters
        ----------
        rows : sparse matrix, Operator, tensor or array_like
            A matrix of `n_cols` columns, or one row as a vector.

        Raises
        ------
        ValueError
            If the width is wrong, or the file's type would change a value. The writer stays usable.
        """
        if self._sink is None:
            raise ValueError("the writer is closed; use it in 'with sparsekit.writer(...) as w'")
        rows = on_host("rows", rows)
        if scipy.sparse.issparse(rows):
            rows = as_sparse("rows", rows.reshape(1, -1) if rows.ndim == 1 else rows)
        else:
            rows = scipy.sparse.csr_array(np.atleast_2d(as_dense("rows", rows)))
        if rows.shape[1] != self.shape[1]:
            raise ValueError(f"rows has shape {rows.shape}; expected {self.shape[1]} columns")
        rows = without_duplicates(rows.tocsr())
        rows.data = _cast_exactly(rows.data, self.dtype)
        self._sink.append(rows)
        self.shape, self.nnz = (self._sink.lines, self.shape[1]), self._sink.entries


def writer(
    path: str | os.PathLike[str],
    n_cols: int,
    dtype: DTypeLike,
    name: str | None = None,
    *,
    format: Literal["binsparse", "anndata"] | None = None,
    compression: Compression | None = None,
    checksum: bool | None = None,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> RowWriter:
    """Stream rows to a CSR matrix in an HDF5 file, which appears only if the block ends well.

    Parameters
    ----------
    path : path
    n_cols : int
        The number of columns. The rows are counted as they come.
    dtype : dtype
        The type of the values in the file.
    name, format, compression, checksum, metadata, overwrite
        As for `save`.

    Returns
    -------
    RowWriter
        For a ``with`` block.

    Raises
    ------
    FileExistsError
        If a matrix would be replaced without `overwrite`.
    ValueError
        If the format is not one of HDF5's.

    Examples
    --------
    >>> import tempfile, scipy.sparse as sp, sparsekit as sk
    >>> path = tempfile.mkdtemp() + "/tall.h5"
    >>> with sk.writer(path, 4, "float64") as w:
    ...     for _ in range(3):
    ...         w.append(sp.eye_array(4))
    >>> sk.load(path).shape
    (12, 4)
    """
    if not 0 <= (n_cols := operator.index(n_cols)) < 2**63 - 1:
        raise ValueError(f"n_cols is {n_cols}; expected a number of columns")
    stored = storable_dtype("dtype", np.dtype(dtype))
    destination = Destination(path, name, format, compression, checksum, metadata, overwrite)
    if not destination.is_hdf5:
        raise ValueError(
            f"the format is {destination.format}, which cannot grow; write .h5 or .h5ad, and then "
            "run 'sparsekit convert'"
        )
    destination.check_shape((0, n_cols))
    return RowWriter(destination, n_cols, stored)


def _cast_exactly(values: Array, dtype: np.dtype) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        cast = (values if dtype.kind == "c" else values.real).astype(dtype)
        back = (cast if values.dtype.kind == "c" else cast.real).astype(values.dtype)
    # Either comparison alone is blind to something: to rounding, or to a wrapped sign.
    changed = ((cast != values) | (back != values)) & ~(np.isnan(back) & np.isnan(values))
    if changed.any():
        raise ValueError(
            f"rows holds {values[changed.argmax()]}, which the file's {dtype} would change; "
            f"pass rows.astype('{dtype}') to accept that"
        )
    return cast
