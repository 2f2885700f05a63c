"""Whatever the units of rows, columns and fields, `converged` means that `x` is right."""

from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sl

import sparsekit as sk
from tests.helpers import laplacian

SIDE = 14
N = SIDE**2
TRIALS = 8


def diffusion(rng):
    return laplacian(SIDE, SIDE), np.ones(N)


def convection(rng):
    """Fed at one edge against the wind, so that `x` falls by ten decades."""
    A = laplacian(SIDE, SIDE)
    return A + 4 * sp.triu(A, 1) + 8 * sp.eye_array(N), 1.0 * (np.arange(N) < SIDE)


def decay(rng):
    return laplacian(SIDE, SIDE) + 3 * sp.eye_array(N), np.eye(N)[rng.integers(N)]


def saddle_point(rng):
    B = sp.eye_array(N // 4, N) - 0.5 * sp.eye_array(N // 4, N, k=N // 2)
    A = sp.block_array([[laplacian(SIDE, SIDE), B.T], [B, None]])
    return A, rng.standard_normal(A.shape[0])


def two_fields(rng):
    K, coupling = laplacian(SIDE, SIDE // 2), 0.05 * sp.eye_array(N // 2)
    return sp.block_array([[K + 5 * coupling, coupling], [coupling, K]]), rng.random(N)


def units(rng, n, by_field):
    """Powers of two that span 10¹², so that the scaled system has exactly the scaled solution."""
    if not by_field:
        return 2.0 ** rng.integers(-20, 21, n)
    powers = rng.choice([-20, 20, rng.integers(-20, 21)], 2, replace=False)
    return 2.0 ** np.where(np.arange(n) < (N // 2 if n == N else N), *powers)


def rescaled(rng, system):
    A, b = system(rng)
    x, n = sl.spsolve(sp.csc_array(A), b), len(b)
    by_field = rng.random() < 0.5
    first, second, none = units(rng, n, by_field), units(rng, n, by_field), np.ones(n)
    rows, columns = [(first, none), (none, first), (first, first), (first, second)][rng.integers(4)]
    return sp.csr_array(sp.diags_array(rows) @ A @ sp.diags_array(columns)), rows * b, x / columns


def error(x, exact):
    return np.linalg.norm(x - exact) / np.linalg.norm(exact)


SYSTEMS = [diffusion, convection, decay, saddle_point, two_fields]
KINDS = {
    "matrix": sk.from_scipy,
    "dense": sp.csr_array.toarray,
    "operator": sk.Operator,
    "sharded": lambda S: sk.shard(S, ["cpu", "cpu"]),
    "function": sl.aslinearoperator,
}


def as_kind(S, kind, path):
    if kind == "streamed":
        sk.save(path, S)
        return sk.open(path)
    return nullcontext(KINDS[kind](S))


@pytest.mark.parametrize("kind", [*KINDS, "streamed"])
def test_no_units_make_a_wrong_answer_converged(kind, tmp_path):
    rng, solved = np.random.default_rng(list(kind.encode())), 0
    for trial, system in enumerate(SYSTEMS * TRIALS):
        S, b, exact = rescaled(rng, system)
        has_jacobi = kind != "function" and S.diagonal().all()
        options = {
            "method": rng.choice(["auto", "auto", "cg", "gmres", "bicgstab", "minres"]),
            "preconditioner": rng.choice(["auto", None, "jacobi"][: 2 + has_jacobi]),
            "maxiter": rng.choice([30, 400, 500]),
            **rng.choice([{}, {"rtol": 1e-7}, {"rtol": 1e-12}, {"atol": 1e-300}]),
        }
        x0 = exact * rng.random(len(b)) if trial % 3 == 0 else None
        with as_kind(S, kind, tmp_path / f"{trial}.h5") as A:
            result = sk.solve(A, b, x0=x0, restart=60, check=False, **options)
        if result.status in ("converged", "precision_limit"):
            solved += 1
            assert error(result.x, exact) < 1e4 * options.get("rtol", 1e-8), (trial, options)
    # A function shows no entries, so nothing can undo its units.
    assert solved >= (3 if kind == "function" else 14)


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_default_call_is_right_in_any_units(system, rng):
    for _ in range(TRIALS):
        A, b, exact = rescaled(rng, system)
        assert error(sk.solve(A, b).x, exact) < 1e-6
