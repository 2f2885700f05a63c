"""The way from an Operator's product with a tensor to the custom operators.

`torch.compile` traces all that a product runs of this file, so that part keeps to plain Python and
torch, and reads only numbers, strings and the handle off the `Storage`.
"""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.dense import check_dense, needs_dispatcher
from .._core.multiply import check_nothing_to_scale, check_output, number
from .._core.storage import Storage, Values
from . import custom_ops
from .custom_ops import conjugate


class TensorProduct:
    """`alpha A operand + beta out`, with batches and gradients, for the values as they now are."""

    def __init__(self, values: Values, transposed: bool, conjugated: bool) -> None:
        self._storage, self._tensor = values.storage, values.tensor()
        self._transposed, self._conjugated = transposed, conjugated
        rows, columns = values.storage.shape
        self.shape = (columns, rows) if transposed else (rows, columns)

    def __call__(self, name: str, operand: Tensor, alpha: Any, beta: Any, out: Any) -> Any:
        alpha, beta = number("alpha", alpha), number("beta", beta)
        product = self._multiply(name, operand)
        if alpha != 1:
            product = alpha * product
        if out is None:
            check_nothing_to_scale(beta)
            return product
        if not isinstance(out, Tensor):
            raise TypeError(f"out is a {type(out).__name__}; expected a tensor, as {name} is one")
        check_output(out, tuple(product.shape))
        if beta != 0:
            product = product + beta * out
        if torch.promote_types(product.dtype, out.dtype) != out.dtype:
            raise TypeError(
                f"out has dtype {out.dtype}, which cannot hold the {product.dtype} result"
            )
        return out.copy_(product)

    def _multiply(self, name: str, operand: Tensor) -> Tensor:
        n, values = self.shape[1], self._tensor
        check_dense(name, operand)
        if values is not None:
            check_dense("A.values", values)
            if self._is_plain_product(values, operand):
                return self._plain_product(values, operand)
        dense = operand[:, None] if operand.ndim == 1 else operand
        if dense.ndim < 2 or dense.shape[-2] != n:
            raise ValueError(
                f"dimension mismatch: A has shape {self.shape} and {name} has shape "
                f"{tuple(operand.shape)}; expected {name} of shape ({n},) or (..., {n}, k)"
            )
        if values is None:
            dense = dense.to(_common_dtype(getattr(torch, self._storage.tensor_dtype), dense.dtype))
            product = self._items(None, dense, tuple(dense.shape[:-2]))
        else:
            values = values.flatten(-len(self._storage.values_shape))
            batch = _broadcast("A.values", values.shape[:-1], name, dense.shape[:-2])
            product = self._broadcast_items(*_together(values, dense), batch)
        return (product[..., 0] if operand.ndim == 1 else product).to(operand.device)

    def _is_plain_product(self, values: Tensor, operand: Tensor) -> bool:
        """Whether torch need not see a product, and its operands are as the kernels take them."""
        return (
            not needs_dispatcher(values, operand)
            and self._storage.backend.is_native(operand)
            and self._storage.slots is None
            and not self._conjugated
            and values.shape == self._storage.values_shape
            and operand.ndim in (1, 2)
            and operand.shape[0] == self.shape[1]
            and operand.is_contiguous()
            and (values.dtype, values.device) == (operand.dtype, operand.device)
            and (values.is_floating_point() or values.is_complex())
        )

    def _plain_product(self, values: Tensor, operand: Tensor) -> Tensor:
        """Straight to the kernels: settling types and batch axes takes longer than most run."""
        backend, pattern = self._storage.backend, self._storage.pattern
        flat = backend.to_device(values.detach().reshape(1, values.numel()))
        dense = operand.detach().view(1, self.shape[1], prod(operand.shape[1:]))
        pattern = pattern.T if self._transposed else pattern
        product = pattern.multiply(flat, backend.to_device(dense))
        whole: Tensor = backend.like(operand, product)
        return whole[0] if operand.ndim == 2 else whole[0, :, 0]

    def _broadcast_items(self, values: Tensor, dense: Tensor, batch: tuple[int, ...]) -> Tensor:
        """Axes along which only `dense` varies join its columns, so that no values are copied."""
        own = (1,) * (len(batch) + 1 - values.ndim) + tuple(values.shape[:-1])
        shared = [axis for axis, size in enumerate(batch) if size != own[axis]]
        if not shared or prod(own) == 1:
            return self._items(_with_one_batch_axis(values, batch, 1), dense, batch)
        inner = list(range(-len(shared) - 1, -1))
        moved = dense.expand(*batch, *dense.shape[-2:]).movedim(shared, inner)
        items = tuple(moved.shape[: inner[0] - 1])
        product = self._items(values.flatten(0, -2), moved.flatten(inner[0]), items)
        unfolded: Tensor = product.unflatten(-1, moved.shape[inner[0] :])
        return unfolded.movedim(inner, shared).contiguous()

    def _items(self, values: Tensor | None, dense: Tensor, batch: tuple[int, ...]) -> Tensor:
        """The product for `values` that have one batch axis already."""
        m, dense = self.shape[0], _with_one_batch_axis(dense, batch, 2)
        flip = conjugate if self._conjugated else _unchanged
        product = flip(
            custom_ops.spmm(self._storage.handle, values, flip(dense), m, self._transposed)
        )
        return product.reshape(*batch, m, dense.shape[-1])


def product_with_any_pattern(storage: Storage, values: Tensor, dense: Tensor) -> Tensor:
    """`A dense`, leaving the operator to count the values, so that no graph depends on that."""
    values, items = _together(values.reshape(1, -1), dense[None])
    product: Tensor = custom_ops.spmm(storage.handle, values, items, storage.shape[0], False)
    return product[0].to(dense.device)


def diagonal_of(storage: Storage, values: Tensor) -> Tensor:
    """The main diagonal of each matrix that has this pattern and these `values`."""
    rows, columns = storage.packed.unpack().tocoo().coords
    if (slots := storage.host_slots()) is not None:
        rows, columns = rows[slots], columns[slots]
    entries = np.flatnonzero(rows == columns)
    found = values.flatten(-len(storage.values_shape))[..., entries]
    zeros = found.new_zeros((*found.shape[:-1], min(storage.shape)))
    return zeros.index_add(-1, torch.as_tensor(rows[entries], device=found.device), found)


def sample(
    storage: Storage, transposed: bool, left: Tensor, right: Tensor, patterns: tuple[int, ...]
) -> Tensor:
    """`sddmm` for tensors whose last two axes are known to fit, and a batch of like `patterns`."""
    batch = _broadcast("left", left.shape[:-2], "right", right.shape[:-2])
    if patterns:
        batch = _broadcast("pattern", patterns, "the factors", batch)
        left = left.expand(*batch, *left.shape[-2:])
    left, right = (_with_one_batch_axis(factor, batch, 2) for factor in _together(left, right))
    if transposed:
        left, right = right, left
    compute = custom_ops.sddmm if needs_dispatcher(left, right) else custom_ops.sample
    samples: Tensor = compute(storage.handle, left, right, prod(storage.values_shape))
    return samples.reshape((*batch, *storage.values_shape))


def _broadcast(name: str, batch: Any, other_name: str, other: Any) -> tuple[int, ...]:
    pairs = zip(batch[::-1], other[::-1], strict=False)
    if any(size != 1 and other_size != 1 and size != other_size for size, other_size in pairs):
        raise ValueError(
            f"the batch dimensions of {name}, {tuple(batch)}, and of {other_name}, {tuple(other)}, "
            "do not broadcast; expected each pair to be equal, or one of them 1"
        )
    return tuple(torch.broadcast_shapes(batch, other) if batch and other else batch or other)


def _with_one_batch_axis(tensor: Tensor, batch: tuple[int, ...], rank: int) -> Tensor:
    """`tensor`, whose items have `rank` axes, with an item for each of `batch` or one for all."""
    item = tensor.shape[-rank:]
    if prod(tensor.shape[:-rank]) == 1:
        return tensor.reshape(1, *item)
    return tensor.expand(*batch, *item).reshape(prod(batch), *item)


def _together(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Two operands in one type and on one device. One in host memory joins the other."""
    if first.device != second.device and not (first.is_cpu or second.is_cpu):
        raise ValueError(
            f"the operands are on {first.device} and {second.device}; expected one device"
        )
    device = second.device if first.is_cpu else first.device
    dtype = _common_dtype(first.dtype, second.dtype)
    return first.to(device, dtype), second.to(device, dtype)


def _common_dtype(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    dtype = torch.promote_types(first, second)
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(
            f"the operands are {first} and {second}; expected at least one of a floating-point "
            "type. Convert one with .double()"
        )
    return dtype


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor
