"""All that a molecule's two-electron integrals depend on, and libcint's view of it."""

import ctypes
import math
import numbers
import sys
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsekit._core.extras import require
from sparsekit.kernels.indexing import offsets_of, ranges_from

from ._kernels.integrals import EXPONENT_CUTOFF, HEADER, Library

# Columns of libcint's `atm` and `bas`, and places in its `env`.
_PTR_COORD, _ATM_SLOTS = 1, 6
_ATOM_OF, _ANG_OF, _NCTR_OF, _PTR_EXP, _PTR_COEFF, _BAS_SLOTS = 0, 1, 3, 5, 6, 8
_PTR_RANGE_OMEGA, _PTR_ENV_START = 8, 20

# PySCF refuses more, and libcint would abort the process soon after.
_HIGHEST_ANGULAR: Final = 12
# A quartet takes 2 l + 1 Rys roots, and libcint has no more than 24 for the short-range operator.
_HIGHEST_SHORT_RANGE: Final = 11
# libcint's optimiser tabulates pairs of so many primitives, and Cartesian indices up to i shells.
_TABULATED_PRIMITIVES, _TABULATED_ANGULAR = 2048, 6
# Normalised coefficients and converted coordinates differ by an ulp or two between platforms.
_SAME: Final = 1e-14


class Integral(NamedTuple):
    """One of libcint's functions, the shells that it takes, and the blocks that it returns."""

    name: str
    centres: int = 4
    components: int = 1


REPULSION: Final = Integral("int2e")
THREE_CENTRE: Final = Integral("int3c2e", centres=3)
DERIVATIVE: Final = Integral("int2e_ip1", components=3)
"""(∇i j|kl)"""
TWO_DERIVATIVES: Final = Integral("int2e_ip1ip2", components=9)
"""(∇i j|∇k l)"""


def is_molecule(value: object) -> bool:
    """Whether `value` is a PySCF molecule or cell. One can exist only if PySCF is imported."""
    return isinstance(value, getattr(sys.modules.get("pyscf.gto.mole"), "MoleBase", ()))


def refuse_calculation(name: str, value: object) -> None:
    """Refuse a mean-field object, or any other that has a molecule, in place of that molecule."""
    if not is_molecule(value) and is_molecule(getattr(value, "mol", None)):
        raise TypeError(
            f"{name} is a calculation ({type(value).__name__}); expected its molecule. Pass mf.mol"
        )


@dataclass(frozen=True, eq=False)
class Basis:
    """Shells and an operator. It ignores charges, core potentials and the order of `_env`."""

    centres: NDArray[np.float64]
    """(shells, 3), in bohr."""
    kinds: NDArray[np.int32]
    """(shells, 3): angular momentum, primitives and contractions."""
    exponents: NDArray[np.float64]
    coefficients: NDArray[np.float64]
    cartesian: bool
    omega: float

    @classmethod
    def of(cls, mol: Any, omega: object = None) -> "Basis":
        """The basis as it is now. `omega=None` keeps the molecule's own operator."""
        _check_molecule(mol)
        omega = mol.omega if omega is None else omega
        if not isinstance(omega, numbers.Real) or not math.isfinite(omega):
            raise ValueError(f"omega is {omega!r}; expected a finite number, or None")
        atm, bas = (np.asarray(table, np.int32).tobytes() for table in (mol._atm, mol._bas))
        env = np.asarray(mol._env, np.float64).tobytes()
        return cls._from_tables(atm, bas, env, bool(mol.cart), float(omega))

    @staticmethod
    @lru_cache(8)
    def _from_tables(
        atm_bytes: bytes, bas_bytes: bytes, env_bytes: bytes, cartesian: bool, omega: float
    ) -> "Basis":
        """Every J and K asks, and for a small molecule the answer would cost as much as they do."""
        atm = np.frombuffer(atm_bytes, np.int32).reshape(-1, _ATM_SLOTS)
        bas = np.frombuffer(bas_bytes, np.int32).reshape(-1, _BAS_SLOTS)
        env = np.frombuffer(env_bytes)
        kinds = bas[:, _ANG_OF : _NCTR_OF + 1].astype(np.int32)
        angular, primitives, contractions = kinds.T
        highest = _HIGHEST_SHORT_RANGE if omega < 0 else _HIGHEST_ANGULAR
        if angular.max() > highest:
            raise ValueError(
                f"mol has a shell of angular momentum {angular.max()}; libcint evaluates this "
                f"operator up to {highest}"
            )
        centres = env[atm[bas[:, _ATOM_OF], _PTR_COORD, None] + np.arange(3)]
        exponents = env[ranges_from(bas[:, _PTR_EXP], primitives)]
        coefficients = env[ranges_from(bas[:, _PTR_COEFF], primitives * contractions)]
        if not all(np.isfinite(values).all() for values in (centres, exponents, coefficients)):
            raise ValueError("mol has a coordinate or a basis parameter that is NaN or infinite")
        return Basis(centres, kinds, exponents, coefficients, cartesian, omega)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """The number of each shell's first function, and then the total."""
        angular, _, contractions = self.kinds.T
        components = (angular + 1) * (angular + 2) // 2 if self.cartesian else 2 * angular + 1
        return offsets_of(components * contractions)

    @cached_property
    def least_overlap_eigenvalue(self) -> float:
        """That of the normalised functions, which is near 0 if they are nearly dependent."""
        name = "int1e_ovlp_cart" if self.cartesian else "int1e_ovlp_sph"
        overlap = require("pyscf.gto.moleintor").getints(name, *self._tables(0.0), hermi=1)
        norms = np.sqrt(overlap.diagonal())
        return float(np.linalg.eigvalsh(overlap / np.outer(norms, norms))[0])

    def difference(self, other: "Basis") -> str | None:
        """What makes the two sets of integrals differ, if anything does."""
        if other is self:
            return None
        if self.cartesian != other.cartesian:
            return "the choice of Cartesian or spherical functions"
        if not (
            np.array_equal(self.kinds, other.kinds)
            and np.allclose(self.exponents, other.exponents, rtol=_SAME, atol=0)
            and np.allclose(self.coefficients, other.coefficients, rtol=_SAME, atol=0)
        ):
            return "the atoms or the basis set"
        if not np.allclose(self.centres, other.centres, rtol=0, atol=_SAME):
            return "the geometry"
        return None if self.omega == other.omega else "omega"

    def scratch_size(self, integral: Integral = REPULSION) -> int:
        """The doubles that one task needs to evaluate any quartet, in whole cache lines."""
        atm, bas, env = self._tables(0.0)
        pointer, integer = ctypes.c_void_p, ctypes.c_int
        signature = [pointer] * 4 + [integer, pointer, integer] + [pointer] * 3
        query = ctypes.CFUNCTYPE(integer, *signature)(self._function(integral))
        tables = atm.ctypes.data, len(atm), bas.ctypes.data, len(bas), env.ctypes.data
        # Given no output, libcint returns the work space it needs, or 0 if that overflows.
        needs = [
            query(None, None, (integer * 4)(*[shell] * 4), *tables, None, None)
            for shell in np.unique(self.kinds, axis=0, return_index=True)[1].tolist()
        ]
        if min(needs) <= 0:
            raise ValueError("mol has a shell too large for libcint; split its contractions")
        # A quartet of mixed shells can need the largest of each of two terms: one that grows with
        # the angular momenta and contractions, and one that grows with the primitives.
        return -(-(HEADER + self._block(integral) + 2 * int(max(needs))) // 8) * 8

    @property
    def optimizer_nbytes(self) -> int:
        """A bound on what libcint allocates for an `Evaluator`."""
        angular, primitives, contractions = self.kinds.T.astype(np.int64)
        total, top = int(primitives.sum()), min(int(angular.max()), _TABULATED_ANGULAR)
        pairs = 40 * total**2 + 8 * len(angular) ** 2 if total <= _TABULATED_PRIMITIVES else 0
        indices = 12 * math.comb(top + 3, 3) ** 4 + 8 * 16**3 * (int(angular.max()) + 1)
        return pairs + indices + 64 * int(primitives @ contractions)

    def _block(self, integral: Integral) -> int:
        return int(integral.components * np.diff(self.starts).max() ** integral.centres)

    def _function(self, integral: Integral) -> int:
        library = require("pyscf.gto.moleintor").libcgto
        function = getattr(library, integral.name + ("_cart" if self.cartesian else "_sph"))
        return ctypes.cast(function, ctypes.c_void_p).value or 0

    def _tables(self, exponent_cutoff: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`atm`, `bas` and `env`, with an atom for each shell. A cutoff of 0 is libcint's own."""
        count, (_, primitives, contractions) = len(self.kinds), self.kinds.T
        parts = np.zeros(_PTR_ENV_START), self.centres.ravel(), self.exponents, self.coefficients
        env, starts = np.concatenate(parts), np.cumsum([len(part) for part in parts])
        env[EXPONENT_CUTOFF], env[_PTR_RANGE_OMEGA] = exponent_cutoff, self.omega
        atm, bas = np.zeros((count, _ATM_SLOTS), np.int32), np.zeros((count, _BAS_SLOTS), np.int32)
        atm[:, _PTR_COORD] = starts[0] + 3 * np.arange(count)
        bas[:, _ATOM_OF], bas[:, _ANG_OF : _NCTR_OF + 1] = np.arange(count), self.kinds
        bas[:, _PTR_EXP] = starts[1] + offsets_of(primitives)[:-1]
        bas[:, _PTR_COEFF] = starts[2] + offsets_of(primitives * contractions)[:-1]
        return atm, bas, env


class Evaluator:
    """Owns libcint's optimiser, which must outlive every kernel that is given `library`.

    libcint leaves out the primitives whose contribution it estimates below `negligible`.
    """

    def __init__(self, basis: Basis, negligible: float, integral: Integral = REPULSION) -> None:
        tables = basis._tables(-math.log(negligible))
        self._scratch_size = basis.scratch_size(integral)
        self._optimizer = require("pyscf.gto.moleintor").make_cintopt(*tables, integral.name)
        addresses = basis._function(integral), self._optimizer.value or 0
        self.library = Library(*addresses, *tables, basis._block(integral))

    def scratch(self, tasks: int) -> NDArray[np.float64]:
        """Work space, a row for each task."""
        return np.empty((tasks, self._scratch_size))


def _check_molecule(mol: Any) -> None:
    refuse_calculation("mol", mol)
    if not is_molecule(mol):
        raise TypeError(f"mol is a {type(mol).__name__}; expected a pyscf.gto.Mole")
    if hasattr(type(mol), "lattice_vectors"):
        raise NotImplementedError(
            "mol is a periodic cell, whose integrals are lattice sums; expected a molecule"
        )
    if not len(mol._bas):
        raise ValueError("mol has no basis functions; give it atoms and call mol.build()")
