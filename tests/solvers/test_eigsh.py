import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import scipy.sparse.linalg as sl
from numpy.testing import assert_allclose

import sparsekit as sk
from sparsekit.solvers._eigen import policy
from tests.helpers import DEVICES, draw, laplacian, neumann

on_cuda = pytest.mark.skipif("cuda" not in DEVICES, reason="needs Triton")


def grid_values(*sizes):
    """The eigenvalues of `laplacian(*sizes)`, in rising order."""
    lines = [4 * np.sin(np.arange(1, n + 1) * np.pi / (2 * n + 2)) ** 2 for n in sizes]
    return np.sort(sum(np.ix_(*lines)), axis=None)


def hermitian(rng, n, dtype=np.float64):
    A = sp.random_array((n, n), density=4 / n, rng=rng, format="csr")
    A = A._with_data(draw(rng, A.nnz, dtype))
    return (A + A.conj().T + sp.diags_array(draw(rng, n))).tocsr()


def mass(n):
    return sp.diags_array([1.0, 4.0, 1.0], offsets=[-1, 0, 1], shape=(n, n), format="csr")


def picked(values, k, which, sigma=None):
    keys = values if sigma is None else 1 / (values - sigma)
    order = np.argsort(abs(keys) if which[1] == "M" else keys)
    low = {"S": k, "L": 0, "B": k // 2}[which[0]]
    return np.sort(values[np.r_[order[:low], order[len(order) - k + low :]]])


def assert_pairs(result, expected, A, M=None, atol=1e-12):
    values, V = result
    MV = V if M is None else M @ V
    assert_allclose(values, expected, rtol=1e-9, atol=atol)
    assert_allclose(V.conj().T @ MV, np.eye(len(values)), atol=1e-11)
    misses = np.linalg.norm(A @ V - MV * values, axis=0) / np.linalg.norm(MV, axis=0)
    assert np.all(misses <= 1e-8 * abs(values) + 10 * atol)


@pytest.fixture
def no_factors(monkeypatch):
    """As for a matrix whose factors would not fit."""
    monkeypatch.setattr(policy.Policy, "_factor_seconds", np.inf)


@pytest.mark.parametrize("n", [30, 200])
@pytest.mark.parametrize("sigma", [None, 0.3])
@pytest.mark.parametrize("which", ["LM", "SM", "LA", "SA", "BE"])
@pytest.mark.parametrize(("dtype", "has_mass"), [(np.float64, True), (np.complex128, False)])
def test_every_choice_matches_lapack(n, sigma, which, dtype, has_mass, rng):
    A, M = hermitian(rng, n, dtype), mass(n) if has_mass else None
    exact = scipy.linalg.eigvalsh(A.toarray(), M.toarray() if has_mass else None)
    assert_pairs(sk.eigsh(A, 5, M, sigma, which), picked(exact, 5, which, sigma), A, M)


@pytest.mark.parametrize(("which", "sigma"), [("BE", None), ("LA", 0.3), ("SA", 0.3), ("BE", 0.3)])
def test_the_arguments_mean_what_they_do_in_scipy(which, sigma, rng):
    A = hermitian(rng, 150)
    theirs = sl.eigsh(A, 3, None, sigma, which, draw(rng, 150))[0]
    assert_allclose(sk.eigsh(A, 3, None, sigma, which)[0], np.sort(theirs))


@pytest.mark.parametrize("options", [{}, {"which": "SA"}, {"sigma": 2.0}])
def test_a_cube_has_values_that_occur_six_times(options):
    A = laplacian(8, 8, 8)
    result = sk.eigsh(A if options else sl.aslinearoperator(A), 20, **options)
    exact = picked(grid_values(8, 8, 8), 20, options.get("which", "LM"), options.get("sigma"))
    assert_pairs(result, exact, A)
    assert result.method == ("shift-invert" if options else "lanczos")


@pytest.mark.parametrize("wrap", [sp.csr_array, sl.aslinearoperator])
@pytest.mark.parametrize("which", ["LA", "SA"])
@pytest.mark.parametrize("spread", [0, 1e-11, 1e-7])
def test_every_member_of_a_cluster_is_found(wrap, which, spread):
    A = sp.block_diag([(1 + spread * i) * laplacian(20) for i in range(11)], format="csr")
    exact = picked(np.linalg.eigvalsh(A.toarray()), 13, which)
    assert_allclose(sk.eigsh(wrap(A), 13, which=which).values, exact, rtol=1e-8)


@pytest.mark.parametrize("factor", [0, 3])
@pytest.mark.parametrize("which", ["LM", "SM", "SA", "BE"])
def test_a_multiple_of_the_identity(factor, which):
    A = factor * sp.eye_array(150, format="csr")
    assert_pairs(sk.eigsh(A, 5, which=which), np.full(5, factor), A)


@pytest.mark.parametrize("options", [{"sigma": 0}, {"which": "SM"}, {"which": "SA"}])
@pytest.mark.parametrize("lobpcg", [False, True])
def test_a_graph_has_a_zero_for_each_component(options, lobpcg, request):
    if lobpcg:
        request.getfixturevalue("no_factors")
    A = sp.block_diag([neumann(15, 14), neumann(9, 8), neumann(50), [[0]]], format="csr")
    result = sk.eigsh(A, 7, **options)
    assert_pairs(result, np.linalg.eigvalsh(A.toarray())[:7], A)
    assert (result.method == "lobpcg") == lobpcg
    assert result.residuals.max() <= 1e-8


def test_a_huge_value_does_not_hide_the_copies_of_a_small_one(rng):
    values = np.r_[np.linspace(0, 1.9, 290), [2.0] * 9, 1e7]
    result = sk.eigsh(sp.diags_array(rng.permutation(values)), 12)
    assert_allclose(result.values, values[-12:], rtol=1e-8)


@pytest.mark.parametrize(("which", "sigma"), [("LA", 7.8), ("SA", -1), ("BE", 9)])
def test_too_few_values_on_one_side_of_sigma(which, sigma):
    A = laplacian(11, 10)
    assert_pairs(
        sk.eigsh(A, 4, None, sigma, which), picked(grid_values(11, 10), 4, which, sigma), A
    )


@pytest.mark.parametrize(("which", "lobpcg"), [("LA", False), ("SA", False), ("SA", True)])
def test_a_spectrum_that_is_crowded_far_from_zero(which, lobpcg, request):
    if lobpcg:
        request.getfixturevalue("no_factors")
    values, V = sk.eigsh(laplacian(13, 11) + 1e9 * sp.eye_array(143), 3, which=which)
    assert_allclose(values - 1e9, picked(grid_values(13, 11), 3, which), atol=1e-5)
    assert abs(laplacian(13, 11) @ V - V * (values - 1e9)).max() < 1e-4


@pytest.mark.parametrize(("n", "every"), [(30, 2), (400, 2), (400, 80)])
@pytest.mark.parametrize("options", [{"sigma": 0}, {"which": "SA"}])
def test_unknowns_without_mass(n, every, options):
    K, M = 1e11 * laplacian(n), sp.diags_array(1e-9 * (np.arange(n) % every == 1))
    exact = 1 / scipy.linalg.eigvalsh(M.toarray(), K.toarray())[:-5:-1]
    assert_pairs(sk.eigsh(K, 4, M, **options), exact, K, M)
    for k, infinite in (4, {}), (n // every + 1, options):
        with pytest.raises(ValueError, match="infinite"):
            sk.eigsh(K, k, M, **infinite)


@pytest.mark.parametrize("wrap", [sp.csr_array, sk.Operator, sl.aslinearoperator])
def test_every_kind_of_mass(wrap):
    A, M = laplacian(12, 11), mass(132)
    exact = scipy.linalg.eigvalsh(A.toarray(), M.toarray())[-3:]
    assert_pairs(sk.eigsh(A, 3, wrap(M.astype(np.float32))), exact, A, M)


def test_slight_masses_beside_large_ones():
    K, M = laplacian(30), sp.diags_array(np.tile([1, 1e-20], 15))
    exact = 1 / scipy.linalg.eigvalsh(M.toarray(), K.toarray())[:-5:-1]
    assert_pairs(sk.eigsh(K, 4, M, sigma=0), exact, K, M)


def test_a_penalty_does_not_push_the_values_of_its_part_out_of_sight(rng):
    Q = np.linalg.qr(draw(rng, (12, 12)))[0]
    part = Q * np.arange(1, 13) @ Q.T
    part[5, 5] = 1e30
    free = np.delete(np.delete(part, 5, 0), 5, 1)
    A = sp.block_diag([part, sp.diags_array([20.0, 21, 22])])
    assert_allclose(sk.eigsh(A, 2, sigma=0).values, np.linalg.eigvalsh(free)[:2])
    assert_allclose(sk.eigsh(A, 5).values, [np.linalg.eigvalsh(free)[-1], 20, 21, 22, 1e30])


def test_sigma_may_be_an_eigenvalue():
    A = sp.diags_array(np.arange(300.0))
    assert_pairs(sk.eigsh(A, 5, sigma=100), np.arange(98, 103), A)


@pytest.mark.parametrize("sign", [1, -1, 1 + 0j])
def test_lobpcg_takes_few_steps(sign, no_factors):
    A, M = sign * laplacian(12, 12, 12), 3 * sp.eye_array(12**3)
    result = sk.eigsh(A, 10, M, which="SM")
    assert_pairs(result, np.sort(sign.real * grid_values(12, 12, 12)[:10] / 3), A, M)
    assert (result.method, result.iterations < 50) == ("lobpcg", True)


@pytest.mark.parametrize("lobpcg", [False, True])
@pytest.mark.parametrize("which", ["SA", "SM"])
def test_a_positive_diagonal_may_hide_negative_values(lobpcg, which, request):
    if lobpcg:
        request.getfixturevalue("no_factors")
    A = laplacian(15, 14) - 0.7 * sp.eye_array(210)
    assert_pairs(sk.eigsh(A, 4, which=which), picked(grid_values(15, 14) - 0.7, 4, which), A)


@pytest.mark.parametrize(("n", "lobpcg"), [(20, False), (400, False), (400, True)])
def test_penalties_do_not_loosen_the_verdict(n, lobpcg, request):
    if lobpcg:
        request.getfixturevalue("no_factors")
    A = laplacian(n + 2).tolil()
    A[0, 0] = A[-1, -1] = 1e30
    assert_allclose(sk.eigsh(A, 3, which="SA").values, grid_values(n)[:3], rtol=1e-9)


@pytest.mark.parametrize("lobpcg", [False, True])
def test_single_precision_does_not_loosen_the_verdict(lobpcg, request):
    if lobpcg:
        request.getfixturevalue("no_factors")
    A = laplacian(3000, dtype=np.float32)
    assert_allclose(sk.eigsh(A, 3, which="SA").values, grid_values(3000)[:3], rtol=2e-7)


def test_asymmetry_and_products_that_are_rounded_to_single_precision(rng):
    A, exact = laplacian(13, 11, dtype=np.float32), grid_values(13, 11)
    rounded = sl.LinearOperator(A.shape, lambda x: A @ x.astype(np.float32), dtype=np.float32)
    skewed = A._with_data(A.data * (1 + 1e-7 * draw(rng, A.nnz, np.float32)))
    for given in rounded, skewed:
        assert_allclose(sk.eigsh(given, 3, which="SA", rtol=0).values, exact[:3], rtol=1e-5)


def test_a_crowded_end_goes_over_to_factors():
    result = sk.eigsh(laplacian(5000), 3)
    assert_pairs(result, grid_values(5000)[-3:], laplacian(5000))
    assert (result.method, result.iterations < 400) == ("shift-invert", True)


@pytest.mark.parametrize(("a", "m"), [(1e200, 1), (1e-200, 1e-150), (1e30, 1e-30)])
@pytest.mark.parametrize("which", ["LM", "SM"])
def test_units_do_not_matter(a, m, which):
    A, M = laplacian(12, 11), mass(132)
    exact = picked(scipy.linalg.eigvalsh(A.toarray(), M.toarray()), 3, which)
    values, V = sk.eigsh(a * A, 3, m * M, which=which)
    assert_pairs((values * m / a, V * m**0.5), exact, A, M)


@pytest.mark.parametrize("which", ["LM", "SM"])
def test_every_kind_of_matrix(which, tmp_path):
    A, exact = laplacian(13, 11), picked(grid_values(13, 11), 3, which)
    sk.save(tmp_path / "A.h5", A)
    bare = sl.LinearOperator(A.shape, lambda x: A @ x, dtype=float)
    with sk.open(tmp_path / "A.h5") as streamed:
        for given in A.tocoo(), A.astype(int), A.toarray(), sk.Operator(A), bare, streamed:
            assert_pairs(sk.eigsh(given, 3, which=which), exact, A)
    values, V = sk.eigsh(A.astype(np.float32), 3, which=which)
    assert (values.dtype, V.dtype) == (np.float32, np.float32)
    assert_allclose(values, exact, rtol=1e-6)


@pytest.mark.parametrize("sigma", [0, 0.5])
def test_operators_too_large_for_lapack(sigma, monkeypatch):
    monkeypatch.setattr(policy, "_SMALL_WITHOUT_ENTRIES", 0)
    A, M = laplacian(10, 9), 2 * sp.eye_array(90)
    result = sk.eigsh(sl.aslinearoperator(A), 2, sl.aslinearoperator(M), sigma)
    assert_pairs(result, picked(grid_values(10, 9) / 2, 2, "LM", sigma), A, M)
    assert result.method == ("shift-invert" if sigma else "lanczos")


@pytest.mark.parametrize("make", [sk.solvers.Multigrid, lambda A: np.linalg.inv(A.toarray())])
def test_a_preconditioner_of_the_callers(make):
    A = laplacian(15, 14)
    result = sk.eigsh(sl.aslinearoperator(A), 3, which="SA", preconditioner=make(A))
    assert_pairs(result, grid_values(15, 14)[:3], A)
    assert result.method == "lobpcg"


def test_all_of_the_values(rng):
    A = hermitian(rng, 120)
    assert_pairs(sk.eigsh(A, 120), np.linalg.eigvalsh(A.toarray()), A)
    assert sk.eigsh([[2.0]], 1).values == 2


def test_failure_raises_with_the_true_residuals(capsys):
    A = laplacian(500)
    with pytest.raises(sk.ConvergenceError, match="Raise maxiter") as caught:
        sk.eigsh(A, 3, maxiter=5, progress=True)
    assert "iteration" in capsys.readouterr().err
    result = pickle.loads(pickle.dumps(caught.value)).result
    values, V = result
    assert (bool(result), result.status, result.iterations) == (False, "iteration_limit", 5)
    assert_allclose(result.residuals, np.linalg.norm(A @ V - V * values, axis=0) / values)
    assert not sk.eigsh(A, 3, maxiter=5, check=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"A": sp.triu(laplacian(150))}, "not symmetric.*remove those rows"),
        ({"M": np.ones(150)}, "diags_array"),
        ({"A": sp.eye_array(3, 4)}, "svds"),
        ({"A": np.nan * laplacian(9)}, "finite"),
        ({"A": sp.csr_array((0, 0))}, "at most the 0 rows"),
        ({"k": 151}, "at most the 150 rows"),
        ({"k": 0}, "k is 0"),
        ({"which": "LR"}, "expected one of"),
        ({"sigma": 1j}, "real number"),
        ({"rtol": -1}, "rtol"),
        ({"M": mass(3)}, "as many as A"),
        ({"M": -mass(150)}, "positive definite"),
        ({"M": mass(150) - 3.5 * sp.eye_array(150)}, "positive definite"),
        ({"preconditioner": mass(150)}, "nearest to zero"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        sk.eigsh(**{"A": laplacian(150), **options})


def test_a_mass_matrix_in_the_place_of_k_is_pointed_out():
    with pytest.raises(TypeError, match="as M="):
        sk.eigsh(laplacian(9), mass(9), sigma=0)


def test_trainium_says_that_it_does_not_run():
    with pytest.raises(NotImplementedError, match="lacks eigsh"):
        sk.eigsh(laplacian(9), 2, device="neuron-emu")


@on_cuda
@pytest.mark.parametrize("method", ["lanczos", "shift-invert", "lobpcg"])
def test_on_cuda(method, request):
    if method == "lobpcg":
        request.getfixturevalue("no_factors")
    values = np.r_[1, 2, np.linspace(20, 21, 101), 300, 400]
    coupling = sp.eye_array(105, k=1) * (0.01 if method == "lobpcg" else 0.01j)
    A = (sp.diags_array(values) + coupling + coupling.conj().T).tocsr()
    M = None if method == "lanczos" else mass(105) + 20 * sp.eye_array(105)
    which, sigma = {"lanczos": ("LM", None), "lobpcg": ("SA", None)}.get(method, ("LM", 0.05))
    result = sk.eigsh(sk.Operator(A, device="cuda"), 2, M, sigma, which)
    exact = scipy.linalg.eigvalsh(A.toarray(), None if M is None else M.toarray())
    assert_pairs(result, picked(exact, 2, which, sigma), A, M)
    assert result.method == method
