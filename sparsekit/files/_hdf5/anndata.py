"""What makes an HDF5 file an AnnData object, around the matrices in it."""

from functools import partial
from typing import Any

import h5py
import numpy as np

from ..._core.extras import require
from .._labels import Labels, as_text, joined
from .draft import Draft
from .frames import ALIGNMENT, MAPPINGS, frame_length, read_names, read_table
from .node import Node, is_anndata

_NAMES_AT_ONCE = 1 << 16


def encode(element: Any, kind: str, version: str = "0.1.0") -> None:
    element.attrs.update({"encoding-type": kind, "encoding-version": version})


def check_place(file: Any, name: str) -> None:
    """Refuse a name under which `anndata` could no longer open the file."""
    place, _, key = name.partition("/")
    if not is_anndata(file) and (others := sorted(map(str, set(file) - {*ALIGNMENT}))):
        raise ValueError(
            f"the file holds {others[0]!r}, which AnnData has no place for; write a new file"
        )
    if name != "X" and not is_anndata(file):
        raise ValueError(f"name is {name!r}; expected 'X', which a new AnnData file needs first")
    if place not in ALIGNMENT or bool(key) == (place == "X") or ("/" in key and place != "uns"):
        raise ValueError(
            f"name is {name!r}; expected 'X' or a name such as 'layers/counts', under one of "
            f"{', '.join(MAPPINGS)}"
        )
    parent = Node(file)
    for part in name.split("/")[:-1]:
        if not (parent := parent.child(part)).is_group:
            return
        # Mappings before AnnData 0.8 are unmarked, and those of version 0.2.0 list their keys.
        if parent.encoding not in (("dict", "0.1.0"), (None, None)):
            kind, version = parent.encoding
            raise ValueError(
                f"name is {name!r}, inside an AnnData {kind} of version {version}, which "
                "sparsekit cannot add to; choose another name, or add it with anndata"
            )


def complete(draft: Draft, name: str, shape: tuple[int, ...], *labels: Labels) -> None:
    """Check the element `name` against the file's frames, or give a new file its frames."""
    file = draft.file
    root, frames = Node(file), ALIGNMENT[name.partition("/")[0]]
    if all(frames) and len(shape) != 2:
        raise ValueError(
            f"the shape is {shape}; expected a matrix for AnnData's {name!r}. A vector can go "
            "under 'obsm', 'varm' or 'uns'"
        )
    if not root.has(*filter(None, frames)):
        encode(file, "anndata")
        for mapping in sorted({*MAPPINGS} - {*file}):  # which `concat_on_disk` needs
            encode(file.create_group(mapping), "dict")
    for frame, extent, given in zip(frames, shape, labels or map(Labels, shape), strict=False):
        if frame is None:
            draft.destination.leave_out(given)
        elif not root.has(frame):
            _write_frame(draft, frame, given)
        elif (length := frame_length(root, frame)) not in (None, extent):
            raise ValueError(
                f"the shape is {shape} and the file's {frame!r} has {length:,} rows; expected "
                f"{name!r} to match it. Write a new file, or use a name under 'uns'"
            )
        else:
            where = root, frame, extent
            own = Labels(extent, partial(read_names, *where), partial(read_table, *where))
            draft.destination.left_out += joined(given, own, frame)


def write_aligned_frame(draft: Draft, name: str, table: Any) -> None:
    """A data frame in `obsm` or `varm`, which must have the names of the file's own."""
    frame, size = name[:3], len(table)
    own = Labels(size, partial(read_names, Node(draft.file), frame, size))
    if table.index.inferred_type == "string":
        lost = joined(Labels(size, partial(as_text, table.index)), own, frame)
        draft.destination.left_out += [f"{what} of {name}" for what in lost]
    _write_by_anndata(draft.file, name, table.set_axis(own.names).rename(columns=str))


def _write_by_anndata(group: Any, key: str, element: Any) -> None:
    anndata = require("anndata")
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.io.write_elem(group, key, element)


def _write_frame(draft: Draft, name: str, labels: Labels) -> None:
    """Without names, the rows are "0", "1", ... as `anndata` would have them."""
    frame, (columns, left_out, title) = draft.file.create_group(name), labels.read_table()
    draft.destination.left_out += left_out
    encode(frame, "dataframe", "0.2.0")
    frame.attrs.update({"_index": title, "column-order": np.array([*columns], h5py.string_dtype())})
    _write_strings(
        draft, frame, title, range(labels.size) if labels.names is None else labels.names
    )
    for key, column in columns.items():
        if key == title:  # anndata lets a column repeat the names, and stores them once
            continue
        if not isinstance(column, np.ndarray):
            _write_by_anndata(frame, key, column)
        elif column.dtype.kind in "UO":
            _write_strings(draft, frame, key, column)
        else:
            encode(frame.create_dataset(key, data=column), "array", "0.2.0")


def _write_strings(draft: Draft, frame: Any, key: str, items: Any) -> None:
    dataset = frame.create_dataset(key, (len(items),), h5py.string_dtype())
    encode(dataset, "string-array", "0.2.0")
    for start in range(0, len(items), _NAMES_AT_ONCE):
        draft.poll()
        part = items[start : start + _NAMES_AT_ONCE]
        dataset[start : start + len(part)] = np.array([*map(str, part)], object)
