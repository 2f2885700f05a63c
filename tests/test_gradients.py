"""Gradients, batches and compilation, against torch's own dense operations."""

import copy
import doctest
import gc
import re

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import aslinearoperator
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsekit as sk
from sparsekit import _custom_ops, nn, screening
from tests.helpers import DEVICES, HAS_GPU, ROOT, draw, with_blocks, with_row_lengths

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse invariant checks", "ignore:.*torch.jit.script.*", "ignore:.*TensorFloat32"
)
TORCH_DEVICES = ["cpu", "cuda"] if HAS_GPU else ["cpu"]
every_torch_device = pytest.mark.parametrize("device", TORCH_DEVICES)
PATTERNS = {
    "csr": lambda rng: with_row_lengths(rng, [2, 0, 3, 1], 5),
    "coo": lambda rng: sp.coo_array((np.ones(4), ([3, 0, 3, 1], [4, 1, 4, 0]))),
    "small blocks": lambda rng: with_blocks(rng, (3, 2), (2, 3), per_row=2),
    "large blocks": lambda rng: with_blocks(rng, (3, 2), (16, 24), per_row=2),
}


def leaf(rng, shape, dtype=np.float64, device="cpu"):
    device = device if device in TORCH_DEVICES else "cpu"
    return torch.from_numpy(draw(rng, shape, dtype)).to(device).requires_grad_()


def positions(pattern):
    """Where each stored value lies in the flattened dense matrix."""
    numbered = pattern._with_data(np.arange(pattern.data.size).reshape(pattern.data.shape)).tocoo()
    flat = numbered.row * pattern.shape[1] + numbered.col
    return torch.from_numpy(flat[numbered.data.argsort()]).long()


def densified(pattern, values):
    flat = values.flatten(-pattern.data.ndim)
    zeros = flat.new_zeros((*flat.shape[:-1], np.prod(pattern.shape)))
    return zeros.index_add(-1, positions(pattern).to(flat.device), flat).unflatten(
        -1, pattern.shape
    )


def assert_same_gradients(result, expected, inputs):
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
    weights = weights * (1 + 2j) if result.is_complex() else weights
    tolerance = 1e3 * torch.finfo(result.dtype).eps
    found, wanted = ([y, *torch.autograd.grad(y, inputs, weights)] for y in (result, expected))
    assert_close(found, wanted, rtol=tolerance, atol=tolerance)


def on(device, pattern):
    """An Operator with the pattern, and the most demanding type that the device has."""
    dtype, layout = DEVICES[device][-1], "bsr" if device == "neuron-emu" else "auto"
    return sk.Operator(pattern, device, dtype=dtype, layout=layout), dtype


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize(
    ("left", "right"), [((), ()), ((), (2,)), ((2,), ()), ((2, 1), (2,))], ids=str
)
def test_products_of_batches(device, name, left, right, rng):
    pattern = PATTERNS[name](rng)
    op, dtype = on(device, pattern)
    values = leaf(rng, (*left, *pattern.data.shape), dtype, device)
    x = leaf(rng, (*right, pattern.shape[1], 2), dtype, device)
    assert_same_gradients(op.with_values(values) @ x, densified(pattern, values) @ x, (values, x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["coo", "large blocks"])
def test_adjoints_samples_and_fixed_values(device, name, rng):
    pattern = PATTERNS[name](rng)
    op, dtype = on(device, pattern)
    m, n = pattern.shape
    values, y, x = (leaf(rng, s, dtype, device) for s in (pattern.data.shape, (2, m, 2), (n, 2)))
    A = op.with_values(values)
    assert_same_gradients(A.H @ y, densified(pattern, values).mH @ y, (values, y))
    assert_same_gradients(y.mT @ A, y.mT @ densified(pattern, values), (values, y))
    sampled = (y @ x.T).flatten(1)[:, positions(pattern)].view(2, *pattern.data.shape)
    assert_same_gradients(sk.sddmm(A.T, x, y).values, sampled, (x, y))
    fixed = op.with_values(values.numpy(force=True))
    assert_same_gradients(fixed.T @ y, densified(pattern, values.detach()).T @ y, (y,))


@every_torch_device
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_first_and_second_derivatives_by_finite_differences(device, dtype, rng):
    op = sk.Operator(PATTERNS["csr"](rng), device)

    def everything(values, x, y):
        scaled = sk.spmv(op.with_values(values), x[:, 0], alpha=2, beta=-3, out=y[:, 0].clone())
        return scaled, sk.spmm(sk.sddmm(op, y, x), x)

    inputs = [leaf(rng, shape, dtype, device) for shape in (6, (5, 2), (4, 2))]
    assert gradcheck(everything, inputs, fast_mode=True)
    assert gradgradcheck(everything, inputs, fast_mode=True)


@every_torch_device
def test_the_custom_operators_pass_opcheck(device, rng):
    op = sk.Operator(PATTERNS["coo"](rng), device)
    values, x, y = (leaf(rng, shape, device=device) for shape in ((1, 4), (2, 5, 3), (1, 3, 4)))
    y = y.detach().mT.requires_grad_()
    for function, arguments in [
        (_custom_ops.spmm, (values, x, 4, False)),
        (_custom_ops.spmm, (None, y, 5, True)),
        (_custom_ops.sddmm, (y, x, 4)),
    ]:
        outcomes = torch.library.opcheck(function, (op._key, *arguments))
        assert set(outcomes.values()) == {"SUCCESS"}


@every_torch_device
def test_a_whole_graph_compiles_for_one_pattern_after_another(device, rng):
    def model(op, values, x):
        hidden = torch.tanh(sk.spmm(op.with_values(values), x, alpha=0.5))
        return sk.spmm(sk.sddmm(op, hidden, x).T, hidden) + op.rmatvec(hidden)

    compiled = torch.compile(model, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    for _ in range(3):
        op = sk.Operator(PATTERNS["csr"](rng), device)
        inputs = leaf(rng, 6, device=device), leaf(rng, (5, 3), device=device)
        assert_same_gradients(compiled(op, *inputs), model(op, *inputs), inputs)


def test_batches_and_out_compile_with_symbolic_sizes(rng):
    pattern = PATTERNS["csr"](rng)
    op, (values, x, y) = (
        sk.Operator(pattern),
        (leaf(rng, s) for s in ((3, 6), (7, 3, 5, 2), (7, 3, 4, 2))),
    )

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def model(values, x, y):
        return sk.spmm(op.with_values(values), x, beta=2, out=y.clone())

    expected = densified(pattern, values) @ x + 2 * y
    assert_same_gradients(model(values, x, y), expected, (values, x, y))


def test_shared_values_are_read_as_they_stand_and_outlive_their_operator():
    values, x = torch.ones(2, requires_grad=True), torch.ones(2)
    op = sk.from_dense(np.eye(2)).to("cpu").with_values(values)
    with torch.no_grad():
        values *= 3
        assert (op @ x.numpy()).tolist() == [3, 3]
    y = op @ x
    del op
    gc.collect()
    (y * y).sum().backward()
    assert values.grad.tolist() == [6, 6]


def test_a_host_matrix_may_be_edited_before_the_backward_pass():
    A, x = sk.from_dense([[2.0, 0.0], [1.0, 4.0]]), torch.ones(2, requires_grad=True)
    y = (A @ x).sum() + sk.solve(A, x).x.sum()
    A.data[:] = 1
    y.backward()
    assert_close(x.grad, torch.tensor([3 + 0.375, 4 + 0.25]))


@every_torch_device
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_leaf_gets_a_sparse_gradient(device, layout, rng):
    mask = torch.tensor([[1, 0, 1], [0, 0, 1]], device=device).kron(torch.ones(2, 2, device=device))
    dense = (leaf(rng, (4, 6), device=device) * mask).detach()
    blocksize = (2, 2) if layout[0] == "b" else None
    T = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocksize)
    x = leaf(rng, (6, 3), device=device).detach()
    assert_close(sk.operator(T) @ x, dense @ x)
    (grad,) = torch.autograd.grad(sk.spmm(T.requires_grad_(), x).sum(), T)
    assert grad.layout == T.layout
    assert_close(grad.to_dense(), mask * x.sum(1))


@every_torch_device
def test_no_gradient_goes_through_a_dense_matrix(device):
    n = 1 << 20  # Dense, it would take four terabytes.
    diagonal, ones = torch.arange(n, device=device).expand(2, n), torch.ones(n, 4, device=device)
    A = torch.sparse_coo_tensor(diagonal, ones[:, 0], (n, n)).coalesce().requires_grad_()
    sk.spmm(A, ones).sum().backward()
    assert A.grad.coalesce().values().unique().tolist() == [4]


@every_torch_device
@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize(
    "second", [[[1, 0, 1], [0, 1, 0]], [[0, 0, 0], [1, 1, 1]]], ids=["same", "other"]
)
def test_batched_sparse_tensors(device, layout, second, rng):
    masks = torch.tensor([[[1, 0, 1], [0, 1, 0]], second]).kron(torch.ones(1, 16, 16))
    dense = (masks * (1 + torch.rand(masks.shape))).to(device, torch.bfloat16)
    blocksize = (16, 16) if layout[0] == "b" else None
    T = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocksize)
    x = leaf(rng, (48, 3), device=device).detach().bfloat16()
    assert_close(sk.spmm(T, x), (dense.double() @ x.double()).bfloat16())


@every_torch_device
def test_an_edit_to_a_tensors_indices_is_noticed(device):
    T, x = (
        torch.eye(2, device=device).bfloat16().to_sparse_csr(),
        torch.tensor([1, 2], device=device),
    )
    assert sk.spmv(T, x).tolist() == [1, 2]
    T.col_indices()[0] = 1
    assert sk.spmv(T, x).tolist() == [2, 2]
    T.col_indices()[0] = 2
    with pytest.raises(ValueError, match=r"indices\[0\] is 2"):
        sk.spmv(T, x)


@every_torch_device
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr"])
def test_a_product_with_stale_indices_never_comes_out(device, layout):
    # The last entry lies beyond the first chunk that a GPU compares.
    dense = torch.ones(48, 48, device=device).bfloat16()
    dense[47, 46] = dense[46, 47] = 0
    T = dense.to_sparse(
        layout=getattr(torch, f"sparse_{layout}"), blocksize=(1, 1) if layout == "bsr" else None
    )
    x = (torch.arange(48, device=device) == 46).bfloat16()
    for product in "new", "into out":
        assert torch.equal(sk.spmv(T, x), T.to_dense() @ x)
        before = T.to_dense()
        if layout == "coo":
            T._indices()[1, -1] ^= 1
        else:
            (T.row_indices() if layout == "csc" else T.col_indices())[-1] ^= 1
        y = x.flip(0).cumsum(0).flip(0) + 2 * x.roll(1)
        assert not torch.equal(before @ y, T.to_dense() @ y)
        out, beta = (None, 0) if product == "new" else (torch.zeros_like(y), 1)
        assert torch.equal(sk.spmv(T, y, out=out, beta=beta), T.to_dense() @ y)


@every_torch_device
def test_an_edit_to_a_tensors_pointers_is_noticed(device):
    T = torch.tensor([[1, 2, 0], [0, 0, 4]], device=device).bfloat16().to_sparse_csr()
    x = torch.ones(3, device=device).bfloat16()
    assert sk.spmv(T, x).tolist() == [3, 4]
    T.crow_indices()[1] = 1
    assert sk.spmv(T, x).tolist() == [1, 6]


@every_torch_device
def test_checkpointing_survives_an_edit_to_the_indices(device):
    T = torch.tensor([[1.0, 2], [3, 0]], device=device).to_sparse_csr().requires_grad_()
    for column in 0, 1:
        with torch.no_grad():
            T.col_indices()[-1] = column
        x = torch.ones(2, device=device, requires_grad=True)
        checkpoint(lambda x: sk.spmv(T, x).square().sum(), x, use_reentrant=False).backward()
        dense = T.detach().to_dense()
        assert_close(x.grad, 2 * dense.T @ dense.sum(1))
        T.grad = None


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_sparse_parameter_follows_its_module_to_the_gpu_and_back():
    module = torch.nn.ParameterList([torch.tensor([[1.0, 2], [3, 0]]).to_sparse()])
    for device in "cpu", "cuda", "cuda", "cpu":
        y = sk.spmv(module.to(device)[0], torch.ones(2, device=device))
        assert (y.device.type, y.tolist()) == (device, [3, 3])


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_gpu_graph_refuses_a_sparse_tensor_by_name():
    T, x = torch.eye(2, device="cuda").to_sparse_csr(), torch.ones(2, device="cuda")
    sk.spmv(T, x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="operator"):
        sk.spmv(T, x + 1)


@every_torch_device
def test_a_solve_with_a_sparse_leaf(device):
    A = torch.tensor([[2.0, 0.0], [1.0, 4.0]], device=device).to_sparse_csr().requires_grad_()
    b = torch.tensor([2.0, 9.0], device=device, requires_grad=True)
    x = sk.solve(A, b).x
    x.sum().backward()
    found = torch.cat([x, A.grad.values(), b.grad]).cpu()
    assert_close(found, torch.tensor([1, 2, -0.375, -0.25, -0.5, 0.375, 0.25]))


@every_torch_device
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_an_operator_follows_a_sparse_leaf_through_training(device, layout):
    T = torch.tensor([[2.0, 0.0], [1.0, 4.0]], device=device).to_sparse(layout=layout)
    x, op = torch.ones(2, device=device), sk.operator(T.requires_grad_())
    transpose, solver = op.T, sk.Solver(T)
    for _ in range(2):
        (grad,) = torch.autograd.grad((op @ x).sum(), T)
        with torch.no_grad():
            T.add_(grad, alpha=-0.25)
    assert ((op @ x).tolist(), (transpose @ x).tolist()) == ([1.5, 4], [2, 3.5])
    with pytest.raises(ValueError, match=r"update\(A\)"):
        solver.solve(x)
    with torch.no_grad():
        (T._indices()[1] if T.is_sparse else T.col_indices())[0] = 1
    with pytest.raises(ValueError, match="indices of the tensor have changed"):
        op @ x


@pytest.mark.parametrize("columns", [[2, 0, 1], [0, 2, 2]], ids=str)
def test_indices_for_which_torch_misplaces_gradients_are_refused(columns):
    values, x = torch.tensor([1.0, 2.0, 4.0], requires_grad=True), torch.tensor([1.0, 10.0, 100.0])
    T = torch.sparse_csr_tensor([0, 3], columns, values, (1, 3))
    with pytest.raises(ValueError, match="with_values"):
        sk.spmv(T, x)
    sk.spmv(sk.operator(T.detach()).with_values(values), x).backward()
    assert_close(values.grad, x[columns])
    assert_close(sk.sddmm(T, x[:1, None], x[:, None]).values, x[columns])


@every_torch_device
@pytest.mark.parametrize("layout", [torch.sparse_csc, torch.sparse_bsc], ids=str)
def test_values_keep_the_tensors_order(device, layout):
    dense, eye = torch.arange(1.0, 25, device=device).view(4, 6), torch.eye(6, device=device)
    T = dense.to_sparse(layout=layout, blocksize=(2, 3) if layout == torch.sparse_bsc else None)
    op = sk.operator(T)
    np.testing.assert_array_equal(op.values, T.values().cpu())
    for same in op, op.with_values(T.values()), op.with_values(op.values), op.T.T:
        assert_close(same @ eye, dense)
    assert_close(sk.sddmm(T, dense, eye).values, T.values())


@pytest.mark.parametrize(
    "make", [sk.Operator, sk.from_scipy, lambda A: sk.from_scipy(A).to_torch()]
)
def test_bfloat16_operands_work_on_the_cpu_without_gradients_too(make):
    A, x = make(sp.csr_array(np.float32([[2, 0], [1, 4]]))), torch.ones(2, dtype=torch.bfloat16)
    assert_close(sk.spmv(A, x), torch.tensor([2.0, 5.0]))


def test_an_overflowing_gradient_passes_through_a_solve():
    values, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    (
        sk.solve(sk.from_dense(np.eye(2)).to("cpu").with_values(values), b).x * torch.inf
    ).sum().backward()
    assert torch.cat([values.grad, b.grad]).isnan().all()


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (4, 3)), ((1, 3, 1), (2, 1, 4)), ((3,), (0, 3))], ids=str
)
def test_values_are_not_copied_along_axes_that_they_lack(left, right, rng, monkeypatch):
    pattern, seen, spmm = PATTERNS["csr"](rng), [], _custom_ops.spmm
    monkeypatch.setattr(_custom_ops, "spmm", lambda *given: seen.append(given[1]) or spmm(*given))
    values, x = leaf(rng, (*left, 6)), leaf(rng, (*right, 5, 2))
    product = sk.Operator(pattern).with_values(values) @ x
    assert_same_gradients(product, densified(pattern, values) @ x, (values, x))
    assert {tensor.shape for tensor in seen} == {(3, 6)}


@every_torch_device
def test_repeated_positions_are_summed_in_one_order(device, rng):
    pattern = sp.coo_array((np.ones(999), rng.integers(2, size=(2, 999))), shape=(16, 16))
    values, eye = leaf(rng, (2, 999), device=device), torch.eye(16, device=device)
    A = sk.Operator(pattern, device, blocksize=16).with_values(values)
    assert_close(A @ eye, densified(pattern, values))
    assert all(torch.equal(A @ eye, A @ eye) for _ in range(5))


def test_sddmm_broadcasts_with_a_batch_of_patterns():
    T, factor = torch.eye(2).expand(3, 2, 2).to_sparse_csr(), torch.tensor([[2.0], [3.0]])
    assert sk.sddmm(T, factor, factor).values.tolist() == [[4, 9]] * 3
    with pytest.raises(ValueError, match="do not broadcast"):
        sk.sddmm(T, factor.expand(5, 2, 1), factor)


def test_a_solve_breaks_a_compiled_graph(rng):
    op, b = sk.from_dense(np.diag([2.0, 4.0])).to("cpu"), leaf(rng, 2)
    solver = sk.Solver(op)
    both = torch.compile(lambda b: sk.solve(op, b).x + solver.solve(b).x, backend="eager")
    assert_close(both(b.detach()), b / torch.tensor([1, 2]))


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


@every_torch_device
@pytest.mark.parametrize("name", ["csr", "large blocks"])
def test_the_layer_is_a_linear_one_wherever_it_is_moved(device, name, rng):
    pattern = PATTERNS[name](rng)
    layer = copy.deepcopy(nn.SparseLinear(pattern)).to(device, torch.float64)
    torch.nn.init.normal_(layer.bias)
    x = leaf(rng, (2, 3, pattern.shape[1]), device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    for module in layer, compiled:
        expected = torch.nn.functional.linear(x, densified(pattern, layer.values), layer.bias)
        assert module(x).is_contiguous()
        assert_same_gradients(module(x), expected, (x, layer.values, layer.bias))


def test_the_layer_loads_only_states_of_its_own_pattern():
    trained, fresh = (nn.SparseLinear(sk.from_dense(scale * np.eye(2))) for scale in (5, 1))
    fresh.load_state_dict(trained.state_dict())
    assert fresh(torch.ones(2)).tolist() == [5, 5]
    other = nn.SparseLinear(sk.from_dense(np.eye(2)[::-1]))
    with pytest.raises(ValueError, match="another pattern"):
        other.load_state_dict(trained.state_dict())
    assert other.values.tolist() == [1, 1]


@every_torch_device
def test_the_layer_follows_a_state_that_is_assigned(device):
    saved = nn.SparseLinear(sk.from_dense(5 * np.eye(2)), device=device)
    layer = nn.SparseLinear(sk.from_dense(np.eye(2)))
    layer.load_state_dict(saved.state_dict(), assign=True)
    assert layer(torch.ones(2, device=device)).tolist() == [5, 5]


def test_the_layers_example_runs():
    failed, attempted = doctest.testmod(nn)
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", ["pytorch", "cuda"] if HAS_GPU else ["pytorch"])
def test_the_manual_runs(page):
    text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
    snippets = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {"__name__": __name__})
