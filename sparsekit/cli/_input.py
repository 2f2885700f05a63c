"""The options by which every command finds its matrix."""

import argparse
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from .._core.memory import available_memory
from ..files._container import Container, ReadOptions
from ..files._detect import open_container
from ..files._streaming.matrix import DEFAULT_MAX_MEMORY, can_stream, stream

# A command holds about this many copies of a matrix that it has loaded.
_WORKING_COPIES = 4


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=file_path, metavar="FILE", help="any file or folder that sparsekit.load reads"
    )
    add = parser.add_argument_group("reading").add_argument
    add("--name", help="which matrix, if the file holds several")
    add(
        "--max-memory",
        type=_megabytes,
        metavar="MB",
        help="stream a CSR or CSC matrix in HDF5 within this budget",
    )
    add("--orientation", choices=("csr", "csc"), help="of bare arrays that do not tell")
    add("--shape", type=int, nargs=2, metavar=("M", "N"), help="of bare arrays that do not tell")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', for an ambiguous table")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether an ambiguous table starts with a heading",
    )
    add(
        "--index",
        action=argparse.BooleanOptionalAction,
        help="whether an ambiguous table has a column of row numbers",
    )
    add("--follow-external", action="store_true", help="follow HDF5 links to other files")


def file_path(text: str) -> Path:
    if text == "-":
        raise argparse.ArgumentTypeError(
            "'-' is not supported for standard input and output; name a file"
        )
    return Path(text)


def _megabytes(text: str) -> float:
    try:
        if 0 < (value := float(text)) < float("inf"):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of megabytes")


def opened(path: Path, arguments: argparse.Namespace) -> closing[Container]:
    options = ReadOptions(**{key.name: getattr(arguments, key.name) for key in fields(ReadOptions)})
    return closing(open_container(path, options))


def load_or_stream(
    container: Container, name: str, max_memory: float | None, progress: bool | None
) -> Any:
    """The matrix, left on disk if the user gave a budget or it would crowd the memory."""
    info = container.describe(name)
    large = _WORKING_COPIES * info.stored * (info.dtype.itemsize + 4) > available_memory()
    if max_memory or (large and can_stream(container, name)):
        return stream(container, name, max_memory or DEFAULT_MAX_MEMORY, progress)
    return container.read(name)
