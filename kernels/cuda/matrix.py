"""A matrix resident on a GPU: a pattern, and values in the order that suits it."""

from functools import partial
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from ..arrays import HostMatrix, csr_array
from ..interface import FusedSteps, Packed
from .csr.launch import SlicedPattern
from .krylov.launch import FusedArnoldi, FusedCG, ResidentCG, most_resident_slices
from .launching import publish
from .pattern import CudaPattern
from .transfer import download, upload
from .vector.launch import LARGEST_TRIANGLE

DTYPES: Final[dict[str, torch.dtype]] = {
    name: getattr(torch, name)
    for name in ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
}


class CudaMatrix(Packed[Tensor, Tensor]):
    """The values are `given` flat, on the device, and are never written again.

    A matrix that came in blocks has a `structure`, which is the host matrix without its values.
    """

    def __init__(
        self,
        pattern: CudaPattern,
        given: Tensor,
        dtype: np.dtype,
        structure: HostMatrix | None = None,
    ) -> None:
        self.shape, self.dtype, self.layout = pattern.shape, dtype, pattern.layout
        self.pattern, self._structure = pattern, structure
        rounded = given.to(DTYPES[dtype.name])
        if given.dtype != rounded.dtype and (lost := rounded.isinf() & ~given.isinf()).any():
            raise ValueError(
                f"the matrix holds {given[lost][0].item()}, which overflows {dtype}; expected "
                f"magnitudes under {torch.finfo(rounded.dtype).max:.3g}. Scale the matrix first"
            )
        self._values = pattern.arrange(rounded)
        publish(pattern.device)

    @property
    def nbytes(self) -> int:
        return self.pattern.nbytes + self._values.nbytes

    def multiply(
        self, dense: Tensor, out: Tensor | None = None, alpha: complex = 1, beta: complex = 0
    ) -> Tensor:
        dtype = self._values.dtype
        if dense.dtype != dtype:
            dtype = torch.promote_types(dtype, dense.dtype)
        if isinstance(alpha, complex) or isinstance(beta, complex):
            dtype = torch.promote_types(dtype, torch.complex64)
        if out is not None:
            if torch.promote_types(dtype, out.dtype) != out.dtype:
                raise TypeError(f"out has dtype {out.dtype}, which cannot hold the {dtype} result")
            dtype = out.dtype
        if dense.dtype != dtype:
            dense = dense.to(dtype)
        if out is None:
            out = self.pattern.new_result(dense)
        elif _overlap(dense, out):
            dense = dense.clone()
        self.pattern.product(self._values, dense, out, alpha, beta)
        return out

    def multiply_batch(self, dense: Tensor) -> Tensor:
        return self.multiply(dense)

    def magnitudes(self, x: Tensor) -> Tensor:
        """`|A||x|` in double precision."""
        sizes = x.abs().double()
        out = self.pattern.new_result(sizes)
        self.pattern.product(self._values.abs(), sizes, out, 1, 0)
        return out

    def entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """New CSR arrays, whose rows may be unsorted and may repeat a column."""
        return self.pattern.entries(self._values)

    def apply(self, x: Tensor, out: Tensor, against: Tensor | None = None) -> Tensor | None:
        shares = self.pattern.apply(self._values, x, out, against)
        return None if shares is None else shares.sum(0)

    def fuse(
        self, method: str, x: Tensor, r: Tensor, diagonal: Tensor | None, goal: float
    ) -> FusedSteps | None:
        if method != "cg" or len(x) > 1:
            return None
        slices = self.pattern.short_slices()
        if slices and len(slices[0]) - 1 <= most_resident_slices(x.device):
            return ResidentCG(slices, self._values, x, r, diagonal, goal)
        return FusedCG(partial(self.pattern.apply, self._values), x, r, diagonal, goal)

    def fuse_arnoldi(self, basis: Any, diagonal: Tensor | None) -> FusedArnoldi | None:
        if basis.shape[1] > 1 or len(basis) - 1 > LARGEST_TRIANGLE:
            return None
        return FusedArnoldi(partial(self.pattern.apply, self._values), basis, diagonal)

    def with_values(self, values: np.ndarray) -> "CudaMatrix":
        return self.refilled(upload(values, self.pattern.device), self.dtype)

    def refilled(self, given: Tensor, dtype: np.dtype) -> "CudaMatrix":
        """The same pattern, with values as the constructor takes them."""
        return CudaMatrix(self.pattern, given, dtype, self._structure)

    def unpack(self) -> HostMatrix:
        structure, pattern = self._structure, self.pattern
        values = pattern.restore(self._values)
        # SciPy has no 16-bit types.
        data = download(values.to(torch.promote_types(values.dtype, torch.float32)))
        if structure is None:
            assert isinstance(pattern, SlicedPattern)
            return csr_array((data, *map(download, pattern.structure())), self.shape)
        arrays = data.reshape(structure.data.shape), structure.indices, structure.indptr
        return type(structure)(arrays, self.shape, copy=True)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the spans of memory that two tensors lie in meet."""
    (start, end), (other_start, other_end) = _span(first), _span(second)
    return start < other_end and other_start < end


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
