"""Solves that stay on the device, and their steps replayed as graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy.sparse import csgraph
from scipy.sparse.linalg import LinearOperator

import sparsekit as sk
from sparsekit.kernels import get_backend
from sparsekit.kernels.cuda.krylov.launch import ResidentCG
from sparsekit.kernels.cuda.matrix import CudaMatrix
from sparsekit.kernels.interface import Backend, Packed
from tests.helpers import HAS_GPU, draw, laplacian, relative_residual, with_blocks
from tests.kernels.cuda.oracle import DEVICE, exact, needs_gpu, tensor, types

every_method = pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres"])
EASY = (laplacian(30) + 30 * sp.eye_array(30)).tocsr()


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with every replay of a graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


@types("float32")
def test_a_solve_with_an_operator_never_fetches_its_vectors(dtype, rng, monkeypatch):
    op, b = sk.Operator(EASY, "cuda", dtype=dtype), tensor(rng, (30, 2), dtype)
    solver = sk.Solver(op, method="cg", preconditioner="jacobi", rtol=1e-5)
    monkeypatch.setattr(get_backend("cuda"), "fetch", None)
    result = solver.solve(b, x0=b / 32)
    assert result.x.device == b.device
    assert result.x.dtype == torch.promote_types(dtype, torch.float32)
    true = relative_residual(EASY, exact(result.x), exact(b))
    np.testing.assert_allclose(result.residual, true, rtol=1e-6)
    assert true.max() <= 1e-5


@pytest.mark.parametrize("scale", [1e-200, 1e200, 0])
def test_norms_on_the_device_neither_overflow_nor_underflow(scale, rng):
    b = rng.random(30)
    x = sk.solve(sk.Operator(EASY, "cuda"), scale * b, method="cg", preconditioner=None).x
    np.testing.assert_allclose(EASY @ x, scale * b, rtol=1e-5)


def test_whole_numbers_and_no_columns_at_all():
    op = sk.from_dense(2 * np.eye(2)).to("cuda")
    assert sk.solve(op, [2, 4], method="cg").x.tolist() == pytest.approx([1, 2])
    assert sk.solve(op, np.ones((2, 0))).x.shape == (2, 0)


def test_a_host_matrix_takes_a_tensor_on_the_device(rng):
    b = tensor(rng, 30, torch.float64)
    x = sk.solve(EASY, b, method="cg", preconditioner=None, device="cuda").x
    assert x.device == b.device
    assert relative_residual(EASY, exact(x), exact(b)) <= 1e-8


def test_a_solve_on_the_device_can_move_to_the_host(rng):
    shift = sp.csr_array(np.roll(np.diag(1 + rng.random(4)), 1, axis=0))
    b = torch.eye(4, dtype=torch.float64, device=DEVICE)[0]
    result = sk.solve(sk.Operator(shift, "cuda"), b, restart=1)
    assert [result.attempts[0].device, result.attempts[-1].device] == ["cuda:0", "cpu"]
    assert result.x.device == b.device
    assert relative_residual(shift, exact(result.x), exact(b)) <= 1e-8


@pytest.mark.parametrize(("method", "blocksize"), [("cg", None), ("cg", 16), ("gmres", None)])
def test_autocast_does_not_reach_into_a_solve(method, blocksize, rng):
    op = sk.Operator(laplacian(144), "cuda", dtype="float32", blocksize=blocksize)
    options = {"preconditioner": None, "maxiter": 2, "restart": 65, "check": False}
    solver, b = sk.Solver(op, method=method, **options), tensor(rng, 144, torch.float32)
    with torch.autocast(DEVICE):
        inside = solver.solve(b).x
    assert torch.equal(inside, solver.solve(b).x)


def test_a_nan_on_the_device_is_refused():
    b = torch.ones(30, device=DEVICE)
    b[4] = torch.nan
    with pytest.raises(ValueError, match=r"b\[4\] is nan"):
        sk.solve(sk.Operator(EASY, "cuda"), b)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_substitution_solves_the_triangular_system(dtype, rng):
    backend, size = get_backend("cuda"), 5
    overlaps, projections = tensor(rng, (2, size, size), dtype), tensor(rng, (2, size), dtype)
    inverse = torch.eye(size, dtype=dtype, device=DEVICE).repeat(2, 1, 1)
    for j in range(size):
        products = torch.stack([overlaps[:, j, : j + 1].conj(), projections[:, : j + 1]], dim=2)
        found = backend.substitute(inverse, products)
    triangle = np.tril(exact(overlaps), -1) + np.eye(size)
    np.testing.assert_allclose(triangle @ exact(found)[..., None], exact(projections)[..., None])


@pytest.mark.parametrize("method", ["cg", "gmres"])
@pytest.mark.parametrize(
    ("preconditioner", "dtype"), [(None, np.float64), ("jacobi", np.complex128)]
)
@pytest.mark.parametrize("n", [99, 150, 60_001, 1_100_001] if HAS_GPU else [99, 150])
def test_fused_steps_are_the_general_ones(method, preconditioner, dtype, n, rng, monkeypatch):
    upper = sp.diags_array(draw(rng, n - 1, dtype) / 4, offsets=1)
    matrix = sp.diags_array(2 + 9 * rng.random(n)) + upper + upper.T.conj()
    options = {"method": method, "preconditioner": preconditioner, "restart": 6, "check": False}
    solver = sk.Solver(sk.Operator(matrix, "cuda"), maxiter=9, rtol=0, **options)
    b = draw(rng, n, dtype)
    with monkeypatch.context() as patch:
        patch.setattr(type(get_backend("cuda")), "replay", None)
        fused = solver.solve(b)
    monkeypatch.setattr(CudaMatrix, "fuse", Packed.fuse)
    monkeypatch.setattr(CudaMatrix, "fuse_arnoldi", Packed.fuse_arnoldi)
    general = solver.solve(b)
    assert fused.iterations == 9
    np.testing.assert_allclose(fused.history, general.history, rtol=1e-9, atol=1e-14)
    np.testing.assert_allclose(fused.x, general.x, atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_resident_steps_carry_over_and_stop_at_the_answer(dtype, rng, monkeypatch):
    n = 40_000 if HAS_GPU else 100
    edges = sp.random_array((n, n), density=1.5 / n, rng=rng)
    matrix = (csgraph.laplacian(edges + edges.T) + 9 * sp.eye_array(n)).tocsr().astype(dtype)
    op, b, options = sk.Operator(matrix, "cuda"), draw(rng, n, dtype), {"preconditioner": None}
    whole = sk.solve(op, b, method="cg", rtol=1e-4, **options)
    assert 1e-6 < relative_residual(matrix, whole.x, b) <= 1e-4
    monkeypatch.setattr(ResidentCG, "steps_per_read", 2)
    np.testing.assert_array_equal(sk.solve(op, b, method="cg", rtol=1e-4, **options).x, whole.x)


@pytest.mark.parametrize("diagonal", [[1.0, -1.0], [1.0, 0.0]])
def test_resident_steps_report_trouble(diagonal):
    op, b = sk.from_dense(np.diag(diagonal)).to("cuda"), np.ones(len(diagonal))
    options = {"method": "cg", "preconditioner": None, "check": False}
    assert (
        sk.solve(op, b, **options).status
        == sk.solve(np.diag(diagonal), b, **options).status
        != "converged"
    )


@needs_gpu
@pytest.mark.parametrize("restart", [1, 64, 65])
def test_short_and_long_cycles(restart, rng, replays):
    matrix, b = (laplacian(60, 61) + sp.eye_array(3660) / 50).tocsr(), rng.random(3660)
    options = {"method": "gmres", "preconditioner": None, "restart": restart, "check": False}
    options |= {"maxiter": 140, "rtol": 0}
    result = sk.solve(sk.Operator(matrix, "cuda"), b, **options)
    assert replays
    np.testing.assert_allclose(result.history, sk.solve(matrix, b, **options).history, 1e-4, 1e-13)


@needs_gpu
@every_method
@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_replayed_steps_are_the_same_steps(
    method, preconditioner, dtype, rng, replays, monkeypatch
):
    matrix = (laplacian(60, 61) + sp.diags_array(rng.random(3660) / 50)).tocsr()
    op, b = sk.Operator(matrix, "cuda", dtype=dtype), tensor(rng, (3660, 2), dtype)
    options = {"method": method, "preconditioner": preconditioner, "restart": 7}
    solver = sk.Solver(op, maxiter=67, rtol=0, check=False, **options)
    replayed = solver.solve(b)
    assert replays
    assert sk.solve(op, b, **options).converged.all()
    monkeypatch.setattr(type(get_backend("cuda")), "replay", Backend.replay)
    launched = solver.solve(b)
    assert torch.equal(replayed.x, launched.x)
    np.testing.assert_array_equal(replayed.history, launched.history)


@needs_gpu
@every_method
def test_steps_that_visit_the_host_are_not_replayed(method, rng, replays):
    matrix, b = laplacian(30, 30), rng.random(900)
    M = LinearOperator(matrix.shape, lambda x: x / 4, dtype=float)
    result = sk.solve(sk.Operator(matrix, "cuda"), b, method=method, preconditioner=M)
    assert relative_residual(matrix, result.x, b) <= 1e-8
    assert not replays


@needs_gpu
@pytest.mark.parametrize("method", ["cg", "gmres", "chebyshev"])
@pytest.mark.parametrize("preconditioner", ["block_jacobi", "chebyshev", "amg"])
def test_preconditioners_replay_and_work_as_on_the_cpu(method, preconditioner, rng, replays):
    matrix, b = laplacian(60, 61), rng.random(3660)
    options = {"method": method, "preconditioner": preconditioner, "restart": 4, "rtol": 1e-9}
    matrix = (matrix + sp.eye_array(3660) / 50).tocsr()
    result = sk.solve(sk.Operator(matrix, "cuda"), b, **options)
    assert relative_residual(matrix, result.x, b) <= 1e-9
    slack = 4 if preconditioner == "amg" else 2  # Each device finds aggregates of its own.
    assert result.iterations == pytest.approx(sk.solve(matrix, b, **options).iterations, 0.1, slack)
    assert replays


@needs_gpu
def test_blocks_and_a_callback(rng):
    blocks = with_blocks(rng, (9, 9), (16, 16)).tocsr()
    matrix, b, seen = (blocks @ blocks.T + sp.eye_array(144)).tobsr((16, 16)), rng.random(144), []
    for callback in None, seen.append:
        options = {"method": "cg", "preconditioner": "jacobi", "callback": callback}
        result = sk.solve(sk.Operator(matrix, "cuda"), b, **options)
        assert relative_residual(matrix, result.x, b) <= 1e-8
    assert len(seen) == result.iterations


@needs_gpu
@pytest.mark.parametrize(
    ("method", "side"), [("cg", 250), ("cg", 400), ("gmres", 70), ("minres", 70)]
)
def test_solves_follow_each_threads_stream(method, side, rng):
    matrix = (laplacian(side, side) + sp.eye_array(side**2) / 50).tocsr()
    solver = sk.Solver(sk.Operator(matrix, "cuda"), method=method, preconditioner="jacobi")
    source = tensor(rng, side**2, torch.float64)
    expected = solver.solve(source).x

    def solve_behind_a_delay(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            b = torch.zeros_like(source)
            torch.cuda._sleep(20_000_000)
            return torch.equal(solver.solve(b.copy_(source)).x, expected)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(solve_behind_a_delay, range(9)))


@needs_gpu
@every_method
def test_repeated_solves_take_no_more_memory(method, rng):
    op, b = sk.Operator(laplacian(40, 40), "cuda"), rng.random(1600)
    solver, reserved = sk.Solver(op, method=method, preconditioner=None), []
    for _ in range(12):
        solver.solve(b)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2]
