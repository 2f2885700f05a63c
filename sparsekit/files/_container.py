"""What every kind of file offers: named matrices that can be described and read."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ._errors import reading
from ._labels import Labels

ROOT = "/"
"""The name of a matrix that has none: the only one in its file, or the root of an HDF5 file."""


@dataclass(frozen=True)
class MatrixInfo:
    """What a file says about one matrix, before any entry is read.

    Attributes
    ----------
    layout : str
        The file convention, such as ``"binsparse"``, ``"anndata"`` or ``"matrix-market"``.
    format : str
        ``"csr"``, ``"csc"``, ``"coo"``, ``"bsr"``, ``"dia"`` or ``"dense"``, as stored.
    shape : tuple of int
    dtype : numpy.dtype
    stored : int
        The number of values in the file. A symmetric file stores about half of the entries.
    metadata : dict
        What was given to `save` or `writer` as ``metadata``.

    Examples
    --------
    >>> import tempfile, scipy.sparse as sp, sparsekit as sk
    >>> path = tempfile.mkdtemp() + "/model.h5"
    >>> sk.save(path, sp.eye_array(3, format="csr"), "K", metadata={"unit": "N/m"})
    >>> info = sk.list_matrices(path)["K"]
    >>> info.shape, info.stored, info.metadata
    ((3, 3), 3, {'unit': 'N/m'})
    """

    layout: str
    format: str
    shape: tuple[int, ...]
    dtype: np.dtype
    stored: int
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ReadOptions:
    """The caller's answers to what a file may leave open; `load` documents them."""

    orientation: Literal["csr", "csc"] | None = None
    shape: tuple[int, int] | None = None
    decimal: Literal[".", ","] | None = None
    follow_external: bool = False
    header: bool | None = None
    index: bool | None = None

    def __post_init__(self) -> None:
        if self.orientation not in (None, "csr", "csc"):
            raise ValueError(f"orientation is {self.orientation!r}; expected 'csr' or 'csc'")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal is {self.decimal!r}; expected '.' or ','")
        for key in ("header", "index"):  # in pandas, 0 would mean the opposite of False
            if not isinstance(value := getattr(self, key), bool | None):
                raise TypeError(f"{key} is {value!r}; expected True, False or None")


class Container(ABC):
    """An open file. A kind of file implements `_describe`, `_read` and perhaps `_survey`.

    Those raise what their libraries raise. `contents`, `describe` and `read` translate it.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options, self.label = path, options, str(path)

    def contents(self) -> dict[str, bool]:
        """The name of every matrix and vector, and whether it is sparse."""
        return {name: kind for name, kind in self._members.items() if isinstance(kind, bool)}

    def unreadable(self) -> dict[str, str]:
        """Whatever else may be the file's matrix, and why it cannot be read."""
        return {name: kind for name, kind in self._members.items() if isinstance(kind, str)}

    def describe(self, name: str) -> MatrixInfo:
        """Read the header of `name`."""
        with reading(self.label_of(name)):
            return self._describe(name)

    def read(self, name: str) -> Any:
        """Read `name` into a validated format class, or a NumPy array if it is dense."""
        with reading(self.label_of(name)):
            return self._read(name)

    @cached_property
    def _members(self) -> dict[str, bool | str]:
        with reading(self.label):
            return self._survey()

    def _survey(self) -> dict[str, bool | str]:
        """Both `contents` and `unreadable`. By default, one matrix."""
        return {ROOT: self._describe(ROOT).format != "dense"}

    @abstractmethod
    def _describe(self, name: str) -> MatrixInfo: ...

    @abstractmethod
    def _read(self, name: str) -> Any: ...

    def streamable(self, name: str) -> Any:  # noqa: B027
        """The stored arrays of `name`, if it is dense or a whole CSR or CSC matrix, in HDF5."""

    def labels(self, name: str) -> tuple[Labels, ...]:
        """Those of each axis of `name`."""
        return tuple(map(Labels, self.describe(name).shape))

    def companions(self, name: str, rows: Any = None, columns: Any = None) -> dict[str, Any]:
        """If `name` is AnnData's `X`, the other elements that can go with it, or with a part."""
        return {}

    def besides(self, name: str, kept: Collection[str]) -> list[str]:
        """What the file holds besides `name`, and the `kept` labels and companions."""
        return [key for key in self._members if key != name]

    def close(self) -> None:  # noqa: B027 (most containers hold nothing open)
        """Release the file."""

    def holds(self, name: str) -> bool:
        return name in self.contents()

    def main(self) -> str | None:
        """The matrix that the file's convention makes the main one."""
        return None

    def candidates(self) -> list[str]:
        """The names that a caller who gives none may mean: right-hand sides do not compete."""
        contents = self.contents()
        matrices = [name for name, sparse in contents.items() if sparse]
        if contents.get(ROOT) is False and not (matrices and are_vectors(self.describe(ROOT))):
            return [ROOT, *matrices]
        return matrices or [*self.unreadable(), *contents]

    def footprint(self, name: str) -> set[tuple[Path, int | None]]:
        """The files that `name` is read from, behind any links, with the address of each part."""
        return {(self.path.resolve(), None)}

    def holds_only(self, name: str) -> bool:
        """Whether the file is known to have nothing besides `name`, not even a comment."""
        return False

    def label_of(self, name: str) -> str:
        return self.label if name == ROOT else f"{self.label}, {name!r}"


class LoadedFile(Container):
    """A file that is read whole before anything is known of it."""

    layout: str

    @abstractmethod
    def load(self) -> Iterator[tuple[str, Any]]:
        """Each name, with its validated matrix or else the reason why it cannot be read."""

    def _survey(self) -> dict[str, bool | str]:
        return {
            k: v if isinstance(v, str) else hasattr(v, "format") for k, v in self._found.items()
        }

    def _describe(self, name: str) -> MatrixInfo:
        matrix = self._found[name]
        format = getattr(matrix, "format", "dense")
        return MatrixInfo(self.layout, format, matrix.shape, matrix.dtype, matrix.size)

    def _read(self, name: str) -> Any:
        return self._found[name]

    @cached_property
    def _found(self) -> dict[str, Any]:
        return dict(self.load())


def are_vectors(info: MatrixInfo) -> bool:
    """Whether this has the form of right-hand sides or solutions, rather than of a matrix."""
    rows, columns = (*info.shape, 1)[:2]
    return info.format == "dense" and (columns == 1 or columns < rows)


def normal_name(name: str) -> str:
    """`name` without leading, trailing or doubled slashes."""
    if not isinstance(name, str):
        raise TypeError(f"name is {type(name).__name__}; expected a string such as 'layers/counts'")
    if "\0" in name:
        raise ValueError(f"name is {name!r}; expected no null character, at which HDF5 cuts it")
    return "/".join(part for part in name.split("/") if part not in ("", ".")) or ROOT
