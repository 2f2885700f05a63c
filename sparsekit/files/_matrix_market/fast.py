"""SciPy's threaded parser, fed only lines that it is proved to read whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

import scipy.io

from sparsekit.files._assemble import Array
from sparsekit.files._matrix_market.grammar import is_plain
from sparsekit.files._matrix_market.header import Header

_FORTRAN_TO_C = bytes.maketrans(b"Dd\r", b"ee\n")
_ENTRY = re.compile(rb"\S[^\n]*")
_COMMENT = re.compile(rb"%[^\n]*")


def parse_all(blocks: Iterable[bytes], header: Header) -> list[Array] | None:
    """The columns of indices and the values, or None if anything at all is amiss."""
    all_plain = False

    def plain_blocks() -> Iterator[bytes]:
        nonlocal all_plain
        for block in blocks:
            if (text := _plain(block, header)) is None:
                return
            yield text
        all_plain = True

    columns = _parse(plain_blocks(), header, header.entries)
    return columns if all_plain else None


def parse_block(block: bytes, header: Header) -> list[Array] | None:
    """As `parse_all`, for however many entries one block holds."""
    text = _plain(block, header) or b""
    entries = len(_ENTRY.findall(text))
    return _parse([text], header, entries) if entries else None


def _plain(text: bytes, header: Header) -> bytes | None:
    """`text`, respelled if need be, or None if that is not enough."""
    kind = {"integer": "signed", "unsigned-integer": "unsigned"}.get(header.field, "real")
    kinds = ("unsigned",) * header.index_columns + (kind,) * header.value_columns
    if is_plain(text, kinds):
        return text
    # Large files, too, have comments, plus signs and Fortran's exponents.
    text = _COMMENT.sub(b"", b"\n" + text.translate(_FORTRAN_TO_C))
    text = text.replace(b" +", b" ").replace(b"\n+", b"\n")
    return text if is_plain(text, kinds) else None


def _parse(body: Iterable[bytes], header: Header, entries: int) -> list[Array] | None:
    if header.index_columns == 1:  # SciPy reads no sparse vectors
        return None
    format = "coordinate" if header.sparse else "array"
    sizes = " ".join(map(str, (*header.shape, entries) if header.sparse else (entries, 1)))
    start = f"%%MatrixMarket matrix {format} {header.field} general\n{sizes}\n".encode()
    joined = _Joined(chain([start], body))
    try:
        parsed = scipy.io.mmread(joined, spmatrix=False)
    except (ValueError, OverflowError):  # the careful parser explains, or widens the type
        parsed = None
    if joined.failure:
        raise joined.failure
    if parsed is None:
        return None
    return [*parsed.coords, parsed.data] if header.sparse else [parsed.ravel()]


class _Joined:
    """Blocks as one stream, which ends early rather than raise among SciPy's threads."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self.failure: BaseException | None = None

    def read(self, size: int) -> bytes:
        """A whole block. SciPy asks for a kilobyte, but takes more, as it does from text files."""
        try:
            return next(self._blocks, b"")
        except BaseException as error:
            self.failure = error
            return b""
