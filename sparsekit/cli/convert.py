"""Write the matrix in a file to another file, streaming where the formats allow."""

import argparse
import sys

from .._core.progress import progress_bar
from ..files._container import Container
from ..files._destination import COMPRESSIONS, FILE_FORMATS, Destination
from ..files._detect import choose
from ..files._errors import FileFormatError, reading
from ..files._labels import Labels
from ..files._save import can_take_blocks, check_request, check_room, write
from ..files._streaming.matrix import DEFAULT_MAX_MEMORY, can_stream, stream
from ._input import add_input_arguments, file_path, opened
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
    with opened(arguments.file, arguments) as source:
        name = choose(source, arguments.name)
        if destination.is_in(source.path):
            _check_in_place(source, name, destination, arguments.output_name)
        check_room(destination)
        turns = _take_along(source, name, destination)
        shape = [each.size for each in destination.labels]
        check_request(destination, shape, arguments.sparse_format)
        streamed = _copy(source, name, destination, turns, arguments)
    how = f"{destination.format}, {'streamed' if streamed else 'through memory'}"
    how += ", transposed to have cells or samples in rows" * turns
    print(f"wrote {printable(arguments.output)}: {shape_text(shape)}, {how}")
    if destination.left_out:
        print(f"left out: {printable(', '.join(dict.fromkeys(destination.left_out)))}")
    return 0


def _take_along(source: Container, name: str, destination: Destination) -> bool:
    """Give the `destination` all that can go with the matrix, and list the rest in it.

    Return whether the matrix must be transposed to have its cells in rows.
    """
    destination.metadata = source.describe(name).metadata
    if destination.metadata and not destination.is_hdf5:
        destination.left_out.append("the metadata")
    is_anndata = destination.format == "anndata"
    with reading(source.label_of(name)):
        labels, kept = source.labels(name), []
        turns = is_anndata and labels[-1].are_samples
        labels = tuple(_read(x, destination) if is_anndata else Labels(x.size) for x in labels)
        if is_anndata and not destination.keeps_earlier_file():
            destination.companions = source.companions(name)
            kept = [*destination.companions, *(path for each in labels for path in each.origin)]
        if not destination.is_in(source.path):
            destination.left_out += source.besides(name, kept)
    destination.labels = labels[::-1] if turns else labels
    return turns


def _read(labels: Labels, destination: Destination) -> Labels:
    """Damaged labels need not cost the matrix."""
    try:
        names, table = labels.names, labels.read_table()
    except FileFormatError as error:
        destination.left_out.append(f"labels that cannot be read ({error})")
        return Labels(labels.size, origin=labels.origin)
    return Labels(labels.size, lambda: names, lambda: table, labels.origin)


def _copy(
    source: Container, name: str, to: Destination, turns: bool, arguments: argparse.Namespace
) -> bool:
    """Write the matrix, and return whether it went in blocks."""
    format, is_matrix = arguments.sparse_format, len(to.labels) == 2
    streams = can_stream(source, name) or (format and is_matrix and source.streamable(name))
    if streams and can_take_blocks(to, format):
        matrix = stream(source, name, arguments.max_memory or DEFAULT_MAX_MEMORY, progress=None)
        write(to, matrix.T if turns else matrix, format)
        return True
    with progress_bar("converting", 2, "steps", sys.stderr.isatty(), leave=False) as advance:
        loaded = source.read(name).T if turns else source.read(name)
        advance(1)
        if format is None and to.is_hdf5 and getattr(loaded, "format", "") == "coo":
            # Coordinates cannot be streamed, and are the smaller only if most rows are empty.
            format = "csr" if loaded.shape[0] <= max(8 * loaded.nnz, 1 << 20) else None
        write(to, loaded, format)
    return False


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
