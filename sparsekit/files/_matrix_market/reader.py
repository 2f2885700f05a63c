"""A Matrix Market file as a container of one matrix."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sparsekit.files._assemble import Array, coordinates, index_dtype, mirrored
from sparsekit.files._container import MatrixInfo, SingleMatrix
from sparsekit.files._matrix_market import careful, fast
from sparsekit.files._matrix_market.header import LONGEST_LINE, Header, read_header
from sparsekit.files._memory import require_memory
from sparsekit.files._text import open_text

BLOCK_BYTES = 1 << 20
# Below this many entries, Python is done before the fast path's compiled code has loaded.
FEWEST_FOR_FAST = 10_000

_MOST_ENTRIES_PER_BYTE = 2  # even compressed, nearly always


class MatrixMarketFile(SingleMatrix):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path
        with open_text(path) as stream:
            self._header, _ = read_header(stream)

    def describe(self, name: str) -> MatrixInfo:
        header = self._header
        if header.sparse:
            return MatrixInfo(
                "matrix-market", "coo", (*header.shape, 1)[:2], header.dtype, header.entries
            )
        return MatrixInfo("matrix-market", "dense", header.shape, header.dtype, header.entries)

    def read(self, name: str) -> Any:
        header = self._header
        require_memory(
            _peak_bytes(header),
            f"reading the {header.entries:,} entries that line {header.lines} declares",
            "check that line",
        )
        # The fast parser allocates what the header declares, so the file must be able to hold it.
        credible = (
            FEWEST_FOR_FAST <= header.entries <= _MOST_ENTRIES_PER_BYTE * self._path.stat().st_size
        )
        *indices, values = (
            credible and fast.parse_all(self._blocks(), header)
        ) or self._by_blocks()
        if not header.sparse:
            return _dense(values, header)
        rows, columns = indices if len(indices) == 2 else (indices[0], np.zeros_like(indices[0]))
        return coordinates(values, rows, columns, (*header.shape, 1)[:2], header.symmetry)

    def _by_blocks(self) -> list[Array]:
        """Allocate only for what is there, and parse slowly only the blocks that need it."""
        header, pieces, found = self._header, [], 0
        line, declared = (
            header.lines + 1,
            f"line {header.lines} declares {header.entries:,} entries",
        )
        for block in self._blocks():
            piece = fast.parse_block(block, header) if header.entries >= FEWEST_FOR_FAST else None
            pieces.append(piece or careful.parse_block(block, line, header))
            line += block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")
            found += len(pieces[-1][-1])
            if found > header.entries:
                raise ValueError(
                    f"{declared} and the file holds {found:,} or more; correct that line"
                )
        if found < header.entries:
            raise ValueError(
                f"{declared} and the file holds {found:,}; it is truncated, or that line is wrong"
            )
        *indices, values = zip(*pieces, strict=True)
        return [*map(np.concatenate, indices), careful.join_values(values)]

    def _blocks(self) -> Iterator[bytes]:
        """What follows the header, in at least one block of whole lines."""
        with open_text(self._path) as stream:
            _, rest = read_header(stream)
            while more := stream.read(BLOCK_BYTES):
                # A final carriage return may be half of a pair.
                if end := (more.rfind(b"\n") + 1) or (more.rfind(b"\r", 0, -1) + 1):
                    yield rest + memoryview(more)[:end]
                    rest = more[end:]
                elif len(rest := rest + more) > LONGEST_LINE:
                    raise ValueError(
                        f"a line is over {LONGEST_LINE:,} bytes long; expected one entry a line"
                    )
            yield rest + b"\n"


def _peak_bytes(header: Header) -> int:
    """The blocks and their concatenation exist together, and so do a triangle and the whole."""
    entry = header.dtype.itemsize + header.index_columns * index_dtype(*header.shape).itemsize
    return header.entries * entry * (2 if header.symmetry == "general" else 3)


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
