"""A `Solver` keeps its set-up, and takes new values."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparsekit as sk
from sparsekit.solvers._direct import superlu
from tests.helpers import draw, laplacian, relative_residual

S, B = laplacian(40, 40), np.ones(1600)
STIFFER = (3 * S + sp.eye_array(1600)).tocsr()


@pytest.mark.parametrize("preconditioner", ["auto", None, *sk.solvers.PRECONDITIONERS[1:]])
@pytest.mark.parametrize("given", ["matrix", "values", "in place", "operator", "other pattern"])
def test_an_updated_solver_does_as_well_as_a_new_one(preconditioner, given):
    A = sk.from_scipy(S, copy=True)
    solver = sk.Solver(A.to("cpu") if given == "operator" else A, preconditioner=preconditioner)
    solver.solve(B)
    new = STIFFER
    if given == "in place":
        A.data[:] = new.data
    elif given == "other pattern":
        new = (new + 0.01 * (sp.eye_array(1600, k=2) + sp.eye_array(1600, k=-2))).tocsr()
        A.data, A.indices, A.indptr = new.data, new.indices, new.indptr
    solver.update({"matrix": new, "values": new.data, "operator": new.data}.get(given, A))
    result = solver.solve(B)
    assert relative_residual(new, result.x, B) <= 1e-8
    assert result.iterations <= sk.solve(new, B, preconditioner=preconditioner).iterations + 1


def test_factors_are_made_once_and_can_be_kept(monkeypatch, rng):
    solver = sk.Solver(S, method="direct")
    solver.solve(B)
    monkeypatch.setattr(superlu, "splu", None)
    assert solver.solve(draw(rng, 1600)).iterations == 1
    solver.update(S + 1e-3 * sp.eye_array(1600), keep_preconditioner=True)
    assert 1 < solver.solve(B).iterations < 10


def test_new_values_are_not_inspected_or_aggregated_again(monkeypatch):
    solver = sk.Solver(S, preconditioner="amg")
    solver.solve(B)
    backend, shapes = sk.kernels.get_backend("cpu"), []
    pack = backend.pack
    monkeypatch.setattr(backend, "pack", lambda A, *rest: shapes.append(A.shape) or pack(A, *rest))
    monkeypatch.setattr(backend.algebra.aggregator, "aggregate", None)
    solver.update(STIFFER.data)
    assert relative_residual(STIFFER, solver.solve(B).x, B) <= 1e-8
    assert not shapes


@pytest.mark.parametrize("node", [[[1.0]], [[2.0, 1.0], [1.0, 2.0]]], ids=["scalar", "blocks"])
@pytest.mark.parametrize("share", [1, 0.5])
def test_rows_that_are_no_longer_dominant_get_coarse_levels(node, share, rng):
    masses = sp.diags_array(1e4 * (np.arange(1600) < share * 1600))
    before, after = (sp.kron(A, node, "csr") for A in (S + masses, S))
    solver, b = sk.Solver(before, preconditioner="amg"), draw(rng, after.shape[0])
    solver.solve(b)
    solver.update(after)
    assert solver.solve(b).iterations == sk.solve(after, b, preconditioner="amg").iterations


def test_auto_starts_with_what_last_succeeded(rng):
    order = rng.permutation(90_000)
    solver = sk.Solver(laplacian(300, 300)[order][:, order])
    first, second = (solver.solve(draw(rng, 90_000)) for _ in range(2))
    assert len(first.attempts) == 2
    assert len(second.attempts) == 1


def test_a_solver_moves_to_the_set_up_that_repeated_solves_pay_for(rng):
    A = laplacian(200, 200) + 0.1 * sp.eye_array(40_000)
    solver = sk.Solver(A)
    methods = [solver.solve(draw(rng, 40_000)).method for _ in range(40)]
    assert methods[0] == "cg"
    assert methods[-1] == "direct"
    assert methods == sorted(methods)


def test_a_kept_preconditioner_that_no_longer_serves_is_made_anew(rng):
    solver = sk.Solver(S, method="direct")
    solver.solve(B)
    other = (sp.diags_array(10 ** rng.uniform(-2, 2, 1600)) @ S + sp.triu(S)).tocsr()
    solver.update(other, keep_preconditioner=True)
    result = solver.solve(B)
    assert result.attempts[-1].reason == "asked for"
    assert relative_residual(other, result.x, B) <= 1e-8


@pytest.mark.parametrize(
    ("new", "message"),
    [(np.ones(5), "that of A.data"), (laplacian(5), "new Solver"), (S.data * np.nan, "nan")],
)
def test_a_refused_update_leaves_the_solver_as_it_was(new, message):
    solver = sk.Solver(S)
    with pytest.raises(ValueError, match=message):
        solver.update(new)
    assert relative_residual(S, solver.solve(B).x, B) <= 1e-8


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_another_pattern_gets_aggregates_of_its_own(format, rng):
    order = rng.permutation(1600)
    shuffled = S[order][:, order].asformat(format)
    solver = sk.Solver(S.asformat(format), preconditioner="amg")
    solver.solve(B)
    solver.update(shuffled)
    assert solver.solve(B).iterations == sk.solve(shuffled, B, preconditioner="amg").iterations


def test_factors_are_not_the_first_choice_for_a_pattern_that_would_fill():
    solver, b = sk.Solver(laplacian(27_000)), np.ones(27_000)
    assert solver.solve(b).method == "direct"
    solver.update(laplacian(30, 30, 30))
    assert solver.solve(b).attempts[0].method == "cg"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("preconditioner", ["auto", "jacobi", "ilu", "amg"])
@pytest.mark.parametrize("keep", [False, True])
def test_complex_values_may_give_way_to_real_ones(preconditioner, keep):
    solver = sk.Solver((1 + 1j) * STIFFER, preconditioner=preconditioner)
    solver.solve(B)
    solver.update(S, keep_preconditioner=keep)
    for b in B, 1j * B:
        x = solver.solve(b).x
        assert x.dtype == b.dtype
        assert relative_residual(S, x, b) <= 1e-8


def test_scipy_sorting_the_callers_indices_scrambles_no_values():
    K = S @ STIFFER
    assert not K.has_sorted_indices
    solver = sk.Solver(K)
    solver.update(3 * K.data)
    solver.update(2 * K.data)
    K.sum_duplicates()
    assert relative_residual(2 * K, solver.solve(B).x, B) <= 1e-8
    with pytest.raises(ValueError, match="order of these values"):
        solver.update(4 * K.data)
    solver.update(K)
    solver.update(4 * K.data)
    assert relative_residual(4 * K, solver.solve(B).x, B) <= 1e-8


@pytest.mark.parametrize("format", ["dia", "lil", "dok"])
def test_an_edit_to_a_matrix_that_was_converted_is_noticed(format):
    K = S.asformat(format)
    solver = sk.Solver(K)
    solver.solve(B)
    K.setdiag(5.0)
    with pytest.raises(ValueError, match=r"call update\(A\)"):
        solver.solve(B)
    with pytest.raises(ValueError, match="pass the new matrix"):
        solver.update(S.data)
    solver.update(K)
    assert relative_residual(K, solver.solve(B).x, B) <= 1e-8


@pytest.mark.parametrize("copied", [list, lambda rows: torch.tensor(rows).conj()])
def test_an_edit_to_a_dense_matrix_that_was_copied_is_noticed(copied):
    K = copied([[2j, 0], [0, 1]])
    solver = sk.Solver(K)
    K[1][1] = 4
    with pytest.raises(ValueError, match=r"call update\(A\)"):
        solver.solve(np.ones(2))
    solver.update(K)
    assert solver.solve(np.ones(2)).x[1] == pytest.approx(0.25)


def test_an_edit_to_a_sparse_tensor_is_noticed():
    T = torch.eye(3, dtype=torch.float64).to_sparse()
    solver = sk.Solver(T)
    T *= 2
    with pytest.raises(ValueError, match=r"call update\(A\)"):
        solver.solve(np.ones(3))
    solver.update(4 * np.ones(3))
    assert solver.solve(np.ones(3)).x == pytest.approx([0.25] * 3)


def test_square_diagonals_are_not_taken_for_a_dense_matrix():
    K = laplacian(3).todia()
    with pytest.raises(ValueError, match="pass the new matrix"):
        sk.Solver(K).update(2 * K.data)


def test_a_failure_after_an_edit_says_to_update():
    K = S.copy()
    solver = sk.Solver(K, method="gmres", preconditioner="ilu")
    solver.update(2 * K.data)
    solver.update(K.data)
    solver.solve(B)
    K.data *= -3
    with pytest.raises(sk.ConvergenceError, match=r"call update\(A\)"):
        solver.solve(B)


@pytest.mark.parametrize("method", ["auto", "cg", "gmres"])
def test_a_solver_that_has_chosen_can_be_pickled(method):
    solver = sk.Solver(S, method=method)
    first = solver.solve(B)
    assert pickle.loads(pickle.dumps(solver)).solve(B).iterations == first.iterations
