"""PETSc's binary files: matrices, vectors and index sets, one after another and without names."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._core.memory import require_memory
from .._assemble import Array, as_shape, compressed
from .._container import LoadedFile
from .._text import open_bytes

_MATRIX, _VECTOR, _INDEX_SET = 1211216, 1211214, 1211218
_NAMES = {_MATRIX: "A", _VECTOR: "b", _INDEX_SET: "indices"}
_TRUNCATED = "this PETSc file is truncated, or holds more than matrices, vectors and index sets"


def integer_type(start: bytes) -> str | None:
    """The type of the file's integers, or None if it is not PETSc's."""
    sizes = (size for size in (4, 8) if int.from_bytes(start[:size].ljust(size)) in _NAMES)
    return next((f">i{size}" for size in sizes), None)


class PetscFile(LoadedFile):
    layout = "petsc"

    def load(self) -> Iterator[tuple[str, Any]]:
        content, counts = bytearray(), Counter[int]()
        with open_bytes(self.path) as stream:
            while more := stream.read(1 << 26):
                content += more
                require_memory(len(content), "the matrix", "use a larger machine")
        for kind, array in _objects(content, str(integer_type(bytes(content[:8])))):
            counts[kind] += 1
            yield _NAMES[kind] + str(counts[kind]) * (counts[kind] > 1), array


def _objects(content: bytearray, integer: str) -> Iterator[tuple[int, Any]]:
    position, scalar_types = 0, [">f4", ">f8", ">c16"]

    def take(dtype: str, count: int) -> Array:
        nonlocal position
        start, position = position, position + count * int(dtype[2:])
        if not start <= position <= len(content):
            raise ValueError(_TRUNCATED)
        return np.frombuffer(content, dtype, count, start).astype(dtype[1:])

    def scalars(count: int) -> Array:
        """Their type is not recorded, but only one reaches the next object or the end."""
        if not count:
            return np.empty(0)
        for dtype in scalar_types:
            end = position + count * int(dtype[2:])
            if end == len(content) or integer_type(bytes(content[end : end + 8])) == integer:
                # A file has one precision, so half of its last doubles cannot pass for singles.
                scalar_types[:] = [dtype] if dtype == ">f4" else [">f8", ">c16"]
                return take(dtype, count)
        raise ValueError(_TRUNCATED)

    while position < len(content):
        kind, rows = take(integer, 2).tolist()
        if kind not in _NAMES:
            raise ValueError(_TRUNCATED)
        if kind != _MATRIX:
            yield kind, scalars(rows) if kind == _VECTOR else take(integer, rows)
            continue
        columns, entries = take(integer, 2).tolist()
        shape = as_shape([rows, columns])
        if entries == -1:  # a dense matrix, by rows
            yield kind, scalars(rows * columns).reshape(shape)
        else:
            pointers, indices = np.append(0, take(integer, rows).cumsum()), take(integer, entries)
            yield kind, compressed("csr", scalars(entries), indices, pointers, shape)
