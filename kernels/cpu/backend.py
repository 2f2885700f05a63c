"""The CPU as a back end. Arrays are NumPy's."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .. import get_backend
from ..arrays import HostMatrix
from ..interface import Packed, Speeds
from ..masks import TiledMask
from ..optional import Attention, AttentionBackend, Pattern, RankBackend, ShardBackend
from ..runtime.pool import get_num_threads
from .algebra.launch import CpuAlgebra
from .block.launch import CpuBlocks
from .packing import pack
from .sddmm.launch import HostPattern
from .vector.launch import CpuSteps


def open_backend(kind: str, index: int) -> "CpuBackend":
    """The one CPU device."""
    if index:
        raise ValueError(f"device='{kind}:{index}' does not exist; all cores together are 'cpu'")
    return CpuBackend()


class CpuBackend(
    CpuSteps,
    CpuBlocks,
    AttentionBackend[np.ndarray, np.ndarray],
    RankBackend[np.ndarray, np.ndarray],
    ShardBackend[np.ndarray, np.ndarray],
):
    """Numba kernels on the thread pool. Every call has finished when it returns."""

    name = "cpu"
    algebra = CpuAlgebra()

    def __reduce__(self) -> tuple[Any, ...]:
        return get_backend, (self.name,)

    @property
    def speeds(self) -> Speeds:  # type: ignore[override]
        # Cores share their memory, so each one more adds less.
        cores = get_num_threads() ** 0.7
        return Speeds(20e9 * cores, 5e-6, 6e6 * cores, 0.01)

    def pack(
        self, matrix: HostMatrix, dtype: np.dtype | None, layout: str
    ) -> Packed[np.ndarray, np.ndarray]:
        return pack(matrix, matrix.dtype if dtype is None else dtype, layout)

    def pattern(self, packed: Packed[np.ndarray, np.ndarray]) -> Pattern[np.ndarray]:
        return HostPattern(packed.unpack())

    def pattern_of(self, matrix: HostMatrix) -> Pattern[np.ndarray]:
        return HostPattern(matrix)

    def attention(self, mask: TiledMask) -> Attention:
        return _attention()(mask)

    def to_device(self, array: Any) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else array.numpy(force=True)

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array if array.ndim else np.atleast_1d(array)


@cache
def _attention() -> Callable[[TiledMask], Attention]:
    """It loads torch, and an import statement would slow each step of decoding by a twentieth."""
    from .attention.launch import CpuAttention

    return CpuAttention
