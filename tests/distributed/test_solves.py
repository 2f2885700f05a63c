"""Products and solves on three ranks, against SciPy and against one process."""

import platform
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import LinearOperator, splu

import sparsekit as sk
from sparsekit import distributed
from sparsekit.distributed import _shared_memory, init
from tests.distributed.on_ranks import agreed, solve, spread
from tests.helpers import assert_product, draw, laplacian, neumann, with_row_lengths

POISSON = laplacian(12, 15)
N = POISSON.shape[0]
FLOW = (POISSON + 0.6 * sp.eye_array(N, k=1) - 0.6 * sp.eye_array(N, k=-1)).tocsr()


def multiply(S, x, cuts):
    A = spread(S, cuts)
    assert (A.shape, A.nnz) == (S.shape, S.nnz)
    return distributed.gather(A @ x[A.rows])


@pytest.mark.parametrize("cuts", [(0, 20, 41, 60), (0, 0, 59, 60), (0, 60, 60, 60)])
@pytest.mark.parametrize(("dtype", "columns"), [("d", ()), ("D", ()), ("d", (3,)), ("f", (0,))])
def test_a_product_is_scipys(three, rng, cuts, dtype, columns):
    S = with_row_lengths(rng, [*rng.integers(6, size=59), 200], 60, dtype)
    x = draw(rng, (60, *columns), dtype)
    whole, *others = three.run(multiply, S, x, cuts)
    assert_product(whole, S, x)
    assert others == [None, None]


def test_a_nan_reaches_only_the_rows_that_refer_to_it(three):
    x = np.where(np.arange(N) == 60, np.nan, 1)
    np.testing.assert_equal(three.run(multiply, POISSON.astype(int), x, None)[0], POISSON @ x)


@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
@pytest.mark.parametrize("method", ["cg", "minres", "gmres", "bicgstab"])
def test_a_method_takes_the_steps_of_one_process(three, rng, method, preconditioner):
    scales = sp.diags_array(np.linspace(1, 3, N))
    S, b = scales @ (POISSON if method in ("cg", "minres") else FLOW) @ scales, draw(rng, N)
    options = {"method": method, "preconditioner": preconditioner}
    result, _ = agreed(three.run(solve, S, b, **options), S, b)
    alone = sk.solve(S, b, **options)
    assert result.converged
    np.testing.assert_allclose(result.history[:12], alone.history[:12], rtol=1e-6)
    assert abs(result.iterations - alone.iterations) <= 1 + 0.1 * alone.iterations


@pytest.mark.parametrize("method", [name for name in sk.solvers.METHODS if name != "direct"])
def test_every_method_solves_the_rows_that_a_penalty_on_another_rank_hides(three, method):
    held = 1e20 * (np.arange(N) < 12)
    S, b = (POISSON + sp.diags_array(held)).tocsr(), 3 * held + 1
    _, x = agreed(three.run(solve, S, b, method=method), S, b)
    np.testing.assert_allclose(x, splu(S.tocsc()).solve(b), rtol=1e-5)


def test_constraints_on_a_rank_of_their_own_are_scaled_by_the_other_ranks_rows(three):
    C = sp.eye_array(N, format="csr")[::20]
    S, b = sp.block_array([[1e11 * POISSON, C.T], [C, None]], format="csr"), np.ones(N + 9)
    result, x = agreed(three.run(solve, S, b, (0, N, N, N + 9)), S, b)
    assert result.attempts[0].preconditioner == "equilibration"
    np.testing.assert_allclose(x, splu(S.tocsc()).solve(b), rtol=1e-5)


def arithmetic_on_sums():
    backend = spread(POISSON)._system.distributed_backend(sk.kernels.get_backend("cpu"))
    three = backend.sum(np.array([float(init().rank)]))
    return np.concatenate([three / 2, 6 / three, 1 - three, three - 1, 2**three, three / three])


def test_sums_over_the_ranks_have_all_the_arithmetic_that_a_method_may_use(three):
    np.testing.assert_array_equal(three.run(arithmetic_on_sums), [[1.5, 2, -2, 2, 8, 1]] * 3)


@pytest.mark.parametrize("cuts", [(0, 900, 900, 900), (0, 450, 450, 900), (0, 7, 500, 900)])
def test_cg_takes_as_many_steps_however_the_rows_are_dealt(three, rng, cuts):
    S, b, options = laplacian(30, 30), draw(rng, 900), {"method": "cg", "preconditioner": None}
    result, _ = agreed(three.run(solve, S, b, cuts, **options), S, b)
    assert result.iterations == pytest.approx(sk.solve(S, b, **options).iterations, rel=0.02)


@pytest.mark.parametrize("method", ["cg", "minres", "gmres", "bicgstab"])
def test_complex_columns_end_one_by_one(three, rng, method):
    S = (POISSON + 0.3j * (sp.eye_array(N, k=1) - sp.eye_array(N, k=-1)) + sp.eye_array(N)).tocsr()
    b = draw(rng, (N, 2), complex)
    b[:, 0] = np.linalg.eigh(S.toarray())[1][:, :3].sum(1)
    results = three.run(solve, S, b, (0, 100, 100, N), method=method, preconditioner=None)
    result, _ = agreed(results, S, b)
    assert result.converged.all()
    assert result.iterations[0] <= 4 < result.iterations[1]


@pytest.mark.parametrize("name", sorted({*sk.solvers.PRECONDITIONERS} - {"auto", "amg"}))
def test_a_preconditioner_is_that_of_each_block_at_the_scale_of_the_whole(three, rng, name):
    # The blocks' scales are so far apart that each preconditioner would choose its own.
    cuts, scales = (0, 80, 80, N), sp.diags_array(np.where(np.arange(N) < 80, 1e-4, 1e4))
    S, b = (scales @ POISSON @ scales).tocsr(), scales @ draw(rng, N)
    kind = sk.solvers.preconditioners.BY_NAME[name]
    M = sp.block_diag([kind(S[own, own]) @ np.eye(N)[own, own] for own in np.s_[:80, 80:]])
    method = "cg" if kind.keeps_symmetry else "gmres"
    result, _ = agreed(three.run(solve, S, b, cuts, method=method, preconditioner=name), S, b)
    alone = sk.solve(S, b, method=method, preconditioner=M)
    assert result.converged
    np.testing.assert_allclose(result.history[:6], alone.history[:6], rtol=1e-4)


def solve_with_own(S, b, kind):
    A = spread(S, None if kind == "object" else (0, 0, 90, N))
    M = {"class": sk.solvers.Multigrid, "function": factored}.get(kind)
    solver = distributed.Solver(A, preconditioner=M or sk.solvers.Multigrid(A.diagonal_block()))
    solver.solve(np.ones(N)[A.rows])
    return solver.solve(torch.from_numpy(b[A.rows]))


@pytest.mark.parametrize("kind", ["object", "class", "function"])
def test_a_rank_can_bring_its_own_preconditioner(three, rng, kind):
    S, b = 1e150 * POISSON, draw(rng, N)
    results = three.run(solve_with_own, S, b, kind)
    result, _ = agreed(results, S, b)
    assert isinstance(result.x, torch.Tensor)
    assert (result.converged, result.method) == (True, "cg")
    assert result.iterations < 25


def test_auto_sees_what_no_single_rank_can(three, rng):
    """Each block is Hermitian and definite, and all are alike."""
    b, block = draw(rng, N), laplacian(60) + sp.eye_array(60)
    skew = sp.kron([[0, 1, -1], [-1, 0, 1], [1, -1, 0]], 0.3 * sp.eye_array(60))
    for S, method in [
        (sp.block_diag([block] * 3) + skew, "bicgstab"),
        (sp.block_diag([block, -block, block]), "minres"),
    ]:
        result, _ = agreed(three.run(solve, S.tocsr(), b), S, b)
        assert (result.converged, result.attempts[0].method) == (True, method)


def test_auto_takes_a_stronger_preconditioner_where_it_pays(three, rng):
    S, b = laplacian(1500), draw(rng, 1500)
    result, _ = agreed(three.run(solve, S, b), S, b)
    assert [attempt.preconditioner for attempt in result.attempts] == ["amg"]
    assert result.converged


def test_auto_does_without_blocks_that_are_singular(three, rng):
    S = sp.csr_array(np.roll(np.eye(12), 4, 0) + sp.block_diag([np.eye(4, k=1) / 3] * 3))
    b = draw(rng, 12)
    result, _ = agreed(three.run(solve, S, b), S, b)
    assert result.converged


def test_the_residual_is_scipys_even_at_the_rounding_level(three, rng):
    S = (with_row_lengths(rng, [9] * N, N) + 20 * sp.eye_array(N)).tocsr()
    b = draw(rng, N)
    assert agreed(three.run(solve, S, b, rtol=1e-17, check=False), S, b)[0].residual < 1e-15


def sum_both_ways():
    ranks = init()
    parts = [np.random.default_rng(ranks.rank).random(size) * 1j for size in (1, 9, 5000)]
    with mock.patch.object(ranks, "_window", None):
        by_gloo = list(map(ranks.total, parts))
    return ranks._window is not None, by_gloo, list(map(ranks.total, parts))


def test_sums_are_the_same_bits_by_gloo_and_by_shared_memory(three):
    wanted = [
        sum(np.random.default_rng(rank).random(size) for rank in range(3)) * 1j
        for size in (1, 9, 5000)
    ]
    for has_window, *sums in three.run(sum_both_ways):
        assert has_window == ((sys.platform, platform.machine()) == ("linux", "x86_64"))
        np.testing.assert_equal(sums, [wanted, wanted])


def exchange_both_ways(counts):
    """Rank i sends `counts[i, j]` rows to rank j, which say where they are from and for."""
    ranks = init()
    sends, receives = (dict(enumerate(side[ranks.rank].tolist())) for side in (counts, counts.T))
    rows = np.concatenate([rows_between(ranks.rank, *to) for to in sends.items()])
    with mock.patch.object(ranks, "_window", None):
        by_gloo = ranks.exchange(rows, sends, receives)()
    return by_gloo, ranks.exchange(rows, sends, receives)()


def rows_between(source, target, count):
    return np.arange(count)[:, None] + np.array([0, source, target]) / 4


@pytest.mark.parametrize("pages", [0.001, 0.9, 2.3])
def test_an_exchange_of_any_length_arrives_whole(three, pages):
    counts = np.array([[0, 1, 0.3], [0, 0, 0], [0.7, 1, 0]]) * pages * _shared_memory.CAPACITY / 24
    for target, received in enumerate(three.run(exchange_both_ways, counts := counts.astype(int))):
        wanted = np.concatenate([rows_between(i, target, counts[i, target]) for i in range(3)])
        np.testing.assert_equal(received, (wanted, wanted))


def open_a_window_without_rank_1(folder, declines):
    ranks = init()
    setting = {"SPARSEKIT_SHARED_MEMORY": "0" if declines and ranks.rank == 1 else "1"}
    folder = folder / "absent" if ranks.rank == 1 and not declines else folder
    with (
        mock.patch.object(_shared_memory, "_FOLDER", folder),
        mock.patch.dict("os.environ", setting),
    ):
        return _shared_memory.open_window(ranks.all_gather, ranks.rank, ranks.size, 1)


@pytest.mark.parametrize("declines", [False, True])
def test_memory_is_shared_by_all_ranks_or_by_none(three, tmp_path, declines):
    assert three.run(open_a_window_without_rank_1, tmp_path, declines) == [None] * 3
    assert not list(tmp_path.iterdir())


def test_a_guess_or_a_right_hand_side_may_be_zero_on_some_ranks(three):
    x = np.where(np.arange(N) < 9, 1.0, 0)
    result, _ = agreed(three.run(solve, POISSON, POISSON @ x, x0=x), POISSON, POISSON @ x)
    assert (result.converged, result.iterations) == (True, 0)
    assert agreed(three.run(solve, POISSON, x), POISSON, x)[0].converged


@pytest.mark.parametrize(
    ("S", "options", "status", "words"),
    [
        (POISSON, {"maxiter": 5}, "iteration_limit", "Raise maxiter"),
        (laplacian(400, dtype="f"), {}, "precision_limit", "Rounding alone"),
        (neumann(6, 7), {}, None, "inconsistent"),
        (FLOW, {"method": "cg", "preconditioner": None, "maxiter": 60}, None, ""),
    ],
)
def test_a_failure_is_the_same_true_one_on_every_rank(three, rng, S, options, status, words):
    b = (1 + rng.random(S.shape[0])).astype(S.dtype)
    result, _ = agreed(three.run(solve, S, b, check=False, **options), S.astype(float), b)
    assert not result.converged
    assert result.status == status if status else result.status != "precision_limit"
    assert words in result.message
    if status != "precision_limit":
        assert isinstance(three.error(solve, S, b, **options), sk.ConvergenceError)


def solve_watched_by_one(method):
    A, seen, rank = spread(POISSON), [], init().rank
    watch = {"callback": seen.append if rank == 1 else None, "progress": rank == 2}
    result = distributed.solve(A, np.ones(60), method=method, **watch)
    return len(seen) - result.iterations * (rank == 1), bool(result.converged)


@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_one_rank_alone_may_watch(three, method):
    assert three.run(solve_watched_by_one, method) == [(0, True)] * 3


def count_reductions(method, preconditioner):
    def count(steps):
        options = {"method": method, "preconditioner": preconditioner, "maxiter": steps}
        with mock.patch.object(init(), "all_gather", wraps=init().all_gather) as spy:
            solve(POISSON, np.arange(N) % 7.0, check=False, **options)
        return spy.call_count

    return (count(15) - count(5)) / 10


@pytest.mark.parametrize(
    ("method", "preconditioner", "count"),
    [("cg", "block_jacobi", 2), ("minres", None, 2), ("gmres", None, 2), ("bicgstab", "jacobi", 3)],
)
def test_reductions_are_batched(three, method, preconditioner, count):
    assert three.run(count_reductions, method, preconditioner) == [count] * 3


def traffic_of_a_solve(width, height):
    A, ranks = spread(laplacian(width, height)), init()
    before, b = ranks.bytes_sent, np.ones(width * height)[A.rows]
    distributed.solve(A, b, method="cg", preconditioner=None, maxiter=20, check=False)
    return A.halo, ranks.bytes_sent - before


def test_traffic_follows_the_halo_and_not_the_size(three):
    small, long, wide = (
        three.run(traffic_of_a_solve, *grid) for grid in [(99, 30), (99, 300), (198, 30)]
    )
    assert small == long
    assert [halo for halo, _ in small] == [99, 198, 99]
    # Twenty steps and the true residual, each sending 99 more doubles to a neighbour.
    assert [w[1] - s[1] for w, s in zip(wide, small, strict=True)] == [16632, 2 * 16632, 16632]


def peak_memory(path):
    for _ in range(2):  # The first loads the kernels.
        tracemalloc.start()
        A = distributed.load(path)
        b = np.ones(A.rows.stop - A.rows.start)
        distributed.solve(A, b, method="cg", preconditioner="jacobi", maxiter=3, check=False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        del A
    return peak


def test_memory_falls_with_the_number_of_ranks(three, tmp_path):
    sk.save(tmp_path / "A.h5", laplacian(300, 600))
    assert max(three.run(peak_memory, tmp_path / "A.h5")) < 0.36 * peak_memory(tmp_path / "A.h5")


def solve_with_an_earlier_preconditioner(b):
    M = sk.solvers.Multigrid(spread(POISSON).diagonal_block())
    A = spread(1.1 * POISSON)
    return distributed.Solver(A, preconditioner=M).solve(b[A.rows])


def test_a_preconditioner_serves_for_new_values(three, rng):
    b = draw(rng, N)
    result, _ = agreed(three.run(solve_with_an_earlier_preconditioner, b), 1.1 * POISSON, b)
    assert result.converged


def solve_after_an_update(S, b, preconditioner, keep):
    solver = distributed.Solver(A := spread(POISSON), method="cg", preconditioner=preconditioner)
    solver.solve(b[A.rows])
    solver.update(spread(S), keep_preconditioner=keep)
    return solver.solve(b[A.rows])


def factored(block):
    return LinearOperator(block.shape, splu(block.to_scipy().tocsc()).solve, dtype=float)


def solve_with_the_earlier_factors(S, b):
    A, M = spread(S), factored(spread(POISSON).diagonal_block())
    return distributed.solve(A, b[A.rows], method="cg", preconditioner=M)


@pytest.mark.parametrize("preconditioner", ["jacobi", "ic", factored])
@pytest.mark.parametrize("new_entries", [0, 1], ids=["same-pattern", "new-pattern-on-one-rank"])
def test_an_update_takes_the_steps_of_a_new_solver(three, rng, preconditioner, new_entries):
    link = sp.coo_array(([-0.1] * new_entries, ([3] * new_entries, [40] * new_entries)), (N, N))
    S = (POISSON + sp.diags_array(np.geomspace(0.2, 1e3, N)) + link + link.T).tocsr()
    b = draw(rng, N)
    result, _ = agreed(three.run(solve_after_an_update, S, b, preconditioner, False), S, b)
    fresh, _ = agreed(three.run(solve, S, b, method="cg", preconditioner=preconditioner), S, b)
    assert result.converged
    np.testing.assert_allclose(result.history, fresh.history, rtol=1e-4)


def test_an_update_can_keep_the_preconditioner(three, rng):
    S, b = (POISSON + sp.diags_array(np.linspace(0, 3, N))).tocsr(), draw(rng, N)
    result, _ = agreed(three.run(solve_after_an_update, S, b, factored, True), S, b)
    kept, _ = agreed(three.run(solve_with_the_earlier_factors, S, b), S, b)
    np.testing.assert_allclose(result.history, kept.history, rtol=1e-4)


def solve_when_the_kept_preconditioner_fails(S, b):
    cuts = 0, 90, 90, N
    solver = distributed.Solver(A := spread(POISSON, cuts), method="cg", preconditioner="ic")
    solver.solve(b[A.rows])
    solver.update(spread(S, cuts), keep_preconditioner=True)
    return solver.solve(b[A.rows])


def test_a_rank_with_no_rows_starts_again_with_the_others(three, rng):
    units = sp.diags_array(10 ** rng.uniform(-4, 4, N))
    S, b = (units @ POISSON @ units).tocsr(), units @ draw(rng, N)
    result, _ = agreed(three.run(solve_when_the_kept_preconditioner_fails, S, b), S, b)
    assert (result.converged, len(result.attempts)) == (True, 2)


def update_with_other_rows():
    solver = distributed.Solver(spread(POISSON))
    with pytest.raises(ValueError, match="rank 1: A has rows 60 to 100 of 180 here; expected 60"):
        solver.update(spread(2 * POISSON, (0, 60, 100, N)))
    return solver.solve(np.ones(60))


def test_an_update_that_is_refused_changes_nothing(three):
    assert agreed(three.run(update_with_other_rows), POISSON, np.ones(N))[0].converged
