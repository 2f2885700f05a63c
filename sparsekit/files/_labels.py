"""The names of a matrix's rows or columns, and what else is known of each, read when needed."""

import warnings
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

    @property
    def identify(self) -> bool:
        """Whether each item has a name of its own."""
        return self.names is not None and self.are_named and len({*self.names}) == self.size

    def select(self, positions: Positions, size: int) -> "Labels":
        def table() -> Table:
            whole = self.read_table()
            return whole._replace(
                columns={k: _take(v, positions) for k, v in whole.columns.items()}
            )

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

    def check_order(self, argument: str, given: Any) -> None:
        """Refuse a pandas object with these names in another order: it is read by position."""
        if not hasattr(given, "iloc") or len(given) != self.size or self.names is None:
            return
        if given.index.inferred_type == "string":
            names = as_text(given.index)
            if (names != self.names).any() and (np.sort(names) == np.sort(self.names)).all():
                raise ValueError(
                    f"{argument} has the matrix's labels in another order; expected the same. Take "
                    ".loc[A.row_labels] or .loc[A.column_labels] of it first"
                )


def is_frame(given: Any) -> bool:
    return hasattr(given, "iloc") and given.ndim == 2


def is_numbering(names: Array) -> bool:
    return all(name == str(number) for number, name in enumerate(names))


def joined(given: Labels, own: Labels, frame: str) -> list[str]:
    """What a matrix loses of its labels if it takes a file's `own`. Other items' are refused."""

    def refusal(what: str) -> ValueError:
        return ValueError(
            f"the matrix's {what} from the file's {frame!r}; expected the same, in the same order. "
            "Select them by name, or write a new file"
        )

    if given.names is None:
        return []
    lost = []
    if own.names is None or not np.array_equal(given.names, own.names):
        # Mere numbers say nothing against real names, but much against what a selection left.
        named = [each.names for each in (given, own) if each.are_named and each.names is not None]
        if len(named) == 2 or any(np.char.isdigit(names).all() for names in named):
            raise refusal("labels differ")
        lost += ["the labels"] * given.are_named
    if not (table := given.read_table()).columns and not table.left_out:
        return lost
    columns, unread, _ = own.read_table()
    others = [k for k, column in table.columns.items() if not _are_equal(column, columns.get(k))]
    for key in others:
        if key in columns and not (given.identify and own.identify):
            raise refusal(f"labels do not tell its items apart, and its column {key!r} differs")
    return [
        *lost,
        *(f"{frame}/{k}" for k in others),
        *(k for k in table.left_out if k not in unread),
    ]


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
        if names() is None and any(part.are_named for part in parts):
            left_out.append("the labels (which only some of the files have)")
        titles = {table.title for table in tables}
        title = titles.pop() if len(titles) == 1 else "_index"
        if not (keys := [key for table in tables for key in table.columns]):
            return Table({}, left_out, title)
        if not find_spec("anndata"):
            return Table({}, [*left_out, *map(needs_anndata, keys)], title)
        sizes = [part.size for part in parts]
        columns = {
            key: _stacked_column([table.columns.get(key) for table in tables], sizes)
            for key in dict.fromkeys(keys)
        }
        return Table(columns, left_out, title)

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


def _take(column: Any, positions: Positions) -> Any:
    """Without the categories that nothing is left in, at which scanpy's tests of groups fail."""
    taken = column[positions]
    return taken.remove_unused_categories() if hasattr(taken, "categories") else taken


def _stacked_column(columns: list[Any], sizes: list[int]) -> Any:
    """In a type that changes no value, and in which those of a column of None are missing."""
    pandas = require("pandas")
    found = [pandas.Series(column) for column in columns if column is not None]
    kinds = {each.cat.categories.dtype if each.dtype == "category" else None for each in found}
    if len(kinds) == 1 and None not in kinds and any(x.dtype != found[0].dtype for x in found):
        found = [pandas.Series(pandas.api.types.union_categoricals(found, ignore_order=True))]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of empty parts' types
        whole = pandas.concat(found)
    is_given = np.repeat([column is not None for column in columns], sizes)
    if whole.dtype.kind in "biu" and not is_given.all():
        whole = whole.convert_dtypes()
    elif whole.dtype == object:  # AnnData cannot hold a mixture
        whole = whole.map(str, na_action="ignore").astype(object)
    whole = whole.set_axis(np.flatnonzero(is_given)).reindex(range(len(is_given)))
    # Only as categories can text be missing in every version of AnnData.
    return (whole.astype("category") if whole.dtype.kind == "O" and whole.hasnans else whole).values


def _are_equal(column: Any, other: Any) -> bool:
    """As numbers or else as text, where one NaN is like another."""
    if other is None:
        return False
    a, b = np.asarray(column), np.asarray(other)
    if a.dtype.kind in "biufc" and b.dtype.kind in "biufc":
        return np.array_equal(a, b, equal_nan=True)
    return np.array_equal(a.astype(str), b.astype(str))
