"""Binsparse, and the block layout that sparsekit describes in the same terms."""

import json
import math
import re
from typing import Any

import numpy as np

from .._assemble import Array, as_shape
from .._container import MatrixInfo
from .arrays import AnyArray, Computed
from .node import Node, set_text
from .stored import Stored, StoredDense, StoredSparse

STANDARD, OWN = "binsparse", "sparsekit"
"""The attributes that hold a descriptor. Binsparse has no blocks, so BSR has one of its own."""
ARRAYS = ("values", "indices_0", "indices_1", "pointers_to_1", "fill_value")

# Versions are semantic, though the specification's first text, and so many files, say "0.1".
_WRITTEN_VERSIONS = {STANDARD: "0.1.0", OWN: "1"}
_READ_VERSIONS = {STANDARD: r"0\.1(\.\d+([-+].+)?)?", OWN: r"1(\.\d+)?"}
_REQUIRED_KEYS = ("version", "format", "shape", "number_of_stored_values", "data_types")
_COMPRESSED_FORMATS = ("CSR", "CSC", "BSR")
_COORDINATE_FORMATS = ("COO", "COOR", "COOC", "CVEC")
_DENSE_FORMATS = ("DVEC", "DMAT", "DMATR", "DMATC")
_FORMATS = (*_COMPRESSED_FORMATS, "DCSR", "DCSC", *_COORDINATE_FORMATS, *_DENSE_FORMATS)
_BY_COLUMNS = ("CSC", "COOC", "DCSC", "DMATC")
_TYPE = re.compile(r"bint8|u?int(8|16|32|64)|float(32|64)|complex\[float(32|64)\]")
_TYPE_NAMES = {"bool": "bint8", "complex64": "complex[float32]", "complex128": "complex[float64]"}
_STRUCTURE = re.compile(r"(symmetric|hermitian|skew_symmetric)_(lower|upper)")


def describe(
    group: Any,
    format: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    metadata: dict[str, Any],
    blocksize: tuple[int, ...] = (),
) -> None:
    """Write the descriptor of the arrays in `group`, whose values are of type `dtype`."""
    key = OWN if blocksize else STANDARD
    types = {name: group[name].dtype.name for name in ARRAYS if name in group}
    descriptor = {
        "version": _WRITTEN_VERSIONS[key],
        "format": format,
        "shape": [int(extent) for extent in shape],
        "number_of_stored_values": len(group["values"]) // (2 if dtype.kind == "c" else 1),
        "data_types": types | {"values": _TYPE_NAMES.get(dtype.name, dtype.name)},
    }
    if blocksize:
        descriptor["blocksize"] = [int(extent) for extent in blocksize]
    document = {key: descriptor, "metadata": metadata} if metadata else {key: descriptor}
    set_text(group, key, json.dumps(document))


def encode_values(values: Array) -> Array:
    """Contiguous `values` as Binsparse stores them: booleans as bytes, complex numbers as pairs."""
    return values.view(np.uint8 if values.dtype.kind == "b" else values.real.dtype)


def descriptor_key(node: Node) -> str | None:
    return next((key for key in (STANDARD, OWN) if node.has_attribute(key)), None)


def is_dense(node: Node) -> bool:
    try:
        return _descriptor(node)[0]["format"] in _DENSE_FORMATS
    except ValueError:  # reported if this matrix is asked for; it must not hide the others
        return False


def translate(node: Node) -> Stored:
    descriptor, metadata = _descriptor(node)
    layout, format = str(descriptor_key(node)), descriptor["format"]
    _check_format(descriptor)
    is_vector = format in ("DVEC", "CVEC")
    shape = as_shape(descriptor["shape"], ranks=(1,) if is_vector else (2,))
    values = _values(node, descriptor)
    by_columns, structure = format in _BY_COLUMNS, descriptor.get("structure")
    if format in _DENSE_FORMATS:
        if structure:
            raise ValueError(f"the structure is {structure!r}; expected none in a dense format")
        if values.size != math.prod(shape):
            raise ValueError(f"there are {values.size:,} values; expected all of shape {shape}")
        info = MatrixInfo(layout, "dense", shape, values.dtype, values.size, metadata)
        return StoredDense(info, by_columns, values)

    _check_conventions(node, descriptor)
    ours = format.lower() if format in _COMPRESSED_FORMATS else "coo"
    return StoredSparse(
        MatrixInfo(layout, ours, (*shape, 1)[:2], values.dtype, values.size, metadata),
        by_columns,
        values,
        minors=Computed(np.dtype("i4"), values.size) if is_vector else node.array("indices_1"),
        pointers=None if format in _COORDINATE_FORMATS else node.array("pointers_to_1"),
        majors=None if format in _COMPRESSED_FORMATS else node.array("indices_0"),
        blocksize=_blocksize(descriptor, shape) if ours == "bsr" else (),
        symmetry=_symmetry(structure),
    )


def _descriptor(node: Node) -> tuple[dict[str, Any], dict[str, Any]]:
    """The descriptor, and the user's metadata from beside it."""
    key = str(descriptor_key(node))
    try:
        document = json.loads(node.text(key) or "")
    except ValueError as error:
        raise ValueError(f"the {key!r} attribute is not valid JSON ({error})") from None
    descriptor = document.get(key) if isinstance(document, dict) else None
    if isinstance(descriptor, dict) and "custom" in descriptor:
        descriptor.setdefault("format", "custom")
    if not isinstance(descriptor, dict) or not descriptor.keys() >= set(_REQUIRED_KEYS):
        raise ValueError(
            f"the {key!r} attribute is incomplete; expected {', '.join(_REQUIRED_KEYS)} in it"
        )
    if not re.fullmatch(_READ_VERSIONS[key], str(descriptor["version"])):
        raise ValueError(
            f"the {key} version is {descriptor['version']!r}; expected {_WRITTEN_VERSIONS[key]}. "
            "A later sparsekit may read it"
        )
    metadata = document.get("metadata")
    if not isinstance(metadata, dict):  # other writers put their own keys beside the descriptor
        metadata = {name: value for name, value in document.items() if name != key}
    return descriptor, metadata


def _check_format(descriptor: dict[str, Any]) -> None:
    """Custom levels are read only where the writer has named the format that they amount to."""
    if (format := descriptor["format"]) not in _FORMATS:
        raise ValueError(f"the format is {format!r}; expected one of {', '.join(_FORMATS)}")
    if custom := descriptor.get("custom"):
        transposed = dict(custom).get("transpose") == [1, 0]
        if transposed != (format in _BY_COLUMNS):
            raise ValueError(
                f"the format is {format} and its custom levels run along the other axis; expected "
                "the two to agree"
            )


def _values(node: Node, descriptor: dict[str, Any]) -> AnyArray:
    declared, count = str(descriptor["data_types"]["values"]), descriptor["number_of_stored_values"]
    iso = declared.startswith("iso[")
    name = declared[4:-1] if iso else declared
    if not _TYPE.fullmatch(name):
        raise ValueError(f"the values have type {declared!r}; expected a Binsparse number type")
    dtype = np.dtype({theirs: ours for ours, theirs in _TYPE_NAMES.items()}.get(name, name))
    values = node.array("values", dtype)
    stored = values.dataset.dtype
    fits = stored.itemsize == 1 if dtype.kind == "b" else np.can_cast(stored, dtype)
    if not fits or (dtype.kind == "c" and stored.kind not in "fc"):
        raise ValueError(f"the values are declared {declared} and stored as {stored}")
    if not isinstance(count, int) or count < 0 or values.size != (1 if iso else count):
        raise ValueError(
            f"number_of_stored_values is {count!r} and there are {values.size:,} values of type "
            f"{declared}; expected the two to agree"
        )
    if not iso:
        return values
    values.check()
    return Computed(dtype, count, lambda *_: values.read())


def _check_conventions(node: Node, descriptor: dict[str, Any]) -> None:
    """Ignoring either of these would give another matrix."""
    if (base := descriptor.get("index_base", 0)) != 0:
        raise ValueError(f"index_base is {base!r}; expected 0. Write it again from 0")
    if descriptor.get("fill"):
        fill = node.array("fill_value")
        if (value := fill.read(0, min(fill.size, 2))).any():
            raise ValueError(f"the entries that are not stored equal {value[0]}; expected zero")


def _blocksize(descriptor: dict[str, Any], shape: tuple[int, ...]) -> tuple[int, ...]:
    blocksize = as_shape(descriptor.get("blocksize", []))
    if 0 in blocksize or shape[0] % blocksize[0] or shape[1] % blocksize[1]:
        raise ValueError(f"blocksize is {blocksize}; expected it to divide the shape {shape}")
    return blocksize


def _symmetry(structure: object) -> str:
    if structure is None:
        return "general"
    if match := _STRUCTURE.fullmatch(str(structure)):
        return match[1].replace("_", "-")
    raise ValueError(f"the structure is {structure!r}; expected one such as 'symmetric_lower'")
