"""The two products as torch operators, each of which is the other's derivative.

They take dense tensors only, which is what lets them compile, and name their pattern by a handle.
Tensors have one batch axis, where a length of 1 broadcasts, and one type and device. Values are
(batch, stored), in the order of the source matrix's. No gradient is larger than its tensor.
"""

from math import prod
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from sparsekit.kernels.arrays import Array
from sparsekit.kernels.interface import Backend

from .._core.dense import check_on_host
from .._core.storage import Storage, handles, make_missing_handles

make_missing_handles()

OUTSIDE_GRAPHS: Final = (torch.Tag.cudagraph_unsafe,)
"""The tags of all our operators. They read a handle or indices on the host, which a replayed CUDA
graph would not do again, and they keep what they pack, which must not lie in a graph's pool."""


@torch.library.custom_op("sparsekit::spmm", mutates_args=(), tags=OUTSIDE_GRAPHS)
def spmm(
    handle: Tensor, values: Tensor | None, dense: Tensor, rows: int, transpose: bool
) -> Tensor:
    """`A dense` or `Aᵀ dense`, of so many `rows`. Without `values`, the Operator's own are used."""
    storage, out = handles.find(handle), _new_product(values, dense, rows, "meta")
    backend = storage.backend
    if values is None:
        packed = (storage.T if transpose else storage).packed
        product = packed.multiply_batch(send(backend, dense, len(out)))
    else:
        pattern = storage.pattern.T if transpose else storage.pattern
        stored = send(backend, _place(storage, values), len(out))
        product = pattern.multiply(stored, send(backend, dense, len(out)))
    return receive(backend, product, out, dense)


def sample(handle: Tensor, left: Tensor, right: Tensor, stored: int) -> Tensor:
    """`left rightᵀ` at the `stored` positions."""
    storage, out = handles.find(handle), _new_samples(left, right, stored, "meta")
    backend = storage.backend
    samples = storage.pattern.sample(send(backend, left, len(out)), send(backend, right, len(out)))
    if storage.slots is None:
        return receive(backend, samples, out, left)
    stored_samples = receive(backend, samples, out.new_empty((len(out), storage.stored)), left)
    return stored_samples.index_select(1, _slots(storage, left.device)[0])


sddmm = torch.library.custom_op("sparsekit::sddmm", sample, mutates_args=(), tags=OUTSIDE_GRAPHS)


@spmm.register_fake
def _(handle: Tensor, values: Tensor | None, dense: Tensor, rows: int, transpose: bool) -> Tensor:
    return _new_product(values, dense, rows, dense.device)


@sddmm.register_fake
def _(handle: Tensor, left: Tensor, right: Tensor, stored: int) -> Tensor:
    return _new_samples(left, right, stored, left.device)


def _spmm_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    handle, values, dense, _, ctx.transpose = inputs
    _hold(ctx, handle)
    ctx.dense_shape = dense.shape
    ctx.save_for_backward(handle, values, dense if ctx.needs_input_grad[1] else None)


def _spmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (handle, values, dense), values_grad, dense_grad = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[1]:
        factors = grad, conjugate(dense)
        if values.shape[0] != grad.shape[0]:
            # Summing over the batch inside the product spares a gradient for each item.
            factors = _side_by_side(factors[0]), _side_by_side(factors[1])
        left, right = factors[::-1] if ctx.transpose else factors
        values_grad = sddmm(handle, left, right, values.shape[1])
    if ctx.needs_input_grad[2]:
        product = spmm(handle, values, conjugate(grad), ctx.dense_shape[1], not ctx.transpose)
        dense_grad = conjugate(product).sum_to_size(ctx.dense_shape)
    return None, values_grad, dense_grad, None, None


def _sddmm_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    handle, left, right, _ = inputs
    _hold(ctx, handle)
    ctx.save_for_backward(handle, left, right)


def _sddmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (handle, left, right), left_grad, right_grad = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[1]:
        product = spmm(handle, grad, conjugate(right), left.shape[1], False)
        left_grad = product.sum_to_size(left.shape)
    if ctx.needs_input_grad[2]:
        product = spmm(handle, grad, conjugate(left), right.shape[1], True)
        right_grad = product.sum_to_size(right.shape)
    return None, left_grad, right_grad, None


spmm.register_autograd(_spmm_backward, setup_context=_spmm_context)
sddmm.register_autograd(_sddmm_backward, setup_context=_sddmm_context)


def conjugate(tensor: Tensor) -> Tensor:
    """The conjugate in memory, where kernels can see it."""
    return tensor.conj_physical() if tensor.is_complex() else tensor


def _hold(ctx: Any, handle: Tensor) -> None:
    """Keep the matrix alive until the backward pass. While compiling, the handle is a stand-in."""
    ctx.storage = handles.find(handle) if hasattr(handle, "key") else None


def _new_product(values: Tensor | None, dense: Tensor, rows: int, device: Any) -> Tensor:
    """The result follows the operand's memory order, so that `X @ op` is contiguous if `X` is."""
    batch, _, k = dense.shape
    if values is not None and batch == 1:
        batch = values.shape[0]
    if dense.stride(1) == 1 and dense.stride(2) != 1:
        return dense.new_empty((batch, k, rows), device=device).mT
    return dense.new_empty((batch, rows, k), device=device)


def _new_samples(left: Tensor, right: Tensor, stored: int, device: Any) -> Tensor:
    batch = right.shape[0] if left.shape[0] == 1 else left.shape[0]
    return left.new_empty((batch, stored), device=device)


def send(backend: Backend, tensor: Tensor, batch: int) -> Array:
    """A tensor as an array of the device, in float32 if the device has no 16-bit types."""
    if not backend.is_native(tensor):
        check_on_host("operand", tensor)
        tensor = tensor.float() if tensor.dtype.itemsize < 4 else tensor
    return backend.to_device(tensor.detach().expand(batch, *tensor.shape[1:]))


def receive(backend: Backend, array: Array, promised: Tensor, beside: Tensor) -> Tensor:
    """A result on the device of `beside`, laid out exactly as compiled code was `promised`."""
    found = backend.like(beside, array)
    tensor: Tensor = torch.from_numpy(found) if isinstance(found, np.ndarray) else found
    if (tensor.stride(), tensor.dtype) == (promised.stride(), promised.dtype):
        return tensor
    return beside.new_empty_strided(promised.shape, promised.stride()).copy_(tensor)


def _place(storage: Storage, values: Tensor) -> Tensor:
    """Values in the source's order, moved to where the pattern has them."""
    if values.shape[1] != (stored := prod(storage.values_shape)):
        raise ValueError(f"there are {values.shape[1]} values; expected the pattern's {stored}")
    if storage.slots is None:
        return values
    placed = values.new_zeros((len(values), storage.stored))
    slots, repeat = _slots(storage, values.device)
    if repeat and not values.is_cpu:  # There, `index_add_` would sum in any order.
        return placed.T.index_put_((slots,), values.T, accumulate=True).T
    return placed.index_add_(1, slots, values)


def _slots(storage: Storage, device: torch.device) -> tuple[Tensor, bool]:
    """A matrix's slots on a device, and whether any of them repeat."""
    if device not in storage.slot_tensors:
        slots: Any = storage.slots
        repeat = isinstance(slots, np.ndarray) and bool(np.bincount(slots).max(initial=0) > 1)
        storage.slot_tensors[device] = torch.asarray(slots, device=device, copy=True), repeat
    found: tuple[Tensor, bool] = storage.slot_tensors[device]
    return found


def _side_by_side(batch: Tensor) -> Tensor:
    """The matrices of a batch as the column blocks of one."""
    return batch.transpose(0, 1).flatten(1)[None]
