"""`mm_to_sparse`: chosen blocks of a product, as multi-resolution attention takes them.

The whole batch is one block-diagonal BSR pattern, with the tokens of `b` for its rows and those of
`a` for its columns. The pattern is data, so it is built inside the custom operator, where
`torch.compile` need not follow.
"""

from typing import Any, Final

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from sparsekit.kernels import get_backend
from sparsekit.kernels.optional import TensorBackend

from .._torch.custom_ops import OUTSIDE_GRAPHS, receive, send
from ._arguments import autocast, check_tensors

_TOKENS: Final = 32
_INDEX_TYPES: Final = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def mm_to_sparse(a: Tensor, b: Tensor, indices: Tensor, *, device: object = None) -> Tensor:
    """Return the 32×32 blocks of ``bᵀ a`` that `indices` names, without forming the rest.

    For ``t = indices[i, j]``, ``out[i, j] = b[i, t % b_blocks].T @ a[i, t // b_blocks]``. The
    result is differentiable with respect to `a` and `b`, and works under ``torch.compile``.

    Parameters
    ----------
    a, b : Tensor
        Of shapes (batch, a_blocks, dim, 32) and (batch, b_blocks, dim, 32), with one real
        floating-point type and on one device.
    indices : Tensor
        Integers of shape (batch, n), in any order and with repeats allowed. They are read on the
        host, so the call waits for the device that holds them.
    device : str or torch.device, optional
        Where to compute. By default, where `a` and `b` are.

    Returns
    -------
    Tensor
        Of shape (batch, n, 32, 32), with the type and device of `a`. Sums are at least float32.

    Raises
    ------
    IndexError
        If an index is negative, or ``a_blocks * b_blocks`` or more.

    Examples
    --------
    >>> import torch
    >>> from sparsekit.attention import mm_to_sparse
    >>> a, b = torch.randn(1, 2, 16, 32), torch.randn(1, 3, 16, 32)
    >>> out = mm_to_sparse(a, b, torch.tensor([[5, 0]]))
    >>> torch.allclose(out[0, 0], b[0, 2].T @ a[0, 1], atol=1e-5)
    True
    """
    a, b = _checked(a, b, indices)
    where = str(a.device if device is None else device)
    out: Tensor = _contract(a, b, None, indices, a.shape[1], b.shape[1], where)
    return out


@torch.library.custom_op("sparsekit::mm_to_sparse", mutates_args=(), tags=OUTSIDE_GRAPHS)
def _contract(
    a: Tensor | None,
    b: Tensor | None,
    blocks: Tensor | None,
    indices: Tensor,
    a_blocks: int,
    b_blocks: int,
    device: str,
) -> Tensor:
    """The derivative of `sum(blocks * mm_to_sparse(a, b))` by whichever of the three is None.

    That sum is linear in each of them, so this function is its own derivative.
    """
    backend, out = get_backend(device), _new_result(a, b, blocks, indices, a_blocks, b_blocks)
    outline, order = _block_pattern(indices, a_blocks, b_blocks)
    first, second = (tensor for tensor in (b, a, blocks) if tensor is not None)
    if not (out.numel() and second.numel()):
        return out.zero_()
    pattern = backend.require(TensorBackend).pattern_of(outline)
    rows = send(backend, _token_rows(first), 1)
    if blocks is None:
        samples = pattern.sample(rows, send(backend, _token_rows(second), 1))
        found = receive(backend, samples, out.view(1, -1), first).view(-1, _TOKENS**2)
        torch.index_select(found, 0, order.argsort().to(out.device), out=out.view_as(found))
        return out
    values = blocks.flatten(0, 1).index_select(0, order.to(blocks.device)).reshape(1, -1)
    product = (pattern.T if a is None else pattern).multiply(send(backend, values, 1), rows)
    sums = receive(backend, product, out.view(1, -1, out.shape[2]), first)
    return out.copy_(sums.view(out.mT.shape).mT)


def _new_result(
    a: Any, b: Any, blocks: Any, indices: Tensor, a_blocks: int, b_blocks: int, *_: Any
) -> Tensor:
    factor: Tensor = b if a is None else a
    if blocks is None:
        return factor.new_empty((*indices.shape, _TOKENS, _TOKENS))
    count = a_blocks if a is None else b_blocks
    return factor.new_empty((factor.shape[0], count, *factor.shape[2:]))


def _context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.others = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *given, indices = ctx.saved_tensors
    three = [grad if tensor is None else tensor for tensor in given]
    grads = (
        _contract(*three[:at], None, *three[at + 1 :], indices, *ctx.others) if is_needed else None
        for at, is_needed in enumerate(ctx.needs_input_grad[:3])
    )
    return *grads, None, None, None, None


_contract.register_fake(_new_result)
_contract.register_autograd(_backward, setup_context=_context)


def _block_pattern(indices: Tensor, a_blocks: int, b_blocks: int) -> tuple[Any, Tensor]:
    """A BSR matrix of zeros with a block for each index, and which index each of its blocks is."""
    chosen, batch = indices.numpy(force=True).astype(np.int64), len(indices)
    if (wrong := (chosen < 0) | (chosen >= a_blocks * b_blocks)).any():
        i, j = np.argwhere(wrong)[0]
        raise IndexError(
            f"indices[{i}, {j}] is {chosen[i, j]}; expected at least 0 and less than a_blocks * "
            f"b_blocks = {a_blocks} * {b_blocks}. Name a pair as a_block * b_blocks + b_block"
        )
    items = np.arange(batch)[:, None]
    rows = (items * b_blocks + chosen % b_blocks).ravel()
    columns = (items * a_blocks + chosen // b_blocks).ravel()
    order = np.lexsort((columns, rows))
    indptr = np.searchsorted(rows[order], np.arange(batch * b_blocks + 1))
    zeros = np.broadcast_to(np.float32(0), (chosen.size, _TOKENS, _TOKENS))
    shape = batch * b_blocks * _TOKENS, batch * a_blocks * _TOKENS
    return scipy.sparse.bsr_array((zeros, columns[order], indptr), shape), torch.from_numpy(order)


def _token_rows(factor: Tensor) -> Tensor:
    """(1, tokens of the whole batch, dim), as the kernels take a factor."""
    return factor.mT.reshape(1, -1, factor.shape[2])


def _checked(a: Tensor, b: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`a` and `b`, cast if `torch.autocast` is on."""
    check_tensors(a=a, b=b, indices=indices)
    if not (
        (a.ndim, b.ndim, indices.ndim) == (4, 4, 2)
        and a.shape[0] == b.shape[0] == indices.shape[0]
        and a.shape[2] == b.shape[2]
        and a.shape[3] == b.shape[3] == _TOKENS
    ):
        raise ValueError(
            f"dimension mismatch: a has shape {tuple(a.shape)}, b {tuple(b.shape)} and indices "
            f"{tuple(indices.shape)}; expected (batch, a_blocks, dim, {_TOKENS}), "
            f"(batch, b_blocks, dim, {_TOKENS}) and (batch, n)"
        )
    a, b = autocast(a, b)
    if a.dtype != b.dtype or not a.dtype.is_floating_point:
        raise TypeError(
            f"a is {a.dtype} and b is {b.dtype}; expected one real floating-point type. "
            "Convert them with .to()"
        )
    if indices.dtype not in _INDEX_TYPES:
        raise TypeError(f"indices is {indices.dtype}; expected integers. Use indices.long()")
    if a.device != b.device:
        raise ValueError(
            f"a is on {a.device} and b on {b.device}; expected one device. Use b.to(a.device)"
        )
    return a, b
