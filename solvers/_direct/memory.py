"""Keeping factorisations within the memory that there is, and failing clearly beyond it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Final

import numpy as np
import psutil
from scipy.linalg.blas import dtrsv

from sparsekit._core.memory import available_memory

# Twice the buffer that OpenBLAS maps at its first call.
_ROOM_FOR_BLAS: Final = 1 << 26
# Asking the system how much memory is left takes about as long as a small solve.
_ALWAYS_FITS: Final = 1 << 24


def budget(max_bytes: float | None) -> float:
    """The bytes that factors may take: the caller's `max_memory`, if there is one."""
    if max_bytes is not None:
        return max_bytes
    return float(min(psutil.virtual_memory().total / 4, available_memory() / 2))


def fits(nbytes: float, max_bytes: float | None = None) -> bool:
    """Whether factors of this size are within the `budget`."""
    return (max_bytes is None and nbytes <= _ALWAYS_FITS) or nbytes <= budget(max_bytes)


def check_budget(nbytes: float, max_bytes: float | None) -> None:
    """Refuse factors of a size that `fits` does not pass."""
    if not fits(nbytes, max_bytes):
        raise MemoryError(
            f"the factors of A would take about {nbytes / 1e6:,.1f} MB, more than max_memory, "
            f"{budget(max_bytes) / 1e6:g} MB; raise that if there is room, or use an iterative "
            "method"
        )


@contextmanager
def calling_superlu() -> Iterator[None]:
    """Raise `MemoryError` whenever SuperLU runs out, so that `RuntimeError` means a zero pivot."""
    try:
        _map_blas_buffer()
        yield
    # The SystemError comes when the count of the bytes that were wanted overflows an int.
    except (MemoryError, RuntimeError, SystemError) as error:
        if isinstance(error, RuntimeError) and "alloc" not in str(error).lower():
            raise
        raise MemoryError(
            "there is not enough memory for the factors of A; free some, or use an iterative "
            "method with the preconditioner 'amg' or 'jacobi'"
        ) from error


@cache
def _map_blas_buffer() -> None:
    """Under `ulimit -v`, SuperLU reserves all that it can, and OpenBLAS then retries for ever."""
    np.empty(_ROOM_FOR_BLAS, np.uint8)  # Raises, where the call below would hang.
    dtrsv(np.eye(2), np.ones(2))
