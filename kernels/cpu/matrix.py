"""What the CPU layouts share: turning any operands into the two calls that their kernels take."""

from abc import abstractmethod
from typing import Any, Final

import numpy as np

from ..interface import FusedSteps, Packed
from ..runtime.operands import KERNEL_DTYPES, for_kernels
from ..runtime.pool import task_count
from ..runtime.simd import REGISTER_BYTES
from .krylov.launch import SmallCG
from .vector.kernels import sum_tasks

AHEAD: Final = 512
"""How far ahead, in elements, kernels prefetch what they stream: the hardware falls behind."""


class CpuMatrix(Packed[np.ndarray, np.ndarray]):
    """A matrix in host memory. Its values may be of a narrower kernel type than its operands."""

    work: int
    """The cost of one product with a vector, in stored entries and rows."""

    _arrays: tuple[np.ndarray, ...]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    @abstractmethod
    def _spmv(
        self,
        tasks: int,
        x: np.ndarray,
        out: np.ndarray,
        alpha: complex,
        beta: complex,
        against: np.ndarray,
        sums: np.ndarray,
    ) -> None:
        """`out[j] = alpha A x[j] + beta out[j]` for each row j of `x`.

        Unless `sums` is empty, each task also leaves its part of `against[j]ᴴ out[j]` in
        `sums[task, j]`, while `out` is still in its cache.
        """

    @abstractmethod
    def _spmm(self, dense: np.ndarray, out: np.ndarray, alpha: complex, beta: complex) -> None:
        """`out = alpha A dense + beta out` for C-ordered operands of two or more columns."""

    def multiply(
        self,
        dense: np.ndarray,
        out: np.ndarray | None = None,
        alpha: complex = 1,
        beta: complex = 0,
    ) -> np.ndarray:
        dense, dtype = for_kernels(dense), dense.dtype
        if dtype not in KERNEL_DTYPES:
            return scale_into(out, self.unpack() @ dense, alpha, beta)
        if out is None:
            result = out = np.empty(self.shape[:1] + dense.shape[1:], dtype)
        elif np.may_share_memory(dense, out):
            result = out.copy()
        else:
            result = for_kernels(out)
        scalar: Any = complex if dtype.kind == "c" else float
        if dense.ndim == 1 or dense.shape[1] == 1:
            x, y = (dense[None], result[None]) if dense.ndim == 1 else (dense.T, result.T)
            self._spmv(task_count(self.work), x, y, scalar(alpha), scalar(beta), y, y[:0])
        elif result.size:
            self._spmm(dense, result, scalar(alpha), scalar(beta))
        if result is not out:
            out[...] = result
        return out

    def apply(self, x: np.ndarray, out: np.ndarray, against: np.ndarray | None = None) -> Any:
        tasks = task_count(self.work * len(x))
        one, zero = (1 + 0j, 0j) if x.dtype.kind == "c" else (1.0, 0.0)
        if against is None:
            self._spmv(tasks, x, out, one, zero, out, out[:0])
            return None
        sums = np.empty((tasks, len(x)), x.dtype)
        self._spmv(tasks, x, out, one, zero, against, sums)
        return sum_tasks(sums)

    def fuse(
        self, method: str, x: np.ndarray, r: np.ndarray, diagonal: np.ndarray | None, goal: float
    ) -> FusedSteps | None:
        is_small = len(r) == 1 and task_count(self.work) == 1 and r.dtype == np.float64
        return SmallCG(self._spmv, x, r, diagonal) if method == "cg" and is_small else None


def scale_into(
    out: np.ndarray | None, product: np.ndarray, alpha: complex, beta: complex
) -> np.ndarray:
    """`alpha product + beta out`, for products whose kernel does not scale as it stores."""
    if alpha != 1:
        product *= alpha
    if out is None:
        return product
    out[...] = product if beta == 0 else product + beta * out
    return out


def panel_registers(dense: np.ndarray, most: int) -> int:
    """The power of two of registers that holds a row of `dense`, but no more than `most`."""
    needed = -(-dense.shape[1] * dense.itemsize // REGISTER_BYTES)
    return min(1 << (needed - 1).bit_length(), most)


def spmm_tasks(work: int, dense: np.ndarray) -> int:
    """How many tasks a product with `dense` is worth, when one with a vector costs `work`."""
    return task_count(work * (1 + dense.shape[1] * dense.itemsize // 64))
