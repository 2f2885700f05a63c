"""Rigorous screening of two-electron integrals, and faster PySCF calculations from it."""

from ._accelerate import accelerate
from ._bounds import schwarz_bounds
from ._plan import Plan, plan
from ._spmm import screened_spmm
from ._store.coulomb import Coulomb
from ._store.store import Store, load
from ._xyz import read_xyz

__all__ = [
    "Coulomb",
    "Plan",
    "Store",
    "accelerate",
    "load",
    "plan",
    "read_xyz",
    "schwarz_bounds",
    "screened_spmm",
]
