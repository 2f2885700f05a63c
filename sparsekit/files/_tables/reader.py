"""A table as a container of one dense matrix. docs/reference/files.md states the rules."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ..._core.memory import require_memory
from .._assemble import Array
from .._container import ROOT, LoadedFile, ReadOptions
from .._matrix_market.header import BANNER
from .._text import check_ending, excerpt, open_text
from .cells import Row, split_rows
from .margins import check_no_gap, split_off_heading, value_columns, without_index
from .numerals import find_decimal_mark, parse_cell

_SAMPLE_LINES = 500
_SIZE_REMEDY = "save it as .npy or HDF5"
_Table = tuple[Array, Row, list[str] | None, str]  # values, their first row, titles, separator


class TableFile(LoadedFile):
    layout = "text"

    def load(self) -> Iterator[tuple[str, Array]]:
        lines: list[str] = []
        with open_text(self.path) as stream:
            while more := stream.readlines(1 << 22):
                lines += more
                require_memory(len(lines) * (64 + 8 * len(more[0])), "the table", _SIZE_REMEDY)
        check_ending("".join(lines[-50:]))
        if re.match(r"\s*+\[[\s\[]*+[-+.(\d]", "".join(lines[:3])):
            values = _printed_list("".join(lines))
        else:
            table = _parse_quickly(lines, self.options) or _parse(lines, self.options)
            values = without_index(*table[:3], self.options.index)
        yield ROOT, values.ravel() if 1 in values.shape else values


def _printed_list(text: str) -> Array:
    require_memory(200 * len(text), "a list in this form", _SIZE_REMEDY)
    separator, text = "," if "," in text else None, text.strip().rstrip(";")
    rows = re.split(r"\]\s*+,?\s*+\[|;", text.strip("[];, \t\n"))
    # In MATLAB a line is a row. NumPy wraps a vector, and may pad a complex number inside.
    first, *others = [len(line.split()) for line in rows[0].splitlines() if line.strip()] or [0]
    is_clear = separator or not ((first > 1 and {*others} == {first}) or "j" in text)
    with suppress(ValueError):
        if is_clear and text.endswith("]") and text.count("[") == text.count("]"):
            cells = (map(str.strip, row.split(separator)) for row in rows)
            return np.array([[parse_cell(cell, ".") for cell in row] for row in cells])
    raise ValueError("this list is unclear; expected one such as [1.5, 2, 3] or [1 2; 3 4]")


def _parse_quickly(lines: list[str], options: ReadOptions) -> _Table | None:
    """A long table by NumPy's strict parser, if that agrees with ours about its beginning."""
    with suppress(ValueError):
        count = min(_SAMPLE_LINES, 4 + (1 << 16) // len(lines[-1])) if lines else 0
        if len(lines) > count and options.decimal != ",":
            sample, first, titles, separator = _parse(lines[:count], options)
            delimiter = separator.strip(" ") or None
            values = np.loadtxt(lines[first.line - 1 :], sample.dtype, None, delimiter, ndmin=2)
            # Further down, a point may group thousands. And the size may stand above the whole.
            doubtful = delimiter == ";" or (sample == sample.round()).all()
            doubtful = doubtful and (values == values.round(3)).all()
            settled = options.decimal or not doubtful or "." not in "".join(lines[count:])
            agrees = np.array_equal(values[: len(sample)], sample, equal_nan=True)
            # NumPy skips an empty line, which in one column may be a missing value.
            is_full = (
                values.shape[1] > 1 or not "".join(lines[first.line - 1 + len(values) :]).strip()
            )
            if settled and agrees and is_full and values[0, 0] != len(values) - 1:
                return values, first, titles, separator
    return None


def _parse(lines: list[str], options: ReadOptions) -> _Table:
    require_memory(400 * len(lines) + 50 * sum(map(len, lines)), "such a table", _SIZE_REMEDY)
    if any(map(BANNER.match, lines)):
        raise ValueError("the Matrix Market banner is far down; expected it on the first line")
    rows, separator = split_rows(lines, options.decimal)
    heading, rows = split_off_heading(rows, options.header)
    titles = heading.cells if heading else []
    if lines[rows[0].line - 1].startswith('"1"') and len(titles) == len(rows[0].cells) - 1 > 0:
        titles.insert(0, "")  # R quotes its row numbers, and gives them no title
    columns = value_columns(rows, titled=heading is not None)
    cells = [(row.line, row.cells[at]) for row in rows for at in columns]
    if all(sum(map(bool, row.cells)) == len(columns) for row in rows):  # No label would remain.
        check_no_gap([heading, *rows] if heading else rows, lines, separator)
    decimal, values = options.decimal or find_decimal_mark(cells, separator, len(columns)), []
    for line, cell in cells:
        try:
            values.append(parse_cell(cell, decimal))
        except ValueError:
            wanted = "a number" + " with a decimal comma, as elsewhere" * (decimal == ",")
            if not heading and len(columns) > 1:
                wanted += ", or labels under a heading (header=True, --header)"
            raise ValueError(f"line {line} holds {excerpt(cell)}; expected {wanted}") from None
    first = Row(rows[0].line, [cell for _, cell in cells[: len(columns)]])
    kept = [titles[at] if at < len(titles) else "?" for at in columns] if heading else None
    return np.array(values).reshape(len(rows), -1), first, kept, separator
