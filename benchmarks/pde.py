"""`sk.solve` with no options on 3-D finite-element systems, and multigrid against PyAMG's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyamg
import scipy.sparse as sp
import scipy.sparse.linalg as sl

import sparsekit as sk
from benchmarks import problems
from benchmarks.harness import Table, duration, means, race, ratio, seconds
from benchmarks.problems import Problem, cached

_CASES = {
    "Poisson": (problems.poisson, 100),
    "variable diffusion": (problems.diffusion, 64),
    "elasticity": (problems.elasticity, 42),
    "convection-diffusion": (problems.convection, 64),
}


def run() -> None:
    table = Table(
        "No options, to a true residual of 1e-8, set-up included",
        *("problem", "unknowns", "peers", "best peer", "`sk.solve`", "by", "vs the best peer"),
    )
    speedups = [_whole(table, name, cached(*case)) for name, case in _CASES.items()]
    table.add("geometric mean", *[""] * 5, *means(speedups))
    table = Table(
        "Multigrid: set-up, and a repeated solve against PyAMG's solve phase",
        *("problem", "unknowns", "PyAMG set-up", "our set-up", "PyAMG solve", "`Solver.solve`"),
        *("iterations", "vs PyAMG's solve"),
    )
    _repeated(table, "Poisson", cached(problems.poisson, 46))
    for name, case in _CASES.items():
        _repeated(table, name, cached(*case))


def _whole(table: Table, name: str, problem: Problem) -> tuple[float]:
    """Every peer runs once. The fastest of them then races ours."""
    A, b, _ = problem
    symmetric, krylov = _is_symmetric(A), partial(_scipy, A, b)
    peers = {"PyAMG": lambda: _pyamg(problem)()}
    for method in (sl.cg,) if symmetric else (sl.bicgstab, partial(sl.gmres, restart=30)):
        label = getattr(method, "func", method).__name__
        peers[label] = partial(krylov, method, jacobi=False)
        peers[f"{label} with Jacobi"] = partial(krylov, method, jacobi=True)
    trials = {
        label: seconds(partial(_solve_and_check, problem, peer)) for label, peer in peers.items()
    }
    best, result = min(trials, key=trials.__getitem__), sk.solve(A, b)
    contenders = {"peer": peers[best], "ours": lambda: sk.solve(sk.from_scipy(A), b).x}
    _check(problem, result.x)
    times = race(contenders, rounds=2, warm_up=False)
    speedup = min(times["peer"], trials[best]) / times["ours"]
    table.add(
        *(name, f"{len(b):,}", ", ".join(f"{label} {duration(t)}" for label, t in trials.items())),
        *(duration(speedup * times["ours"]), duration(times["ours"])),
        " then ".join(
            f"{a.method} with {a.preconditioner} ({a.iterations})" for a in result.attempts
        ),
        ratio(speedup),
    )
    return (speedup,)


def _repeated(table: Table, name: str, problem: Problem) -> None:
    A, b, modes = problem
    made: dict[str, Any] = {}
    ours = partial(sk.solvers.Multigrid, A, near_null_space=modes)
    their_set_up = seconds(lambda: made.update(peer=_pyamg(problem)))
    ours()  # Loads the compiled kernels.
    our_set_up = seconds(lambda: made.update(solver=sk.Solver(A, preconditioner=ours())))
    result = made["solver"].solve(b)
    _check(problem, result.x)
    contenders = {
        "peer": partial(_solve_and_check, problem, made["peer"]),
        "ours": lambda: made["solver"].solve(b),
    }
    times = race(contenders, rounds=2, warm_up=False)
    table.add(
        *(name, f"{len(b):,}", *map(duration, (their_set_up, our_set_up, *times.values()))),
        *(result.iterations, ratio(times["peer"] / times["ours"])),
    )


def _scipy(A: Any, b: Any, method: Callable[..., Any], jacobi: bool) -> Any:
    return method(A, b, rtol=1e-8, M=sp.diags_array(1 / A.diagonal()) if jacobi else None)[0]


def _pyamg(problem: Problem) -> Callable[[], Any]:
    """Smoothed aggregation with its defaults, the node blocks and the modes. Returns the solve."""
    A, b, modes = problem
    symmetric = _is_symmetric(A)
    blocks = A.tobsr((3, 3)) if modes.shape[1] > 1 else A
    symmetry = "hermitian" if symmetric else "nonsymmetric"
    levels = pyamg.smoothed_aggregation_solver(blocks, modes, symmetry=symmetry)
    return partial(levels.solve, b, tol=1e-8, accel="cg" if symmetric else "bicgstab")


def _is_symmetric(A: Any) -> bool:
    x = np.random.default_rng(0).random(A.shape[0])
    return bool(np.linalg.norm(A @ x - x @ A) < 1e-12 * np.linalg.norm(A @ x))


def _solve_and_check(problem: Problem, solve: Callable[[], Any]) -> None:
    # A peer stops on its own estimate, which may lie a little below the truth.
    _check(problem, solve(), 2e-8)


def _check(problem: Problem, x: Any, rtol: float = 1e-8) -> None:
    residual = np.linalg.norm(problem.b - problem.A @ x) / np.linalg.norm(problem.b)
    if not residual <= rtol:
        raise AssertionError(f"a solve left a residual of {residual:.1e}")
