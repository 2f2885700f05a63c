"""The names of a matrix's rows or columns, and what else is known of each, read when needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from .._core.extras import require
from ._assemble import Array, Positions


class Table(NamedTuple):
    """`columns` are NumPy's arrays or pandas'. `title` is that of the names."""

    columns: dict[str, Any]
    left_out: list[str]
    title: str = "_index"


@dataclass(frozen=True, eq=False)
class Labels:
    """Those of one axis, from the members of a file that `origin` names."""

    size: int
    read_names: Callable[[], Array | None] = lambda: None
    read_table: Callable[[], Table] = lambda: Table({}, [])
    origin: tuple[str, ...] = ()
    are_samples: bool = False
    """Whether a format that keeps its cells or samples in columns says that these are they."""

    @cached_property
    def names(self) -> Array | None:
        if (names := self.read_names()) is not None:
            names.flags.writeable = False
        return names

    @property
    def are_named(self) -> bool:
        """AnnData numbers whatever has no name."""
        return self.names is not None and not is_numbering(self.names)

    def select(self, positions: Positions, size: int) -> "Labels":
        def table() -> Table:
            whole = self.read_table()
            return whole._replace(columns={k: v[positions] for k, v in whole.columns.items()})

        def names() -> Array | None:
            return None if self.names is None else self.names[positions]

        return Labels(size, names, table, self.origin, self.are_samples)

    def find(self, wanted: Array, axis: str) -> Array:
        """The position of each name."""
        if self.names is None:
            raise IndexError(f"the {axis}s have no labels; expected positions or a mask")
        order = np.argsort(self.names)
        first, last = (np.searchsorted(self.names, wanted, s, order) for s in ("left", "right"))
        for at in np.flatnonzero(last - first != 1)[:1]:
            raise IndexError(
                f"{last[at] - first[at]} {axis}s are labelled {str(wanted[at])!r}; expected one"
            )
        return order[first]


def is_numbering(names: Array) -> bool:
    return all(name == str(number) for number, name in enumerate(names))


def as_text(items: Any) -> Array:
    """The strings that a file has for these."""
    return np.array([item.decode() if isinstance(item, bytes) else item for item in items], str)


def stacked(parts: Sequence[Labels]) -> Labels:
    """One after another. A column that only some have is missing for the rest."""

    def names() -> Array | None:
        found = [part.names for part in parts if part.names is not None]
        return np.concatenate(found) if len(found) == len(parts) else None

    def table() -> Table:
        tables = [part.read_table() for part in parts]
        left_out = [name for table in tables for name in table.left_out]
        if not (keys := [key for table in tables for key in table.columns]):
            return Table({}, left_out, tables[0].title)
        if not find_spec("anndata"):
            return Table({}, [*left_out, *map(needs_anndata, keys)], tables[0].title)
        anndata, pandas = require("anndata"), require("pandas")
        frames = (
            pandas.DataFrame(table.columns, [f"{k}-{row}" for row in range(part.size)])
            for k, (table, part) in enumerate(zip(tables, parts, strict=True))
        )
        whole = anndata.concat([anndata.AnnData(obs=frame) for frame in frames], join="outer")
        whole.strings_to_categoricals()  # which alone can be missing
        return Table(columns_of(whole.obs), left_out, tables[0].title)

    size, are_samples = sum(part.size for part in parts), any(part.are_samples for part in parts)
    return Labels(size, names, table, are_samples=are_samples)


def shared(parts: Sequence[Labels]) -> Labels:
    """Of items that have the same names in each part. A column stays if they agree on it."""

    def table() -> Table:
        first, *others = tables = [part.read_table() for part in parts]
        columns = {
            key: column
            for key, column in first.columns.items()
            if all(_are_equal(column, other.columns.get(key)) for other in others)
        }
        lost = (key for table in tables for key in table.columns if key not in columns)
        left_out = [name for table in tables for name in table.left_out]
        left_out += [f"{key} (on which the files differ)" for key in lost]
        return Table(columns, left_out, first.title)

    are_samples = any(part.are_samples for part in parts)
    return Labels(parts[0].size, lambda: parts[0].names, table, are_samples=are_samples)


def columns_of(frame: Any) -> dict[str, Any]:
    return {key: series.values for key, series in frame.items()}


def needs_anndata(name: str) -> str:
    return f"{name} (which takes 'pip install anndata')"


def _are_equal(column: Any, other: Any) -> bool:
    """As text, in which one NaN is like another."""
    return other is not None and [*map(str, column)] == [*map(str, other)]
