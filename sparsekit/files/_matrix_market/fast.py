"""A compiled parser for ordinary lines, which gives up on a block rather than guess.

SciPy's parser takes the longest number that it can find and ignores the rest of the line, so
`1.5D+02` and `1,5` come back as 1.5 and 1. This one accounts for every byte. It takes blank lines,
`%` comments, and decimal numbers with any sign and an `e` or `d` exponent, rounded as by `float`.

A block ends with a line ending, at which every scan stops, so none runs past the end. The scanners
take a position and return the next one, or `_FAILED`.
"""

from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from sparsekit.kernels.indexing import index_dtype
from sparsekit.kernels.runtime.emit import Emitter, Kind, Typed, operation
from sparsekit.kernels.runtime.jit import Buffer, Pointer, compiled, inlined
from sparsekit.kernels.runtime.simd import raw

from .._assemble import Array
from .header import Header

_REAL, _SIGNED, _UNSIGNED = range(3)
_KINDS = {"f": _REAL, "c": _REAL, "i": _SIGNED, "u": _UNSIGNED}
_FAILED = -1

_SPACE, _TAB, _NEWLINE, _RETURN, _PERCENT, _PLUS, _MINUS, _POINT, _ZERO, _D, _E = b" \t\n\r%+-.0de"
_LOWER_CASE = 0x20
# Numba makes a float of a signed and an unsigned integer, hence these types and the casts below.
_ONE, _TEN, _SIGN_BIT, _UNDECIDED = map(np.uint64, (1, 10, 2**63, 2**64 - 1))
_ROOM_FOR_A_DIGIT = np.uint64(2**64 // 10)  # below this, one more still fits in 64 bits
_LOWEST, _HIGHEST = -342, 308  # beyond these exponents, any digits make zero or infinity
_HIGHEST_EXACT = 27  # the last power of five that fits in 64 bits


def parse_block(block: bytes, header: Header) -> tuple[list[Array], int] | None:
    """As the careful parser, with the number of lines. None if anything is out of the ordinary."""
    if not block.endswith((b"\n", b"\r")):
        return None
    most = len(block) // (2 * (header.index_columns + header.value_columns)) + 1
    indices = np.empty((header.index_columns, most), index_dtype(*header.shape))
    words = np.empty((most, header.value_columns), np.uint64)
    text, extents = np.frombuffer(block, np.uint8), np.array(header.shape, np.uint64)
    kind = _KINDS[header.dtype.kind]
    entries, lines = _parse(text, extents, kind, _powers_of_ten(), indices, words)
    if entries == _FAILED:
        return None
    values = words[:entries].view(header.dtype)[:, 0] if header.value_columns else np.ones(entries)
    return [*indices[:, :entries], values], lines


@inlined
def _digit(text: Pointer, at: int) -> Any:
    """Ten or more if there is no digit."""
    return np.uint64(text[at]) - np.uint64(_ZERO)


@inlined
def _skip_blanks(text: Pointer, at: int) -> int:
    while text[at] == _SPACE or text[at] == _TAB:
        at += 1
    return at


@inlined
def _ends_line(text: Pointer, at: int) -> Any:
    return text[at] == _NEWLINE or text[at] == _RETURN


@inlined
def _ends_entry(text: Pointer, at: int) -> Any:
    return _ends_line(text, at) or text[at] == _PERCENT


@inlined
def _next_word(text: Pointer, at: int) -> int:
    """Step over what follows a number, unless that is stuck to it."""
    if at == _FAILED:
        return at
    after = _skip_blanks(text, at)
    return after if after > at or _ends_entry(text, at) else _FAILED


@inlined
def _sign(text: Pointer, at: int) -> tuple[int, bool]:
    negative = text[at] == _MINUS
    return at + (negative | (text[at] == _PLUS)), negative


@inlined
def _more_digits(text: Pointer, at: int, digits: np.uint64) -> tuple[int, Any, int]:
    """The next position, `digits` with as many more as fit, and how many did not."""
    while digits < _ROOM_FOR_A_DIGIT and _digit(text, at) < _TEN:
        digits, at = _TEN * digits + _digit(text, at), at + 1
    full = at
    while _digit(text, at) < _TEN:
        at += 1
    return at, digits, at - full


@inlined
def _whole_number(text: Pointer, at: int) -> tuple[int, bool, Any]:
    """The next position, whether the number is negative, and its size."""
    at, negative = _sign(text, at)
    end, size, left_out = _more_digits(text, at, np.uint64(0))
    return end if end > at and not left_out else _FAILED, negative, size


@inlined
def _integer(text: Pointer, at: int, kind: int) -> tuple[int, Any]:
    """The next position, and the bits of an int64 or a uint64."""
    at, negative, size = _whole_number(text, at)
    fits = size < _SIGN_BIT if kind == _SIGNED else not negative
    return at if fits else _FAILED, np.uint64(0) - size if negative else size


@inlined
def _real(text: Pointer, at: int, powers: Pointer) -> tuple[int, Any]:
    """The next position, and the bits of a float64."""
    start, negative = _sign(text, at)
    at, digits, left_out = _more_digits(text, start, np.uint64(0))
    count, exponent = at - start, left_out
    if text[at] == _POINT:
        start = at + 1
        at, digits, more = _more_digits(text, start, digits)
        count, left_out = count + at - start, left_out + more
        exponent -= at - start - more
    if not count:
        return _FAILED, digits
    if _D <= text[at] | _LOWER_CASE <= _E:
        at, divides, power = _whole_number(text, at + 1)
        if power > 9999:
            return _FAILED, digits
        exponent += -np.int64(power) if divides else np.int64(power)  # type: ignore[assignment]
    bits = _nearest_double(digits, exponent, powers)
    # A number that was cut short lies between these digits and the next, which must round alike.
    if left_out and bits != _nearest_double(digits + _ONE, exponent, powers):
        return _FAILED, bits
    return _FAILED if bits == _UNDECIDED else at, bits | _SIGN_BIT if negative else bits


@compiled
def _parse(
    block: Buffer, extents: Buffer, kind: int, table: Buffer, indices: Buffer, words: Buffer
) -> tuple[int, int]:
    """Fill `indices` (axes, most) and `words` (most, parts); count the entries and the lines."""
    text, powers = raw(block), raw(table)
    at = entries = lines = 0
    while at < len(block):
        at = _skip_blanks(text, at)
        if not _ends_entry(text, at):
            for axis in range(len(indices)):
                at, index = _integer(text, at, _UNSIGNED)
                at, index = _next_word(text, at), index - _ONE
                if at == _FAILED or index >= extents[axis]:
                    return _FAILED, 0
                indices[axis, entries] = index
            for part in range(words.shape[1]):
                at, bits = _real(text, at, powers) if kind == _REAL else _integer(text, at, kind)
                at = _next_word(text, at)
                if at == _FAILED:
                    return _FAILED, 0
                words[entries, part] = bits
            if not _ends_entry(text, at):
                return _FAILED, 0
            entries += 1
        while not _ends_line(text, at):
            at += 1
        at += 1 + (text[at] == _RETURN and at + 1 < len(block) and text[at + 1] == _NEWLINE)
        lines += 1
    return entries, lines


@cache
def _powers_of_ten() -> Array:
    """For each exponent: the power's leading 64 bits, its next 64, and the first bit's place."""
    table = []
    for exponent in range(_LOWEST, _HIGHEST + 1):
        power = Fraction(10) ** exponent
        place = power.numerator.bit_length() - 1 if exponent >= 0 else -int(1 / power).bit_length()
        table += [*divmod(int(power * Fraction(2) ** (127 - place)), 2**64), place % 2**64]
    return np.array(table, np.uint64)


@operation(lambda word: word)
def _leading_zeros(e: Emitter, kind: Kind, word: Typed) -> Any:
    return e.builder.ctlz(word[1], ir.IntType(1)(0))


@operation(lambda a, b: a)
def _high_product(e: Emitter, kind: Kind, a: Typed, b: Typed) -> Any:
    """The upper half of the product of two unsigned 64-bit words."""
    wide = ir.IntType(128)
    product = e.builder.mul(e.builder.zext(a[1], wide), e.builder.zext(b[1], wide))
    return e.builder.trunc(e.builder.lshr(product, wide(64)), ir.IntType(64))


@inlined
def _nearest_double(digits: np.uint64, exponent: int, powers: Pointer) -> Any:
    """The bits of the double nearest to `digits * 10**exponent`, or `_UNDECIDED`.

    The method is Eisel and Lemire's: multiply by the leading 128 bits of the power, and round. The
    product is low by less than two units in its last place, which matters only beside a tie.
    """
    if not digits:
        return digits
    if not _LOWEST <= exponent <= _HIGHEST:
        return _UNDECIDED
    row, shift = 3 * (exponent - _LOWEST), _leading_zeros(digits)
    digits <<= shift
    carried = _high_product(digits, powers[row + 1])
    low = digits * powers[row] + carried
    high = _high_product(digits, powers[row]) + np.uint64(low < carried)

    # `high` has 63 or 64 bits, of which a double keeps 53, or fewer if it is subnormal.
    top = np.int64(high >> np.uint64(63))
    biased: Any = 1023 + 63 + top + np.int64(powers[row + 2]) - np.int64(shift)
    dropped = np.uint64(10 + top + max(0, 1 - biased))
    if biased > 2046 or dropped > 63:
        return _UNDECIDED
    half = _ONE << (dropped - _ONE)
    kept, rest = high >> dropped, high & (half + half - _ONE)
    if rest == half and not low and 0 <= exponent <= _HIGHEST_EXACT:
        kept += kept & _ONE  # a true tie, which goes to the even neighbour
    elif (rest == half and not low) or (rest == half - _ONE and ~low <= _ONE):
        return _UNDECIDED
    else:
        kept += np.uint64(rest >= half)
    # The leading bit of `kept` adds the last 1 to the exponent's field.
    return np.uint64(max(0, biased - 1) << 52) + kept
