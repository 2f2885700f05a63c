"""The four Krylov methods, through `solve`, against dense solves and SciPy's iterates."""

import csv
import tracemalloc

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import scipy.sparse.linalg as sl
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sparsekit as sk
from tests.helpers import double, draw, laplacian, relative_residual

METHODS = ["cg", "gmres", "bicgstab", "minres"]
every_method = pytest.mark.parametrize("method", METHODS)


def suited_to(method, rng, n, dtype):
    """A well-conditioned matrix that needs all that the method offers."""
    R = sp.random_array((n, n), density=min(1, 4 / n), rng=rng, dtype=dtype).tocsr()
    R = R + R.T.conj() if method in ("cg", "minres") else R
    signs = rng.choice([-1, 1], n) if method == "minres" else 1
    return (R + sp.diags_array(signs * (1.5 * abs(R).sum(1) + rng.uniform(1, 9, n)))).astype(dtype)


@given(
    method=st.sampled_from(METHODS),
    preconditioner=st.sampled_from([None, "jacobi", "matrix", "function"]),
    n=st.integers(1, 150),
    columns=st.sampled_from([(), (1,), (3,)]),
    dtype=st.sampled_from([np.float32, np.float64, np.complex64, np.complex128]),
    format=st.sampled_from(["csr", "csc", "coo"]),
    seed=st.integers(0, 1000),
)
def test_random_systems(method, preconditioner, n, columns, dtype, format, seed):
    rng = np.random.default_rng(seed)
    S, b = suited_to(method, rng, n, dtype).asformat(format), draw(rng, (n, *columns), dtype)
    inverse = sp.diags_array(1 / abs(S.diagonal()))
    M = {"matrix": inverse, "function": sl.aslinearoperator(inverse)}.get(
        preconditioner, preconditioner
    )
    result = sk.solve(S, b, method=method, preconditioner=M, restart=10)
    rtol = 1e-5 if np.finfo(dtype).bits == 32 else 1e-8
    assert (result.x.shape, result.x.dtype, result.method) == (b.shape, dtype, method)
    assert np.all(result.converged)
    assert_allclose(result.residual, relative_residual(S, result.x, b), rtol=1e-5, atol=1e-15)
    exact = np.linalg.solve(double(S.toarray()), b)
    assert np.linalg.norm(result.x - exact) <= 50 * rtol * np.linalg.norm(exact)


@every_method
@pytest.mark.parametrize("preconditioned", [False, True])
def test_iterates_are_scipys(method, preconditioned, rng):
    S, b = suited_to(method, rng, 200, np.float64), draw(rng, 200)
    M = sp.diags_array(rng.uniform(0.5, 2, 200)) if preconditioned else None
    ours = sk.solve(S, b, method=method, preconditioner=M, maxiter=6, restart=3, check=False)
    if method == "gmres":
        right = M if preconditioned else sp.eye_array(200)
        theirs = right @ sl.gmres(S @ right, b, rtol=0, restart=3, maxiter=2)[0]
    else:
        theirs = getattr(sl, method)(S, b, rtol=0, maxiter=6, M=M)[0]
    assert (ours.status, ours.iterations) == ("iteration_limit", 6)
    assert_allclose(ours.x, theirs, atol=1e-11)


@every_method
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_history_is_the_residual_of_each_iterate(method, dtype, rng):
    S, b, iterates = suited_to(method, rng, 100, dtype), draw(rng, 100, dtype), []
    result = sk.solve(
        S, b, method=method, preconditioner="jacobi", restart=7, callback=iterates.append
    )
    assert len(iterates) == result.iterations
    true = [1, *(relative_residual(S, x, b) for x in iterates)]
    assert_allclose(result.history, true, rtol=1e-4, atol=1e-14)


@every_method
@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.parametrize(
    ("dtype", "powers"),
    [
        (np.float64, [(900, 0), (-900, 0), (0, 1000), (0, -960), (-1000, -980), (77, -31)]),
        (np.float32, [(110, 60), (-90, 0), (0, 120), (-80, -90)]),
    ],
)
def test_the_answer_does_not_depend_on_scale(
    method, preconditioner, matrix_free, dtype, powers, rng
):
    S, b = suited_to(method, rng, 60, dtype), draw(rng, 60, dtype)

    def solve(matrix_power, b_power):
        A = S * dtype(2.0**matrix_power)
        if matrix_free:
            A, diagonal = sl.aslinearoperator(A), A.diagonal
            A.diagonal = diagonal
        return sk.solve(A, np.ldexp(b, b_power), method=method, preconditioner=preconditioner)

    expected = solve(0, 0)
    for matrix_power, b_power in powers:
        result = solve(matrix_power, b_power)
        assert result.iterations == expected.iterations
        assert_allclose(np.ldexp(result.x, matrix_power - b_power), expected.x, rtol=1e-6)


@every_method
def test_nothing_left_to_solve(method):
    A, exact = laplacian(3), np.array([1.0, 2.0, 3.0])
    for matrix, b, x0, x, steps in [
        (A, A @ exact, exact, exact, 0),
        (A, np.zeros(3), np.ones(3), np.zeros(3), 0),
        (2 * sp.eye_array(3), exact, None, exact / 2, 1),
        (sp.csr_array((0, 0)), np.zeros(0), None, np.zeros(0), 0),
    ]:
        result = sk.solve(matrix, b, method=method, x0=x0)
        assert (result.converged, result.iterations) == (True, steps)
        assert_allclose(result.x, x)


@every_method
def test_each_right_hand_side_has_its_own_verdict(method, rng):
    A = laplacian(100)
    eigenvector = np.sin(np.arange(1, 101) * 7 * np.pi / 101)
    b = np.stack([draw(rng, 100), np.zeros(100), 1e-200 * eigenvector], axis=1)
    with pytest.raises(sk.ConvergenceError, match=r"2 of 3 columns converged. Column 0") as caught:
        sk.solve(A, b, method=method, maxiter=9)
    result = caught.value.result
    assert list(result.status) == ["iteration_limit", "converged", "converged"]
    assert_array_equal(result.converged, [False, True, True])
    assert_array_equal(result.iterations, [9, 0, 1])
    for j in range(3):
        alone = sk.solve(A, b[:, j], method=method, maxiter=9, check=False)
        assert_allclose(result.x[:, j], alone.x, rtol=1e-9)


def test_cg_takes_a_step_for_each_distinct_eigenvalue():
    result = sk.solve(sp.diags_array([1.0, 2, 2, 5]), np.ones(4), method="cg", preconditioner=None)
    assert result.iterations == 3
    assert_allclose(result.x, [1, 0.5, 0.5, 0.2])


def test_cg_takes_a_negative_definite_matrix():
    assert_allclose(sk.solve(-laplacian(3), [-1.0, 0, -1], method="cg").x, 1)


def test_complex_gmres_ends_within_n_steps():
    C = sp.csr_array([[2, 1j, 0], [1, 3j, 1], [0, 1 - 1j, 4]])
    result = sk.solve(C, C @ np.ones(3), method="gmres", preconditioner=None, rtol=1e-12)
    assert result.iterations <= 3
    assert_allclose(result.x, 1)


def test_gmres_maxiter_counts_steps_with_or_without_a_callback():
    A, b, seen = laplacian(100), np.ones(100), []
    options = {"method": "gmres", "restart": 20, "maxiter": 25, "check": False}
    quiet, watched = sk.solve(A, b, **options), sk.solve(A, b, callback=seen.append, **options)
    assert quiet.iterations == watched.iterations == len(seen) == 25
    assert_array_equal(quiet.x, seen[-1])
    assert quiet.residual < quiet.history[20] < 1


def test_gmres_is_flexible(rng):
    S, b = laplacian(20, 20), draw(rng, 400)
    inner = sl.LinearOperator(
        S.shape, lambda r: sl.cg(S, r, maxiter=rng.integers(2, 9))[0], dtype=float
    )
    result = sk.solve(S, b, method="gmres", preconditioner=inner)
    assert result.iterations < 30
    assert relative_residual(S, result.x, b) <= 1e-8


def test_gmres_keeps_its_basis_orthogonal_on_an_ill_conditioned_matrix():
    S = sp.diags_array([np.logspace(-9, 0, 60), np.full(59, 1e-10)], offsets=[0, 1])
    result = sk.solve(S, np.ones(60), method="gmres", preconditioner=None, restart=60, rtol=1e-6)
    assert result.iterations <= 60


def test_bicgstab_restarts_after_a_breakdown():
    # The residual after one step is exactly orthogonal to the first.
    A, b = sk.from_dense([[1.0, 0, 0], [1, 2, 0], [1, 1, 4]]), np.array([1.0, 0, 0])
    assert sl.bicgstab(A, b)[1] < 0
    assert_allclose(sk.solve(A, b, method="bicgstab", preconditioner=None).x, [1, -1 / 2, -1 / 8])


@pytest.mark.parametrize(
    ("method", "vectors"), [("cg", 7), ("bicgstab", 11), ("minres", 11), ("gmres", 17)]
)
def test_memory_is_bounded_and_steps_allocate_no_vectors(method, vectors, monkeypatch):
    A, b = sk.from_scipy(laplacian(300, 300)), np.ones(90_000)
    options = {"method": method, "preconditioner": "jacobi", "restart": 10, "check": False}
    packed = A.to("cpu").nbytes
    sk.solve(A, b, maxiter=25, **options)
    tracemalloc.start()
    try:
        sk.solve(A, b, maxiter=25, **options)
        assert tracemalloc.get_traced_memory()[1] <= packed + vectors * b.nbytes

        backend, growth = sk.kernels.get_backend("cpu"), []
        run = backend.run

        def measured(*arguments):
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            values = run(*arguments)
            growth.append(tracemalloc.get_traced_memory()[1] - before)
            return values

        monkeypatch.setattr(backend, "run", measured)
        sk.solve(A, b, maxiter=25, **options)
    finally:
        tracemalloc.stop()
    assert max(growth[1:]) < b.nbytes / 10


def test_collection_matrices_converge_wherever_scipy_does(data_dir):
    with (data_dir / "matrices" / "INDEX.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    cases = [
        (row, key)
        for row in rows
        for key in ("plain", "jacobi")
        if row[f"{key}_status"] == "converged"
    ]
    assert len(cases) == 26
    for row, key in cases:
        S = scipy.io.mmread(data_dir / "matrices" / f"{row['name']}.mtx.gz", spmatrix=False).tocsr()
        b, method = S @ np.ones(S.shape[0]), row["solver"].partition("(")[0]
        # SciPy stops on the residual alone, and so does a solve with such an atol.
        options = {"preconditioner": key if key == "jacobi" else None, "method": method}
        result = sk.solve(S, b, atol=1.0001e-8 * np.linalg.norm(b), **options)
        assert relative_residual(S, result.x, b) <= 1.0001e-8, row["name"]
        if method == "cg":
            assert result.iterations <= 1.1 * int(row[f"{key}_iters"]), row["name"]
