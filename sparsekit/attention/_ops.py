"""Attention and its backward pass as torch operators. A mask comes as its plan's handle."""

from typing import Any

import torch
from torch import Tensor

from .._core.dense import is_traced
from .._torch.custom_ops import OUTSIDE_GRAPHS
from ._plan import find_plan, new_results


@torch.library.custom_op("sparsekit::attention", mutates_args=(), tags=OUTSIDE_GRAPHS)
def attention(
    q: Tensor, k: Tensor, v: Tensor, handle: Tensor, scale: float, device: str
) -> tuple[Tensor, Tensor]:
    """The output and `lse`."""
    return find_plan(handle).forward(q, k, v, scale, device)


@torch.library.custom_op("sparsekit::attention_backward", mutates_args=(), tags=OUTSIDE_GRAPHS)
def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    handle: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    scale: float,
    device: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`."""
    return find_plan(handle).backward(q, k, v, out, lse, grad_out, grad_lse, scale, device)


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return new_results(q, v)


@attention_backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def attend_eagerly(
    q: Tensor, k: Tensor, v: Tensor, handle: Tensor, scale: float, device: str
) -> tuple[Tensor, Tensor]:
    """`attention`, past the dispatcher, which takes as long as a short kernel."""
    results: tuple[Tensor, Tensor]
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        results = _Eager.apply(q, k, v, handle, scale, device)  # type: ignore[no-untyped-call]
    else:
        results = find_plan(handle).forward(q, k, v, scale, device)
    return results


def _context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # A hook on saved tensors may keep only a copy of the handle, which would not hold the plan.
    q, k, v, ctx.handle, ctx.scale, ctx.device = inputs
    ctx.save_for_backward(q, k, v, *output)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    q, k, v, out, lse = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    others = grad_out, grad_lse, ctx.scale, ctx.device
    if is_traced(q, k, v, grad_out) or torch.is_grad_enabled():
        return *attention_backward(q, k, v, out, lse, ctx.handle, *others), None, None, None
    return *find_plan(ctx.handle).backward(q, k, v, out, lse, *others), None, None, None


def _second_backward(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError(
        "block_sparse_attention has no second derivative; for that, use torch's "
        "scaled_dot_product_attention with mask.to_dense()"
    )


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        q, k, v, handle, scale, device = inputs
        _context(ctx, inputs, output := find_plan(handle).forward(q, k, v, scale, device))
        return output

    backward = staticmethod(_backward)


attention.register_autograd(_backward, setup_context=_context)
attention_backward.register_autograd(_second_backward)
