"""`ResidentAlgebra` on a GPU. Rows are always sorted."""

from typing import Final

import numpy as np
import torch
from torch import Tensor

from ...algebra import CsrArrays, ResidentAlgebra, StoredMatrix
from ...arrays import HostMatrix, csr_array, dtype_of
from ...interface import Packed
from ..csr.indexing import index_dtype, indptr_of, rows_of, transposed
from ..csr.launch import SlicedPattern
from ..launching import ceil_div, launch, publish
from ..matrix import DTYPES, CudaMatrix
from ..multigrid.launch import CudaAggregator
from ..packing import admit
from ..transfer import download, upload
from . import kernels, product

_ROWS: Final = 512


class CudaAlgebra(ResidentAlgebra[Tensor]):
    aggregator = CudaAggregator()

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def put(self, matrix: HostMatrix) -> CsrArrays[Tensor]:
        stored = int(matrix.indptr[-1])
        arrays = matrix.data[:stored], matrix.indices[:stored], matrix.indptr
        data, indices, indptr = (upload(array, self._device) for array in arrays)
        dtype = index_dtype(stored, *matrix.shape)
        return CsrArrays(data, indices.to(dtype), indptr.to(dtype), matrix.shape)

    def get(self, A: CsrArrays[Tensor]) -> HostMatrix:
        return csr_array(tuple(map(download, A[:3])), A.shape)

    def pack(self, A: CsrArrays[Tensor]) -> CudaMatrix:
        return CudaMatrix(SlicedPattern(A.indices, A.indptr, A.shape), A.data, dtype_of(A.data))

    def admit(self, matrix: StoredMatrix, dtype: np.dtype) -> tuple[CudaMatrix, Tensor | None]:
        return admit(self._device, matrix, dtype)

    def unpack(self, packed: Packed[Tensor, Tensor], dtype: np.dtype) -> CsrArrays[Tensor]:
        assert isinstance(packed, CudaMatrix)
        data, indices, indptr = packed.entries()
        A = CsrArrays(data.to(DTYPES[dtype.name]), indices, indptr, packed.shape)
        return A if _is_canonical(indices, indptr) else _made_canonical(A)

    def stored(self, packed: Packed[Tensor, Tensor]) -> StoredMatrix:
        assert isinstance(packed, CudaMatrix)
        data, indices, indptr = packed.entries()
        return StoredMatrix("csr", data, (indices, indptr), packed.shape)

    def refill(self, packed: Packed[Tensor, Tensor], values: Tensor) -> Packed[Tensor, Tensor]:
        assert isinstance(packed, CudaMatrix)
        # Blocks stay on the memory that they are given.
        own = values.clone() if packed.layout == "bsr" else values.contiguous()
        return packed.refilled(own, dtype_of(values))

    def publish(self) -> None:
        publish(self._device)

    def magnitudes(self, packed: Packed[Tensor, Tensor], x: Tensor) -> Tensor:
        assert isinstance(packed, CudaMatrix)
        return packed.magnitudes(x)

    def multiply(
        self, A: CsrArrays[Tensor], B: CsrArrays[Tensor], pattern: CsrArrays[Tensor] | None = None
    ) -> CsrArrays[Tensor]:
        return product.multiply(A, B) if pattern is None else product.fill(A, B, *pattern[1:3])

    def transpose(self, A: CsrArrays[Tensor]) -> CsrArrays[Tensor]:
        (m, n), dtype = A.shape, A.indptr.dtype
        places, indices, indptr = transposed(A.indices, A.indptr, n)
        return CsrArrays(A.data[places], indices.to(dtype), indptr.to(dtype), (n, m))

    def diagonal(self, A: CsrArrays[Tensor]) -> Tensor:
        m = A.shape[0]
        out: Tensor = A.data.new_empty(m)
        launch(
            kernels.diagonal, ceil_div(m, _ROWS), self._device, A[1:3], (A.data, out), (m, _ROWS)
        )
        return out

    def scale(
        self, A: CsrArrays[Tensor], rows: Tensor, columns: Tensor, dtype: np.dtype
    ) -> CsrArrays[Tensor]:
        factors = rows.index_select(0, rows_of(A.indptr, len(A.data)))
        factors *= columns.index_select(0, A.indices)
        return A._replace(data=factors.mul_(A.data).to(DTYPES[dtype.name]))


def _is_canonical(indices: Tensor, indptr: Tensor) -> bool:
    """Whether the indices rise within each row."""
    rises = indices.new_empty(len(indices) + 1, dtype=torch.bool)
    torch.gt(indices[1:], indices[:-1], out=rises[1 : len(indices)])
    return bool(rises.index_fill_(0, indptr.long(), True).all())


def _made_canonical(A: CsrArrays[Tensor]) -> CsrArrays[Tensor]:
    places = A.indices.argsort(stable=True)
    rows, order = rows_of(A.indptr, len(places))[places].sort(stable=True)
    places = places[order]
    data, indices = A.data[places], A.indices[places]
    is_new = torch.ones_like(rows, dtype=torch.bool)
    is_new[1:] = (rows[1:] != rows[:-1]) | (indices[1:] != indices[:-1])
    if len(kept := is_new.nonzero()[:, 0]) == len(data):
        return A._replace(data=data, indices=indices)
    # Unlike `index_add_`, this sums in a fixed order on a GPU.
    sums = data.new_zeros(len(kept)).index_put_((is_new.cumsum(0) - 1,), data, accumulate=True)
    dtype = index_dtype(len(kept), *A.shape)
    indptr = indptr_of(rows[kept], A.shape[0])
    return CsrArrays(sums, indices[kept].to(dtype), indptr.to(dtype), A.shape)
