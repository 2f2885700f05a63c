"""The mixin that gives a PySCF mean-field class its J, K and gradient from screened integrals."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pyscf import lib
from pyscf.lib import logger
from pyscf.scf import ghf

from sparsekit._core.extras import require

from .._arguments import density_stack
from .._fitting.tensor import FittedTensor
from .._store.store import Store
from . import gradients, patches, refusals
from .cache import Cache, Settings
from .fitting import ScreenedDF
from .functionals import Exchange
from .mixing import reduce_mixed, without

if TYPE_CHECKING:
    # Whichever PySCF class follows in the mixture.
    _MeanField = Any
else:
    _MeanField = object


class Screened(_MeanField):  # type: ignore[misc]
    """The mixin that `accelerate` puts in front of a PySCF class, as PySCF's own add-ons do.

    Copies, scanners and conversions carry `_screening` along, and so share one cache.
    """

    __name_mixin__: ClassVar = "Screened"
    __reduce_ex__ = reduce_mixed

    @cached_property
    def _screening(self) -> Cache:
        """`accelerate` sets its own. This one serves an object made by ``type(mf)(mol)``."""
        return Cache(Settings())

    @property
    def stores(self) -> dict[float, Store]:
        """The stores of exact integrals that are built for the molecule as it is now, by omega."""
        return self._screening.stores_of(self.mol)

    @property
    def tensors(self) -> dict[float, FittedTensor]:
        """The same for the tensors of density fitting."""
        return fit.tensors() if (fit := self._screened_fit()) else {}

    def energy_error_bound(self, dm: Any = None) -> float:
        """Return a bound on what screening changes in the energy of `dm`, in hartree.

        By default that is the density of the present orbitals. Under density fitting, the
        comparison is with PySCF's fitted energy.
        """
        if dm is None and self.mo_coeff is None:
            raise ValueError("the SCF has not been run; call kernel() first, or pass a density")
        if inner := vars(self).get("_scf"):  # The second-order solver's energy is its inner one's.
            return float(inner.energy_error_bound(self.make_rdm1() if dm is None else dm))
        n, spins = self.mol.nao_nr(), 2 if self.istype("GHF") else 1
        dm = density_stack("dm", self.make_rdm1() if dm is None else dm, spins * n)
        # The exchange energy is -tr(D K) / 4 for a closed shell, and otherwise half of each spin's.
        exchange = 1 / 4 if dm.shape == (n, n) else 1 / 2
        sizes = np.abs(dm).reshape(-1, spins, n, spins, n).sum((0, 1, 3))
        # By omega and whether they are fitted: the factors of tr(D J) and tr(D K).
        is_fitted = bool(vars(self).get("with_df"))
        terms: dict[tuple[float | None, bool], list[float]] = {(None, is_fitted): [1 / 2, 0]}
        for omega, share in Exchange.of(self).in_scf().items():
            if share:
                key = omega, is_fitted and not vars(self).get("only_dfj")
                terms.setdefault(key, [0, 0])[1] = exchange * share
        return sum(self._energy_error(sizes, *key, *factors) for key, factors in terms.items())

    def undo_screening(self) -> Any:
        """Return a copy that uses PySCF's own J and K again."""
        plain = without(self, Screened)
        vars(plain).pop("_screening", None)
        for name in "_scf", "with_df":
            if hasattr(part := vars(plain).get(name), "undo_screening"):
                setattr(plain, name, part.undo_screening())
        return plain

    def get_jk(
        self,
        mol: Any = None,
        dm: Any = None,
        hermi: int | None = None,
        with_j: bool = True,
        with_k: bool = True,
        omega: float | None = None,
    ) -> Any:
        """PySCF's ``get_jk``, from the store or the tensor for this molecule and `omega`."""
        hermi = int(not self.istype("GHF")) if hermi is None else hermi
        mol, dm = self.mol if mol is None else mol, self.make_rdm1() if dm is None else dm
        self._screening.follow(self)
        # A mixin for density fitting that lies in front has already taken its part.
        if not (vars(self).get("with_df") and hasattr(super(), "undo_df")):
            return self._exact_jk(mol, dm, hermi, with_j, with_k, omega)
        if not (self.only_dfj and with_k):
            return super().get_jk(mol, dm, hermi, with_j, with_k, omega)
        J = super().get_jk(mol, dm, hermi, True, False, omega)[0] if with_j else None
        return J, self._exact_jk(mol, dm, hermi, False, True, omega)[1]

    @property
    def _eri(self) -> Any:
        """The user's own integrals, or else the store's, expanded when a method first asks."""
        own = vars(self).get("_eri")
        # Methods prefer `_eri` to `with_df`, so a store that a fitted object merely shares with
        # an exact one would change their results.
        is_exact = not vars(self).get("with_df") or (vars(self).get("only_dfj") and self.tensors)
        return self._screening.eri_for(self) if own is None and is_exact else own

    @_eri.setter
    def _eri(self, value: object) -> None:
        self.__dict__["_eri"] = value
        self._screening.free_eri()

    def get_veff(self, *arguments: Any, **options: Any) -> Any:
        """PySCF looks at `_eri` here only to choose whether to pass differences of densities."""
        with self._screening.in_scf():
            veff = super().get_veff(*arguments, **options)
        self._screening.make_room(self)
        return veff

    def build(self, mol: Any = None) -> Any:
        """Every SCF starts with this, so a `with_df` that was assigned since is screened here."""
        self._screen_fitting()
        return super().build(mol)

    def scf(self, *arguments: Any, **options: Any) -> Any:
        """PySCF's driver, during which the integrals keep their memory, however it ends."""
        with self._screening.in_scf():
            return super().scf(*arguments, **options)

    def dump_flags(self, verbose: Any = None) -> Any:
        """A second-order solver has its own tolerances, and reaches only this as it starts."""
        self._screening.follow(self)
        return super().dump_flags(verbose)

    def _finalize(self) -> Any:
        result = super()._finalize()
        if self.verbose >= logger.NOTE and (self.stores or self.tensors):
            bound = self.energy_error_bound()
            logger.note(self, "screening changes the energy by at most %.1e", bound)
        self._screening.make_room(self, is_scf_over=True)
        return result

    def reset(self, mol: Any = None) -> Any:
        """Free the integrals, as well as what PySCF caches."""
        self._screening.clear()
        return super().reset(mol)

    def density_fit(self, *arguments: Any, **options: Any) -> Any:
        fitted = super().density_fit(*arguments, **options)
        fitted._screen_fitting()
        return fitted

    def nuc_grad_method(self) -> Any:
        return gradients.screened(super().nuc_grad_method())

    def Gradients(self) -> Any:
        require("pyscf.grad")  # which gives PySCF's classes this method
        return gradients.screened(super().Gradients())

    def to_gpu(self) -> Any:
        """GPU4PySCF has its own J and K, and knows only PySCF's classes."""
        return self.undo_screening().to_gpu()

    def _transfer_attrs_(self, dst: Any) -> Any:
        """`to_ks` and `to_hf` start from a new object, which would be left slow."""
        converted = super()._transfer_attrs_(dst)
        if vars(converted).get("_eri") is not None or refusals.refusal(converted):
            return converted
        return screened(converted, self._screening)

    def _exact_jk(
        self, mol: Any, dm: Any, hermi: int, with_j: bool, with_k: bool, omega: float | None
    ) -> Any:
        if vars(self).get("_eri") is not None:  # Whoever has set it since means it to be used.
            return super().get_jk(mol, dm, hermi, with_j, with_k, omega)
        if (device := self._screening.settings.device) != "cpu" and not self._screened_fit():
            raise NotImplementedError(
                f"device is {device!r}, where only fitted J and K are built; call density_fit(), "
                "or leave device out"
            )
        started = logger.process_clock(), logger.perf_counter()
        store = self._screening.store_for(self, mol, omega)
        if self.istype("GHF"):
            J, K = _by_spin_blocks(store, dm, with_j, with_k)
        else:
            J, K = store.get_jk(dm, hermi, with_j, with_k)
        self._screening.make_room(self)
        logger.timer(self, "vj and vk", *started)
        return J, K

    def _energy_error(
        self,
        sizes: np.ndarray,
        omega: float | None,
        is_fitted: bool,
        coulomb: float,
        exchange: float,
    ) -> float:
        """Integrals of the user's own are not screened, and lose nothing."""
        if is_fitted:
            if not (own := self._screened_fit()) or own._is_pyscfs:
                return 0.0
            with own.at(omega) as fit:
                return fit.tensor()._error_bounds(sizes).in_energy(coulomb, exchange)
        if vars(self).get("_eri") is not None:
            return 0.0
        # J and K are sums over the cycles, the initial guess and the final check.
        store, calls = self._screening.store_for(self, self.mol, omega), self.cycles + 2
        return store._error_bounds(sizes, calls).in_energy(coulomb, exchange)

    def _screened_fit(self) -> ScreenedDF | None:
        fit = vars(self).get("with_df")
        return fit if isinstance(fit, ScreenedDF) else None

    def _screen_fitting(self) -> None:
        """Screen a `with_df` that has come since `accelerate`."""
        fit = vars(self).get("with_df")
        if fit and not self._screened_fit() and refusals.is_plain_fitting(fit):
            self.with_df = ScreenedDF.replacing(fit, self._screening)


def screened(mf: Any, cache: Cache) -> Any:
    """A copy of `mf`, which is of a kind that is served, with its integrals from `cache`."""
    copy = mf.copy()
    patches.carry_over(mf, copy)
    if not isinstance(mf, Screened):
        lib.set_class(copy, (Screened, type(mf)))
    vars(copy).update(_screening=cache, _eri=None, scf_summary=dict(mf.scf_summary))
    if (eri := vars(mf).get("_eri")) is not None:
        refusals.check_own_eri(eri, copy)
    # The second-order solver keeps the object that it wraps, and builds Fock matrices with that.
    if (inner := vars(mf).get("_scf")) is not None:
        refusals.check_served(inner)
        copy._scf = screened(inner, cache)
    if fit := vars(mf).get("with_df"):
        is_shared = inner is not None and fit is vars(inner).get("with_df")
        copy.with_df = copy._scf.with_df if is_shared else _screened_copy(fit, copy)
    return copy


def _screened_copy(fit: Any, mf: Any) -> Any:
    if getattr(fit, "_screening", None) is mf._screening:
        return fit
    mf._screening.follow(mf)
    ours = ScreenedDF.replacing(fit.copy().reset(), mf._screening)
    if isinstance(fit._cderi_to_save, str):
        ours._cderi = vars(fit)["_cderi"]
    elif vars(fit)["_cderi"] is not None:
        refusals.check_own_cderi(fit, ours)
    return ours


def _by_spin_blocks(store: Store, dm: Any, with_j: bool, with_k: bool) -> Any:
    """J and K for generalised densities, (..., 2 nao, 2 nao), whatever their symmetry."""
    dm = density_stack("dm", dm, 2 * store.nao)
    dm = dm.astype(np.result_type(dm, np.float64), copy=False)

    def of_blocks(_mol: Any, blocks: Any, *_: object) -> Any:
        return store.get_jk(blocks, 0, with_j, with_k)

    return ghf.get_jk(None, dm, 0, with_j, with_k, of_blocks)
