"""Gradients of a solve, from one more solve rather than from its steps.

If `A x = b` and `g` is the gradient at `x`, then `y` with `Aᴴ y = g` is the gradient at `b`, and
`−y xᴴ`, sampled at the stored positions, is the gradient at the values of `A`.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsekit._core.operator import Operator
from sparsekit._core.sddmm import sddmm

from ._inverse import transpose


def with_gradients(x: Tensor, A: Any, b: Tensor, solve: Callable[[Any, Tensor], Any]) -> Tensor:
    """The solution `x`, made a function of `b` and the values of `A`.

    `solve(adjoint of A, g)` is called in the backward pass, and returns a `SolveResult`.
    """
    values = A._shared_values() if isinstance(A, Operator) else None
    # A matrix could change unnoticed before the backward pass, so its adjoint is made now.
    kept = A if hasattr(A, "matvec") else transpose("A", A, conjugate=True)
    solution: Tensor = _Solution.apply(values, b, x, kept, solve)  # type: ignore[no-untyped-call]
    return solution


class _Solution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor | None, b: Tensor, x: Tensor, A: Any, solve: Any
    ) -> Tensor:
        solution = x.clone()
        ctx.save_for_backward(values, solution)
        ctx.A, ctx.solve, ctx.b_is_complex = A, solve, b.is_complex()
        return solution

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, x = ctx.saved_tensors
        A = ctx.A if values is None else ctx.A.with_values(values)
        if grad.isfinite().all():
            result = ctx.solve(transpose("A", A, True) if hasattr(A, "matvec") else A, grad)
            if not np.isin(result.status, ("converged", "precision_limit")).all():
                warnings.warn(f"the gradient of a solve is inexact. {result}", RuntimeWarning, 2)
            y = result.x
        else:  # Loss scaling overflows on purpose, and expects to find that in the gradients.
            y = torch.full_like(grad, torch.nan)
        values_grad = None
        if ctx.needs_input_grad[0]:
            left, right = (y[:, None], x[:, None]) if x.ndim == 1 else (y, x)
            samples = sddmm(A, -left, right.conj()).values.to(values.device)
            values_grad = samples if values.is_complex() else samples.real
        return values_grad, y if ctx.b_is_complex else y.real, None, None, None
