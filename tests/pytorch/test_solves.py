"""Gradients through a solve, by the adjoint system."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import aslinearoperator
from torch.autograd import gradgradcheck
from torch.testing import assert_close

import sparsekit as sk
from tests.helpers import DEVICES, draw
from tests.pytorch.oracle import (
    assert_same_gradients,
    densified,
    ignoring_torchs_warnings,
    leaf,
    on,
)

pytestmark = ignoring_torchs_warnings


def test_an_overflowing_gradient_passes_through_a_solve():
    values, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    (
        sk.solve(sk.from_dense(np.eye(2)).to("cpu").with_values(values), b).x * torch.inf
    ).sum().backward()
    assert torch.cat([values.grad, b.grad]).isnan().all()


def test_a_solve_breaks_a_compiled_graph(rng):
    op, b = sk.from_dense(np.diag([2.0, 4.0])).to("cpu"), leaf(rng, 2)
    solver = sk.Solver(op)
    both = torch.compile(lambda b: sk.solve(op, b).x + solver.solve(b).x, backend="eager")
    assert_close(both(b.detach()), b / torch.tensor([1, 2]))
    torch.compiler.reset()  # A call with no tensor among its arguments must not be traced either.
    made_inside = torch.compile(lambda b: sk.Solver(op).solve(b + 0).x, backend="eager")
    assert_close(made_inside(b.detach()), b / torch.tensor([2, 4]))


def solvable(rng, dtype, device="cpu"):
    pattern = sp.csr_array(np.eye(3) + np.eye(3, k=1) + np.eye(3, k=-2))
    diagonal = torch.from_numpy(10.0 * (pattern.tocoo().row == pattern.tocoo().col))
    values = leaf(rng, 6, dtype, device)
    return pattern, (values.detach() + diagonal.to(values)).requires_grad_()


@pytest.mark.parametrize("device", DEVICES)
def test_solves_on_every_device(device, rng):
    dtype = DEVICES[device][-1]
    pattern, values = solvable(rng, dtype, device)
    b, rtol = leaf(rng, (3, 2), dtype, device), 20 * float(np.finfo(dtype).eps)
    A = on(device, pattern)[0].with_values(values).H
    x = sk.solve(A, b, method="gmres", preconditioner=None, rtol=rtol).x
    assert_same_gradients(x, torch.linalg.solve(densified(pattern, values).mH, b), (values, b))


def test_second_derivatives_of_a_solve(rng):
    pattern, values = solvable(rng, np.float64)
    op = sk.Operator(pattern)

    def solution(values, b):
        return sk.solve(op.with_values(values), b, rtol=1e-14).x

    assert gradgradcheck(solution, (values, leaf(rng, 3, np.complex128)), fast_mode=True)


@pytest.mark.parametrize("wrap", [aslinearoperator, np.asarray, sp.csc_array])
def test_any_matrix_and_preconditioner_give_the_gradient_of_b(wrap, rng):
    matrix, b = draw(rng, (4, 4), complex) + 5 * np.eye(4), leaf(rng, 4)
    options = {"method": "gmres", "maxiter": 1, "rtol": 1e-13}  # One step, if M is conjugated too.
    x = sk.solve(wrap(matrix), b, preconditioner=wrap(np.linalg.inv(matrix)), **options).x
    assert_same_gradients(x, torch.linalg.solve(torch.from_numpy(matrix), b + 0j), (b,))


@pytest.mark.parametrize("as_operator", [False, True])
def test_an_updated_solver_follows_its_new_values(as_operator, rng):
    pattern, values = solvable(rng, np.float64)
    op, b = sk.Operator(pattern), leaf(rng, 3)
    solver = sk.Solver(op.with_values(values), method="direct")
    with torch.no_grad():
        values *= 2
    solver.update(op.with_values(values) if as_operator else values)
    expected = torch.linalg.solve(densified(pattern, values), b)
    assert_same_gradients(solver.solve(b).x, expected, (values, b))


def test_a_failed_adjoint_solve_is_never_silent():
    A, b = sk.from_dense(np.diag([1.0, 2.0, 3.0])), torch.eye(3)[0].requires_grad_()
    options = {"method": "cg", "preconditioner": None, "maxiter": 1}
    with pytest.raises(sk.ConvergenceError):
        sk.solve(A, b, **options).x.sum().backward()
    with pytest.warns(RuntimeWarning, match="gradient of a solve is inexact"):
        sk.solve(A, b, check=False, **options).x.sum().backward()
