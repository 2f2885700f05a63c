"""Making room for a matrix in a draft of an HDF5 file, and touching nothing else in it."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py

from .._atomic import replacing
from .._container import ROOT
from .._destination import Destination
from .._errors import reading
from . import anndata, binsparse, layouts
from .draft import Draft
from .node import Node, is_anndata

_DESCRIBING_ATTRIBUTES = (
    *(binsparse.STANDARD, binsparse.OWN, layouts.METADATA_ATTRIBUTE, "shape", "format"),
    *("encoding-type", "encoding-version", "h5sparse_format", "h5sparse_shape"),
    "sparsekit-encoding",  # which files of version 0.1.0 have
    *("MATLAB_sparse", "MATLAB_class", "MATLAB_int_decode"),
    *("DIMENSION_LIST", "REFERENCE_LIST"),  # dimension scales, which tie datasets together
)


@contextmanager
def editing(destination: Destination) -> Iterator[Draft]:
    """Yield a draft of the file in which the destination's name is free, and then publish it."""
    with ExitStack() as held, replacing(destination.path) as path:
        if destination.keeps_earlier_file():
            held.enter_context(vacant(destination))
            shutil.copyfile(destination.path, path)
        with Draft(path, destination) as draft:
            with draft.change() as file:
                _check_name(file, destination, destination.name)
                kept = _other_attributes(file, destination.name)
                _vacate(file, destination, destination.name)
                if (labels := destination.labels) and destination.format == "anndata":
                    anndata.complete(draft, destination.name, (*(x.size for x in labels),), *labels)
            yield draft
            with draft.change() as file:
                for key, (value, dtype) in kept.items():
                    if key not in (attributes := file[destination.name].attrs):
                        attributes.create(key, value, dtype=dtype)


def make_room(draft: Draft, name: str) -> None:
    """Free a further `name`, on the same terms as the destination's own."""
    destination, node = draft.destination, Node(draft.file).child(name)
    if destination.overwrite and node.is_group and node.encoding[0] == "dataframe":
        del draft.file[name]
    _check_name(draft.file, destination, name)
    _vacate(draft.file, destination, name)


@contextmanager
def vacant(destination: Destination) -> Iterator[None]:
    """Check the name, and keep HDF5's writers off the file: a copy would lose their edits."""
    path = destination.path
    reason = "The file is open for writing, here or in another program; close it first"
    busy = BlockingIOError(errno.EAGAIN, reason, str(path))
    try:
        with reading(str(path)):
            file = h5py.File(path, "r")
    except BlockingIOError:
        raise busy from None
    with file:
        if file.mode != "r":  # within a process, HDF5 shares the file that it has open
            raise busy
        _check_name(file, destination, destination.name)
        yield


def _check_name(file: Any, destination: Destination, name: str) -> None:
    node = Node(file)
    if destination.format == "anndata":
        anndata.check_place(file, name)
    elif is_anndata(file):
        raise ValueError(
            f"{destination.path} is an AnnData file, which Binsparse would make unreadable; pass "
            "format='anndata' (--format), or write another file"
        )
    for key in [] if name == ROOT else name.split("/"):
        if not node.is_group or key in layouts.parts(node):
            raise ValueError(f"name is {name!r}, inside {node.handle.name!r}; choose another")
        if not node.has(key):
            return
        if not isinstance(node.handle.get(key, getlink=True), h5py.HardLink):
            raise ValueError(f"name is {name!r}, and {key!r} is a link; choose another name")
        node = node.child(key)

    is_matrix = layouts.recognise(node) is not None
    if is_matrix and not destination.overwrite:
        raise destination.exists_error(f"The file already holds a matrix named {name!r}")
    if not is_matrix and name != ROOT:
        raise ValueError(f"name is {name!r}, which holds other data than a matrix; choose another")
    # The root always exists, so it is free if the arrays of a matrix would displace nothing.
    taken = [key for key in binsparse.ARRAYS if node.has(key) and key not in layouts.parts(node)]
    if taken or (not is_matrix and any(map(node.has_attribute, ("encoding-type", "shape")))):
        raise ValueError(f"{name!r} in {destination.path} holds other data; pass another name")


def _other_attributes(file: Any, name: str) -> dict[str, tuple[Any, Any]]:
    """The value and type of each note that the user has put on a matrix about to be replaced."""
    handle = Node(file).child(name).handle
    if handle is None or name == ROOT:  # the root stays where it is
        return {}
    keys = [key for key in handle.attrs if key not in _DESCRIBING_ATTRIBUTES]
    return {key: (handle.attrs[key], handle.attrs.get_id(key).dtype) for key in keys}


def _vacate(file: Any, destination: Destination, name: str) -> None:
    node = Node(file).child(name)
    if node.handle is None:
        parent = file
        for key in name.split("/")[:-1]:
            if key not in parent and destination.format == "anndata":
                anndata.encode(parent.create_group(key), "dict")
            parent = parent.require_group(key)
    elif layouts.recognise(node):
        parts = [key for key in layouts.parts(node) if node.has(key)]
        shared = h5py.h5o.get_info(node.handle.id).rc > 1  # another name still needs it whole
        if name != ROOT and (shared or not node.is_group or len(node.handle) == len(parts)):
            del file[name]
            return
        for key in parts:
            del node.handle[key]
        for key in filter(node.has_attribute, _DESCRIBING_ATTRIBUTES):
            del node.handle.attrs[key]
