"""The gradient of products that were taken piece by piece, out of torch's sight."""

from typing import Any

import torch
from torch import Tensor

from sparsekit.kernels.optional import TensorBackend


class Product(torch.autograd.Function):
    """`product`, made a function of the `operand` that the `factors` multiplied in turn.

    Each comes with the type of its product. A later one may have a type that its device lacks.
    """

    @staticmethod
    def forward(ctx: Any, operand: Tensor, product: list[Tensor], factors: Any) -> Tensor:
        # In a list, since torch would take a tensor for an input, and return a view of it.
        ctx.factors, ctx.is_complex, ctx.device = factors, operand.is_complex(), operand.device
        return product[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for factor, name in reversed(ctx.factors):
            dtype = getattr(torch, name)
            backend = factor._backend.require(TensorBackend)
            device = grad.device if grad.is_cpu else backend.tensor_device
            grad = factor.H @ (grad if dtype.is_complex else grad.real).to(device, dtype)
        return (grad if ctx.is_complex else grad.real).to(ctx.device), None, None
