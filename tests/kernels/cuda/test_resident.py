"""Matrices that are checked, surveyed and judged on the device."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparsekit as sk
from sparsekit._torch import sparse_tensors
from sparsekit.kernels import get_backend
from sparsekit.kernels.cuda.matrix import CudaMatrix
from sparsekit.solvers._arguments import as_system
from sparsekit.solvers._systems.sparse import SparseSystem
from tests.helpers import draw, laplacian, relative_residual, with_blocks, with_row_lengths
from tests.kernels.cuda.oracle import DEVICE, exact, needs_gpu

EASY = (laplacian(32) + 300 * sp.eye_array(32)).tocsr()
JACOBI = {"method": "cg", "preconditioner": "jacobi", "device": "cuda"}


def repeating(rng, dtype=np.float64):
    return with_row_lengths(rng, rng.integers(9, size=32), 32, dtype)


MATRICES = {
    "sorted": lambda rng: EASY,
    "repeats": lambda rng: repeating(rng, np.complex64),
    "csc": lambda rng: repeating(rng).T,
    "coo": lambda rng: repeating(rng).T.tocoo(),
    "integers": lambda rng: EASY.astype(np.int16),
    "small blocks": lambda rng: with_blocks(rng, (16, 8), (2, 4)),
    "large blocks": lambda rng: with_blocks(rng, (4, 2), (8, 16)),
    "empty": lambda rng: sp.csr_array((32, 32)),
}


@pytest.fixture
def no_host(monkeypatch):
    """Examining a matrix on the host fails."""
    monkeypatch.setattr(SparseSystem, "__init__", None)
    monkeypatch.setattr(sk.Operator, "to_scipy", None)


@pytest.mark.parametrize("kind", MATRICES)
def test_the_device_finds_what_the_host_would(kind, rng, no_host):
    A, cuda = MATRICES[kind](rng), get_backend("cuda")
    wide = A._with_data(A.data.astype(np.promote_types(A.dtype, float)))
    system, dense = as_system("A", A, cuda), wide.toarray()
    entries = cuda.algebra.get(system.entries_on(system.home))
    assert entries.has_canonical_format
    np.testing.assert_allclose(entries.toarray(), dense, rtol=1e-14)
    np.testing.assert_allclose(cuda.to_host(system.diagonal), dense.diagonal(), rtol=1e-14)
    sizes = wide._with_data(abs(wide.data)) @ np.ones(32)
    np.testing.assert_allclose(cuda.to_host(system.row_sizes), sizes, rtol=1e-6)
    assert system.is_hermitian() == np.array_equal(dense, dense.T.conj())
    b, x = draw(rng, (2, 1, 32), dense.dtype)
    np.testing.assert_allclose(system.residual(b, x), b - x @ dense.T, rtol=1e-12)


@pytest.mark.parametrize("scale", [1, 1e200])
@pytest.mark.parametrize("as_operator", [False, True])
def test_a_solve_never_examines_the_matrix_on_the_host(as_operator, scale, rng, no_host):
    A, b = scale * EASY, rng.random(32)
    result = sk.solve(sk.Operator(A, "cuda") if as_operator else A, b, device="cuda")
    assert isinstance(result.x, np.ndarray)
    assert result.residual == pytest.approx(relative_residual(A, result.x, b), rel=1e-3)
    assert result.residual <= 1e-8


def test_uneven_rows_and_a_zero_on_the_diagonal(rng, no_host):
    saddle = sp.csr_array([[4e6, 1e6, 1], [1e6, 3e6, 2], [1, 2, 0]])
    uneven = sp.csr_array([[4e8, 1e8, 0], [1, 3, 1], [0, 2e-8, 5e-8]])
    for A in saddle, uneven:
        x = sk.solve(A, A @ np.arange(1.0, 4), device="cuda").x
        np.testing.assert_allclose(x, [1, 2, 3], rtol=1e-5)


@pytest.mark.parametrize(
    ("format", "array", "value", "message"),
    [
        ("csr", "indices", 32, r"indices\[5\] is 32"),
        ("csc", "indices", -1, r"indices\[5\] is -1"),
        ("csr", "indptr", 90, "indptr falls"),
        ("coo", "col", 32, r"coords\[1\]\[5\] is 32"),
        ("bsr", "indices", 16, r"indices\[5\] is 16"),
        ("csr", "data", np.nan, r"A.data\[5\] is nan"),
    ],
)
def test_faults_found_on_the_device_are_named(format, array, value, message):
    A = EASY.tobsr((2, 2)) if format == "bsr" else EASY.asformat(format, copy=True)
    getattr(A, array)[5] = value
    with pytest.raises(ValueError, match=message):
        sk.solve(A, np.ones(32), device="cuda")


def test_a_solver_sets_up_on_the_device_and_notices_edits(rng, monkeypatch):
    A, b = EASY.copy(), rng.random(32)
    monkeypatch.setattr(SparseSystem, "_find_diagonal", None)
    solver = sk.Solver(A, **JACOBI)
    solver.solve(b)
    A.data *= 1.001
    assert relative_residual(A, solver.solve(b).x, b) <= 1e-8
    monkeypatch.setattr(get_backend("cuda").algebra, "admit", None)
    solver.update(3 * A.data)
    assert relative_residual(3 * A, pickle.loads(pickle.dumps(solver)).solve(b).x, b) <= 1e-8


def test_an_operators_solver_takes_new_values_and_tells_patterns_apart(rng):
    op, b = sk.Operator(EASY, "cuda"), rng.random(32)
    solver = sk.Solver(op, **JACOBI)
    solver.update(2 * EASY.data)
    assert relative_residual(2 * EASY, solver.solve(b).x, b) <= 1e-8
    first, same, other = (
        as_system("A", sk.Operator(A, "cuda")).fingerprint() for A in (EASY, -EASY, EASY[::-1])
    )
    assert first == same != other


def test_a_preconditioner_made_on_the_device_serves_the_host(rng):
    M, x = sk.solvers.Jacobi(sk.Operator(EASY, "cuda")), rng.random(32)
    np.testing.assert_allclose(M @ x, x / 302)


@pytest.fixture
def stays(monkeypatch):
    """Reading a tensor or a packed matrix on the host fails. CPU tensors may pass for CUDA."""
    monkeypatch.setattr(sparse_tensors, "get_backend", lambda _: get_backend("cuda"))
    monkeypatch.setattr(sparse_tensors.Parts, "to_scipy", None)
    monkeypatch.setattr(CudaMatrix, "unpack", None)


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr"])
def test_a_sparse_tensor_stays_on_the_device(format, rng, stays):
    A = (EASY + 1j * sp.eye_array(32, k=3)).tocsr()
    A = A.tobsr((2, 2)) if format == "bsr" else A.asformat(format)
    T, x = sk.from_scipy(A).to_torch().to(DEVICE), draw(rng, 32, np.complex128)
    op, doubled = sk.operator(T), 2 * T.values()
    T.values().zero_()
    np.testing.assert_allclose(op @ x, A @ x, rtol=1e-13)
    np.testing.assert_array_equal(op.diagonal(), A.diagonal())
    if format != "bsr":
        np.testing.assert_allclose(op.H @ x, A.T.conj() @ x, rtol=1e-13)
        np.testing.assert_allclose(op.with_values(doubled).T @ x, 2 * A.T @ x, rtol=1e-13)
    solution = sk.solve(op.with_values(doubled), x, method="bicgstab").x
    assert relative_residual(2 * A, solution, x) <= 1e-8


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize(
    ("indptr", "indices", "message"),
    [([0, 1, 2], [0, 2], r"indices\[1\] is 2"), ([0, 2], [0, 1], "indptr has 2 entries")],
)
def test_a_faulty_tensor_is_refused(indptr, indices, message, stays):
    T = torch.sparse_csr_tensor(
        indptr, indices, [1.0, 1.0], (2, 2), device=DEVICE, check_invariants=False
    )
    with pytest.raises(ValueError, match=message):
        sk.operator(T)


@needs_gpu
@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_a_cupy_matrix_stays_on_the_device(format, rng, stays):
    cupy, sparse = pytest.importorskip("cupy"), pytest.importorskip("cupyx.scipy.sparse")
    A, b = sp.csr_matrix(EASY + sp.eye_array(32, k=3)), rng.random(32)
    S = sparse.csr_matrix(A).asformat(format)
    x = sk.solve(S, cupy.asarray(b)).x
    assert relative_residual(A, x.get(), b) <= 1e-8
    np.testing.assert_allclose(sk.spmv(S, x).get(), b, rtol=1e-5)
    np.testing.assert_allclose(exact(sk.operator(S).T @ torch.from_dlpack(x)), A.T @ x.get())


@needs_gpu
@pytest.mark.parametrize("dtype", [np.int32, np.complex128])
def test_large_arrays_cross_in_chunks(dtype, rng):
    cuda, array = get_backend("cuda"), rng.integers(1 << 30, size=(3, 2_500_001)).astype(dtype)
    tensor = cuda.to_device(array)
    assert torch.equal(tensor.cpu(), torch.from_numpy(array))
    np.testing.assert_array_equal(cuda.to_host(tensor.T), array.T)
    np.testing.assert_array_equal(cuda.to_host(tensor[:, ::2]), array[:, ::2])
