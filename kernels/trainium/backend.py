"""A logical NeuronCore as a back end. Arrays are torch tensors, or NumPy's on the emulator."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels import get_backend
from sparsekit.kernels.interchange import (
    BFLOAT16,
    FLOAT32,
    dtype_of,
    is_bfloat16,
    to_numpy,
    to_torch,
)
from sparsekit.kernels.interface import (
    Array,
    Attention,
    Backend,
    Costs,
    HostMatrix,
    Packed,
    Pattern,
    Result,
    Scalars,
    Term,
)
from sparsekit.kernels.masks import TiledMask
from sparsekit.kernels.trainium import packing
from sparsekit.kernels.trainium.cores import LogicalCore
from sparsekit.kernels.trainium.discovery import open_emulated_core, open_neuron_core
from sparsekit.kernels.trainium.hardware import (
    HOST_BYTES_PER_SECOND,
    LAUNCH_SECONDS,
    MAX_TORCH_INDEX,
    WORTH_SHARING_SECONDS,
)
from sparsekit.kernels.trainium.padded import MAX_VECTORS, BasisMember, PaddedVectors, padded_length
from sparsekit.kernels.trainium.pattern import NeuronPattern


def open_backend(kind: str, index: int) -> Backend:
    """Logical core `index` of the chip, or of the emulator."""
    return NeuronBackend(open_neuron_core(index) if kind == "neuron" else open_emulated_core(index))


class NeuronBackend(Backend):
    """NKI kernels on one logical core. Solvers iterate in float32."""

    # A read makes the host wait for the queue to drain, which takes as long as several launches.
    steps_per_read = 8

    def __init__(self, core: LogicalCore) -> None:
        self.name = core.name
        self._core = core
        self._kernels = core.kernels.vector
        self.collectives, self.tensor_device = core.collectives, core.tensor_device

    def __reduce__(self) -> tuple[Any, ...]:
        return get_backend, (self.name,)

    def siblings(self) -> list[str]:
        kind = self.name.partition(":")[0]
        return [f"{kind}:{index}" for index in range(self._core.how_many())]

    def has_all_to_all(self, ranks: int) -> bool:
        # For other groups TorchNeuron pads the parts, which can deliver the wrong rows.
        return ranks in (4, 8, 16) or ranks % 32 == 0

    def costs(self, matrix: HostMatrix, itemsize: int, columns: int) -> Costs:
        seconds = packing.product_seconds(matrix, itemsize, columns)
        return Costs(seconds, LAUNCH_SECONDS, HOST_BYTES_PER_SECOND, WORTH_SHARING_SECONDS)

    def timed(self, launch: Callable[[], Result]) -> tuple[Result, Callable[[], float]]:
        return self._core.timed(launch)

    def working_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        packing.check_real(self._core, dtype)
        return FLOAT32

    def pack(self, matrix: HostMatrix, dtype: np.dtype[Any] | None, layout: str) -> Packed:
        return packing.pack(self._core, matrix, dtype, layout)

    def pattern(self, packed: Packed) -> Pattern:
        return NeuronPattern(self._core, packed)

    def attention(self, mask: TiledMask) -> Attention:
        from sparsekit.kernels.trainium.attention import NeuronAttention  # It loads torch.

        return NeuronAttention(self, self._core, mask)

    def to_device(self, array: Any) -> Array:
        if (dtype := dtype_of(array)) not in (FLOAT32, BFLOAT16):
            packing.check_real(self._core, dtype)
            # NumPy's promotion has been applied by now, so integers arrive as float64.
            raise TypeError(
                f"an operand is {dtype}, or it or out makes the product {dtype}; {self.name} holds "
                "float32 or bfloat16. Convert it to float32 first, or call solve(), which refines "
                "to float64 accuracy"
            )
        if self._core.holds(array):
            return array
        if str(array.device) != "cpu":
            raise ValueError(
                f"an operand is on {array.device} and the matrix is on {self.name}; all operands "
                "must be on one core. Copy it through the host"
            )
        return self._core.upload(to_numpy(array))

    def to_host(self, array: Array) -> NDArray[Any]:
        return to_numpy(array)

    def is_native(self, array: Any) -> bool:
        return str(getattr(array, "device", "cpu")) != "cpu" or is_bfloat16(array)

    def like(self, given: Any, array: Array) -> Any:
        if self._core.holds(given):
            return array
        return to_numpy(array) if isinstance(given, np.ndarray) else to_torch(to_numpy(array))

    def positions(self, indices: NDArray[Any]) -> Array:
        if (last := indices.max(initial=0)) > MAX_TORCH_INDEX:
            raise ValueError(
                f"this needs row {last:,} of an array on {self.name}, where torch rounds indices "
                f"above {MAX_TORCH_INDEX:,}. Spread the matrix over more ranks"
            )
        return self._core.upload(indices.astype(np.int32))

    def columns(self, vectors: PaddedVectors) -> Array:
        return vectors.array[: vectors.n]

    def adopt(self, rows: NDArray[Any]) -> PaddedVectors:
        k, n = rows.shape
        columns = np.zeros(self._vectors_shape(k, n), np.float32)
        columns[:n] = rows.T
        return PaddedVectors(n, self._core.upload(columns))

    def fetch(self, vectors: PaddedVectors) -> NDArray[Any]:
        return np.ascontiguousarray(to_numpy(vectors.array)[: vectors.n].T)

    def zeros(self, k: int, n: int, dtype: np.dtype[Any]) -> PaddedVectors:
        return PaddedVectors(n, self._core.zeros(*self._vectors_shape(k, n)))

    def basis(self, size: int, k: int, n: int, dtype: np.dtype[Any]) -> list[BasisMember]:
        rows, _ = self._vectors_shape(k, n)
        stack = self._core.zeros(size * rows, k)
        return [BasisMember(n, stack, index) for index in range(size)]

    def clear(self, vectors: PaddedVectors, index: int) -> None:
        vectors.array[:, index] = 0

    def carry(self, old: tuple[Scalars, ...], new: tuple[Scalars, ...]) -> tuple[Scalars, ...]:
        return new  # Nothing is replayed here, and each copy would be a launch.

    def ratio(self, numerator: Scalars | float, denominator: Scalars) -> Scalars:
        k = len(denominator)
        return self._core.launch(
            self._kernels.ratio, self._row(numerator, k), self._row(denominator, k)
        ).reshape(k)

    def dot(self, x: PaddedVectors, y: PaddedVectors) -> Scalars:
        return self._core.launch(self._kernels.dot, x.array, y.array).sum(0)[0]

    def combine(self, out: PaddedVectors, *terms: Term, norm: bool = False) -> Scalars | None:
        operands: list[Array] = [None] * 6
        for at, (coefficient, vectors) in enumerate(terms):
            operands[2 * at : 2 * at + 2] = self._row(coefficient, out.k), vectors.array
        result, sums = self._core.launch(self._kernels.combine, *operands)
        out.set(result)
        return sums.sum(0)[0] if norm else None

    def weigh(
        self,
        diagonal: PaddedVectors,
        x: PaddedVectors,
        out: PaddedVectors,
        against: PaddedVectors | None = None,
    ) -> Scalars | None:
        result, sums = self._core.launch(
            self._kernels.weigh, diagonal.array, x.array, (against or x).array
        )
        out.set(result)
        return sums.sum(0)[0] if against else None

    def cg_residual(
        self, r: PaddedVectors, q: PaddedVectors, alpha: Scalars, diagonal: PaddedVectors | None
    ) -> tuple[Scalars, Scalars]:
        result, sums = self._core.launch(
            self._kernels.cg_residual,
            *(r.array, q.array, self._row(alpha, r.k), diagonal and diagonal.array),
        )
        r.set(result)
        totals = sums.sum(0)
        return totals[0], totals[1]

    def cg_direction(
        self,
        x: PaddedVectors,
        p: PaddedVectors,
        z: PaddedVectors,
        alpha: Scalars,
        beta: Scalars,
        diagonal: PaddedVectors | None,
    ) -> None:
        next_x, next_p = self._core.launch(
            self._kernels.cg_direction,
            *(x.array, p.array, z.array),
            *(self._row(alpha, x.k), self._row(beta, x.k), diagonal and diagonal.array),
        )
        x.set(next_x)
        p.set(next_p)

    def project(self, basis: Sequence[BasisMember], count: int) -> Array:
        u, w = basis[count - 1], basis[count]
        sums = self._core.launch(
            self._kernels.project, w.stack, self._core.count(count), u.array, w.array
        )
        return sums.sum(0)[:count].reshape(count, 2, w.k).swapaxes(1, 2).swapaxes(0, 1)

    def accumulate(
        self, out: PaddedVectors, basis: Sequence[BasisMember], weights: Array
    ) -> Scalars:
        stack, count = basis[0].stack, weights.shape[1]
        # Padded to the size of the basis, so that one compile serves every count.
        table = self._core.zeros(len(stack) // len(out.array), out.k)
        table[:count] = weights.swapaxes(0, 1)
        result, sums = self._core.launch(
            self._kernels.accumulate, stack, self._core.count(count), table, out.array
        )
        out.set(result)
        return sums.sum(0)[0]

    def _vectors_shape(self, k: int, n: int) -> tuple[int, int]:
        if k > MAX_VECTORS:
            raise ValueError(
                f"b has {k} columns; {self.name} solves at most {MAX_VECTORS} at once. "
                "Solve them in groups, with one Solver"
            )
        return padded_length(n), k

    def _row(self, scalars: Scalars | float, k: int) -> Array:
        """Scalars as a (1, k) array."""
        if isinstance(scalars, int | float | np.generic):
            return self._core.constant(float(scalars), k, "float32")
        return scalars.reshape(1, k)
