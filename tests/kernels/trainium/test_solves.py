"""Solves to double precision on a single-precision chip."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import sparsekit as sk
from sparsekit.kernels.trainium import emulator
from sparsekit.kernels.trainium.krylov import layout
from sparsekit.solvers import _api
from tests.helpers import laplacian, relative_residual


def assert_solves(A, b, **options):
    """Return the kernels that were launched."""
    with emulator.profile() as counts:
        result = sk.solve(A, b, rtol=1e-10, device="neuron-emu", **options)
    assert result.x.dtype == np.float64
    assert np.all(relative_residual(A, result.x, b) <= 1e-10)
    return {launch.kernel for launch in counts.records}


@pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres"])
def test_poisson_reaches_a_true_1e_10(backend, monkeypatch, rng, method):
    monkeypatch.setattr(_api, "get_backend", lambda device: backend)
    assert_solves(laplacian(9, 7), rng.standard_normal(63), method=method)


def test_a_run_that_single_precision_ends_is_no_sign_of_ill_conditioning():
    A, b = laplacian(32, 32), np.random.default_rng(0).standard_normal(1024)
    options = {"method": "gmres", "preconditioner": "jacobi", "rtol": 1e-10}
    steps = sk.solve(A, b, **options).iterations
    assert sk.solve(A, b, device="neuron-emu", **options).iterations < 1.4 * steps


@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_a_network_with_uneven_rows_reaches_a_true_1e_10(rng, method):
    W = sp.random_array((150, 150), density=0.03, rng=rng)
    W, units = W + W.T if method == "cg" else W, 10 ** rng.uniform(-1, 1, 150)
    A = (sp.diags_array(W.sum(1) + 0.5) - W) * units * units[:, None]
    assert_solves(A, A @ np.ones(150), method=method)


@pytest.mark.parametrize(("name", "method"), [("bcsstk16", "cg"), ("add32", "gmres")])
def test_collection_matrices_reach_a_true_1e_10(data_dir, name, method):
    A = sp.csr_array(scipy.io.mmread(data_dir / "matrices" / f"{name}.mtx.gz", spmatrix=False))
    assert_solves(A, A @ np.ones(A.shape[0]), method=method)


@pytest.mark.parametrize(("A_scale", "b_scale"), [(1e60, 1e-60), (1e-60, 1), (1e17, 1e100)])
@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_scales_beyond_float32(rng, A_scale, b_scale, method):
    assert_solves(laplacian(6, 5) * A_scale, rng.random(30) * b_scale, method=method)


@pytest.mark.parametrize("columns", [(), (2,)], ids=str)
@pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres"])
@pytest.mark.parametrize("fused", [False, True])
def test_steps_launched_past_an_exact_answer_do_no_harm(monkeypatch, rng, fused, method, columns):
    if not fused:
        monkeypatch.setattr(layout, "_SBUF_ELEMENTS", 0)
    A = sp.diags_array(np.repeat([1.0, 3.0], 5)).tocsr()
    assert_solves(A, rng.random((10, *columns)), method=method, preconditioner=None)


def test_an_ill_conditioned_matrix_is_reported_as_such(rng):
    basis = np.linalg.qr(rng.standard_normal((12, 12)))[0]
    dense = (basis * np.logspace(0, -12, 12)) @ basis.T
    A = sp.csr_array(dense + dense.T)
    b = A @ np.ones(12)
    assert sk.solve(A, b, method="cg", rtol=1e-12).converged
    with pytest.raises(sk.ConvergenceError, match="too ill-conditioned to refine from float32"):
        sk.solve(A, b, method="cg", rtol=1e-12, device="neuron-emu")
    assert "ill-conditioned" not in sk.solve(A, b, rtol=1e-3, device="neuron-emu").message


def test_complex_systems_are_refused():
    with pytest.raises(TypeError, match="no complex type"):
        sk.solve(laplacian(4), np.ones(4) * 1j, device="neuron-emu")


def test_cg_is_fused_where_the_kernels_apply(rng, monkeypatch):
    A, b = laplacian(9, 9), rng.random((81, 2))
    assert assert_solves(A, b, method="cg") == {"krylov_steps"}
    assert "cg_residual" in assert_solves(A, b, method="cg", preconditioner=sp.eye_array(81))
    monkeypatch.setattr(layout, "_SBUF_ELEMENTS", 0)
    assert assert_solves(A, b[:, 0], method="cg") == {"dia_product", "cg_step"}


def test_new_values_reach_the_fused_kernel(rng):
    A, b = laplacian(9, 9, dtype=np.float32), rng.random(81, np.float32)
    op = sk.from_scipy(A).to("neuron-emu")
    first = sk.solve(op, b, method="cg", preconditioner=None)
    second = sk.solve(op.with_values(4 * A.data), b, method="cg", preconditioner=None)
    np.testing.assert_array_equal(first.x, 4 * second.x)


@pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres"])
def test_a_cycle_or_a_run_is_one_launch_and_one_read(rng, method):
    with emulator.profile() as counts:
        result = sk.solve(
            laplacian(14, 14),
            rng.random(196),
            method=method,
            restart=7,
            rtol=1e-3,
            device="neuron-emu",
        )
    # The last of each is for x, and torch only makes the first zeros.
    launches = 1 if method != "gmres" else -(-result.iterations // 7) + 1
    assert (counts.launches, counts.host_reads) == (launches, launches + (method != "gmres"))
    assert counts.torch_operations == 2
    assert counts.compiles == 3


@pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres"])
def test_columns_that_end_at_different_steps_and_a_callback(rng, method):
    A, seen = laplacian(6, 5), []
    eigenvector = np.outer(*(np.sin(np.pi * np.arange(1, n + 1) / (n + 1)) for n in (5, 6))).ravel()
    b = np.c_[eigenvector, rng.random(30), np.zeros(30)]
    result = sk.solve(A, b, method=method, restart=7, rtol=1e-10, device="neuron-emu")
    np.testing.assert_allclose(A @ result.x, b, atol=1e-9)

    options = {"method": method, "restart": 3, "maxiter": 5, "check": False}
    for device in "cpu", "neuron-emu":
        sk.solve(A, b[:, 1], device=device, callback=lambda x: seen.append(x.copy()), **options)
    np.testing.assert_allclose(seen[5:], seen[:5], rtol=1e-4)
