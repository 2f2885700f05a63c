"""Text files as people save them: compressed or not, with any usual encoding and line ending."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ\0": lzma}
# Only numbers and labels in ASCII or Unicode matter, and Windows code pages spell ASCII alike.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# After a #, a spreadsheet's word for a lost value, in any language, starts no comment.
_SKIPPED = re.compile(r"[\s\x1a]*+($|%|#(?!N/[A-Z]\b|N[AV]\b|[¡¿]?[^\W\da-z]++(/0)?[!?]))")
# Fortran writes 1.5D+02, and drops the letter altogether from a three-digit exponent.
_FORTRAN_EXPONENT = re.compile(r"[dDqQ]|(?<=\d)(?=[+-]\d{3}$)")
_AFTER_THE_POINT = re.compile(r"\.\d*+([eEdD][+-]?\d*+)?$")


def open_bytes(path: Path) -> Any:
    """The content of `path` as a stream, decompressed."""
    with path.open("rb") as file:
        start = file.read(8)
    modules = (module for magic, module in _DECOMPRESSORS.items() if start.startswith(magic))
    return next(modules, io).open(path, "rb")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    import chardet

    with open_bytes(path) as stream:
        found = chardet.detect(
            stream.read(1 << 16), include_encodings=_ENCODINGS, no_match_encoding="utf-8"
        )
        stream.seek(0)
        with io.TextIOWrapper(stream, found["encoding"] or "utf-8", "replace") as text:
            yield text


def is_skipped(line: str) -> bool:
    """Whether `line` is blank, a comment, or DOS's mark of the end."""
    return _SKIPPED.match(line) is not None


def is_comment(line: str) -> bool:
    return is_skipped(line) and bool(line.strip())


def check_ending(text: str) -> None:
    """Refuse `text`, the end of a file, if it stops short of the form that its numbers all have.

    Ordinary files lack a last newline too, so only numbers of a fixed form can show a cut.
    """
    *above, last = text[-(1 << 12) :].split("\n")
    if is_skipped(last) or len(above) < 4 or not re.fullmatch(r"[-+.\deEdD]", last[-1]):
        return
    *ends, end = (m[0] if (m := _AFTER_THE_POINT.search(x)) else "" for x in [*above[1:], last])
    form, *others = {re.sub(r"[\d+-]", "0", each) for each in ends}
    is_fixed = not others and len(form) > 4 and any(re.search(r"0$|[eEdD]", x) for x in ends)
    if is_fixed and len(end) < len(form) and form.startswith(re.sub(r"[\d+-]", "0", end)):
        raise ValueError(
            f"the file stops at {excerpt(last)}, with fewer digits than the lines above; it seems "
            "truncated. If it is whole, end that line with a newline"
        )


def parse_real(word: str) -> float:
    """The number that all of `word` spells in C, Python or Fortran; otherwise `ValueError`."""
    if "_" in word:  # Python alone would read 1_5 as 15
        raise ValueError(word)
    try:
        return float(word)
    except ValueError:
        word = word.replace("\N{MINUS SIGN}", "-").rstrip("\x1a")
        if "." not in word and re.search(r"\d[+-]", word):  # a range or a code, such as 1-100
            raise
        return float(_FORTRAN_EXPONENT.sub("e", word))


def excerpt(text: str) -> str:
    """`text`, quoted and short enough for a one-line message."""
    text = text.strip()
    return repr(text if len(text) <= 60 else text[:57] + "...")
