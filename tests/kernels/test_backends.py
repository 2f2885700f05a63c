"""One suite that holds every back end to SciPy and to NumPy in double precision."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import sparsekit as sk
from sparsekit.kernels import get_backend
from tests.helpers import (
    DEVICES,
    assert_product,
    double,
    draw,
    laplacian,
    relative_residual,
    with_blocks,
    with_row_lengths,
)

PAIRS = [(device, dtype) for device, dtypes in DEVICES.items() for dtype in dtypes]
pytestmark = pytest.mark.parametrize(
    ("device", "dtype"), PAIRS, ids=[f"{device}-{dtype.__name__}" for device, dtype in PAIRS]
)

MATRICES = {
    "ragged": lambda rng, t: with_row_lengths(rng, rng.integers(20, size=1301), 777, t),
    "long rows": lambda rng, t: with_row_lengths(rng, [0, 9000, 1, 0, 2500, *[2] * 130], 3001, t),
    "stencil": lambda rng, t: laplacian(53, 47, dtype=t),
    "one entry": lambda rng, t: sp.csr_array(draw(rng, (1, 1), t)),
    "no entries": lambda rng, t: sp.csr_array((5, 7), dtype=t),
    "no rows": lambda rng, t: sp.csr_array((0, 7), dtype=t),
    "no columns": lambda rng, t: sp.csr_array((5, 0), dtype=t),
    "small blocks": lambda rng, t: with_blocks(rng, (50, 41), (3, 2), t),
    "large blocks": lambda rng, t: with_blocks(rng, (3, 4), (128, 128), t, per_row=2),
}


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("columns", [(), (0,), (1,), (67,)], ids=str)
def test_products(device, dtype, name, columns, rng):
    matrix = MATRICES[name](rng, dtype)
    op = sk.from_scipy(matrix).to(device)
    dense = draw(rng, (matrix.shape[1], *columns), dtype)
    result = op @ dense
    assert result.dtype == dtype
    assert_product(result, matrix, dense)


@pytest.mark.parametrize("name", MATRICES)
def test_packing_loses_nothing(device, dtype, name, rng):
    matrix = MATRICES[name](rng, dtype)
    op = sk.from_scipy(matrix).to(device)
    unpacked = op.to_scipy()
    for array in "data", "indices", "indptr":
        assert_array_equal(getattr(unpacked, array), getattr(matrix, array))
    changed = matrix._with_data(draw(rng, matrix.data.shape, dtype))
    x = draw(rng, matrix.shape[1], dtype)
    assert_product(op.with_values(changed.data) @ x, changed, x)
    assert_product(op @ x, matrix, x)


def test_adjoint_and_scaled_products(device, dtype, rng):
    matrix = MATRICES["ragged"](rng, dtype)
    op = sk.from_scipy(matrix).to(device)
    y = draw(rng, matrix.shape[0], dtype)
    assert_product(op.H @ y, matrix.T.conj(), y)
    x = draw(rng, matrix.shape[1], dtype)
    both = sp.hstack([-2 * matrix._with_data(double(matrix.data)), sp.eye_array(len(y)) / 2])
    operands = np.concatenate([x, y])
    assert_product(sk.spmv(op, x, alpha=-2, beta=0.5, out=y), both.tocsr(), operands)
    assert_product(sk.spmv(op, x, out=np.full_like(y, np.nan)), matrix, x)


@pytest.mark.parametrize("name", ["ragged", "long rows", "stencil"])
def test_infinities_reach_only_the_rows_that_refer_to_them(device, dtype, name, rng):
    matrix = MATRICES[name](rng, dtype)
    x = draw(rng, matrix.shape[1], dtype)
    x[[0, 5, -1]] = np.inf, np.nan, -np.inf
    result, expected = sk.from_scipy(matrix).to(device) @ x, matrix @ x
    assert_array_equal(np.isnan(result), np.isnan(expected))
    assert_array_equal(np.isinf(result), np.isinf(expected))


@pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres"])
def test_solves(device, dtype, method, rng):
    matrix = (laplacian(12, 11) + sp.diags_array(rng.random(132) + 0.5)).astype(dtype)
    b = draw(rng, (132, 2), dtype)
    result = sk.solve(matrix, b, method=method, device=device, rtol=1e-5)
    assert result.x.dtype == dtype
    assert np.all(relative_residual(matrix, result.x, b) <= 1e-5)


class Steps:
    """A back end with random vectors and scalars, on the device and in double on the host."""

    def __init__(self, device, dtype, k, n, rng):
        self.backend, self.dtype, self.k, self.n, self.rng = get_backend(device), dtype, k, n, rng
        self.eps = np.finfo(dtype).eps

    def vectors(self, k=None):
        host = draw(self.rng, (k or self.k, self.n), self.dtype)
        return self.backend.adopt(host.copy()), double(host)

    def scalars(self, real=False):
        host = draw(self.rng, self.k, np.finfo(self.dtype).dtype if real else self.dtype)
        ones = self.backend.adopt(np.ones((self.k, 1), self.dtype))
        made = self.backend.dot(ones, self.backend.adopt(host[:, None].astype(self.dtype)))
        return made.real if real else made, double(host)[:, None]

    def check(self, vectors, expected):
        assert_allclose(self.backend.fetch(vectors), expected, rtol=0, atol=200 * self.eps)

    def check_sum(self, scalars, terms):
        error = np.abs(self.backend.to_host(scalars) - terms.sum(-1))
        assert np.all(error <= 64 * self.eps * np.abs(terms).sum(-1))


@pytest.fixture(params=[(1, 1), (3, 1037), (1, 70_001)], ids=str)
def steps(request, device, dtype, rng):
    return Steps(device, dtype, *request.param, rng)


def test_dot_and_scale_rows(steps):
    (x, x_host), (y, y_host), (out, _) = (steps.vectors() for _ in range(3))
    diagonal, d_host = steps.vectors(k=1)
    steps.check_sum(steps.backend.dot(x, y), x_host.conj() * y_host)
    steps.check_sum(steps.backend.scale_rows(diagonal, x, out, y), y_host.conj() * d_host * x_host)
    steps.check(out, d_host * x_host)
    steps.backend.clear(out, 0)
    steps.check(out, d_host * x_host * (np.arange(steps.k) > 0)[:, None])


@pytest.mark.parametrize("count", [1, 2, 3])
def test_axpby_in_place(steps, count):
    vectors = [steps.vectors() for _ in range(count)]
    factors = [(2, 2), steps.scalars(), steps.scalars(real=True)][-count:]
    terms = [(factor[0], vector[0]) for factor, vector in zip(factors, vectors, strict=True)]
    expected = sum(f[1] * v[1] for f, v in zip(factors, vectors, strict=True))
    squares = steps.backend.axpby(vectors[-1][0], *terms, norm=True)
    steps.check(vectors[-1][0], expected)
    steps.check_sum(squares, np.abs(expected) ** 2)


@pytest.mark.parametrize("weighted", [False, True])
def test_cg_steps(steps, weighted):
    (r, r_host), (q, q_host), (x, x_host), (p, p_host) = (steps.vectors() for _ in range(4))
    (alpha, alpha_host), (beta, beta_host) = steps.scalars(real=True), steps.scalars(real=True)
    diagonal, d_host = steps.vectors(k=1) if weighted else (None, 1)
    squares, rho = steps.backend.cg_residual(r, q, alpha, diagonal)
    steps.check(r, r_host - alpha_host * q_host)
    r_host = double(steps.backend.fetch(r))
    steps.check_sum(squares, np.abs(r_host) ** 2)
    steps.check_sum(rho, np.real(d_host) * np.abs(r_host) ** 2)
    steps.backend.cg_direction(x, p, r, alpha, beta, diagonal)
    steps.check(x, x_host + alpha_host * p_host)
    steps.check(p, d_host * r_host + beta_host * p_host)


def test_basis_steps(steps):
    backend, count = steps.backend, 5
    basis, hosts = backend.basis(count + 2, steps.k, steps.n, np.dtype(steps.dtype)), []
    for j in range(count + 1):
        vectors, host = steps.vectors()
        backend.axpby(basis[j], (1, vectors))
        hosts.append(host)
    V, last_two = np.stack(hosts[:count], axis=1), np.stack(hosts[-2:], axis=1)
    steps.check_sum(backend.project(basis, count), V.conj()[:, :, None] * last_two[:, None])
    weights = draw(steps.rng, (steps.k, count), steps.dtype)
    squares = backend.accumulate(basis[count], basis, backend.to_device(weights))
    steps.check(basis[count], hosts[count] + (weights[:, :, None] * V).sum(1))
    steps.check_sum(squares, np.abs(double(backend.fetch(basis[count]))) ** 2)


def test_ratio_is_zero_for_a_zero_divisor(device, dtype):
    backend = get_backend(device)
    top, bottom = (backend.to_device(np.array(a, dtype)) for a in ([3, 1, 0], [2, 0, 0]))
    assert_array_equal(backend.to_host(backend.ratio(top, bottom)), [1.5, 0, 0])
    assert_array_equal(backend.to_host(backend.ratio(1, bottom)), [0.5, 0, 0])


@pytest.mark.parametrize("k", [1, 2])
def test_ratio_is_finite_for_a_subnormal_divisor(device, dtype, k):
    """BiCGSTAB makes one when its preconditioner is all but exact."""
    backend = get_backend(device)
    factors = (backend.adopt(np.full((k, 1), a, dtype)) for a in (np.finfo(dtype).tiny, 1 / 64))
    speck = backend.dot(*factors)
    assert set(np.ravel(backend.to_host(backend.ratio(speck, speck)))) <= {0, 1}
