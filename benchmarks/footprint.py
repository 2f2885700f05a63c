"""What a solve costs besides its iterations: start-up, and memory and time as the size grows."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import sparsekit as sk
from benchmarks.harness import Table, duration, race, seconds
from benchmarks.matrices import diffusion

_FIRST_SOLVE = """
import numpy as np, scipy.sparse as sp, sparsekit as sk
line = sp.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(300, 300))
assert sk.solve(sk.from_scipy(sp.kronsum(line, line)), np.ones(90_000), {options}).converged
"""


def run() -> None:
    table = Table(
        "A new process that imports sparsekit and solves for 90,000 unknowns",
        *("options", "first ever, compiling", "later"),
    )
    for options in (
        "",
        "method='cg', preconditioner='jacobi'",
        "method='gmres', preconditioner=None",
    ):
        with tempfile.TemporaryDirectory() as cache:
            process = partial(
                subprocess.run,
                [sys.executable, "-c", _FIRST_SOLVE.format(options=options)],
                env={**os.environ, "NUMBA_CACHE_DIR": cache},
                cwd=Path(__file__).parents[1],
                check=True,
            )
            first, later = seconds(process), race({"later": process}, rounds=3)["later"]
        table.add(f"`{options}`" if options else "none", duration(first), duration(later))
    table = Table(
        "CG with Jacobi on 2-D diffusion, by size",
        *("unknowns", "per iteration", "per iteration and unknown"),
        "peak memory beside the matrix and its packed copy, in vectors",
    )
    for side in 316, 1000, 3163:
        _measure_growth(table, side)


def _measure_growth(table: Table, side: int, steps: int = 40) -> None:
    A, b = sk.from_scipy(diffusion(side, side)), np.ones(side * side)
    options = {"method": "cg", "preconditioner": "jacobi", "maxiter": steps, "check": False}
    solver = sk.Solver(A, **options)
    step = race({"solve": lambda: solver.solve(b)}, rounds=3)["solve"] / steps
    tracemalloc.start()
    sk.solve(A, b, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    vectors = (peak - A.to("cpu").nbytes) / b.nbytes
    table.add(f"{len(b):,}", duration(step), f"{step / len(b) * 1e9:.1f} ns", f"{vectors:.1f}")
