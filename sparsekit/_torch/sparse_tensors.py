"""Torch's sparse tensors as Operators, on their own device and with their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparsekit.kernels import get_backend
from sparsekit.kernels.algebra import StoredMatrix
from sparsekit.kernels.arrays import dtype_of
from sparsekit.kernels.optional import TensorBackend
from sparsekit.kernels.runtime.torch_internals import coo_entries, may_hook_saved_tensors

from .._core.arrangement import Arrangement
from .._core.dense import is_tracked
from .._core.operator import Operator
from .._core.resident import ResidentStorage, can_admit
from .._core.storage import MappedValues, Placement, Storage, Values
from .._core.validation import check_structure

_inspections = WeakIdKeyDictionary()


class _Inspection(NamedTuple):
    """What is kept for each tensor in use. The first two are there so that an edit is noticed."""

    form: tuple[Any, ...]
    indices: list[Tensor]
    pattern: Operator
    is_canonical: bool
    """Whether the indices are sorted and unique."""

    def start_check(self, indices: list[Tensor]) -> Callable[[], bool]:
        return self.pattern._backend.require(TensorBackend).compare(indices, self.indices)


class _SparseValues(Values):
    """The values of a sparse tensor, taken anew at each use: torch's own updates replace them."""

    def __init__(self, source: Tensor) -> None:
        self.storage, self.is_packed, self._source = _storage_and_values(source)[0], False, source

    def tensor(self) -> Tensor:
        storage, values = _storage_and_values(self._source)
        if storage is not self.storage:
            raise ValueError(
                "the indices of the tensor have changed since this Operator or Solver was made "
                "from it; make a new one"
            )
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        return _SparseValues, (self._source,)


def to_operator(tensor: Tensor) -> Operator:
    """A snapshot if one can stand for `tensor`, and otherwise an Operator that follows it."""
    format, indices, values = _unpack(tensor)
    is_held = values.dtype.itemsize > 2 or get_backend(tensor.device).is_native(values)
    if not (tensor.ndim > 2 or tensor.requires_grad or is_tracked(values) or not is_held):
        if _is_uncoalesced(tensor):
            values, indices = coo_entries(tensor)
        return _packed(format, list(indices), values.detach(), tensor.shape, "auto")
    source: Values = _SparseValues(tensor)
    if _is_uncoalesced(tensor):
        rows, columns = coo_entries(tensor)[1].numpy(force=True)
        _, firsts = np.unique(rows * tensor.shape[1] + columns, return_index=True)
        spread = partial(_uncoalesced, torch.as_tensor(firsts, device=tensor.device), len(rows))
        source = MappedValues(pattern_of(tensor)._values.storage, source, spread)
    return Operator._of(source)


def pattern_of(tensor: Tensor) -> Operator:
    """An Operator with the tensor's pattern, in the order in which that is stored."""
    if not _is_uncoalesced(tensor):
        return _inspect(tensor, *_unpack_one_pattern(tensor)).pattern
    _unpack(tensor)
    values, indices = coo_entries(tensor)
    blank = values.new_zeros(values.shape, dtype=torch.float32)
    return _packed("coo", list(indices), blank, tensor.shape, "csr")


def _is_uncoalesced(tensor: Tensor) -> bool:
    return tensor.is_sparse and not tensor.is_coalesced()


def _uncoalesced(firsts: Tensor, stored: int, sums: Tensor) -> Tensor:
    """Torch differentiates and updates only the `sums`, so each goes to the first of its terms."""
    return sums.new_zeros(stored).index_copy(0, firsts, sums)


def _storage_and_values(tensor: Tensor) -> tuple[Storage, Tensor]:
    format, indices, values = _unpack_one_pattern(tensor)
    inspection = _inspect(tensor, format, indices, values)
    _check_gradients_fit(inspection.is_canonical, values)
    return inspection.pattern._values.storage, values


def _unpack_one_pattern(tensor: Tensor) -> tuple[str, list[Tensor], Tensor]:
    format, indices, values = _unpack(tensor)
    if not _share_a_pattern(indices, tensor.ndim - 2):
        raise ValueError(
            f"the {tuple(tensor.shape[:-2])} matrices of the tensor have different patterns; "
            "expected one for all. Convert them one by one"
        )
    return format, indices, values


def _inspect(tensor: Tensor, format: str, indices: list[Tensor], values: Tensor) -> _Inspection:
    last = _last_inspection(tensor, indices, values)
    if last is not None and last.start_check(indices)():
        return last
    first = (0,) * (tensor.ndim - 2)
    blank = values.detach().new_zeros(values[first].shape, dtype=torch.float32)
    own = [table[first] for table in indices]
    copies = [table.clone(memory_format=torch.contiguous_format) for table in indices]
    layout = "bsr" if format in ("bsr", "bsc") else "csr"
    pattern = _packed(format, own, blank, tensor.shape[-2:], layout)
    is_canonical = format == "coo" or _is_canonical(*own)
    inspection = _Inspection(_form(tensor, indices, values), copies, pattern, is_canonical)
    _inspections[tensor] = inspection
    return inspection


def _last_inspection(tensor: Tensor, indices: list[Tensor], values: Tensor) -> _Inspection | None:
    """The tensor's latest, if it has kept its form since. The indices may have been edited."""
    last: _Inspection | None = _inspections.get(tensor)
    return last if last is not None and last.form == _form(tensor, indices, values) else None


def _form(tensor: Tensor, indices: list[Tensor], values: Tensor) -> tuple[Any, ...]:
    """All but the indices that assigning to a tensor's `data` can change, as `Module.to` does."""
    shapes = tensor.shape, indices[0].shape, indices[1].shape, values.shape
    return shapes, tensor.device, tensor.layout


def _is_canonical(indices: Tensor, indptr: Tensor) -> bool:
    """Whether the indices rise within each row or column."""
    falls = (indices[1:] <= indices[:-1]).nonzero()[:, 0] + 1
    return bool(torch.isin(falls, indptr).all())


def _check_gradients_fit(is_canonical: bool, values: Tensor) -> None:
    if not is_canonical and is_tracked(values):
        raise ValueError(
            "the tensor requires gradients, and its indices are unsorted or repeat, for which "
            "torch misplaces them. Pass the values as a dense tensor instead: "
            "sparsekit.operator(T.detach()).with_values(values)"
        )


def product(tensor: Tensor, name: str, operand: Any, alpha: Any, beta: Any, out: Any) -> Any:
    """`spmv` or `spmm`."""
    format, indices, values = _unpack(tensor)
    last = _last_inspection(tensor, indices, values)
    if last is not None and last.is_canonical and out is None and _can_drop_a_product(tensor):
        # Indices seldom change, so the product is queued before the answer comes, and the device
        # has work meanwhile. It reads the old pattern, and is dropped if that was the wrong one.
        is_unchanged = last.start_check(indices)
        result = last.pattern.with_values(values)._product(name, operand, alpha, beta, None)
        if is_unchanged():
            return result
    if not _share_a_pattern(indices, tensor.ndim - 2):
        return _product_of_unlike(tensor, name, operand, alpha, beta, out)
    inspection = _inspect(tensor, format, indices, values)
    _check_gradients_fit(inspection.is_canonical, values)
    return inspection.pattern.with_values(values)._product(name, operand, alpha, beta, out)


def _can_drop_a_product(tensor: Tensor) -> bool:
    """A CPU would gain nothing, and checkpointing counts the tensors that a product saves."""
    return not (tensor.is_cpu or may_hook_saved_tensors())


def _product_of_unlike(
    tensor: Tensor, name: str, operand: Any, alpha: Any, beta: Any, out: Any
) -> Tensor:
    """A batch whose patterns differ is taken as one block-diagonal matrix."""
    format, indices, values = _unpack(tensor)
    batch, (m, n) = tensor.shape[:-2], tensor.shape[-2:]
    if not isinstance(operand, Tensor) or out is not None or beta != 0:
        raise ValueError(
            f"the matrices of A have different patterns; then {name} must be a tensor, and out "
            "and beta are not supported. Multiply them one by one"
        )
    dense = operand[:, None] if operand.ndim == 1 else operand
    if dense.shape[-2] != n or torch.broadcast_shapes(dense.shape[:-2], batch) != batch:
        raise ValueError(
            f"dimension mismatch: A has shape {tuple(tensor.shape)} and {name} has shape "
            f"{tuple(operand.shape)}; expected {name} to broadcast to {(*batch, n)} and k columns"
        )
    stacked = dense.expand(*batch, *dense.shape[-2:]).flatten(0, -2)
    items = zip(*(table.flatten(0, -2) for table in indices), strict=True)
    _check_gradients_fit(all(_is_canonical(*item) for item in items), values)
    if format == "bsc":
        whole = _block_diagonal("bsr", indices, values.mT, (*batch, n, m)).T
    else:
        whole = _block_diagonal(format, indices, values, tensor.shape)
    result: Tensor = whole._product(name, stacked, alpha, 0, None)
    result = result.reshape(*batch, m, dense.shape[-1])
    return result[..., 0] if operand.ndim == 1 else result


def _block_diagonal(format: str, indices: list[Tensor], values: Tensor, shape: Any) -> Operator:
    values = values.flatten(0, len(shape) - 3)
    blank = np.zeros(values.shape[1:], np.float32)
    tables = zip(*(table.flatten(0, -2) for table in indices), strict=True)
    items = [_host(format, list(pair), blank, shape[-2:]) for pair in tables]
    count, stored = values.shape[:2]
    block_width = blank.shape[2] if format == "bsr" else 1
    across = shape[-2] if format == "csc" else shape[-1] // block_width
    starts = [item.indptr[:-1].astype(np.int64) + i * stored for i, item in enumerate(items)]
    others = [item.indices.astype(np.int64) + i * across for i, item in enumerate(items)]
    indptr = np.append(np.concatenate(starts), count * stored)
    arrays = np.concatenate([blank] * count), np.concatenate(others), indptr
    structure = type(items[0])(arrays, shape=(count * shape[-2], count * shape[-1]))
    return Operator(structure, values.device).with_values(values.flatten(0, 1))


def _unpack(tensor: Tensor) -> tuple[str, list[Tensor], Tensor]:
    """The format, the index arrays in SciPy's order, and the values, which keep their gradient."""
    if tensor.layout == torch.strided:
        raise TypeError("the tensor is dense; expected a sparse one. Use its to_sparse_csr()")
    if tensor.dense_dim() or tensor.sparse_dim() != 2 or 0 in tensor.shape[:-2]:
        raise ValueError(
            f"the tensor has shape {tuple(tensor.shape)}, with {tensor.sparse_dim()} sparse and "
            f"{tensor.dense_dim()} dense dimensions; expected a sparse matrix, or a batch of one "
            "or more in a compressed layout"
        )
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
        return "coo", list(tensor.indices()), tensor.values()
    format = str(tensor.layout).removeprefix("torch.sparse_")
    if format in ("csc", "bsc"):
        return format, [tensor.row_indices(), tensor.ccol_indices()], tensor.values()
    return format, [tensor.col_indices(), tensor.crow_indices()], tensor.values()


def _share_a_pattern(indices: list[Tensor], batch_rank: int) -> bool:
    return not batch_rank or all((table == table[(0,) * batch_rank]).all() for table in indices)


def _arranged(format: str, indices: list[Tensor], data: Any, shape: Any) -> Arrangement:
    """The tensor as a SciPy matrix. SciPy has no BSC, so that is the transpose of a BSR one."""
    if format != "bsc":
        return Arrangement(_host(format, indices, data, shape))
    transpose = _host("bsr", indices, data.mT.copy(), shape[::-1])
    slots = np.arange(data.size).reshape(transpose.data.shape).mT.ravel()
    return Arrangement(transpose, slots).converted(lambda A: A.T.asformat("bsr"))


def _packed(
    format: str, indices: list[Tensor], values: Tensor, shape: Any, layout: str
) -> Operator:
    """A snapshot of one matrix, on the device that it is on."""
    placement = Placement(get_backend(values.device))
    if can_admit(placement) and format != "bsc":
        matrix = StoredMatrix(format, values, (indices[0], indices[1]), (shape[0], shape[1]))
        return Operator._of(Values(ResidentStorage.admit(placement, matrix, dtype_of(values))))
    data = (values.float() if values.dtype.itemsize < 4 else values).numpy(force=True)
    arrangement = _arranged(format, indices, data, shape)
    op = Operator(arrangement.matrix, placement, dtype=values.dtype, layout=layout)
    if (slots := arrangement.slots) is not None:
        storage = op._values.storage
        is_resident = isinstance(storage, ResidentStorage)
        storage.slots = placement.backend.to_device(slots) if is_resident else slots
    return op


def _host(format: str, indices: list[Tensor], data: Any, shape: Any) -> Any:
    tables = tuple(table.numpy(force=True) for table in indices)
    arrays = (data, tables) if format == "coo" else (data, *tables)
    matrix = getattr(scipy.sparse, f"{format}_array")(arrays, shape=tuple(shape))
    check_structure(matrix)
    return matrix
