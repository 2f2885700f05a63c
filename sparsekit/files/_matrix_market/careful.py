"""A parser of one line at a time, which reads any spelling and explains what it cannot."""

from contextlib import suppress
from decimal import Decimal

import numpy as np

from sparsekit.kernels.indexing import index_dtype

from .._assemble import Array
from .._text import excerpt, is_skipped, parse_real
from .header import Header


def parse_block(text: str, first_line: int, header: Header) -> list[Array]:
    """One array for each column of indices, counting from 0, and then the values."""
    indices: list[list[int]] = [[] for _ in range(header.index_columns)]
    values: list[complex] = []
    for number, line in enumerate(text.split("\n"), first_line):
        try:
            if not is_skipped(line):
                _parse_line(line, header, indices, values)
        except ValueError as error:
            raise ValueError(f"line {number} {error}") from None
    dtype = index_dtype(*header.shape)
    return [*(np.array(axis, dtype) for axis in indices), pack_values(values, header.dtype)]


def _parse_line(line: str, header: Header, indices: list[list[int]], values: list[complex]) -> None:
    words = line.partition("%")[0].partition(" # ")[0].split()
    width = header.index_columns + header.value_columns
    # Arrays are sometimes written several values to a line.
    if len(words) != width and (header.sparse or len(words) % width):
        roles = ["row", "column"][: header.index_columns]
        roles += [[], ["value"], ["real", "imaginary"]][header.value_columns]
        raise ValueError(
            f"is {excerpt(line)}; expected '{' '.join(roles)}', since the field is {header.field}"
        )
    if len(words) > width and header.shape[0] > 1 and header.shape[1:] == (len(words) // width,):
        raise ValueError(
            f"is {excerpt(line)}, which looks like a row, but the format runs down the columns; "
            "write one value a line, column after column"
        )
    for word, axis, extent in zip(words, indices, header.shape, strict=False):
        index = _parse_number(word, exact=True)
        if not isinstance(index, int) or not 1 <= index <= extent:
            raise ValueError(
                f"has the index {excerpt(word)}; expected a whole number from 1 to {extent}"
                + (". Matrix Market counts from 1" if index == 0 else "")
            )
        axis.append(index - 1)
    exact = header.dtype.kind in "iu"
    numbers = [_parse_number(word, exact=exact) for word in words[header.index_columns :]]
    if header.field == "complex":
        values += map(complex, numbers[::2], numbers[1::2])
    else:
        values += numbers or [1.0]


def _parse_number(word: str, *, exact: bool) -> float:
    """With `exact`, a whole number comes back as an `int` with every digit, however it is spelt."""
    if exact and word.isdecimal():
        return int(word)
    try:
        value = parse_real(word)
    except ValueError:
        remedy = ". Matrix Market takes a decimal point, and blanks between numbers" * ("," in word)
        raise ValueError(f"holds {excerpt(word)}; expected a number{remedy}") from None
    if exact and value.is_integer():
        with suppress(ArithmeticError):
            if abs(value) >= 2**53:
                return int(Decimal(word.replace("\N{MINUS SIGN}", "-")))
        return int(value)
    return value


def pack_values(values: list[complex], declared: np.dtype) -> Array:
    """An integer field widens to hold what it really contains."""
    if declared.kind not in "iu":
        return np.array(values, declared)
    if all(isinstance(value, int) for value in values):
        for dtype in (declared, np.int64, np.uint64):
            with suppress(OverflowError):
                return np.array(values, dtype)
    packed = np.array(values, np.float64)
    for value, rounded in zip(values, packed.tolist(), strict=True):
        if isinstance(value, int) and value != rounded:
            raise ValueError(
                f"no one type holds both the integer {value} and the other values exactly; "
                "declare the field real to round them"
            )
    return packed
