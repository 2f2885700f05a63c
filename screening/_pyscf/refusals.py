"""What `accelerate` cannot serve, since screening would bypass it."""

from typing import Any, Final

import numpy as np
from pyscf import gto, scf

# By the names of classes, so that modules need not be imported only to be refused.
_REFUSED: Final = {
    "pyscf.pbc.scf.hf.SCF": "a periodic cell, whose integrals are lattice sums",
    "pyscf.scf.dhf.DHF": "the four-component Dirac equation, which needs spinor integrals",
    "pyscf.x2c.x2c.SCF": "two-component X2C spinors; sfx2c1e() and GHF's x2c1e() are served",
    "pyscf.sgx.sgx._SGXHF": "seminumerical exchange (SGX), which needs no four-centre integrals",
}
_KNOWN_GET_JK: Final = {
    *(f"pyscf.scf.{name}" for name in ("hf.SCF", "hf.RHF", "uhf.UHF", "ghf.GHF")),
    "pyscf.df.df_jk._DFHF",
    f"{__package__}.scf.Screened",
}
_KNOWN_FITTING: Final = {"pyscf.df.df.DF", f"{__package__}.fitting.ScreenedDF"}
# Beside our error bound: the metric's inverse magnifies the rounding in either tensor.
_FITTING_ROUNDING: Final = 1e-8


def check_served(mf: Any) -> None:
    if not isinstance(mf, scf.hf.SCF):
        raise TypeError(
            f"mf is a {type(mf).__name__}; expected a PySCF mean-field object, such as scf.RHF(mol)"
        )
    if reason := refusal(mf):
        raise NotImplementedError(f"cannot accelerate this {type(mf).__name__}: it uses {reason}")


def refusal(mf: Any) -> str | None:
    classes = {_name(cls): cls for cls in type(mf).__mro__}
    for name, reason in _REFUSED.items():
        if name in classes:
            return reason
    if "get_jk" in vars(mf):
        return "a get_jk that was assigned to it, which screening would bypass"
    if getattr(mf.mol.intor, "__func__", None) is not gto.Mole.intor:
        return "a molecule with its own intor, which screening would bypass"
    for name, cls in classes.items():
        if "get_jk" in vars(cls) and name not in _KNOWN_GET_JK:
            return f"its own get_jk, from {name}, which screening would bypass"
    if (fit := vars(mf).get("with_df")) and not is_plain_fitting(fit):
        return f"its own with_df, a {_name(type(fit))}, which screening would bypass"
    return None


def is_plain_fitting(with_df: Any) -> bool:
    """Whether it is of a known class, and no method was assigned to the object itself."""
    overrides = (value for name, value in vars(with_df).items() if hasattr(type(with_df), name))
    return _name(type(with_df)) in _KNOWN_FITTING and not any(map(callable, overrides))


def check_own_eri(eri: Any, mf: Any) -> None:
    """`_eri` is PySCF's cache or the user's own Hamiltonian. A random density tells which."""
    n, eri = mf.mol.nao_nr(), np.asarray(eri)
    pairs = n * (n + 1) // 2
    if n and eri.dtype == np.float64 and eri.size in (pairs * (pairs + 1) // 2, pairs**2, n**4):
        probe = _probe(n)
        given, store = mf.stores, mf._screening.store_for(mf, mf.mol)
        if not (store.is_complete or given):
            mf._screening.clear()  # There may be room for more once `eri` is freed.
        theirs = scf.hf.dot_eri_dm(eri, probe, 0)
        if np.abs(np.subtract(theirs, store.get_jk(probe))).max() <= store.error_bound(probe):
            return
    raise _not_its_own("_eri")


def check_own_cderi(theirs: Any, ours: Any) -> None:
    """The same for the `_cderi` of a fitting object, which `ours` is to replace."""
    n = ours.mol.nao_nr()
    if n and next(theirs.loop(1)).shape[1] == n * (n + 1) // 2:
        probe, tensor = _probe(n), ours.tensor()
        if ours._screening.settings.device == "cpu" and tensor.resident_nbytes < tensor.nbytes:
            ours.reset()  # There may be room for more once theirs is freed.
        J = theirs.get_jk(probe, 0, with_k=False)[0]
        allowed = tensor.error_bound(probe) + _FITTING_ROUNDING * np.abs(J).max()
        if np.abs(J - tensor.get_jk(probe, with_k=False)[0]).max() <= allowed:
            return
    raise _not_its_own("with_df._cderi")


def _not_its_own(name: str) -> Exception:
    return NotImplementedError(
        f"cannot accelerate this object: its {name} holds integrals that are not those of its "
        "molecule. If they are left over from another geometry or basis, call mf.reset() first"
    )


def _probe(n: int) -> Any:
    return np.random.default_rng(0).standard_normal((n, n))


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
