"""The banner and the size line."""

import re
from dataclasses import dataclass
from typing import TextIO

import numpy as np

from .._assemble import as_shape, check_square
from .._text import excerpt, is_skipped

BANNER = re.compile(r"^[ \t]*+%++[ \t]*MatrixMarket(?=\s)", re.I | re.M)
LONGEST_LINE = 1 << 20

_FIELD_DTYPES = {
    "real": np.float64,
    "complex": np.complex128,
    "integer": np.int64,
    "unsigned-integer": np.uint64,
    "pattern": np.float64,
}
_BANNER_WORDS = {
    "object": ("matrix", "vector"),
    "format": ("coordinate", "array"),
    "field": tuple(_FIELD_DTYPES),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}
_SYNONYMS = {"double": "real", "skew_symmetric": "skew-symmetric", "unsymmetric": "general"}


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]  # one extent for a vector
    sparse: bool
    field: str
    symmetry: str
    entries: int
    lines: int  # up to and including the size line

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(_FIELD_DTYPES[self.field])

    @property
    def index_columns(self) -> int:
        return len(self.shape) if self.sparse else 0

    @property
    def value_columns(self) -> int:
        return {"pattern": 0, "complex": 2}.get(self.field, 1)


def read_header(stream: TextIO) -> Header:
    number = 0
    banner: list[str] = []
    while line := stream.readline(LONGEST_LINE):
        number += 1
        if len(line) == LONGEST_LINE:
            raise ValueError(f"line {number} is over {LONGEST_LINE:,} bytes; expected a header")
        if not banner and BANNER.match(line):
            banner = _parse_banner(line.strip(), number)
        elif banner and not is_skipped(line):
            return _parse_sizes(banner, line, number)
    raise ValueError(f"the file ends at line {number}, before its size line; it is truncated")


def _parse_banner(line: str, number: int) -> list[str]:
    words = [_SYNONYMS.get(word, word) for word in line.lstrip("% \t").lower().split()[1:]]
    # Other readers ignore what follows the four words, so people put remarks there.
    words, remark = words[: len(_BANNER_WORDS)], set(words[len(_BANNER_WORDS) :])
    if len(words) < len(_BANNER_WORDS) or not remark.isdisjoint(_BANNER_WORDS["symmetry"]):
        raise ValueError(
            f"line {number} is {excerpt(line)}; expected a banner such as "
            "'%%MatrixMarket matrix coordinate real general'"
        )
    for word, (role, choices) in zip(words, _BANNER_WORDS.items(), strict=True):
        if word not in choices:
            raise ValueError(
                f"line {number} gives the {role} as {excerpt(word)}; "
                f"expected one of {', '.join(choices)}"
            )
    if words[1:3] == ["array", "pattern"]:
        raise ValueError(f"line {number} declares a pattern array; expected 'coordinate pattern'")
    return words


def _parse_sizes(banner: list[str], line: str, number: int) -> Header:
    kind, format, field, symmetry = banner
    sparse = format == "coordinate"
    extents = ["rows", "columns"] if kind == "matrix" else ["length"]
    expected = [*extents, "entries"] if sparse else extents
    words = line.partition("%")[0].split()
    if len(words) != len(expected) or not all(word.isdecimal() for word in words):
        raise ValueError(f"line {number} is {excerpt(line)}; expected '{' '.join(expected)}'")
    sizes = [int(word) for word in words]
    shape = as_shape(sizes[: len(extents)], ranks=(1, 2))
    rows, columns = (*shape, 1)[:2]
    if symmetry != "general":
        check_square((rows, columns), symmetry)
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    entries = sizes[-1] if sparse else rows * columns if symmetry == "general" else triangle
    return Header(shape, sparse, field, symmetry, entries, number)
