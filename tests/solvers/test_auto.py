"""What `"auto"` chooses, and how it moves on."""

import csv

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import scipy.sparse.linalg as sl
from threadpoolctl import threadpool_limits

import sparsekit as sk
from tests.helpers import draw, laplacian, neumann, relative_residual


def tried(result):
    return [(attempt.method, attempt.preconditioner) for attempt in result.attempts]


def solved(A, b=None, **options):
    b = np.ones(A.shape[0]) if b is None else b
    result = sk.solve(A, b, **options)
    assert np.all(relative_residual(A, result.x, b) <= 1e-8)
    assert sum(attempt.iterations for attempt in result.attempts) >= np.max(result.iterations)
    return result


@pytest.mark.parametrize(
    "A", [laplacian(9, 9), laplacian(3, 3000), sp.eye_array(4, format="csr")[::-1]]
)
def test_small_or_narrow_matrices_are_factored(A):
    assert tried(solved(A)) == [("direct", None)]


def test_an_easy_large_system_stops_at_the_cheapest_choice():
    A = laplacian(30, 30, 30)
    assert tried(solved(A)) == [("cg", "jacobi")]
    assert tried(solved(A - 0.3 * sp.triu(A, 1) + 0.3 * sp.tril(A, -1))) == [("bicgstab", "jacobi")]


def test_a_fine_mesh_starts_with_multigrid_unless_its_diagonal_dominates():
    A = laplacian(400, 400)
    assert tried(solved(A)) == [("cg", "amg")]
    assert tried(solved(A + sp.eye_array(160_000))) == [("cg", "jacobi")]


def test_a_slow_start_is_soon_left_and_keeps_its_progress(rng):
    order = rng.permutation(90_000)  # It hides how far the mesh is across.
    result = solved(laplacian(300, 300)[order][:, order], draw(rng, (90_000, 2)))
    first, second = result.attempts
    assert (first.preconditioner, first.outcome) == ("jacobi", "too slow")
    assert first.iterations <= 40
    assert result.history[0][first.iterations] < 0.5
    assert min(first.seconds, second.seconds) > 0
    assert "Tried: cg with jacobi on cpu (it needs no set-up): too slow" in result.message


def test_a_graph_with_no_geometry_stays_with_jacobi(rng):
    W = sp.random_array((40_000, 40_000), density=1e-4, rng=rng)
    A = (sp.csgraph.laplacian(W + W.T) + 1e-3 * sp.eye_array(40_000)).tocsr()
    assert tried(solved(A, draw(rng, 40_000))) == [("cg", "jacobi")]


def test_an_indefinite_matrix_leaves_cg():
    result = solved(laplacian(25, 25, 25) - 0.3 * sp.eye_array(25**3), max_memory=1)
    assert result.attempts[0].outcome == "indefinite"
    assert result.method == "minres"


def test_waves_on_a_surface_are_factored_at_once():
    A = laplacian(150, 150) - (0.3 + 0.01j) * sp.eye_array(22_500)
    assert tried(solved(A)) == [("direct", None)]


@pytest.mark.parametrize("transposed", [False, True])
def test_shuffled_equations_do_not_hide_that_factors_are_cheap(transposed, rng):
    A = laplacian(150, 150)[rng.permutation(22_500)]
    assert tried(solved(A.T.tocsr() if transposed else A)) == [("direct", None)]


def test_a_diagonal_that_is_mostly_empty_gets_no_trial_of_scaling(rng):
    with threadpool_limits(2):
        assert tried(solved(laplacian(26, 26, 26)[rng.permutation(26**3)])) == [("direct", None)]


@pytest.mark.parametrize("case", ["signs of rows", "units of columns", "lone node", "slight shift"])
def test_costly_factors_wait_for_a_trial_of_jacobi(case, rng):
    L, n = laplacian(40, 40, 40), 40**3
    A = {
        "signs of rows": lambda: L * rng.choice([-1, 1], (n, 1)),
        "units of columns": lambda: L * 10 ** rng.uniform(-2, 2, n),
        "lone node": lambda: sp.block_diag([L, sp.csr_array((1, 1))]),
        "slight shift": lambda: L - 0.03 * sp.eye_array(n),
    }[case]().tocsr()
    with threadpool_limits(2):
        assert solved(A, A @ draw(rng, A.shape[0])).method != "direct"


def test_a_saddle_point_system(rng):
    K, B = laplacian(70, 70), sp.eye_array(900, 4900) - sp.eye_array(900, 4900, k=7)
    solved(sp.block_array([[K, B.T], [B, None]]).tocsr(), draw(rng, 5800))


def test_the_memory_budget_rules_out_factors():
    A = laplacian(60, 60)
    assert solved(A).method == "direct"
    assert solved(A, max_memory=0.5).method == "cg"
    with pytest.raises(MemoryError, match=r"max_memory, 0\.5 MB"):
        sk.solve(A, np.ones(3600), method="direct", max_memory=0.5)


@pytest.mark.parametrize("sizes", [(7,), (20, 20), (400, 400)], ids=str)
@pytest.mark.parametrize("factor", [1, 0.1])
def test_singular_systems_are_solved_or_called_inconsistent(sizes, factor, rng):
    A = factor * sp.block_diag([neumann(*sizes), neumann(5)], format="csr")
    b = A @ draw(rng, A.shape[0])
    solved(A, b)
    b[-1] += 1
    b[0] -= 1
    with pytest.raises(sk.ConvergenceError, match="inconsistent") as caught:
        sk.solve(A, b)
    assert caught.value.result.iterations < 2000


@pytest.mark.parametrize("consistent", [True, False])
def test_a_rank_deficient_general_matrix(consistent, rng):
    A = sp.csr_array(draw(rng, (40, 30)) @ draw(rng, (30, 40)))
    if consistent:
        solved(A, A @ draw(rng, 40))
    else:
        result = sk.solve(A, draw(rng, 40), check=False)
        assert result.status in ("stagnated", "breakdown")
        assert result.iterations < 2000


def test_empty_rows_and_a_zero_matrix():
    solved(sp.diags_array([1.0, 0, 2]), np.array([1.0, 0, 1]))
    assert not sk.solve(sp.csr_array((3, 3)), np.ones(3), check=False).converged


def test_a_linear_operator_gets_the_method_that_its_symmetry_allows():
    S = laplacian(20)
    for A, method in (S, "cg"), (S - 1.3 * sp.eye_array(20), "minres"), (sp.triu(S), "gmres"):
        assert solved(sl.aslinearoperator(A)).method == method


def test_a_move_from_a_device_to_the_host_is_reported(rng):
    A = laplacian(12, 12)[rng.permutation(144)]
    result = solved(A, device="neuron-emu", maxiter=3000)
    assert result.attempts[0].device.startswith("neuron-emu")
    assert result.attempts[-1].device == "cpu"
    assert "on cpu" in result.message


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("kind", ["skew-symmetric", "hermitian", "acoustic", "flowsheet"])
def test_the_kinds_of_a_collection_need_no_preconditioner_named(kind, is_named, rng):
    L, eye = laplacian(14, 14), sp.eye_array(196)
    skew = sp.diags_array([-1.0, 1.0], offsets=[-1, 1], shape=L.shape)
    A, method = {
        "skew-symmetric": (skew, "gmres"),
        "hermitian": (L + eye + 0.4j * skew, "cg"),
        "acoustic": (L - (2 + 0.05j) * eye, "gmres"),
        # Equations in no order and in their own units, so with almost no diagonal.
        "flowsheet": (((L + skew) * 10 ** rng.uniform(-4, 4, (196, 1))).tocsr()[::-1], "gmres"),
    }[kind]
    x = draw(rng, 196, A.dtype)
    result = solved(A, A @ x, method=method if is_named else "auto")
    assert np.linalg.norm(result.x - x) <= 1e-6 * np.linalg.norm(x)


def test_collection_matrices_need_no_options(data_dir, rng):
    with (data_dir / "matrices" / "INDEX.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    rows = [r for r in rows if r["solver"] and r["field"] != "pattern" and r["empty_rows"] == "0"]
    assert len(rows) == 21
    for row in rows:
        S = scipy.io.mmread(data_dir / "matrices" / f"{row['name']}.mtx.gz", spmatrix=False).tocsr()
        ones = np.ones(S.shape[0])
        cases = [(b, "auto") for b in (S @ ones, ones, draw(rng, len(ones)))]
        for b, method in [*cases, (S @ ones, row["solver"].partition("(")[0])]:
            result = sk.solve(S, b, method=method)
            level = 4 * np.finfo(float).eps * np.linalg.norm(abs(S) @ abs(result.x) + abs(b))
            bound = 1e-8 * np.linalg.norm(b) if result.converged else level
            assert np.linalg.norm(b - S @ result.x) <= bound, row["name"]
            assert method in ("auto", result.method)
