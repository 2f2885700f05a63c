"""Sharing `max_memory` with PySCF, which counts the whole process against it.

During an SCF our integrals take most of what is left. Afterwards they keep no more than PySCF's own
would, so that the next method finds the memory that it would have found without us.
"""

from collections.abc import Callable
from typing import Any, Final

from pyscf import lib

# Of what the process has left, the SCF itself gets this share and so many matrices, for DIIS and
# the eigensolver. DFT cuts its grid into blocks that fit in what remains.
_SHARE_FOR_PYSCF: Final = 0.1
_MATRICES_FOR_PYSCF: Final = 64
# Less than PySCF's own margins, and not worth a file.
_NEGLIGIBLE_SHARE: Final = 0.02


def bytes_left(owner: Any) -> float:
    """What the process has left of the `max_memory` of a PySCF object."""
    return float(1e6 * (owner.max_memory - lib.current_memory()[0]))


def budget_of(owner: Any) -> float:
    """The bytes that new integrals may take during an SCF."""
    matrices = 8 * _MATRICES_FOR_PYSCF * int(owner.mol.nao_nr()) ** 2
    return (1 - _SHARE_FOR_PYSCF) * bytes_left(owner) - matrices


def make_room(owner: Any, ours: int, pyscfs: int, vacate: Callable[[], None]) -> None:
    """Call `vacate` if we hold more bytes than PySCF would."""
    if ours > pyscfs + _NEGLIGIBLE_SHARE * 1e6 * owner.max_memory:
        try:
            vacate()
        except OSError as error:  # The next method may well manage, and the result is not lost.
            lib.logger.warn(owner, "the integrals stay in memory: %s", error)
