"""`sk.solve` with no options on matrices from the public collections, against `spsolve`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from scipy.sparse.linalg import spsolve

import sparsekit as sk
from benchmarks.harness import Table, duration, race, ratio


def run() -> None:
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("SPARSEKIT_TEST_DATA", default)) / "matrices"
    if not folder.is_dir():
        print(f"\nSkipping the collection: no {folder}; set SPARSEKIT_TEST_DATA")
        return
    table = Table(
        "Collection matrices with no options: the slowest of b = A 1, all ones and random",
        *("matrix", "unknowns", "solved by", "worst outcome", "`spsolve`", "`sk.solve`"),
        *("beyond `spsolve`", "vs `spsolve`"),
    )
    for path in sorted(folder.glob("*.mtx.gz")):
        rows, columns, *_, field, _ = scipy.io.mminfo(path)
        if rows == columns and field != "pattern":
            S = scipy.io.mmread(path, spmatrix=False).tocsr() * 1.0
            if np.diff(S.indptr).all():
                _measure(table, path.name.removesuffix(".mtx.gz"), S)


def _measure(table: Table, name: str, S: Any) -> None:
    A, n = sk.from_scipy(S), S.shape[0]
    vectors = S @ np.ones(n), np.ones(n), np.random.default_rng(0).standard_normal(n)
    results = [_checked(S, b, sk.solve(A, b, check=False)) for b in vectors]
    contenders = {f"b{i}": partial(sk.solve, A, b, check=False) for i, b in enumerate(vectors)}
    times = race({**contenders, "spsolve": partial(spsolve, S, vectors[0])}, None, 3, 0.02)
    peer, ours = times.pop("spsolve"), max(times.values())
    worst = max(results, key=lambda result: list(sk.Status).index(result.status))
    table.add(
        *(name, f"{n:,}", ", ".join(sorted({result.method for result in results})), worst.status),
        *(duration(peer), duration(ours), f"{1e3 * (ours - peer):+.1f} ms"),
        ratio(peer / ours),
    )


def _checked(S: Any, b: Any, result: sk.SolveResult) -> sk.SolveResult:
    if result.converged and not np.linalg.norm(b - S @ result.x) <= 1e-8 * np.linalg.norm(b):
        raise AssertionError("a solve claims a residual that it does not have")
    return result
