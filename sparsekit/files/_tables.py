"""Vectors and dense matrices typed as text or saved from a spreadsheet."""

import csv
import io
import re
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from sparsekit.files._assemble import Array
from sparsekit.files._container import MatrixInfo, ReadOptions, SingleMatrix
from sparsekit.files._matrix_market.header import BANNER
from sparsekit.files._memory import require_memory
from sparsekit.files._text import excerpt, numbered_lines, open_text, parse_real

_SAMPLE_BYTES = 1 << 14

# Memory for each byte of text. The careful parser makes an object of every line, row and cell.
_QUICK_BYTES_PER_BYTE, _CAREFUL_BYTES_PER_BYTE = 8, 100
_SIZE_REMEDY = "save it as .npy or HDF5"
_DECIMAL_REMEDY = "say which mark is the decimal one, with decimal='.' or ',' (--decimal)"
_HEADER_REMEDY = "say whether it is a heading, with header=True or False (--header, --no-header)"

# A mistyped or missing number must not pass for a title, and be skipped.
_DATA_LINE = re.compile(
    r"""[\s,;|"'(]*([+-]?(\.?\d|(nan|inf|infinity)\b)|#"""
    r"""|(<?n/?a>?|null|none|missing|err:\d+|--?|[?\u2013\u2014])["\s]*($|[,;\t]))""",
    re.I,
)
_EMPTY_CELL = '""'  # how CSV writers tell a row of one empty cell from a blank line
# A fraction, a cell that is a number, or digits without a word: more than "case 3" has.
_HOLDS_A_VALUE = re.compile(r"\.\d|\b\d+,\d|[,;\t]\s*-?\d+\s*($|[,;\t])|^[\W\d]*\d[\W\d]*$")
_PANDAS_HEADING = re.compile(r"([,;\t])0(\1[1-9]\d*)*\s*")  # over an index and unnamed columns
# 1 234,5 or 1 000, which blanks would split into numbers that nobody meant.
_SPACED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}( \d{3})*( \d{3},\d+| 0\d\d(\.\d+)?)")
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?', re.I)  # Excel's first line
_NUMBER_WITH_COMMA = re.compile(r"[+-]?(\d+|\d{1,3}(\.\d{3})+),\d+([eEdD][+-]?\d+)?")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([.'’\s]\d{3})+(,\d*)?"),
}
_BLANKS = re.compile(r"[ \t]+")
_TRAILING_COMMENT = re.compile(r' [#%] [^"]*$|\t# [^"]*$')
_SPACED_IMAGINARY_PART = re.compile(r" ([+-]) +(?=\S+[ij]\b)")  # 1 + 2i, as MATLAB shows it
_LOOSE_IMAGINARY_PART = re.compile(r"(?<=[\d.]) +(?=[+-][\d.]+([eE][+-]?\d+)? *[ij]\b)")  # 1 -2i
_INDEX_TITLES = {"", "i", "idx", "index", "row", "unnamed: 0"}


class _Row(NamedTuple):
    line: int
    cells: list[str]


class TableFile(SingleMatrix):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(str(path))
        self._path, self._options = path, options

    def describe(self, name: str) -> MatrixInfo:
        return MatrixInfo("text", "dense", self._table.shape, self._table.dtype, self._table.size)

    def read(self, name: str) -> Array:
        return self._table

    @cached_property
    def _table(self) -> Array:
        text = bytearray()
        with open_text(self._path) as stream:
            while more := stream.read(1 << 22):
                text += more
                require_memory(_QUICK_BYTES_PER_BYTE * len(text), "the table", _SIZE_REMEDY)
        if b"MatrixMarket" in text and BANNER.search(text):
            raise ValueError("the Matrix Market banner is far down; expected it on the first line")
        return parse_table(bytes(text), self._options)


def write_table(file: BinaryIO, array: Array, separator: str) -> None:
    """Write one row a line, in the shortest digits that read back exactly."""
    # Without its point, a row such as 1,5 could be one number.
    spell = "{:d}.0".format if array.dtype.kind in "biu" else lambda value: repr(value).strip("()")
    for row in (array[:, None] if array.ndim == 1 else array).tolist():
        file.write(separator.join(map(spell, row)).encode() + b"\n")


def parse_table(text: bytes, options: ReadOptions) -> Array:
    """The numbers in `text`: 1-D if they make one row or one column, otherwise 2-D."""
    table = _parse_quickly(text, options)
    if table is None:
        require_memory(_CAREFUL_BYTES_PER_BYTE * len(text), "a table in this form", _SIZE_REMEDY)
        table, _, _ = _parse_carefully(text, options)
    return table.ravel() if 1 in table.shape else table


def _parse_quickly(text: bytes, options: ReadOptions) -> Array | None:
    """A long table by NumPy's strict parser, if that agrees with ours about its beginning."""
    if len(text) <= _SAMPLE_BYTES or options.decimal == ",":
        return None
    try:
        beginning = text[: text.rfind(b"\n", 0, _SAMPLE_BYTES) + 1]
        sample, first_line, separator = _parse_carefully(beginning, options)
        table: Array = np.loadtxt(
            io.TextIOWrapper(io.BytesIO(text), "latin-1"),
            sample.dtype,
            comments=None,
            delimiter=None if separator == " " else separator,
            skiprows=first_line - 1,
            ndmin=2,
        )
    except ValueError:
        return None
    return table if np.array_equal(table[: len(sample)], sample, equal_nan=True) else None


def _parse_carefully(text: bytes, options: ReadOptions) -> tuple[Array, int, str]:
    """The 2-D table, the line of its first row, and its separator."""
    lines = [(number, _TRAILING_COMMENT.sub("", line)) for number, line in numbered_lines(text)]
    lines, separator, decimal = _without_brackets(lines), None, options.decimal
    if lines and (hint := _SEPARATOR_HINT.fullmatch(lines[0][1].strip(" "))):
        separator, lines = hint.group(1), lines[1:]
    heading, lines = _split_off_heading(lines, options.header)
    separator = separator or _find_separator(lines, heading, decimal)
    if separator == " ":
        _check_blanks_separate(lines)
    rows = [_Row(number, _split(line, separator)) for number, line in lines]
    rows = [row for row in rows if any(row.cells) or len(row.cells) == 1]
    if not any(any(row.cells) for row in rows):
        raise ValueError("every cell is empty; expected numbers")
    if heading is None and options.header is None:
        _check_not_column_numbers(rows)
    titles = _split(heading, separator) if heading else []
    if lines[0][1].startswith('"1"') and len(titles) == len(rows[0].cells) - 1:
        titles.insert(0, "")  # R quotes its row numbers, and gives them no title
    rows = _data_cells(rows, titles)

    mark = decimal or _find_decimal_mark(rows, separator)
    table = np.array([_parse_cell(cell, row, mark) for row in rows for cell in row.cells])
    return table.reshape(len(rows), -1), rows[0].line, separator


def _split_off_heading(
    lines: list[tuple[int, str]], header: bool | None
) -> tuple[str | None, list[tuple[int, str]]]:
    """The last of any titles, and the lines of data."""
    if header is False and lines:
        return None, lines
    starts = (at for at, (_, line) in enumerate(lines) if _DATA_LINE.match(line))
    first = next((at for at in starts if at or not header), None)
    if first is None:
        raise ValueError(
            "no line starts with a number; expected a matrix file, or a table without row labels"
        )
    while first > bool(header) and lines[first - 1][1].strip() == _EMPTY_CELL:
        first -= 1
    (number, line), *rest = lines[first:]
    if _PANDAS_HEADING.fullmatch(line) and rest and rest[0][1][0].isdigit():
        return line, rest
    titles = [(at, title) for at, title in lines[:first] if title.strip(",; \t")]
    at, heading = titles[-1] if titles else (0, None)
    if (
        heading
        and at + 1 == number
        and not (header and first == 1)
        and _HOLDS_A_VALUE.search(heading)
    ):
        raise ValueError(
            f"line {at} is {excerpt(heading)}, which may be a heading or a mistyped row; "
            "correct it, or start it with #"
        )
    return heading, lines[first:]


def _check_not_column_numbers(rows: list[_Row]) -> None:
    """pandas titles unnamed columns 0, 1, ..., and spells no float without a point or exponent."""
    first, *rest = rows
    numbered = first.cells == [str(column) for column in range(len(first.cells))]
    whole = (cell.lstrip("+-").isdecimal() for row in rest for cell in row.cells)
    if numbered and rest and not any(whole):
        raise ValueError(
            f"line {first.line} holds {excerpt(' '.join(first.cells))}, which may be values or the "
            f"column numbers that pandas writes; {_HEADER_REMEDY}"
        )


def _check_blanks_separate(lines: list[tuple[int, str]]) -> None:
    """Refuse blanks that may as well lie inside a number."""
    grouped = all(
        any(form.fullmatch(line.strip()) for form in _GROUPED.values()) for _, line in lines
    )
    for number, line in lines:
        if _LOOSE_IMAGINARY_PART.search(line) or (
            grouped and _SPACED_THOUSANDS.fullmatch(line.strip())
        ):
            raise ValueError(
                f"line {number} is {excerpt(line)}, where a blank may lie inside a number; remove "
                "it, or separate the columns with semicolons"
            )


def _without_brackets(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Undo the printing of a list or an array, whose lines may wrap anywhere."""
    if not (lines and re.match(r"\s*\[[\s\[]*([-+.(\d]|$)", lines[0][1])):
        return lines
    rows: list[tuple[int, list[str]]] = []
    ended, depth = True, 0
    for number, line in lines:
        for part in re.split(r"(?<=[\];])", line):
            depth += part.count("[")
            if depth > 2:
                raise ValueError(f"line {number} nests {depth} lists; expected at most two")
            depth -= part.count("]")
            words = re.sub(r"[\[\];]", " ", part).strip(", \t")
            if words:
                if ended:
                    rows.append((number, []))
                rows[-1][1].extend(_list_items(words))
            ended = part.endswith(("]", ";")) or (ended and not words)
    if depth:
        raise ValueError(f"the brackets do not match by line {number}; the file may be truncated")
    return [(number, "|".join(items)) for number, items in rows]


def _list_items(words: str) -> list[str]:
    words = _SPACED_IMAGINARY_PART.sub(r"\1", words)
    if "j" in words:  # NumPy pads the real parts, as in [1.5+2.j 3. +4.j]
        words = _LOOSE_IMAGINARY_PART.sub("", words)
    return re.split(r"\s*,\s*|\s+", words)


def _find_separator(lines: list[tuple[int, str]], heading: str | None, decimal: str | None) -> str:
    """One of ``; | tab , space``, where a space stands for any run of blanks."""
    unquoted = [(number, re.sub(r'"[^"]*"', '""', line)) for number, line in lines]
    for separator in ";|":
        if any(separator in line for _, line in unquoted):
            return separator
    if any("\t" in line.strip() for _, line in unquoted):
        blank = "\t" if all(" " not in line.strip() for _, line in unquoted) else " "
    else:
        blank = " "
    with_commas = [(number, line) for number, line in unquoted if "," in line]
    if not with_commas or decimal == ",":
        return blank
    words = [word for _, line in with_commas for word in line.split() if "," in word]
    if any(len(line.split()) > 1 for _, line in with_commas) and all(
        _NUMBER_WITH_COMMA.fullmatch(word) or _GROUPED["."].fullmatch(word) for word in words
    ):
        return blank  # blanks separate, so the commas lie inside numbers
    # "Force, kN" over 1,5 may be one column, so only a comma without a blank settles it.
    if heading is not None and re.search(r",(?! )", heading):
        return ","
    grouped = all(_GROUPED["."].fullmatch(word) for word in words)
    ragged = len({line.count(",") for _, line in unquoted}) > 1
    one_title = heading is not None and "," not in heading
    if grouped and (ragged or one_title):
        return blank  # one column, with commas between thousands or before three decimals
    if decimal == "." or not (grouped or all(map(_NUMBER_WITH_COMMA.fullmatch, words))):
        return ","
    if ragged or (heading is not None and len(heading.split()) == 1):
        return blank
    number, line = with_commas[0]
    raise ValueError(
        f"line {number} is {excerpt(line)}, which may be one number or several; {_DECIMAL_REMEDY}"
    )


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":  # not a no-break space, which groups thousands
        line = _SPACED_IMAGINARY_PART.sub(r"\1", line)
        cells = _BLANKS.split(line.strip())
    elif '"' in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    return [cell.strip().strip("\"'").strip() for cell in cells]


def _data_cells(rows: list[_Row], titles: list[str]) -> list[_Row]:
    """`rows` without empty columns, remarks or row numbers."""
    filled = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell})
    if len(rows) == 1 and (gaps := set(range(filled[0], filled[-1])).difference(filled)):
        raise ValueError(
            f"line {rows[0].line} has nothing in column {min(gaps) + 1}; expected a number"
        )
    filled = [column for column in filled if not _is_remark(rows, column, titles)] or filled
    for row in rows:
        for column in filled:
            if column >= len(row.cells) or not row.cells[column]:
                raise ValueError(
                    f"line {row.line} has nothing in column {column + 1}, which other lines fill; "
                    "expected a number in every cell"
                )
    if len(filled) > 1 and filled[0] < len(titles) and titles[filled[0]].lower() in _INDEX_TITLES:
        filled = filled[_is_row_numbers(rows, filled[0]) :]
    return [_Row(row.line, [row.cells[column] for column in filled]) for row in rows]


def _is_row_numbers(rows: list[_Row], column: int) -> bool:
    """Whether a column counts the rows. After a sort or a filter it is neither that nor data."""
    if not all(row.cells[column].isdecimal() for row in rows):
        return False
    for expected, row in enumerate(rows, rows[0].cells[column] == "1"):
        if row.cells[column] != str(expected):
            raise ValueError(
                f"line {row.line} has the row number {excerpt(row.cells[column])}; expected "
                f"{expected:d}. Put the rows in order, remove that column, or title it as data"
            )
    return True


def _is_remark(rows: list[_Row], column: int, titles: list[str]) -> bool:
    """Whether a column has a title, and only words under it."""
    cells = [row.cells[column] for row in rows if column < len(row.cells)]
    return (
        column < len(titles)
        and not any(_is_number_like(cell) for cell in cells)
        and any(letter.isalpha() for cell in cells for letter in cell)
    )


def _is_number_like(cell: str) -> bool:
    """A dash is no evidence, since it stands for a missing remark too."""
    return bool(re.search(r"\w", cell) and (_DATA_LINE.match(cell) or _HOLDS_A_VALUE.search(cell)))


def _find_decimal_mark(rows: list[_Row], separator: str) -> str:
    """The mark under which every cell is a number, unless there are two such."""
    marked = [(row.line, cell) for row in rows for cell in row.cells if "," in cell or "." in cell]
    # Only semicolons give reason to think that a point might group thousands.
    if not marked or (separator != ";" and not any("," in cell for _, cell in marked)):
        return "."
    if any("," in cell and not _GROUPED["."].fullmatch(cell) for _, cell in marked):
        return ","
    for _, cell in marked:
        if cell.count(".") > 1 and _GROUPED[","].fullmatch(cell):
            return ","
        if cell.count(",") > 1 or ("." in cell and not _GROUPED[","].fullmatch(cell)):
            return "."
    line, cell = marked[0]
    raise ValueError(
        f"line {line} holds {excerpt(cell)}, whose mark may be for decimals or for thousands; "
        f"{_DECIMAL_REMEDY}"
    )


def _parse_cell(cell: str, row: _Row, decimal: str) -> complex:
    word = cell
    if _GROUPED[decimal].fullmatch(word):
        word = re.sub(rf"[^-+\d{decimal}]", "", word)
    if decimal == ",":
        if "." in word:
            raise ValueError(
                f"line {row.line} holds {excerpt(cell)}; expected a decimal comma, as elsewhere"
            )
        word = word.replace(",", ".")
    try:
        if word.rstrip(")").endswith(("i", "j")):
            return complex(re.sub(r"i(?=\)?$)", "j", word.replace(" ", "")))
        return parse_real(word)
    except ValueError:
        raise ValueError(f"line {row.line} holds {excerpt(cell)}; expected a number") from None
