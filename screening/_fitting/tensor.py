"""`FittedTensor`: `B = L⁻¹ (P|ab)` for the products ab that survive, so that `(ab|cd) ≈ Bᵀ B`."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Final

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike, NDArray

from sparsekit._core.extras import require
from sparsekit._core.progress import progress_bar
from sparsekit.files._threads import for_each
from sparsekit.kernels import get_backend
from sparsekit.kernels.optional import TensorBackend
from sparsekit.kernels.runtime.blas import serial_blas
from sparsekit.kernels.runtime.pool import get_num_threads

from .._arguments import density_stack
from .._basis import THREE_CENTRE, Basis, Evaluator
from .._bounds import bounds_of
from .._errors import ErrorBounds
from .._kernels import fitting
from .._kernels.fitting import WIDTH
from .._room import affordable
from .._threads import in_order, thread_count
from . import host
from .orbitals import factorise
from .products import Products

if TYPE_CHECKING:
    from .device import DeviceBlocks

# libcint's own cutoff for primitives. A looser one would be magnified by the inverse of the metric.
_NEGLIGIBLE: Final = math.exp(-60)
# Rows that a thread evaluates and transforms at a time: enough for BLAS to run at full speed.
_ROWS_A_STEP: Final = 384
# Columns of one product with the triangular L⁻¹, which leaves out the zeros beyond them.
_COLUMNS_A_STEP: Final = 128
# Real densities that share one pass over the tensor.
_BATCH: Final = 4
# The threads' work space gets a quarter of a budget, but at least this: no core idles to save it.
_ALWAYS_AFFORDED: Final = 128e6


class FittedTensor:
    """The screened three-index tensor of a density-fitted calculation, from ``mf.tensors``.

    Attributes
    ----------
    nao, naux : int
        The numbers of basis functions, and of independent auxiliary functions.
    threshold : float
        The largest error of a fitted integral.
    omega : float
        The range of the operator; 0 for ``1 / r``.
    device : str
        Where the tensor lies, and J and K are built.
    workspace_nbytes : int
        A bound on the host's bytes for its tables, and for `get_jk` beside `dm`, J and K.
    """

    def __init__(
        self,
        mol: Any,
        auxmol: Any,
        threshold: float,
        budget: float,
        device: object,
        progress: bool | None,
    ) -> None:
        self._basis = basis = Basis.of(mol)
        self.nao, self.omega, self.threshold = int(basis.starts[-1]), basis.omega, threshold
        self._products = products = Products(bounds_of(basis), basis.starts, threshold)
        inverse = _inverse_root(auxmol.intor("int2c2e", hermi=1))
        self.naux, blocks = len(inverse), -(-len(inverse) // WIDTH)
        budget = affordable(budget)
        building = 3 * 8 * _ROWS_A_STEP * inverse.shape[1]
        each = max(building, host.thread_nbytes(products, _BATCH))
        self._most_threads = max(int(max(budget / 4, _ALWAYS_AFFORDED) // each), 1)
        threads = min(self._most_threads, get_num_threads())
        self.workspace_nbytes = threads * each + inverse.nbytes + (24 + 48 * _BATCH) * self.nao**2
        backend = get_backend(device)
        self.device = backend.name
        self._blocks: host.HostBlocks | DeviceBlocks
        if backend is get_backend("cpu"):
            self._blocks = host.HostBlocks(products, blocks, budget - self.workspace_nbytes)
        else:
            from . import device as gpu

            self._blocks = gpu.DeviceBlocks(
                products, blocks, backend.require(TensorBackend).tensor_device
            )
        self._fill(Basis.of(mol + auxmol), inverse, progress)

    @property
    def nbytes(self) -> int:
        """The bytes of the tensor, wherever they lie."""
        return self._blocks.nbytes

    @property
    def resident_nbytes(self) -> int:
        """The part of `nbytes` that is in the host's memory, and not on disk or on a GPU."""
        return self._blocks.resident_nbytes

    @property
    def kept_fraction(self) -> float:
        """The share of the products of two basis functions that survives."""
        return len(self._products) / math.comb(self.nao + 1, 2)

    def matches(self, mol: Any) -> bool:
        """Whether `mol` has the geometry and basis that the tensor belongs to."""
        return self._basis.difference(Basis.of(mol, self.omega)) is None

    def get_jk(self, dm: ArrayLike, with_j: bool = True, with_k: bool = True) -> tuple[Any, Any]:
        """Return the fitted J and K, for any densities that `Store.get_jk` takes."""
        dm = density_stack("dm", dm, self.nao)
        stack, is_complex = dm.reshape(-1, self.nao, self.nao), dm.dtype.kind == "c"
        parts = np.asarray(np.concatenate([stack.real, stack.imag]) if is_complex else stack, float)
        J, K = np.zeros(parts.shape), np.zeros(parts.shape)
        with serial_blas():
            for first in range(0, len(parts), _BATCH):
                batch = slice(first, first + _BATCH)
                packed = self._products.pack(parts[batch] if with_j else parts[:0])
                terms = [factorise(part) for part in parts[batch]] if with_k else []
                by_row, exchange = self._blocks.contract(packed, terms, self._threads)
                J[first : first + len(by_row)] = self._products.unpack(by_row)
                K[first : first + len(exchange)] = exchange
        if is_complex:
            J, K = (both[: len(stack)] + 1j * both[len(stack) :] for both in (J, K))
        return J.reshape(dm.shape) if with_j else None, K.reshape(dm.shape) if with_k else None

    def error_bound(self, dm: ArrayLike) -> float:
        """Return a bound on what screening changes in any element of the fitted J and K."""
        return self._error_bounds(density_stack("dm", dm, self.nao)).largest()

    def expanded(self, start: int, stop: int) -> NDArray[np.float64]:
        """Return those auxiliary functions' rows of PySCF's `_cderi`, zero for dropped products."""
        rows = self._products.rows[np.tril_indices(self.nao)]
        out = np.empty((stop - start, len(rows)))

        def copy(block: int) -> None:
            first = block * WIDTH
            low, high = max(start, first), min(stop, first + WIDTH)
            values = self._blocks.read(block)[:, low - first : high - first]
            np.ascontiguousarray(values.T).take(rows, 1, out[low - start : high - start], "clip")

        for_each(copy, range(start // WIDTH, -(-stop // WIDTH)), self._threads)
        return out

    def __repr__(self) -> str:
        on_disk = self.nbytes - self.resident_nbytes if self.device == "cpu" else 0
        where = f", {on_disk / self.nbytes:.0%} of it on disk" if on_disk else f" on {self.device}"
        return (
            f"<FittedTensor of {self.nao} functions and {self.naux} auxiliary at threshold "
            f"{self.threshold:g}, omega {self.omega:g}: {self.kept_fraction:.0%} of the pairs, "
            f"{self.nbytes / 1e6:,.1f} MB{where}>"
        )

    @property
    def _threads(self) -> int:
        return min(thread_count(), self._most_threads)

    def _error_bounds(self, dm: np.ndarray) -> ErrorBounds:
        errors = ErrorBounds(self._products.bounds, self._basis.starts, dm)
        errors.add_pairs(self._products.lost_fractions())
        return errors

    def _fill(self, shells: Basis, inverse: NDArray[np.float64], progress: bool | None) -> None:
        products, evaluator = self._products, Evaluator(shells, _NEGLIGIBLE, THREE_CENTRE)
        panels = list(_panels(inverse))

        def fill(pairs: tuple[int, int]) -> int:
            first, last = products.offsets[list(pairs)].tolist()
            integrals = np.zeros((last - first, inverse.shape[1]))
            where = shells.starts, products.shells[slice(*pairs)], products.rows, first
            fitting.three_centre(evaluator.library, evaluator.scratch(1), *where, integrals)
            values = np.zeros((len(integrals), self.naux + -self.naux % WIDTH))
            for columns, panel in panels:
                np.matmul(integrals[:, : len(panel)], panel, out=values[:, columns])
            self._blocks.write(first, values)
            return len(values)

        # No step straddles the change of precision.
        edges = [*range(0, len(products), _ROWS_A_STEP), products.n_doubles, len(products)]
        steps = pairwise(np.unique(np.searchsorted(products.offsets, edges)).tolist())
        with serial_blas(), progress_bar("integrals", len(products), "pairs", progress) as advance:
            for done in in_order(fill, steps, self._threads):
                advance(done)


def _inverse_root(metric: NDArray[np.float64]) -> NDArray[np.float64]:
    """L⁻¹, where `metric = L Lᵀ`. A singular one loses the same directions as in PySCF."""
    try:
        lower = scipy.linalg.cholesky(metric, lower=True)
    except scipy.linalg.LinAlgError:
        values, vectors = scipy.linalg.eigh(metric)
        keep = values > require("pyscf.df.incore").LINEAR_DEP_THR
        return np.asarray((vectors[:, keep] / np.sqrt(values[keep])).T)
    return np.asarray(scipy.linalg.lapack.dtrtri(lower, lower=True, overwrite_c=True)[0])


def _panels(inverse: NDArray[np.float64]) -> Iterator[tuple[slice, NDArray[np.float64]]]:
    """Columns of the transpose, each panel without the zeros at its foot."""
    for first in range(0, len(inverse), _COLUMNS_A_STEP):
        rows = inverse[first : first + _COLUMNS_A_STEP]
        yield slice(first, first + len(rows)), rows[:, : np.flatnonzero(rows.any(0))[-1] + 1].T
