"""PySCF's gradient objects, with the two-electron part from screened derivative integrals."""

from typing import Any, ClassVar, Final

import numpy as np
from pyscf import lib

from .._basis import Basis
from .._gradient import two_electron_gradient
from .functionals import Exchange
from .mixing import reduce_mixed, without

# The modules whose methods are known to combine J and K as `Exchange` says.
_KNOWN: Final = {
    f"pyscf.grad.{name}" for name in ("rhf", "uhf", "rohf", "rks", "uks", "roks", "rkspu", "ukspu")
}
_METHODS: Final = "get_veff", "get_jk", "get_j", "get_k"


class ScreenedGradients:
    """The mixin in front of a gradient class. Only the SCF's own gradient is affected.

    `get_jk` stays PySCF's, since the gradients of other methods need its matrices.
    """

    __name_mixin__: ClassVar = "Screened"
    __reduce_ex__ = reduce_mixed

    def grad_elec(
        self: Any,
        mo_energy: Any = None,
        mo_coeff: Any = None,
        mo_occ: Any = None,
        atmlst: Any = None,
    ) -> Any:
        mf, mol, plain = self.base, self.mol, without(self, ScreenedGradients)
        theirs = super().grad_elec  # type: ignore[misc]
        orbitals = mf.mo_coeff if mo_coeff is None else mo_coeff
        dm = np.asarray(mf.make_rdm1(orbitals, mf.mo_occ if mo_occ is None else mo_occ))
        if np.iscomplexobj(dm) or not _is_known(plain) or not hasattr(mf, "_screening"):
            return theirs(mo_energy, mo_coeff, mo_occ, atmlst)
        with lib.temporary_env(self, get_j=_zeros, get_k=_zeros, get_jk=_two_zeros):
            rest = theirs(mo_energy, mo_coeff, mo_occ, atmlst)
        started = lib.logger.process_clock(), lib.logger.perf_counter()
        mf._screening.follow(mf)
        threshold = mf._screening.threshold_for(mol)
        spins, atoms = dm if dm.ndim == 3 else dm[None] / 2, mol._bas[:, 0]
        gradient = np.zeros((mol.natm, 3))
        for omega, share in Exchange.of(mf).in_gradient().items():
            shares = float(omega is None), share
            part = two_electron_gradient(Basis.of(mol, omega), atoms, spins, *shares, threshold)
            gradient[: len(part)] += part
        lib.logger.timer(self, "screened gradients of 2e part", *started)
        return rest + (gradient if atmlst is None else gradient[list(atmlst)])

    def to_gpu(self) -> Any:
        return without(self, ScreenedGradients).to_gpu()


def screened(gradients: Any) -> Any:
    """`gradients`, with the mixin if it is of a kind that is served."""
    if isinstance(gradients, ScreenedGradients) or not _is_known(gradients):
        return gradients
    return lib.set_class(gradients, (ScreenedGradients, type(gradients)))


def _is_known(gradients: Any) -> bool:
    """Whether its J and K are PySCF's exact ones, and are used in the usual way."""
    methods = (getattr(getattr(gradients, name, None), "__func__", None) for name in _METHODS)
    return all(getattr(method, "__module__", None) in _KNOWN for method in methods)


def _zeros(mol: Any, dm: Any, *_: object, **__: object) -> Any:
    return np.zeros((*dm.shape[:-2], 3, *dm.shape[-2:]))


def _two_zeros(mol: Any, dm: Any, *_: object, **__: object) -> Any:
    return _zeros(mol, dm), _zeros(mol, dm)
