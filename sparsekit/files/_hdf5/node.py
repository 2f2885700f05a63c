"""A group or dataset, from which others are reached without being led to another file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from ..._core.memory import require_memory
from .._container import ReadOptions
from .._record import MOST_ITEMS, Record
from .arrays import StoredArray, check_filters, is_external, logical_dtype

_REMEDY = "pass follow_external=True (--follow-external) if you trust the file"
_BYTES_PER_LABEL = 200  # as bytes, as Python's string and as NumPy's
_MOST_SOFT_LINKS = 16  # HDF5's own limit
_LONGEST_ATTRIBUTE = 65_000  # in a group of HDF5's oldest format, which is h5py's default


@dataclass(frozen=True)
class Node:
    handle: Any
    options: ReadOptions = ReadOptions()  # noqa: RUF009 (it is frozen)

    @property
    def is_group(self) -> bool:
        return isinstance(self.handle, h5py.Group)

    def has(self, *members: str) -> bool:
        """Whether each of `members` is linked from here; the links are not followed."""
        return self.is_group and all(self.handle.id.links.exists(key.encode()) for key in members)

    def has_attribute(self, key: str) -> bool:
        return key in self.handle.attrs

    def attribute(self, key: str) -> Any:
        return self.handle.attrs.get(key)

    def text(self, key: str) -> str | None:
        """A string attribute, be it bytes or text, a scalar or an array of one."""
        value = self.attribute(key)
        value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        value = value.decode(errors="replace") if isinstance(value, bytes) else value
        return value if isinstance(value, str) else None

    @property
    def encoding(self) -> tuple[str | None, str | None]:
        """AnnData's type and version of this element."""
        return self.text("encoding-type"), self.text("encoding-version")

    @property
    def record(self) -> Record:
        """The attributes, and the short datasets of a group."""
        return Record([*self.handle.attrs, *(self.handle if self.is_group else ())], self._recorded)

    def _recorded(self, key: str) -> Any:
        if self.has_attribute(key):
            return self.attribute(key)
        if self.child(key).is_group:
            return None
        dataset = self.dataset(key)
        short = (dataset.size or 0) <= MOST_ITEMS and dataset.dtype.itemsize < _LONGEST_ATTRIBUTE
        return dataset[()] if short and dataset.size else None

    def child(self, path: str) -> "Node":
        """The node at `path`, whose handle is None if nothing is there.

        This goes link by link, because a soft link may pass through an external one.
        """
        handle, parts, soft_links = self.handle, path.split("/"), 0
        while parts and handle is not None:
            if (part := parts.pop(0)) in ("", "."):
                continue
            link = handle.get(part, getlink=True) if isinstance(handle, h5py.Group) else None
            if isinstance(link, h5py.SoftLink):
                if (soft_links := soft_links + 1) > _MOST_SOFT_LINKS:
                    raise ValueError(f"the soft links from {path!r} form a loop")
                handle = handle.file["/"] if link.path.startswith("/") else handle
                parts[:0] = link.path.split("/")
            elif isinstance(link, h5py.ExternalLink):
                far = f"{part!r} is a link to another file, {link.filename!r}"
                if not self.options.follow_external:
                    raise ValueError(f"{far}; {_REMEDY}")
                if (handle := handle.get(part)) is None:
                    raise ValueError(f"{far}, which cannot be opened or lacks {link.path!r}")
            else:
                handle = link and handle[part]
        return Node(handle, self.options)

    def children(self) -> Iterator[tuple[str, "Node | str"]]:
        """Each member, or why it is not followed. Soft links are only second names."""
        for key in self.handle if self.is_group else ():
            if not isinstance(key, str):
                yield repr(key), "its name is not UTF-8; rename it"
            elif not isinstance(link := self.handle.get(key, getlink=True), h5py.SoftLink):
                follows = self.options.follow_external or isinstance(link, h5py.HardLink)
                yield key, self.child(key) if follows else f"this links to another file; {_REMEDY}"

    def dataset(self, key: str = ".") -> Any:
        dataset = self.child(key).handle
        if not isinstance(dataset, h5py.Dataset):
            raise ValueError(f"there is no dataset {key!r}, which this layout requires")
        if is_external(dataset) and not self.options.follow_external:
            raise ValueError(f"{dataset.name!r} keeps its values in other files; {_REMEDY}")
        return dataset

    def vector(self, key: str, size: int) -> Any:
        """The content of a dataset that has an item for each of `size` rows or columns."""
        dataset = self.dataset(key)
        if dataset.shape != (size,):
            raise ValueError(
                f"{dataset.name!r} has shape {dataset.shape}; expected {size:,} labels"
            )
        check_filters(dataset)
        require_memory(size * (_BYTES_PER_LABEL + 5 * dataset.dtype.itemsize), repr(dataset.name))
        return dataset[()]

    def array(self, key: str, dtype: np.dtype | None = None) -> StoredArray:
        if (dataset := self.dataset(key)).ndim != 1:
            raise ValueError(f"{dataset.name!r} has shape {dataset.shape}; expected one dimension")
        return StoredArray(dataset, logical_dtype(dataset.dtype) if dtype is None else dtype)


def set_text(handle: Any, key: str, text: str) -> None:
    """Write a string of fixed length, which HDF5 checksums; one of variable length it does not."""
    encoded = text.encode()
    try:
        handle.attrs.create(key, encoded, dtype=h5py.string_dtype(length=len(encoded)))
    except OSError as error:
        if len(encoded) < _LONGEST_ATTRIBUTE:
            raise
        raise ValueError(
            f"metadata takes {len(encoded):,} bytes, more than the existing group {handle.name!r} "
            "can hold; save under a new name"
        ) from error


def is_anndata(file: Any) -> bool:
    """Before AnnData 0.8, the root had no attributes."""
    root = Node(file)
    return root.has("obs", "var") or root.encoding[0] == "anndata"
