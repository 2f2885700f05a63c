"""The CPU as a back end. Arrays are NumPy's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    AttentionBackend[NDArray[Any], NDArray[Any]],
    RankBackend[NDArray[Any], NDArray[Any]],
    ShardBackend[NDArray[Any], NDArray[Any]],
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

    def working_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype

    def pack(
        self, matrix: HostMatrix, dtype: np.dtype[Any] | None, layout: str
    ) -> Packed[NDArray[Any], NDArray[Any]]:
        return pack(matrix, matrix.dtype if dtype is None else dtype, layout)

    def pattern(self, packed: Packed[NDArray[Any], NDArray[Any]]) -> Pattern[NDArray[Any]]:
        return HostPattern(packed.unpack())

    def pattern_of(self, matrix: HostMatrix) -> Pattern[NDArray[Any]]:
        return HostPattern(matrix)

    def attention(self, mask: TiledMask) -> Attention:
        from .attention.launch import CpuAttention  # It loads torch.

        return CpuAttention(mask)

    def to_device(self, array: Any) -> NDArray[Any]:
        return array if isinstance(array, np.ndarray) else array.numpy(force=True)

    def to_host(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.atleast_1d(array)
