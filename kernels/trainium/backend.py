"""A logical NeuronCore as a back end. Arrays are torch tensors, or NumPy's on the emulator."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import get_backend
from ..arrays import Array, HostMatrix, dtype_of, is_bfloat16
from ..interchange import BFLOAT16, FLOAT32, to_numpy, to_torch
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
from . import packing
from .device import LogicalCore
from .discovery import open_emulated_core, open_neuron_core
from .hardware import HOST_BYTES_PER_SECOND, LAUNCH_SECONDS, MAX_TORCH_INDEX, WORTH_SHARING_SECONDS
from .sddmm.launch import NeuronPattern
from .vector.launch import VectorSteps
from .vector.layout import PaddedVectors


def open_backend(kind: str, index: int) -> "NeuronBackend":
    """Logical core `index` of the chip, or of the emulator."""
    return NeuronBackend(open_neuron_core(index) if kind == "neuron" else open_emulated_core(index))


class NeuronBackend(
    VectorSteps,
    AttentionBackend[Array, PaddedVectors],
    RankBackend[Array, PaddedVectors],
    ShardBackend[Array, PaddedVectors],
):
    """NKI kernels on one logical core. Solvers iterate in float32."""

    # Those of grids, whose steps are fused and gather nothing.
    speeds = Speeds(bytes_per_second=3e11, call_seconds=6e-6, launch_seconds=LAUNCH_SECONDS)

    def __init__(self, core: LogicalCore) -> None:
        super().__init__(core)
        self.name = core.name
        self.collectives, self.tensor_device = core.collectives, core.tensor_device

    def __reduce__(self) -> tuple[Any, ...]:
        return get_backend, (self.name,)

    def siblings(self) -> list[str]:
        kind = self.name.partition(":")[0]
        return [f"{kind}:{index}" for index in range(self.core.how_many())]

    def has_all_to_all(self, ranks: int) -> bool:
        # For other groups TorchNeuron pads the parts, which can deliver the wrong rows.
        return ranks in (4, 8, 16) or ranks % 32 == 0

    def costs(self, matrix: HostMatrix, itemsize: int, columns: int) -> Costs:
        seconds = packing.product_seconds(matrix, itemsize, columns)
        return Costs(seconds, LAUNCH_SECONDS, HOST_BYTES_PER_SECOND, WORTH_SHARING_SECONDS)

    def timed(self, launch: Callable[[], Result]) -> tuple[Result, Callable[[], float]]:
        return self.core.timed(launch)

    def working_dtype(self, dtype: np.dtype) -> np.dtype:
        packing.check_real(self.core, dtype)
        return FLOAT32

    def pack(
        self, matrix: HostMatrix, dtype: np.dtype | None, layout: str
    ) -> Packed[Array, PaddedVectors]:
        return packing.pack(self.core, matrix, dtype, layout)

    def pattern(self, packed: Packed[Array, PaddedVectors]) -> Pattern[Array]:
        return NeuronPattern(self.core, packed)

    def attention(self, mask: TiledMask) -> Attention:
        from .attention.launch import NeuronAttention  # It loads torch.

        return NeuronAttention(self, self.core, mask)

    def to_device(self, array: Array) -> Array:
        if (dtype := dtype_of(array)) not in (FLOAT32, BFLOAT16):
            packing.check_real(self.core, dtype)
            # NumPy's promotion has been applied by now, so integers arrive as float64.
            raise TypeError(
                f"an operand is {dtype}, or it or out makes the product {dtype}; {self.name} holds "
                "float32 or bfloat16. Convert it to float32 first, or call solve(), which refines "
                "to float64 accuracy"
            )
        if self.core.holds(array):
            return array
        if str(array.device) != "cpu":
            raise ValueError(
                f"an operand is on {array.device} and the matrix is on {self.name}; all operands "
                "must be on one core. Copy it through the host"
            )
        return self.core.upload(to_numpy(array))

    def to_host(self, array: Array) -> np.ndarray:
        return self.core.download(array)

    def is_native(self, array: object) -> bool:
        return str(getattr(array, "device", "cpu")) != "cpu" or is_bfloat16(array)

    def like(self, given: object, array: Array) -> Any:
        if self.core.holds(given):
            return array
        host = self.to_host(array)
        return host if isinstance(given, np.ndarray) else to_torch(host)

    def positions(self, indices: np.ndarray) -> Array:
        if (last := indices.max(initial=0)) > MAX_TORCH_INDEX:
            raise ValueError(
                f"this needs row {last:,} of an array on {self.name}, where torch rounds indices "
                f"above {MAX_TORCH_INDEX:,}. Spread the matrix over more ranks"
            )
        return self.core.upload(indices.astype(np.int32))
