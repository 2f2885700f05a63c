"""Torch's sparse tensors as matrices: their gradients, batches, and edits in place."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsekit as sk
from tests.helpers import HAS_GPU
from tests.pytorch.oracle import every_torch_device, ignoring_torchs_warnings, leaf

pytestmark = ignoring_torchs_warnings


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


def test_sddmm_broadcasts_with_a_batch_of_patterns():
    T, factor = torch.eye(2).expand(3, 2, 2).to_sparse_csr(), torch.tensor([[2.0], [3.0]])
    assert sk.sddmm(T, factor, factor).values.tolist() == [[4, 9]] * 3
    with pytest.raises(ValueError, match="do not broadcast"):
        sk.sddmm(T, factor.expand(5, 2, 1), factor)


def uncoalesced(device, dtype=torch.float32):
    """Unsorted edges, of which one repeats."""
    edges = torch.tensor([[2, 0], [0, 1], [1, 2], [0, 1], [0, 0]], device=device).T
    weights = torch.tensor([1, 2, 4, 8, 16], device=device, dtype=dtype)
    return torch.sparse_coo_tensor(edges, weights, (3, 3)), edges


@every_torch_device
@pytest.mark.parametrize("kind", ["constant", "leaf", "16-bit"])
def test_an_uncoalesced_tensor_keeps_the_order_of_its_edges(device, kind):
    T, edges = uncoalesced(device, torch.bfloat16 if kind == "16-bit" else torch.float32)
    op, eye = sk.operator(T.requires_grad_(kind == "leaf")), torch.eye(3, device=device)
    assert (op @ eye).tolist() == [[16, 10, 0], [0, 0, 4], [1, 0, 0]]
    weights = torch.tensor([3.0, 5, 7, 11, 13], device=device)
    for values in weights, weights.cpu().numpy():
        assert (op.with_values(values) @ eye).tolist() == [[13, 16, 0], [0, 0, 7], [3, 0, 0]]
    scores = torch.arange(9.0, device=device).view(3, 3)
    for pattern in T, op:
        assert_close(sk.sddmm(pattern, scores, eye).values, scores[edges[0], edges[1]])


@every_torch_device
def test_an_operator_follows_an_uncoalesced_leaf_through_training(device):
    T, x = uncoalesced(device)[0].requires_grad_(), torch.tensor([1.0, 10, 100], device=device)
    op = sk.operator(T)
    for _ in range(2):
        (grad,) = torch.autograd.grad((op @ x).sum(), T)
        assert grad.to_dense().tolist() == [[1, 10, 0], [0, 0, 100], [1, 0, 0]]
        with torch.no_grad():
            T.sub_(grad)
    assert op.values.tolist() == [-1, -10, -196, 0, 14]


@pytest.mark.parametrize(
    ("pointers", "columns"), [([0, 1], [2]), ([0, 1], [-1]), ([1, 1], [1]), ([0, 0], [1])], ids=str
)
def test_a_bad_index_does_not_reach_the_next_matrix_of_a_batch(pointers, columns):
    tables = [[0, 1], pointers, [0, 1]], [[0], columns, [1]]
    T = torch.sparse_csr_tensor(*tables, torch.ones(3, 1), (3, 1, 2), check_invariants=False)
    with pytest.raises(ValueError, match="out of range"):
        sk.spmv(T, torch.ones(2))
