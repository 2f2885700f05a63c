"""Sparse matrix times vector, as it stands and packed, against MKL and SciPy."""

from functools import partial
from operator import matmul
from typing import Any

import numpy as np

import sparsekit as sk
from benchmarks import mkl
from benchmarks.harness import Table, close_to, duration, means, race, ratio
from benchmarks.matrices import diffusion, suite


def run() -> None:
    compare("x")
    packing()
    small_matrices()


def compare(operand: str, *columns: int) -> None:
    """Products with a vector, or with so many columns: into a new array, then into a kept one."""
    subject = f"CSR times {columns[0]} columns" if columns else "CSR times a vector"
    against = "`A` vs MKL", "`op` vs MKL"
    table = Table(
        f"{subject}, float64, against {mkl.describe()}. Every call allocates its result",
        *("matrix", "entries", "SciPy", "MKL", f"`A @ {operand}`", f"`op @ {operand}`", *against),
    )
    results = {name: _times(S, columns) for name, S in suite().items()}
    rows = []
    for name, times in results.items():
        rows.append((times["MKL"] / times["A"], times["MKL"] / times["op"]))
        shown = (duration(times[each]) for each in ("SciPy", "MKL", "A", "op"))
        table.add(name, f"{suite()[name].nnz / 1e6:.1f}M", *shown, *map(ratio, rows[-1]))
    table.add("geometric mean", *[""] * 5, *means(rows))

    table = Table(
        f"{subject}, as above. Every call writes into a preallocated `out`",
        *("matrix", "MKL", "`A`", "`op`", *against),
    )
    rows = []
    for name, times in results.items():
        peer, *ours = (times[f"{each} into"] for each in ("MKL", "A", "op"))
        rows.append((peer / ours[0], peer / ours[1]))
        table.add(name, *map(duration, (peer, *ours)), *map(ratio, rows[-1]))
    table.add("geometric mean", *[""] * 3, *means(rows))


def packing() -> None:
    table = Table(
        'What `op = A.to("cpu")` costs',
        *("matrix", "`op.layout`", "time", "time vs `A @ x`", "bytes vs CSR"),
    )
    rows = []
    for name, S in suite().items():
        A, x = sk.from_scipy(S), np.ones(S.shape[1])
        op, times = A.to("cpu"), race({"pack": partial(A.to, "cpu"), "A": partial(matmul, A, x)})
        size = S.data.nbytes + S.indices.nbytes + S.indptr.nbytes
        rows.append((times["pack"] / times["A"], op.nbytes / size))
        table.add(name, op.layout, duration(times["pack"]), *map(ratio, rows[-1]))
    table.add("geometric mean", "", "", *means(rows))


def small_matrices() -> None:
    table = Table(
        "Small CSR matrices (2-D diffusion) times a vector. Every call allocates its result",
        *("rows", "SciPy", "`A @ x`", "`op @ x`", "`A` vs SciPy", "`op` vs SciPy"),
    )
    rows = []
    for grid in (10, 10), (25, 40), (50, 60), (100, 100):
        S = diffusion(*grid)
        A, x = sk.from_scipy(S), np.random.default_rng(0).random(S.shape[1])
        matrices = {"SciPy": S, "A": A, "op": A.to("cpu")}
        calls = {name: partial(matmul, matrix, x) for name, matrix in matrices.items()}
        times = race(calls, close_to(S @ x, 1e-13), turn_seconds=0.02)
        rows.append((times["SciPy"] / times["A"], times["SciPy"] / times["op"]))
        table.add(f"{len(x):,}", *map(duration, times.values()), *map(ratio, rows[-1]))
    table.add("geometric mean", *[""] * 3, *means(rows))


def _times(S: Any, columns: tuple[int, ...]) -> dict[str, float]:
    A, dense = sk.from_scipy(S), np.random.default_rng(0).random((S.shape[1], *columns))
    op, peer, expected = A.to("cpu"), mkl.prepare(S, dense), S @ dense
    product, out = sk.spmm if columns else sk.spmv, np.empty_like(expected)

    def check(result: Any) -> None:
        close_to(expected, 1e-13)(result)
        out.fill(np.nan)  # Or the next contender could pass on this one's result.

    contenders = {
        "SciPy": lambda: S @ dense,
        "MKL": peer,
        "A": lambda: A @ dense,
        "op": lambda: op @ dense,
        "MKL into": lambda: peer(out),
        "A into": lambda: product(A, dense, out=out),
        "op into": lambda: product(op, dense, out=out),
    }
    return race(contenders, check)
