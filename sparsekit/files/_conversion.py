"""From one file to another, in blocks where both formats allow it."""

from .._core.progress import progress_bar
from ._container import Container
from ._destination import Destination
from ._errors import FileFormatError, reading
from ._labels import Labels
from ._save import can_take_blocks, check_request, check_room, write
from ._streaming.matrix import can_stream, stream


def convert(
    source: Container,
    name: str,
    destination: Destination,
    *,
    sparse_format: str | None,
    max_memory: float,
    progress: bool,
) -> tuple[bool, bool]:
    """Copy the matrix `name` with all that can go along, and list the rest in the `destination`.

    Return whether it streamed, and whether it was transposed to have its cells in rows.
    """
    check_room(destination)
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
        is_dense_hdf5 = source.describe(name).format == "dense" and source.streamable(name)
    destination.labels = labels[::-1] if turns else labels
    check_request(destination, [each.size for each in destination.labels], sparse_format)

    streams = can_stream(source, name) or bool(is_dense_hdf5 and sparse_format)
    if streams and can_take_blocks(destination, sparse_format):
        matrix = stream(source, name, max_memory, None if progress else False)
        write(destination, matrix.T if turns else matrix, sparse_format)
        return True, turns

    with progress_bar("converting", 2, "steps", progress, leave=False) as advance:
        with reading(source.label_of(name)):
            loaded = source.read(name).T if turns else source.read(name)
        advance(1)
        if sparse_format is None and destination.is_hdf5 and getattr(loaded, "format", "") == "coo":
            # Coordinates cannot be streamed, and are the smaller only if most rows are empty.
            sparse_format = "csr" if loaded.shape[0] <= max(8 * loaded.nnz, 1 << 20) else None
        write(destination, loaded, sparse_format)
    return False, turns


def _read(labels: Labels, destination: Destination) -> Labels:
    """Damaged labels need not cost the matrix."""
    try:
        names, table = labels.names, labels.read_table()
    except FileFormatError as error:
        destination.left_out.append(f"labels that cannot be read ({error})")
        return Labels(labels.size, origin=labels.origin)
    return Labels(labels.size, lambda: names, lambda: table, labels.origin)
