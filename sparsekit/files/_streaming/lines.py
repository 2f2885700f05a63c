"""Reading a matrix in HDF5 in blocks that fit a budget.

A *line* is a row of a CSR matrix or a column of a CSC matrix. Either way, a run of lines comes
back as the arrays of a CSR matrix. Nothing here grows with the file, not even the pointers.
"""

import copy
import threading
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from sparsekit.kernels.host import streaming as kernels
from sparsekit.kernels.indexing import index_dtype
from sparsekit.kernels.runtime.pool import get_num_threads

from ..._core.memory import require_memory
from ..._formats import CSRMatrix
from .._assemble import Array, Positions, as_indices, check_entry_count
from .._container import Container
from .._errors import reading

# Longer blocks no longer stay in the cache between reading and multiplying.
_LONGEST_BLOCK = 1 << 19
# Unless chunks are long: one that lies across the edge of a block is copied, or inflated twice.
_CHUNKS_PER_BLOCK = 4
# With shorter blocks, further threads would only wait for Python.
_SHORTEST_SHARE = 1 << 16
# What a block costs for each entry besides its buffers: converted values and indices, and the
# temporaries of a step. A line costs about as much as an entry.
_WORKING_BYTES = 20
# Reading this many unwanted entries is quicker than making another request.
_SKIPPABLE = 1 << 13


class Block(NamedTuple):
    """The arrays of some lines. The pointers count from 0."""

    values: Array
    indices: Array
    pointers: Array

    @classmethod
    def of(cls, matrix: Any) -> "Block":
        return cls(matrix.data, matrix.indices, matrix.indptr)

    def matrix(self, width: int) -> Any:
        """SciPy's, on the same arrays."""
        return scipy.sparse.csr_array(tuple(self), shape=(len(self.pointers) - 1, width))

    def canonical(self, width: int) -> "Block":
        """Sorted and with duplicates summed, in place. A bad index raises `IndexError`."""
        if kernels.is_canonical(self.indices, self.pointers, width):
            return self
        (matrix := self.matrix(width)).sum_duplicates()
        return Block.of(matrix)


class Lines:
    """The lines of one stored matrix, in blocks of which `threads` fit in `budget` bytes."""

    def __init__(self, file: Container, name: str, stored: Any, budget: int) -> None:
        self.file, self.name, self.label = file, name, file.label_of(name)
        self.by_columns, self._closed = stored.by_columns, threading.Event()
        self.dtype, self.is_dense = stored.info.dtype, stored.info.format == "dense"
        self.count, self.width = stored.info.shape[:: -1 if self.by_columns else 1]
        self.entries: int = stored.info.stored
        self._values, self._indices, self._pointers = arrays = stored.arrays
        for array in arrays:
            array.check()
        self._chunk_bytes = max(array.chunk_bytes for array in arrays)
        self._plan(budget)

    def within(self, budget: int) -> "Lines":
        """The same lines, for a pass that needs the rest of the budget for something else."""
        lines = copy.copy(self.check_open())
        lines._plan(min(budget, self.budget))
        return lines

    def close(self) -> None:
        self._closed.set()
        self.file.close()

    def check_open(self) -> "Lines":
        if self._closed.is_set():
            raise ValueError(f"{self.label} is closed; use it inside its 'with' block")
        return self

    def new_buffers(self) -> list[Array]:
        return [np.empty(self._longest, array.dtype) for array in (self._values, self._indices)]

    def read(self, wanted: Positions, buffers: list[Array]) -> Block:
        """Rising lines of one block, and little else. Their indices have not been checked."""
        wide = self._indices.dtype.itemsize == 8
        dtype = np.dtype(np.int64) if wide else index_dtype(self.width, self._longest)
        with reading(self.label):
            if isinstance(wanted, slice):
                pointers = self._read_pointers(wanted.start, wanted.stop)
                first, last = int(pointers[0]), int(pointers[-1])
                values = self._values.read(first, last, buffers[0])
                indices = self._indices.read(first, last, buffers[1])
                pointers -= first
            else:
                values, indices, pointers = self._gather(wanted, buffers)
            return Block(values, as_indices("indices", indices, dtype), pointers.astype(dtype))

    def checked(self, block: Block) -> Block:
        """A block that `read` gave, as `Block.canonical`, and without a dense matrix's zeros."""
        if self.is_dense:
            (matrix := block.matrix(self.width)).eliminate_zeros()
            return Block.of(matrix)
        with reading(self.label):
            try:
                return block.canonical(self.width)
            except IndexError:  # validation can say which is wrong
                CSRMatrix(tuple(block), shape=(len(block.pointers) - 1, self.width))
                raise

    def _gather(self, wanted: Array, buffers: list[Array]) -> tuple[Array, Array, Array]:
        """One read for each run of nearby lines, and then the gaps are closed."""
        ends = self._read_pointers(int(wanted[0]), int(wanted[-1]) + 1)
        starts, stops = ends[wanted - wanted[0]], ends[wanted - wanted[0] + 1]
        skippable = max(_SKIPPABLE, self._chunk_bytes // self.dtype.itemsize)
        cuts = [0, *(np.flatnonzero(starts[1:] - stops[:-1] > skippable) + 1), len(wanted)]
        for array, buffer in zip((self._values, self._indices), buffers, strict=True):
            for a, b in pairwise(cuts):
                array.read(int(starts[a]), int(stops[b - 1]), buffer[starts[a] - ends[0] :])
            kernels.keep_ranges(as_bits(buffer), starts - ends[0], stops - ends[0])
        pointers = np.concatenate([[0], np.cumsum(stops - starts)])
        return buffers[0][: pointers[-1]], buffers[1][: pointers[-1]], pointers

    def _read_pointers(self, start: int, stop: int, planned: bool = True) -> Array:
        pointers = as_indices("indptr", self._pointers.read(start, stop + 1), np.dtype(np.int64))
        if (falls := pointers[1:] < pointers[:-1]).any():
            at = start + int(falls.argmax()) + 1
            raise ValueError(f"the pointers fall at position {at}; expected them never to")
        first, last = int(pointers[0]), int(pointers[-1])
        if planned and not 0 <= first <= last <= min(self.entries, first + self._longest):
            raise ValueError("the pointers have changed since the file was opened; open it again")
        return pointers

    def _plan(self, budget: int) -> None:
        """Check every pointer, and find the first line of each block."""
        # For each of two blocks, each thread that inflates holds a chunk before and after.
        decoding = min(budget // 2, 4 * self._chunk_bytes * get_num_threads())
        entry_bytes = self.dtype.itemsize + self._indices.dtype.itemsize + _WORKING_BYTES
        room, chunk = (budget - decoding) // entry_bytes, self._chunk_bytes // self.dtype.itemsize
        self.threads = max(2, min(get_num_threads(), room // max(_SHORTEST_SHARE, 2 * chunk)))
        size = max(1, min(room // self.threads, max(_LONGEST_BLOCK, _CHUNKS_PER_BLOCK * chunk)))
        self.budget, self.spare_bytes = budget, (room - self.threads * size) * entry_bytes
        self.edges, self._longest = [0], 0
        pointers = self._read_pointers(0, 0, planned=False)
        if pointers[0] != 0:
            raise ValueError(f"the pointers start at {pointers[0]}; expected 0")
        for start in range(0, self.count, size):
            pointers = self._read_pointers(start, min(start + size, self.count), planned=False)
            if pointers[-1] > self.entries:
                break
            for a, b in pairwise(cuts_within(pointers, size)):
                self.edges.append(start + b)
                self._longest = max(self._longest, int(pointers[b] - pointers[a]))
        check_entry_count(int(pointers[-1]), self.entries)
        require_memory(self.threads * self._longest * entry_bytes, "the longest row or column")


def as_bits(values: Array) -> Array:
    """For kernels that only move values, so that one for each size serves every type."""
    return values.view(f"{'u' if values.itemsize <= 8 else 'S'}{values.itemsize}")


def cuts_within(pointers: Array, size: int) -> list[int]:
    """Cut lines into runs of at most `size` entries and lines, or of a single longer line."""
    cost = pointers + np.arange(len(pointers))
    cuts = [0]
    while cuts[-1] < len(cost) - 1:
        reach = int(np.searchsorted(cost, cost[cuts[-1]] + size, side="right")) - 1
        cuts.append(max(reach, cuts[-1] + 1))
    return cuts
