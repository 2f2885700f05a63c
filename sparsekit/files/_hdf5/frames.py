"""Reading what an AnnData file has around its matrices."""

import warnings
from importlib.util import find_spec

from ..._core.extras import require
from .._assemble import Array
from .._labels import Table, as_text, columns_of, needs_anndata
from .node import Node

# The frames whose lengths the axes of an element must have, by the element's place.
ALIGNMENT = {
    "X": ("obs", "var"),
    "layers": ("obs", "var"),
    "obsm": ("obs", None),
    "varm": ("var", None),
    "obsp": ("obs", "obs"),
    "varp": ("var", "var"),
    "uns": (None, None),
}
MAPPINGS = [place for place in ALIGNMENT if place != "X"]
_RAW = {"raw/X": ("obs", "raw/var"), "raw.X": ("obs", "raw.var")}


def frames_of(name: str) -> tuple[str | None, ...]:
    """The frame that labels each axis of the element `name`."""
    return _RAW.get(name) or ALIGNMENT.get(name.partition("/")[0], ())


def companions(root: Node) -> dict[str, Node]:
    """All but `X` and its frames. Before AnnData 0.8, elements referred to others by address."""
    if root.encoding != ("anndata", "0.1.0"):
        return {}
    members = [(key, node) for key, node in root.children() if key == "raw"]
    for place in MAPPINGS:
        if (mapping := root.child(place)).is_group and mapping.encoding == ("dict", "0.1.0"):
            members += [(f"{place}/{key}", node) for key, node in mapping.children()]
    return {name: node for name, node in members if isinstance(node, Node)}


def read_names(root: Node, frame: str, size: int) -> Array | None:
    node = root.child(frame)
    if node.handle is None:
        return None
    if not node.is_group:  # before AnnData 0.7, a frame was one dataset of records
        records = node.vector(".", size)
        return as_text(records[records.dtype.names[0]] if records.dtype.names else records)
    index = node.child(node.text("_index") or "_index")
    if index.has("codes"):
        return as_text(index.dataset("categories")[()][index.vector("codes", size)])
    if index.handle is None:
        return None
    return as_text(index.vector("values" if index.is_group else ".", size))


def read_table(root: Node, frame: str, size: int) -> Table:
    node = root.child(frame)
    if not node.is_group:  # whose categories lie elsewhere
        keys = () if node.handle is None else node.handle.dtype.names or ()
        return Table({}, [f"{frame}/{key} (from before AnnData 0.7)" for key in keys[1:]])
    title = node.text("_index") or "_index"
    keys = [f"{frame}/{key}" for key in node.handle if key not in (title, "__categories")]
    if not keys or not find_spec("anndata"):
        return Table({}, [*map(needs_anndata, keys)], title)
    _check_own(node)
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):  # of 0.7
        table = require("anndata").io.read_elem(node.handle)
    if len(table) != size:
        raise ValueError(f"{frame!r} has {len(table):,} rows; expected {size:,}, as in the matrix")
    return Table(columns_of(table), [], title)


def _check_own(node: Node, depth: int = 3) -> None:
    """Refuse whatever leads to another file, as `anndata` would not."""
    if not node.is_group:
        node.dataset()
    for key in node.handle if node.is_group and depth else ():
        _check_own(node.child(key), depth - 1)


def frame_length(root: Node, frame: str) -> int | None:
    node = root.child(frame)
    if node.has_attribute("df:shape"):  # frames of version 0.3.0
        return int(node.attribute("df:shape")[0])
    if node.is_group:
        node = node.child(node.text("_index") or "_index")
    if node.is_group:  # an index of categories, or with missing values
        node = node.child("codes" if node.has("codes") else "values")
    return None if node.handle is None else len(node.handle)
