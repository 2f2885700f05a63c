"""The number that a cell spells, with either decimal mark and any grouping of thousands."""

import re

from .._text import excerpt, parse_real

DECIMAL_REMEDY = "say which mark is the decimal one, with decimal='.' or ',' (--decimal)"
WITH_COMMA = re.compile(r"[-+−]?(\d++|\d{1,3}(\.\d{3})++),\d++([eEdD][+-]?\d++)?")
GROUPED = {
    ".": re.compile(r"[-+−]?[1-9]\d{0,2}([,'’\s]\d{3})++(\.\d*+)?"),
    ",": re.compile(r"[-+−]?[1-9]\d{0,2}([.'’\s]\d{3})++(,\d*+)?"),
}
# How a number starts, however it goes on, or what stands for a missing one.
NUMBER_LIKE = re.compile(
    r"""[\s'(]*+([-+−–]?(\.?\d|(nan|inf|infinity)\b)|#"""
    r"""|(<?n[/.]?[ad][.>]?|true|false|null|nil|none|missing|unknown|undefined|tbd|\\N"""
    r"""|err:\d++|--?|[.?–—])$)""",
    re.I,
)


def parse_cell(cell: str, decimal: str) -> complex:
    if GROUPED[decimal].fullmatch(cell):
        cell = re.sub(rf"[^-+−\d{decimal}]", "", cell)
    if decimal == ",":
        cell = cell.replace(".", "?").replace(",", ".")
    if cell.rstrip(")").endswith(("i", "j")) and re.search(r"\d|nan|inf", cell):
        return complex(re.sub(r"i(?=\)?$)", "j", cell.replace(" ", "")))
    return parse_real(cell)


def is_number(cell: str, marks: str = ".,") -> bool:
    for decimal in marks:
        try:
            parse_cell(cell, decimal)
        except ValueError:
            continue
        return True
    return False


def find_decimal_mark(cells: list[tuple[int, str]], separator: str, width: int) -> str:
    """The mark that the first telling cell needs. One such as 1,250 tells nothing."""
    doubt = None
    # A program that writes 15 without a point would write 1.25 for 1.250.
    trimmed = {at % width for at, (_, cell) in enumerate(cells) if cell.lstrip("-").isdecimal()}
    for at, (line, cell) in enumerate(cells):
        marks = [mark for mark in ".," if ("," in cell or "." in cell) and is_number(cell, mark)]
        if len(marks) == 1:
            return marks[0]
        padded = at % width in trimmed and cell.endswith("0")
        if marks and ("," in cell or separator == ";" or padded):
            doubt = doubt or f"line {line} holds {excerpt(cell)}"
    if doubt:
        raise ValueError(f"{doubt}, whose mark may be for decimals or thousands; {DECIMAL_REMEDY}")
    return "."
