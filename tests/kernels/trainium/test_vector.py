"""The vector steps, where the tiling changes. Integer data make every right answer exact."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse as sp

from sparsekit.kernels.trainium import emulator
from sparsekit.kernels.trainium.emulator import _machine
from tests.kernels.trainium.matrices import integers

assert_equal = np.testing.assert_array_equal
SINGLE = np.dtype(np.float32)


@pytest.fixture(params=[(1, 1), (1, 256), (3, 700), (300, 3500), (2048, 2)], ids=str)
def shape(request):
    """(300, 3500) has two full tiles and a remainder on each core."""
    return request.param


def test_axpby_and_dot(backend, rng, shape):
    x, y, z = integers(rng, 3, *shape)
    a = integers(rng, shape[0])
    X, Y, Z = map(backend.adopt, (x, y, z))
    assert_equal(backend.to_host(backend.dot(X, Y)), (x * y).sum(axis=1))

    squares = backend.axpby(Y, (backend.to_device(a), X), (-2, Y), (0.5, Z), norm=True)
    expected = a[:, None] * x - 2 * y + 0.5 * z
    assert_equal(backend.fetch(Y), expected)
    assert_equal(backend.to_host(squares), (expected**2).sum(axis=1))


@pytest.mark.parametrize("weighed", [False, True])
def test_cg_steps(backend, rng, shape, weighed):
    x, p, q, r = integers(rng, 4, *shape)
    alpha, beta = integers(rng, 2, shape[0])
    d = integers(rng, 1, shape[1]) if weighed else 1
    X, P, Q, R = map(backend.adopt, (x, p, q, r))
    D = backend.adopt(d) if weighed else None

    sums = backend.cg_residual(R, Q, backend.to_device(alpha), D)
    backend.cg_direction(X, P, R, backend.to_device(alpha), backend.to_device(beta), D)
    r = r - alpha[:, None] * q
    assert_equal([backend.to_host(s) for s in sums], [(r * r).sum(1), (r * d * r).sum(1)])
    assert_equal(backend.fetch(X), x + alpha[:, None] * p)
    assert_equal(backend.fetch(P), d * r + beta[:, None] * p)
    if weighed:
        against = backend.scale_rows(D, Q, Q, against=R)
        assert_equal(backend.fetch(Q), d * q)
        assert_equal(backend.to_host(against), (r * d * q).sum(axis=1))


def test_a_basis_is_read_only_up_to_the_count(backend, rng, shape):
    v, weights = integers(rng, 3, *shape), integers(rng, shape[0], 2)
    basis = backend.basis(4, *shape, SINGLE)
    for member, rows in zip(basis, [*v, np.full(shape, np.nan, SINGLE)], strict=True):
        backend.axpby(member, (1, backend.adopt(rows)))

    products = backend.to_host(backend.project(basis, 2))
    assert_equal(products, np.einsum("jkn,ikn->kji", v[:2], v[1:]))
    squares = backend.accumulate(basis[2], basis, backend.to_device(weights))
    expected = v[2] + np.einsum("kj,jkn->kn", weights, v[:2])
    assert_equal(backend.fetch(basis[2]), expected)
    assert_equal(backend.to_host(squares), (expected**2).sum(axis=1))


def test_one_compile_serves_every_count(emulated, rng):
    basis = emulated.basis(5, 1, 10, SINGLE)
    with emulator.profile() as counts:
        for count in range(1, 5):
            emulated.project(basis, count)
    cores = [launch.cores[0] for launch in counts.records]
    assert len({core.code_size for core in cores}) == 1
    assert len({core.instructions.total() for core in cores}) == 4


def test_a_zero_denominator_makes_no_nan_on_the_way(emulated, monkeypatch):
    """NEURON_FAIL_ON_NAN=1 would abort on it."""

    def checked(core, view, values, write=_machine._Core.write):
        assert not np.isnan(values).any()
        write(core, view, values)

    monkeypatch.setattr(_machine._Core, "write", checked)
    zeros = emulated.to_device(np.zeros(2, SINGLE))
    assert_equal(emulated.to_host(emulated.ratio(zeros, zeros)), 0)


def test_nki_0_8_has_the_cores_meet_through_its_own_module(emulated, monkeypatch):
    lnc = emulated.core.kernels.vector.all_reduce.__globals__
    moved = SimpleNamespace(
        sendrecv=Mock(side_effect=partial(lnc["nisa"].sendrecv, pipe_id=0)),
        core_barrier=Mock(side_effect=lnc["nisa"].core_barrier),
    )
    monkeypatch.setitem(lnc, "lnc", moved)
    x = emulated.adopt(np.ones((19, 777), SINGLE))  # A shape that nothing has traced yet.
    packed = emulated.pack(sp.eye_array(777, format="csr"), SINGLE, "csr")
    assert_equal(emulated.to_host(packed.apply(x, x, against=x)), 777)
    assert moved.sendrecv.called
    assert moved.core_barrier.called


def test_ratio_is_right_over_the_whole_range_and_zero_without_a_reciprocal(backend):
    top = np.array([3, 1e-30, 1e30, 5, 0, np.inf, 1e-42, 1], SINGLE)
    bottom = np.array([-4, 1e-37, 1e37, 0, 0, 0, -1e-42, np.nan], SINGLE)
    got = backend.to_host(backend.ratio(backend.to_device(top), backend.to_device(bottom)))
    np.testing.assert_allclose(got, [-0.75, 1e7, 1e-7, 0, 0, 0, 0, np.nan], rtol=3e-7)
