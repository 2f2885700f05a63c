"""What commands print and draw."""

import argparse
import errno
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._core.extras import require
from ..files._atomic import check_writable, replacing
from ..files._errors import error_text

BAD_INPUT = 2
_IMAGE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".eps")


def print_error(error: BaseException, as_json: bool) -> None:
    message = " ".join(error_text(error).split())
    print_note(message)
    if as_json:
        print_json({"error": message})


def print_note(message: object) -> None:
    print(f"sparsekit: {printable(message)}", file=sys.stderr)


def printable(text: object) -> str:
    """`text` with its control characters spelt out, since a file's names could drive a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def print_json(report: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so those become null."""
    text = json.dumps(report, default=lambda from_numpy: from_numpy.tolist())
    print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def shape_text(shape: Sequence[int]) -> str:
    return " x ".join(f"{extent:,}" for extent in shape)


def check_plot(arguments: argparse.Namespace, *others: Path | None) -> None:
    """Fail before the work rather than after it. The command reads or writes the `others`."""
    if (path := arguments.plot) is None:
        return
    if path.suffix.lower() not in _IMAGE_SUFFIXES:
        raise ValueError(
            f"--plot is {path}; expected a name ending in {', '.join(_IMAGE_SUFFIXES)}"
        )
    if check_writable(path) in [other.expanduser().resolve() for other in others if other]:
        raise ValueError(f"--plot is {path}, which the command reads or writes; choose another")
    _check_vacant(arguments)
    require("matplotlib.figure")


@contextmanager
def plotting(arguments: argparse.Namespace) -> Iterator[Any]:
    """Yield the axes of a figure that is then saved. It needs no display."""
    figure = require("matplotlib.figure").Figure(layout="constrained")
    yield figure.add_subplot()
    with replacing(arguments.plot) as draft:
        _check_vacant(arguments)
        figure.savefig(draft, format=arguments.plot.suffix.lower()[1:], dpi=150)


def _check_vacant(arguments: argparse.Namespace) -> None:
    if arguments.plot.exists() and not arguments.overwrite:
        reason = "The file exists; pass --overwrite to replace it"
        raise FileExistsError(errno.EEXIST, reason, str(arguments.plot))
