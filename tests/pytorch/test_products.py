"""Gradients, batches and compilation of products, against torch's own dense operations."""

import gc

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import sparsekit as sk
from sparsekit._torch import custom_ops as _custom_ops
from tests.helpers import DEVICES, HAS_GPU, run_python
from tests.pytorch.oracle import (
    PATTERNS,
    assert_same_gradients,
    densified,
    every_torch_device,
    ignoring_torchs_warnings,
    leaf,
    on,
    positions,
)

pytestmark = ignoring_torchs_warnings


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
        outcomes = torch.library.opcheck(function, (op._values.storage.handle, *arguments))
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
    gc.collect(1)
    (y * y).sum().backward()
    assert values.grad.tolist() == [6, 6]


def test_a_host_matrix_may_be_edited_before_the_backward_pass():
    A, x = sk.from_dense([[2.0, 0.0], [1.0, 4.0]]), torch.ones(2, requires_grad=True)
    y = (A @ x).sum() + sk.solve(A, x).x.sum()
    A.data[:] = 1
    y.backward()
    assert_close(x.grad, torch.tensor([3 + 0.375, 4 + 0.25]))


@pytest.mark.parametrize(
    "make", [sk.Operator, sk.from_scipy, lambda A: sk.from_scipy(A).to_torch()]
)
def test_bfloat16_operands_work_on_the_cpu_without_gradients_too(make):
    A, x = make(sp.csr_array(np.float32([[2, 0], [1, 4]]))), torch.ones(2, dtype=torch.bfloat16)
    assert_close(sk.spmv(A, x), torch.tensor([2.0, 5.0]))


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


def test_an_operator_that_is_older_than_torch_compiles():
    script = """
        import sparsekit as sk
        op = sk.from_dense([[2.0, 0.0], [1.0, 3.0]]).to("cpu")
        import torch
        compiled = torch.compile(lambda x: sk.spmv(op, x), backend="eager", fullgraph=True)
        print(compiled(torch.ones(2, dtype=torch.float64)).tolist())
        """
    assert run_python(script).strip() == "[2.0, 4.0]"
