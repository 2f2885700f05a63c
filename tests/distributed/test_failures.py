"""Bad input on one rank, and ranks that fail alone, fall silent or are killed."""

import os
import re
import signal
import time
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparsekit as sk
from sparsekit import distributed
from sparsekit.distributed import init
from tests.distributed.jobs import PATIENCE, Job
from tests.distributed.on_ranks import as_if_on_several_machines, solve, spread
from tests.helpers import laplacian

S, ONES = laplacian(9, 10), np.ones(30)


def solve_with_a_fault(fault):
    arguments = {"rows": S[30 * init().rank :][:30], "b": ONES}
    arguments |= fault if init().rank == 1 else {}
    return distributed.solve(distributed.DistributedMatrix(arguments.pop("rows")), **arguments)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ({"rows": "A.h5"}, TypeError, "rank 1: rows is a str"),
        ({"rows": S[30:60] * np.nan}, ValueError, "rank 1: A[30, 21] is nan"),
        ({"rows": S[30:60, :80]}, ValueError, "columns is 90 on rank 0 and 80 on rank 1"),
        ({"rows": S[30:60].astype("f")}, ValueError, "float64 on rank 0 and float32 on rank 1"),
        ({"rows": S}, ValueError, "150 rows in all, of 90 columns"),
        ({"b": np.ones(90)}, ValueError, "pass b[A.rows]"),
        ({"b": ONES * np.inf}, ValueError, "count from 30: b[0] is inf"),
        ({"b": np.ones((30, 2))}, ValueError, "() on rank 0 and (2,) on rank 1"),
        ({"b": ONES * 1j}, ValueError, "complex128 on rank 1"),
        ({"b": torch.ones(30, requires_grad=True)}, ValueError, "b requires gradients"),
        ({"x0": ONES[:3]}, ValueError, "x0 has shape (3,)"),
        ({"rtol": 1e-3}, ValueError, "rtol is None on rank 0 and 0.001 on rank 1"),
        ({"method": "direct"}, ValueError, "rank 1: method is 'direct'"),
        ({"method": "cg"}, ValueError, "method is auto on rank 0 and cg on rank 1"),
        ({"tol": 1e-3}, TypeError, "unexpected keyword argument 'tol'"),
        ({"device": "cpu"}, TypeError, "give it to distributed.init"),
        ({"preconditioner": S}, ValueError, "this rank's block of A, (30, 30)"),
        ({"preconditioner": sk.solvers.Multigrid}, ValueError, "auto on rank 0 and amg on rank 1"),
        ({"preconditioner": partial(sk.solvers.Chebyshev, degree=0)}, ValueError, "degree is 0"),
    ],
)
def test_bad_input_on_one_rank_is_one_error_on_all_and_they_go_on(three, fault, kind, words):
    error = three.error(solve_with_a_fault, fault)
    assert type(error) is kind
    assert words in str(error)
    assert all(result.converged for result in three.run(solve_with_a_fault, {}))


def test_a_preconditioner_that_fails_on_one_block_fails_on_all(three):
    holed = S.tolil()
    holed[64, 64] = 0
    error = three.error(solve, holed.tocsr(), np.ones(90), preconditioner="jacobi")
    assert "rank 2, whose rows count from 60: 'jacobi'" in str(error)
    assert "zero in row 4" in str(error)
    assert all(result.converged for result in three.run(solve, holed.tocsr(), np.ones(90)))


def mix_up(what):
    matrices = [spread(S), spread(2 * S)]
    solvers, own = list(map(distributed.Solver, matrices)), init().rank == 1
    if what == "solver":
        return solvers[own].solve(ONES)
    if what in ("hierarchy", "cycle"):
        M = list(map(distributed.Multigrid, matrices))[own]
        return M @ ONES if what == "cycle" else distributed.Solver(matrices[0], preconditioner=M)
    if what == "block":
        return distributed.solve(matrices[0].diagonal_block() if own else matrices[0], ONES)
    return matrices[own] @ ONES if what == "product" else distributed.solve(matrices[own], ONES)


@pytest.mark.parametrize("what", ["product", "solve", "solver", "block", "hierarchy", "cycle"])
def test_ranks_that_mean_different_matrices_are_told(three, what):
    words = "rank 1: A is a CSRMatrix" if what == "block" else r"[\w ]+ is number \d+ on rank 0"
    assert re.match(words, str(three.error(mix_up, what)))


def make_different_calls():
    A = spread(S)
    return A @ ONES if init().rank else distributed.Solver(A)


def test_ranks_that_make_different_calls_are_told(three):
    assert "ranks 0 and 1 are in different calls" in str(three.error(make_different_calls))


def add_up_unlike_parts(second):
    return init().total(second if init().rank == 1 else 0.5)


@pytest.mark.parametrize("second", [0, np.zeros(2), np.zeros(999)])
def test_parts_of_another_type_or_shape_are_refused(three, second):
    error = three.error(add_up_unlike_parts, second)
    assert "float64 of shape () on rank 0" in str(error)
    assert three.run(add_up_unlike_parts, 1.0) == [2] * 3


def fail_between_collective_calls():
    with init().together():
        A = spread(S)
        ones = np.ones(30 // (init().rank != 2))
        return distributed.solve(A, A @ ones)


def test_a_block_of_the_callers_may_make_collective_calls(three):
    error = three.error(fail_between_collective_calls)
    assert (type(error), str(error)[:7]) == (ZeroDivisionError, "rank 2:")


def test_a_set_up_that_all_ranks_refuse_leaves_them_in_step(three):
    error = three.error(solve, (S + sp.eye_array(90, k=1)).tocsr(), np.ones(90), method="chebyshev")
    assert "needs a Hermitian matrix" in str(error)
    assert all(result.converged for result in three.run(solve, S, np.ones(90)))


def solve_and_save(path, mishap):
    """The last rank meets its mishap in the third step."""
    A, ranks, steps = spread(S), init(), []

    def callback(_):
        steps.append(0)
        if len(steps) == 3 and ranks.rank == ranks.size - 1:
            if mishap == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            # Not to be taken for the failure of the solve that all are in.
            sk.solve(S, np.ones(90), method="cg", maxiter=1)

    result = distributed.solve(A, np.arange(90.0)[A.rows], callback=callback)
    distributed.save_vector(path, A, result.x, overwrite=True)


@pytest.mark.parametrize(
    ("size", "mishap", "apart"), [(3, "killed", False), (2, "killed", True), (2, "raises", False)]
)
def test_the_others_learn_at_once_of_a_rank_that_is_lost(tmp_path, size, mishap, apart):
    (path := tmp_path / "x.txt").write_text("earlier")
    with Job(size, tmp_path) as job:
        if apart:
            job.run(as_if_on_several_machines)
        job.run(solve, S, np.ones(90))
        started = time.monotonic()
        *others, lost = job.outcomes(solve_and_save, path, mishap)
        assert time.monotonic() - started < PATIENCE / 4  # So it was not the timeout that told.
        assert type(lost) is {"killed": EOFError, "raises": sk.ConvergenceError}[mishap]
        for rank, error in enumerate(others):
            assert type(error) is distributed.RankError
            assert f"rank {rank} lost contact" in str(error)
        (again,) = job.outcomes(solve, S, np.ones(90), on=[0])
        assert "start the job again" in str(again)
    assert path.read_text() == "earlier"
    assert {file.name for file in tmp_path.iterdir()} == {"x.txt", "store"}


def exchange_with_a_rank_that_has_gone():
    """Rank 1 has a receive from rank 0 pending when its send to rank 2 fails."""
    ranks = init()
    if ranks.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if ranks.rank == 0:
        return ranks.exchange(np.zeros(0), {}, {1: 1})()
    time.sleep(0.5)
    return ranks.exchange(np.zeros(1), {2: 1}, {0: 1})()


def test_requests_that_were_pending_keep_no_rank_waiting(tmp_path):
    with Job(3, tmp_path, timeout=60) as job:
        job.run(as_if_on_several_machines)
        started = time.monotonic()
        *others, _ = job.outcomes(exchange_with_a_rank_that_has_gone)
    assert time.monotonic() - started < 30
    assert [type(error) for error in others] == [distributed.RankError] * 2


def exchange_while_the_other_sums():
    ranks = init()
    return ranks.total(1.0) if ranks.rank else ranks.exchange(ONES, {1: 30}, {1: 30})()


def test_ranks_that_are_out_of_step_take_nothing_for_an_answer(tmp_path):
    with Job(2, tmp_path, timeout=5) as job:
        errors = job.outcomes(exchange_while_the_other_sums)
    assert [type(error) for error in errors] == [distributed.RankError] * 2


def test_a_silent_rank_is_given_up_after_the_timeout(tmp_path):
    with Job(2, tmp_path, timeout=2) as job:
        (error,) = job.outcomes(solve, S, np.ones(90), on=[0])
    assert type(error) is distributed.RankError
    assert "not answered within 2 s" in str(error)


def test_init_refuses_other_settings_later():
    assert distributed.init() is distributed.init("cpu")
    with pytest.raises(RuntimeError, match="already started"):
        distributed.init(timeout=5)
    with pytest.raises(ValueError, match="timeout is 0"):
        distributed.init(timeout=0)
