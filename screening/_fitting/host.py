"""A fitted tensor in the host's memory, and in a temporary HDF5 file as far as it does not fit."""

import tempfile
import threading
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.runtime.operands import cache_aligned

from .._kernels import fitting
from .._kernels.fitting import SPARE_ROWS, TILE, WIDTH
from .._room import scratch_folder
from .._threads import in_order
from .orbitals import MOST_ORBITALS, Term
from .products import Products

# Multiplications below which starting threads costs more than it saves.
_WORTH_THREADS: Final = 1 << 22


class HostBlocks:
    """The blocks of `WIDTH` auxiliary functions, of which as many stay in memory as `budget` holds.

    A tier is a pair of arrays or datasets, (blocks, rows, WIDTH), in float64 and in float32.
    """

    def __init__(self, products: Products, count: int, budget: float) -> None:
        self._partners, self._count, self._n = products.partners(), count, len(products.rows)
        self._heights = products.n_doubles, len(products) - products.n_doubles
        self._block_nbytes = block_nbytes(products)
        self.nbytes = count * self._block_nbytes
        budget = max(budget, 0)
        resident = count if self.nbytes <= budget else int(budget // self._block_nbytes)
        self._tiers = self._in_memory(resident), self._on_disk(count - resident)

    @property
    def resident_nbytes(self) -> int:
        doubles = self._tiers[0][0]
        return len(doubles) * self._block_nbytes if isinstance(doubles, np.ndarray) else 0

    def write(self, first_row: int, values: NDArray[np.float64]) -> None:
        """Set whole rows, which are all of one precision."""
        is_single = first_row >= self._heights[0]
        first_row -= is_single * self._heights[0]
        rows = slice(first_row, first_row + len(values))
        blocks = values.reshape(len(values), -1, WIDTH).swapaxes(0, 1)
        split = np.split(blocks, [len(self._tiers[0][0])])
        for tier, part in zip(self._tiers, split, strict=True):
            if len(part):
                target = tier[is_single]
                target[:, rows] = part.astype(target.dtype, copy=False)

    def read(self, block: int) -> NDArray[np.float64]:
        """(rows + 1, WIDTH), with zeros in the last row."""
        return np.concatenate([*self._block(block), np.zeros((1, WIDTH))])

    def vacate(self) -> None:
        """Move what is in memory to disk."""
        if self.resident_nbytes:
            arrays, rest = self._tiers
            datasets = self._on_disk(len(arrays[0]))
            for dataset, array in zip(datasets, arrays, strict=True):
                dataset[...] = array
            self._tiers = datasets, rest

    def contract(
        self, packed: NDArray[np.float64], terms: Sequence[Sequence[Term]], threads: int
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """J by row for each of `packed`, and K for each sum of `terms`.

        The terms of a sum are all symmetric, or none is. A thread takes a block at a time. Blocks
        are added in order, so the result depends neither on the threads' number nor on their pace.
        """
        n, local = self._n, threading.local()
        tiled = [[_Tiled(term) for term in each] for each in terms]
        widths = [term.width for each in tiled for term in each]
        sizes = n * WIDTH, *[(n + SPARE_ROWS) * max(widths, default=0) * WIDTH] * 2

        def of_block(index: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
            if not hasattr(local, "buffers"):
                local.buffers = [cache_aligned((size,), np.float64) for size in sizes]
            block, J, K = self._block(index), np.empty_like(packed), np.zeros((len(terms), n, n))
            fitting.coulomb(*block, packed, J)
            for total, each in zip(K, tiled, strict=True):
                for term in each:
                    term.add_exchange(block, self._partners, local.buffers, total)
            return J, K

        if self.nbytes / 8 * (len(packed) + sum(widths)) <= _WORTH_THREADS:
            threads = 1
        J, K = np.zeros_like(packed), np.zeros((len(terms), n, n))
        for parts in in_order(of_block, range(self._count), threads):
            J += parts[0]
            K += parts[1]
        for total, each in zip(K, tiled, strict=True):
            if all(term.is_symmetric for term in each):
                total[...] = np.tril(total) + np.tril(total, -1).T
        return J, K

    def _block(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        first, second = self._tiers
        tier, index = (first, index) if index < len(first[0]) else (second, index - len(first[0]))
        return tier[0][index], tier[1][index]

    def _shapes(self, count: int) -> list[tuple[tuple[int, int, int], Any]]:
        doubles, singles = self._heights
        return [((count, doubles, WIDTH), np.float64), ((count, singles, WIDTH), np.float32)]

    def _in_memory(self, count: int) -> list[Any]:
        return [cache_aligned(*shape) for shape in self._shapes(count)]

    def _on_disk(self, count: int) -> list[Any]:
        if not count:
            return self._in_memory(0)
        import h5py

        # The name goes at once, so a job that is killed leaves nothing. The datasets keep it open.
        with tempfile.NamedTemporaryFile(dir=scratch_folder(count * self._block_nbytes)) as named:
            file = h5py.File(named.name, "w")
        return [file.create_dataset(None, *shape) for shape in self._shapes(count)]


class _Tiled:
    """A term whose factors lie as the kernel reads them."""

    def __init__(self, term: Term) -> None:
        self.width, self._sign = term.left.shape[1], term.sign
        self.is_symmetric = term.right is term.left
        factors = [term.left] if self.is_symmetric else [term.left, term.right]
        padded = (np.pad(factor, [(0, 0), (0, -self.width % TILE)]) for factor in factors)
        self._factors = [C.reshape(len(C), -1, TILE).swapaxes(0, 1).copy() for C in padded]

    def add_exchange(
        self,
        block: tuple[np.ndarray, np.ndarray],
        partners: fitting.Partners,
        buffers: list[np.ndarray],
        K: NDArray[np.float64],
    ) -> None:
        """K += sign Σ_P (B_P left) (B_P right)ᵀ, over one block; if symmetric, the lower half."""
        n, halves = len(K), []
        for factor, buffer in zip(self._factors, buffers[1:], strict=False):
            half = buffer[: (n + SPARE_ROWS) * self.width * WIDTH].reshape(-1, self.width, WIDTH)
            half[n:] = 0  # Subnormal leftovers would be slow.
            fitting.half_transform(*block, partners, factor, buffers[0], half[:n])
            halves.append(half.reshape(len(half), -1))
        fitting.add_products(halves[0], halves[-1], self._sign, self.is_symmetric, K)


def block_nbytes(products: Products) -> int:
    return WIDTH * 4 * (len(products) + products.n_doubles)


def thread_nbytes(products: Products, densities: int) -> int:
    """A bound on what one thread of `contract` holds: a block, two halves, and J and K twice."""
    n = len(products.rows)
    halves = (2 * min(n, MOST_ORBITALS) + 1) * (n + SPARE_ROWS) * WIDTH
    return block_nbytes(products) + 8 * (halves + (2 * densities + 1) * (n * n + len(products)))
