"""Smoothed aggregation: its levels against dense algebra, and its steps against PyAMG's."""

import pickle
from itertools import pairwise

import numpy as np
import pyamg
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from pyamg.gallery import linear_elasticity

import sparsekit as sk
from sparsekit.kernels import get_backend
from sparsekit.kernels.algebra import MUTUAL, STRONG, WEAK
from sparsekit.solvers import Multigrid
from sparsekit.solvers._systems.sample import Sample
from tests.helpers import DEVICES, draw, laplacian, relative_residual

BUILDERS = [device for device in DEVICES if "neuron" not in str(device)]


def steps(A, b=None, **options):
    b = np.random.default_rng(0).standard_normal(A.shape[0]) if b is None else b
    result = sk.solve(A, b, preconditioner=Multigrid(A, **options))
    rounding = 4 * np.finfo(float).eps * np.linalg.norm(abs(A) @ abs(result.x)) / np.linalg.norm(b)
    assert relative_residual(A, result.x, b) <= max(1e-8, rounding) < 1e-4
    return result.iterations


def conduction(k, stretch=1.0):
    """Two-point fluxes on a grid of conductivities, grounded along one side."""
    cells = np.arange(k.size).reshape(k.shape)
    i = np.concatenate([cells[:-1].ravel(), cells[:, :-1].ravel()])
    j = np.concatenate([cells[1:].ravel(), cells[:, 1:].ravel()])
    weights = np.repeat([1, stretch], len(i) // 2) * 2 / (1 / k.flat[i] + 1 / k.flat[j])
    W = sp.coo_array((weights, (i, j)), (k.size, k.size)).tocsr()
    return (sp.diags_array((W + W.T).sum(1) + (k * (cells < len(k))).ravel()) - W - W.T).tocsr()


def islands(side, contrast):
    x, y = np.indices((side, side)) % 16
    return conduction(np.where((x > 7) & (y > 7), contrast, 1.0))


def unit_diagonal(A):
    scales = A.diagonal() ** -0.5
    return (A * scales * scales[:, None]).tocsr()


def test_steps_barely_grow_and_are_near_pyamgs():
    small, large = (steps(laplacian(n, n)) for n in (60, 400))
    residuals, b = [], np.random.default_rng(0).standard_normal(160_000)
    peer = pyamg.smoothed_aggregation_solver(sp.csr_matrix(laplacian(400, 400)))
    peer.solve(b, tol=1e-8, accel="cg", residuals=residuals)
    assert large <= 1.5 * min(small, len(residuals))


@pytest.mark.parametrize("stretch", [1, 1e-4])
def test_contrast_and_anisotropy_cost_few_steps(stretch, rng):
    assert steps(conduction(10 ** rng.uniform(-3, 3, (120, 120)), stretch)) <= 20


def test_unknowns_in_units_of_their_own_cost_few_steps(rng):
    units = 10 ** rng.uniform(-2, 2, 150**2)
    A = (laplacian(150, 150) * units * units[:, None]).tocsr()
    assert steps(A) <= 25
    assert steps(A, near_null_space=1 / units) <= 25


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("medium", ["random", "one inclusion"])
def test_scaling_to_a_unit_diagonal_costs_few_steps_under_contrast(medium, sign, rng):
    inclusion = np.pad(np.full((30, 30), 1e6), 45, constant_values=1)
    A = conduction(10 ** rng.uniform(-3, 3, (120, 120)) if medium == "random" else inclusion)
    assert steps(sign * unit_diagonal(A), single=True) <= 1.5 * steps(A)


@pytest.mark.parametrize("size", [1e-200, 1e200])
@pytest.mark.parametrize("count", [1, 2])
def test_the_size_of_near_null_vectors_does_not_matter(size, count):
    A, vectors = laplacian(40, 40), np.vander(np.arange(1600) % 40, count)
    assert steps(A, near_null_space=size * vectors) == steps(A, near_null_space=vectors)


def test_a_sample_of_a_grid_is_not_all_on_one_face():
    lines = Sample.choose(160**3, 7 * 160**3) // 160 % 160
    assert np.isin(lines, [0, 159]).mean() < 0.1


def test_penalty_rows_join_no_aggregate():
    A = laplacian(100, 100)
    penalised = (A + sp.diags_array(1e30 * (np.arange(10_000) % 997 == 0))).tocsr()
    assert steps(penalised) <= 2 * steps(A)


@pytest.mark.parametrize(("contrast", "held"), [(1e3, "float32"), (1e11, "float64")])
def test_single_precision_is_used_only_where_it_is_safe(contrast, held):
    A = islands(96, contrast)
    b = A @ np.random.default_rng(0).standard_normal(A.shape[0])
    assert held in str(Multigrid(A, single=True))
    assert steps(A, b, single=True) <= steps(A, b) + 1


@pytest.mark.parametrize("format", ["bsr", "csr"])
def test_the_rigid_body_modes_come_from_vectors_or_coordinates(format):
    A, rigid = linear_elasticity((40, 40), format=format)
    rotation = rigid[:, 2].reshape(-1, 2)
    points = np.column_stack([rotation[:, 1], -rotation[:, 0]]) + 1e6
    assert steps(A, coordinates=points) == steps(A, near_null_space=rigid) < min(20, steps(A))


def test_singular_diagonal_and_nonsymmetric_matrices(rng):
    L = laplacian(50, 50)
    neumann, pair = L - sp.diags_array(L.sum(1)), 0.1 * np.array([[1.0, -1], [-1, 1]])
    for A in (
        neumann,
        sp.block_diag([neumann, *[pair] * 400, 0.3 * neumann], format="csr"),
        sp.block_diag([pair] * 600, format="csr"),
        sp.diags_array(rng.uniform(1, 9, 2500)),
        abs(L) + sp.eye_array(2500),
        L + 0.4 * (sp.tril(L, -1) - sp.triu(L, 1)),
        L + 0.05j * sp.eye_array(2500),
    ):
        assert steps(A, A @ draw(rng, A.shape[0])) < 30


@pytest.mark.parametrize("blocksize", [1, 2])
def test_each_level_is_the_galerkin_product_of_the_last(blocksize, rng):
    A = conduction(rng.uniform(1, 9, (60, 60)))
    levels = Multigrid(A, blocksize=blocksize)._hierarchy.levels
    assert len(levels) > 2
    for fine, coarse in pairwise(levels):
        R, A, P = (part.unpack() for part in (fine.R, fine.A, fine.P))
        assert_allclose(A.diagonal(), 1)
        held = coarse.A.unpack().toarray()
        expected = held if coarse.R else np.linalg.inv(held)
        assert_allclose((R @ A @ P).toarray(), expected, atol=1e-9)


def test_results_depend_on_neither_threads_nor_pickling(rng):
    A, x = conduction(rng.uniform(1, 99, (400, 400))), draw(rng, 160_000)
    try:
        sk.set_num_threads(1)
        alone = Multigrid(A) @ x
        sk.set_num_threads(3)
        assert_array_equal(pickle.loads(pickle.dumps(Multigrid(A))) @ x, alone)
    finally:
        sk.set_num_threads(None)


@pytest.mark.parametrize("degree", [1, 3, 12])
def test_any_degree_gives_a_definite_cycle(degree):
    A = laplacian(20, 20)
    spectrum = np.linalg.eigvals(Multigrid(A, degree=degree) @ A.toarray()).real
    assert 0.2 < spectrum.min() <= spectrum.max() < 1 + 1e-9


def test_print_shows_the_levels():
    A = laplacian(60, 60)
    *_, finest, middle, last, summary = str(Multigrid(A)).splitlines()
    assert finest.split() == ["0", "3,600", f"{A.nnz:,}"]
    entries = sum(int(line.split()[2].replace(",", "")) for line in (finest, middle, last))
    assert f"operator complexity {entries / A.nnz:.2f}" in summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coordinates": np.ones((5, 2))}, r"coordinates.*\(5, 2\).*6 rows"),
        ({"coordinates": np.ones((6, 2))}, "scalar problem.*leave them out"),
        ({"coordinates": np.full((2, 3), np.nan)}, r"coordinates\[0, 0\] is nan"),
        ({"coordinates": np.ones((2, 3)), "near_null_space": np.ones(6)}, "only one"),
        ({"strength": 1}, "below 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Multigrid(np.eye(6), **options)


@pytest.mark.parametrize("device", BUILDERS)
@pytest.mark.parametrize("phase", [-1, 1j])
def test_each_devices_steps_against_dense_algebra(device, phase, rng):
    backend = get_backend(device)
    algebra, aggregator = backend.algebra, backend.algebra.aggregator
    S = conduction(10 ** rng.uniform(-2, 2, (14, 14))) + sp.diags_array(
        1e9 * (np.arange(196) == 50)
    )
    dense, A = S.toarray(), algebra.put(phase * S)
    grades, lumped = aggregator.strength(A, algebra.diagonal(A), 0.25)

    sizes = np.diag(dense.diagonal()) - dense
    largest = np.where(np.arange(196) == 50, np.inf, sizes.max(1))
    is_mutual = sizes > 0.25 * np.sqrt(np.outer(largest, largest))
    is_strong = is_mutual | (sizes > 0.25 * largest[:, None])
    expected = np.where(
        is_mutual, MUTUAL, np.where(is_strong | np.eye(196, dtype=bool), STRONG, WEAK)
    )
    assert_array_equal(backend.to_host(grades), expected[S.nonzero()])
    weak, strong = ((sizes * mask).sum(1) for mask in (~is_strong, is_strong))
    expected = phase * np.maximum(S.diagonal() - weak, strong) * (strong > 0)
    assert_allclose(backend.to_host(lumped), expected)

    owners, roots = map(backend.to_host, aggregator.aggregate(A, grades))
    assert np.flatnonzero(owners < 0).tolist() == [50]
    assert_array_equal(owners[roots], np.arange(len(roots)))
    for root in roots:
        assert np.all(owners[is_mutual[root]] == owners[root])
    within = is_strong & (owners == owners[:, None])
    assert sp.csgraph.connected_components(within)[0] == len(roots) + 1

    divisors = phase * rng.random(196) * (np.arange(196) != 7)
    smoother = algebra.get(aggregator.jacobi(A, grades, backend.to_device(divisors), 0.75))
    inverse = np.linalg.pinv(np.diag(divisors))
    assert_allclose(
        smoother.toarray(), np.eye(196) / 4 - 0.75 * phase * inverse @ (dense * is_strong)
    )


@pytest.mark.parametrize("skew", [1, 3], ids=["expander", "hubs"])
def test_a_graph_with_no_geometry_does_not_fill_in(skew, rng):
    ends = (60_000 * rng.random((2, 300_000)) ** skew).astype(int)
    W = sp.coo_array((rng.uniform(1, 2, 300_000), tuple(ends)), (60_000, 60_000)).tocsr()
    A = (sp.csgraph.laplacian(W + W.T) + 1e-3 * sp.eye_array(60_000)).tocsr()
    M = Multigrid(A)
    assert sum(level.entries for level in M._hierarchy.levels) < 3 * A.nnz
    assert sk.solve(A, draw(rng, 60_000), preconditioner=M).iterations < 30
