"""The integrals behind an accelerated object: which serve a call, and how much memory they get."""

import inspect
import math
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pyscf.lib import logger

from .. import _thresholds as thresholds
from .._basis import Basis
from .._bounds import bounds_of
from .._staircase import Pairs
from .._store.store import Store, evaluate
from . import memory
from .functionals import Exchange

if TYPE_CHECKING:
    from .fitting import ScreenedDF


class Settings(NamedTuple):
    """The arguments of `accelerate`. `budget` is in bytes."""

    threshold: float | None = None
    budget: float = math.inf
    progress: bool | None = None
    device: str = "cpu"


class Cache:
    """One geometry's stores by omega, shared by an object and its copies.

    Nothing relies on being told of a change: each call compares the molecule as it is with the
    basis that the store was built from.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, self._is_in_scf = settings, False
        self.fits: weakref.WeakSet[ScreenedDF] = weakref.WeakSet()
        self._asked = thresholds.DEFAULT
        self._stores: dict[float, Store] = {}
        self._adopted: weakref.WeakSet[Store] = weakref.WeakSet()
        self._eri: tuple[Basis, float, NDArray[np.float64]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Integrals stay behind, as PySCF's own do."""
        return Cache, (self.settings,)

    def clear(self) -> None:
        self._stores, self._eri = {}, None

    def follow(self, mf: Any) -> None:
        """Take note of its tolerances. The objects that share integrals get the tightest."""
        self._asked = min(self._asked, thresholds.for_tolerances(mf))

    def threshold_for(self, mol: Any) -> float:
        given = self.settings.threshold
        return thresholds.for_basis(mol, self._asked) if given is None else given

    def progress_for(self, owner: Any) -> bool | None:
        progress = self.settings.progress
        return False if progress is None and not owner.verbose else progress

    def stores_of(self, mol: Any) -> dict[float, Store]:
        return {omega: store for omega, store in self._stores.items() if store.matches(mol)}

    def adopt(self, store: Any, mol: Any) -> None:
        threshold = self.settings.threshold
        threshold = thresholds.DEFAULT if threshold is None else threshold
        if not isinstance(store, Store):
            raise TypeError(f"stores holds a {type(store).__name__}; expected Store objects")
        if difference := store._engine.basis.difference(Basis.of(mol, store.omega)):
            raise ValueError(f"a store differs from mf.mol in {difference}; build it anew")
        if store.threshold > threshold:
            raise ValueError(
                f"a store has threshold {store.threshold:g}, which is looser than {threshold:g}; "
                f"pass threshold={store.threshold:g} to accept that"
            )
        self._stores[store.omega] = store
        self._adopted.add(store)

    def store_for(self, mf: Any, mol: Any, omega: float | None = None) -> Store:
        """The store of `mol`, which is built now if there is none that is accurate enough."""
        self.follow(mf)
        basis, threshold = Basis.of(mol, omega), self.threshold_for(mol)
        store = self._stores.get(basis.omega)
        if store and not store._engine.basis.difference(basis):
            if store.threshold <= threshold:
                return store
            logger.note(mf, "%s is too loose for this calculation, and is built anew", store)
        del store  # A stale store must be gone before its successor is allocated.
        pairs = Pairs(bounds_of(basis), basis.starts, threshold)
        if not mf.mol.nbas or basis.difference(Basis.of(mf.mol, basis.omega)):
            # A call for some other molecule is rarely repeated, so it evicts and stores nothing.
            return evaluate(basis, pairs, threshold, 0, False)
        self._stores, self._eri = self._still_of_use(mf, basis.omega), None
        shares = 2 if Exchange.of(mf).omega and not self._stores else 1
        budget = self.budget_for(mf) / shares
        store = evaluate(basis, pairs, threshold, budget, self.progress_for(mf))
        self._stores = {**self._stores, basis.omega: store}
        if store.is_complete:
            logger.info(mf, "%s", store)
        else:
            logger.note(
                mf, "%s; the rest is recomputed. A larger max_memory would be faster", store
            )
        return store

    def budget_for(self, owner: Any) -> float:
        """The bytes for more integrals."""
        if self.settings.budget == math.inf:
            return max(memory.budget_of(owner), 0)
        taken = sum(store.nbytes + store.workspace_nbytes for store in self._stores.values())
        tensors = [fit._tensor for fit in self.fits if fit._tensor]
        taken += sum(tensor.resident_nbytes + tensor.workspace_nbytes for tensor in tensors)
        return max(self.settings.budget - taken, 0)

    def eri_for(self, mf: Any) -> NDArray[np.float64] | None:
        """All the integrals as PySCF's `_eri`, if PySCF would hold them by now."""
        mol = mf.mol
        if self.is_in_scf or not mol.nbas:
            return None
        basis, threshold = Basis.of(mol), self.threshold_for(mol)
        if self._eri and self._eri[1] <= threshold and not self._eri[0].difference(basis):
            return self._eri[2]
        self._eri, store = None, self.stores_of(mol).get(basis.omega)
        if not ((store or mf.converged) and (nbytes := self._pyscfs_nbytes(mf))):
            return None
        self._make_room(mf, 0)
        if store and store.is_complete and store.threshold <= threshold:
            eri = store._expanded()
        else:
            eri = mol.intor("int2e", aosym="s8")
        # J and K go on coming from the store, so an edit would be ignored.
        eri.flags.writeable = False
        self._eri = basis, threshold, eri
        self._make_room(mf, 0)
        logger.info(mf, "%.1f MB of integrals expanded for _eri", nbytes / 1e6)
        return eri

    def free_eri(self) -> None:
        self._eri = None

    @property
    def is_in_scf(self) -> bool:
        """Whether an SCF is running on these integrals.

        `newton()` puts its driver in front of our mixin, where nothing can wrap it. A flag would
        outlive a run that is interrupted, so that driver is looked for on the stack.
        """
        return self._is_in_scf or any(
            frame.f_code.co_qualname == "_CIAH_SOSCF.kernel"
            and vars(frame.f_locals["self"]).get("_screening") is self
            for frame, _ in traceback.walk_stack(inspect.currentframe())
        )

    @contextmanager
    def in_scf(self) -> Iterator[None]:
        before, self._is_in_scf = self._is_in_scf, True
        try:
            yield
        finally:
            self._is_in_scf = before

    def make_room(self, mf: Any, *, is_scf_over: bool = False) -> None:
        """Unless an SCF is running, hold no more memory than PySCF would."""
        if is_scf_over or not self.is_in_scf:
            self._make_room(mf, 0 if self._eri else self._pyscfs_nbytes(mf))
            for fit in list(self.fits):
                fit.make_room()

    def _make_room(self, mf: Any, pyscfs: int) -> None:
        stores = [store for store in self._stores.values() if store not in self._adopted]

        def page_out() -> None:
            for store in stores:
                store._page_out()

        memory.make_room(mf, sum(store.nbytes for store in stores), pyscfs, page_out)

    def _pyscfs_nbytes(self, mf: Any) -> int:
        """The size of PySCF's `_eri` if, by its own rule, that would fit in place of the stores."""
        n, ours = int(mf.mol.nao_nr()), sum(s._resident_nbytes for s in self._stores.values())
        fits = n**4 < memory.bytes_left(mf) + ours - 0.05e6 * mf.max_memory
        return 8 * math.comb(math.comb(n + 1, 2) + 1, 2) if fits or mf.mol.incore_anyway else 0

    def _still_of_use(self, mf: Any, omega: float) -> dict[float, Store]:
        """The stores to keep beside a new one. A scan over omega must not fill the budget."""
        in_use = {abs(mf.mol.omega), abs(Exchange.of(mf).omega), 0}
        is_retuned = omega != 0 and abs(omega) in in_use
        return {
            other: store
            for other, store in self.stores_of(mf.mol).items()
            if other != omega and (abs(other) in in_use or not is_retuned)
        }
