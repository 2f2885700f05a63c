"""The supernodal solver against dense linear algebra, so mostly on small matrices."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import structural_rank

import sparsekit as sk
from sparsekit.solvers._arguments import as_system
from sparsekit.solvers._direct import analyse, choice, estimate, superlu
from sparsekit.solvers._direct.matching import assign, can_fill_diagonal
from sparsekit.solvers._direct.supernodal import ordering, solver, tree
from sparsekit.solvers._direct.supernodal.pivots import WeakRows
from sparsekit.solvers._direct.supernodal.solver import SupernodalAnalysis
from tests.helpers import draw, laplacian, neumann, relative_residual


@pytest.fixture
def no_superlu(monkeypatch):
    monkeypatch.setattr(choice, "_SMALL_ROWS", 0)
    monkeypatch.setattr(superlu, "splu", None)


def canonical(A):
    return as_system("A", sp.csr_array(A)).entries()


def factored(A):
    A = canonical(A)
    return SupernodalAnalysis(A).factor(A)


def scattered(rng, rows, columns, per_row, dtype):
    A = sp.random_array((rows, columns), density=min(per_row / columns, 1), rng=rng, format="csr")
    return A._with_data(draw(rng, A.nnz, dtype))


def incidence(side):
    """Of a grid's arcs on its nodes, less one node."""
    step, same = (
        sp.eye_array(side - 1, side, k=1) - sp.eye_array(side - 1, side),
        sp.eye_array(side),
    )
    return sp.vstack([sp.kron(step, same), sp.kron(same, step)]).T.tocsr()[1:]


def definite(rng, dtype):
    B = scattered(rng, 300, 300, 4, dtype)
    return B @ B.T.conj() + sp.diags_array(rng.uniform(1, 2, 300))


def indefinite(rng, dtype):
    B = scattered(rng, 300, 300, 3, dtype) + sp.diags_array(draw(rng, 300))
    return B + B.T.conj()


def symmetric(rng, dtype):
    B = scattered(rng, 300, 300, 3, dtype) + sp.diags_array(draw(rng, 300, dtype))
    return B + B.T


def hollow(rng, dtype):
    """With no diagonal at all, it needs pairs of pivots."""
    B = sp.triu(laplacian(14, 20), 1, format="csr")
    B = B._with_data(draw(rng, B.nnz, dtype))
    return B + B.T.conj()


def saddle(rng, dtype):
    B = sp.eye_array(80, 225) + scattered(rng, 80, 225, 3, dtype)
    return sp.block_array([[None, B], [B.T.conj(), laplacian(15, 15)]])


def general(rng, dtype):
    return scattered(rng, 300, 300, 5, dtype) + sp.diags_array(draw(rng, 300, dtype))


def shuffled(rng, dtype):
    return (scattered(rng, 300, 300, 2, dtype) + 3 * sp.eye_array(300)).tocsr()[
        rng.permutation(300)
    ]


def reordered(rng, dtype):
    """Hermitian only once its rows are back in order."""
    return sp.csr_array(definite(rng, dtype))[rng.permutation(300)]


def dense(rng, dtype):
    return draw(rng, (150, 150), dtype)


def arrow(rng, dtype):
    A = sp.lil_array(sp.diags_array(3 + draw(rng, 400, dtype) / 4))
    A[7], A[:, 7] = draw(rng, 400, dtype), draw(rng, (400, 1), dtype)
    return A


def islands(rng, dtype):
    return sp.block_diag([draw(rng, (k, k), dtype) for k in (1, 2, 7, 8, 9, 63, 64, 65, 1)])


def single(rng, dtype):
    return draw(rng, (1, 1), dtype)


HERMITIAN = definite, indefinite, hollow, saddle
FAMILIES = *HERMITIAN, symmetric, general, shuffled, reordered, dense, arrow, islands, single


@pytest.mark.usefixtures("no_superlu")
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("family", FAMILIES)
def test_factors_solve_as_lapack_does(family, dtype, rng):
    A = sp.csr_array(family(rng, dtype))
    factors, full = factored(A), A.toarray()
    for b in draw(rng, len(full)), draw(rng, (3, len(full)), np.complex128):
        for trans, M in {"N": full, "T": full.T, "H": full.T.conj()}.items():
            x, expected = factors.solve(b, trans), np.linalg.solve(M, b.T).T
            assert_allclose(x, expected, atol=1e-7 * np.abs(expected).max(), rtol=0)
    assert not factors.perturbed


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("family", HERMITIAN)
def test_the_inertia_counts_the_eigenvalues_on_each_side_of_a_shift(family, dtype, rng):
    A = sp.csr_array(family(rng, dtype))
    values = np.linalg.eigvalsh(A.toarray())
    for below in 1, len(values) // 2, len(values) - 30:
        shift = 0.7 * values[below - 1] + 0.3 * values[below]
        S = canonical(A - shift * sp.eye_array(len(values)))
        assert analyse(S, needs_inertia=True).factor(S).inertia == (len(values) - below, below, 0)


def test_only_a_hermitian_matrix_has_an_inertia(rng):
    assert factored(symmetric(rng, np.complex128)).inertia is None
    assert factored(general(rng, np.float64)).inertia is None


@pytest.mark.parametrize("units", [1e-12, 1, 1e12])
@pytest.mark.parametrize("regularisation", [0, 1e-20])
def test_closed_regions_of_a_network_meet_no_zero_pivot(units, regularisation, rng):
    B = incidence(30)
    nodes, arcs = B.shape
    C = -regularisation / units * sp.eye_array(nodes)
    factors = factored(
        sp.block_array([[sp.diags_array(units * rng.uniform(1, 2, arcs)), B.T], [B, C]])
    )
    assert factors.inertia == (arcs, nodes, 0)


@pytest.mark.usefixtures("no_superlu")
@pytest.mark.parametrize("sides", ["rows", "columns", "both"])
def test_units_do_not_matter(sides, rng):
    A, x = laplacian(20, 20) + sp.eye_array(400, k=1) / 2, draw(rng, 400)
    R, C = (
        10 ** rng.uniform(-30, 30, 400) if sides != s else np.ones(400) for s in ("columns", "rows")
    )
    found = sk.solve(sp.diags_array(R) @ A @ sp.diags_array(C), R * (A @ x), method="direct").x
    assert_allclose(C * found, x, atol=1e-6)


def test_the_matching_has_the_largest_product(rng):
    ranks = set()
    for _ in range(40):
        full = 2.0 ** rng.integers(-20, 20, (25, 25)) * (rng.random((25, 25)) < 0.17)
        rows, (R, C) = assign(sp.csr_array(full))
        assert_array_equal(np.sort(rows), np.arange(25))
        ranks.add(rank := structural_rank(sp.csr_array(full)))
        assert np.count_nonzero(full[rows].diagonal()) == rank
        assert can_fill_diagonal(sp.csr_array(full)) == (rank == 25)
        if rank == 25:
            costs = -np.log2(full + 1e-300)
            assert costs[rows].trace() == costs[linear_sum_assignment(costs)].sum()
            scaled = (R[:, None] * full * C)[rows]
            assert scaled.max() == scaled.diagonal().min() == 1
    assert {24, 25} <= ranks


def test_an_entry_with_no_mirror_is_not_lost(rng):
    for place in (3, 90), (90, 3):
        for value in 1e-18, 0.5:
            A = laplacian(10, 10) + sp.coo_array(([value], ([place[0]], [place[1]])), (100, 100))
            factors, b = factored(A), draw(rng, 100)
            assert relative_residual(A, factors.solve(b), b) < 1e-13
            assert (factors.inertia is None) == (value == 0.5)


@pytest.mark.parametrize("method", ["minimum_degree", "metis"])
def test_the_size_of_the_factor_is_that_of_a_dense_cholesky(method, rng):
    if method == "metis":
        pytest.importorskip("pymetis")
    A = canonical(sp.kron(laplacian(7, 6, 5), np.eye(2) + 0.3, "csr"))
    A = A._with_data(-rng.uniform(1, 2, A.nnz))  # So that nothing cancels.
    A = canonical(A + A.T + 70 * sp.eye_array(420))
    order = getattr(ordering.Graph(A), method)()
    assert_array_equal(np.sort(order), np.arange(420))
    lengths = np.count_nonzero(np.linalg.cholesky(A.toarray()[order][:, order]), axis=0)
    assert tree.Tree(A, order).size[:2] == ((lengths**2).sum(), lengths.sum())
    assert lengths.sum() < 0.7 * np.count_nonzero(np.linalg.cholesky(A.toarray()))


def test_results_do_not_depend_on_the_threads(rng):
    A, b = laplacian(16, 16, 16) + sp.eye_array(4096, k=1), draw(rng, 4096)
    try:
        sk.set_num_threads(1)
        alone = factored(A).solve(b)
        sk.set_num_threads(5)
        with ThreadPoolExecutor(2) as callers:
            for x in callers.map(lambda _: factored(A).solve(b), range(3)):
                assert_array_equal(x, alone)
    finally:
        sk.set_num_threads(None)
    assert relative_residual(A, alone, b) < 1e-12


def test_work_in_rounds_gives_the_same_factors(monkeypatch, rng):
    A, b = laplacian(12, 12, 12), draw(rng, 1728)
    at_once = factored(A).solve(b)
    monkeypatch.setattr(solver, "_ROUND_SECONDS", 1e-5)
    assert_array_equal(factored(A).solve(b), at_once)


@pytest.mark.usefixtures("no_superlu")
def test_an_update_reuses_the_analysis(monkeypatch, rng):
    A, b = laplacian(20, 20), draw(rng, 400)
    kept = sk.Solver(A, method="direct")
    kept.solve(b)
    monkeypatch.setattr(solver, "Graph", None)
    for values in 2 * A.data, A.data + draw(rng, A.nnz) / 9, A.data + 1j:
        kept.update(A._with_data(values))
        for each in kept, pickle.loads(pickle.dumps(kept)):
            assert relative_residual(A._with_data(values), each.solve(b).x, b) < 1e-12


@pytest.mark.usefixtures("no_superlu")
def test_an_analysis_that_no_longer_suits_is_replaced(rng):
    A = laplacian(900)
    analysis, b = SupernodalAnalysis(A), draw(rng, 900)
    assert analysis.factor(A).analysis is analysis
    other = canonical(laplacian(30, 30))
    factors = analysis.factor(other)
    assert factors.analysis is not analysis
    assert relative_residual(other, factors.solve(b), b) < 1e-12


def test_superlu_takes_over_from_factors_that_cannot_be_refined(monkeypatch, rng):
    A, b = shuffled(rng, np.float64), draw(rng, 300)
    monkeypatch.setattr(solver, "find_weak_rows", lambda _: WeakRows(np.arange(0)))
    factors = factored(A)
    assert factors.analysis is None
    assert relative_residual(A, factors.solve(b), b) < 1e-12


@pytest.mark.parametrize("fault", ["neumann", "empty row", "empty column", "twin rows", "zero"])
def test_a_singular_system_is_solved_only_if_it_is_consistent(fault, monkeypatch, rng):
    monkeypatch.setattr(choice, "_SMALL_ROWS", 0)
    A = (neumann if fault == "neumann" else laplacian)(12, 12).toarray()
    if fault == "empty row":
        A[5] = 0
    elif fault == "empty column":
        A[:, 5] = 0
    elif fault == "twin rows":
        A[5] = A[77]
    elif fault == "zero":
        A[:] = 0
    A = sp.csr_array(A)
    b = A @ draw(rng, 144)
    assert np.linalg.norm(A @ sk.solve(A, b, method="direct").x - b) <= 1e-8 * np.linalg.norm(b)
    assert not sk.solve(A, draw(rng, 144), method="direct", check=False).converged


def test_a_small_matrix_needs_no_kernel_of_ours(monkeypatch, rng):
    monkeypatch.setattr(choice, "SupernodalAnalysis", None)
    order = rng.permutation(3600)
    A, b = canonical(laplacian(60, 60)[order][:, order]), draw(rng, 3600)
    assert relative_residual(A, analyse(A).factor(A).solve(b), b) < 1e-12


def test_metis_is_taken_only_where_it_is_better(monkeypatch):
    pytest.importorskip("pymetis")
    solid, chain = laplacian(17, 17, 17), laplacian(3000)
    without = [SupernodalAnalysis(A).cost.flops for A in (solid, chain)]
    monkeypatch.setattr(solver.cost, "repays_metis", lambda *_: True)
    assert SupernodalAnalysis(solid).cost.flops < without[0]
    assert SupernodalAnalysis(chain).cost.flops == without[1]


def test_the_budget_is_held_against_the_size_of_the_factors():
    A = laplacian(20, 20, 20)
    analysis = analyse(A)
    with pytest.raises(MemoryError, match="max_memory"):
        analysis.factor(A, 0.9 * analysis.cost.bytes)
    stored = analysis.factor(A, analysis.cost.bytes)._values.nbytes
    assert stored < analysis.cost.bytes < 1.5 * stored


@pytest.mark.parametrize("copies", [1, 6])
@pytest.mark.parametrize("sizes", [(30_000,), (200, 200), (2000, 20), (25, 25, 25), (80, 80, 4)])
def test_the_estimate_is_near_the_analysis(sizes, copies):
    A = canonical(sp.block_diag([laplacian(*sizes)] * copies))
    guess, found = estimate(A, symmetric=True), analyse(A).cost
    assert 1 / 3 < guess.bytes / found.bytes < 3
    assert 1 / 3 < guess.factor_seconds / found.factor_seconds < 3


def test_a_network_costs_more_for_its_flops_than_a_mesh(rng):
    weights = np.arange(1, 8001) ** -0.5
    ends = rng.choice(8000, (2, 24_000), p=weights / weights.sum())
    W = sp.csr_array((np.ones(24_000), tuple(ends)), (8000, 8000))
    network = analyse(canonical(sp.csgraph.laplacian(W + W.T) + sp.eye_array(8000))).cost
    mesh = analyse(canonical(laplacian(28, 28, 28))).cost
    assert network.factor_seconds / network.flops > 2 * mesh.factor_seconds / mesh.flops
