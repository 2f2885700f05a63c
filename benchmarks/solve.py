"""The whole default call, from a host matrix to a checked answer, beside established solvers."""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyamg
import scipy.sparse as sp

import sparsekit as sk
from benchmarks import boomeramg, engineering, matrices
from benchmarks.harness import Table, duration, race, ratio, seconds

_SCALAR = "poisson2d", "poisson3d_p2", "anisotropic2d", "reservoir3d"
_FIRST_SOLVE = """
import sys, numpy as np, scipy.sparse as sp, sparsekit as sk
A, b = sp.load_npz(sys.argv[1] + "/A.npz"), np.load(sys.argv[1] + "/b.npy")
assert sk.solve(A, b).attempts[-1].preconditioner == "amg"
"""


def run() -> None:
    meshes()
    scalar_systems()
    saddle_points()
    growth()
    first_solve()


def three_meshes(large: bool) -> dict[str, engineering.System]:
    """Diffusion with a random coefficient on each edge, and a random b."""
    solid, surface = (160, 2000) if large else (100, 1000)
    return {
        f"diffusion {solid}³": engineering.load(grid, solid, 3),
        f"diffusion {surface}²": engineering.load(grid, surface, 2),
        "mesh of 10⁶": engineering.load(triangles, 1_000_000),
    }


def grid(side: int, dimensions: int) -> engineering.System:
    return _with_noise(matrices.diffusion(*[side] * dimensions))


def triangles(points: int) -> engineering.System:
    return _with_noise(matrices.mesh(points))


def checker(A: Any, b: Any) -> Callable[[Any], None]:
    """A check of the true residual, which allows for its rounding errors."""

    def check(x: Any) -> None:
        noise = 4 * np.finfo(float).eps * np.linalg.norm(abs(A) @ abs(x))
        assert np.linalg.norm(b - A @ x) <= max(2e-8 * np.linalg.norm(b), noise)

    return check


def course(result: sk.SolveResult) -> str:
    """The stages that a solve went through, with their steps."""
    return ", ".join(f"{a.preconditioner or a.method} ({a.iterations})" for a in result.attempts)


def meshes() -> None:
    table = Table("No options, to 1e-8", "problem", "`sk.solve`", "by", "PyAMG", "vs PyAMG")
    for name, (A, b) in three_meshes(large=sk.get_num_threads() >= 8).items():
        contenders = {"ours": partial(_ours, A, b), "peer": partial(_pyamg, A, b)}
        ours, peer = race(contenders, checker(A, b), rounds=3).values()
        table.add(name, duration(ours), course(sk.solve(A, b)), duration(peer), ratio(peer / ours))


def scalar_systems() -> None:
    if not boomeramg.is_installed():
        print("\nBoomerAMG is absent: see benchmarks/boomeramg.py.")
        return
    columns = "problem", "unknowns", "`sk.solve`", "by", "BoomerAMG", "vs BoomerAMG"
    table, speedups = Table("No options, against hypre", *columns), []
    for name in _SCALAR:
        A, b = engineering.load(getattr(engineering, name))
        ours = race({"ours": partial(_ours, A, b)}, checker(A, b))["ours"]
        peer = boomeramg.least_seconds(A, b, sk.get_num_threads())
        speedups.append(peer / ours)
        cells = duration(ours), course(sk.solve(A, b)), duration(peer), ratio(peer / ours)
        table.add(name, f"{len(b):,}", *cells)
    table.add("geometric mean", *[""] * 4, ratio(*speedups))


def saddle_points() -> None:
    columns = "problem", "unknowns", "by", "time", "peak memory of the process"
    table = Table("Stokes flow in a cube, with no options", *columns)
    for cells in 14, 28:
        A, b = engineering.load(engineering.stokes3d, cells)
        _forget_peak()
        result = sk.solve(A, b)
        checker(A, b)(result.x)
        taken = sum(attempt.seconds for attempt in result.attempts)
        peak = f"{_peak_resident_bytes() / 1e9:.1f} GB"
        table.add(f"stokes3d({cells})", f"{len(b):,}", course(result), duration(taken), peak)


def growth() -> None:
    columns = "problem", "unknowns", "by", "time for an entry", "peak memory over the matrix's"
    table = Table("Growth", *columns)
    for side, dimensions in (100, 3), (216, 3), (1000, 2), (3163, 2):
        A, b = engineering.load(grid, side, dimensions)
        taken = race({"ours": partial(_ours, A, b)}, checker(A, b), rounds=2)["ours"]
        _forget_peak()
        before, result = _peak_resident_bytes(), sk.solve(A, b)
        peak = _peak_resident_bytes() - before
        held = A.data.nbytes + A.indices.nbytes + A.indptr.nbytes
        cells = course(result), f"{taken / A.nnz * 1e9:.0f} ns", ratio(peak / held)
        table.add(f"diffusion {side}{'²³'[dimensions - 2]}", f"{len(b):,}", *cells)


def first_solve() -> None:
    A, b = engineering.load(engineering.reservoir3d)
    with tempfile.TemporaryDirectory() as folder:
        sp.save_npz(f"{folder}/A", A, compressed=False)
        np.save(f"{folder}/b", b)
        command = sys.executable, "-c", _FIRST_SOLVE, folder
        place = {"env": {**os.environ, "NUMBA_CACHE_DIR": folder}, "cwd": Path(__file__).parents[1]}
        process = partial(subprocess.run, command, check=True, **place)
        first, later = seconds(process), race({"later": process}, rounds=3)["later"]
    table = Table("A new process that solves reservoir3d", "first ever, compiling", "later")
    table.add(duration(first), duration(later))


def _forget_peak() -> None:
    ctypes.CDLL(None).malloc_trim(0)  # What earlier solves have freed would hide part of the next.
    Path("/proc/self/clear_refs").write_text("5")


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _with_noise(A: Any) -> engineering.System:
    return engineering.System(A, np.random.default_rng(0).standard_normal(A.shape[0]))


def _ours(A: Any, b: Any) -> Any:
    return sk.solve(A, b).x


def _pyamg(A: Any, b: Any) -> Any:
    hierarchy = pyamg.smoothed_aggregation_solver(sp.csr_matrix(A))
    return hierarchy.solve(b, tol=1e-8, accel="cg", maxiter=500)
