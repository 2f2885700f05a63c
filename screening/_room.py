"""Room for integrals: in memory, and on PySCF's scratch disk."""

import errno
import mmap
import shutil
import tempfile
from typing import Final

import numpy as np

from sparsekit._core.extras import require
from sparsekit._core.memory import available_memory

# The rest is left for the calculation that the integrals serve, and for other processes.
_SHARE_OF_AVAILABLE: Final = 0.8


def affordable(budget: float) -> float:
    """The part of `budget` that the machine has. PySCF's `max_memory` knows nothing of that."""
    return min(budget, _SHARE_OF_AVAILABLE * available_memory())


def scratch_folder(nbytes: int) -> str:
    """PySCF's folder for temporary files, which must have room for so much."""
    folder: str = require("pyscf.lib").param.TMPDIR
    if nbytes > (free := shutil.disk_usage(folder).free):
        raise OSError(
            errno.ENOSPC,
            f"{nbytes / 1e6:,.0f} MB of integrals have no room in max_memory, and the disk has "
            f"{free / 1e6:,.0f} MB free; raise max_memory, or set PYSCF_TMPDIR",
            folder,
        )
    return folder


def paged_out(array: np.ndarray) -> np.ndarray:
    """A flat array's values, mapped from a nameless file, and no longer in the process's memory.

    Reading them brings them back, from the system's cache if it has had room, until the next call.
    """
    if not array.size:
        return array
    if not isinstance(array.base, mmap.mmap):
        with tempfile.TemporaryFile(dir=scratch_folder(array.nbytes)) as file:
            file.write(array.data)
            file.flush()
            array = np.ndarray(array.shape, array.dtype, mmap.mmap(file.fileno(), 0))
    assert isinstance(array.base, mmap.mmap)
    array.base.madvise(mmap.MADV_DONTNEED)
    return array
