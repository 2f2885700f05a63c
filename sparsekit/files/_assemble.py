"""From the arrays of a file to a validated matrix, without copying what is already right."""

import warnings
from typing import Any

import numpy as np

from sparsekit.kernels.indexing import index_dtype

from .._core.validation import check_whole_numbers
from .._formats import BSRMatrix, COOMatrix, CSCMatrix, CSRMatrix

Array = np.ndarray
Positions = slice | Array
"""Along an axis, counting from 0. A slice has both of its ends, and no step."""

_COMPRESSED = {"csr": CSRMatrix, "csc": CSCMatrix, "bsr": BSRMatrix}


def value_dtype(stored: np.dtype) -> np.dtype:
    """The type that holds every `stored` value exactly and that SciPy computes with."""
    if stored.kind not in "biufc":
        raise ValueError(f"the values have type {stored}; expected numbers")
    native = stored.newbyteorder("=")
    return np.dtype(np.float32) if native == np.float16 else native


def as_indices(name: str, stored: Array, dtype: np.dtype) -> Array:
    """`stored` as signed indices. One that is out of range stays so, for validation to find."""
    if stored.dtype.kind not in "iuf" or stored.ndim != 1:
        raise ValueError(f"{name} is {stored.ndim}-D {stored.dtype}; expected 1-D integers")
    if stored.dtype.kind in "iu" and stored.dtype.isnative and stored.itemsize == dtype.itemsize:
        return stored.view(dtype)
    if stored.size and not np.can_cast(stored.dtype, dtype):
        check_whole_numbers(name, stored)
        for extreme in (int(stored.min()), int(stored.max())):
            if not 0 <= extreme <= np.iinfo(dtype).max:
                raise ValueError(f"{name} holds {extreme}; expected an index within the matrix")
    return stored.astype(dtype)


def as_shape(declared: Any, ranks: tuple[int, ...] = (2,)) -> tuple[int, ...]:
    """A shape from a file's header, as Python integers."""
    extents = np.asarray(declared).ravel().tolist()
    whole = (isinstance(n, int | float) and 0 <= n < 2**63 - 1 and n == int(n) for n in extents)
    if len(extents) not in ranks or not all(whole):
        raise ValueError(
            f"the shape is {extents[:8]}; expected {' or '.join(map(str, ranks))} "
            "non-negative integers"
        )
    return tuple(int(extent) for extent in extents)


def compressed(format: str, values: Array, indices: Array, pointers: Array, shape: Any) -> Any:
    """A CSR, CSC or BSR matrix."""
    # The indices are the long array, so their width decides, and the pointers follow.
    dtype = np.dtype(np.int64) if indices.itemsize == 8 else index_dtype(*shape, len(indices))
    pointers = as_indices("indptr", pointers, dtype)
    if pointers.size:
        check_entry_count(int(pointers[-1]), len(indices))
    arrays = (values, as_indices("indices", indices, dtype), pointers)
    return _COMPRESSED[format](arrays, shape=shape)


def check_entry_count(last_pointer: int, stored: int) -> None:
    if last_pointer != stored:
        raise ValueError(
            f"the pointers end at {last_pointer:,} and there are {stored:,} entries; "
            "expected the two to agree"
        )


def completed(matrix: Any, symmetry: str) -> Any:
    """Fill in the other triangle, for a file whose `symmetry` may also describe a whole matrix."""
    if symmetry == "general":
        return matrix
    check_square(matrix.shape, symmetry)
    entries = matrix.tocoo()
    if _mirror_pair(*entries.coords) is None:
        whole = coordinates(entries.data, entries.row, entries.col, matrix.shape, symmetry)
        return whole.asformat(matrix.format)
    mirror = COOMatrix((mirrored(entries.data, symmetry), entries.coords[::-1]), shape=matrix.shape)
    if (mirror != matrix).nnz:
        message = f"the file lists both triangles of a matrix that it wrongly calls {symmetry}"
        warnings.warn(f"{message}; it is read as listed", stacklevel=2)
    return matrix


def coordinates(
    values: Array, rows: Array, columns: Array, shape: tuple[int, ...], symmetry: str = "general"
) -> Any:
    """A COO matrix, with the other triangle filled in unless `symmetry` is "general"."""
    dtype = index_dtype(*shape)
    rows, columns = as_indices("rows", rows, dtype), as_indices("columns", columns, dtype)
    if not len(rows) == len(columns) == len(values):
        raise ValueError(
            f"there are {len(rows):,} rows, {len(columns):,} columns and {len(values):,} values; "
            "expected one of each for every entry"
        )
    if symmetry != "general":
        check_square(shape, symmetry)
        if pair := _mirror_pair(rows, columns):
            raise ValueError(
                f"the matrix is declared {symmetry} and lists both {pair} and {pair[::-1]}, "
                "counting from 1; expected one triangle. If the file holds the whole matrix, "
                "declare it general"
            )
        off_diagonal = rows != columns
        if symmetry == "skew-symmetric" and values[~off_diagonal].any():
            raise ValueError(
                "the matrix is declared skew-symmetric and has a nonzero diagonal; "
                "correct the entries or the declaration"
            )
        values = np.concatenate([values, mirrored(values[off_diagonal], symmetry)])
        rows, columns = np.r_[rows, columns[off_diagonal]], np.r_[columns, rows[off_diagonal]]
    return COOMatrix((values, (rows, columns)), shape=shape)


def check_square(shape: tuple[int, ...], symmetry: str) -> None:
    if shape[0] != shape[-1]:
        raise ValueError(f"the matrix is declared {symmetry} with shape {shape}; expected a square")


def mirrored(values: Array, symmetry: str) -> Array:
    """The values across the diagonal from `values`."""
    if symmetry != "skew-symmetric":
        return values.conj() if symmetry == "hermitian" and values.dtype.kind == "c" else values
    kind = values.dtype.kind
    if kind in "bu" or (kind == "i" and (values == np.iinfo(values.dtype).min).any()):
        raise ValueError(
            f"the matrix is declared skew-symmetric, and {values.dtype} cannot hold the negatives "
            "of its values; declare it real"
        )
    return -values


def _mirror_pair(rows: Array, columns: Array) -> tuple[int, ...] | None:
    """An entry, counting from 1, whose mirror image is listed too: mirroring would double it."""
    above, below = rows < columns, rows > columns
    if not (above.any() and below.any()):
        return None
    upper = np.unique(np.column_stack([columns[above], rows[above]]), axis=0)
    lower = np.unique(np.column_stack([rows[below], columns[below]]), axis=0)
    pairs, counts = np.unique(np.concatenate([upper, lower]), axis=0, return_counts=True)
    return tuple((pairs[counts.argmax()] + 1).tolist()) if counts.max() > 1 else None
