import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import scipy.sparse.linalg as sl
from numpy.testing import assert_allclose, assert_array_equal
from pyamg.gallery import linear_elasticity

import sparsekit as sk
from sparsekit.solvers import (
    ILU0,
    BlockJacobi,
    Chebyshev,
    IncompleteCholesky,
    Jacobi,
    Multigrid,
    ThresholdILU,
)
from sparsekit.solvers._systems.sample import Sample
from tests.helpers import DEVICES, draw, laplacian, relative_residual

HERMITIAN = [Jacobi, BlockJacobi, Chebyshev, IncompleteCholesky, Multigrid]
ALL = [*HERMITIAN, ILU0, ThresholdILU]


def definite(rng, side, dtype=np.float64):
    """A grid Laplacian with uneven rows, and if complex with a random phase at each node."""
    weights = rng.uniform(1, 2, side * side)
    if np.dtype(dtype).kind == "c":
        weights = weights * np.exp(0.1j * rng.random(side * side))
    D = sp.diags_array(weights)
    return (D.conj() @ laplacian(side, side) @ D).tocsr().astype(dtype)


def general(rng, side, dtype=np.float64):
    A = definite(rng, side, dtype)
    return (A + 0.4 * (sp.tril(A, -1) - sp.triu(A, 1))).tocsr().astype(dtype)


def dense(M):
    return M @ np.eye(M.shape[0])


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_each_speeds_up_our_solvers_and_scipys(kind, dtype, rng):
    A, b = definite(rng, 24, dtype), draw(rng, (576, 2), dtype)
    method = "cg" if kind in HERMITIAN else "gmres"
    plain = sk.solve(A, b, method=method, preconditioner=None)
    by_name = sk.solve(A, b, method=method, preconditioner=kind.name)
    built = sk.solve(A, b, preconditioner=kind(A))
    assert (built.method, built.preconditioner) == (method, kind.name)
    assert_array_equal(built.iterations, by_name.iterations)
    assert np.all(
        by_name.iterations < (0.9 if kind in (Jacobi, BlockJacobi) else 0.4) * plain.iterations
    )
    x, info = getattr(sl, method)(
        A, b[:, 0], M=kind(A), rtol=1e-4, maxiter=by_name.iterations[0] + 3
    )
    assert info == 0
    assert relative_residual(A, x, b[:, 0]) < 2e-4


@pytest.mark.parametrize("kind", HERMITIAN)
@pytest.mark.parametrize("sign", [1, -1])
def test_those_for_cg_are_hermitian_and_definite(kind, sign, rng):
    M = dense(kind(sign * definite(rng, 20, np.complex128)))
    assert_allclose(M, M.conj().T, atol=1e-12)
    assert np.linalg.eigvalsh(sign * M).min() > 0


@pytest.mark.parametrize("kind", [Jacobi, BlockJacobi, ILU0, ThresholdILU])
def test_adjoints(kind, rng):
    A = general(rng, 6, np.complex128)
    M = kind(A[rng.permutation(36)] if kind is ThresholdILU else A)
    assert_allclose(dense(M.H), dense(M).conj().T, atol=1e-12)


@pytest.mark.parametrize("scale", [1.0, 1e100])
@pytest.mark.parametrize("blocksize", [1, 2])
def test_the_adjoint_of_a_cycle_of_several_levels(scale, blocksize, rng):
    A = laplacian(40, 40)
    M = Multigrid(scale * ((1 + 0.2j) * A + 0.4 * sp.tril(A, -1)), blocksize=blocksize)
    u, v = draw(rng, (2, 1600), np.complex128)
    assert_allclose(np.vdot(M.H @ u, v), np.vdot(u, M @ v), rtol=1e-10)


def test_operands_that_do_not_fit_are_named():
    A = laplacian(5)
    with pytest.raises(ValueError, match=r"shape \(5,\).*diags_array"):
        sk.solve(A, np.ones(5), preconditioner=1 / A.diagonal())
    if np.finfo(np.longdouble).eps < np.finfo(float).eps:
        with pytest.raises(TypeError, match="double precision"):
            Jacobi(A) @ np.ones(5, np.longdouble)


@pytest.mark.filterwarnings("ignore:The problem size")
def test_lobpcg_takes_an_operator_that_is_too_small_to_iterate_on(rng):
    A = laplacian(10)
    values, _ = sl.lobpcg(sk.from_scipy(A).to("cpu"), draw(rng, (10, 3)), largest=False)
    assert_allclose(values, np.linalg.eigvalsh(A.toarray())[:3])


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("power", [-900, 40, 900])
def test_scale_carries_through_exactly(kind, power, rng):
    A, x = definite(rng, 20), draw(rng, 400, np.complex128)
    expected, found = kind(A) @ x, kind(A * 2.0**power) @ x * 2.0**power
    assert np.linalg.norm(found - expected) < 1e-14 * np.linalg.norm(expected)
    scaled = sk.solve(A * 2.0**power, x.real, preconditioner=kind.name).x
    assert relative_residual(A, scaled * 2.0**power, x.real) <= 1e-8


@pytest.mark.parametrize("kind", ALL)
def test_unsorted_duplicates_and_the_callers_arrays_are_respected(kind, rng):
    A = definite(rng, 20)
    halves = np.tile(A.data.reshape(-1, 1), 2).ravel() / 2
    messy = sp.csr_array((halves, np.repeat(A.indices, 2), 2 * A.indptr))
    for matrix in A, messy:
        for array in matrix.data, matrix.indices, matrix.indptr:
            array.flags.writeable = False
    x = draw(rng, 400)
    assert_allclose(kind(messy) @ x, kind(A) @ x, rtol=1e-9)


def test_block_jacobi_inverts_the_blocks_and_a_short_last_one(rng):
    A = general(rng, 5, np.complex128).toarray()
    blocks = [np.linalg.inv(A[i : i + 4, i : i + 4]) for i in range(0, 25, 4)]
    assert_allclose(
        dense(BlockJacobi(A, blocksize=4)), scipy.linalg.block_diag(*blocks), atol=1e-14
    )


def test_nodes_are_read_off_the_pattern():
    plane = linear_elasticity((20, 20), format="csr")[0]
    plane.eliminate_zeros()
    solid = sp.kron(laplacian(10, 12), np.ones((3, 3)), format="csr")
    nine_point = sp.kron(laplacian(30), laplacian(30), format="csr")
    with_zeros = linear_elasticity((18, 18), format="csr")[0]  # Blocks of 3 are two thirds full.
    matrices = plane, with_zeros, solid, nine_point, laplacian(600), laplacian(12, 12, 12)
    cpu = sk.kernels.get_backend("cpu")
    sizes = [Sample.of(cpu, cpu.algebra.put(A)).unknowns_per_node() for A in matrices]
    assert sizes == [2, 2, 3, 1, 1, 1]


@pytest.mark.parametrize(("kind", "make"), [(IncompleteCholesky, definite), (ILU0, general)])
def test_zero_fill_factors_reproduce_the_matrix_on_its_pattern(kind, make, rng):
    A = make(rng, 7, np.complex128)
    product = np.linalg.inv(dense(kind(A)))
    assert_allclose(product[A.nonzero()], A.toarray()[A.nonzero()])
    assert np.abs(product - A.toarray()).max() > 0.1


def test_incomplete_cholesky_shifts_when_it_breaks_down():
    # Positive definite, but its last incomplete pivot is negative (D. S. Kershaw, 1978).
    A = np.array([[3.0, -2, 0, 2], [-2, 3, -2, 0], [0, -2, 3, -2], [2, 0, -2, 3]])
    M = IncompleteCholesky(A)
    assert 0 < M.shift < 1
    assert np.linalg.eigvalsh(dense(M)).min() > 0
    assert_allclose(np.linalg.inv(dense(M)).diagonal(), 3 * (1 + M.shift))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_threshold_ilu_takes_scrambled_and_badly_scaled_rows(dtype, rng):
    R, C = (sp.diags_array(10.0 ** rng.uniform(-5, 5, 400)) for _ in range(2))
    A = (R @ general(rng, 20, dtype) @ C).tocsr()[rng.permutation(400)]
    result = sk.solve(A, A @ (1 / C.diagonal()), preconditioner="ilu")
    assert result.iterations < 15
    assert_allclose(C @ result.x, 1, rtol=1e-5)


def test_the_chebyshev_polynomial_is_one(rng):
    """Its error polynomial is bounded on the spectrum by the reciprocal of a Chebyshev one."""
    A = laplacian(30) + sp.eye_array(30)  # The spectrum lies in (1, 5).
    for degree in 2, 5:
        errors = np.linalg.eigvals(np.eye(30) - dense(Chebyshev(A, degree=degree)) @ A.toarray())
        assert np.abs(errors).max() < 1.2 / np.cosh(degree * np.arccosh(6.5 / 4.5))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["block_jacobi", "chebyshev", "amg"])
def test_these_stay_on_the_device(device, name, rng):
    A, b = (
        definite(rng, 19, np.float32) + sp.eye_array(361, dtype=np.float32),
        draw(rng, 361, np.float32),
    )
    result = sk.solve(A, b, preconditioner=name, device=device)
    on_host = sk.solve(A, b, preconditioner=name)
    assert [attempt.device.partition(":")[0] for attempt in result.attempts] == [device]
    assert result.iterations <= on_host.iterations + 2
    assert relative_residual(A, result.x, b) <= 1e-5


@pytest.mark.parametrize(
    "options", [*({"preconditioner": name} for name in ("ic", "ilu0", "ilu")), {"method": "direct"}]
)
def test_host_only_choices_say_so_on_a_device(options):
    with pytest.raises(ValueError, match="only on the host"):
        sk.solve(laplacian(5), np.ones(5), device="neuron-emu", **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Jacobi(sp.eye_array(3, k=1)), "zero in row 0"),
        (lambda: ILU0(sp.eye_array(3, k=1)), "zero in row 0"),
        (lambda: BlockJacobi(np.ones((4, 4)), blocksize=2), "rows 0 to 1 is singular"),
        (lambda: IncompleteCholesky(np.triu(np.ones((3, 3)))), "Hermitian"),
        (lambda: IncompleteCholesky(np.diag([1.0, -1])), "both signs"),
        (lambda: Chebyshev(np.triu(np.ones((3, 3)))), "Hermitian"),
        (lambda: Chebyshev(np.eye(3), degree=0), "degree"),
        (lambda: Multigrid(sl.aslinearoperator(np.eye(3))), "entries of A"),
        (lambda: Multigrid(np.eye(3), blocksize=2), "does not divide"),
        (lambda: Multigrid(np.eye(3), near_null_space=np.ones(4)), r"near_null_space.*\(4,\)"),
        (lambda: ThresholdILU(np.eye(3), fill_factor=0.5), "at least 1"),
    ],
)
def test_unsuitable_input_is_explained(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_scipys_eigensolvers_take_operators_and_preconditioners(rng):
    S = laplacian(30, 29)
    op, exact = sk.from_scipy(S).to("cpu"), np.linalg.eigvalsh(S.toarray())
    assert_allclose(sl.eigsh(op, k=2, v0=draw(rng, 870))[0], exact[-2:])
    values, _ = sl.lobpcg(
        op, draw(rng, (870, 2)), M=Multigrid(S), largest=False, tol=1e-7, maxiter=60
    )
    assert_allclose(values, exact[:2])
