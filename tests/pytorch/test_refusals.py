"""What torch users may get wrong, or ask for in vain, is named."""

import numpy as np
import pytest
import torch

import sparsekit as sk
from sparsekit import screening
from tests.pytorch.oracle import every_torch_device, ignoring_torchs_warnings

pytestmark = ignoring_torchs_warnings


def with_a_late_tangent(op):
    values, forward = torch.ones(2), torch.autograd.forward_ad
    held = op.with_values(values)
    with forward.dual_level():
        values.copy_(forward.make_dual(torch.ones(2), torch.ones(2)))
        held @ torch.ones(2)


def with_tangent(op):
    with torch.autograd.forward_ad.dual_level():
        return op @ torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2))


def with_a_stale_solver(op):
    values = torch.ones(2)
    solver = sk.Solver(op.with_values(values))
    values.data *= 2  # Like a fused optimiser, this does not raise the tensor's version.
    solver.solve(torch.ones(2))


def tracking(op):
    return op.with_values(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda op: op.with_values(torch.ones(3)), ValueError, r"expected \(2,\)"),
        (
            lambda op: op.with_values(torch.ones(2, 2)) @ torch.ones(3, 2, 1),
            ValueError,
            "broadcast",
        ),
        (
            lambda op: sk.spmm(op, torch.eye(2), out=torch.zeros(3).double().unfold(0, 2, 1)),
            ValueError,
            "share memory",
        ),
        (lambda op: op @ torch.ones(2, 3, 1), ValueError, "dimension mismatch"),
        (lambda op: tracking(op) @ np.ones(2), ValueError, "requires gradients"),
        (lambda op: sk.solve(tracking(op), np.ones(2)), TypeError, "expected a tensor"),
        (lambda op: sk.solvers.cg(tracking(op), np.ones(2)), ValueError, "requires gradients"),
        (lambda op: sk.solve(op.with_values(torch.ones(3, 2)), np.ones(2)), ValueError, "batch"),
        (lambda op: sk.operator(torch.eye(2)), TypeError, "to_sparse_csr"),
        (with_a_stale_solver, ValueError, r"update\(A\)"),
        (with_tangent, NotImplementedError, "forward-mode"),
        (with_a_late_tangent, NotImplementedError, "forward-mode"),
        (lambda op: with_tangent(tracking(op)), NotImplementedError, "forward-mode"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(sk.from_dense(np.eye(2)).to("cpu"))


def screened(op, x):
    return screening.screened_spmm(torch.eye(2), np.ones(2), np.ones(2), x, 0.1)


@pytest.mark.parametrize(
    ("use", "has_vmap"),
    [
        (lambda op, x: op @ x, True),
        (lambda op, x: op.with_values(x) @ torch.ones(2), True),
        (lambda op, x: sk.sddmm(op, x[:, None], torch.ones(2, 1)).values, True),
        (lambda op, x: sk.solve(op, x).x, False),
        (lambda op, x: sk.solve(op.with_values(x), torch.ones(2)).x, False),
        (lambda op, x: sk.shard(op.to_scipy(), ["cpu"] * 2).spmm(x), False),
        (screened, False),
    ],
)
def test_torchs_transforms_work_or_are_refused_by_name(use, has_vmap):
    op, x = sk.from_dense(np.eye(2, dtype=np.float32)).to("cpu"), torch.tensor([[1.0, 2], [3, 4]])
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: use(op, x).sum())(x[0])
    mapped = torch.vmap(lambda x: use(op, x))
    if has_vmap:
        assert torch.equal(mapped(x), x)
        with pytest.raises(NotImplementedError, match=r"torch\.func"):
            torch.func.grad(lambda x: mapped(x).sum())(x)
        with pytest.raises(NotImplementedError, match=r"torch\.func"):
            torch.func.jvp(mapped, (x,), (x,))
    else:
        with pytest.raises(NotImplementedError, match=r"torch\.func"):
            mapped(x)


@every_torch_device
def test_a_constant_product_works_inside_a_transform(device):
    op, x = sk.from_dense(2 * np.eye(2, dtype=np.float32)).to(device), torch.ones(2, device=device)
    assert torch.func.grad(lambda w: w @ (op @ x))(x).tolist() == [2, 2]


def test_scipys_lazy_algebra_on_a_tensor_of_values_is_refused_with_the_remedy():
    fixed = sk.from_dense([[2.0, 0.0], [1.0, 3.0]]).to("cpu")
    learnt = fixed.with_values(torch.ones(3, requires_grad=True))
    for combine in (
        lambda: fixed + learnt,
        lambda: learnt - fixed,
        lambda: learnt**2,
        lambda: learnt @ (fixed + fixed),
    ):
        with pytest.raises(TypeError, match="with_values"):
            combine()
    assert ((fixed + fixed) @ [1.0, 1.0]).tolist() == [4, 8]
