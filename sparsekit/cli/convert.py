"""Write the matrix in a file to another file, streaming where the formats allow."""

import argparse
import sys

from ..files._container import Container
from ..files._conversion import convert
from ..files._destination import COMPRESSIONS, FILE_FORMATS, Destination
from ..files._detect import choose
from ..files._streaming.matrix import DEFAULT_MAX_MEMORY
from ._input import add_input_arguments, describe, file_path, opened
from ._output import printable, shape_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "output", type=file_path, metavar="OUTPUT", help=".h5, .h5ad, .mtx, .mtx.gz or .npz"
    )
    add = parser.add_argument_group("writing").add_argument
    add("--output-name", metavar="NAME", help="the matrix's name in an HDF5 file")
    add("--format", choices=FILE_FORMATS, help="by default, from the suffix of OUTPUT")
    add("--sparse-format", choices=("csr", "csc", "coo"), help="how to order the entries")
    add("--compression", choices=COMPRESSIONS, help="for HDF5; a .npz file takes gzip")
    add("--checksum", action=argparse.BooleanOptionalAction, help="for HDF5; on by default")
    add("--overwrite", action="store_true", help="replace a matrix of the same name")


def run(arguments: argparse.Namespace) -> int:
    destination = Destination(
        arguments.output,
        arguments.output_name,
        format=arguments.format,
        compression=arguments.compression,
        checksum=arguments.checksum,
        overwrite=arguments.overwrite,
    )
    with opened(arguments.file, arguments) as container:
        name = choose(container, arguments.name)
        info = describe(container, name)
        if destination.is_in(container.path):
            _check_in_place(container, name, destination, arguments.output_name)
        destination.metadata = info.metadata
        if info.metadata and not destination.is_hdf5:
            destination.left_out.append("the metadata")
        streamed, turned = convert(
            container,
            name,
            destination,
            sparse_format=arguments.sparse_format,
            max_memory=arguments.max_memory or DEFAULT_MAX_MEMORY,
            progress=sys.stderr.isatty(),
        )
    how = f"{destination.format}, {'streamed' if streamed else 'through memory'}"
    how += ", transposed to have cells or samples in rows" * turned
    shape = shape_text(info.shape[::-1] if turned else info.shape)
    print(f"wrote {printable(arguments.output)}: {shape}, {how}")
    if destination.left_out:
        print(f"left out: {printable(', '.join(dict.fromkeys(destination.left_out)))}")
    return 0


def _check_in_place(
    source: Container, name: str, destination: Destination, output_name: str | None
) -> None:
    """Refuse to lose anything of the input but the matrix itself, or one that the user named."""
    if destination.replaces_whole_file():
        if not source.holds_only(name):
            raise ValueError(
                f"{destination.path} is the input, and whatever it holds besides the matrix would "
                "be lost; choose another OUTPUT"
            )
    elif output_name is None and destination.name != name and source.holds(destination.name):
        raise ValueError(
            f"{destination.path} is the input, and {name!r} would replace {destination.name!r} in "
            "it; say where it goes with --output-name"
        )
