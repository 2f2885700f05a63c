"""Torch's sparse tensors as Operators, on their own device and with their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparsekit.kernels import get_backend
from sparsekit.kernels.algebra import StoredMatrix
from sparsekit.kernels.arrays import dtype_of
from sparsekit.kernels.optional import TensorBackend
from sparsekit.kernels.runtime.torch_internals import may_hook_saved_tensors

from .._core.arrangement import Arrangement
from .._core.dense import is_tracked
from .._core.operator import Operator
from .._core.resident import ResidentStorage, can_admit
from .._core.storage import MappedValues, Placement, Values
from .conversion import Parts

_inspections = WeakIdKeyDictionary()


class _Inspection:
    """What is kept for each tensor in use: its pattern, and enough to notice an edit."""

    def __init__(self, parts: Parts) -> None:
        if not _has_one_pattern(parts):
            raise ValueError(
                f"the {parts.shape[:-2]} matrices of the tensor have different patterns; "
                "expected one for all. Convert them one by one"
            )
        format, tables, values, shape = parts
        first = (0,) * (len(shape) - 2)
        item = Parts(format, [table[first] for table in tables], values[first], shape[-2:])
        self.pattern, self.is_canonical = _pattern(item), _is_canonical(item)
        self.form = _form(parts)
        self._tables = [table.clone(memory_format=torch.contiguous_format) for table in tables]

    def start_check(self, parts: Parts) -> Callable[[], bool]:
        """Begin to find out whether a tensor of the same `form` still has these indices."""
        return self.pattern._backend.require(TensorBackend).compare(parts.tables, self._tables)


class _SparseValues(Values):
    """The values of a sparse tensor, taken anew at each use: torch's own updates replace them."""

    def __init__(self, source: Tensor) -> None:
        self.storage = _current(source, _unpack(source))._values.storage
        self.is_packed, self._source = False, source

    def tensor(self) -> Tensor | None:
        values = _current(self._source, _unpack(self._source))._values
        if values.storage is not self.storage:
            raise ValueError(
                "the indices of the tensor have changed since this Operator or Solver was made "
                "from it; make a new one"
            )
        return values.tensor()

    def __reduce__(self) -> tuple[Any, ...]:
        return _SparseValues, (self._source,)


def to_operator(tensor: Tensor) -> Operator:
    """A snapshot if one can stand for `tensor`, and otherwise an Operator that follows it."""
    values, stored = _unpack(tensor).values, Parts.of(tensor)
    is_held = values.dtype.itemsize > 2 or get_backend(tensor.device).is_native(values)
    if is_held and not (tensor.ndim > 2 or tensor.requires_grad or is_tracked(values)):
        return _packed(stored._replace(values=stored.values.detach()), "auto")
    source: Values = _SparseValues(tensor)
    if _is_uncoalesced(tensor):
        rows, columns = (table.numpy(force=True) for table in stored.tables)
        _, firsts = np.unique(rows * tensor.shape[1] + columns, return_index=True)
        spread = partial(_uncoalesced, torch.as_tensor(firsts, device=tensor.device), len(rows))
        source = MappedValues(_pattern(stored)._values.storage, source, spread)
    return Operator._of(source)


def pattern_of(tensor: Tensor) -> Operator:
    """An Operator with the tensor's pattern, in the order in which that is stored."""
    parts = _unpack(tensor, coalesce=False)
    return _pattern(parts) if _is_uncoalesced(tensor) else _inspect(tensor, parts).pattern


def product(tensor: Tensor, name: str, operand: Any, alpha: Any, beta: Any, out: Any) -> Any:
    """`spmv` or `spmm`."""
    parts = _unpack(tensor)
    last = _last_inspection(tensor, parts)
    if last is not None and last.is_canonical and out is None and _can_drop_a_product(tensor):
        # Indices seldom change, so the product is queued before the answer comes, and the device
        # has work meanwhile. It reads the old pattern, and is dropped if that was the wrong one.
        is_unchanged = last.start_check(parts)
        result = last.pattern.with_values(parts.values)._product(name, operand, alpha, beta, None)
        if is_unchanged():
            return result
    if _has_one_pattern(parts):
        return _current(tensor, parts)._product(name, operand, alpha, beta, out)
    if not isinstance(operand, Tensor) or out is not None or beta != 0:
        raise ValueError(
            f"the matrices of A have different patterns; then {name} must be a tensor, and out "
            "and beta are not supported. Multiply them one by one"
        )
    return _product_of_unlike(parts, name, operand, alpha)


def _can_drop_a_product(tensor: Tensor) -> bool:
    """A CPU would gain nothing, and checkpointing counts the tensors that a product saves."""
    return not (tensor.is_cpu or may_hook_saved_tensors())


def _product_of_unlike(parts: Parts, name: str, operand: Tensor, alpha: Any) -> Tensor:
    """A batch whose patterns differ is taken as one block-diagonal matrix."""
    batch, (m, n) = parts.shape[:-2], parts.shape[-2:]
    dense = operand[:, None] if operand.ndim == 1 else operand
    if dense.shape[-2] != n or torch.broadcast_shapes(dense.shape[:-2], batch) != batch:
        raise ValueError(
            f"dimension mismatch: A has shape {parts.shape} and {name} has shape "
            f"{tuple(operand.shape)}; expected {name} to broadcast to {(*batch, n)} and k columns"
        )
    whole, stacked = _block_diagonal(parts), dense.expand(*batch, *dense.shape[-2:]).flatten(0, -2)
    op = _with_values(_pattern(whole), _is_canonical(whole), whole.values)
    result: Tensor = op._product(name, stacked, alpha, 0, None).reshape(*batch, m, dense.shape[-1])
    return result[..., 0] if operand.ndim == 1 else result


def _block_diagonal(parts: Parts) -> Parts:
    format, tables, values, shape = parts
    indices, indptr = (table.flatten(0, -2).long() for table in tables)
    (count, stored), axis = indices.shape, -2 if format in ("csc", "bsc") else -1
    extent = shape[axis] // (values.shape[axis] if format in ("bsr", "bsc") else 1)
    # In the whole, these faults would pass for entries of another matrix.
    is_outside = (indices < 0) | (indices >= extent)
    if is_outside.any() or indptr[:, 0].any() or (indptr[:, -1] != stored).any():
        raise ValueError(
            f"a matrix of A has indices out of range; expected 0 <= index < {extent}, and "
            f"pointers from 0 to {stored}"
        )
    items = torch.arange(count, device=indices.device)[:, None]
    pointers = torch.cat([indptr[0, :1], (indptr[:, 1:] + items * stored).ravel()])
    tables = [(indices + items * extent).ravel(), pointers]
    whole = count * shape[-2], count * shape[-1]
    return Parts(format, tables, values.flatten(0, len(shape) - 2), whole)


def _unpack(tensor: Tensor, coalesce: bool = True) -> Parts:
    """The parts of a matrix or a batch. Unless `coalesce`, the values may lose their gradient."""
    if tensor.layout == torch.strided:
        raise TypeError("the tensor is dense; expected a sparse one. Use its to_sparse_csr()")
    if tensor.dense_dim() or tensor.sparse_dim() != 2 or 0 in tensor.shape[:-2]:
        raise ValueError(
            f"the tensor has shape {tuple(tensor.shape)}, with {tensor.sparse_dim()} sparse and "
            f"{tensor.dense_dim()} dense dimensions; expected a sparse matrix, or a batch of one "
            "or more in a compressed layout"
        )
    return Parts.of(tensor.coalesce() if coalesce and tensor.is_sparse else tensor)


def _is_uncoalesced(tensor: Tensor) -> bool:
    return tensor.is_sparse and not tensor.is_coalesced()


def _uncoalesced(firsts: Tensor, stored: int, sums: Tensor) -> Tensor:
    """Torch differentiates and updates only the `sums`, so each goes to the first of its terms."""
    return sums.new_zeros(stored).index_copy(0, firsts, sums)


def _current(tensor: Tensor, parts: Parts) -> Operator:
    """The tensor as it now stands, with its gradient."""
    inspection = _inspect(tensor, parts)
    return _with_values(inspection.pattern, inspection.is_canonical, parts.values)


def _with_values(pattern: Operator, is_canonical: bool, values: Tensor) -> Operator:
    if not is_canonical and is_tracked(values):
        raise ValueError(
            "the tensor requires gradients, and its indices are unsorted or repeat, for which "
            "torch misplaces them. Pass the values as a dense tensor instead: "
            "sparsekit.operator(T.detach()).with_values(values)"
        )
    return pattern.with_values(values)


def _inspect(tensor: Tensor, parts: Parts) -> _Inspection:
    last = _last_inspection(tensor, parts)
    if last is None or not last.start_check(parts)():
        last = _inspections[tensor] = _Inspection(parts)
    return last


def _last_inspection(tensor: Tensor, parts: Parts) -> _Inspection | None:
    """The tensor's latest, if it has kept its form since. The indices may have been edited."""
    last: _Inspection | None = _inspections.get(tensor)
    return last if last is not None and last.form == _form(parts) else None


def _form(parts: Parts) -> tuple[Any, ...]:
    """All but the indices that assigning to a tensor's `data` can change, as `Module.to` does."""
    format, (first, second), values, shape = parts
    return format, first.shape, second.shape, values.shape, values.device, shape


def _has_one_pattern(parts: Parts) -> bool:
    first = (0,) * (len(parts.shape) - 2)
    return not first or all((table == table[first]).all() for table in parts.tables)


def _is_canonical(parts: Parts) -> bool:
    """Whether the indices rise within each row or column, as they do in coalesced COO."""
    if parts.format == "coo":
        return True
    indices, indptr = parts.tables
    falls = (indices[1:] <= indices[:-1]).nonzero()[:, 0] + 1
    return bool(torch.isin(falls, indptr).all())


def _pattern(parts: Parts) -> Operator:
    """One matrix with zeros for values, in the layout that it is stored in."""
    blank = parts.values.new_zeros(parts.values.shape, dtype=torch.float32)
    return _packed(parts._replace(values=blank), "bsr" if parts.format in ("bsr", "bsc") else "csr")


def _packed(parts: Parts, layout: str) -> Operator:
    """A snapshot of one matrix, on the device that it is on."""
    format, (first, second), values, (m, n) = parts
    placement = Placement(get_backend(values.device))
    if can_admit(placement) and format != "bsc":
        matrix = StoredMatrix(format, values, (first, second), (m, n))
        return Operator._of(Values(ResidentStorage.admit(placement, matrix, dtype_of(values))))
    wide = parts._replace(values=values.float()) if values.dtype.itemsize < 4 else parts
    if format != "bsc":
        return Operator(wide.to_scipy(), placement, dtype=values.dtype, layout=layout)
    # SciPy has no BSC, so that is the transpose of a BSR matrix.
    transpose = Parts("bsr", parts.tables, wide.values.mT.contiguous(), (n, m)).to_scipy()
    slots = np.arange(values.numel()).reshape(transpose.data.shape).mT.ravel()
    arranged = Arrangement(transpose, slots).converted(lambda A: A.T.asformat("bsr"))
    op = Operator(arranged.matrix, placement, dtype=values.dtype, layout=layout)
    storage, moved = op._values.storage, np.asarray(arranged.slots)
    is_resident = isinstance(storage, ResidentStorage)
    storage.slots = placement.backend.to_device(moved) if is_resident else moved
    return op
