"""One hierarchy over three ranks: its algebra against SciPy, and its steps against one process."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from pyamg.gallery import linear_elasticity

import sparsekit as sk
from sparsekit import distributed
from sparsekit.distributed import init
from sparsekit.distributed._multigrid import aggregation, preconditioner
from sparsekit.distributed._multigrid.algebra import DistributedAlgebra
from sparsekit.kernels import get_backend
from sparsekit.kernels.algebra import CsrArrays
from sparsekit.solvers._auto.survey import Survey
from sparsekit.solvers._systems.sparse import SparseSystem
from tests.distributed.on_ranks import agreed, solve, spread
from tests.helpers import draw, laplacian, neumann
from tests.solvers.test_multigrid import islands, unit_diagonal

POISSON, N = laplacian(60, 60), 3600
SHIFT = sp.eye_array(N, k=60) - sp.eye_array(N, k=-60)
ELASTIC, RIGID = linear_elasticity((30, 30), format="csr")
UNITS = sp.diags_array(10 ** np.random.default_rng(0).uniform(-2, 2, N))


def shuffled(S, node=1):
    order = np.random.default_rng(0).permutation(S.shape[0] // node)
    order = (node * order[:, None] + np.arange(node)).ravel()
    return S[order][:, order]


def own_part(S, row_cuts, column_cuts):
    rank = init().rank
    rows, (first, last) = S[row_cuts[rank] : row_cuts[rank + 1]], column_cuts[rank : rank + 2]
    indices = (rows.indices - first) % S.shape[1]
    return CsrArrays(rows.data, indices, rows.indptr, (rows.shape[0], last - first))


def operate(S, T, x, fine, coarse):
    algebra, rank = DistributedAlgebra(init()), init().rank
    A, P = own_part(S, fine, fine), own_part(T, fine, coarse)
    R, own = algebra.transpose(P), x[fine[rank] : fine[rank + 1]]
    matrices = R, algebra.multiply(A, P), algebra.galerkin(R, A, P, 999)
    matrices += (algebra.scale(A, own, 1 / own, x.dtype),)
    too_full = algebra.galerkin(R, A, P, 0 if coarse[rank + 1] == T.shape[1] else 999)
    return [algebra.get(M).toarray() for M in matrices], algebra.pack(R).multiply(own), too_full


@pytest.mark.parametrize(
    ("fine", "coarse"), [((0, 9, 25, 40), (0, 5, 6, 12)), ((0, 0, 39, 40), (0, 12, 12, 12))]
)
def test_the_algebra_is_scipys(three, rng, fine, coarse):
    S, T = (sp.random_array((40, n), density=0.1, format="csr", rng=rng) for n in (40, 12))
    x = draw(rng, 40)
    matrices, products, too_full = zip(*three.run(operate, S, T, x, fine, coarse), strict=True)
    for found in matrices:
        for matrix, wanted in zip(
            found, [T.T, S @ T, T.T @ S @ T, S * x[:, None] / x], strict=True
        ):
            assert_allclose(matrix, wanted.toarray(), rtol=1e-13)
    assert_allclose(np.concatenate(products), T.T @ x, rtol=1e-12)
    assert too_full == (None,) * 3


def solve_on_small_levels(*arguments, **options):
    """So that these small problems have coarse levels on three ranks, on two, and on one."""
    with mock.patch.object(preconditioner, "_FEWEST_ROWS", 35):
        return solve(*arguments, **options)


PROBLEMS = {
    "2-D": (POISSON, None),
    "3-D": (laplacian(16, 16, 16), None),
    "single": (laplacian(60, 60, dtype="f") + sp.eye_array(N, dtype="f") / 8, None),
    "no rows on rank 0": (POISSON, (0, 0, 1999, N)),
    "all rows on rank 1": (POISSON, (0, 0, N, N)),
    "one row on rank 1": (POISSON, (0, 1830, 1831, N)),
    "shuffled": (shuffled(POISSON), None),
    "strong across ranks": (laplacian(3, 1200) - 0.999 * sp.kron(laplacian(1200), np.eye(3)), None),
    "negative and huge": (-1e100 * POISSON, None),
    "units": (UNITS @ POISSON @ UNITS, (0, 1700, 1700, N)),
    "unit diagonal": (unit_diagonal(islands(60, 1e3)), (0, 1700, 1700, N)),
    "singular": (neumann(60, 60), None),
    "complex": (POISSON + 0.02j * SHIFT + 0.001 * sp.eye_array(N), None),
    "unsymmetric": (POISSON + 0.3 * SHIFT, (0, 1700, N, N)),
    "cuts within nodes": (ELASTIC, (0, 601, 601, 1800)),
    "shuffled nodes": (shuffled(ELASTIC, 2), (0, 601, 1199, 1800)),
    "complex nodes": ((1 + 0.1j) * ELASTIC, (0, 601, 1199, 1800)),
    "inverted whole": (laplacian(50), None),
    "no coarse level": (POISSON + 100 * sp.eye_array(N), None),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_steps_are_near_those_of_one_process(three, rng, name):
    S, cuts = PROBLEMS[name]
    S = sp.csr_array(S)
    b = S @ draw(rng, S.shape[0], S.dtype)
    results = three.run(solve_on_small_levels, S, b, cuts, preconditioner="amg")
    result, _ = agreed(results, S.astype(np.promote_types(S.dtype, float)), b)
    alone = sk.solve(S, b, preconditioner="amg")
    assert result.converged
    assert result.iterations <= 1.5 * alone.iterations


def test_a_real_hierarchy_takes_complex_columns(three, rng):
    b = draw(rng, (N, 2), complex)
    result, _ = agreed(three.run(solve, POISSON, b, preconditioner="amg"), POISSON, b)
    assert result.converged.all()
    assert result.iterations.max() <= 15


def levels_and_images(x):
    with mock.patch.object(preconditioner, "_FEWEST_ROWS", 35):
        M = distributed.Multigrid(A := spread(POISSON))
    return [level.A.shape[0] for level in M._hierarchy.levels], str(M), M @ x[A.rows]


def test_coarse_levels_are_gathered_and_the_cycle_is_symmetric(three, rng):
    x = draw(rng, (N, 2))
    rows, reports, images = zip(*three.run(levels_and_images, x), strict=True)
    assert (np.array(rows) > 0).sum(0).tolist() == [3, 3, 2]
    assert all(f"{N:,} {POISSON.nnz:14,}" in report for report in reports)
    products = x.T @ np.concatenate(images)
    assert products[0, 1] == pytest.approx(products[1, 0], rel=1e-10)


def solve_with_modes(b, cuts, name, array, node):
    A = spread(ELASTIC, cuts)
    M = partial(distributed.Multigrid, **{name: array[A.rows.start // node : A.rows.stop // node]})
    return distributed.solve(A, b[A.rows], preconditioner=M)


@pytest.mark.parametrize(
    "given",
    [
        ((0, 777, 777, 1800), "near_null_space", RIGID, 1),
        ((0, 0, 800, 1800), "coordinates", np.c_[RIGID[1::2, 2], -RIGID[::2, 2]], 2),
    ],
)
def test_rigid_body_modes_span_the_ranks(three, rng, given):
    b = draw(rng, 1800)
    result, _ = agreed(three.run(solve_with_modes, b, *given), ELASTIC, b)
    alone = sk.solve(
        ELASTIC, b, preconditioner=sk.solvers.Multigrid(ELASTIC, near_null_space=RIGID)
    )
    assert result.iterations <= alone.iterations + 2


def solve_after_an_update(S, b):
    solver = distributed.Solver(A := spread(POISSON), preconditioner="amg")
    solver.solve(b[A.rows])
    kind = aggregation.DistributedAggregator
    with mock.patch.object(kind, "aggregate", autospec=True, side_effect=kind.aggregate) as spy:
        solver.update(spread(S))
        return solver.solve(b[A.rows]), spy.called


@pytest.mark.parametrize("new_entries", [0, 1], ids=["same-pattern", "new-pattern-on-one-rank"])
def test_an_update_keeps_the_aggregates_of_the_same_pattern(three, rng, new_entries):
    link = sp.coo_array(([-0.1] * new_entries, ([3] * new_entries, [40] * new_entries)), (N, N))
    S, b = (
        (POISSON + sp.diags_array(np.geomspace(0.2, 1e3, N)) + link + link.T).tocsr(),
        draw(rng, N),
    )
    results, aggregated = zip(*three.run(solve_after_an_update, S, b), strict=True)
    assert aggregated == (bool(new_entries),) * 3
    assert (
        agreed(results, S, b)[0].iterations <= 2 + sk.solve(S, b, preconditioner="amg").iterations
    )


def solve_short_of_memory(S, b, operation, **options):
    kind = type(get_backend("cpu").algebra)
    effect = MemoryError("no room") if init().rank == 1 else getattr(kind, operation)
    with mock.patch.object(kind, operation, autospec=True, side_effect=effect):
        return solve(S, b, **options)


@pytest.mark.parametrize("operation", ["diagonal", "transpose", "galerkin"])
def test_a_failure_of_one_rank_in_mid_set_up_is_raised_on_all(three, operation):
    error = three.error(solve_short_of_memory, POISSON, np.ones(N), operation, preconditioner="amg")
    assert (type(error), str(error)) == (MemoryError, "rank 1, whose rows count from 1200: no room")


def test_auto_goes_on_together_after_such_a_failure(three, rng):
    S, b = laplacian(3000), draw(rng, 3000)
    result, _ = agreed(three.run(solve_short_of_memory, S, b, "galerkin"), S, b)
    assert result.converged
    assert any("no room" in attempt.outcome for attempt in result.attempts)


def by_gloo(function, *arguments, **options):
    with mock.patch.object(init(), "_window", None):
        return function(*arguments, **options)


def test_gloo_gives_the_same_failure_and_then_the_same_steps(three, rng):
    S, b, amg = shuffled(POISSON), draw(rng, N), {"preconditioner": "amg"}
    assert type(three.error(by_gloo, solve_short_of_memory, S, b, "galerkin", **amg)) is MemoryError
    far, near = three.run(by_gloo, solve, S, b, **amg), three.run(solve, S, b, **amg)
    np.testing.assert_array_equal(agreed(far, S, b)[1], agreed(near, S, b)[1])


def build_with_own_degree():
    distributed.Multigrid(spread(POISSON), degree=1 + init().rank)


def test_ranks_must_agree_on_the_options(three):
    assert "expected the same on every rank" in str(three.error(build_with_own_degree))


def profile(S, cuts):
    return distributed.Solver(spread(S, cuts))._engine.survey.profile


def test_auto_estimates_from_the_whole_matrix_and_the_busiest_rank(three):
    S = shuffled(POISSON)
    whole = Survey(SparseSystem("A", S), None).profile._replace(share=S[900:].nnz / S.nnz)
    assert three.run(profile, S, (0, 900, 900, N)) == [pytest.approx(whole)] * 3
