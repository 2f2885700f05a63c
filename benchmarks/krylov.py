"""The Krylov methods against SciPy's: per iteration on large systems, and whole on small ones."""

from typing import Any

import numpy as np
import scipy.sparse.linalg

import sparsekit as sk
from benchmarks.harness import Table, close_to, duration, means, race, ratio, seconds
from benchmarks.matrices import mesh, poisson, suite


def run() -> None:
    for method, title, steps in ("cg", "CG", 60), ("gmres", "GMRES(30)", 30):
        table = Table(
            f"{title} per iteration, over {steps} iterations, no preconditioner",
            *("matrix", "unknowns", "SciPy", "`Solver.solve`", "set-up", "vs SciPy"),
        )
        speedups = [_per_iteration(table, method, steps, *item) for item in suite().items()]
        table.add("geometric mean", *[""] * 4, *means(speedups))
    table = Table(
        "Whole solves at n = 1,000, set-up included, to a true residual of 1e-8",
        *("matrix", "method", "SciPy", "`sk.solvers`", "`sk.solve`", "`sk.solve` vs SciPy"),
    )
    shifted_mesh = mesh(1000) + scipy.sparse.eye_array(1000)
    for name, matrix in ("Poisson 40 × 25", poisson(40, 25)), ("triangle mesh", shifted_mesh):
        for method in "cg", "gmres", "bicgstab", "minres":
            _small(table, method, name, matrix)


def _per_iteration(table: Table, method: str, steps: int, name: str, S: Any) -> tuple[float]:
    """Both take the same steps from zero. Ours includes its check of the true residual."""
    b = np.random.default_rng(0).random(S.shape[0])
    options = {"method": method, "preconditioner": None, "rtol": 0, "check": False}
    limits = {"restart": steps, "maxiter": 1} if method == "gmres" else {"maxiter": steps}
    solver = sk.Solver(sk.from_scipy(S), maxiter=steps, **options)

    def theirs(A: Any = S, rhs: Any = b) -> Any:
        return getattr(scipy.sparse.linalg, method)(A, rhs, rtol=0, **limits)[0]

    # Our GMRES scales rows that differ greatly, as the graph's do, so its oracle must too.
    sizes = abs(S).sum(1)
    is_scaled = method == "gmres" and sizes.max() > 1e4 * sizes.min()
    W = scipy.sparse.diags_array(2.0 ** (-np.frexp(sizes)[1] * is_scaled))

    def objective(x: Any) -> float:
        """What the method minimises. Rounding moves the iterates themselves far more than this."""
        return float(x @ (S @ x / 2 - b) if method == "cg" else np.linalg.norm(W @ (b - S @ x)))

    close_to(objective(theirs(W @ S, W @ b)), 0.1)(objective(solver.solve(b).x))
    times = race({"SciPy": theirs, "ours": lambda: solver.solve(b).x}, rounds=3)
    set_up = seconds(lambda: sk.solve(S, b, maxiter=1, **options))
    speedup = times["SciPy"] / times["ours"]
    per_step = [duration(time / steps) for time in times.values()]
    table.add(name, f"{S.shape[0]:,}", *per_step, duration(set_up), ratio(speedup))
    return (speedup,)


def _small(table: Table, method: str, name: str, S: Any) -> None:
    A, b = sk.from_scipy(S), np.random.default_rng(0).random(S.shape[0])
    options = {"restart": 30} if method == "gmres" else {}
    peer, ours = getattr(scipy.sparse.linalg, method), getattr(sk.solvers, method)

    def residual(x: Any) -> float:
        return float(np.linalg.norm(b - S @ x) / np.linalg.norm(b))

    def check(x: Any) -> None:
        if not residual(x) <= 1e-8:
            raise AssertionError(f"{method} left a residual of {residual(x):.1e}")

    # SciPy's MINRES stops on another measure, so it gets the loosest rtol that truly meets 1e-8.
    rtols = 1e-8 * 0.7 ** np.arange(60)
    rtol = next(rtol for rtol in rtols if residual(peer(S, b, rtol=rtol, **options)[0]) <= 1e-8)
    times = race(
        {
            "SciPy": lambda: peer(S, b, rtol=rtol, **options)[0],
            "SciPy-style": lambda: ours(A, b, rtol=1e-8, **options)[0],
            "solve": lambda: sk.solve(A, b, method=method, preconditioner=None).x,
        },
        check,
    )
    table.add(name, method, *map(duration, times.values()), ratio(times["SciPy"] / times["solve"]))
