"""Systems whose residual is small long before `x` is right, and those where that doubt is idle."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import scipy.sparse.linalg as sl
from numpy.testing import assert_allclose

import sparsekit as sk
from benchmarks.engineering import stokes3d
from tests.helpers import DEVICES, laplacian, neumann, relative_residual

JACOBI = {"method": "cg", "preconditioner": "jacobi"}


def error(x, exact):
    return np.linalg.norm(x - exact) / np.linalg.norm(exact)


def penalised(penalty=1e30, dtype=np.float64, side=60):
    fixed = np.arange(side**2) < side
    A = (laplacian(side, side) + sp.diags_array(penalty * fixed)).tocsr()
    b = penalty * fixed * np.linspace(1, 2, side**2) + 1e-2
    return A.astype(dtype), b.astype(dtype), sl.spsolve(A, b)


def sealed_chamber(contrast=1e9, cells=60, width=40):
    """Heads of 1 and 0 at the ends of a channel, whose middle lies between two tight walls."""
    resistances = np.ones(cells + 1)
    resistances[10:18] = resistances[40:44] = contrast
    drops = sp.eye_array(cells + 1, cells) - sp.eye_array(cells + 1, cells, k=-1)
    along = drops.T @ sp.diags_array(1 / resistances) @ drops
    across = sp.diags_array(1 / np.maximum(resistances[1:], resistances[:-1]))
    A = sp.kron(along, sp.eye_array(width)) + sp.kron(across, neumann(width))
    heads = 1 - resistances.cumsum()[:-1] / resistances.sum()
    return A.tocsr(), 1.0 * (np.arange(cells * width) < width), heads.repeat(width)


def stiff_constraints(side=40, stiffness=7e10):
    """Aluminium with every 97th node moved by 2 mm, through Lagrange multipliers."""
    K, C = laplacian(side, side), sp.eye_array(side**2, format="csr")[::97]
    load, moved = np.full(side**2, 1e5), np.full(C.shape[0], 2e-3)
    exact = sl.spsolve(
        sp.block_array([[K, C.T], [C, None]]).tocsc(), np.r_[load / stiffness, moved]
    )
    exact[side**2 :] *= stiffness
    return sp.block_array([[stiffness * K, C.T], [C, None]]).tocsr(), np.r_[load, moved], exact


HIDDEN = pytest.mark.parametrize("system", [penalised, sealed_chamber, stiff_constraints])


@HIDDEN
@pytest.mark.parametrize(
    "options",
    [{}, {"max_memory": 0}, {"method": "minres"}, {"rtol": 1e-6, "max_memory": 0}],
    ids=str,
)
def test_rows_that_the_residual_hides_are_solved(system, options):
    A, b, exact = system()
    assert error(sk.solve(A, b, **options).x, exact) < 100 * options.get("rtol", 1e-7)


@HIDDEN
def test_a_streamed_matrix_gets_the_same_care(system, tmp_path):
    A, b, exact = system()
    sk.save(tmp_path / "A.h5", A)
    with sk.open(tmp_path / "A.h5") as F:
        assert error(sk.solve(F, b).x, exact) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
def test_every_device_gets_the_same_care(device):
    A, b, exact = penalised(2.0**50, side=4)
    op = sk.Operator(A, device) if device == "cuda" else A
    assert error(sk.solve(op, b, device=device, **JACOBI).x, exact) < 1e-6


@pytest.mark.parametrize("penalty", [1e10, 1e30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"method": "gmres"}, JACOBI])
def test_the_steps_for_hidden_rows_are_counted_and_shown(penalty, dtype, options):
    A, b, exact = penalised(penalty, dtype)
    B, seen = np.column_stack([b, 0 * b]), []
    result = sk.solve(A, B, callback=seen.append, **options)
    assert_allclose(result.x[:, 0], exact, rtol=5e-3)
    assert result.converged.all()
    assert result.iterations[0] == len(seen) == sum(a.iterations for a in result.attempts)
    assert_allclose(seen[-1], result.x, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"atol": 1e-300}, {"rtol": 0, "atol": 1e20}], ids=str)
def test_hidden_rows_that_stay_unsolved_raise(options):
    A, b, _ = penalised()
    with pytest.raises(sk.ConvergenceError, match=r"iteration_limit.*may be far off") as caught:
        sk.solve(A, b, maxiter=3, **JACOBI, **options)
    assert caught.value.result.residual < 1e-8


def test_an_inexact_solve_stops_on_its_residual():
    A, b, _ = sealed_chamber()
    steps = []
    sl.cg(A, b, rtol=1e-3, M=sp.diags_array(1 / A.diagonal()), callback=steps.append)
    for options in {"rtol": 1e-3}, {"atol": 1e-3 * np.linalg.norm(b)}:
        assert sk.solve(A, b, **JACOBI, **options).iterations == len(steps)


def test_scipys_signatures_ask_for_a_small_residual_alone():
    A, b, _ = penalised()
    steps, M = [], sk.solvers.Jacobi(A)
    assert sk.solvers.cg(A, b, rtol=1e-8, M=M, callback=steps.append)[1] == 0
    assert len(steps) == 1


@pytest.mark.parametrize("shift", [0, 0.01])
@pytest.mark.parametrize("size", [1e-7, 1e-20])
def test_a_small_field_beside_a_large_one_is_solved(shift, size):
    K, eye = laplacian(50, 50), sp.eye_array(2500)
    A, exact = sp.block_diag([K + 2 * eye, K + shift * eye]).tocsr(), np.repeat([1, size], 2500)
    assert_allclose(sk.solve(A, A @ exact, **JACOBI).x, exact, rtol=1e-4)


@pytest.mark.parametrize("name", ["nos7", "s3rmt3m3"])
def test_a_small_backward_error_is_not_enough_if_ill_conditioned(name, data_dir):
    A = scipy.io.mmread(data_dir / "matrices" / f"{name}.mtx.gz", spmatrix=False).tocsr()
    exact = np.random.default_rng(0).standard_normal((A.shape[0], 2))
    assert error(sk.solve(A, A @ exact, preconditioner="ic").x, exact) < 1e-4


@pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres"])
@pytest.mark.parametrize("contrast", [1e8, 1e9, 1e11])
def test_a_weakly_coupled_region_is_solved_about_as_well_as_by_factors(method, contrast):
    A, b, exact = sealed_chamber(contrast, width=8)
    assert error(sk.solve(A, b, method=method).x, exact) < 3e-14 * contrast


def conductors(contrast, side=20):
    """Flow from one edge to the other, past two blocks that conduct far better than the rest."""
    k, cells = np.ones((side, side)), np.arange(side**2)
    k[3:8, 2:9] = k[11:17, 9:14] = contrast
    i, j = sp.triu(laplacian(side, side), 1).nonzero()
    G = sp.coo_array((2 / (1 / k.flat[i] + 1 / k.flat[j]), (i, j)), (side**2, side**2))
    held = (cells < side) | (cells >= side**2 - side)
    return (sp.diags_array((G + G.T).sum(1) + held) - G - G.T).tocsr(), 1.0 * (cells < side)


@pytest.mark.parametrize(("method", "contrast"), [("minres", 1e8), ("gmres", 1e9), ("gmres", 1e10)])
def test_good_conductors_are_solved_although_a_run_may_raise_the_residual(method, contrast):
    A, b = conductors(contrast)
    assert error(sk.solve(A, b, method=method).x, sl.spsolve(A, b)) < 1e-4


def test_incomplete_factors_do_not_hide_the_level_of_a_good_conductor(rng):
    A, exact = conductors(1e7)[0], rng.standard_normal(400)
    by_residual = sl.cg(A, A @ exact, rtol=1e-8, M=sk.solvers.IncompleteCholesky(A))[0]
    assert error(by_residual, exact) > 1e-2
    assert error(sk.solve(A, A @ exact, preconditioner="ic").x, exact) < 1e-6


@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
@pytest.mark.parametrize(("contrast", "status"), [(1e5, "converged"), (1e9, "precision_limit")])
def test_rows_that_cancel_can_put_the_tolerance_out_of_reach(preconditioner, contrast, status):
    A, ones = conductors(contrast)[0], np.ones(400)
    result = sk.solve(A, A @ ones, method="cg", preconditioner=preconditioner)
    assert result.status == status
    assert (relative_residual(A, result.x, A @ ones) <= 1e-8) == result.converged
    assert error(result.x, ones) < 1e-4


def test_iterates_that_still_move_are_not_taken_for_the_answer():
    """The rows of a beam are all alike, so nothing else betrays its condition number."""
    A, exact = laplacian(150) @ laplacian(150), np.random.default_rng(0).standard_normal(150)
    assert error(sk.solve(A, A @ exact, method="cg", preconditioner=None).x, exact) < 1e-4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_pulse_spreads_through_an_operator_at_no_great_cost(dtype):
    A, bell = sp.eye_array(3600) + 0.5 * laplacian(60, 60), np.exp(-((np.arange(60) - 25) ** 2) / 9)
    solver, factors = sk.Solver(sl.aslinearoperator(A.astype(dtype))), sl.splu(A.tocsc())
    u = exact = np.outer(bell, bell).ravel().astype(dtype)
    for _ in range(15):
        result, exact = solver.solve(u, x0=u), factors.solve(exact)
        u = result.x
        assert result.iterations < 3 * np.finfo(dtype).precision
    assert error(u, exact) < 1e-4


@pytest.mark.parametrize("method", ["auto", "gmres"])
@pytest.mark.parametrize(("dtype", "penalty"), [(np.float32, 1e20), (np.float64, 1e30)])
def test_an_operator_with_a_penalty_is_scaled_by_its_products(dtype, penalty, method):
    held, b = penalty * (np.arange(1600) < 40), np.eye(1, 1600, 820, dtype)[0]
    A = (5 * laplacian(40, 40) + sp.diags_array(1 + held)).tocsr()
    result = sk.solve(sl.aslinearoperator(A.astype(dtype)), b, method=method)
    assert error(result.x, sl.spsolve(A, b)) < 1e-5


@pytest.mark.parametrize("load", ["ones", "random", "edge", "point"])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_well_posed_problem_takes_no_more_steps_than_scipys(load, shift, rng):
    A, steps = laplacian(90, 90) + shift * sp.eye_array(8100), []
    b = {
        "ones": np.ones(8100),
        "random": rng.standard_normal(8100),
        "edge": 1.0 * (np.arange(8100) < 90),
        "point": np.eye(1, 8100, 4000)[0],
    }[load]
    sl.cg(A, b, rtol=1e-8, callback=steps.append)
    assert sk.solve(A, b, **JACOBI).iterations == pytest.approx(len(steps), abs=1)


@pytest.mark.parametrize("wrap", [sp.csr_array, sl.aslinearoperator])
def test_an_answer_that_decays_to_nothing_comes_with_an_estimate(wrap):
    A, b = (laplacian(80, 80) + sp.eye_array(6400)).tocsr(), np.eye(1, 6400, 3240)[0]
    result = sk.solve(wrap(A), np.column_stack([b, np.ones(6400)]), method="cg")
    assert error(result.x[:, 0], sl.spsolve(A, b)) <= result.error[0] <= 1e-4
    assert result.error[1] is None


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.float64])
@pytest.mark.parametrize("unit", [1, 1e9])
@pytest.mark.parametrize("method", ["auto", "direct"])
def test_an_answer_may_decay_until_it_underflows(dtype, unit, method):
    A, b = unit * (sp.eye_array(900) + 0.01 * laplacian(900)), unit * np.eye(1, 900, 450)[0]
    exact = sl.spsolve(A.tocsc(), b)
    assert exact[0] == 0
    result = sk.solve(A.astype(dtype), b.astype(dtype), method=method)
    assert error(result.x, exact) < 10 * np.finfo(dtype).eps
    assert result.iterations == 1


@pytest.mark.parametrize("wrap", [sp.csr_array, sl.aslinearoperator])
def test_a_plume_whose_upstream_side_underflows_is_solved(wrap):
    upwind = sp.eye_array(30) - sp.eye_array(30, k=-1)
    A, b = (sp.kronsum(upwind, upwind) + 0.01 * laplacian(30, 30)).tocsr(), np.eye(1, 900, 465)[0]
    assert error(sk.solve(wrap(A.astype("f")), b.astype("f")).x, sl.spsolve(A, b)) < 1e-4


@pytest.mark.parametrize("method", ["auto", "gmres", "bicgstab"])
def test_a_singular_system_whose_solution_decays_is_solved(method):
    line = sp.diags_array([1.0, 3.0], offsets=[-1, 1], shape=(50, 50))
    rates, b = sp.kronsum(line, line), np.eye(2500)[0] - np.eye(2500)[51]
    A = rates - sp.diags_array(rates.sum(0))
    assert relative_residual(A, sk.solve(A, b, method=method).x, b) <= 1e-8


def test_equations_in_other_units_take_the_same_steps(rng):
    A, b = laplacian(20, 20, 20), rng.random(8000)
    A, units = (
        A + 0.2 * (sp.triu(A, 1) - sp.tril(A, -1)),
        sp.diags_array(10 ** rng.uniform(-6, 6, 8000)),
    )
    plain, scaled = sk.solve(A, b), sk.solve(units @ A, units @ b)
    assert len(scaled.attempts) == 1
    assert scaled.iterations <= 1.2 * plain.iterations
    assert error(scaled.x, plain.x) < 1e-7


@pytest.mark.parametrize("penalty", [0.0, 1e20])
def test_steps_in_time_move_a_field_by_less_than_the_tolerance(penalty):
    held = penalty * (np.arange(900) == 0)
    A = sp.eye_array(900) + 0.5 * neumann(30, 30) + sp.diags_array(held)
    solver, factors = sk.Solver(A.astype("f"), **JACOBI), sl.splu(A.tocsc())
    source = 0.05 * np.eye(900)[465] + 500 * held
    u = exact = np.full(900, 500.0)
    for _ in range(100):
        u, exact = solver.solve((u + source).astype("f"), x0=u).x, factors.solve(exact + source)
    assert u[465] - 500 == pytest.approx(exact[465] - 500, rel=0.1)


def test_a_first_guess_stands_at_the_rounding_level_or_under_a_given_tolerance(rng):
    A, b = laplacian(30, 30), rng.random(900)
    rough = sk.solve(A, b, **JACOBI)
    assert sk.solve(A, b, x0=rough.x, **JACOBI).residual < 2e-3 * rough.residual
    assert sk.solve(A, b, x0=rough.x, rtol=1e-8, **JACOBI).iterations == 0
    assert sk.solve(A, b, x0=sl.spsolve(A, b), **JACOBI).iterations == 0


@pytest.mark.parametrize("options", [{}, JACOBI])
def test_a_first_guess_that_cannot_be_bettered_still_converges(options, rng):
    A = neumann(30, 30)
    x = rng.random(900)
    b = A @ x + 1e-10
    assert relative_residual(A, sk.solve(A, b, x0=x, **options).x, b) <= 1e-8


@pytest.mark.parametrize("method", ["cg", "minres", "gmres", "bicgstab"])
def test_a_good_first_guess_outlives_a_failed_search_for_a_better(method, rng):
    for _ in range(5):
        scales = 2.0 ** rng.integers(-20, 21, 196)
        A, x = sp.diags_array(scales) @ laplacian(14, 14), 1 + rng.random(196)
        A, x = (A @ sp.diags_array(scales)).tocsr(), x / scales
        x0 = x * (1 + 1e-10 * rng.random(196))
        result = sk.solve(A, A @ x, x0=x0, method=method, preconditioner=None, maxiter=30)
        assert error(result.x, x) < 1e-6


@pytest.mark.parametrize("method", ["cg", "minres", "bicgstab"])
def test_a_first_guess_does_not_lead_past_what_a_rounded_singular_system_allows(method, rng):
    b = np.eye(400)[0] - np.eye(400)[-1]
    for off in np.geomspace(3e-6, 1e-3, 12):
        G = sp.triu(laplacian(20, 20), 1, "csr")
        G.data = 1 + 0.01 * rng.random(G.nnz)
        A = sp.diags_array((G + G.T).sum(1)) - G - G.T
        exact = np.r_[sl.spsolve(A.tocsc()[:-1, :-1], b[:-1]), 0]
        exact -= exact.mean()
        x0 = ((1 + off) * exact).astype("f")
        x = sk.solve(A.astype("f"), b.astype("f"), x0=x0, method=method, preconditioner=None).x
        assert error(x - x.mean(), exact) < 1e-4


def test_refinement_ends_once_x_is_at_rest():
    """A pinned pressure makes it ill-conditioned, and rows in the corners never reach rounding."""
    A, b = stokes3d(12)
    result = sk.solve(A, b, method="minres", preconditioner="saddle_point")
    assert error(result.x, sk.solve(A, b, method="direct").x) < 1e-8
