"""PySCF's density-fitting object, with a screened tensor in place of its own."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pyscf import df, lib

from .._basis import Basis
from .._fitting.tensor import FittedTensor
from . import memory
from .cache import Cache

_OWN_ATTRIBUTES = "_screening", "_tensor", "_tensor_auxbasis", "_expanded"


class ScreenedDF(df.DF):  # type: ignore[misc]
    """A `with_df`. As in PySCF, each other omega has a copy of its own, made by `range_coulomb`.

    A `_cderi` or `_cderi_to_save` that the user sets asks for PySCF's own tensor, and gets it.
    """

    _screening: Cache
    _tensor: FittedTensor | None = None
    _tensor_auxbasis: Any = None
    _expanded: NDArray[np.float64] | None = None

    @classmethod
    def replacing(cls, plain: Any, cache: Cache) -> Self:
        """An object with the very same attributes, so that edits through `plain` still count."""
        fit: Self = cls.__new__(cls)
        fit.__dict__ = vars(plain)
        fit._screening = cache
        return fit

    @property
    def _cderi(self) -> Any:
        """The whole tensor for the methods that read it, if PySCF would hold it in memory."""
        if self._is_pyscfs or not (tensor := self._current_tensor()):
            return vars(self).get("_cderi")
        if self._expanded is None and self._pyscfs_nbytes(tensor):
            self._make_room(tensor, 0)
            self._expanded = tensor.expanded(0, tensor.naux)
            # J and K go on coming from the screened tensor, so an edit would be ignored.
            self._expanded.flags.writeable = False
        return self._expanded

    @_cderi.setter
    def _cderi(self, value: object) -> None:
        self.__dict__["_cderi"], self._tensor, self._expanded = value, None, None

    def build(self) -> Self:
        if self._is_pyscfs:
            lib.logger.note(self, "_cderi or _cderi_to_save is set, so the tensor is not screened")
            super().build()
            return self
        self._cderi = None  # A stale tensor must be gone before its successor is allocated.
        self.check_sanity()
        self.dump_flags()
        cache, mol = self._screening, self.mol
        self.auxmol = df.addons.make_auxmol(mol, self.auxbasis)
        threshold, budget = cache.threshold_for(mol), cache.budget_for(self)
        where = cache.settings.device, cache.progress_for(self)
        self._tensor = FittedTensor(mol, self.auxmol, threshold, budget, *where)
        self._tensor_auxbasis = copy.deepcopy(self.auxbasis)
        cache.fits.add(self)
        lib.logger.info(self, "%s", self._tensor)
        return self

    def tensor(self) -> FittedTensor:
        """The tensor for the molecule as it is now, which is built if there is none."""
        if not self._current_tensor():
            self.build()
        assert self._tensor
        return self._tensor

    def tensors(self) -> dict[float, FittedTensor]:
        """Those that are built, by omega."""
        built = (getattr(fit, "_tensor", None) for fit in [self, *self._rsh_df.values()])
        return {tensor.omega: tensor for tensor in built if tensor and tensor.matches(self.mol)}

    def get_jk(
        self,
        dm: Any,
        hermi: int = 1,
        with_j: bool = True,
        with_k: bool = True,
        direct_scf_tol: float = 1e-13,
        omega: float | None = None,
    ) -> Any:
        if self._is_pyscfs:
            return super().get_jk(dm, hermi, with_j, with_k, direct_scf_tol, omega)
        started = lib.logger.process_clock(), lib.logger.perf_counter()
        with self.at(omega) as fit:
            J, K = fit.tensor().get_jk(dm, with_j, with_k)
            if not self._screening.is_in_scf:
                fit.make_room()
        lib.logger.timer(self, "df vj and vk", *started)
        return J, K

    @contextmanager
    def at(self, omega: float | None) -> Iterator["ScreenedDF"]:
        """The object for that operator. None is the molecule's own."""
        if omega is None or omega == self.mol.omega:
            yield self
        else:
            with self.range_coulomb(omega) as fit:
                yield fit

    def loop(self, blksize: int | None = None) -> Iterator[NDArray[np.float64]]:
        if self._is_pyscfs:
            yield from super().loop(blksize)
            return
        tensor, whole = self.tensor(), self._expanded
        for start, stop in self.prange(0, tensor.naux, blksize or self.blockdim):
            yield tensor.expanded(start, stop) if whole is None else whole[start:stop]

    def get_naoaux(self) -> int:
        return int(super().get_naoaux()) if self._is_pyscfs else self.tensor().naux

    def make_room(self) -> None:
        """Hold no more memory than PySCF would."""
        if tensor := self._tensor:
            self._make_room(tensor, self._pyscfs_nbytes(tensor) if self._expanded is None else 0)

    def undo_screening(self) -> Any:
        plain = lib.view(self, df.DF)
        for name in _OWN_ATTRIBUTES:
            vars(plain).pop(name, None)
        plain._rsh_df = {}
        return plain

    def to_gpu(self) -> Any:
        return self.undo_screening().to_gpu()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.undo_screening().__getstate__(), "_screening": self._screening}

    @property
    def _is_pyscfs(self) -> bool:
        return vars(self).get("_cderi") is not None or isinstance(self._cderi_to_save, str)

    def _current_tensor(self) -> FittedTensor | None:
        tensor = self._tensor
        if not tensor or self._tensor_auxbasis != self.auxbasis:
            return None
        is_accurate = tensor.threshold <= self._screening.threshold_for(self.mol)
        return tensor if is_accurate and not tensor._basis.difference(Basis.of(self.mol)) else None

    def _make_room(self, tensor: FittedTensor, pyscfs: int) -> None:
        memory.make_room(self, tensor.resident_nbytes, pyscfs, tensor._blocks.vacate)

    def _pyscfs_nbytes(self, tensor: FittedTensor) -> int:
        """The size of PySCF's `_cderi` if, by its own rule, that would fit in place of ours."""
        nbytes = 8 * tensor.naux * math.comb(tensor.nao + 1, 2)
        return nbytes if nbytes < 0.9 * (memory.bytes_left(self) + tensor.resident_nbytes) else 0
