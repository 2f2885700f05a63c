"""Between SciPy's sparse arrays and torch's sparse tensors."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import scipy.sparse

from sparsekit.kernels.arrays import making_valid_sparse_tensors, type_name
from sparsekit.kernels.host import plain, without_duplicates
from sparsekit.kernels.runtime.torch_internals import coo_entries

from .._core.extras import require
from .._core.validation import check_structure

if TYPE_CHECKING:
    from torch import Tensor


class Parts(NamedTuple):
    """A sparse tensor's arrays as they are stored, with the index `tables` in SciPy's order."""

    format: str
    tables: list["Tensor"]
    values: "Tensor"
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: "Tensor") -> Self:
        """The values keep their gradient, unless the tensor is uncoalesced."""
        format, shape = type_name(tensor.layout).removeprefix("sparse_"), tuple(tensor.shape)
        if format in ("csr", "bsr"):
            tables = [tensor.col_indices(), tensor.crow_indices()]
        elif format in ("csc", "bsc"):
            tables = [tensor.row_indices(), tensor.ccol_indices()]
        elif tensor.is_coalesced():
            tables = list(tensor.indices())
        else:
            values, indices = coo_entries(tensor)
            return cls(format, list(indices), values, shape)
        return cls(format, tables, tensor.values(), shape)

    def to_scipy(self) -> Any:
        """One matrix that is not BSC as a valid SciPy array, on the same memory where possible."""
        data, *tables = (array.numpy(force=True) for array in (self.values, *self.tables))
        arrays = (data, tuple(tables)) if self.format == "coo" else (data, *tables)
        matrix = getattr(scipy.sparse, f"{self.format}_array")(arrays, shape=self.shape)
        check_structure(matrix)
        return matrix


@making_valid_sparse_tensors()
def to_tensor(matrix: Any) -> Any:
    """A copy of a CSR, CSC, COO or BSR matrix as a sparse tensor of the same layout."""
    torch = require("torch")
    check_structure(matrix)
    if matrix.ndim != 2 and matrix.format != "coo":
        raise ValueError(f"torch has no {matrix.ndim}-D CSR tensors; convert with .tocoo() first")
    # Torch takes unsorted and repeated indices without complaint, then computes wrongly on them.
    matrix = without_duplicates(plain(matrix, copy=True))
    values = torch.from_numpy(matrix.data)
    if matrix.format == "coo":
        coordinates = torch.from_numpy(np.stack(matrix.coords).astype(np.int64))
        return torch.sparse_coo_tensor(
            coordinates, values, matrix.shape, is_coalesced=True, check_invariants=False
        )
    index_dtype = np.promote_types(matrix.indptr.dtype, matrix.indices.dtype)
    pattern = [torch.from_numpy(a.astype(index_dtype)) for a in (matrix.indptr, matrix.indices)]
    layout = getattr(torch, f"sparse_{matrix.format}")
    return torch.sparse_compressed_tensor(
        *pattern, values, matrix.shape, layout=layout, check_invariants=False
    )


def from_tensor(tensor: Any) -> Any:
    """A 2-D sparse tensor as a valid SciPy array on the host, on its memory where possible."""
    layout = type_name(tensor.layout).removeprefix("sparse_")
    if layout not in ("coo", "csr", "csc", "bsr", "bsc"):
        raise TypeError(f"the tensor is {layout}; expected a sparse one. Use sparsekit.from_dense")
    if tensor.ndim != 2 or tensor.dense_dim():
        raise ValueError(
            f"the tensor has shape {tuple(tensor.shape)} with {tensor.dense_dim()} dense "
            "dimensions; expected one sparse matrix. Convert the items of a batch one by one"
        )
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize < 4:
        raise TypeError(f"the tensor is {tensor.dtype}, which SciPy cannot hold; use .float()")
    tensor = tensor.detach()
    return from_tensor(tensor.t()).T if layout == "bsc" else Parts.of(tensor).to_scipy()
