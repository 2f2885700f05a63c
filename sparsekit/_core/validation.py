"""Checks that a SciPy sparse array's index arrays describe a matrix of its shape."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from sparsekit.kernels.algebra import ResidentAlgebra, StoredMatrix
from sparsekit.kernels.arrays import Array, HostMatrix
from sparsekit.kernels.host import survey
from sparsekit.kernels.interface import Backend, Packed


def check_structure(matrix: Any) -> None:
    """Raise `ValueError` unless every index and pointer of `matrix` is in range."""
    if matrix.format == "coo":
        check_lengths(matrix)
        for axis, coordinates in enumerate(matrix.coords):
            _check_range(f"coords[{axis}]", coordinates, matrix.shape[axis])
    elif matrix.format in ("csr", "csc", "bsr"):
        check_lengths(matrix)
        _check_pointers(matrix.indptr, len(matrix.indices))
        _check_range("indices", matrix.indices[: matrix.indptr[-1]], _extents(matrix)[1])


def check_on_all_threads(matrix: HostMatrix) -> None:
    """`check_structure`, for a caller that is about to run compiled kernels anyway."""
    if matrix.format in ("csr", "csc", "bsr") and survey.has_large_pattern(matrix):
        check_lengths(matrix)
        with suppress(IndexError):
            survey.is_canonical(matrix, _extents(matrix)[1])
            return
    check_structure(matrix)


def admitted(
    backend: Backend, matrix: StoredMatrix, dtype: np.dtype
) -> tuple[Packed, Array | None]:
    """`ResidentAlgebra.admit`. Only a faulty matrix visits the host, to have its fault named."""
    assert isinstance(backend.algebra, ResidentAlgebra)
    with suppress(IndexError):
        return backend.algebra.admit(matrix, dtype)
    arrays = matrix.data, *matrix.tables
    data, *tables = (a if isinstance(a, np.ndarray) else backend.to_host(a) for a in arrays)
    named = {"data": data, "coords": tables, "indices": tables[0], "indptr": tables[1]}
    check_structure(SimpleNamespace(format=matrix.format, shape=matrix.shape, **named))
    raise ValueError("the index arrays of A changed as they were read")


def check_lengths(matrix: HostMatrix) -> None:
    """The constant-time part of `check_structure`, for a CSR, CSC, COO or BSR matrix."""
    if matrix.format == "coo":
        _check_coordinate_lengths(matrix)
        return
    indptr, indices, data = matrix.indptr, matrix.indices, matrix.data
    _check_index_array("indptr", indptr)
    _check_index_array("indices", indices)
    data_ndim = 3 if matrix.format == "bsr" else 1
    if data.ndim != data_ndim or len(data) != len(indices):
        raise ValueError(
            f"data has shape {data.shape} and indices has {len(indices)} entries; "
            f"expected {data_ndim}-D data with one item for each index"
        )
    major = _extents(matrix)[0]
    if len(indptr) != major + 1:
        raise ValueError(
            f"indptr has {len(indptr)} entries; expected {major + 1} for a "
            f"{matrix.format.upper()} matrix of shape {matrix.shape}"
        )
    if indptr[0] != 0 or not 0 <= indptr[-1] <= len(indices):
        raise ValueError(
            f"indptr runs from {indptr[0]} to {indptr[-1]}; expected it to start at 0 and end "
            f"within the {len(indices)} stored entries"
        )


def check_whole_numbers(name: str, given: object) -> None:
    """Refuse fractional indices, which SciPy's constructors would truncate without a word."""
    values = np.asarray(given)
    if values.dtype.kind == "f":
        fractional = values[~np.isfinite(values) | (values != np.trunc(values))]
        if fractional.size:
            raise ValueError(f"{name} holds {fractional[0]}; expected whole numbers")


def _extents(matrix: HostMatrix) -> tuple[int, int]:
    """How many pointer ranges a compressed matrix has, and the bound on its indices."""
    rows, columns = (1, *matrix.shape)[-2:]
    if matrix.format == "csc":
        return columns, rows
    if matrix.format == "csr":
        return rows, columns
    height, width = matrix.data.shape[1:]
    if not (height and width) or rows % height or columns % width:
        raise ValueError(
            f"shape {matrix.shape} is not a multiple of blocksize {(height, width)}; "
            "pad the matrix or choose a blocksize that divides it"
        )
    return rows // height, columns // width


def _check_coordinate_lengths(matrix: HostMatrix) -> None:
    if len(matrix.coords) != len(matrix.shape):
        raise ValueError(f"coords has {len(matrix.coords)} arrays; expected one for each axis")
    for axis, coordinates in enumerate(matrix.coords):
        name = f"coords[{axis}]"
        _check_index_array(name, coordinates)
        if coordinates.shape != matrix.data.shape:
            raise ValueError(
                f"{name} has shape {coordinates.shape} and data has shape {matrix.data.shape}; "
                "expected one index for each value"
            )


def _check_index_array(name: str, array: np.ndarray) -> None:
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(f"{name} is {array.ndim}-D {array.dtype}; expected 1-D integers")


def _check_pointers(indptr: np.ndarray, stored: int) -> None:
    falls = indptr[1:] < indptr[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise ValueError(
            f"indptr falls from {indptr[at]} to {indptr[at + 1]} at position {at + 1}; "
            f"expected a non-decreasing sequence from 0 to at most {stored}"
        )


def _check_range(name: str, indices: np.ndarray, extent: int) -> None:
    # Seen as unsigned, a negative index is huge, so one pass finds both faults.
    unsigned = indices.view(indices.dtype.str.replace("i", "u"))
    if indices.size and unsigned.max() >= min(extent, np.iinfo(indices.dtype).max + 1):
        at = int(((indices < 0) | (indices >= extent)).argmax())
        raise ValueError(
            f"{name}[{at}] is {indices[at]}; expected 0 <= index < {extent}. "
            "Check the shape, and that the indices count from 0"
        )
