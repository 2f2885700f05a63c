"""Rigorous screening of two-electron integrals, and faster PySCF calculations from it."""

from sparsekit.screening._bounds import schwarz_bounds
from sparsekit.screening._bridge import accelerate
from sparsekit.screening._coulomb import Coulomb
from sparsekit.screening._plan import Plan, plan
from sparsekit.screening._spmm import screened_spmm
from sparsekit.screening._store import Store, load
from sparsekit.screening._xyz import read_xyz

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
