"""The default threshold, from the accuracy that a PySCF object asks for and from its basis."""

from typing import Any, Final

import numpy as np

from ._basis import Basis

DEFAULT: Final = 1e-10
"""The threshold that goes with PySCF's default tolerances, and the loosest default."""

# The threshold falls in proportion once a tolerance is below these. The first two are PySCF's
# defaults; it takes the root of `conv_tol` for the third.
_TOLERANCES: Final = {"conv_tol": 1e-9, "direct_scf_tol": 1e-13, "conv_tol_grad": 1e-7}
# Errors in the energy and the orbitals grow as the inverse of the overlap's least eigenvalue, so
# the threshold falls with that too, between these two. PySCF removes what is more dependent.
_INDEPENDENT: Final = 1e-4
_DEPENDENT: Final = 1e-8
# Below this, nothing that double precision can show is left to gain.
_TIGHTEST: Final = 1e-17


def for_tolerances(mf: Any) -> float:
    asked = ((getattr(mf, name), usual) for name, usual in _TOLERANCES.items())
    factor = min(1, *(value / usual for value, usual in asked if value is not None))
    return _tidy(DEFAULT * factor)


def for_basis(mol: Any, threshold: float = DEFAULT) -> float:
    """`threshold`, lowered if the basis is nearly dependent."""
    least = np.clip(Basis.of(mol, 0).least_overlap_eigenvalue, _DEPENDENT, _INDEPENDENT)
    return _tidy(threshold * least / _INDEPENDENT)


def _tidy(threshold: float) -> float:
    """Two digits, so that 1e-13 is not taken for looser than 1e-10 times 1e-3."""
    return max(float(f"{threshold:.1e}"), _TIGHTEST)
