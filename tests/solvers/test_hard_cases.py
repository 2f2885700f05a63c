"""Systems on which a small residual, or the usual advice, would mislead."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sl
import skfem
from numpy.testing import assert_allclose
from scipy.sparse.csgraph import structural_rank
from skfem.models.general import divergence
from skfem.models.poisson import vector_laplace

import sparsekit as sk
from sparsekit.solvers._direct import superlu
from tests.helpers import draw, laplacian, neumann, relative_residual


def test_enclosed_stokes_flow_whose_factors_have_tiny_pivots(rng):
    element = skfem.ElementVector(skfem.ElementTriP2())
    velocity = skfem.Basis(skfem.MeshTri().refined(4), element, intorder=3)
    pressure = velocity.with_element(skfem.ElementTriP1())
    B = divergence.assemble(velocity, pressure)
    K = sp.bmat([[vector_laplace.assemble(velocity), -B.T], [-B, None]], "csr")
    force = np.concatenate([rng.random(velocity.N), np.zeros(pressure.N)])
    A, b = skfem.condense(K, force, D=velocity.get_dofs().all(), expand=False)
    for method in "auto", "direct":
        assert relative_residual(A, sk.solve(A, b, method=method).x, b) <= 1e-8


def test_a_small_shift_in_single_precision_is_not_singular_in_double(rng):
    A = (neumann(60, 60) + 1e-6 * sp.eye_array(3600)).astype(np.float32)
    b = rng.random(3600)
    assert relative_residual(A, sk.solve(A, b, method="gmres").x, b) <= 1e-8


@pytest.mark.parametrize("method", ["cg", "minres", "bicgstab", "gmres"])
def test_a_named_method_gives_up_early_on_an_inconsistent_system(method, rng):
    result = sk.solve(
        neumann(70, 70), rng.random(4900), method=method, preconditioner=None, check=False
    )
    assert "inconsistent" in result.message
    assert "stronger preconditioner" not in result.message
    assert result.iterations < 5000


def test_an_inconsistent_column_is_dropped_while_the_others_go_on(rng):
    A = neumann(70, 70)
    B = np.column_stack([A @ np.linspace(0, 1, 4900) ** 2, rng.random(4900)])
    result = sk.solve(A, B, check=False)
    assert result.converged.tolist() == [True, False]
    assert result.iterations[1] < 100
    assert "inconsistent" in result.message


@pytest.mark.parametrize(
    ("A", "options", "words"),
    [
        ([[2.0, 1, 0], [0, 0, 0], [0, 1, 3]], {}, "row of zeros.*at least 5.8e-01"),
        ([[1.0, 2], [2, 4]], {}, "A is singular, or too near it for float64"),
        (sp.triu(laplacian(20, 20)), {"method": "cg"}, "A is not Hermitian"),
    ],
)
def test_a_known_cause_is_named(A, options, words):
    A = sp.csr_array(A)
    with pytest.raises(sk.ConvergenceError, match=words):
        sk.solve(A, np.ones(A.shape[0]), **options)


def test_threads_that_share_a_solver_share_its_set_up(monkeypatch, rng):
    calls = []

    def slow_splu(*arguments, **options):
        calls.append(1)
        time.sleep(0.1)
        return sl.splu(*arguments, **options)

    monkeypatch.setattr(superlu, "splu", slow_splu)
    solver = sk.Solver(laplacian(20, 20))
    with ThreadPoolExecutor(4) as threads:
        assert all(result.converged for result in threads.map(solver.solve, draw(rng, (4, 400))))
    assert len(calls) == 1


def test_an_update_is_held_to_the_memory_budget():
    solver = sk.Solver(laplacian(3600), method="direct", max_memory=0.5)
    solver.solve(np.ones(3600))
    solver.update(laplacian(60, 60))
    with pytest.raises(MemoryError, match="max_memory"):
        solver.solve(np.ones(3600))


def test_an_update_that_loses_symmetry_leaves_cg():
    A, b = laplacian(20, 20, 20), np.ones(8000)
    solver = sk.Solver(A)
    assert solver.solve(b).method == "cg"
    solver.update(A - 0.3 * sp.triu(A, 1) + 0.3 * sp.tril(A, -1))
    assert solver.solve(b).attempts[0].method == "bicgstab"


def test_a_layout_packed_after_pruning_is_not_reused():
    S, b = laplacian(40, 40), np.ones(1600)
    A = S.copy()
    A.data[1] = 0
    solver = sk.Solver(A, method="bicgstab", preconditioner=None)
    A.eliminate_zeros()
    solver.solve(b)
    solver.update(S)
    assert relative_residual(S, solver.solve(b).x, b) <= 1e-8


def test_shuffled_rows_are_matched_back_onto_the_diagonal(rng):
    # SciPy's matching alone is very slow on this.
    A, order, x = laplacian(100, 100), rng.permutation(10_000), rng.random(10_000)
    assert_allclose(sk.solvers.ThresholdILU(A[order]) @ x[order], sk.solvers.ThresholdILU(A) @ x)


def test_a_graph_with_a_hub_is_known_to_be_singular(rng):
    n = 20_000
    edges = sp.coo_array((np.full(n - 1, 0.1), (np.zeros(n - 1, int), np.arange(1, n))), (n, n))
    weights = (edges + edges.T).tocsr()
    A = sp.diags_array(weights.sum(1)) - weights
    assert "inconsistent" in sk.solve(A, rng.random(n), method="cg", check=False).message


@pytest.mark.parametrize("options", [{}, {"preconditioner": "ilu"}])
@pytest.mark.parametrize("fault", ["empty column", "three rows in two columns"])
def test_superlu_never_meets_a_pattern_that_is_singular(options, fault, monkeypatch):
    def guarded(factor):
        def call(matrix, *arguments, **keywords):
            ranks.append(structural_rank(matrix))
            return factor(matrix, *arguments, **keywords)

        return call

    ranks, A = [], laplacian(6, 6).toarray()
    monkeypatch.setattr(superlu, "splu", guarded(sl.splu))
    monkeypatch.setattr(superlu, "spilu", guarded(sl.spilu))
    if fault == "empty column":
        A[:, 7] = 0
    else:
        A[:3] = 0
        A[:3, :2] = [[1, 2], [3, 4], [5, 6]]
    b = A @ np.ones(36)
    assert relative_residual(A, sk.solve(sp.csr_array(A), b, **options).x, b) <= 1e-8
    assert set(ranks) == {36}


def with_repeated_rows(seed, n=150):
    """Singular, and mostly with a defective eigenvalue 0."""
    rng = np.random.default_rng(seed)
    A = (sp.random_array((n, n), density=2 / n, rng=rng) != 0) + sp.eye_array(n)
    rows = np.arange(n)
    rows[rng.integers(n, size=n // 8)] = rng.integers(n, size=n // 8)
    return A.tocsr()[rows]


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_consistent_system_is_solved_where_a_shift_blows_up(dtype, rng):
    strictly_upper = sp.triu(laplacian(12, 12), 1, "csr")
    for A in strictly_upper, *map(with_repeated_rows, range(12)):
        A = A * draw(rng, (), dtype).item()
        b = A @ draw(rng, A.shape[0], dtype)
        assert relative_residual(A, sk.solve(A, b).x, b) <= 1e-8


def test_repeated_rows_that_disagree_never_pass_for_the_precision_limit(rng):
    for seed in range(12):
        A = with_repeated_rows(seed).astype(np.float32)
        with pytest.raises(sk.ConvergenceError):
            sk.solve(A, rng.random(150, np.float32), maxiter=300)


def test_minres_gets_its_time_before_incomplete_factors_are_tried(rng):
    A = laplacian(28, 28, 28) - 1.5 * sp.eye_array(28**3)
    result = sk.solve(A, rng.random(28**3), max_memory=30)
    assert {attempt.method for attempt in result.attempts} == {"cg", "minres"}
