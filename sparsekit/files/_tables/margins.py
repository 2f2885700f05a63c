"""Telling the values from what surrounds them: headings, labels and columns of indices."""

import re
from collections import Counter
from itertools import pairwise

import numpy as np

from .._assemble import Array
from .._text import excerpt, is_comment
from .cells import Row
from .numerals import NUMBER_LIKE, is_number

_HEADER_REMEDY = "say whether it is a heading, with header=True or False (--header, --no-header)"
_FRACTION = re.compile(r"\.\d|\d,\d")
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(total[es]?|sum(me|m?a)?|somm[ae]|gesamt|mean|average):?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d")
_INDEX_TITLES = {"", "idx", "index", "unnamed: 0"}


def split_off_heading(rows: list[Row], header: bool | None) -> tuple[Row | None, list[Row]]:
    """The last of any titles, and the rows from the first that has a number where most do."""
    sample = (place for row in rows[-200:] for place in enumerate(row.cells[:200]))
    numeric = Counter(at for at, cell in sample if is_number(cell)) or {0: 0}
    lead = min(at for at, count in numeric.items() if 2 * count >= max(numeric.values()))
    starts = (at for at, row in enumerate(rows) if NUMBER_LIKE.match(row.cell(lead)))
    first = 0 if header is False and rows else next((at for at in starts if at or not header), None)
    if first is None:
        raise ValueError("no line has a number; expected a matrix file, or a table of numbers")
    # Rows between the column's title and its first number lack a value, and are no titles.
    titled = next((at for at in range(first)[::-1] if rows[at].cell(lead)), -1)
    if len(rows[titled].cells) == len(rows[first].cells) if titled >= 0 else rows[0].cells == [""]:
        first = titled + 1
    if not first:
        if header is None:
            _check_first_row(rows)
        return None, rows
    for row, below in pairwise(rows[bool(header) : first + 1]):
        text, is_last = " ".join(row.cells), below is rows[first] and row.line + 1 == below.line
        if row.cells == ["", *map(str, range(len(row.cells) - 1))]:
            continue  # as pandas writes it over an index
        has_value = len(row.cells) == len(below.cells) and any(map(is_number, row.cells))
        is_digits = re.search(r"\d", text) and not any(map(str.isalpha, text))
        mistyped = is_last and (is_digits or has_value or _FRACTION.search(text))
        if mistyped or all(map(is_number, row.cells)):
            raise ValueError(
                f"line {row.line} is {excerpt(text)}, which may be a heading or a mistyped row; "
                "correct it, start it with #, or pass header=True (--header) if it is the first"
            )
    return rows[first - 1], rows[first:]


def _check_first_row(rows: list[Row]) -> None:
    """pandas titles columns 0, 1, ..., and many programs put the size above an array."""
    (line, cells), rest = rows[0], rows[1:]
    if not (rest and all(cell.isdecimal() and len(cell) < 20 for cell in cells)):
        return
    numbers = [*map(int, cells)]
    whole = [{_is_whole(row.cell(at)) for row in rest[:200]} for at in range(len(cells))]
    counting = numbers == [*range(numbers[0], numbers[0] + len(cells))]
    over_floats = len(rest) > 1 and whole == [{False}] * len(cells)
    # pandas spells a whole column one way, so one such as 1.5 over 2 was typed.
    by_pandas = counting and not numbers[0] and {False, True} not in whole
    titles = len(cells) > 1 and over_floats and numbers == sorted({*numbers})  # years, or cases
    sizes = over_floats and numbers in ([len(rest)], [len(rest), len(rest[0].cells)])
    if sizes or by_pandas or titles:
        raise ValueError(
            f"line {line} holds {excerpt(' '.join(cells))}, which may be values, a size, or titles "
            f"such as the column numbers that pandas writes; {_HEADER_REMEDY}"
        )


def value_columns(rows: list[Row], *, titled: bool) -> list[int]:
    """The columns that are neither empty nor, under a heading, labels. Each must be full."""
    filled = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell})
    if not filled:
        raise ValueError("every cell is empty; expected numbers")
    columns = [at for at in filled if not (titled and _are_labels(rows, at))] or filled
    needed = columns if titled or len(rows) > 1 else range(filled[0], filled[-1])
    for row in rows:
        gap = next((at + 1 for at in needed if not row.cell(at)), None)
        is_remark = gap and any(row.cells) and not any(map(NUMBER_LIKE.match, row.cells))
        if is_remark or (columns != filled and _TOTAL.fullmatch(row.cell(filled[0]))):
            raise ValueError(
                f"line {row.line} holds {excerpt(' '.join(row.cells))}; expected numbers, and no "
                "total or remark. Remove the line, or start it with #"
            )
        if gap:
            raise ValueError(f"line {row.line} has nothing in column {gap}; expected a number")
    return columns


def check_no_gap(rows: list[Row], lines: list[str], separator: str) -> None:
    """A row of missing values is saved as its separators, which a lone column has none of."""
    is_lone = sum(map(bool, rows[-1].cells)) == 1
    empty = re.compile(rf'[ "]*{re.escape(separator)}[\s",;|]*')
    # A comment shows that the space was typed. Python's `csv` on Windows leaves one everywhere.
    gaps = {
        above.line + 1: sum(is_lone or bool(empty.fullmatch(line)) for line in between)
        for above, below in pairwise(rows if is_lone or separator != " " else [])
        if not any(map(is_comment, between := lines[above.line : below.line - 1]))
    }
    spacing = min(gaps.values()) if len(gaps) > 1 else 0
    for line in (line for line, gap in gaps.items() if gap > spacing):
        raise ValueError(
            f"line {line} is empty, and may be a row of missing values; fill it in, remove it, or "
            "start it with #"
        )


def _are_labels(rows: list[Row], at: int) -> bool:
    """Words or dates, and never a number. Such as 2.5 kN or $3 are bad numbers."""
    cells = [cell for row in rows if (cell := row.cell(at))]
    # Further right, dates may be what a spreadsheet has made of numbers.
    if all(cell.lower() in ("true", "false") or (_DATE.match(cell) and not at) for cell in cells):
        return True
    words = (cell for cell in cells if not (NUMBER_LIKE.match(cell) or _FRACTION.search(cell)))
    return not any(map(is_number, cells)) and any(any(map(str.isalpha, word)) for word in words)


def without_index(table: Array, first: Row, titles: list[str] | None, index: bool | None) -> Array:
    """`table` without its row numbers, if it is known to have them. `first` is its first row."""
    if index is False or table.shape[1] < 2:
        return table
    # One that starts 1.0 with no heading is values: `write_table` relies on that.
    spelt_whole = [bool(titles) or not cell.endswith(".0") for cell in first.cells]
    whole = [spelt and _are_indices(table[:, at]) for at, spelt in enumerate(spelt_whole)]
    counting = [is_whole and _counts_rows(table[:, at]) for at, is_whole in enumerate(whole)]
    in_order = counting[0] and (np.diff(table[:, 0]) == 1).all()
    if titles and titles[0].lower() in _INDEX_TITLES and in_order:
        index = index if len(whole) > 2 and any(whole[1:]) else None  # it may mean a further column
        return without_index(table[:, 1:], Row(first.line, first.cells[1:]), titles[1:], index)
    if index:
        at = int(np.argmax(counting if any(counting) else whole))
        numbers, order = np.unique(table[:, at], return_index=True)
        if len(numbers) < len(table) or not _are_indices(numbers):
            raise ValueError("index is True; expected a column of distinct row numbers")
        return np.delete(table, at, axis=1)[order]
    if len(table) < 2 and not (titles and counting[0]):
        return table
    has_fractions = (table != table.round()).any()
    pairs = table[:, :2]
    could_be_entries = len(table) > 4 or has_fractions or pairs.real.max() <= len(table)
    if len(whole) in (3, 4) and all(whole[:2]) and could_be_entries and _mostly_distinct(pairs):
        raise ValueError(
            f"line {first.line} is {excerpt(' '.join(first.cells))}, which may be the row, column "
            "and value of a sparse matrix. If so, start the file with the banner '%%MatrixMarket "
            "matrix coordinate real general' and a line 'rows columns entries'. For a table, pass "
            "index=False (--no-index), or True (--index) if it has row numbers"
        )
    for at in np.flatnonzero(whole).tolist():
        counts = np.unique(table[:, at], return_counts=True)[1]
        even = titles and counts.min() == counts.max() < len(table)  # a node, once for each axis
        numbered = _is_whole(first.cells[at]) and (even or 2 * len(counts) > len(table))
        if at:  # a later column needs more signs than the first
            numbered = titles and (counting[at] or (numbered and has_fractions and len(table) > 2))
        if (numbered and (titles or has_fractions)) or (counting[0] and not at):
            raise ValueError(
                f"line {first.line} starts a column with {excerpt(first.cells[at])}, which may be "
                "values or row numbers; say which with index=False or True (--no-index, --index)"
            )
    return table


def _are_indices(column: Array) -> bool:
    return bool((np.isfinite(column) & (column == abs(column.real).round())).all())


def _counts_rows(column: Array) -> bool:
    """Whether this is 0 to n - 1 or 1 to n, in any order."""
    ordered = np.sort(column.real)
    return bool(ordered[0] <= 1 and (np.diff(ordered) == 1).all())


def _mostly_distinct(rows: Array) -> bool:
    return 2 * len(np.unique(rows.real, axis=0)) > len(rows)


def _is_whole(cell: str) -> bool:
    return cell.lstrip("+-").isdecimal()
