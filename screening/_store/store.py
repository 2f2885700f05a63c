"""`Store`: the screened two-electron integrals of one molecule, and J and K from them."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsekit._core.progress import progress_bar

from .._arguments import budget_in_bytes, density_stack
from .._basis import Basis
from .._errors import ErrorBounds
from .._kernels.staircase import Panels
from .._room import affordable, paged_out
from .._staircase import Layout, Pairs
from . import hdf5
from .coulomb import Coulomb
from .engine import DENSITY_MARGIN, Engine

# An asymmetry of up to this times the threshold is rounding, if the caller says there is none.
_NOISE: Final = 1e-3


class Store:
    """Screened two-electron integrals, from ``plan(mol).build()`` or from `load`.

    A store is immutable and can be shared between threads. It describes the molecule as it was
    when the plan was made.

    Examples
    --------
    >>> import numpy as np
    >>> from pyscf import gto
    >>> from sparsekit import screening
    >>> mol = gto.M(atom="H 0 0 0; H 0 0 0.74", basis="sto-3g")
    >>> J, K = screening.plan(mol).build().get_jk(np.eye(2))
    >>> J.round(3)
    array([[1.345, 0.889],
           [0.889, 1.345]])
    """

    def __init__(self, engine: Engine, layout: Layout, panels: Panels) -> None:
        self._engine, self._layout, self._panels = engine, layout, panels
        self._is_paged_out = False

    @property
    def nao(self) -> int:
        """The number of basis functions."""
        return int(self._engine.basis.starts[-1])

    @property
    def omega(self) -> float:
        """The range of the operator; 0 for ``1 / r``."""
        return self._engine.basis.omega

    @property
    def threshold(self) -> float:
        """The largest integral that is neither stored nor recomputed."""
        return self._engine.pairs.threshold

    @property
    def nbytes(self) -> int:
        """The bytes of the stored integrals."""
        return self._layout.nbytes

    @property
    def workspace_nbytes(self) -> int:
        """A bound on the bytes of its tables and of what `get_jk` needs beside `dm`, J and K."""
        return self._engine.workspace(recomputes=not self.is_complete)

    @property
    def stored_fraction(self) -> float:
        """The share of the surviving quartets that is stored, the others being recomputed."""
        surviving = int(self._engine.cuts.sum())
        return int(self._layout.counts.sum()) / surviving if surviving else 1.0

    @property
    def is_complete(self) -> bool:
        """Whether every surviving quartet is stored."""
        return self.stored_fraction == 1

    def matches(self, mol: Any) -> bool:
        """Whether `mol` has the geometry and basis that the integrals belong to."""
        return self._engine.basis.difference(Basis.of(mol, self.omega)) is None

    def get_jk(
        self, dm: ArrayLike, hermi: int = 0, with_j: bool = True, with_k: bool = True
    ) -> tuple[Any, Any]:
        """Return ``J[k, l] = Σ (ij|kl) dm[j, i]`` and ``K[i, l] = Σ (ij|kl) dm[j, k]``.

        Parameters
        ----------
        dm : array_like
            Of shape (nao, nao) or (..., nao, nao), real or complex, with or without symmetry.
        hermi : {0, 1, 2}
            PySCF's hint that `dm` is Hermitian (1) or anti-Hermitian (2). It only lets rounding
            errors in that symmetry be ignored, so a wrong hint does no harm.
        with_j, with_k : bool
            A matrix that is not wanted comes back as None.

        Returns
        -------
        J, K : ndarray or None
            In the shape of `dm`, and in float64 or complex128.
        """
        dm = density_stack("dm", dm, self.nao)
        if hermi not in (0, 1, 2):
            raise ValueError(f"hermi is {hermi!r}; expected 0, 1 or 2")
        with_j, with_k = bool(with_j), bool(with_k)
        dtype = np.complex128 if dm.dtype.kind == "c" else np.float64
        J, K = (np.zeros(dm.shape, dtype) if wanted else None for wanted in (with_j, with_k))
        parts = self._parts(dm, hermi, with_k) if with_j or with_k else iter(())
        while batch := list(islice(parts, 2 if self.is_complete else self._engine.batch)):
            matrices = np.array([part for *_, part in batch])
            sums = self._engine.contract(self._layout, self._panels, matrices, with_j, with_k)
            for (index, unit, sign, _), coulomb, half in zip(batch, *sums, strict=True):
                if J is not None:
                    J[index] += unit * coulomb
                if K is not None:
                    K[index] += unit * (half + sign * half.T)
        return J, K

    def error_bound(self, dm: ArrayLike) -> float:
        """Return a bound on the error of every element of what `get_jk` gives for `dm`."""
        dm = density_stack("dm", dm, self.nao)
        errors = self._error_bounds(dm)
        # With a `hermi` hint, these parts may be left out altogether.
        ignored = [part for *_, part in self._parts(dm, 0, True) if self._is_rounding(part)]
        if ignored:
            errors.add_whole(np.abs(ignored).sum(0))
        return errors.largest()

    def coulomb(self, device: object = "cpu", *, dtype: Any = None, blocksize: int = 32) -> Coulomb:
        """Return the Coulomb part as a block-sparse `Operator` on `device`: see `Coulomb`.

        Parameters
        ----------
        device : str
            A device's name, as for ``A.to(device)``.
        dtype : dtype, optional
            float64, the default, or float32, which a device without float64 must be given.
        blocksize : int
            The side of the dense blocks, a multiple of 8.

        Raises
        ------
        ValueError
            If the store is not complete.
        TypeError
            If the device does not hold `dtype`.
        MemoryError
            If the Operator, which is outside the store's budget, would not fit.
        """
        if not self.is_complete:
            raise ValueError(
                f"this store holds {self.stored_fraction:.0%} of its quartets, and an Operator "
                "needs them all; build it with a larger max_memory"
            )
        return Coulomb(self._engine.pairs, self._panels, device, dtype, blocksize)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the store and its molecule's basis to an HDF5 file, which `load` reads.

        Parameters
        ----------
        path : str or path
            The file, which appears all at once.
        overwrite : bool
            Whether to replace an existing file. Otherwise one raises `FileExistsError`.
        """
        contents = self._engine.basis, self._engine.pairs, self._layout, self._panels
        hdf5.write(Path(path).expanduser(), *contents, overwrite)

    def __repr__(self) -> str:
        return (
            f"<Store of {self.nao} functions at threshold {self.threshold:g}, "
            f"omega {self.omega:g}: {self.nbytes / 1e6:,.1f} MB, "
            f"{self.stored_fraction:.0%} of the quartets>"
        )

    @property
    def _resident_nbytes(self) -> int:
        return 0 if self._is_paged_out else self.nbytes

    def _page_out(self) -> None:
        """Leave the integrals to a temporary file, from which any use maps them in again."""
        panels = self._panels
        doubles, singles = paged_out(panels.doubles), paged_out(panels.singles)
        self._panels, self._is_paged_out = panels._replace(doubles=doubles, singles=singles), True

    def _expanded(self) -> NDArray[np.float64]:
        """The stored integrals as ``mol.intor("int2e", aosym="s8")`` lays them out."""
        return self._engine.expand(self._panels)

    def _error_bounds(self, dm: np.ndarray, calls: int = 1) -> ErrorBounds:
        """Those of J and K for `dm`, if they are the sums of so many calls of `get_jk`."""
        errors = ErrorBounds(self._engine.pairs.matrix, self._engine.basis.starts, dm)
        errors.add_below(self.threshold)
        errors.add_rounding(self.threshold)
        if not self.is_complete:
            # Each element has nao² terms in each of the up to four parts of a density.
            errors.add_to_each(calls * 4 * self.nao**2 * self.threshold * DENSITY_MARGIN)
        return errors

    def _parts(
        self, dm: np.ndarray, hermi: int, with_k: bool
    ) -> Iterator[tuple[tuple[int, ...], complex, int, NDArray[np.float64]]]:
        """Split densities into real symmetric and antisymmetric matrices, which kernels take.

        Each comes after its place in `dm`, its factor (1 or i) and the sign of its transpose.
        """
        for index in np.ndindex(dm.shape[:-2]):
            matrix = dm[index]
            components = [(1, matrix.real)] + [(1j, matrix.imag)] * (dm.dtype.kind == "c")
            for unit, component in components:
                component = component.astype(np.float64, copy=False)
                promised = (1 if hermi == 1 else -1) * (1 if unit == 1 else -1)
                # J sees only the symmetric part.
                for sign in (1, -1) if with_k else (1,):
                    part = (component + sign * component.T) / 2
                    is_noise = hermi and sign != promised and self._is_rounding(part)
                    if part.any() and not is_noise:
                        yield index, unit, sign, part

    def _is_rounding(self, part: NDArray[np.float64]) -> bool:
        return bool(np.abs(part).max() <= _NOISE * self.threshold)


def load(
    path: str | os.PathLike[str],
    mol: Any,
    max_memory: float | None = None,
    *,
    omega: float | None = None,
) -> Store:
    """Read a store that `Store.save` wrote, after checking that it belongs to `mol`.

    Parameters
    ----------
    path : str or path
        The HDF5 file.
    mol : pyscf.gto.Mole
        Its geometry and basis must be those of the file, but its charge and spin need not.
    max_memory : float, optional
        As for `Plan.build`. Only the integrals that fit are read.
    omega : float, optional
        The operator that the file must hold, by default the molecule's own.

    Returns
    -------
    Store
        With the threshold that it was saved with.

    Raises
    ------
    ValueError
        If the file holds the integrals of another geometry, basis or operator.
    FileFormatError
        If it is damaged, of a later version, or no store at all.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from pyscf import gto
    >>> from sparsekit import screening
    >>> path = pathlib.Path(tempfile.mkdtemp(), "h2.h5")
    >>> mol = gto.M(atom="H 0 0 0; H 0 0 0.74", basis="sto-3g")
    >>> screening.plan(mol).build().save(path)
    >>> screening.load(path, mol)
    <Store of 2 functions at threshold 1e-10, omega 0: 0.0 MB, 100% of the quartets>
    """
    basis, budget = Basis.of(mol, omega), budget_in_bytes(max_memory)
    with hdf5.open_file(Path(path).expanduser()) as file:
        saved_basis, pairs, saved = hdf5.read_header(file)
        if difference := saved_basis.difference(basis):
            remedy = f"pass omega={saved_basis.omega}" if difference == "omega" else "build anew"
            raise ValueError(
                f"{path} holds the integrals of another calculation: it differs from mol in "
                f"{difference}; {remedy}"
            )
        engine, layout = _fit(basis, pairs, saved, budget)
        return Store(engine, layout, hdf5.read_panels(file, pairs, saved, layout))


def evaluate(
    basis: Basis, pairs: Pairs, level: float, budget: float, progress: bool | None
) -> Store:
    """Store the quartets above `level`, or as many of them as fit in `budget` bytes."""
    engine, layout = _fit(basis, pairs, Layout(pairs, level), budget)
    with progress_bar("integrals", int(layout.counts.sum()), "quartets", progress) as advance:
        return Store(engine, layout, engine.fill(layout, advance))


def _fit(basis: Basis, pairs: Pairs, wanted: Layout, budget: float) -> tuple[Engine, Layout]:
    budget = affordable(budget)
    engine = Engine(basis, pairs, budget)
    is_complete = np.array_equal(wanted.counts, engine.cuts)
    if is_complete and wanted.nbytes + engine.workspace(recomputes=False) <= budget:
        return engine, wanted
    return engine, wanted.within(pairs, budget - engine.workspace(recomputes=True))
