"""An HDF5 file, or one group of it, as a container."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py

from .._container import ROOT, Container, MatrixInfo, ReadOptions
from .._errors import FileFormatError, reading
from .._labels import Labels
from . import frames, layouts
from .labels import labels_of
from .node import Node, is_anndata
from .stored import Stored

_MATLAB_INTERNALS = ("#refs#", "#subsystem#")


class Hdf5File(Container):
    def __init__(self, source: Any, options: ReadOptions) -> None:
        self._owned = isinstance(source, Path)
        # Reads are long and sequential, so a chunk cache would only cost a copy and its memory.
        root = h5py.File(source, "r", rdcc_nbytes=0) if self._owned else source
        if not isinstance(root, h5py.Group | h5py.Dataset):
            raise TypeError(f"path is {type(root).__name__}; expected a path or an h5py group")
        if not root.id.valid:
            raise ValueError("path is an h5py object whose file is closed; expected it to be open")
        super().__init__(Path(root.file.filename), options)
        self.label, self._root = f"{self.path}:{root.name}".removesuffix(":/"), Node(root, options)

    def close(self) -> None:
        if self._owned:
            self._root.handle.close()

    def main(self) -> str | None:
        root = self._root
        if root.has("X") and is_anndata(root.handle):
            return "X"
        if root.has("matrix") and (root.has("row_attrs") or root.has("col_attrs")):  # Loom
            return "matrix"
        if root.has("observation", "sample") and root.has_attribute("format-version"):
            return next(iter(layouts.BIOM_COPIES))  # two copies of one table
        return None

    def footprint(self, name: str) -> set[tuple[Path, int | None]]:
        node = self._root.child(name)
        parts = filter(None, (node.child(key).handle for key in (".", *layouts.parts(node))))
        return {(Path(at.file.filename).resolve(), h5py.h5o.get_info(at.id).addr) for at in parts}

    def holds(self, name: str) -> bool:
        node = self._root.child(name)
        if node.handle is None or layouts.recognise(node) is None:
            return False
        if reason := layouts.obstacle(Node(node.handle.parent, self.options)):
            raise ValueError(reason)
        return True

    def _describe(self, name: str) -> MatrixInfo:
        return self._stored(name).info

    def _read(self, name: str) -> Any:
        return self._stored(name).read()

    def streamable(self, name: str) -> Stored | None:
        with reading(self.label_of(name)):
            return stored if (stored := self._stored(name)).streamable else None

    def labels(self, name: str) -> tuple[Labels, ...]:
        return labels_of(self._root.child(name), self.describe(name).shape, self.label_of(name))

    def companions(self, name: str, rows: Any = None, columns: Any = None) -> dict[str, Any]:
        found, picked = {}, {"obs": rows, "var": columns}
        for key, node in frames.companions(self._root).items() if name == "X" else ():
            axes = ("obs",) if key == "raw" else frames.frames_of(key)
            if all(picked[axis] is None for axis in filter(None, axes)):
                found[key] = node.handle
            elif axes[1:] == (None,) and not node.is_group and layouts.recognise(node):
                with suppress(FileFormatError, MemoryError):  # it is then named as left out
                    found[key] = self.read(key)[picked[str(axes[0])]]
        return found

    def besides(self, name: str, kept: Collection[str]) -> list[str]:
        parts = (f"{name}/{key}".lstrip("/") for key in layouts.parts(self._root.child(name)))
        used = {*kept, *parts} | ({name} if not self._root.child(name).is_group else set())

        def others(node: Node, prefix: str) -> Iterator[str]:
            for key, child in node.children():
                if (path := prefix + key) in used or key in _MATLAB_INTERNALS:
                    continue
                if isinstance(child, str) or not child.is_group:
                    yield path
                elif any(each.startswith(f"{path}/") for each in used):
                    yield from others(child, f"{path}/")
                elif len(child.handle):
                    yield path

        return list(others(self._root, ""))

    def _stored(self, name: str) -> Stored:
        node = self._root.child(name)
        if (translate := layouts.recognise(node)) is None:
            raise ValueError("this is not a matrix in any layout that sparsekit knows")
        return translate(node)

    def _survey(self) -> dict[str, bool | str]:
        found: dict[str, bool | str] = {}
        seen = set()
        pending: list[tuple[str, Node | str]] = [("", self._root)]
        while pending:
            name, node = pending.pop()
            if isinstance(node, str) or layouts.obstacle(node):
                found[name or ROOT] = node if isinstance(node, str) else str(layouts.obstacle(node))
            elif node.handle.id not in seen:  # a second name for an object may close a cycle
                seen.add(node.handle.id)
                if layouts.recognise(node):
                    found[name or ROOT] = layouts.is_sparse(node)
                hidden = (*_MATLAB_INTERNALS, *layouts.parts(node))
                members = (member for member in node.children() if member[0] not in hidden)
                pending += [(f"{name}/{key}".lstrip("/"), child) for key, child in members]
        if self._root.has("obs", "var") and not self._root.has("X"):
            found["X"] = "the file has none"
        return dict(sorted(found.items()))
