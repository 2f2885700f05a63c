"""Where AnnData, Cell Ranger, Loom and BIOM keep the labels of a matrix."""

import html
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from .._assemble import Array
from .._errors import reading
from .._labels import Labels, Table, as_text
from .frames import frames_of, read_names, read_table
from .layouts import BIOM_COPIES
from .node import Node

Result = TypeVar("Result")

# For rows and for columns: the datasets of which the first that exists has the names, and the
# members with more about each item. All three formats keep their cells or samples in columns.
_CELL_RANGER = (("features/name", "gene_names"), ("features", "genes")), (("barcodes",), ())
_BIOM = tuple(((f"{axis}/ids",), (f"{axis}/metadata",)) for axis in ("observation", "sample"))
_LOOM = (
    (("row_attrs/Gene", "row_attrs/var_names", "row_attrs/Accession"), ("row_attrs",)),
    (("col_attrs/CellID", "col_attrs/obs_names"), ("col_attrs",)),
)
# As scanpy calls them.
_CELL_RANGER_KEYS = {"genes": "gene_ids", "id": "gene_ids", "feature_type": "feature_types"}


def labels_of(node: Node, shape: tuple[int, ...], label: str) -> tuple[Labels, ...]:
    """Those of each axis of the matrix `node`. Nothing long is read yet."""

    def later(read: Callable[..., Result], *arguments: Any) -> Result:
        if not node.handle.id.valid:
            raise ValueError(f"{label} is closed; take its labels inside its 'with' block")
        with reading(label):
            return read(*arguments)

    def plain(base: Node, convention: Any) -> tuple[Labels, ...]:
        return tuple(
            Labels(
                size,
                partial(later, _names, base, names, size, convention),
                partial(later, _table, base, names, members, size, convention),
                tuple(_path(base, key) for key in (*names, *members)),
                are_samples=axis == 1,
            )
            for axis, (size, (names, members)) in enumerate(zip(shape, convention, strict=True))
        )

    def frame(base: Node, key: str | None, size: int) -> Labels:
        if key is None:
            return Labels(size)
        names = partial(later, read_names, base, key, size)
        return Labels(size, names, partial(later, read_table, base, key, size), (_path(base, key),))

    base, path = node, (node.handle.name or "").split("/")
    if len(shape) == 2 and node.has("barcodes", "shape"):
        return plain(node, _CELL_RANGER)
    for depth in range(1, min(3, len(path))):
        base, name = Node(base.handle.parent, node.options), "/".join(path[-depth:])
        place = name.partition("/")[0]
        if base.has("obs", "var") and (frames := frames_of(name)):
            return tuple(map(partial(frame, base), frames, shape))
        is_loom = place in ("matrix", "layers") and (base.has("row_attrs") or base.has("col_attrs"))
        if len(shape) == 2 and (is_loom or name in BIOM_COPIES):
            return plain(base, _LOOM if is_loom else _BIOM)
    return tuple(map(Labels, shape))


def _path(base: Node, key: str) -> str:
    return f"{base.handle.name}/{key}".lstrip("/")


def _first(base: Node, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if base.child(key).handle is not None), None)


def _names(base: Node, keys: tuple[str, ...], size: int, convention: Any) -> Array | None:
    key = _first(base, keys)
    return None if key is None else _text(base.vector(key, size), convention)


def _text(items: Array, convention: Any) -> Array:
    """Loom's strings are ASCII, with XML's entities for the rest."""
    return as_text(map(html.unescape, as_text(items)) if convention is _LOOM else items)


def _table(
    base: Node, names: tuple[str, ...], members: tuple[str, ...], size: int, convention: Any
) -> Table:
    table, paths = Table({}, []), []
    for member in members:
        if (node := base.child(member)).handle is not None:
            paths += [f"{member}/{key}" for key in node.handle] if node.is_group else [member]
    for path in paths:
        dataset, key = base.child(path).handle, path.rpartition("/")[2]
        if path == _first(base, names) or key == "_all_tag_keys":  # a list of the other members
            continue
        if getattr(dataset, "shape", None) != (size,) or dataset.dtype.kind not in "biufSO":
            table.left_out.append(_path(base, path))
            continue
        column = base.vector(path, size)
        if convention is _CELL_RANGER and "features/gene_id" not in paths:  # else ids are probes'
            key = _CELL_RANGER_KEYS.get(key, key)
        table.columns[key] = _text(column, convention) if column.dtype.kind in "SO" else column
    return table
