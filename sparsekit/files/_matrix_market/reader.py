"""A Matrix Market file as a container of one matrix."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np

from sparsekit.kernels.indexing import index_dtype
from sparsekit.kernels.runtime.pool import get_num_threads

from ..._core.memory import require_memory
from .._assemble import Array, coordinates, mirrored
from .._container import Container, MatrixInfo
from .._text import check_ending, open_text
from .._threads import map_ahead
from . import careful, fast
from .header import LONGEST_LINE, Header, read_header

BLOCK_BYTES = 1 << 20
# Below this many entries, Python is done before the compiled parser has loaded.
FEWEST_FOR_FAST = 10_000

_MOST_THREADS = 8  # more would wait for the one that reads


class MatrixMarketFile(Container):
    @cached_property
    def _header(self) -> Header:
        with open_text(self.path) as stream:
            return read_header(stream)

    def _describe(self, name: str) -> MatrixInfo:
        header = self._header
        kind, shape = ("coo", (*header.shape, 1)[:2]) if header.sparse else ("dense", header.shape)
        return MatrixInfo("matrix-market", kind, shape, header.dtype, header.entries)

    def _read(self, name: str) -> Any:
        header = self._header
        entry = header.dtype.itemsize + header.index_columns * index_dtype(*header.shape).itemsize
        require_memory(  # a triangle and the whole matrix exist together
            header.entries * entry * (1 if header.symmetry == "general" else 4),
            f"reading the {header.entries:,} entries that line {header.lines} declares",
            "check that line, or use a larger machine: only HDF5 can be streamed",
        )
        with closing(self._pieces()) as pieces:
            *indices, values = _join(pieces, header, self.path.stat().st_size)
        if not header.sparse:
            return _dense(values, header)
        rows, columns = indices if len(indices) == 2 else (indices[0], np.zeros_like(indices[0]))
        return coordinates(values, rows, columns, (*header.shape, 1)[:2], header.symmetry)

    def _pieces(self) -> Generator[list[Array], None, None]:
        """The indices and values of each block. Only the blocks that need it are parsed slowly."""
        header, line = self._header, self._header.lines + 1

        def attempt(block: str) -> tuple[str, Any]:
            worthwhile = header.entries >= FEWEST_FOR_FAST
            return block, fast.parse_block(block.encode(), header) if worthwhile else None

        threads = min(get_num_threads(), _MOST_THREADS)
        with closing(map_ahead(attempt, self._blocks(), threads, 2 * threads)) as attempts:
            for block, parsed in attempts:
                yield parsed[0] if parsed else careful.parse_block(block, line, header)
                line += parsed[1] if parsed else block.count("\n")

    def _blocks(self) -> Iterator[str]:
        """What follows the header, in blocks of whole lines."""
        with open_text(self.path) as stream:
            read_header(stream)
            while block := stream.read(BLOCK_BYTES):
                if len(rest := stream.readline(LONGEST_LINE)) == LONGEST_LINE:
                    raise ValueError(f"a line is over {LONGEST_LINE:,} bytes; expected one entry")
                check_ending(block := block + rest)
                yield block if block.endswith("\n") else f"{block}\n"


def _join(pieces: Iterable[list[Array]], header: Header, file_size: int) -> list[Array]:
    """Join the columns of `pieces`, allocating only what the file gives reason to expect."""
    dtypes = [index_dtype(*header.shape)] * header.index_columns + [header.dtype]
    columns = [np.empty(min(header.entries, file_size), dtype) for dtype in dtypes]
    declared = f"line {header.lines} declares {header.entries:,} entries"
    found, widened = 0, {}
    for piece in pieces:
        start, found = found, found + len(piece[-1])
        if found > header.entries:
            raise ValueError(f"{declared} and the file holds {found:,} or more; correct that line")
        for column, part in zip(columns, piece, strict=True):
            if found > len(column):  # a file that compresses to under a byte an entry
                column.resize(min(header.entries, 2 * found), refcheck=False)
            if part.dtype == column.dtype:
                column[start:found] = part
            else:
                widened[start] = part
    if found < header.entries:
        raise ValueError(
            f"{declared} and the file holds {found:,}; it is truncated, or that line is wrong"
        )
    if widened:  # NumPy would join int64 and uint64 as float64, and round
        values = columns[-1].tolist()
        for start, part in widened.items():
            values[start : start + len(part)] = part.tolist()
        columns[-1] = careful.pack_values(values, header.dtype)
    return columns


def _dense(values: Array, header: Header) -> Array:
    """The values run down the columns, of the lower triangle only if there is a symmetry."""
    if header.symmetry == "general":
        return values.reshape(header.shape, order="F")
    n = header.shape[0]
    columns, rows = np.triu_indices(n, k=int(header.symmetry == "skew-symmetric"))
    dense = np.zeros((n, n), values.dtype)
    dense[columns, rows] = mirrored(values, header.symmetry)
    dense[rows, columns] = values
    return dense
