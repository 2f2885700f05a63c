"""A GPU as a back end. Arrays are torch tensors."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .. import get_backend
from ..algebra import StoredMatrix
from ..arrays import Array, HostMatrix, is_bfloat16
from ..interface import Packed, Speeds
from ..masks import TiledMask
from ..optional import (
    Attention,
    AttentionBackend,
    Costs,
    Pattern,
    RankBackend,
    Result,
    ShardBackend,
)
from .algebra.launch import CudaAlgebra
from .attention.launch import CudaAttention
from .block.launch import CudaBlocks
from .indices.launch import compare
from .interpreter import INTERPRETED
from .krylov.graphs import thread_state
from .matrix import CudaMatrix
from .packing import admit
from .transfer import download, upload
from .vector.launch import CudaSteps, resolved

# Assumed for a recent data-centre GPU, on the side of not sharing: its memory, and a link of PCIe.
_MEMORY_RATE: Final = 3e12
_LINK_RATE: Final = 25e9
_SHARD_SECONDS: Final = 60e-6


class CudaBackend(
    CudaSteps,
    CudaBlocks,
    AttentionBackend[Tensor, Tensor],
    RankBackend[Tensor, Tensor],
    ShardBackend[Tensor, Tensor],
):
    """Triton kernels, queued on the caller's current stream."""

    has_true_residuals = copies_to_siblings = has_graphs = True
    speeds = Speeds(1.5e12, 4e-6, 4e8, 0.08)

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self._device, self._state = name, device, thread_state(device)
        self.tensor_device, self.algebra = str(device), CudaAlgebra(device)
        self.collectives = "gloo" if INTERPRETED else "nccl"
        self.uuid = None if INTERPRETED else str(torch.cuda.get_device_properties(device).uuid)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_backend, (self.name,)

    def siblings(self) -> list[str]:
        return [f"cuda:{index}" for index in range(1 if INTERPRETED else torch.cuda.device_count())]

    def make_current(self) -> None:
        if not INTERPRETED:
            torch.cuda.set_device(self._device)

    def costs(self, matrix: HostMatrix, itemsize: int, columns: int) -> Costs:
        # Memory sets the pace, and in blocks a row of the operand serves a block's height of rows.
        height = getattr(matrix, "blocksize", (1, 1))[0]
        moved = matrix.data.size * itemsize * (1 + columns / height) + matrix.indices.size * 4
        return Costs(moved / _MEMORY_RATE, _SHARD_SECONDS, _LINK_RATE, 4 * _SHARD_SECONDS)

    def timed(self, launch: Callable[[], Result]) -> tuple[Result, Callable[[], float]]:
        if INTERPRETED:
            return super().timed(launch)
        if torch.cuda.is_current_stream_capturing():
            return launch(), lambda: math.nan
        stream = torch.cuda.current_stream(self._device)
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(stream)
        result = launch()
        stop.record(stream)

        def seconds() -> float:
            stop.synchronize()
            return float(start.elapsed_time(stop)) / 1000

        return result, seconds

    def pack(
        self, matrix: HostMatrix, dtype: np.dtype | None, layout: str
    ) -> Packed[Tensor, Tensor]:
        dtype = matrix.dtype if dtype is None else dtype
        return admit(self._device, StoredMatrix.of(matrix), dtype)[0]

    def pattern(self, packed: Packed[Tensor, Tensor]) -> Pattern[Tensor]:
        assert isinstance(packed, CudaMatrix)
        return packed.pattern

    def attention(self, mask: TiledMask) -> Attention:
        return CudaAttention(mask, self._device)

    def to_device(self, array: Array) -> Tensor:
        if isinstance(array, np.ndarray):
            self._state.transfers += 1
            return upload(array, self._device)
        tensor: Tensor = array if isinstance(array, Tensor) else _from_cupy(array)
        if tensor.device != self._device:
            if tensor.device.type != "cpu":
                raise ValueError(
                    f"an operand is on {tensor.device} and the matrix is on {self.name}; expected "
                    f"both on one GPU. Move the operand with .to({self.name!r})"
                )
            tensor = tensor.to(self._device)
        return resolved(tensor)

    def receive(self, array: Array) -> Tensor:
        if isinstance(array, Tensor) and array.is_cuda and array.device != self._device:
            self._state.transfers += 1  # One device's graph cannot replay another's work.
            array = array.to(self._device)
        return self.to_device(array)

    def to_host(self, array: Tensor) -> np.ndarray:
        self._state.transfers += 1
        return download(resolved(array))

    def is_native(self, array: object) -> bool:
        return isinstance(array, Tensor) or _is_cupy(array) or is_bfloat16(array)

    def like(self, given: object, array: Tensor) -> Any:
        if isinstance(given, Tensor):
            return array if given.device == self._device else array.to(given.device)
        return sys.modules["cupy"].from_dlpack(array) if _is_cupy(given) else self.to_host(array)

    def compare(self, tables: Sequence[Tensor], copies: Sequence[Tensor]) -> Callable[[], bool]:
        return compare([table.contiguous() for table in tables], copies, self._device)


def _is_cupy(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _from_cupy(array: Any) -> Tensor:
    """A tensor on the array's memory, unless it runs backwards, which torch cannot express."""
    return from_dlpack(array.copy() if min(array.strides, default=0) < 0 else array)
