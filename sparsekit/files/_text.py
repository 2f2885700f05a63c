"""Text files as people save them: compressed or not, in any encoding, with any line ending."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_WIDE_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A lost value, in any language, and not a comment.
_SPREADSHEET_ERROR = re.compile(r"#(N/[A-Z]\b|NV\b|[¡¿]?[^\W\da-z]+(/0)?[!?])")
# Fortran writes 1.5D+02, and drops the letter altogether from a three-digit exponent.
_FORTRAN_REAL = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))[dDqQ]([+-]?\d+)|([+-]?\d*\.\d+)([+-]\d{3})")


@contextmanager
def open_text(path: Path) -> Iterator[BinaryIO]:
    """The content of `path`, decompressed, in an encoding that extends ASCII."""
    with path.open("rb") as file:
        stream: Any = file
        for magic, decompress in _DECOMPRESSORS.items():
            if file.peek(8).startswith(magic):
                stream = decompress(file)
                break
        start = stream.peek(4)[:4]
        if start.startswith(codecs.BOM_UTF8):
            stream.read(len(codecs.BOM_UTF8))
        elif encoding := _wide_encoding(start):
            stream = codecs.EncodedFile(stream, "utf-8", encoding, errors="replace")
        try:
            yield stream
        finally:
            stream.close()


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _WIDE_ENCODINGS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, ASCII in UTF-16 has every other byte zero.
    zeros = bytes(byte == 0 for byte in start)
    return {b"\0\1\0\1": "utf-16-le", b"\1\0\1\0": "utf-16-be"}.get(zeros)


def decode(text: bytes) -> str:
    """Only numbers matter, so anything that is not UTF-8 may as well be Windows' default."""
    try:
        decoded = text.decode()
    except UnicodeDecodeError:
        decoded = text.decode("cp1252", errors="replace")
    return decoded.replace("\N{MINUS SIGN}", "-").replace("\x1a", "")  # DOS's end-of-file mark


def numbered_lines(text: bytes, first: int = 1) -> Iterator[tuple[int, str]]:
    """Each line that is neither blank nor a comment, with its number."""
    for number, line in enumerate(io.StringIO(decode(text), newline=None), first):
        stripped = line.lstrip()
        if stripped and (stripped[0] not in "%#" or _SPREADSHEET_ERROR.match(stripped)):
            yield number, line.rstrip("\n")


def parse_real(word: str) -> float:
    """The number that all of `word` spells in C, Python or Fortran; otherwise `ValueError`."""
    if "_" in word:  # Python alone would read 1_5 as 15
        raise ValueError(word)
    try:
        return float(word)
    except ValueError:
        if match := _FORTRAN_REAL.fullmatch(word):
            return float("e".join(filter(None, match.groups())))
        raise


def excerpt(text: str) -> str:
    """`text`, quoted and short enough for a one-line message."""
    text = text.strip()
    return repr(text if len(text) <= 60 else text[:57] + "...")
