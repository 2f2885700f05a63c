"""Recognising the conventions by which other tools put a matrix in HDF5."""

import json
import math
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from .._assemble import as_shape
from .._container import MatrixInfo
from . import binsparse
from .arrays import AnyArray, Computed, StoredArray, is_external, logical_dtype
from .node import Node
from .stored import Stored, StoredDense, StoredSparse

BIOM_COPIES = {"observation/matrix": "csr", "sample/matrix": "csc"}
METADATA_ATTRIBUTE = "sparsekit-metadata"

_MATLAB_NUMBERS = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def recognise(node: Node) -> Callable[[Node], Stored] | None:
    """The function that translates `node`, if it is a matrix or a vector at all."""
    if not node.is_group:
        return _dense if _is_numeric_dataset(node) else None
    if binsparse.descriptor_key(node):
        return binsparse.translate
    if node.has_attribute("MATLAB_sparse"):
        return _matlab_sparse
    if node.encoding[0] in ("csr_matrix", "csc_matrix"):
        return _anndata
    if not node.has("indptr") or not (node.has("data") or node.has("indices")):
        return None
    return _biom if _biom_format(node) else _bare


def is_sparse(node: Node) -> bool:
    """Whether a node that `recognise` knows is sparse, without translating it."""
    return node.is_group and not (binsparse.descriptor_key(node) and binsparse.is_dense(node))


def parts(node: Node) -> tuple[str, ...]:
    """The members that make up the matrix in a group, as opposed to whatever else it holds."""
    if binsparse.descriptor_key(node):
        return binsparse.ARRAYS
    if node.has_attribute("MATLAB_sparse"):
        return ("data", "ir", "jc")
    if not node.is_group or (translate := recognise(node)) is None:
        return ()
    arrays = ("data", "indices", "indptr", "shape")
    return (*arrays, "format") if translate is _bare else arrays


def _compressed(node: Node, layout: str, format: str, shape: Any) -> Stored:
    if format not in ("csr", "csc"):
        raise ValueError(f"the format is {format!r}; expected 'csr' or 'csc'")
    values, indices, pointers = map(node.array, ("data", "indices", "indptr"))
    _drop_spare_entries(values, indices, pointers)
    info = MatrixInfo(layout, format, as_shape(shape), values.dtype, values.size, _metadata(node))
    symmetry = node.record.symmetry() if layout in ("plain", "h5sparse") else "general"
    return StoredSparse(info, format == "csc", values, indices, pointers, symmetry=symmetry)


def _drop_spare_entries(values: AnyArray, indices: AnyArray, pointers: AnyArray) -> None:
    """SciPy and MATLAB may keep room after the last pointer."""
    pointers.check()
    if pointers.size and values.size == indices.size:
        last = int(pointers.read(pointers.size - 1)[0])
        values.size = indices.size = last if 0 <= last < values.size else values.size


def _metadata(node: Node) -> dict[str, Any]:
    return dict(json.loads(node.text(METADATA_ATTRIBUTE) or "{}"))


def _anndata(node: Node) -> Stored:
    kind, version = node.encoding
    if version not in (None, "0.1.0"):
        raise ValueError(
            f"the {kind} has version {version!r}; expected 0.1.0. A later sparsekit may read it"
        )
    return _compressed(node, "anndata", str(kind).removesuffix("_matrix"), node.attribute("shape"))


def _biom_format(node: Node) -> str | None:
    format = BIOM_COPIES.get("/".join(node.handle.name.split("/")[-2:]))
    return format if format and "shape" in node.handle.parent.parent.attrs else None


def _biom(node: Node) -> Stored:
    shape = node.handle.parent.parent.attrs["shape"]
    return _compressed(node, "biom", str(_biom_format(node)), shape)


def _bare(node: Node) -> Stored:
    """SciPy's three arrays, with whatever their writer thought to record beside them."""
    record, layout = node.record, "h5sparse" if node.has_attribute("h5sparse_format") else "plain"
    record.check_neutral()
    Node(node.dataset("data"), node.options).record.check_neutral(dataset=True)
    shape = record.shape(node.options)
    if node.has("barcodes", "shape"):
        return _compressed(node, "cell-ranger", record.format() or "csc", shape)
    format = record.orientation(node.options, shape, node.array("indptr").size)
    return _compressed(node, layout, format, shape)


def _matlab_sparse(node: Node) -> Stored:
    pointers = node.array("jc")
    shape = as_shape([np.asarray(node.attribute("MATLAB_sparse")).item(), pointers.size - 1])
    dtype = np.dtype(bool) if node.text("MATLAB_class") == "logical" else None
    values: AnyArray = Computed(np.dtype(dtype), 0)
    rows: AnyArray = Computed(np.dtype(np.int32), 0)
    if node.has("data") or node.has("ir"):  # both are left out when there are no entries
        values, rows = node.array("data", dtype), node.array("ir")
        _drop_spare_entries(values, rows, pointers)
    info = MatrixInfo("matlab-7.3", "csc", shape, values.dtype, values.size)
    return StoredSparse(info, True, values, rows, pointers)


def obstacle(node: Node) -> str | None:
    """Why `node` is not read, if it may well hold a matrix."""
    if node.has_attribute("OCTAVE_NEW_FORMAT"):
        return "this is Octave's own HDF5; in Octave, write it with save('-v7', ...)"
    if node.has_attribute("MATLAB_object_decode") or node.text("MATLAB_class") == "cell":
        return "this is a cell array or an object; in MATLAB, save the matrix by itself"
    return None


def _is_numeric_dataset(node: Node) -> bool:
    dataset = node.handle
    if not isinstance(dataset, h5py.Dataset):
        return False
    if is_external(dataset):  # even asking for its shape may open the other files
        return True
    is_empty = node.has_attribute("MATLAB_empty")
    if is_empty or node.text("MATLAB_class") not in (None, *_MATLAB_NUMBERS):
        return False
    try:
        logical_dtype(dataset.dtype)
    except (TypeError, ValueError):
        return False
    return dataset.ndim - _is_petsc_complex(node) in (1, 2)


def _is_petsc_complex(node: Node) -> bool:
    """PETSc gives the real and imaginary parts an axis of their own."""
    return node.handle.dtype.kind == "f" and bool(np.any(node.attribute("complex")))


def _dense(node: Node) -> Stored:
    dataset, matlab_class = node.dataset(), node.text("MATLAB_class")
    dtype = np.dtype(bool) if matlab_class == "logical" else logical_dtype(dataset.dtype)
    shape, layout = dataset.shape, "matlab-7.3" if matlab_class else "plain"
    if _is_petsc_complex(node):
        if shape[-1] != 2:
            raise ValueError(f"the dataset is marked complex and has shape {shape}; expected pairs")
        shape, dtype = shape[:-1], np.result_type(dtype, np.complex64)
    shape = as_shape(shape, (1, 2))[:: -1 if matlab_class else 1]
    layout = "anndata" if node.has_attribute("encoding-type") else layout
    node.record.check_neutral(dataset=True)
    info = MatrixInfo(layout, "dense", shape, dtype, math.prod(shape), _metadata(node))
    # What was never written is zeros only if the writer says so, as MATLAB's convention does.
    said = dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    is_padded = bool(matlab_class or (said and not dataset.fillvalue))
    values = StoredArray(dataset, dtype, node.record.missing_values(), is_padded)
    return StoredDense(info, bool(matlab_class), values)
