"""`svds` and `lstsq` on streamed matrices, against LAPACK, and how often they read the file."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import sparsekit as sk
from sparsekit.files._streaming.lines import Lines
from tests.files.helpers import anndata_file, random_matrix
from tests.helpers import DEVICES


@pytest.fixture
def counted(path, monkeypatch):
    """Calls a function on a matrix in a file. Gives its result, and the number of passes."""
    entries, read = [], Lines.read

    def noted(*arguments):
        entries.append(len((block := read(*arguments)).values))
        return block

    def call(function, matrix, *arguments, max_memory=1, **options):
        entries.clear()
        with sk.open(anndata_file(path, matrix), max_memory=max_memory) as F:
            return function(F, *arguments, **options), sum(entries) / matrix.nnz

    monkeypatch.setattr(Lines, "read", noted)
    return call


def assert_components(result, D, rtol=1e-10):
    U, s, Vh = result
    assert_allclose(s, np.linalg.svd(D, compute_uv=False)[: len(s)], rtol=rtol)
    assert_allclose(D @ Vh.conj().T / s, U, atol=1e3 * rtol)
    assert_allclose(D.conj().T @ U / s, Vh.conj().T, atol=1e3 * rtol)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    ("shape", "format", "density", "passes"),
    [
        ((600, 130), "csr", 0.1, 2),
        ((600, 40), "csr", 0.6, 2),
        ((600, 130), "csc", 0.1, 4),  # each reads it twice, to sort it by rows
        ((130, 600), "csc", 0.1, 3),  # one more for the means
    ],
)
def test_components_from_a_gram_matrix(counted, rng, dtype, shape, format, density, passes):
    A = random_matrix(rng, shape, dtype, format, density)
    A.data += 1
    result, found = counted(sk.svds, A, 5, center=True)
    assert_components(result, A.toarray() - A.mean(0))
    assert found == passes


@pytest.mark.parametrize(("shape", "format"), [((500, 400), "csr"), ((400, 500), "csc")])
def test_without_room_for_one_a_step_is_a_pass(counted, rng, shape, format):
    A = random_matrix(rng, shape, complex, format, 0.02)
    result, passes = counted(sk.svds, A, 4, center=True)
    assert_components(result, A.toarray() - A.mean(0))
    assert passes == result.iterations + 3 < 30


def test_values_that_squaring_would_lose(counted, rng):
    A = sp.csr_array(random_matrix(rng, (200, 12), density=0.5) * np.logspace(0, -9, 12))
    assert_allclose(counted(sk.svds, A, 12)[0].s, np.linalg.svd(A.toarray())[1], rtol=1e-5)


def test_a_constant_column_does_not_pass_for_a_component(counted, rng):
    """Centring its square leaves noise, and its direction is a true singular vector, of zero."""
    D = np.zeros((1000, 6))
    D[:500, 1:] = rng.normal(size=(500, 5))
    D[500:, 1:] = -D[:500, 1:]
    for constant in 1e9 * (1 + rng.random(6)):
        D[:, 0] = constant
        found = counted(sk.svds, sp.csr_array(D), 2, center=True)[0]
        assert_allclose(found.s, np.linalg.svd(D[:, 1:])[1][:2], rtol=1e-3)


@pytest.mark.parametrize("mean", [1e3, 1e6])
def test_a_square_that_drowns_in_the_means_is_soon_given_up(counted, rng, mean):
    D = mean + 1e-3 * rng.normal(size=(300, 150)) * np.geomspace(1, 1e-3, 150)
    result, passes = counted(sk.svds, sp.csr_array(D), 3, center=True, maxiter=50)
    assert_allclose(result.s, np.linalg.svd(D - D.mean(0))[1][:3], rtol=1e-5)
    assert passes < 30


@pytest.mark.parametrize("is_wide", [False, True])
def test_long_vectors_are_held_only_in_their_own_type(counted, rng, is_wide):
    A = random_matrix(rng, (20_001, 30), "f4", density=0.05)
    A = A.T if is_wide else A
    counted(sk.svds, A, 25)  # loads the kernels
    tracemalloc.start()
    result = counted(sk.svds, A, 25, max_memory=0.2)[0]
    held, peak = np.array(tracemalloc.get_traced_memory()) / (20_001 * 25 * A.dtype.itemsize)
    tracemalloc.stop()
    assert_components(result, A.toarray().astype(float), rtol=2e-7)
    assert (result.U.dtype, held < 1.2, peak < 1.5) == ("f4", True, True)


def test_single_precision_complex_vectors(counted, rng):
    A = random_matrix(rng, (61, 15), "c8")
    assert_components(counted(sk.svds, A, 3)[0], A.toarray().astype(complex), rtol=2e-7)


def test_extreme_values(counted, rng):
    A = random_matrix(rng, (60, 20))
    for factor in 1e200, 1e-200:
        s = counted(sk.svds, A * factor, 2)[0].s
        assert_allclose(s / factor, np.linalg.svd(A.toarray())[1][:2])
    A.data[5] = np.nan
    with pytest.raises(ValueError, match="nan"):
        counted(sk.svds, A, 2)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("shape", "damp"), [((300, 60), 0), ((300, 60), 0.1), ((60, 300), 0)])
def test_least_squares_from_a_gram_matrix(counted, rng, dtype, shape, damp):
    A, n = random_matrix(rng, shape, dtype), shape[1]
    A = A @ sp.diags_array([1.0, 0.9], offsets=[0, 1], shape=(n, n))
    b = rng.normal(size=shape[0]) + 1j * rng.normal(size=shape[0])
    result, passes = counted(sk.lstsq, sp.csr_array(A), b, damp)
    stacked = np.vstack([A.toarray(), damp * np.eye(n)]), np.r_[b, np.zeros(n)]
    assert_allclose(result.x, np.linalg.lstsq(*stacked)[0], atol=1e-10)
    assert (result.method, passes <= 16) == ("factors", True)


def test_least_squares_with_dependent_columns(counted, rng):
    A, b = random_matrix(rng, (200, 20)), rng.normal(size=200)
    A = sp.hstack([A, A[:, :3], 0 * A[:, :1]], format="csr")
    expected = A @ np.linalg.lstsq(A.toarray(), b)[0]
    assert_allclose(A @ counted(sk.lstsq, A, b)[0].x, expected, atol=1e-9)


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs Triton")
@pytest.mark.parametrize(("shape", "dtype"), [((30, 7), float), ((7, 30), complex)])
def test_on_cuda(counted, rng, shape, dtype):
    A, b = random_matrix(rng, shape, dtype, density=0.6), rng.normal(size=shape[0])
    result = counted(sk.svds, A, 2, center=True, device="cuda")[0]
    assert_components(result, A.toarray() - A.mean(0))
    x = counted(sk.lstsq, A, b, device="cuda")[0].x
    assert_allclose(x, np.linalg.lstsq(A.toarray(), b)[0], atol=1e-10)
