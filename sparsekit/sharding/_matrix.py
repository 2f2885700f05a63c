"""A matrix packed in shards, which to the first device looks like any that it packed itself."""

import copy
from collections.abc import Sequence
from functools import cached_property, partial
from math import gcd, prod
from typing import Any, Final

import numpy as np

from sparsekit.kernels.arrays import Array, DType, HostMatrix, Vectors, type_name
from sparsekit.kernels.indexing import offsets_of, ranges_from
from sparsekit.kernels.interface import Packed, Scalars
from sparsekit.kernels.optional import Pattern, ShardBackend

from .._core.dense import cast
from .._core.extras import require
from .._core.storage import Placement
from ._balance import Lines, balance, count, widened
from ._distribution import Distribution, new_sums, rounded
from ._report import Shard

# Cuts at multiples of these keep whole the blocks that back ends look for in a matrix: Trainium's
# tiles of 128, and the nodes of up to four unknowns in a mesh.
_ALIGNMENTS: Final = 384, 128, 12, 1


class Sharding(Placement):
    """Rows or columns dealt out to `backends`, of which the first takes the operands."""

    def __init__(self, backends: Sequence[ShardBackend], axis: int) -> None:
        super().__init__(backends[0])
        self.backends, self.axis = backends, axis

    @property
    def T(self) -> "Sharding":
        """Each device gets the transpose of its own shard, so the two can pass pieces along."""
        return Sharding(self.backends, 1 - self.axis)

    def pack(self, matrix: HostMatrix, dtype: np.dtype | None, layout: str) -> Packed:
        return ShardedMatrix(self.backends, self.axis, matrix, dtype, layout)

    def pattern(self, packed: Packed) -> Pattern:
        assert isinstance(packed, ShardedMatrix)
        pairs = zip(packed.by_line.backends, packed.parts, strict=True)
        return _ShardedPattern(packed, packed.axis, [each.pattern(part) for each, part in pairs])


class ShardedMatrix(Packed):
    """A CSR or BSR matrix, cut along `axis`. A shard that gets no lines is reported, not packed."""

    def __init__(
        self,
        backends: Sequence[ShardBackend],
        axis: int,
        matrix: HostMatrix,
        dtype: np.dtype | None,
        layout: str,
    ) -> None:
        self.axis, self.shape, self.block_values = axis, matrix.shape, prod(matrix.data.shape[1:])
        size = getattr(matrix, "blocksize", (1, 1))[axis]
        steps = [alignment // gcd(alignment, size) for alignment in _ALIGNMENTS]
        partition = balance(line_weights(matrix, axis), len(backends), steps)
        self._used = [at for at, lines in enumerate(partition) if count(lines)] or [0]
        self.parts: list[Packed] = []
        self.shards: list[Shard] = []
        used_lines, used_entries = [], []
        for at, (backend, lines) in enumerate(zip(backends, partition, strict=True)):
            part, entries = _part(matrix, axis, lines)
            own = widened(lines, size, matrix.shape[axis])
            self.shards.append(Shard(backend.name, part.shape, part.data.size, own))
            if at in self._used:
                # With no blocks to go by, "auto" might choose a layout that the others have not.
                own_layout = layout if part.nnz else part.format
                self.parts.append(backend.pack(part, dtype, own_layout))
                used_lines.append(own)
                used_entries.append(entries)
        used = [backends[at] for at in self._used]
        self.root, self.dtype = backends[0], self.parts[0].dtype
        self.layout = "+".join(dict.fromkeys(part.layout for part in self.parts))
        self.by_line = Distribution(used, used_lines, self.root)
        self.by_entry = Distribution(used, used_entries, self.root)
        indices = matrix.indices[: matrix.indptr[-1]]
        self._structure = type(matrix), indices.copy(), matrix.indptr.copy()

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def place(self, dense: Array) -> list[Array]:
        """What each shard needs of an operand that is on the host or on the first device."""
        return self.by_line.scatter(dense) if self.axis else self.by_line.broadcast(dense)

    def launch(self, pieces: Sequence[Array]) -> list[Array]:
        """Start and time each shard's product, waiting for none."""
        results, backends = [], self.by_line.backends
        for at, backend, part, piece in zip(self._used, backends, self.parts, pieces, strict=True):
            result, self.shards[at]._stopwatch = backend.timed(partial(self._product, part, piece))
            results.append(result)
        return results

    def narrow_type(self, dense: Array) -> str | None:
        """The 16-bit type of a product by columns, whose terms stay in float32 until summed."""
        name = self.dtype.name
        is_narrow = name in ("float16", "bfloat16") and type_name(dense.dtype) == name
        return name if self.axis and is_narrow else None

    def multiply(
        self, dense: Array, out: Array | None = None, alpha: complex = 1, beta: complex = 0
    ) -> Array:
        if out is not None and out.dtype.itemsize > dense.dtype.itemsize:
            dense = cast(dense, type_name(out.dtype))
        product = self._gather(self.launch(self.place(dense)))
        if narrow := self.narrow_type(dense):
            product = rounded(product, narrow)
        product = self.root.to_device(product if alpha == 1 else _scaled(alpha, product))
        if out is None:
            return product
        if beta != 0:
            product = product + _scaled(beta, out)
        if _is_wider(product.dtype, out.dtype):
            raise TypeError(
                f"out has dtype {out.dtype}, which cannot hold the {product.dtype} result"
            )
        out[...] = product
        return out

    def apply(self, x: Vectors, out: Vectors, against: Vectors | None = None) -> Scalars | None:
        root, pairs = self.root, zip(self.parts, self.place(self.root.columns(x)), strict=True)
        product = self._gather([part.multiply(piece) for part, piece in pairs])
        root.columns(out)[...] = root.to_device(product)
        return None if against is None else root.dot(against, out)

    def with_values(self, values: np.ndarray) -> "ShardedMatrix":
        other, blocks = copy.copy(self), values.reshape(-1, self.block_values)
        pairs = zip(self.parts, self.by_entry.lines, strict=True)
        other.parts = [part.with_values(blocks[entries].ravel()) for part, entries in pairs]
        other.shards = list(map(copy.copy, self.shards))
        return other

    def unpack(self) -> HostMatrix:
        kind, indices, indptr = self._structure
        parts = [part.unpack().data for part in self.parts]
        data = np.empty((len(indices), *parts[0].shape[1:]), parts[0].dtype)
        for entries, values in zip(self.by_entry.lines, parts, strict=True):
            data[entries] = values
        return kind((data, indices.copy(), indptr.copy()), self.shape)

    def _product(self, part: Packed, piece: Array) -> Array:
        if not self.narrow_type(piece):
            return part.multiply(piece)
        return part.multiply(piece, new_sums(piece, (part.shape[0], *piece.shape[1:])))

    def _gather(self, results: Sequence[Array]) -> Array:
        return self.by_line.reduce(results) if self.axis else self.by_line.gather(results)


class _ShardedPattern(Pattern):
    """Each call deals its values out anew. The transpose has the same shards, by the other axis."""

    def __init__(self, matrix: ShardedMatrix, axis: int, parts: list[Pattern]) -> None:
        self._matrix, self._axis, self._parts = matrix, axis, parts

    @cached_property
    def T(self) -> "_ShardedPattern":
        return _ShardedPattern(self._matrix, 1 - self._axis, [part.T for part in self._parts])

    def multiply(self, values: Array, dense: Array) -> Array:
        matrix, by_line, batch = self._matrix, self._matrix.by_line, len(values)
        size = matrix.block_values
        name = type_name(dense.dtype)
        if self._axis and dense.dtype.itemsize == 2:  # Terms that cancel must not be rounded first.
            values, dense = cast(values, "float32"), cast(dense, "float32")
        stored = matrix.by_entry.scatter(values.reshape(batch, values.shape[1] // size, size), 1)
        pieces = by_line.scatter(dense, 1) if self._axis else by_line.broadcast(dense)
        results = [
            part.multiply(own.reshape(batch, own.shape[1] * size), piece)
            for part, own, piece in zip(self._parts, stored, pieces, strict=True)
        ]
        product = (
            rounded(by_line.reduce(results), name) if self._axis else by_line.gather(results, 1)
        )
        return matrix.root.to_device(product)

    def sample(self, left: Array, right: Array) -> Array:
        matrix, by_line, batch = self._matrix, self._matrix.by_line, len(left)
        size = matrix.block_values
        lefts = by_line.broadcast(left) if self._axis else by_line.scatter(left, 1)
        rights = by_line.scatter(right, 1) if self._axis else by_line.broadcast(right)
        samples = [
            part.sample(*pair) for part, *pair in zip(self._parts, lefts, rights, strict=True)
        ]
        blocks = [each.reshape(batch, each.shape[1] // size, size) for each in samples]
        joined = matrix.by_entry.gather(blocks, 1)
        return matrix.root.to_device(joined.reshape(batch, joined.shape[1] * size))


def line_weights(matrix: HostMatrix, axis: int) -> np.ndarray:
    """The entries or blocks in each row of them, or in each column."""
    if not axis:
        return np.asarray(np.diff(matrix.indptr))
    width = matrix.shape[1] // getattr(matrix, "blocksize", (1, 1))[1]
    return np.bincount(matrix.indices[: matrix.indptr[-1]], minlength=width)


def _part(matrix: HostMatrix, axis: int, lines: Lines) -> tuple[HostMatrix, Lines]:
    """Some rows or columns of blocks, numbered from 0, and which of the stored blocks they have."""
    indptr, indices = matrix.indptr, matrix.indices[: matrix.indptr[-1]]
    shape, blocksize = list(matrix.shape), getattr(matrix, "blocksize", (1, 1))
    entries: Lines
    if axis:
        local = np.full(shape[1] // blocksize[1], -1, indices.dtype)
        local[lines] = np.arange(count(lines))
        indices = local[indices]
        entries = np.flatnonzero(indices >= 0)
        pointers = np.searchsorted(entries, indptr)
    else:
        starts, stops = indptr[:-1][lines], indptr[1:][lines]
        pointers = offsets_of(stops - starts)
        if isinstance(lines, slice):
            entries = slice(indptr[lines.start], indptr[lines.stop])
        else:
            entries = ranges_from(starts, stops - starts)
    shape[axis] = count(lines) * blocksize[axis]
    arrays = matrix.data[entries], indices[entries], pointers.astype(indptr.dtype)
    return type(matrix)(arrays, tuple(shape)), entries


def _scaled(factor: complex, array: Array) -> Array:
    """NumPy would widen bfloat16 for a real factor."""
    with np.errstate(all="ignore"):
        product = factor * array
    return product if isinstance(factor, complex) else rounded(product, type_name(array.dtype))


def _is_wider(dtype: DType, other: Any) -> bool:
    if isinstance(dtype, np.dtype):
        return not np.can_cast(dtype, other)
    return bool(require("torch").promote_types(dtype, other) != other)
